"""Routing, tiling and translation of a logical circuit for a device."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Statevector, partial_trace
from qiskit.transpiler import CouplingMap, InstructionProperties

from qiskit_learnobs import LearnobsError, layered_circuit
from qiskit_learnobs.backends import tiles_of
from qiskit_learnobs.backends.aer import fake_backend
from qiskit_learnobs.backends.layout import OPTIONS_KEY, PlacementOptions, place_circuit
from qiskit_learnobs.backends.resolution import create_executor
from qiskit_learnobs.circuits import lower_circuit
from tests.reference import random_circuit

CHAIN = layered_circuit(4, 2, 2)
get_fake_backend = cache(fake_backend)


def place_on_target(circuit, target, **options):
    logical = circuit.copy()
    logical.metadata = {OPTIONS_KEY: PlacementOptions(**options)}
    return place_circuit(logical, target, tiling=True)


def list_instructions(circuit):
    return [(s.name, tuple(circuit.find_bit(q).index for q in s.qubits)) for s in circuit.data]


def get_max_error(circuit, target):
    """Return the largest gate or readout error. An instruction that `target` lacks raises."""
    steps = list_instructions(circuit)
    steps += [("measure", (qubit,)) for _, qubits in steps for qubit in qubits]
    return max(target[name][qubits].error for name, qubits in steps)


def assert_tiles_prepare_state(placement, circuit):
    """Simulate each tile's gates, and compare its first qubits with the logical state."""
    values = np.random.default_rng(0).normal(size=(1, circuit.num_parameters))
    expected = Statevector(circuit.assign_parameters(values[0]))
    physical, (physical_values,) = placement.bind(values)
    physical = physical.assign_parameters(physical_values)
    steps = list(zip(physical.data, list_instructions(physical), strict=True))
    for tile in placement.tiles:
        copy = QuantumCircuit(len(tile))
        for step, (_, qubits) in steps:
            if not set(qubits).isdisjoint(tile):
                copy.append(step.operation, [tile.index(qubit) for qubit in qubits])
        state = partial_trace(Statevector(copy), list(range(circuit.num_qubits, len(tile))))
        np.testing.assert_allclose(state.data, expected.to_operator().data, rtol=0, atol=1e-10)


def build_grid_device(seed):
    """Build the same coupling map for every `seed`, with a different calibration."""
    return GenericBackendV2(20, coupling_map=CouplingMap.from_grid(2, 10), seed=seed)


def set_error(target, name, qubits, error):
    for each in {qubits, qubits[::-1]}:
        target.update_instruction_properties(name, each, InstructionProperties(1e-7, error))


def compile_chain(device, tiles=None):
    """Compile `CHAIN` as a model that was fitted on `tiles` does, and return its tiles."""
    placement = tiles and {"device": device.name, "billed": False, "tiles": tiles}
    executor = create_executor(device, placement=placement)
    return executor.compile_program(lower_circuit(CHAIN)[0]).compiled.tiles


@pytest.mark.parametrize("device", ["fake_kingston", "fake_sherbrooke", "fake_guadalupe"])
@pytest.mark.parametrize("seed", range(3))
def test_every_tile_prepares_the_logical_state(device, seed):
    """The cases include swaps, idle qubits, and couplings that have only one direction."""
    circuit = lower_circuit(random_circuit(seed, 6, 2 * seed))[0].to_circuit()
    target = get_fake_backend(device).target
    placement = place_on_target(circuit, target, optimization_level=seed + 1)
    assert_tiles_prepare_state(placement, circuit)
    assert len(placement.tiles) > 1 or device == "fake_guadalupe"
    assert get_max_error(placement.circuit, target) < 0.5


@pytest.mark.parametrize("device", ["fake_fez", "fake_kingston", "fake_marrakesh"])
def test_sixteen_nonadjacent_chains_fit_on_156_qubits(device):
    backend = get_fake_backend(device)
    placement = place_on_target(CHAIN, backend.target)
    tile_of = {qubit: index for index, tile in enumerate(placement.tiles) for qubit in tile}
    assert len(tile_of) == 4 * len(placement.tiles) >= 64
    couplings = [(a, b) for a, b in backend.target["cz"] if a in tile_of and b in tile_of]
    assert all(tile_of[a] == tile_of[b] for a, b in couplings)
    assert get_max_error(placement.circuit, backend.target) < 0.1
    assert tiles_of(CHAIN, backend) == list(placement.tiles)
    assert len(tiles_of(CHAIN, backend, tiling=False)) == 1


def test_tiles_of_a_transpiled_circuit_are_its_layout():
    backend = get_fake_backend("fake_guadalupe")
    transpiled = transpile(CHAIN, backend, initial_layout=[3, 5, 8, 11], seed_transpiler=0)
    assert tiles_of(transpiled, backend) == [(3, 5, 8, 11)]


def test_swaps_avoid_broken_couplings():
    target = get_fake_backend("fake_marrakesh").target
    assert any(properties.error == 1 for properties in target["cz"].values())
    placement = place_on_target(layered_circuit(120, 1, 2), target, optimization_level=1)
    assert get_max_error(placement.circuit, target) < 0.5


@pytest.mark.parametrize(
    ("width", "layout", "message"),
    [
        (155, None, "needs 155 qubits, but the device has 156, of which 151 work"),
        (2, [0], r"must name 2 different qubits from 0 to 155, got \[0\]"),
        (2, [0, 156], "must name 2 different qubits"),
        (1, [146], r"broken qubits: \[146\]"),
    ],
)
def test_circuit_that_does_not_fit_is_rejected(width, layout, message):
    target = get_fake_backend("fake_kingston").target
    with pytest.raises(ValueError, match=message):
        place_on_target(QuantumCircuit(width), target, initial_layout=layout)


@pytest.mark.parametrize("pair_count", [0, 2, 6])
@pytest.mark.parametrize("tiling", [False, True])
def test_circuit_ends_on_the_given_tiles_under_any_calibration(pair_count, tiling):
    """Six pairs require swaps. A subset of the gates, as in a prediction, uses the same tiles."""
    circuit = random_circuit(0, 4, 0)
    for a, b in list(combinations(range(4), 2))[:pair_count]:
        circuit.cx(a, b)
        circuit.ry(0.3 * (a + b), b)
    target, recalibrated = build_grid_device(0).target, build_grid_device(1).target
    first = place_on_target(circuit, target, tiling=tiling)
    assert place_on_target(circuit, recalibrated, tiling=tiling).tiles != first.tiles
    repeated = place_on_target(circuit, target, tiles=first.tiles)
    assert repeated.circuit.count_ops() == first.circuit.count_ops()
    subset = circuit.copy()
    del subset.data[::3]
    for logical in circuit, subset:
        placement = place_on_target(logical, recalibrated, tiles=first.tiles)
        assert placement.tiles == first.tiles
        assert_tiles_prepare_state(placement, logical)


@pytest.mark.parametrize(
    ("name", "qubits", "error", "message"),
    [
        ("measure", (2,), 0.5, r"\[2\].* now broken"),
        ("measure", (2,), 0.2, r"\[2\].* 12 times"),
        ("cx", (1, 2), 1.0, r"\[1, 2\].* not joined"),
        ("cx", (1, 2), 0.2, r"\[1, 2\].* 12 times"),
    ],
)
def test_error_names_the_degraded_qubits_of_a_fitted_model(name, qubits, error, message):
    device = build_grid_device(0)
    set_error(device.target, name, qubits, error)
    with pytest.raises(LearnobsError, match=message):
        compile_chain(device, [(0, 1, 2, 3), (5, 6, 7, 8)])
    assert compile_chain(device, [(5, 6, 7, 8)]) == ((5, 6, 7, 8),)


def test_degraded_qubits_are_kept_if_the_device_has_no_better_ones():
    device = GenericBackendV2(4, coupling_map=CouplingMap.from_line(4), seed=0)
    set_error(device.target, "measure", (2,), 0.2)
    tiles = compile_chain(device)
    assert compile_chain(device, tiles) == tiles
    with pytest.raises(LearnobsError, match=r"\[4\].* not on this device"):
        compile_chain(device, [(1, 2, 3, 4)])

"""The public `TiledSampler`, on a user's own measured circuits and on stock Samplers."""

import numpy as np
import pytest
from qiskit import ClassicalRegister, QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.primitives import BaseSamplerV2, BitArray, StatevectorSampler
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Statevector
from qiskit.transpiler import CouplingMap
from qiskit_aer.noise import NoiseModel, ReadoutError
from qiskit_aer.primitives import SamplerV2

from qiskit_learnobs.backends import SamplerEstimator, TiledSampler, tiles_of
from qiskit_learnobs.backends.primitives import shots_to_precision
from qiskit_learnobs.backends.tiled_sampler import get_clbit_indices, merge_tiles

LINE = GenericBackendV2(8, coupling_map=CouplingMap.from_line(8), noise_info=False)
TILE_COUNT = 3  # of a circuit on two coupled qubits


class RecordingSampler(BaseSamplerV2):
    """Aer's Sampler, with a record of the pubs of each job."""

    def __init__(self, noise_model=None):
        self.inner = SamplerV2(seed=0, options={"backend_options": {"noise_model": noise_model}})
        self.jobs = []

    def run(self, pubs, *, shots=None):
        self.jobs.append(pubs)
        return self.inner.run(pubs, shots=shots)


def build_pair_circuit(measure=True):
    """Build cos(a/2)|00> + sin(a/2)|11>."""
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("a"), 0)
    circuit.cx(0, 1)
    if measure:
        circuit.measure_all()
    return circuit


def build_flipping_sampler(qubits):
    """Build a Sampler that always inverts the readout of `qubits`."""
    model = NoiseModel()
    for qubit in qubits:
        model.add_readout_error(ReadoutError([[0, 1], [1, 0]]), [qubit])
    return RecordingSampler(model)


@pytest.mark.parametrize("has_swaps", [False, True])
def test_counts_match_statevector(has_swaps):
    circuit, shots = QuantumCircuit(3), 4001
    for qubit, name in enumerate("cab"):
        circuit.ry(Parameter(name), qubit)
    circuit.cx([0, 1], [1, 2])
    if has_swaps:
        circuit.cx(2, 0)
    values = np.random.default_rng(0).uniform(0, np.pi, (2, 2, 3))
    inner = RecordingSampler()
    pub = circuit.measure_all(inplace=False), values
    (result,) = TiledSampler(inner, LINE.target, seed=0).run([pub], shots=shots).result()
    assert (result.data.meas.shape, result.data.meas.num_shots) == ((2, 2), shots)
    assert inner.jobs[0][0].shots == 2001
    for index in np.ndindex(2, 2):
        expected = Statevector(circuit.assign_parameters(values[index])).probabilities()
        actual = np.bincount(result.data.meas.array[index].ravel(), minlength=8) / shots
        assert np.all(abs(actual - expected) <= 5 * np.sqrt(expected * (1 - expected) / shots))


@pytest.mark.parametrize("shots", [1, 2, 3, 4, 100, None])
@pytest.mark.parametrize("tiling", [False, True])
def test_result_has_exactly_the_requested_shots(shots, tiling):
    inner, expected = RecordingSampler(), shots or 1024
    sampler = TiledSampler(inner, LINE.target, tiling=tiling)
    (result,) = sampler.run([(build_pair_circuit(), [np.pi])], shots=shots).result()
    assert result.data.meas.get_counts() == {"11": expected}
    ((pub,),) = inner.jobs
    assert pub.shots == -(-expected // (TILE_COUNT if tiling else 1))


def test_pubs_keep_their_own_shots_within_one_job():
    inner, circuit = RecordingSampler(), build_pair_circuit()
    pubs = [(circuit, [0], 7), (circuit, [np.pi]), (circuit, [0], 50)]
    results = TiledSampler(inner, LINE.target).run(pubs, shots=20).result()
    assert [result.data.meas.get_counts() for result in results] == [
        {"00": 7},
        {"11": 20},
        {"00": 50},
    ]
    assert [[pub.shots for pub in job] for job in inner.jobs] == [[3, 7, 17]]


def test_register_keeps_its_name_and_bit_order():
    circuit = QuantumCircuit(3)
    circuit.add_register(ClassicalRegister(2, "readout"))
    circuit.x(0)
    circuit.cx(0, 1)
    circuit.cx(1, 2)
    circuit.x(2)
    circuit.measure([2, 0], [0, 1])
    (expected,) = StatevectorSampler().run([circuit], shots=5).result()
    for target in None, LINE.target:
        (result,) = TiledSampler(RecordingSampler(), target).run([circuit], shots=5).result()
        assert result.data.readout == expected.data.readout


@pytest.mark.parametrize("shots", [1, 2, 4])
def test_every_tile_is_equally_likely(shots):
    """Readout errors make each tile report its own index."""
    circuit, row_count = build_pair_circuit(), 300
    tiles = tiles_of(build_pair_circuit(measure=False), LINE)
    inner = build_flipping_sampler([tiles[1][0], tiles[2][1]])
    sampler = TiledSampler(inner, LINE.target, seed=0)
    (result,) = sampler.run([(circuit, np.zeros((row_count, 1)))], shots=shots).result()
    counts = (result.data.meas.array == np.arange(TILE_COUNT)).sum(axis=1)  # (rows, tiles)
    full_executions, remainder = divmod(shots, TILE_COUNT)
    assert set(counts.ravel()) == {full_executions, full_executions + 1}
    probability = remainder / TILE_COUNT
    tolerance = 5 * np.sqrt(probability * (1 - probability) / row_count)
    assert counts.mean(axis=0) == pytest.approx([shots / TILE_COUNT] * TILE_COUNT, abs=tolerance)


def test_seed_determines_the_dropped_samples():
    pub = build_pair_circuit(), np.full((40, 1), np.pi / 2), 1
    first, repeated, other = (
        TiledSampler(RecordingSampler(), LINE.target, seed=seed).run([pub]).result()[0].data.meas
        for seed in (0, 0, 1)
    )
    assert first == repeated != other


def test_expectation_value_is_the_mean_over_the_tiles():
    circuit = build_pair_circuit(measure=False)
    tiles = tiles_of(circuit, LINE)
    inner = build_flipping_sampler([tiles[0][0], tiles[1][0], tiles[1][1]])
    estimator = SamplerEstimator(TiledSampler(inner, LINE.target))
    job = estimator.run([(circuit, ["IZ", "ZI"], [0])], precision=shots_to_precision(30))
    assert job.result()[0].data.evs == pytest.approx([-1 / 3, 1 / 3])


@pytest.mark.parametrize("measure_first", [False, True])
def test_transpiled_circuit_runs_once_on_its_own_qubits(measure_first):
    circuit = build_pair_circuit(measure_first)
    circuit = transpile(circuit, LINE, initial_layout=[5, 4], seed_transpiler=0)
    if not measure_first:
        circuit.add_register(ClassicalRegister(2, "meas"))
        circuit.measure([5, 4], [0, 1])
    inner = build_flipping_sampler([5])
    (result,) = TiledSampler(inner, LINE.target).run([(circuit, [0])], shots=9).result()
    assert result.data.meas.get_counts() == {"01": 9}
    ((pub,),) = inner.jobs
    assert (pub.shots, pub.circuit.count_ops()) == (9, circuit.count_ops())


def test_rows_of_a_circuit_without_parameters_are_sampled_independently():
    circuit = build_pair_circuit().assign_parameters([np.pi / 2])
    sampler = TiledSampler(StatevectorSampler(seed=np.random.default_rng(0)), LINE.target)
    (result,) = sampler.run([(circuit, np.empty((2, 0)))], shots=100).result()
    assert result.data.meas.shape == (2,)
    assert result.data.meas[0] != result.data.meas[1]


@pytest.mark.parametrize("measurements", [[], [(0, 0)], [(0, 0), (0, 1)]])
def test_circuit_without_complete_final_measurements_is_rejected(measurements):
    inner, circuit = RecordingSampler(), QuantumCircuit(2, 2)
    for qubit, clbit in measurements:
        circuit.measure(qubit, clbit)
    with pytest.raises(ValueError, match="must end by measuring"):
        TiledSampler(inner, LINE.target).run([circuit])
    assert inner.jobs == []


@pytest.mark.parametrize(("tile_count", "width"), [(5, 2), (1, 3), (3, 8), (2, 11)])
def test_merged_samples_hold_the_bits_of_each_tile(tile_count, width):
    rng = np.random.default_rng(0)
    qubits = rng.permutation(30)[: tile_count * width].reshape(tile_count, width)
    outcomes = rng.random((2, 7, 30)) < 0.5  # (rows, executions, physical qubits)
    register = BitArray.from_bool_array(outcomes[:, :, np.sort(qubits, axis=None)], "little")
    expected = BitArray.from_bool_array(outcomes[:, :, qubits].reshape(2, -1, width), "little")
    assert np.array_equal(merge_tiles(register, get_clbit_indices(qubits)), expected.array)

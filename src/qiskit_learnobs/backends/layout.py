"""Placement of a logical circuit on a device: routed, tiled and in its instruction set."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from qiskit import ClassicalRegister, QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.circuit.library import RZGate
from qiskit.providers import BackendV2
from qiskit.transpiler import Target, generate_preset_pass_manager

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.backends.base import Tiles
from qiskit_learnobs.backends.calibration import (
    check_instructions,
    convert_delays,
    find_unsupported,
    get_error_rates,
)
from qiskit_learnobs.backends.routing import (
    ROUTING_BASIS,
    TRANSPILER_SEED,
    check_tiles,
    choose_tiles,
    find_degraded_qubits,
    route_on_tiles,
)
from qiskit_learnobs.backends.tile_selection import DeviceErrorRates, Tile
from qiskit_learnobs.circuits.layout import get_layout, undo_layout
from qiskit_learnobs.circuits.lowering import LoweringMode, lower_circuit
from qiskit_learnobs.circuits.program import NOISELESS

OPTIONS_KEY = "learnobs_placement"


class PlacementOptions(NamedTuple):
    """How to place a circuit. They travel in its metadata, so they pass through any wrapper.

    Attributes:
        tiling: Whether more than one copy may run.
        optimization_level: The transpiler's level.
        initial_layout: The physical qubit that each logical qubit starts on.
        tiles: The tiles of an earlier placement, on which the circuit must end.
        fixed_layout: The physical qubits of a circuit that must run unchanged.
        device_width: With ``fixed_layout``, the width of the physical circuit.
        free_instructions: With ``fixed_layout``, the numbers of leading and of trailing
            instructions that still have to be transpiled.
    """

    tiling: bool = True
    optimization_level: int = 2
    initial_layout: Sequence[int] | None = None
    tiles: Tiles | None = None
    fixed_layout: Sequence[int] | None = None
    device_width: int = 0
    free_instructions: tuple[int, int] = (0, 0)


@dataclass(frozen=True, eq=False)
class Placement:
    """A physical circuit, in which all copies share their parameters.

    Attributes:
        tiles: Qubit ``q`` of copy ``c`` ends on ``tiles[c][q]``. Any qubits that swaps pass through
            come last in each tile.
        columns: The index of each of the circuit's parameters among the logical circuit's.
        degraded_qubits: The qubits in use whose error rates are far above the device's median.
    """

    circuit: QuantumCircuit
    tiles: tuple[Tile, ...]
    columns: Sequence[int]
    degraded_qubits: Sequence[int] = ()
    target: Target | None = None

    def bind(self, values: Array) -> tuple[QuantumCircuit, Array]:
        """Return the physical circuit and its values, for logical values (rows, parameters)."""
        if self.columns or len(values) == 1:
            is_unchanged = list(self.columns) == list(range(values.shape[1]))
            return self.circuit, values if is_unchanged else values[:, self.columns]
        return self._parameterized_circuit, np.zeros((len(values), 1))

    @cached_property
    def _parameterized_circuit(self) -> QuantumCircuit:
        """The circuit and ``rz(0)``: primitives run a circuit without parameters only once."""
        rotation = QuantumCircuit(1)
        rotation.append(RZGate(Parameter("angle"), label=NOISELESS), [0])
        if self.target is not None and "rz" not in self.target:
            gates = self.target.operation_names_for_qargs(self.tiles[0][:1])
            rotation = transpile(rotation, basis_gates=sorted(gates), optimization_level=0)
        return self.circuit.compose(rotation, self.tiles[0][:1])


def tiles_of(circuit: QuantumCircuit, backend: BackendV2, *, tiling: bool = True) -> list[Tile]:
    """Return the physical qubits of each copy of a circuit, starting with the circuit's qubit 0.

    Args:
        circuit: A logical circuit, or a transpiled one, which runs once on its own qubits.
        backend: The device.
        tiling: Whether more than one copy may run.
    """
    if (layout := get_layout(undo_layout(circuit))) is not None:
        return [layout.qubits]
    logical = lower_circuit(circuit, LoweringMode.TIMED)[0].to_circuit()
    logical.metadata[OPTIONS_KEY] = PlacementOptions()
    return list(place_circuit(logical, backend.target, tiling=tiling).tiles)


def place_circuit(circuit: QuantumCircuit, target: Target | None, *, tiling: bool) -> Placement:
    """Place ``circuit`` by the `PlacementOptions` in its metadata.

    Without options, a circuit runs unchanged if there is no ``target``, or if it is in the
    target's instructions, has a layout or has the target's width. Otherwise the defaults apply.
    """
    options = PlacementOptions(*circuit.metadata.get(OPTIONS_KEY, ()))
    if target is not None and OPTIONS_KEY not in circuit.metadata:
        if circuit.layout is not None or circuit.num_qubits == target.num_qubits:
            check_instructions(circuit, target)
        if find_unsupported(circuit, target) is None:
            options = PlacementOptions(fixed_layout=range(circuit.num_qubits))
    degraded: list[int] = []
    if target is not None and options.fixed_layout is None:
        physical, tiles, degraded = _tile_circuit(circuit, target, options, tiling)
    else:
        physical, tiles = _map_circuit(circuit, target, options)
    physical.metadata = {}
    column_of = {parameter: column for column, parameter in enumerate(circuit.parameters)}
    columns = [column_of[parameter] for parameter in physical.parameters]
    return Placement(physical, tuple(tiles), columns, degraded, target)


def _tile_circuit(
    circuit: QuantumCircuit, target: Target, options: PlacementOptions, tiling: bool
) -> tuple[QuantumCircuit, list[Tile], list[int]]:
    rates, level = get_error_rates(target), options.optimization_level
    circuit, tiling = convert_delays(circuit, target), tiling and options.tiling
    if not rates.coupling_errors and target.build_coupling_map() is None:
        pairs = combinations(range(target.num_qubits), 2)
        rates, tiling = DeviceErrorRates(rates.qubit_errors, dict.fromkeys(pairs, 0.0)), False
    if circuit.has_control_flow_op() or any(
        len(step.qubits) > 2 and step.name != "barrier" for step in circuit.data
    ):
        # A device evaluates conditions one after another, so each copy would delay the others.
        tiling = tiling and not circuit.has_control_flow_op()
        circuit = transpile(circuit, basis_gates=ROUTING_BASIS, optimization_level=0)
    if options.tiles:
        tiles = [tuple(tile) for tile in options.tiles][: None if tiling else 1]
        check_tiles(tiles, rates, circuit.num_qubits)
        routed = route_on_tiles(circuit, rates, tiles, level)
    else:
        routed, tiles = choose_tiles(circuit, rates, tiling, level, options.initial_layout)
    physical, final = _translate(_copy_to_tiles(routed, tiles, target.num_qubits), target, level)
    degraded = find_degraded_qubits(routed, rates, tiles)
    return physical, [tuple(final[qubit] for qubit in tile) for tile in tiles], degraded


def _map_circuit(
    circuit: QuantumCircuit, target: Target | None, options: PlacementOptions
) -> tuple[QuantumCircuit, list[Tile]]:
    """Put a circuit on its fixed layout, and transpile only its free instructions."""
    tile = tuple(options.fixed_layout or range(circuit.num_qubits))
    width = max(circuit.num_qubits, options.device_width)
    if target is None:
        return _copy_to_tiles(circuit, [tile], width), [tile]
    circuit, level = convert_delays(circuit, target), options.optimization_level
    start, stop = options.free_instructions[0], len(circuit.data) - options.free_instructions[1]
    physical = _copy_to_tiles(_slice_circuit(circuit, start, stop), [tile], width)
    if start:
        routed = route_on_tiles(
            _slice_circuit(circuit, 0, start), get_error_rates(target), [tile], 0
        )
        # Level 1 cannot absorb a permutation into the final layout.
        prefix, _ = _translate(_copy_to_tiles(routed, [tile], width), target, min(level, 1))
        physical.compose(prefix, front=True, inplace=True)
    if stop < len(circuit.data):
        suffix = _copy_to_tiles(_slice_circuit(circuit, stop, None), [tile], width)
        suffix, final = _translate(suffix, target, level, routing_method="sabre")
        physical.compose(suffix, inplace=True)
        tile = tuple(final[qubit] for qubit in tile)
    return physical, [tile]


def _slice_circuit(circuit: QuantumCircuit, start: int, stop: int | None) -> QuantumCircuit:
    result = circuit.copy_empty_like()
    for instruction in circuit.data[start:stop]:
        result.append(instruction, copy=False)
    return result


def _copy_to_tiles(circuit: QuantumCircuit, tiles: Sequence[Tile], width: int) -> QuantumCircuit:
    physical = QuantumCircuit(width)
    if len(tiles) == 1:
        physical.add_bits(circuit.clbits)
        for register in circuit.cregs:
            physical.add_register(register)
    elif circuit.num_clbits:
        physical.add_register(ClassicalRegister(len(tiles) * circuit.num_clbits, "c0"))
    for index, tile in enumerate(tiles):
        clbits = range(index * circuit.num_clbits, (index + 1) * circuit.num_clbits)
        physical.compose(circuit, tile[: circuit.num_qubits], clbits, inplace=True)
    return physical


def _translate(
    circuit: QuantumCircuit, target: Target, level: int, routing_method: str = "none"
) -> tuple[QuantumCircuit, list[int]]:
    """Transpile a circuit on physical qubits. Also return the qubit that each one ends on."""
    pass_manager = generate_preset_pass_manager(
        target=target,
        initial_layout=list(range(target.num_qubits)),
        routing_method=routing_method,
        optimization_level=level,
        seed_transpiler=TRANSPILER_SEED,
        qubits_initially_zero=routing_method == "none",
    )
    pass_manager.scheduling = None  # it raises for a delay that is not aligned on the device
    translated = pass_manager.run(circuit)
    return translated, translated.layout.final_index_layout()

"""The choice of physical qubits for a circuit, and the swaps that it needs on them."""

from collections.abc import Sequence

import numpy as np
from qiskit import QuantumCircuit, QuantumRegister, transpile
from qiskit.transpiler import CouplingMap
from scipy.sparse.csgraph import connected_components

from qiskit_learnobs.arrays import Array, Mask
from qiskit_learnobs.backends.calibration import iterate_instructions
from qiskit_learnobs.backends.tile_selection import (
    DEGRADED_ERROR_RATIO,
    DeviceErrorRates,
    Tile,
    select_tiles,
)
from qiskit_learnobs.circuits.instructions import DYNAMIC, NON_GATES
from qiskit_learnobs.errors import LearnobsError

TRANSPILER_SEED = 0  # the same circuit and calibration always give the same qubits
ROUTING_BASIS = ["rx", "ry", "rz", "u", "cx", "cz", "swap", *sorted(NON_GATES - {"barrier"})]


def choose_tiles(
    circuit: QuantumCircuit,
    rates: DeviceErrorRates,
    tiling: bool,
    optimization_level: int,
    initial_layout: Sequence[int] | None,
) -> tuple[QuantumCircuit, list[Tile]]:
    """Return the circuit as it runs on each tile, with any swaps, and the tiles."""
    _check_width(rates, circuit.num_qubits, initial_layout)
    gate_counts = _count_two_qubit_gates(circuit)
    if initial_layout is not None:
        couplings = rates.mask_operational()[1][np.ix_(initial_layout, initial_layout)]
        if couplings[gate_counts > 0].all():
            return circuit, [tuple(initial_layout)]
        routed, tile = _route_on_device(circuit, rates, optimization_level, initial_layout)
        return routed, [tile]
    if tiles := select_tiles(rates, gate_counts, tiling=tiling):
        return circuit, tiles
    routed, tile = _route_on_device(circuit, rates, optimization_level, None)
    tiles = select_tiles(rates, _count_two_qubit_gates(routed), tiling=tiling) or [tile]
    # Route as a later call will, which knows only the tiles.
    return route_on_tiles(circuit, rates, tiles, optimization_level), tiles


def route_on_tiles(
    circuit: QuantumCircuit, rates: DeviceErrorRates, tiles: Sequence[Tile], optimization_level: int
) -> QuantumCircuit:
    """Route on the couplings that all tiles have, so that qubit ``q`` ends at index ``q``.

    Every qubit starts in ``|0>``, so its starting index is free: the circuit is routed backwards.
    """
    width, required = circuit.num_qubits, _count_two_qubit_gates(circuit) > 0

    def intersect_tiles(couplings: Mask) -> Mask:
        return np.logical_and.reduce([couplings[np.ix_(tile, tile)] for tile in tiles])

    if intersect_tiles(rates.mask_operational()[1])[:width, :width][required].all():
        return circuit
    for couplings in (rates.mask_low_error()[1], rates.mask_operational()[1]):
        edges = intersect_tiles(couplings)
        labels = connected_components(edges)[1]
        if (labels[:width, None] == labels[:width])[required].all():
            coupling_map = CouplingMap()
            for index in range(len(edges)):
                coupling_map.add_physical_qubit(index)
            for pair in np.argwhere(edges).tolist():
                coupling_map.add_edge(*pair)
            layout = list(range(width))
            if DYNAMIC.isdisjoint(circuit.count_ops()):
                return _route(circuit.inverse(), coupling_map, layout, optimization_level).inverse()
            # There is no inverse. Swaps alone, without optimisation, are valid in either order.
            return _route(circuit.reverse_ops(), coupling_map, layout, 0).reverse_ops()
    is_broken = np.isfinite(rates.couplings) & ~rates.mask_operational()[1]
    qubits = [qubit for tile in tiles for qubit in tile if is_broken[qubit, list(tile)].any()]
    reason = "are not joined by the working couplings that the circuit needs"
    raise build_tile_error(qubits or tiles[0], reason)


def find_degraded_qubits(
    circuit: QuantumCircuit, rates: DeviceErrorRates, tiles: Sequence[Tile]
) -> list[int]:
    """Return the qubits whose error, or that of a coupling in use, is far above the median."""
    physical = np.array(tiles)
    qubits, couplings = rates.mask_low_error(DEGRADED_ERROR_RATIO)
    a, b = (physical[:, ends] for ends in np.nonzero(_count_two_qubit_gates(circuit)))
    return sorted(
        {*physical[~qubits[physical]].tolist(), *a[~couplings[a, b] & qubits[b]].tolist()}
    )


def check_tiles(tiles: Sequence[Tile], rates: DeviceErrorRates, width: int) -> None:
    """Check that the tiles of an earlier placement still exist and work."""
    qubits, is_working = [qubit for tile in tiles for qubit in tile], rates.mask_operational()[0]
    if len(set(qubits)) < len(qubits) or set(map(len, tiles)) != {max(len(tiles[0]), width)}:
        raise ValueError(f"tiles must be disjoint, equally long and >= {width} long; got {tiles}.")
    if missing := set(qubits) - set(range(len(is_working))):
        raise build_tile_error(list(missing), "are not on this device")
    if broken := [qubit for qubit in qubits if not is_working[qubit]]:
        raise build_tile_error(broken, "are now broken")


def build_tile_error(qubits: Sequence[int], reason: str) -> LearnobsError:
    """Build the error for qubits of an earlier placement that can no longer be used."""
    return LearnobsError(f"The qubits {sorted(qubits)}, where this model was measured, {reason}.")


def _check_width(rates: DeviceErrorRates, width: int, layout: Sequence[int] | None) -> None:
    is_working = rates.mask_operational()[0]
    if width > is_working.sum():
        detail = f", of which {is_working.sum()} work" if not is_working.all() else ""
        raise ValueError(
            f"The circuit needs {width} qubits, but the device has {len(is_working)}{detail}."
        )
    if layout is not None:
        if len(layout) != width or len(set(layout) & set(range(len(is_working)))) != width:
            raise ValueError(
                f"initial_layout must name {width} different qubits from 0 to "
                f"{len(is_working) - 1}, got {list(layout)}."
            )
        if broken := [qubit for qubit in layout if not is_working[qubit]]:
            raise ValueError(f"initial_layout names broken qubits: {broken}.")


def _count_two_qubit_gates(circuit: QuantumCircuit) -> Array:
    counts = np.zeros((circuit.num_qubits,) * 2)
    for instruction, qubits in iterate_instructions(circuit):
        if len(qubits) == 2 and instruction.name not in NON_GATES:
            counts[qubits] += 3 if instruction.name == "swap" else 1
    return counts + counts.T


def _route_on_device(
    circuit: QuantumCircuit,
    rates: DeviceErrorRates,
    optimization_level: int,
    layout: Sequence[int] | None,
) -> tuple[QuantumCircuit, Tile]:
    """Return the routed circuit on only the qubits that it uses, and those qubits as a tile."""
    region = rates.find_largest_component()
    if circuit.num_qubits > len(region):
        raise ValueError(
            f"The circuit needs {circuit.num_qubits} connected qubits, but the device's working "
            f"couplings connect at most {len(region)}."
        )
    if isolated := sorted(set(layout or ()) - set(region)):
        raise ValueError(f"initial_layout names qubits cut off by broken couplings: {isolated}.")
    coupling_map = CouplingMap(
        np.argwhere(rates.mask_operational()[1][np.ix_(region, region)]).tolist()
    )
    start = [region.index(qubit) for qubit in layout] if layout else None
    routed = _route(circuit, coupling_map, start, optimization_level)
    steps = [(step, [routed.find_bit(q).index for q in step.qubits]) for step in routed.data]
    final = routed.layout.final_index_layout()
    used = list(dict.fromkeys([*final, *(qubit for _, qubits in steps for qubit in qubits)]))
    compact = QuantumCircuit(QuantumRegister(len(used), "q"), *routed.cregs)
    for step, qubits in steps:
        compact.append(step.operation, [used.index(qubit) for qubit in qubits], step.clbits)
    return compact, tuple(region[qubit] for qubit in used)


def _route(
    circuit: QuantumCircuit, coupling_map: CouplingMap, layout: list[int] | None, level: int
) -> QuantumCircuit:
    return transpile(
        circuit,
        coupling_map=coupling_map,
        basis_gates=ROUTING_BASIS,
        initial_layout=layout,
        optimization_level=level,
        seed_transpiler=TRANSPILER_SEED,
        qubits_initially_zero=False,
    )

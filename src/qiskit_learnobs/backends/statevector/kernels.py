"""Forward and adjoint passes over a state, vectorized across rows or across tiles.

An operation array has one row ``(x, z, sign, size, column, run_length, mask)`` per operation. It
defines ``(W·ψ)[i ^ x] = sign · (−1)^|i & z| · ψ[i]`` on the first ``size`` amplitudes.

- With ``run_length == 0``, the operation applies the rotation ``cos + sin·W``.
- Otherwise it evaluates ``<ψ|W|ψ>``. A run of ``run_length > 1`` expectations with the same ``x``
  shares one Walsh-Hadamard transform over the bits in ``mask``, the only bits that their signs
  depend on. In such a run, ``z`` holds only those bits, packed contiguously.

``column`` indexes the arrays ``cos``, ``sin`` and ``results``: first the slots, then the constant
angles, then the expectations. For an expectation, ``sin`` holds the cotangent.
"""

from math import factorial
from typing import Any

import numpy as np

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.backends.statevector.runtime import allocate_vectors, kernel
from qiskit_learnobs.backends.statevector.simd import (
    NUM_LANES,
    count_bits,
    load_rows,
    load_vector,
    make_vector,
    store_rows,
    store_vector,
    subroutine,
)

X, Z, SIGN, SIZE, COLUMN, RUN_LENGTH, MASK = range(7)
EXPECTATIONS, GRADIENT, AMPLITUDES = range(3)  # values of ``mode``

_SIGNS = np.array([1.0, -1.0])
_TAYLOR_COEFFS = np.array([(-1) ** (n // 2) / factorial(n) for n in range(22)])
_ROUNDING_OFFSET = 1.5 * 2.0**52  # a sum with this has no fractional bits
_PI_HIGH, _PI_LOW = 3.1415926534682512, 1.2154201013012384e-10  # _PI_HIGH has 33 significant bits
_MAX_REDUCIBLE_ANGLE = 2.0**20  # up to this angle, periods * _PI_HIGH is exact


@subroutine
def _compute_sincos(cos: Array, sin: Array, start: int, stop: int) -> None:
    """Replace the angles in ``sin`` by ``±sin(angle/2)``, and write ``±cos(angle/2)`` to ``cos``.

    The common sign is a global phase, so the series only has to cover ``[−π/2, π/2]``. On small
    circuits, scalar sin and cos would take as long as the gates.
    """
    for column in range(start, stop):
        for lane in range(NUM_LANES):
            angle = sin[column, lane]
            if abs(angle) > _MAX_REDUCIBLE_ANGLE:
                sin[column, lane] = np.arctan2(np.sin(angle), np.cos(angle))
        half_angle = load_vector(sin, column) * make_vector(0.5)
        offset = make_vector(_ROUNDING_OFFSET)
        periods = half_angle * make_vector(1 / np.pi) + offset - offset
        half_angle = half_angle - periods * make_vector(_PI_HIGH) - periods * make_vector(_PI_LOW)
        square, even, odd = half_angle * half_angle, make_vector(0.0), make_vector(0.0)
        for n in range(len(_TAYLOR_COEFFS) - 2, -1, -2):
            even = even * square + make_vector(_TAYLOR_COEFFS[n])
            odd = odd * square + make_vector(_TAYLOR_COEFFS[n + 1])
        store_vector(cos, column, even)
        store_vector(sin, column, odd * half_angle)


@subroutine
def _apply_walsh_transform(values: Array, size: int) -> None:
    """Set ``values[z] = Σ_i (−1)^|i & z| · values[i]`` in place."""
    stride = 1
    while stride < size:
        for pair in range(size >> 1):
            i = pair + (pair & -stride)
            a, b = load_vector(values, i), load_vector(values, i + stride)
            store_vector(values, i, a + b)
            store_vector(values, i + stride, a - b)
        stride *= 2


@subroutine
def _run_forward_pass(
    ops: Indices,
    index: int,
    stop: int,
    psi: Array,
    scratch: Array,
    cos: Array,
    sin: Array,
    results: Array,
    mode: int,
) -> None:
    while index < stop:
        x, z, size, column = ops[index, X], ops[index, Z], ops[index, SIZE], ops[index, COLUMN]
        sign, run_length = make_vector(ops[index, SIGN]), ops[index, RUN_LENGTH]
        high_mask = -(x & -x)  # n + (n & high_mask) inserts a 0 into n at the lowest set bit of x
        num_pairs, multiplicity = (size >> 1, 2) if x else (size, 1)
        if not run_length:
            c, s = load_vector(cos, column), load_vector(sin, column) * sign
            for pair in range(num_pairs):
                i = pair + (pair & high_mask)
                i ^= x & -(count_bits(i & z) & 1)
                a, b = load_vector(psi, i), load_vector(psi, i ^ x)
                store_vector(psi, i, c * a - s * b)
                store_vector(psi, i ^ x, c * b + s * a)
        elif mode == EXPECTATIONS and run_length == 1:
            total = make_vector(0.0)
            for pair in range(num_pairs):
                i = pair + (pair & high_mask)
                z_sign = make_vector(_SIGNS[count_bits(i & z) & 1])
                total = total + z_sign * load_vector(psi, i) * load_vector(psi, i ^ x)
            store_vector(results, column, total * sign * make_vector(multiplicity))
        elif mode == EXPECTATIONS:
            mask = ops[index, MASK]
            num_keys, sum_mask, base = 1 << count_bits(mask), (size - 1) & ~(mask | x & -x), 0
            for key in range(num_keys):
                total, offset = make_vector(0.0), 0
                for _ in range(num_pairs >> count_bits(mask)):
                    i = base | offset
                    total = total + load_vector(psi, i) * load_vector(psi, i ^ x)
                    offset = (offset - sum_mask) & sum_mask  # the next submask of sum_mask
                store_vector(scratch, key, total * make_vector(multiplicity))
                base = (base - mask) & mask
            _apply_walsh_transform(scratch, num_keys)
            for k in range(np.uint64(index), np.uint64(index + run_length)):
                value = load_vector(scratch, ops[k, Z]) * make_vector(ops[k, SIGN])
                store_vector(results, ops[k, COLUMN], value)
        index += max(run_length, 1)


@subroutine
def _accumulate_adjoint(psi: Array, adjoint: Array, i: int, x: int, weight: Any) -> None:
    u, v = load_vector(adjoint, i), load_vector(adjoint, i ^ x)
    store_vector(adjoint, i, u + weight * load_vector(psi, i ^ x))
    store_vector(adjoint, i ^ x, v + weight * load_vector(psi, i))


@subroutine
def _run_backward_pass(
    ops: Indices,
    start: int,
    stop: int,
    psi: Array,
    adjoint: Array,
    scratch: Array,
    cos: Array,
    sin: Array,
    results: Array,
) -> None:
    """Invert the rotations on ``psi`` and ``adjoint = Σ cotangent·W·ψ``; sum ``<adjoint|W|ψ>``."""
    while stop > start:
        index = stop - max(ops[stop - 1, RUN_LENGTH], 1)
        x, z, size, column = ops[index, X], ops[index, Z], ops[index, SIZE], ops[index, COLUMN]
        sign, run_length = make_vector(ops[index, SIGN]), ops[index, RUN_LENGTH]
        high_mask, num_pairs = -(x & -x), size >> 1 if x else size
        s = load_vector(sin, column) * sign
        if not run_length:
            c, positive, negative = load_vector(cos, column), make_vector(0.0), make_vector(0.0)
            for pair in range(num_pairs):
                i = pair + (pair & high_mask)
                i ^= x & -(count_bits(i & z) & 1)
                a, b = load_vector(psi, i), load_vector(psi, i ^ x)
                u, v = load_vector(adjoint, i), load_vector(adjoint, i ^ x)
                positive, negative = positive + v * a, negative + u * b
                store_vector(psi, i, c * a + s * b)
                store_vector(psi, i ^ x, c * b - s * a)
                store_vector(adjoint, i, c * u + s * v)
                store_vector(adjoint, i ^ x, c * v - s * u)
            total = load_vector(results, column) + (positive - negative) * sign
            store_vector(results, column, total)
        elif run_length == 1:
            for pair in range(num_pairs):
                i = pair + (pair & high_mask)
                z_sign = make_vector(_SIGNS[count_bits(i & z) & 1])
                _accumulate_adjoint(psi, adjoint, i, x, s * z_sign)
        else:
            mask = ops[index, MASK]
            num_keys, sum_mask, base = 1 << count_bits(mask), (size - 1) & ~(mask | x & -x), 0
            for key in range(num_keys):
                store_vector(scratch, key, make_vector(0.0))
            for k in range(np.uint64(index), np.uint64(stop)):
                weight = load_vector(sin, ops[k, COLUMN]) * make_vector(ops[k, SIGN])
                store_vector(scratch, ops[k, Z], load_vector(scratch, ops[k, Z]) + weight)
            _apply_walsh_transform(scratch, num_keys)
            for key in range(num_keys):
                weight, offset = load_vector(scratch, key), 0
                for _ in range(num_pairs >> count_bits(mask)):
                    _accumulate_adjoint(psi, adjoint, base | offset, x, weight)
                    offset = (offset - sum_mask) & sum_mask
                base = (base - mask) & mask
        stop = index


@kernel
def simulate_rows(
    ops: Indices,
    subcircuits: Indices,
    constant_angles: Array,
    initial_states: Array,
    angles: Array,
    cotangent: Array,
    out: Array,
    mode: int,
    start: int,
    stop: int,
) -> None:
    """Simulate small subcircuits for rows ``start:stop``, with one row of ``angles`` per lane.

    Args:
        ops: Operation array of all subcircuits, shape (operations, 7).
        subcircuits: One row ``(op_start, op_stop, size, loaded_bits)`` per subcircuit.
        constant_angles: Angles of the rotations that have no slot.
        initial_states: Shape (states, amplitudes). A subcircuit with ``loaded_bits > 0`` starts
            from the state that ``angles[row, -1]`` indexes, and any other from ``|0…0>``.
        angles: Shape (rows, slots).
        cotangent: Shape (rows, outputs) for ``GRADIENT``, and empty otherwise.
        out: Receives the results in ``out[start:stop]``.
        mode: ``EXPECTATIONS``, ``GRADIENT`` or ``AMPLITUDES``.
    """
    num_slots, max_size, total_size = angles.shape[1], 1, 0
    for k in range(len(subcircuits)):
        max_size, total_size = max(max_size, subcircuits[k, 2]), total_size + subcircuits[k, 2]
    num_angles = num_slots + len(constant_angles)
    width = num_angles + (out.shape[1], cotangent.shape[1], total_size)[mode]
    buffer = allocate_vectors(3 * (width + max_size))
    sin, results, cos = buffer[:width], buffer[width : 2 * width], buffer[2 * width :]
    psi, adjoint, scratch = cos[width:], cos[width + max_size :], cos[width + 2 * max_size :]
    weights, outputs = sin[num_angles:], results if mode == GRADIENT else results[num_angles:]
    for column in range(width):
        store_vector(results, column, make_vector(0.0))
    for column in range(num_slots, num_angles):
        store_vector(sin, column, make_vector(constant_angles[column - num_slots]))
    _compute_sincos(cos, sin, num_slots, num_angles)

    for row in range(start, stop, NUM_LANES):
        load_rows(angles, row, stop, sin)
        load_rows(cotangent, row, stop, weights)
        _compute_sincos(cos, sin, np.int64(0), num_slots)
        for slot in range(num_slots):
            store_vector(results, slot, make_vector(0.0))
        offset = 0
        for k in range(len(subcircuits)):
            op_start, op_stop, size = subcircuits[k, 0], subcircuits[k, 1], subcircuits[k, 2]
            for i in range(size):
                store_vector(psi, i, make_vector(i == 0))
            if subcircuits[k, 3]:
                for lane in range(NUM_LANES):
                    state_index = np.uint64(angles[min(row + lane, stop - 1), num_slots - 1])
                    for i in range(initial_states.shape[1]):
                        psi[i, lane] = initial_states[state_index, i]
            _run_forward_pass(ops, op_start, op_stop, psi, scratch, cos, sin, results, mode)
            if mode == GRADIENT:
                for i in range(size):
                    store_vector(adjoint, i, make_vector(0.0))
                _run_backward_pass(ops, op_start, op_stop, psi, adjoint, scratch, cos, sin, results)
            elif mode == AMPLITUDES:
                for i in range(size):
                    store_vector(outputs, offset + i, load_vector(psi, i))
                offset += size
        store_rows(out, row, stop, outputs)


@kernel
def simulate_tiles(
    ops: Indices,
    z_masks: Indices,
    offsets: Indices,
    origins: Indices,
    state: Array,
    cosines: Array,
    sines: Array,
    totals: Array,
    mode: int,
) -> None:
    """Apply one stage to one row's large state, with one cache-sized tile per lane.

    Args:
        ops: Operation array in tile coordinates, with columns numbered from 0.
        z_masks: Each operation's ``z`` on the index of the full state.
        offsets: A tile is ``state[0, origin ^ offsets]``. No operation couples two tiles.
        origins: The origin of each tile. Its length is a multiple of ``NUM_LANES``.
        state: Shape (1, size), or (2, size) with the adjoint state in ``state[1]``.
        cosines: ``cos(angle/2)`` of each operation.
        sines: ``sin(angle/2)`` of each rotation, and the cotangent of each expectation.
        totals: Accumulates each operation's expectation value or derivative.
        mode: As in `simulate_rows`. ``GRADIENT`` runs the stage backwards.
    """
    num_ops, size, has_rotations = len(ops), len(offsets), False
    psi, adjoint, scratch = allocate_vectors(size), allocate_vectors(size), allocate_vectors(size)
    cos, sin = allocate_vectors(num_ops), allocate_vectors(num_ops)
    results, signs = allocate_vectors(num_ops), allocate_vectors(num_ops)
    for k in range(num_ops):
        store_vector(cos, k, make_vector(cosines[k]))
        has_rotations |= ops[k, RUN_LENGTH] == 0
    for tile in range(0, len(origins), NUM_LANES):
        for k in range(num_ops):
            for lane in range(NUM_LANES):
                signs[k, lane] = _SIGNS[count_bits(origins[tile + lane] & z_masks[k]) & 1]
            store_vector(sin, k, load_vector(signs, k) * make_vector(sines[k]))
            store_vector(results, k, make_vector(0.0))
        _copy_tiles(state[0], psi, offsets, origins[tile:], False)
        if mode == GRADIENT:
            _copy_tiles(state[1], adjoint, offsets, origins[tile:], False)
            _run_backward_pass(ops, np.int64(0), num_ops, psi, adjoint, scratch, cos, sin, results)
            _copy_tiles(state[1], adjoint, offsets, origins[tile:], True)
        else:
            _run_forward_pass(ops, np.int64(0), num_ops, psi, scratch, cos, sin, results, mode)
        if has_rotations:
            _copy_tiles(state[0], psi, offsets, origins[tile:], True)
        for k in range(num_ops):
            for lane in range(NUM_LANES):
                totals[k] += signs[k, lane] * results[k, lane]


@subroutine
def _copy_tiles(
    state: Array, tiles: Array, offsets: Indices, origins: Indices, to_state: bool
) -> None:
    for i in range(len(offsets)):
        offset = offsets[i]
        for lane in range(NUM_LANES):
            if to_state:
                state[np.uint64(offset ^ origins[lane])] = tiles[i, lane]
            else:
                tiles[i, lane] = state[np.uint64(offset ^ origins[lane])]

"""Kernels that simulate noisy shots as a tree of pure states.

All shots of all rows start as one branch with one state. A branch splits only where its shots
differ: in an angle, in a Kraus operator, or in a measured outcome.

A schedule has one row for each step: its kind, the number of qubits in the state before it, its
operand (the index of an angle, a channel or a measured qubit), and the number and positions of the
qubits that it acts on.
"""

from typing import NamedTuple

import numpy as np

from qiskit_learnobs.arrays import AnyArray, Array, Codes, Complex, Indices
from qiskit_learnobs.backends.statevector.runtime import kernel

ADD_QUBIT, ROTATE, APPLY_CHANNEL, MEASURE = range(4)
KIND, WIDTH, OPERAND, ARITY, POSITIONS = range(5)
_MAX_CALL_WORK = 2**25  # amplitudes and shots touched between two checks for Ctrl-C

type _Row = tuple[complex, complex, complex, complex]


class KrausChannels(NamedTuple):
    """Flattened Kraus operators, with the most probable operator of each channel first.

    Attributes:
        effects: ``K†K`` for each operator, whose expectation value is its probability.
        starts: The offset of each channel's operators, and the end of the last.
        error_bounds: For each channel, a bound on the probability of any but the first operator.
    """

    operators: Complex
    effects: Complex
    starts: Indices
    error_bounds: Array


class SortedAngles(NamedTuple):
    """Angles as integer ``keys`` and as ``exp(i·angle)``, and the ``order`` that sorts the rows."""

    keys: AnyArray
    phases: Complex
    order: Indices


@kernel
def advance_branches(
    top: int,
    branches: Indices,
    states: Complex,
    steps: Indices,
    channels: KrausChannels,
    rows: SortedAngles,
    readout: tuple[Complex, Array, Indices, Codes],
    buffers: tuple[AnyArray, AnyArray, AnyArray],
    rng: np.random.Generator,
) -> int:
    """Advance the stack of branches by a bounded amount of work.

    A branch is (its next step, the start and end of its shots in ``items``, whether the ``choices``
    of that step are sampled). An item is its row · 2³² + its shot. States are not kept normalised.

    Returns:
        The index of the top of the stack, or -1 once it is empty.
    """
    items, scratch, choices = buffers
    keys, phases, _ = rows
    eigenbases, one_probabilities, clbits, samples = readout
    operators, effects, starts, error_bounds = channels
    hazards = -np.log1p(-np.minimum(error_bounds, 1 - 1e-16))
    hazard_to_next_error = rng.standard_exponential()
    work = 0
    while top >= 0 and work < _MAX_CALL_WORK:
        step, start, end, is_sampled = (
            branches[top, 0],
            branches[top, 1],
            branches[top, 2],
            branches[top, 3],
        )
        kind, operand, position = steps[step, KIND], steps[step, OPERAND], steps[step, POSITIONS]
        size, split = 1 << steps[step, WIDTH], end
        work += size + 16
        if kind == ADD_QUBIT:
            for index in range(size, 2 * size):
                states[top, index] = 0
        elif kind == ROTATE:
            key = keys[items[start] >> 32, operand]
            if key == keys[items[end - 1] >> 32, operand]:
                _apply_phase(states, top, size, position, phases[items[start] >> 32, operand])
            else:
                split = start + 1
                while keys[items[split] >> 32, operand] == key:
                    split += 1
        elif kind == APPLY_CHANNEL:
            exposure = hazards[operand] * (end - start)
            if not is_sampled and hazard_to_next_error >= exposure:
                hazard_to_next_error -= exposure
            elif not is_sampled:
                channel_effects = effects[starts[operand] : starts[operand + 1]]
                probabilities = (
                    _compute_kraus_probabilities(states[top, :size], steps[step], channel_effects)
                    / error_bounds[operand]
                )
                first = start + int(hazard_to_next_error / hazards[operand])
                _sample_errors(
                    items, scratch, choices, start, first, end, hazards[operand], probabilities, rng
                )
                hazard_to_next_error, is_sampled = rng.standard_exponential(), 1
                work += end - start
            choice = choices[start] if is_sampled else 0
            if is_sampled and choice != choices[end - 1]:
                split = start + np.searchsorted(choices[start:end], choice, side="right")
            else:
                arity = steps[step, ARITY]
                offset = starts[operand] + (choice << 2 * arity)
                if arity == 1:
                    _apply_one_qubit(states, top, size, position, operators, offset)
                elif arity == 2:
                    _apply_two_qubits(
                        states, top, size, position, steps[step, POSITIONS + 1], operators, offset
                    )
                else:
                    _apply_matrix(states[top, :size], steps[step], operators[offset:])
        else:
            if not is_sampled:
                probability = _rotate_to_eigenbasis(
                    states, top, size, position, eigenbases, operand
                )
                clbit, given_zero, given_one = (
                    clbits[operand],
                    one_probabilities[operand, 0],
                    one_probabilities[operand, 1],
                )
                zeros, ones, byte = start, 0, samples.shape[2] - 1 - (clbit >> 3)
                for index in range(start, end):
                    item, uniform = items[index], rng.random()
                    is_one = uniform < probability
                    # The same uniform number also decides the readout error.
                    threshold = (
                        probability * given_one
                        if is_one
                        else probability + (1 - probability) * given_zero
                    )
                    if clbit >= 0:
                        bit = np.uint8(uniform < threshold) << np.uint8(clbit & 7)
                        samples[item >> 32, item & 0xFFFFFFFF, byte] |= bit
                    items[zeros] = scratch[ones] = item
                    zeros, ones = zeros + (not is_one), ones + is_one
                work += end - start
                if step + 1 == len(steps):
                    top -= 1
                    continue
                for index in range(ones):
                    items[zeros + index] = scratch[index]
                choices[start], choices[end - 1] = zeros == start, ones > 0
                if ones and zeros > start:
                    split, choices[zeros] = zeros, 1
                is_sampled = 1
            if split == end:
                _remove_qubit(states, top, size, position, choices[start])
        if split == end:
            branches[top, 0], branches[top, 3] = step + 1, 0
            continue
        for index in range(size):
            states[top + 1, index] = states[top, index]
        low, high = (top + 1, top) if split - start < end - split else (top, top + 1)
        branches[low, 0], branches[low, 1], branches[low, 2], branches[low, 3] = (
            step,
            start,
            split,
            is_sampled,
        )
        branches[high, 0], branches[high, 1], branches[high, 2], branches[high, 3] = (
            step,
            split,
            end,
            is_sampled,
        )
        top += 1
    return top


@kernel
def _sample_errors(
    items: AnyArray,
    scratch: AnyArray,
    choices: AnyArray,
    start: int,
    first: int,
    end: int,
    hazard: float,
    probabilities: Array,
    rng: np.random.Generator,
) -> None:
    """Sample a Kraus operator for each shot, and stably sort the shots by it.

    From ``first`` on, shots are candidates for an error at the rate ``hazard``. A candidate takes
    operator k with ``probabilities[k]``, and otherwise the first operator.
    """
    kept, moved, next_error = start, 0, min(first, end - 1)
    moved_choices = np.empty(end - start, dtype=np.int32)
    for index in range(start, end):
        choice = 0
        if index == next_error:
            next_error += 1 + int(min(rng.standard_exponential() / hazard, end))
            uniform = rng.random()
            for candidate in range(1, len(probabilities)):
                uniform -= probabilities[candidate]
                if uniform < 0:
                    choice = candidate
                    break
        if choice:
            scratch[moved], moved_choices[moved] = items[index], choice
            moved += 1
        else:
            items[kept], choices[kept] = items[index], 0
            kept += 1
    for candidate in range(1, len(probabilities) if moved else 0):
        for index in range(moved):
            if moved_choices[index] == candidate:
                items[kept], choices[kept] = scratch[index], candidate
                kept += 1


@kernel
def _compute_kraus_probabilities(state: Complex, step: Indices, effects: Complex) -> Array:
    """Normalise the state, and return the expectation value of each ``K†K``."""
    offsets = _compute_offsets(step)
    size = len(offsets)
    reduced = np.zeros((size, size), dtype=np.complex128)
    for index in range(len(state)):
        if not index & offsets[-1]:
            for a in range(size):
                for b in range(size):
                    reduced[a, b] += (
                        state[index | offsets[a]].conjugate() * state[index | offsets[b]]
                    )
    norm = 0.0
    for a in range(size):
        norm += reduced[a, a].real
    scale = 1 / np.sqrt(norm)
    for index in range(len(state)):
        state[index] *= scale
    probabilities = np.zeros(len(effects) // size**2)
    for k in range(len(probabilities)):
        for a in range(size):
            for b in range(size):
                probabilities[k] += (effects[(k * size + a) * size + b] * reduced[a, b]).real / norm
    return probabilities


@kernel
def _compute_offsets(step: Indices) -> Indices:
    """Return the index in the state of each basis state of the step's qubits."""
    offsets = np.zeros(1 << step[ARITY], dtype=np.intp)
    for index in range(len(offsets)):
        for qubit in range(step[ARITY]):
            offsets[index] |= (index >> qubit & 1) << step[POSITIONS + qubit]
    return offsets


@kernel
def _apply_one_qubit(
    states: Complex, top: int, size: int, position: int, entries: Complex, start: int
) -> None:
    """Apply the matrix that starts at ``entries[start]`` to one qubit."""
    m00, m01, m10, m11 = _get_row(entries, start)
    for pair_index in range(size >> 1):
        i, j = _insert_bit(pair_index, position)
        a, b = states[top, i], states[top, j]
        states[top, i], states[top, j] = m00 * a + m01 * b, m10 * a + m11 * b


@kernel
def _apply_two_qubits(
    states: Complex,
    top: int,
    size: int,
    position: int,
    other_position: int,
    entries: Complex,
    start: int,
) -> None:
    """Apply the matrix that starts at ``entries[start]`` to two qubits."""
    matrix = (
        _get_row(entries, start),
        _get_row(entries, start + 4),
        _get_row(entries, start + 8),
        _get_row(entries, start + 12),
    )
    low, high = np.uint64(1 << position), np.uint64(1 << other_position)
    for pair_index in range(size >> 2):
        i = _insert_bit(
            np.int64(_insert_bit(pair_index, min(position, other_position))[0]),
            max(position, other_position),
        )[0]
        before = (
            states[top, i],
            states[top, i | low],
            states[top, i | high],
            states[top, i | low | high],
        )
        states[top, i], states[top, i | low] = _dot(matrix[0], before), _dot(matrix[1], before)
        states[top, i | high] = _dot(matrix[2], before)
        states[top, i | low | high] = _dot(matrix[3], before)


@kernel
def _get_row(entries: Complex, start: int) -> _Row:
    return entries[start], entries[start + 1], entries[start + 2], entries[start + 3]


@kernel
def _dot(a: _Row, b: _Row) -> complex:
    return (a[0] * b[0] + a[1] * b[1]) + (a[2] * b[2] + a[3] * b[3])


@kernel
def _apply_matrix(state: Complex, step: Indices, matrix: Complex) -> None:
    offsets, before = _compute_offsets(step), state.copy()
    for i in range(len(state)):
        if not i & offsets[-1]:
            for row in range(len(offsets)):
                total = 0j
                for column in range(len(offsets)):
                    total += matrix[row * len(offsets) + column] * before[i | offsets[column]]
                state[i | offsets[row]] = total


@kernel
def _apply_phase(states: Complex, top: int, size: int, position: int, phase: complex) -> None:
    for pair_index in range(size >> 1):
        states[top, _insert_bit(pair_index, position)[1]] *= phase


@kernel
def _rotate_to_eigenbasis(
    states: Complex, top: int, size: int, position: int, eigenbases: Complex, qubit: int
) -> float:
    """Rotate a qubit into its measurement basis, and return its probability of being 1."""
    m00, m01, m10, m11 = _get_row(eigenbases, 4 * qubit)
    zero = one = 0.0
    for pair_index in range(size >> 1):
        i, j = _insert_bit(pair_index, position)
        a, b = states[top, i], states[top, j]
        states[top, i], states[top, j] = a, b = m00 * a + m01 * b, m10 * a + m11 * b
        zero += a.real**2 + a.imag**2
        one += b.real**2 + b.imag**2
    return one / (zero + one)


@kernel
def _remove_qubit(states: Complex, top: int, size: int, position: int, outcome: int) -> None:
    """Remove a measured qubit from the state, and rescale the rest to avoid underflow."""
    norm = 0.0
    for pair_index in range(size >> 1):
        i, j = _insert_bit(pair_index, position)
        states[top, np.uint64(pair_index)] = value = states[top, j if outcome else i]
        norm += value.real**2 + value.imag**2
    for pair_index in range(size >> 1 if norm < 1e-100 else 0):
        states[top, pair_index] *= 1e50


@kernel
def _insert_bit(index: int, position: int) -> tuple[np.uint64, np.uint64]:
    """Insert a 0, and a 1, as bit ``position``. Unsigned indices need no wraparound check."""
    index_with_zero = (index >> position << position + 1) | (index & (1 << position) - 1)
    return np.uint64(index_with_zero), np.uint64(index_with_zero | 1 << position)

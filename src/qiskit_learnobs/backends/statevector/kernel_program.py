"""Encoding of subcircuits as kernel arguments, and their execution on rows of angles."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import groupby
from operator import or_
from typing import NamedTuple

import numpy as np

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.backends.statevector import kernels
from qiskit_learnobs.backends.statevector.clifford_frame import Operation, Span, schedule_stage
from qiskit_learnobs.backends.statevector.kernels import AMPLITUDES, EXPECTATIONS, GRADIENT
from qiskit_learnobs.backends.statevector.runtime import (
    MAX_CALL_WORK,
    MIN_PARALLEL_WORK,
    dispatch_rows,
)
from qiskit_learnobs.backends.statevector.simd import NUM_LANES

LANE_BITS = NUM_LANES.bit_length() - 1
TILE_BITS = 11  # one tile per lane and its adjoint take 256 kB
MAX_UNTILED_BITS = 14  # larger states are simulated one row at a time, in tiles
MAX_SMALL_BATCH_UNTILED_BITS = 10  # the same limit for a small batch, which cannot fill the lanes
MAX_SMALL_BATCH_ROWS = 2
_ZERO_FILL_SIZE = 2**24  # amplitudes zeroed between two cancellation points

EncodedOp = tuple[int, int, int, int, int, int, int]  # one row of an operation array; see `kernels`

EMPTY_ARRAY = np.empty((0, 0))


class Subcircuit(NamedTuple):
    """Scheduled operations on ``|0…0>``, or on ``2**loaded_bits`` given leading amplitudes."""

    ops: list[Operation]
    loaded_bits: int = 0

    @property
    def num_bits(self) -> int:
        return max(self.loaded_bits, max((op.pauli.x for op in self.ops), default=0).bit_length())


class Stage(NamedTuple):
    """The leading arguments of `kernels.simulate_tiles`, and each operation's global column."""

    ops: Indices
    z_masks: Indices
    offsets: Indices
    origins: Indices
    columns: Indices


class KernelProgram:
    """Subcircuits encoded for the kernels.

    Args:
        num_slots: Number of angles per row.
        num_outputs: Number of expectation values per row.
        is_small_batch: Whether to optimize for at most ``MAX_SMALL_BATCH_ROWS`` rows.
    """

    def __init__(
        self,
        subcircuits: Sequence[Subcircuit],
        num_slots: int,
        num_outputs: int,
        is_small_batch: bool,
    ) -> None:
        self._num_slots = num_slots
        angles = sorted(
            {op.angle for s in subcircuits for op in s.ops if op.slot == op.output == -1}
        )
        self._constant_angles = np.array(angles, float)
        self._angle_columns = {angle: num_slots + index for index, angle in enumerate(angles)}
        self._tiled: list[tuple[list[Stage], int, int, int]] = []
        encoded: list[EncodedOp] = []
        untiled, total_size = [], 0
        for subcircuit in sorted(subcircuits, key=lambda subcircuit: subcircuit.num_bits):
            (ops, loaded_bits), num_bits = subcircuit, subcircuit.num_bits
            size = 1 << num_bits
            is_long_running = (
                num_bits > MAX_SMALL_BATCH_UNTILED_BITS and len(ops) * size > 4 * MAX_CALL_WORK
            )
            if is_long_running or num_bits > (
                MAX_SMALL_BATCH_UNTILED_BITS if is_small_batch else MAX_UNTILED_BITS
            ):
                self._tiled.append((self._build_stages(subcircuit), size, loaded_bits, total_size))
            else:
                untiled.append((len(encoded), len(encoded) + len(ops), size, loaded_bits))
                encoded += self._encode_ops(ops, loaded_bits)
            total_size += size
        self._ops = np.array(encoded, np.intp).reshape(-1, 7)
        self._untiled = np.array(untiled, np.intp).reshape(-1, 4)
        self._untiled_work = sum(op[kernels.SIZE] + 32 for op in encoded) + 1
        self._output_widths = num_outputs, num_slots, total_size

    def simulate_batch(
        self, mode: int, initial_states: Array, angles: Array, cotangent: Array = EMPTY_ARRAY
    ) -> Array:
        """Simulate every subcircuit for each row of ``angles``.

        Args:
            mode: ``EXPECTATIONS`` returns the expectation values, shape (rows, outputs).
                ``GRADIENT`` returns ``Σ_k cotangent[r, k] · ∂values[r, k]/∂angles[r, s]``, shape
                (rows, slots). ``AMPLITUDES`` returns the final states, each up to a sign,
                concatenated in order of increasing size.
            initial_states: Shape (states, amplitudes). Subcircuits that load a state start from
                the one that ``angles[r, -1]`` indexes.
            angles: Shape (rows, slots).
            cotangent: Shape (rows, outputs); for ``GRADIENT`` only.
        """
        out = np.zeros((len(angles), self._output_widths[mode]))
        if len(self._untiled):
            work = self._untiled_work << (mode == GRADIENT)
            program = self._ops, self._untiled, self._constant_angles
            arguments = *program, initial_states, angles, cotangent, out, mode
            if len(out) * work < MIN_PARALLEL_WORK:
                kernels.simulate_rows(*arguments, 0, len(out))
            else:
                dispatch_rows(kernels.simulate_rows, arguments, len(out), work)
        for stages, size, loaded_bits, offset in self._tiled:
            out_view = out[:, offset : offset + size] if mode == AMPLITUDES else out
            states = initial_states if loaded_bits else EMPTY_ARRAY
            simulate = partial(self._simulate_stages, stages, size, states, angles, cotangent)
            dispatch_rows(
                simulate, (out_view, mode), len(out), 8 * size, step=1, bytes_per_call=16 * size
            )
        return out

    def _simulate_stages(
        self,
        stages: list[Stage],
        size: int,
        initial_states: Array,
        angles: Array,
        cotangent: Array,
        out: Array,
        mode: int,
        start: int,
        stop: int,
    ) -> Iterator[None]:
        state = np.empty((2 if mode == GRADIENT else 1, size))
        flat_state = state.reshape(-1)
        passes = [(stage, EXPECTATIONS if mode == EXPECTATIONS else AMPLITUDES) for stage in stages]
        if mode == GRADIENT:
            passes += [(stage, GRADIENT) for stage in reversed(stages)]
        num_outputs, loaded_size = self._output_widths[EXPECTATIONS], initial_states.shape[1]
        for row in range(start, stop):
            half_angles = np.concatenate([angles[row], self._constant_angles]) / 2
            weights = cotangent[row] if mode == GRADIENT else np.zeros(num_outputs)
            cos, sin = (np.concatenate([f(half_angles), weights]) for f in (np.cos, np.sin))
            results = np.zeros(len(sin))
            for index in range(loaded_size, len(flat_state), _ZERO_FILL_SIZE):
                flat_state[index : index + _ZERO_FILL_SIZE] = 0
                yield
            if loaded_size:
                flat_state[:loaded_size] = initial_states[int(angles[row, -1])]
            else:
                flat_state[0] = 1
            for (ops, z_masks, offsets, origins, columns), pass_mode in passes:
                totals = np.zeros(len(columns))
                arguments = state, cos[columns], sin[columns], totals, pass_mode
                tiles_per_call = NUM_LANES * max(
                    1, MAX_CALL_WORK // ((len(ops) + 64) * len(offsets))
                )
                for index in range(0, len(origins), tiles_per_call):
                    call_origins = origins[index : index + tiles_per_call]
                    kernels.simulate_tiles(ops, z_masks, offsets, call_origins, *arguments)
                    yield
                results[columns] += totals
            out[row] += (results[len(half_angles) :], results[: self._num_slots], state[0])[mode]

    def _encode_ops(self, ops: list[Operation], num_bits: int) -> list[EncodedOp]:
        """Encode ``ops`` for a state that starts with ``num_bits`` bits and grows on demand."""
        encoded = []
        for (x, is_expectation), group in groupby(ops, lambda op: (op.pauli.x, op.output >= 0)):
            num_bits, run = max(num_bits, x.bit_length()), list(group)
            size = 1 << num_bits
            mask = reduce(or_, (op.pauli.z for op in run)) % size & ~(x & -x)
            mask_bits = [bit for bit in range(num_bits) if mask >> bit & 1]
            # A transform costs one pass over the pairs, plus half a pass over its keys per bit.
            num_passes = 1 + (len(mask_bits) << len(mask_bits) >> num_bits - bool(x)) // 2
            run_length = (
                len(run) if is_expectation and len(run) > num_passes else int(is_expectation)
            )
            for (phase, _, z), slot, angle, output in run:
                if is_expectation:
                    column = self._num_slots + len(self._constant_angles) + output
                else:
                    column = slot if slot >= 0 else self._angle_columns[angle]
                if run_length > 1:
                    z = sum((z >> bit & 1) << index for index, bit in enumerate(mask_bits))
                encoded.append((x, z % size, 1 - phase, size, column, run_length, mask))
        return encoded

    def _build_stages(self, subcircuit: Subcircuit) -> list[Stage]:
        """Split ``subcircuit`` into stages whose operations each act within one tile."""
        stages, max_tile_bits = [], min(TILE_BITS, subcircuit.num_bits - LANE_BITS)
        ops, active_bits = subcircuit  # amplitudes from index 2**active_bits on are still 0
        while ops:
            stage_ops, span, ops = schedule_stage(ops, max_tile_bits)
            # Diagonal expectations alone would give tiles of one amplitude.
            for bit in range(subcircuit.loaded_bits):
                if len(span.basis) < max_tile_bits:
                    span.add_vector(1 << bit)
            span = Span(sorted(span.basis))  # small strides first, for cache locality
            tile_bits = len(span.basis)
            active_bits = max(active_bits, tile_bits + LANE_BITS, *map(int.bit_length, span.basis))
            full_basis = Span([*span.basis, *(1 << bit for bit in range(active_bits))]).basis
            encoded = np.array(self._encode_ops(span.transform_ops(stage_ops), tile_bits), np.intp)
            columns = encoded[:, kernels.COLUMN].copy()
            encoded[:, kernels.COLUMN] = range(len(stage_ops))
            z_masks = np.array([op.pauli.z for op in stage_ops], np.intp)
            offsets, origins = _enumerate_span(span.basis), _enumerate_span(full_basis[tile_bits:])
            stages.append(Stage(encoded, z_masks, offsets, origins, columns))
        return stages


def _enumerate_span(basis: Sequence[int]) -> Indices:
    """Return an array whose entry ``i`` is the XOR of the vectors that the bits of ``i`` select."""
    elements = np.zeros(1, np.intp)
    for vector in basis:
        elements = np.concatenate([elements, elements ^ vector])
    return elements

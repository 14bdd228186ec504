"""The order of steps that keeps a trajectory's state narrow.

A qubit joins the state at its first gate and is measured after its last, so a shallow chain of any
length holds only a few qubits at once.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np

from qiskit_learnobs.arrays import Array, Codes, Complex, Indices
from qiskit_learnobs.backends.components import view_as_bytes
from qiskit_learnobs.backends.statevector.channels import Block
from qiskit_learnobs.backends.statevector.trajectory_kernels import (
    ADD_QUBIT,
    APPLY_CHANNEL,
    KIND,
    MEASURE,
    OPERAND,
    ROTATE,
    WIDTH,
    KrausChannels,
    SortedAngles,
    advance_branches,
)

_MIN_KRAUS_WEIGHT = 1e-14


class TrajectorySchedule:
    """The steps that sample some qubits of a component.

    Args:
        blocks: The component's channels and rotations.
        measured: The indices of the measured qubits within the component.

    Attributes:
        width: The maximum number of qubits in the state at once.
        angle_indices: The component's angles that it uses, in order of use, so that sorted rows
            split into contiguous ranges.
    """

    def __init__(self, blocks: Sequence[Block], measured: Sequence[int]) -> None:
        steps, channels = _schedule_blocks(blocks, measured)
        self._steps = np.zeros((len(steps), max(map(len, steps))), dtype=np.intp)
        for row, step in zip(self._steps, steps, strict=True):
            row[: len(step)] = step
        self.width = int(self._steps[:, WIDTH].max())
        self._channels = _decompose_channels(channels)
        is_rotation = self._steps[:, KIND] == ROTATE
        self.angle_indices = self._steps[is_rotation, OPERAND]
        self._steps[is_rotation, OPERAND] = np.arange(len(self.angle_indices))

    def sample(
        self,
        angles: SortedAngles,
        readout: tuple[Complex, Array, Indices],
        samples: Codes,
        rng: np.random.Generator,
    ) -> None:
        """Set the measured bits of ``samples``, shaped (rows, shots, bytes).

        Args:
            angles: From `sort_angles`, in the order of ``angle_indices``.
            readout: For each qubit, the flattened unitary into its measurement's eigenbasis, each
                eigenstate's probability of reading 1, and its bit in a sample or else -1.
        """
        items = (angles.order[:, None] << 32 | np.arange(samples.shape[1])).ravel()
        buffers = items, np.empty_like(items), np.empty(len(items), dtype=np.int32)
        # A split continues with its smaller half, so the stack has logarithmic depth.
        branches = np.zeros((len(items).bit_length() + 2, 4), dtype=np.intp)
        states = np.empty((len(branches), 2**self.width), dtype=np.complex128)
        branches[0], states[0, 0], top = (0, 0, len(items), 0), 1, 0
        arguments = self._steps, self._channels, angles, (*readout, samples), buffers, rng
        while top >= 0:
            top = advance_branches(top, branches, states, *arguments)


def sort_angles(angles: Array) -> SortedAngles:
    """Prepare angles shaped (rows, angles) for `TrajectorySchedule.sample`."""
    angles = np.ascontiguousarray(angles)
    order = np.argsort(view_as_bytes(angles)) if angles.shape[1] else np.arange(len(angles))
    return SortedAngles(angles.view(np.int64), np.exp(1j * angles), order)


def _schedule_blocks(
    blocks: Sequence[Block], measured: Sequence[int]
) -> tuple[list[tuple[int, ...]], list[Complex]]:
    """Return the steps and their channels, without the blocks that affect no outcome."""
    past_blocks = dict.fromkeys(measured, 0)  # for each qubit, a bit for each block in its past
    past_qubits = {qubit: 1 << qubit for qubit in measured}  # and one for each qubit of those
    for index, (qubits, *_) in enumerate(blocks):
        block_mask = reduce(or_, (past_blocks.get(qubit, 0) for qubit in qubits), 1 << index)
        qubit_mask = reduce(or_, (past_qubits.get(qubit, 1 << qubit) for qubit in qubits))
        past_blocks.update(dict.fromkeys(qubits, block_mask))
        past_qubits.update(dict.fromkeys(qubits, qubit_mask))
    remaining = reduce(or_, (past_blocks[qubit] for qubit in measured))
    last_block = {
        q: i for i, block in enumerate(blocks) if remaining >> i & 1 for q in block.qubits
    }
    steps: list[tuple[int, ...]] = []
    channels: list[Complex] = []
    active: list[int] = []

    def activate_qubits(qubits: Sequence[int]) -> list[int]:
        for qubit in qubits:
            if qubit not in active:
                steps.append((ADD_QUBIT, len(active), 0, 0))
                active.append(qubit)
        return [active.index(qubit) for qubit in qubits]

    def measure_qubit(qubit: int) -> None:
        (position,) = activate_qubits([qubit])
        steps.append((MEASURE, len(active), qubit, 1, position))
        active.remove(qubit)

    pending, activated = list(measured), 0
    while pending:
        selected = min(pending, key=lambda qubit: (past_qubits[qubit] & ~activated).bit_count())
        pending.remove(selected)
        required = past_blocks[selected] & remaining
        remaining, activated = remaining & ~required, activated | past_qubits[selected]
        while required:
            index = (required & -required).bit_length() - 1
            required &= required - 1
            qubits, channel, angle = blocks[index]
            positions = activate_qubits(qubits)
            kind, operand = (APPLY_CHANNEL, len(channels)) if angle is None else (ROTATE, angle)
            steps.append((kind, len(active), operand, len(qubits), *positions))
            channels += [channel] if angle is None else []
            for qubit in qubits:
                if last_block[qubit] == index:
                    measure_qubit(qubit)
        if selected not in last_block:
            measure_qubit(selected)
    return steps, channels


def _decompose_channels(channels: Sequence[Complex]) -> KrausChannels:
    """Compute Kraus operators, which are the eigenvectors of each channel's Choi matrix."""
    operators, effects = ([np.empty(0, np.complex128)] * (len(channels) + 1) for _ in range(2))
    error_bounds = np.zeros(len(channels))
    for entry_count in {len(channel) for channel in channels}:
        indices = [index for index, channel in enumerate(channels) if len(channel) == entry_count]
        size = int(entry_count**0.5)
        stack = np.array([channels[index] for index in indices]).reshape(-1, *[size] * 4)
        choi = stack.transpose(0, 2, 4, 1, 3).reshape(-1, entry_count, entry_count)
        weights, vectors = np.linalg.eigh(choi)
        weights = np.where(weights > _MIN_KRAUS_WEIGHT, weights, 0)[:, ::-1]
        kraus = vectors.swapaxes(1, 2)[:, ::-1] * np.sqrt(weights)[..., None]
        kraus = kraus.reshape(-1, entry_count, size, size)
        squares = kraus.conj().swapaxes(2, 3) @ kraus
        error_bounds[indices] = np.linalg.eigvalsh(squares[:, 1:].sum(axis=1))[:, -1].clip(0, 1)
        for row, (index, rank) in enumerate(zip(indices, (weights > 0).sum(axis=1), strict=True)):
            operators[index + 1] = kraus[row, :rank].ravel()
            effects[index + 1] = squares[row, :rank].ravel()
    starts = np.cumsum([len(entries) for entries in operators])
    return KrausChannels(np.concatenate(operators), np.concatenate(effects), starts, error_bounds)

"""A noisy component as a short sequence of channels and Z rotations, and its density matrix."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qiskit_learnobs.arrays import Array, Complex
from qiskit_learnobs.backends.components import Component
from qiskit_learnobs.backends.statevector.noise import (
    IDENTITY,
    NoiseModel,
    tensor_channels,
    to_channel,
)
from qiskit_learnobs.circuits.program import NOISELESS

_SWAP = to_channel(np.eye(4, dtype=complex)[[0, 2, 1, 3]])
# A rotation about each axis is this channel, a rotation about Z, and the channel's inverse.
_TO_Z = {
    "rx": to_channel(np.array([[1, 1], [1, -1]], complex) / np.sqrt(2)),
    "ry": to_channel(np.array([[1, -1j], [1, 1j]]) / np.sqrt(2)),
}
# Without feed-forward, a mid-circuit measurement only dephases its qubit.
_NON_UNITARY = {
    "measure": np.diag([1, 0, 0, 1]) + 0j,
    "reset": np.outer([1, 0, 0, 0], [1, 0, 0, 1]) + 0j,
}


class Block(NamedTuple):
    """A ``channel`` on some of a component's qubits, or else ``rz`` by its angle ``angle``."""

    qubits: tuple[int, ...]
    channel: Complex
    angle: int | None = None


def build_blocks(component: Component, noise_model: NoiseModel) -> list[Block]:
    """Merge the gates and errors between rotations into few channels, on qubits from 0."""
    blocks: dict[int, Block] = {}
    latest: dict[int, int] = {}  # each qubit's last block, or -1 if nothing merges with it
    for index, block in enumerate(_iterate_blocks(component, noise_model)):
        qubits, channel, angle = block
        keys = {latest.get(qubit, -1) for qubit in qubits}
        if angle is not None or len(qubits) > 2:
            blocks[index] = block
            latest.update(dict.fromkeys(qubits, -1))
        elif len(keys) == 1 and (key := min(keys)) >= 0:
            earlier = blocks[key]
            merged = _embed_channel(earlier.qubits, qubits, channel) @ earlier.channel
            blocks[key] = Block(earlier.qubits, merged)
        else:
            for key in keys - {-1}:
                if len(blocks[key].qubits) == 1:
                    channel = channel @ _embed_channel(qubits, *blocks.pop(key)[:2])
            blocks[index] = Block(qubits, channel)
            latest.update(dict.fromkeys(qubits, index))
    return list(blocks.values())


def compute_outcome_probabilities(
    blocks: Sequence[Block], width: int, angles: Array, povms: dict[int, Complex]
) -> Array:
    """Evolve a density matrix for each row of ``angles``, and return its outcome distribution.

    Args:
        blocks: From `build_blocks`.
        width: The number of qubits.
        angles: Shaped (rows, angles).
        povms: The (2, 4) measurement operator of each measured qubit, the lowest outcome bit first.

    Returns:
        An array shaped (rows, 2**len(povms)).
    """
    # Axis q + 1 holds qubit q's column and row index.
    state = np.zeros((len(angles), *[4] * width), complex)
    state.reshape(len(angles), -1)[:, 0] = 1
    for qubits, channel, angle in blocks:
        if angle is not None:
            phases = np.exp(1j * angles[:, angle, None] * np.array([0, 1, -1, 0]))
            state *= np.expand_dims(phases, tuple(q + 1 for q in range(width) if q != qubits[0]))
            continue
        count, axes = len(qubits), [qubit + 1 for qubit in reversed(qubits)]
        paired = [
            base + i + half for base in (0, 2 * count) for i in range(count) for half in (0, count)
        ]
        tensor = channel.reshape([2] * 4 * count).transpose(paired).reshape([4] * 2 * count)
        state = np.tensordot(tensor, state, (range(count, 2 * count), axes))
        state = np.moveaxis(state, range(count), axes)
    for qubit in range(width):
        operator = povms.get(qubit, np.array([[1, 0, 0, 1]]))
        state = np.moveaxis(np.tensordot(operator, state, (1, qubit + 1)), 0, qubit + 1)
    measured = [qubit + 1 for qubit in reversed(povms)]
    return np.moveaxis(state.real, measured, range(1, len(povms) + 1)).reshape(len(angles), -1)


def _iterate_blocks(component: Component, noise_model: NoiseModel) -> Iterator[Block]:
    index_of = {qubit: index for index, qubit in enumerate(component.qubits)}
    for instruction, physical, angles in component.operations:
        name, qubits = instruction.name, tuple([index_of[qubit] for qubit in physical])
        # An identity with a label stands for the error of a gate that was decomposed.
        key = instruction.label if name == "unitary" or instruction.label == NOISELESS else name
        if name in _NON_UNITARY:
            yield Block(qubits, _NON_UNITARY[name])
        elif name == "delay":
            yield Block(
                qubits, noise_model.compute_delay_channel(instruction.operation, physical[0])
            )
        elif not angles:
            yield Block(qubits, noise_model.compute_gate_channel(instruction.matrix, key, physical))
        else:
            if name != "rz":
                yield Block(qubits, _TO_Z[name])
            yield Block(qubits, IDENTITY, angles[0])
            if name != "rz":
                yield Block(qubits, _TO_Z[name].conj().T)
            if (error := noise_model.get_error(key, physical)) is not None:
                yield Block(qubits, error)


def _embed_channel(qubits: tuple[int, ...], support: tuple[int, ...], channel: Complex) -> Complex:
    """Extend a channel on ``support`` to one or two ``qubits``, in their order."""
    if support == qubits:
        return channel
    if len(support) == 2:
        return _SWAP @ channel @ _SWAP
    is_first = support[0] == qubits[0]
    return tensor_channels(IDENTITY, channel) if is_first else tensor_channels(channel, IDENTITY)

"""One parameterised circuit that prepares any state vector of a given width."""

import numpy as np

from qiskit_learnobs.arrays import AnyArray, Array
from qiskit_learnobs.circuits.instructions import Step
from qiskit_learnobs.observables.hermitian import walsh_hadamard


def synthesize_states(amplitudes: AnyArray) -> tuple[tuple[Step, ...], Array]:
    """Decompose state vectors into uniformly controlled rotations.

    Each qubit is rotated by an angle that depends on all higher qubits, which takes a rotation and
    a CNOT for each of their values, in Gray code order (Möttönen et al., quant-ph/0407010).

    Args:
        amplitudes: Normalised vectors shaped (rows, 2**qubits). Real ones take half the gates.

    Returns:
        The steps with None for every angle, and those angles, shaped (rows, rotations).
    """
    width, is_real = amplitudes.shape[1].bit_length() - 1, np.isrealobj(amplitudes)
    magnitudes, phases = (
        (amplitudes, 0 * amplitudes) if is_real else (abs(amplitudes), np.angle(amplitudes))
    )
    steps: list[Step] = []
    columns: list[Array] = []
    for target in range(width):
        count = 2 ** (width - 1 - target)
        gray = np.arange(count) ^ np.arange(count) >> 1
        zero, one = magnitudes[:, ::2], magnitudes[:, 1::2]
        polar = 2 * np.arctan2(one, zero)
        if is_real and count > 1:  # omitting the last CNOT swaps the pairs of the upper half
            polar[:, count // 2 :] = np.pi - polar[:, count // 2 :]
        layer = _build_multiplexer("ry", target, count)
        angles = [walsh_hadamard(polar)[:, gray] / count]
        if not is_real:  # in reverse order, so that the CNOTs of both multiplexers cancel
            layer += _build_multiplexer("rz", target, count)[::-1]
            angles.append(walsh_hadamard(phases[:, 1::2] - phases[:, ::2])[:, gray[::-1]] / count)
        steps[:0], columns[:0] = layer, angles
        magnitudes, phases = np.hypot(zero, one), (phases[:, ::2] + phases[:, 1::2]) / 2
    return tuple(steps), np.hstack(columns)


def _build_multiplexer(name: str, target: int, count: int) -> list[Step]:
    rotation = Step(name, (target,), (None,))
    steps = [rotation]
    for index in range(1, count):
        steps += [Step("cx", (target + (index & -index).bit_length(), target), ()), rotation]
    return steps

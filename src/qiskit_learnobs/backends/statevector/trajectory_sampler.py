"""The built-in noisy simulator, as a Sampler."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np
from qiskit import QuantumCircuit

from qiskit_learnobs.arrays import Array, Complex, Indices
from qiskit_learnobs.backends.base import build_instruction_error
from qiskit_learnobs.backends.components import Component, ComponentMeasurements, SplitCircuit
from qiskit_learnobs.backends.primitives import FinishedJob, MeasuredPub, Measurement
from qiskit_learnobs.backends.simulator import SimulatorSampler
from qiskit_learnobs.backends.statevector.channels import (
    Block,
    build_blocks,
    compute_outcome_probabilities,
)
from qiskit_learnobs.backends.statevector.noise import NoiseModel
from qiskit_learnobs.backends.statevector.trajectory_kernels import SortedAngles
from qiskit_learnobs.backends.statevector.trajectory_schedule import TrajectorySchedule, sort_angles
from qiskit_learnobs.circuits.instructions import CONTROL_FLOW, STANDARD_GATES
from qiskit_learnobs.circuits.program import AXES
from qiskit_learnobs.limits import MAX_TRAJECTORY_QUBITS

_NATIVE_GATES = frozenset((*STANDARD_GATES, "unitary"))
_MAX_BLOCK_SHOTS = 2**20  # rows × shots in one tree
_MAX_BLOCK_ENTRIES = 2**22  # of the density matrices that evolve at once


class StateTooWideError(ValueError):
    """A trajectory would hold more qubits at once than the sampler's ``max_width``."""


class TrajectorySampler(SimulatorSampler):
    """A Sampler that simulates noisy shots as a tree of pure states.

    Args:
        noise_model: The errors of gates, delays and readout.
        seed: Repeats the whole sequence of calls.
        max_width: The maximum number of qubits in a trajectory's state.
    """

    dynamic_instructions = frozenset(("measure", "reset"))

    def __init__(
        self,
        noise_model: NoiseModel,
        seed: int | np.random.Generator | None = None,
        max_width: int = MAX_TRAJECTORY_QUBITS,
    ) -> None:
        super().__init__(seed)
        self.noise_model, self._max_width = noise_model, max_width

    def run(self, pubs: Iterable[Any], *, shots: int | None = None) -> FinishedJob:
        """Sample all pubs now, and return a job that is done."""
        return FinishedJob(self._sample_pub(MeasuredPub.from_pub(pub, shots)) for pub in pubs)

    def compute_probabilities(self, group: ComponentMeasurements, angles: Array) -> Array:
        qubits, blocks = group.component.qubits, self._get_blocks(group.component)
        detect = self.noise_model.get_detector
        povms = {qubits.index(each.qubit): detect(each)[0] for each in group.measurements}
        size = max(1, _MAX_BLOCK_ENTRIES >> 2 * len(qubits))
        return np.vstack(
            [
                compute_outcome_probabilities(blocks, len(qubits), angles[row : row + size], povms)
                for row in range(0, len(angles), size)
            ]
        )

    def _split_circuit(self, circuit: QuantumCircuit) -> SplitCircuit:
        for name in sorted(CONTROL_FLOW.intersection(circuit.count_ops())):
            raise build_instruction_error(name, "the built-in noisy simulator")
        return SplitCircuit(circuit, _NATIVE_GATES, AXES, self.noise_model.has_errors)

    def _sample_pub(self, pub: MeasuredPub) -> Any:
        samples, row_count = pub.allocate_samples(), max(1, _MAX_BLOCK_SHOTS // pub.shots)
        split = self.get_split(pub.body)
        plans = [self._get_plan(group) for group in split.group_measurements(pub.measurements)]
        for row, shot in product(
            range(0, len(samples), row_count), range(0, pub.shots, _MAX_BLOCK_SHOTS)
        ):
            angles = split.parameter_map(pub.values[row : row + row_count])
            block = samples[row : row + row_count, shot : shot + _MAX_BLOCK_SHOTS]
            sorted_angles: dict[bytes, SortedAngles] = {}  # tiles share their angles
            for schedule, slots, readout in plans:
                if (key := slots.tobytes()) not in sorted_angles:
                    sorted_angles[key] = sort_angles(angles[:, slots])
                schedule.sample(sorted_angles[key], readout, block, self.rng)
        return pub.build_result(samples)

    def _get_plan(
        self, group: ComponentMeasurements
    ) -> tuple[TrajectorySchedule, Indices, tuple[Complex, Array, Indices]]:
        """Return the schedule, the columns of its angles, and its readout."""
        component, measurements, clbits = group
        if (key := (measurements, clbits.tobytes())) not in component.cache:
            measured = tuple(component.qubits.index(qubit) for qubit, _ in measurements)
            schedule = self._get_schedule(component, measured)
            # Measuring any other qubit, and discarding the outcome, traces it out.
            by_qubit = {q: Measurement(q) for q in component.qubits} | {
                m.qubit: m for m in measurements
            }
            _, eigenbases, probabilities = zip(
                *map(self.noise_model.get_detector, by_qubit.values()), strict=True
            )
            outputs = np.full(len(by_qubit), -1)
            outputs[list(measured)] = clbits
            readout = np.ravel(eigenbases), np.array(probabilities), outputs
            component.cache[key] = schedule, component.slots[schedule.angle_indices], readout
        return component.cache[key]

    def _get_schedule(self, component: Component, measured: tuple[int, ...]) -> TrajectorySchedule:
        if measured not in component.cache:
            component.cache[measured] = TrajectorySchedule(self._get_blocks(component), measured)
        if (width := component.cache[measured].width) > self._max_width:
            raise StateTooWideError(
                f"The circuit keeps {width} qubits entangled at once, and the built-in noisy "
                f"simulator holds at most {self._max_width}. Use fewer layers, or "
                "backend='aer_noisy', which simulates shallow circuits as matrix product states."
            )
        return component.cache[measured]

    def _get_blocks(self, component: Component) -> list[Block]:
        if Block not in component.cache:
            component.cache[Block] = build_blocks(component, self.noise_model)
        return component.cache[Block]

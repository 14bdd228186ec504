"""Sampling of shallow circuits that are too wide for one state vector."""

import numpy as np
lazy from qiskit_aer import AerSimulator

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.backends.base import JobRequest, PauliPub, PauliPubResult
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.circuits.program import PROGRAM_GATES
from qiskit_learnobs.observables import Paulis
lazy from qiskit_learnobs.backends.aer import AerEstimator
lazy from qiskit_learnobs.backends.estimator_backend import EstimatorBackend
lazy from qiskit_learnobs.backends.sampler_estimator import SamplerEstimator
lazy from qiskit_learnobs.backends.statevector.noise import UniformNoiseModel
lazy from qiskit_learnobs.backends.statevector.trajectory_sampler import (
    StateTooWideError,
    TrajectorySampler,
)

_MAX_TRAJECTORY_QUBITS = 8  # without noise, a matrix product state is faster on wider ones


class ChainPlan:
    """A sampler of one basis: noiseless trajectories if they stay narrow, or else Aer's MPS."""

    def __init__(self, program: Program, paulis: Paulis) -> None:
        self._program, self._paulis = program, paulis
        sampler = TrajectorySampler(UniformNoiseModel(), max_width=_MAX_TRAJECTORY_QUBITS)
        self._compile(SamplerEstimator(sampler))

    def sample(
        self,
        initial_states: Array,
        angles: Array,
        shots: int,
        rng: np.random.Generator,
        keep_bits: bool,
    ) -> PauliPubResult:
        """Sample each row of ``angles``. The arguments are those of `SampledPlan.sample`."""
        pub, seed = PauliPub(self._paulis, angles), int(rng.integers(2**63))
        try:
            return self._backend.run(JobRequest([(self._compiled, pub)], shots, seed, keep_bits))[0]
        except StateTooWideError:
            self._compile(AerEstimator(AerSimulator(method="matrix_product_state")))
            return self.sample(initial_states, angles, shots, rng, keep_bits)

    def _compile(self, estimator: SamplerEstimator) -> None:
        self._backend = EstimatorBackend(estimator, basis_gates=PROGRAM_GATES)
        self._compiled = self._backend.compile_program(self._program)

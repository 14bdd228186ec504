"""The `Backend` implementation of the built-in simulator."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from qiskit_learnobs.arrays import Array, Mask
from qiskit_learnobs.backends.base import (
    Backend,
    CompiledProgram,
    JobRequest,
    PauliPub,
    PauliPubResult,
    Tiles,
    build_instruction_error,
)
from qiskit_learnobs.backends.statevector.chain import ChainPlan
from qiskit_learnobs.backends.statevector.exact import ExactPlan
from qiskit_learnobs.backends.statevector.kernel_program import EMPTY_ARRAY, MAX_SMALL_BATCH_ROWS
from qiskit_learnobs.backends.statevector.sampled import (
    SampledPlan,
    build_sampling_plan,
    sample_shadows,
)
from qiskit_learnobs.backends.statevector.subcircuits import compute_qubit_cones
from qiskit_learnobs.circuits import Gate, Program
from qiskit_learnobs.circuits.state_preparation import LOAD
from qiskit_learnobs.measurement.usage import BillingRates, Usage
from qiskit_learnobs.observables import Paulis

_BILLING_RATES = BillingRates()


@dataclass(frozen=True)
class StatevectorBackend(Backend):
    """A noiseless simulator. ``shots`` is the default shots per circuit; None means exact."""

    shots: int | None = None
    name: str = "statevector"
    loads_states = True

    def compile_program(self, program: Program, tiles: Tiles | None = None) -> StatevectorProgram:
        for name in program.dynamic_instructions:
            raise build_instruction_error(name, "the backend 'statevector'")
        return StatevectorProgram(program)

    def run(self, request: JobRequest, booking: Any = None) -> list[PauliPubResult]:
        if request.shots is None:
            return [
                PauliPubResult(program.compute_expectations(pub)) for program, pub in request.pubs
            ]
        shots, rng = int(request.shots), np.random.default_rng(request.seed)
        return [
            program.sample_pub(pub, shots, rng, request.keep_bits) for program, pub in request.pubs
        ]


class _PlanCache(NamedTuple):
    """Memoized functions from ``(paulis, is_small_batch)`` to a plan."""

    get_exact_plan: Callable[[Paulis, bool], ExactPlan]
    get_sampling_plan: Callable[[Paulis, bool], SampledPlan | ChainPlan]


class StatevectorProgram(CompiledProgram):
    """A compiled program. Its first gate may load amplitudes; see `state_preparation.LOAD`."""

    has_adjoint = True

    def __init__(self, program: Program) -> None:
        self._program, self._initial_states = program, EMPTY_ARRAY
        loads_state = bool(program.gates) and program.gates[0].name == LOAD
        self._amplitudes = amplitudes = program.gates[0].matrix if loads_state else None
        if amplitudes is not None:
            # In the float view of complex amplitudes, index bit 0 selects the imaginary part.
            self._initial_states = amplitudes.view(float)
            span = [1] * np.iscomplexobj(amplitudes) + [2 << q for q in program.gates[0].qubits]
            shape = program.num_qubits, program.num_slots
            self._plans = _get_shared_plan_cache(tuple(span), program.gates[1:], *shape)
        else:
            self._plans = _create_plan_cache(program, ())

    def __reduce__(self) -> tuple[type, tuple[Program]]:
        return StatevectorProgram, (self._program,)

    def get_max_circuits(self, shots: int | None) -> int:
        return sys.maxsize

    def estimate_usage(self, circuit_count: int, shots: int | None) -> Usage:
        return _BILLING_RATES.estimate_usage(circuit_count, circuit_count * (shots or 0))

    def compute_expectations(self, pub: PauliPub) -> Array:
        plan = self._plans.get_exact_plan(pub.paulis, len(pub.angles) <= MAX_SMALL_BATCH_ROWS)
        return plan.compute_expectations(self._initial_states, self._validate_angles(pub))

    def sample_pub(
        self, pub: PauliPub, shots: int, rng: np.random.Generator, keep_bits: bool
    ) -> PauliPubResult:
        if pub.bases is not None and self._amplitudes is not None and shots == 1 and keep_bits:
            # The gates are only basis rotations, so the loaded states can be measured directly.
            state_indices = self._validate_angles(pub)[:, -1].astype(np.intp)
            return sample_shadows(self._amplitudes, state_indices, pub.bases, rng)
        plan = self._plans.get_sampling_plan(pub.paulis, len(pub.angles) <= MAX_SMALL_BATCH_ROWS)
        return plan.sample(self._initial_states, self._validate_angles(pub), shots, rng, keep_bits)

    def compute_adjoint_gradient(self, pub: PauliPub, cotangent: Array, slots: Mask) -> Array:
        paulis, num_rows = pub.paulis, len(pub.angles)
        plan = self._plans.get_exact_plan(paulis, num_rows <= MAX_SMALL_BATCH_ROWS)
        angles = self._validate_angles(pub)
        cotangent = _validate_array("cotangent", cotangent, (num_rows, len(paulis)))
        return plan.compute_gradient(self._initial_states, angles, cotangent)

    def _validate_angles(self, pub: PauliPub) -> Array:
        angles = _validate_array("angles", pub.angles, (len(pub.angles), self._program.num_slots))
        if num_states := len(self._initial_states):
            is_valid = (angles[:, -1] >= 0) & (angles[:, -1] < num_states)
            if not np.all(is_valid):
                raise ValueError(
                    f"angles[:, -1] must be a state index in [0, {num_states}); "
                    f"got {angles[~is_valid, -1][0]}."
                )
        return angles


def _create_plan_cache(program: Program, initial_span: tuple[int, ...]) -> _PlanCache:
    arguments = program, compute_qubit_cones(program, is_entangled=bool(initial_span)), initial_span
    return _PlanCache(
        lru_cache(64)(partial(ExactPlan, *arguments)),
        lru_cache(8192)(partial(build_sampling_plan, *arguments)),
    )


@lru_cache(maxsize=8)
def _get_shared_plan_cache(
    initial_span: tuple[int, ...], gates: tuple[Gate, ...], num_qubits: int, num_slots: int
) -> _PlanCache:
    """Share plans between programs that differ only in their batch of loaded states."""
    return _create_plan_cache(Program(num_qubits, gates, num_slots), initial_span)


def _validate_array(name: str, array: Array, shape: tuple[int, int]) -> Array:
    """Check ``shape`` and return ``array`` as C-contiguous float64."""
    # The kernels check no bounds, and are compiled for one array type.
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got {array.shape}.")
    return array if array.flags.carray and array.dtype == float else array.astype(float, "C")

"""Runtime's options, from a profile or from a user's Estimator, and what they can run."""

from math import prod
from typing import Any

from qiskit_ibm_runtime import Estimator, SamplerOptions

from qiskit_learnobs.backends.ibm.mitigation import Mitigation
from qiskit_learnobs.backends.introspection import get_default_shots
from qiskit_learnobs.backends.profiles import Profile
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.circuits.instructions import CLASSICAL, CONTROL_FLOW, NON_GATES
from qiskit_learnobs.progress import notify

MAX_TAGS, MAX_TAG_LENGTH = 8, 86  # IBM's limits


def read_profile_options(profile: Profile) -> tuple[SamplerOptions, Mitigation]:
    """Translate the Runtime keys of a profile."""
    level = profile.resilience_level
    if profile.twirling is False and level:
        raise ValueError("twirling: false needs resilience_level: 0, since mitigation twirls.")
    options = SamplerOptions()
    options.environment.job_tags = _check_tags(list(profile.tags))
    options.dynamical_decoupling.enable = bool(profile.dynamical_decoupling)
    if isinstance(profile.dynamical_decoupling, str):
        options.dynamical_decoupling.sequence_type = profile.dynamical_decoupling
    options.twirling.enable_gates = bool(profile.twirling) or level == 2
    options.twirling.enable_measure = bool(profile.twirling) or level > 0
    return options, Mitigation(level > 0, (1.0, 3.0, 5.0) if level == 2 else (1.0,))


def read_estimator_options(estimator: Estimator) -> tuple[SamplerOptions, Mitigation]:
    """Translate the options of a user's Runtime ``Estimator``."""
    stated = estimator.finalize_options().model_dump(exclude={"resilience": {"layer_noise_model"}})
    shared = ("dynamical_decoupling", "execution", "twirling", "environment", "experimental")
    options = SamplerOptions(**{key: stated[key] for key in (*shared, "max_execution_time")})
    options.environment.job_tags = _check_tags(options.environment.job_tags)
    return options, Mitigation.from_options(stated["resilience"])


def read_default_shots(spec: Any) -> int | None:
    """Return the shots of ``spec``. As in Runtime, fully specified twirling takes precedence."""
    if isinstance(spec, Estimator):
        options = spec.finalize_options().twirling
        sizes = options.num_randomizations, options.shots_per_randomization
        if (options.enable_gates or options.enable_measure) and "auto" not in sizes:
            return prod(sizes)
    return get_default_shots(spec)


def check_program(program: Program, options: SamplerOptions) -> None:
    """Reject instructions that twirling or dynamical decoupling would fail on, or remove."""
    twirling, conflicts = options.twirling, frozenset[str]()
    if twirling.enable_gates or twirling.enable_measure:
        conflicts = CLASSICAL & program.names
        if _has_merging_barrier(program, only_final=not twirling.enable_gates):
            conflicts |= {"barrier"}
    elif options.dynamical_decoupling.enable:
        conflicts = CONTROL_FLOW & program.names
    for name in sorted(conflicts):
        raise ValueError(
            f"The circuit has the instruction {name!r}, which Runtime cannot keep under the "
            "requested twirling, resilience_level or dynamical_decoupling. It runs on "
            "backend='ibm' without those options, and on 'aer_shots' and 'aer_noisy'."
        )


def _has_merging_barrier(program: Program, only_final: bool) -> bool:
    """Whether a barrier separates one-qubit gates, each run of which twirling makes one gate."""
    history = [""] * program.num_qubits  # "g" for a one-qubit gate, "|" for a barrier
    for gate in program.gates:
        is_single = len(gate.qubits) == 1 and gate.name not in NON_GATES
        symbol = {"mark": "", "barrier": "|"}.get(gate.name, "g" if is_single else " ")
        for qubit in gate.qubits:
            history[qubit] += symbol
    runs = (run for wire in history for run in wire.split(" ")[-only_final:])
    return any("|" in run.strip("|") for run in runs)


def _check_tags(tags: list[str]) -> list[str]:
    if too_long := [tag for tag in tags if len(tag) > MAX_TAG_LENGTH]:
        raise ValueError(
            f"IBM takes tags of up to {MAX_TAG_LENGTH} characters, got {too_long[0]!r}."
        )
    if len(tags) >= MAX_TAGS:
        notify(
            f"IBM takes {MAX_TAGS} tags, and one is needed to find the job again. These are left "
            f"off: {', '.join(tags[MAX_TAGS - 1 :])}."
        )
    return tags[: MAX_TAGS - 1]

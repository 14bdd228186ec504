"""The `EstimatorBackend` for a simulator profile, a ``BackendV2`` or an Estimator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qiskit.primitives import BackendSamplerV2, BaseEstimatorV2, StatevectorSampler
from qiskit.providers import BackendV2
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import Target

from qiskit_learnobs.backends import introspection
from qiskit_learnobs.backends.estimator_backend import SAFE_GATES, EstimatorBackend
from qiskit_learnobs.backends.fake_devices import get_shared_fake_backend
from qiskit_learnobs.backends.layout import PlacementOptions
from qiskit_learnobs.backends.profiles import Profile
from qiskit_learnobs.backends.sampler_estimator import SamplerEstimator
from qiskit_learnobs.backends.simulator import SimulatorEstimator, SimulatorSampler
from qiskit_learnobs.backends.tiled_sampler import TiledSampler
from qiskit_learnobs.circuits.instructions import DYNAMIC
from qiskit_learnobs.limits import DEFAULT_SHOTS
from qiskit_learnobs.measurement.usage import BillingRates
lazy from qiskit_learnobs.backends.aer import AerEstimator
lazy from qiskit_learnobs.backends.aer.methods import depends_on_gates
lazy from qiskit_learnobs.backends.aer.noise import (
    build_uniform_simulator,
    compute_fingerprint,
    get_instruction_set,
)
lazy from qiskit_learnobs.backends.statevector.noise import DeviceNoiseModel, UniformNoiseModel
lazy from qiskit_learnobs.backends.statevector.trajectory_sampler import TrajectorySampler

_MAX_LOCAL_RUNTIME_QUBITS = 30
_RUNTIME_ESTIMATOR = "qiskit_ibm_runtime.executor_estimator", "Estimator"
_AER_ESTIMATOR = "qiskit_learnobs.backends.aer.estimator", "AerEstimator"
_AER_SIMULATOR = "qiskit_aer", "AerSimulator"


def from_profile(profile: Profile, *, tiling: bool) -> EstimatorBackend:
    """Create the backend of a profile of kind "aer", or of kind "statevector" with noise."""
    device = profile.device and get_shared_fake_backend(profile.device, profile.noise_scale)
    errors = profile.gate_error, profile.readout_error
    if profile.kind == "aer":
        estimator = AerEstimator(build_uniform_simulator(*errors) if any(errors) else device)
        estimator.tiled_sampler.sampler.has_fast_alternative = profile.noisy
    else:
        target = device.target if device else None
        noise_model = DeviceNoiseModel(target) if device else UniformNoiseModel(*errors)
        sampler = TiledSampler(TrajectorySampler(noise_model), target, rotation_gates=("rz", "sx"))
        estimator = SimulatorEstimator(sampler, default_precision=0.0)
    details = [profile.device] if profile.device else []
    for key, default in (("noise_scale", 1), ("gate_error", 0), ("readout_error", 0)):
        if getattr(profile, key) != default:
            details.append(f"{key}={getattr(profile, key)}")
    backend = from_estimator(estimator, tiling=tiling)
    return replace(
        backend,
        name=f"{profile.name} ({', '.join(details)})" if details else profile.name,
        shots=profile.shots,
        noisy=backend.noisy or any(errors),
        basis_gates=SAFE_GATES if any(errors) else backend.basis_gates,
        options=PlacementOptions(tiling, profile.optimization_level, profile.initial_layout),
        rates=_get_rates(device),
        noise_model=None,  # a profile's errors are those of a device, which is transpiled for
        is_ideal=not profile.noisy,
    )


def from_backend(backend: BackendV2, *, tiling: bool) -> EstimatorBackend:
    """Create the backend that runs on Aer for a simulator or a fake, and else on ``backend``."""
    seed = None
    if _is_fake(backend) or introspection.is_instance(backend, *_AER_SIMULATOR):
        estimator: BaseEstimatorV2 = AerEstimator(backend)
        seed = backend.options.get("seed_simulator")
    else:
        estimator = SamplerEstimator(BackendSamplerV2(backend=backend), backend.target)
    result = from_estimator(estimator, tiling=tiling, name_format="{backend}")
    return replace(result, shots=backend.options.get("shots") or DEFAULT_SHOTS, seed=seed)


def from_estimator(
    estimator: BaseEstimatorV2, *, tiling: bool, name_format: str = "{estimator} ({backend})"
) -> EstimatorBackend:
    """Read the device, noise, shots and job size from an Estimator or from what it wraps.

    Stored results are keyed by the backend's ``name``, so it distinguishes noise models.
    """
    layers = introspection.get_layers(estimator)
    backend: Any = introspection.get_backend(estimator)
    is_ours = any(introspection.is_instance(layer, *_AER_ESTIMATOR) for layer in layers)
    is_aer = introspection.is_instance(backend, *_AER_SIMULATOR)
    is_runtime = any(introspection.is_instance(layer, *_RUNTIME_ESTIMATOR) for layer in layers)
    target, basis_gates = _get_instruction_set(estimator, backend, is_ours)
    noise_model, name = introspection.get_noise_model(estimator), type(estimator).__name__
    limits = [getattr(layer, "max_circuits", None) for layer in layers]
    if not is_ours and not _is_fake(backend):
        limits.append(getattr(backend, "max_circuits", None))
    if backend is not None and (
        not is_ours or introspection.find_layer(estimator, AerEstimator).backend is not None
    ):
        suffix = "" if noise_model is None else f" with noise {compute_fingerprint(noise_model)}"
        name = name_format.format(estimator=name, backend=backend.name + suffix)
    if (
        is_runtime
        and _is_fake(backend)
        and target
        and target.num_qubits > _MAX_LOCAL_RUNTIME_QUBITS
    ):
        raise ValueError(
            f"Runtime's Estimator simulates all {target.num_qubits} qubits of {name}, which no "
            "memory holds. Pass the fake device itself as backend."
        )
    is_noisy = noise_model is not None or (not is_aer and _has_error_rates(target))
    return EstimatorBackend(
        estimator,
        target,
        name=name,
        shots=introspection.get_default_shots(estimator),
        noisy=is_noisy,
        basis_gates=basis_gates,
        options=PlacementOptions(tiling),
        rates=_get_rates(backend),
        max_circuits=min((limit for limit in limits if isinstance(limit, int)), default=None),
        # A fake's model is its calibration, and Runtime's Estimator rewrites its circuits.
        noise_model=None if _is_fake(backend) or is_runtime else noise_model,
        depends_on_gates=is_aer and not is_runtime and depends_on_gates(backend),
        is_ideal=is_aer and not is_noisy,
        dynamic_instructions=_get_dynamic_instructions(estimator),
    )


def _get_instruction_set(
    estimator: BaseEstimatorV2, backend: Any, is_ours: bool
) -> tuple[Target | None, Sequence[str]]:
    """Return the device to transpile for, if any, and the gates to use without one."""
    target = getattr(backend, "target", None)
    gates: Sequence[str] = SAFE_GATES
    if introspection.is_instance(backend, *_AER_SIMULATOR):
        target, native_gates = get_instruction_set(backend)
        gates = native_gates if is_ours or introspection.get_noise_model(backend) else gates
    inner = introspection.find_layer(estimator, SamplerEstimator)
    target = target if inner is None or inner.target is None else inner.target
    is_unconstrained = target is None or (
        target.build_coupling_map() is None and set(gates) <= set(target.operation_names)
    )
    return None if is_unconstrained and not _has_error_rates(target) else target, gates


def _get_dynamic_instructions(estimator: BaseEstimatorV2) -> frozenset[str]:
    if (simulator := introspection.find_layer(estimator, SimulatorSampler)) is not None:
        return simulator.dynamic_instructions
    # Qiskit's and Aer's exact primitives apply one random outcome of a reset to all shots.
    is_sampled = introspection.find_layer(estimator, SamplerEstimator) is not None
    is_exact = introspection.find_layer(estimator, StatevectorSampler) is not None
    return DYNAMIC if is_sampled and not is_exact else frozenset()


def _get_rates(backend: Any) -> BillingRates:
    repetition_delay = getattr(backend, "default_rep_delay", None)
    return BillingRates(repetition_delay) if repetition_delay else BillingRates()


def _has_error_rates(target: Target | None) -> bool:
    gates = () if target is None else target.values()
    return any(entry and entry.error for by_qubits in gates for entry in by_qubits.values())


def _is_fake(backend: BackendV2 | None) -> bool:
    fake = "qiskit_ibm_runtime.fake_provider.fake_backend", "FakeBackendV2"
    return isinstance(backend, GenericBackendV2) or introspection.is_instance(backend, *fake)

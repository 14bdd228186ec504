"""What can be learned about a user's Estimator, through any wrappers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from numbers import Integral, Real
from typing import Any

import numpy as np
from qiskit.primitives import (
    BackendEstimatorV2,
    BackendSamplerV2,
    BaseEstimatorV2,
    BaseSamplerV2,
    StatevectorEstimator,
    StatevectorSampler,
)
from qiskit.providers import BackendV2

_PRIMITIVE = BaseEstimatorV2 | BaseSamplerV2
_SAMPLERS_WITH_RNG = (
    ("qiskit_learnobs.backends.simulator", "SimulatorSampler"),
    ("qiskit_learnobs.backends.tiled_sampler", "TiledSampler"),
)


def is_instance(value: object, module: str, name: str) -> bool:
    """Check a type without importing it: a class that was never loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def get_layers(estimator: Any) -> list[Any]:
    """Return ``estimator``, then the Estimators and Samplers in its attributes, and so on."""
    layers = [estimator]
    for layer in layers:
        for value in getattr(layer, "__dict__", {}).values():
            if isinstance(value, _PRIMITIVE) and not any(value is seen for seen in layers):
                layers.append(value)
    return layers


def find_layer(estimator: Any, layer_type: Any) -> Any:
    """Return the outermost layer of ``estimator`` that is a ``layer_type``, or None."""
    return next((layer for layer in get_layers(estimator) if isinstance(layer, layer_type)), None)


def get_backend(spec: Any) -> BackendV2 | None:
    """Return the backend that a Session, a Batch or an Estimator runs on, if it exposes one."""
    return next(_iterate_backends(spec), None)


def reaches_ibm(spec: Any) -> bool:
    """Return whether jobs sent to ``spec`` would go to IBM's service."""
    backends = _iterate_backends(spec)
    return any(is_instance(backend, "qiskit_ibm_runtime", "IBMBackend") for backend in backends)


def get_noise_model(spec: Any) -> Any:
    """Return the Aer noise model that a backend or an Estimator runs with, if it has errors."""
    options = [getattr(layer, "options", None) for layer in get_layers(spec)]
    sources = [getattr(each, "run_options", {}) for each in options]
    sources += [backend.options for backend in _iterate_backends(spec)]
    models = (source.get("noise_model") for source in sources if source is not None)
    model = next(filter(None, models), None)
    return None if model is None or model.is_ideal() else model


def get_default_shots(estimator: Any) -> int | None:
    """Return an Estimator's default shots; None if it is exact or does not expose them."""
    for layer in get_layers(estimator):
        for source in (layer, getattr(layer, "options", None)):
            if isinstance(shots := getattr(source, "default_shots", None), Integral):
                return int(shots)
            if isinstance(precision := getattr(source, "default_precision", None), Real):
                return ceil(1 / float(precision) ** 2) if precision else None
    return None


@contextmanager
def override_seeds(estimator: Any, seed: int) -> Iterator[None]:
    """Seed the simulators in ``estimator`` for one job, and then restore their own seeds.

    Otherwise a stock Estimator repeats its noise on every call if seeded, and cannot repeat a run
    if not. Aer's and Runtime's apply one seed to all pubs, so an unseeded one stays unseeded.
    """
    rng = np.random.default_rng(seed)
    small_seed = int(np.random.default_rng(seed).integers(2**31))
    changes: list[tuple[dict[str, Any], str, Any]] = []
    for layer in get_layers(estimator):
        if any(is_instance(layer, *sampler) for sampler in _SAMPLERS_WITH_RNG):
            changes.append((vars(layer), "rng", rng))
        elif isinstance(layer, StatevectorEstimator | StatevectorSampler):
            changes.append((vars(layer), "_seed", rng))
        elif is_instance(layer, "qiskit_aer.primitives", "SamplerV2") and layer.seed is not None:
            changes.append((vars(layer), "_seed", small_seed))
        elif isinstance(layer, BackendEstimatorV2 | BackendSamplerV2):
            changes.append((vars(layer.options), "seed_simulator", small_seed))
        elif (options := getattr(layer, "options", None)) is not None:
            simulator = getattr(getattr(options, "simulator", None), "__dict__", {})
            for mapping in (simulator, getattr(options, "run_options", {})):
                if isinstance(mapping.get("seed_simulator"), Integral):
                    changes.append((mapping, "seed_simulator", small_seed))
    originals = [(mapping, key, mapping[key]) for mapping, key, _ in changes]
    try:
        for mapping, key, value in changes:
            mapping[key] = value
        yield
    finally:
        for mapping, key, value in originals:
            mapping[key] = value


def _iterate_backends(spec: Any) -> Iterator[BackendV2]:
    if isinstance(spec, BackendV2):
        yield spec
    elif is_instance(spec, "qiskit_ibm_runtime", "Session"):
        yield sys.modules["qiskit_ibm_runtime"].Sampler(mode=spec).backend()
    elif isinstance(spec, _PRIMITIVE):
        for layer in get_layers(spec):
            exposed = getattr(layer, "backend", None)
            attributes = getattr(layer, "__dict__", {}).values()
            for value in (exposed() if callable(exposed) else exposed, *attributes):
                if not isinstance(value, _PRIMITIVE):
                    yield from _iterate_backends(value)

"""Resolution of the argument ``backend``. Aer and IBM's client are imported only if used."""

from contextlib import closing
from typing import Any, NamedTuple

from qiskit.primitives import BaseEstimatorV2
from qiskit.providers import BackendV2

from qiskit_learnobs.backends import introspection
from qiskit_learnobs.backends.base import Backend
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.backends.profiles import Profile, get_profile
from qiskit_learnobs.files import PathLike
lazy from qiskit_learnobs.backends import ibm, local_backends
lazy from qiskit_learnobs.backends.statevector import StatevectorBackend


class Description(NamedTuple):
    """What an argument ``backend`` resolves to.

    Attributes:
        name: The name that model files and the store use.
        shots: Its default shots per circuit; None if it is exact.
        billed: Whether it is IBM hardware.
        backend: The ``BackendV2`` that the user's object runs on, if it exposes one.
    """

    name: str
    shots: int | None
    billed: bool
    backend: BackendV2 | None


def describe(backend: Any) -> Description:
    """Validate and describe a backend, without sending a job.

    Args:
        backend: Anything that `QNN` accepts as ``backend``.
    """
    with closing(resolve_backend(backend)) as resolved:
        exposed = introspection.get_backend(backend)
        return Description(resolved.name, resolved.shots, resolved.billed, exposed)


def create_executor(
    spec: Any,
    *,
    max_shots: int | None = None,
    max_qpu_seconds: float | None = None,
    tiling: bool = True,
    checkpoint: PathLike | None = None,
    placement: dict[str, Any] | None = None,
) -> Executor:
    """Create the executor for the backend ``spec``, with its caps. No job is sent.

    It returns to the qubits of an earlier executor's ``placement``: on IBM if that was on IBM, and
    otherwise if this is the same simulated device.
    """
    name = placement["device"] if placement else None
    device = name if placement and placement.get("billed", True) else None
    backend = resolve_backend(spec, tiling=tiling, device=device)
    if not placement or name != backend.name:
        placement = {"tiles": []}
    return Executor(
        backend,
        tiles=[tuple(tile) for tile in placement["tiles"][: None if tiling else 1]] or None,
        degraded_qubits=placement.get("degraded_qubits", ()),
        max_shots=max_shots,
        max_qpu_seconds=max_qpu_seconds,
        checkpoint=checkpoint,
    )


def resolve_backend(spec: Any, *, tiling: bool = True, device: str | None = None) -> Backend:
    """Resolve a profile or its name, a backend, a Session, a Batch or an Estimator.

    Args:
        spec: The user's argument.
        tiling: Whether copies of a circuit may run side by side.
        device: The IBM device that a model was fitted on, and must run on.
    """
    if tiling not in (True, False):
        raise ValueError(f"tiling must be True or False, got {tiling!r}.")
    if isinstance(spec, str):
        spec = get_profile(spec)
    is_profile = isinstance(spec, Profile)
    tiling = bool(tiling) and (not is_profile or spec.tiling)
    if spec.billed if is_profile else introspection.reaches_ibm(spec):
        return ibm.create_backend(spec, tiling=tiling, device=device)
    if is_profile:
        if spec.kind == "statevector" and not spec.noisy:
            return StatevectorBackend(shots=spec.shots)
        return local_backends.from_profile(spec, tiling=tiling)
    if introspection.is_instance(spec, "qiskit_ibm_runtime", "Session"):
        spec = introspection.get_backend(spec)  # a local session only names its backend
    if isinstance(spec, BackendV2):
        return local_backends.from_backend(spec, tiling=tiling)
    if isinstance(spec, BaseEstimatorV2):
        return local_backends.from_estimator(spec, tiling=tiling)
    # Only the type, since the object may be a service that holds a token.
    got = f"the class {spec.__name__} itself" if isinstance(spec, type) else type(spec).__name__
    raise ValueError(
        "backend must be a profile's name, a BackendV2, a Runtime Session or Batch, or a "
        f"BaseEstimatorV2, got {got}."
    )

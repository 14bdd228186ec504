"""Account login and backend selection, on a free instance or one that the user specified."""

from contextlib import suppress
from typing import Any

from qiskit.providers.exceptions import QiskitBackendNotFoundError
from qiskit_ibm_runtime import IBMBackend, QiskitRuntimeService
from qiskit_ibm_runtime.accounts import AccountNotFoundError, InvalidAccountError

from qiskit_learnobs.backends.ibm.retry import ServiceClient, ServiceError
from qiskit_learnobs.backends.profiles import Profile
from qiskit_learnobs.errors import LearnobsError
from qiskit_learnobs.measurement.usage import BillingRates

_SAVE_ACCOUNT_HINT = (
    "Create an API key at https://quantum.cloud.ibm.com and save it once, in Python: "
    "qiskit_ibm_runtime.QiskitRuntimeService.save_account(token=..., overwrite=True{})."
)
_MAX_ATTEMPTS = 3  # no job has been submitted yet, so fail fast when offline


class DeviceNotFoundError(LearnobsError):
    """The error raised when no eligible instance has the requested device."""


def find_backend(profile: Profile, device: str | None) -> IBMBackend:
    """Find ``device`` on an eligible instance. None selects the least busy of the cheapest."""
    service = connect_service(profile.account, profile.instance)
    client = ServiceClient(service)
    return client(lambda: _search_instances(service, profile, device), 3, _MAX_ATTEMPTS)


def connect_service(account: str | None, instance: str | None) -> QiskitRuntimeService:
    """Log in with the saved account named ``account``, or with the default account if None."""
    return ServiceClient()(lambda: _create_service(account, instance), 3, _MAX_ATTEMPTS)


def _create_service(account: str | None, instance: str | None) -> QiskitRuntimeService:
    hint = _SAVE_ACCOUNT_HINT.format(f", name={account!r}" if account else "")
    try:
        # "auto" keeps a saved instance, and only suppresses the warning about a missing one.
        return QiskitRuntimeService(name=account, instance=instance or "auto")
    except AccountNotFoundError:
        suffix = f" under the name {account!r}" if account else ""
        redacted_error = ServiceError(f"No IBM Quantum account is saved{suffix}. {hint}")
    except InvalidAccountError as error:
        cause = error.__cause__
        if isinstance(cause, OSError) or getattr(cause, "status_code", 0) >= 429:
            redacted_error = ServiceError(
                "IBM Cloud is unreachable. Check the network connection.", retryable=True
            )
        else:
            redacted_error = ServiceError(
                f"IBM did not accept the saved account or its API key. {hint}"
            )
    # Raised outside `except` to avoid chaining the Runtime error, which may contain the API key.
    raise redacted_error


def _search_instances(
    service: QiskitRuntimeService, profile: Profile, device: str | None
) -> IBMBackend:
    account = service.active_account()
    if account.get("instance"):
        services, scope = iter([service]), "the instance"
    else:
        instances = _select_default_instances(list(service.instances()), account)
        services = (_create_service(profile.account, instance["crn"]) for instance in instances)
        scope = "the instance " + " or ".join(repr(instance["name"]) for instance in instances)
    available_devices: set[str] = set()
    for candidate in services:
        try:
            return candidate.backend(device) if device else _select_cheapest_backend(candidate)
        except QiskitBackendNotFoundError:
            available_devices |= {backend.name for backend in candidate.backends()}
    raise DeviceNotFoundError(
        f"Found no {f'device {device!r}' if device else 'device online'} on {scope}, which "
        f"lists: {', '.join(sorted(available_devices)) or 'none'}. To use another instance, set "
        "the profile key 'instance'; a paid instance is never preferred to a free one."
    )


def _select_cheapest_backend(service: QiskitRuntimeService) -> IBMBackend:
    """Rank by repetition delay (1 to 4,000 µs), which dominates the cost of an execution."""
    delays = {backend.name: get_repetition_delay(backend) for backend in service.backends()}
    for delay in sorted(set(delays.values()))[:-1]:
        with suppress(QiskitBackendNotFoundError):  # every backend with this delay is offline
            return service.least_busy(
                filters=lambda backend, delay=delay: delays[backend.name] == delay
            )
    return service.least_busy()


def get_repetition_delay(backend: IBMBackend) -> float:
    return (
        getattr(backend.configuration(), "default_rep_delay", None)
        or BillingRates().repetition_delay
    )


def _select_default_instances(
    instances: list[dict[str, Any]], account: dict[str, Any]
) -> list[Any]:
    """Return the preferred free instances or, if all are paid, the single preferred one."""
    plans = [plan.lower() for plan in account.get("plans_preference", ())]
    tags = {tag.lower() for tag in account.get("tags", ())}
    preferred = [
        instance
        for instance in instances
        if account.get("region", "") in instance["crn"]
        and tags <= set(instance["tags"] or ())
        and (not plans or instance["plan"] in plans)
    ]
    free = [instance for instance in instances if instance["pricing_type"] in ("free", "trial")]
    if eligible := [instance for instance in preferred if instance in free]:
        return eligible
    if len(preferred) == 1 and not free:
        return preferred
    raise LearnobsError(
        "instance must be set, in the profile or the saved account, to the IBM instance to bill. "
        f"Choose from: {', '.join(instance['name'] for instance in instances)}."
    )

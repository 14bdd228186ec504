"""The package's exceptions, and the wording of common refusals."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from math import isfinite
from numbers import Integral, Real
from types import ModuleType


class LearnobsError(RuntimeError):
    """A run could not start or go on. Bad arguments raise ``ValueError`` instead."""


class BudgetError(LearnobsError):
    """The next jobs would pass a cap on shots or QPU seconds, so they were not sent.

    Attributes:
        of_instance: Whether the limit is that of the IBM instance, and none of the user's caps.
    """

    of_instance = False


def unknown(what: str, value: object, choices: Iterable[str]) -> ValueError:
    """The error for a name that is not among ``choices``, with the nearest one."""
    names = list(choices)
    nearest = get_close_matches(str(value).lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(names)}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> str:
    """Return ``value`` if it is one of ``choices``."""
    names = list(choices)
    if not isinstance(value, str) or value not in names:
        raise unknown(name, value, names)
    return value


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return ``value`` if it is a whole number from ``least`` to ``most``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} is limited to {most:,}, got {int(value):,}.")
    return int(value)


def check_amount(name: str, value: object) -> float:
    """Return ``value`` if it is a finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real) or not isfinite(value) or value < 0:
        raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}.")
    return float(value)


def require_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module}, from qiskit-learnobs' {extra!r} extra. "
            f'In a clone of the project, run: pip install ".[{extra}]"'
        ) from error

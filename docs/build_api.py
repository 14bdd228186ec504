"""Write docs/api.md from the public docstrings: python docs/build_api.py"""

import inspect
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
# The public modules, with their public names where those are not all of `__all__`.
MODULES = {
    "": None,
    ".estimators": ["Arguments", "QNNEstimator", "Model", "Prediction", "Progress"],
    ".backends": None,
    ".backends.aer": ["AerEstimator", "fake_backend"],
    ".circuits": ["circuit_to_record"],
    ".torch": None,
    ".tables": None,
    ".plots": None,
    ".experiments": None,
    ".experiments.study": None,
    ".experiments.diagnostics": None,
    ".experiments.spectrum": None,
    ".experiments.paper.moons": ["reproduce_moons"],
    ".experiments.paper.speakers": None,
}
# These are made by the package or by their class methods, or take the `Arguments`.
NO_SIGNATURE = (
    *("Observables", "Measurements", "Job", "Plan", "StoredJob", "Ticket", "Model"),
    *("QNNClassifier", "QNNRegressor", "QNNEstimator"),
)


def prose(value):
    text = inspect.cleandoc(value.__doc__ or "").replace("``", "`")
    text = re.sub(r"\n {8}\s*", " ", text)
    text = re.sub(r"^ {4}([\w, *]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^(Args|Attributes|Returns|Raises):$", r"**\1**\n", text, flags=re.MULTILINE)


def heading(name, function):
    plain = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    signature = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(plain)))
    return f"`{name}{signature}`"


def describe(name, value):
    yield f"### {name}"
    if not callable(value):
        yield f"`{value!r}`"
        return
    is_class = inspect.isclass(value)
    if name not in NO_SIGNATURE and not (is_class and issubclass(value, Exception)):
        yield heading(name, value)
    yield prose(value)
    for label, member in members(value).items() if is_class else ():
        function = inspect.unwrap(getattr(member, "__func__", member))
        if label.startswith("_") or not function.__doc__:
            continue
        if isinstance(member, property | cached_property):
            yield f"#### `{name}.{label}`\n\n{prose(member)}"
        elif inspect.isfunction(function) and function.__module__.startswith("qiskit_learnobs"):
            yield f"#### {heading(f'{name}.{label}', function)}\n\n{prose(function)}"


def members(cls):
    """Its own, and those that it inherits from our classes that have no entry of their own."""
    bases = cls.__mro__[1:] if "QNNEstimator" not in [b.__name__ for b in cls.__mro__[1:]] else []
    ours = [base for base in bases if base.__module__.startswith("qiskit_learnobs")]
    return {name: each for base in (*reversed(ours), cls) for name, each in vars(base).items()}


def public_names():
    """Each public module's names, by the module's name."""
    modules = {import_module(f"qiskit_learnobs{name}"): names for name, names in MODULES.items()}
    return {
        module.__name__: names or getattr(module, "__all__", None) or defined_in(module)
        for module, names in modules.items()
    }


def defined_in(module):
    own = {n: v for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__}
    return [name for name in own if not name.startswith("_")]


def page():
    parts = ["# API reference", "Generated from the docstrings by `python docs/build_api.py`."]
    described = set()
    for module, names in public_names().items():
        parts.append(f"## {module}")
        for name in names:
            value = getattr(import_module(module), name)
            if id(value) not in described:
                described.add(id(value))
                parts += describe(name, value)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

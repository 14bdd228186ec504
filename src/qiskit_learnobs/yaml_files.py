"""Reading YAML of bounded size, with errors that never quote the file."""

import re
from pathlib import Path
from typing import Any

import yaml

from qiskit_learnobs.files import PathLike
from qiskit_learnobs.limits import MAX_NESTING, MAX_YAML_BYTES, MAX_YAML_VALUES

_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"


class _Refusal(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Counts depth and values as it reads, an alias counting as all that it stands for."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = self._deepest = self._values = 0
        self._extents: dict[int, tuple[int, int]] = {}  # each node's values and levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            node = super().compose_node(parent, index)
            # An alias inside its own anchor has no extent yet, and would expand without end.
            self._count(*self._extents.get(id(node), (MAX_YAML_VALUES, 1)))
            return node
        values, deepest, self._deepest = self._values, self._deepest, 0
        self._count(1, 1)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.ScalarNode):
            self._count(len(node.value) // 16, 0)  # long text costs its readers as many values do
        self._extents[id(node)] = self._values - values, self._deepest - self._depth
        self._deepest = max(deepest, self._deepest)
        _refuse_repeated_keys(node)
        return node

    def _count(self, values: int, levels: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, self._depth + levels)
        if self._values > MAX_YAML_VALUES:
            raise _Refusal(f"expands past the limit of {MAX_YAML_VALUES:,} values")
        if self._deepest > MAX_NESTING:
            raise _Refusal(_TOO_DEEP)

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        # The scanner looks ahead of the composer, at a cost that grows with the depth.
        if self.flow_level >= MAX_NESTING:
            raise _Refusal(_TOO_DEEP)
        super().fetch_flow_collection_start(token_class)


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """Decimal only: YAML 1.1 reads 024 as 20 and 1:30 as 90."""
    if re.fullmatch(r"[-+]?0[0-9_]+", node.value):
        line = node.start_mark.line + 1
        raise _Refusal(
            f"has a number with a leading zero on line {line}. Write numbers without thousands "
            "separators, and text in quotes"
        )
    return node.value if ":" in node.value else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def _refuse_repeated_keys(node: Any) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise _Refusal(f"repeats on line {line} a key of line {lines[key.value]}")
            lines[key.value] = line


def read_yaml(path: PathLike) -> Any:
    """The values in a YAML file; None if it is empty. ``1e-2`` is a number, a date is text."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_YAML_BYTES + 1)
    if len(content) > MAX_YAML_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_YAML_BYTES // 2**10} KiB.")
    try:
        return yaml.load(content, _Loader)
    except _Refusal as refusal:
        problem = str(refusal)
    except yaml.reader.ReaderError as error:
        problem = f"is not UTF-8 text (at position {error.position}). Save it as UTF-8"
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = f"is not valid YAML{place}: {_without_quotes(error.problem or '')}"
        if (found := content.find("\N{NO-BREAK SPACE}".encode())) >= 0:
            line = content.count(b"\n", 0, found) + 1
            problem += f". Line {line} has a no-break space, where YAML needs an ordinary one"
    except ValueError, OverflowError, LookupError, AttributeError:
        problem = "holds a number or tagged value that YAML cannot read"
    # Raised out here so that no traceback holds PyYAML's error, which quotes the line.
    raise ValueError(f"{path} {problem}.")


def _without_quotes(problem: str) -> str:
    """PyYAML's reason, less the alias or tag that it may quote."""
    if "'\\t'" in problem:
        return "a tab, where YAML needs spaces"
    return problem.split(" '")[0] if "alias" in problem or "tag" in problem else problem

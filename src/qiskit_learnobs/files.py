"""Writing a file whole or not at all, and reading JSON of bounded size and depth."""

import json
import os
import shutil
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from qiskit_learnobs.limits import MAX_NESTING

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Replace ``path`` with ``content``; an interruption leaves the old file as it was."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    draft = target.with_name(f".{uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: PathLike, max_bytes: int) -> Any:
    """Parse a JSON file, refusing one that is too large, too deep or damaged."""
    with Path(path).open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB.")
    if _too_deep(content):
        raise ValueError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.")
    try:
        return json.loads(content)
    except ValueError as error:
        raise ValueError(f"{path} is not JSON, or is damaged or cut short: {error}") from None


def _too_deep(content: bytes) -> bool:
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    # The limit is passed long before an 8-bit count could wrap round.
    depths = np.cumsum(_STEPS[marks] * ~in_string, dtype=np.int8)
    return bool(depths.max(initial=0) > MAX_NESTING)


_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], dtype=np.int8)

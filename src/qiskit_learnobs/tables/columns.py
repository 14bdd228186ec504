"""Turning a column's cells into numbers or categories, and saying what is amiss."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan, nan
from typing import Literal
from unicodedata import category

import numpy as np
import pandas as pd

from qiskit_learnobs.arrays import AnyArray, Array, Indices
from qiskit_learnobs.tables.reading import (
    MISSING,
    NO_NUMBER,
    Table,
    decimal_mark,
    fold,
    is_number,
    number,
    split_unit,
    tidy,
    unquote,
)

Kind = Literal["number", "category"]

MAX_CATEGORIES = 100  # past this, a column of text is used only on request
_FEW = 10
_SAMPLE = 500  # different cells that show what a column holds
_LARGEST = 1e150  # its square is still finite

_MONTH = r"[^\W\d]{3,}\.?"  # in any language
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])(\d\d?|{_MONTH})\3\d{{2,4}}"
    rf"|(\d\d?\.? {_MONTH}|{_MONTH} \d\d?,?) (19|20)\d\d)([ T,].*)?|\d\d?:\d\d:\d\d\S*"
)
_CODE = re.compile(r"[^\d\s(+-]+[- ]?[0-9]{1,18}[^\W\d]*|[0-9]+[^\W\d]+")
_DATE_NAME = re.compile(r"^date\b|\b(date|datetime|timestamp)$")
_IDENTIFIER_NAME = re.compile(
    r"^id\b|\b(id|uuid)$"
    r"|\b(sample|row|record|case|serial|subject|patient|customer|order) (number|no\.?|nr\.?|#)$"
)
_COUNTER_NAME = re.compile(r"index|idx|row|no\.?|nr\.?|#|unnamed: \d+")


@dataclass(frozen=True)
class Column:
    """A column's values, as floats or as strings, indexed by line and NaN where missing."""

    values: pd.Series
    kind: Kind
    unit: str = ""
    notes: tuple[str, ...] = ()


def parse_column(table: Table, cells: pd.Series, kind: Kind | None = None) -> Column:
    """Read ``cells`` as ``kind``; by default as numbers, unless they are plainly words."""
    if kind != "category" and cells.dtype.kind in "iuf":
        return Column(to_numbers(table, cells, ""), "number")
    text, name = to_text(table, cells), table.names[cells.name]
    if kind != "category":
        unit, _, measured = _survey(text, insist=kind == "number")
        if kind == "number" or measured:
            notes = (f"Column {name!r} is read as numbers of {unit}.",) * bool(unit)
            return Column(to_numbers(table, cells, unit), "number", unit, notes)
    merged, notes = _merge_spellings(text, name)
    return Column(merged, "category", notes=notes)


def to_numbers(table: Table, cells: pd.Series, unit: str) -> pd.Series:
    """Floats, refusing the first cell that is neither missing nor a finite number of ``unit``."""
    if cells.dtype.kind in "iuf":
        values, present, mark = cells.to_numpy(float), cells.notna().to_numpy(), table.decimal
    else:
        values, present, mark = _parse(table, to_text(table, cells), unit)
    if not (wrong := present & ~(np.abs(values) <= _LARGEST)).any():
        return pd.Series(values, cells.index)
    cells, wanted = cells[wrong], f"a number of {unit}" if unit else "a number"
    cell = str(cells.iloc[0]).strip()[:60]
    if not isnan(values[wrong][0]):
        wanted += f" below {_LARGEST:g}"
    elif is_number(cell):
        wanted += f" with a decimal {'point' if mark == '.' else 'comma'}"
    wanted += f" ({len(cells):,} cells are not)" * (len(cells) > 1)
    advice = f"pass --missing {cell!r} if it means no value"
    advice = advice if cells.nunique() <= 3 else "see --ignore and --categorical"
    where = f"{table.origin}, line {cells.index[0]}, column {table.names[cells.name]!r}"
    raise ValueError(f"{where}: {cell!r} is not {wanted}. Mend it, or {advice}.")


def to_text(table: Table, cells: pd.Series) -> pd.Series:
    """Strings without the spaces or single quotes around them."""
    codes, written = cells.factorize()
    text = [
        str(cell).removesuffix(".0") if isinstance(cell, float) else unquote(str(cell).strip())
        for cell in written.tolist()
    ]
    missing = MISSING.union(table.further_missing)
    found = np.array([*(nan if each in missing else each for each in text), nan], object)
    return pd.Series(found[codes], cells.index, object, cells.name)


def numbers_and_words(table: Table, frame: pd.DataFrame) -> tuple[Array, AnyArray]:
    """Each cell's number or NaN, and how often its column holds its word, or 0 if it has none."""
    values, repeats = np.full(frame.shape, nan, order="F"), np.zeros(frame.shape, np.int32, "F")
    clean = frame.select_dtypes("number")
    values[:, clean.columns] = clean
    for j in frame.columns.difference(clean.columns):
        unit, share, _ = _survey(to_text(table, frame[j].iloc[:: 1 + len(frame) // _SAMPLE]))
        present, codes = frame[j].notna().to_numpy(), frame[j].factorize()[0] + 1
        if share > 0.5:
            values[:, j], present, _ = _parse(table, to_text(table, frame[j]), unit)
        repeats[:, j] = np.bincount(codes)[codes] * (present & np.isnan(values[:, j]))
    values[np.abs(values) > _LARGEST] = nan
    return values, repeats


def why_unusable(name: str, column: Column) -> str | None:
    """Why a model should not learn from this column, or None if it may."""
    values = column.values.dropna()
    if values.empty:
        return "empty"
    if column.kind == "number":
        return _why_unusable_numbers(name, values.to_numpy())
    counts = values.value_counts()
    if len(counts) == 1 and len(values) == len(column.values):
        return "constant"
    examples = [tidy(cell) for cell in counts.index[:200]]
    if np.mean([bool(_DATE.fullmatch(cell)) for cell in examples]) > 0.8:
        return "dates"
    wordy = np.mean([cell.count(" ") + 1 for cell in examples]) >= 4
    remarks = 2 * len(values) < len(column.values)
    if wordy and (remarks or (len(counts) > 3 and (counts == 1).mean() > 0.3)):
        return "free text"
    if len(counts) > max(3, len(values) / (2 if len(counts) <= _FEW else 3)):
        return f"identifiers or names ({len(counts):,} different in {len(values):,} rows)"
    if len(counts) > MAX_CATEGORIES:
        return f"more than {MAX_CATEGORIES} categories ({len(counts):,})"
    return None


def describe_lines(lines: Sequence[int] | Indices) -> str:
    """``"line 4"``, or ``"7 rows (lines 4, 9, 10, 11, 12, ...)"``."""
    if len(lines) == 1:
        return f"line {lines[0]}"
    shown = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
    return f"{len(lines):,} rows (lines {shown})"


def list_names(names: Sequence[object], most: int = 5) -> str:
    """``"'a', 'b' and 3 more"``."""
    shown = (repr(name[:60] if isinstance(name, str) else name) for name in names[:most])
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def describe_gaps(features: pd.DataFrame) -> list[str]:
    """A sentence on the missing numbers, if there are any."""
    numbers = features.select_dtypes("number")
    gaps = numbers.isna().to_numpy(bool)
    if not gaps.any():
        return []
    names = list_names(numbers.columns[gaps.any(axis=0)].tolist())
    lines = describe_lines(numbers.index[gaps.any(axis=1)].to_numpy())
    return [f"Numbers missing from {names} in {lines} get the training median."]


def _why_unusable_numbers(name: str, values: np.ndarray) -> str | None:
    if values.min() == values.max():
        return "constant"
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower()  # PassengerId gives "passenger id"
    if _DATE_NAME.search(name) and values.min() > 10_000:
        return "dates"
    if (values != np.round(values)).any():
        return None
    distinct = len(np.unique(values))
    if _IDENTIFIER_NAME.search(name) and distinct > min(_FEW, len(values) - 1):
        return "identifiers"
    # Rows are counted from 0, 1, 101 and so on. Years or ages, once each, start elsewhere.
    counted = np.ptp(values) < 1.1 * distinct and re.fullmatch("(10+)?[01]", f"{values.min():.0f}")
    counted = counted or _COUNTER_NAME.fullmatch(name)
    return "row numbers" if distinct == len(values) > _FEW and counted else None


def _survey(text: pd.Series, insist: bool = False) -> tuple[str, float, bool]:
    """A column's unit, the share of its cells that are numbers, and whether it is measured."""
    counts = text.value_counts().iloc[:_SAMPLE].rename(index=tidy)
    counts = counts.loc[[cell.lower() not in NO_NUMBER for cell in counts.index]]
    cells = counts.index.tolist()
    marks = Counter(split_unit(cell)[1] for cell in cells) if insist else _marks(cells)
    del marks[""]
    unit, marked = marks.most_common(1)[0] if marks else ("", 0)
    unit *= marked > max(2, 0.8 * len(cells)) or _is_money(unit)
    digits = [_without(unit, cell) for cell in cells]
    numeric = np.array(list(map(is_number, digits)), bool)
    share = counts[numeric].sum() / max(counts.sum(), 1)
    # Measurements and a stray word make a fault to point at; "2, 3, 5more" are categories.
    stray = share >= 0.9 or (~numeric).sum() <= 3 or decimal_mark(digits) != ""
    mixed = len(marks) <= 4 and marks.total() > max(_FEW, 0.9 * len(cells))  # such as g and kg
    return unit, share, share == 1 or mixed or (numeric.sum() > _FEW and share > 0.3 and stray)


def _marks(cells: list[str]) -> Counter[str]:
    """How many cells are amounts of each unit. Codes, such as P017, 4B and Group 2, are none."""
    parts = {cell: split_unit(cell) for cell in cells}
    units = {cell: unit for cell, (digits, unit) in parts.items() if unit and is_number(digits)}
    marks, codes = Counter(units.values()), [c for c in units if _CODE.fullmatch(c)]
    if len(codes) <= 0.9 * len(units) or any(map(_is_money, marks)):
        return marks
    if all(cell[0].isdigit() for cell in codes):
        return marks if len(marks) == 1 else Counter()
    values = [int(parts[cell][0]) for cell in codes]
    spaced = all(" " in cell or "." in cell for cell in codes)
    if all(re.fullmatch(r"[A-Z]{3} ?(0|[1-9]\d*)", cell) for cell in codes):  # as currencies are
        return marks if spaced or len(set(map(len, codes))) > 1 else Counter()
    return marks if spaced and len(marks) == 1 and np.ptp(values) > 1.5 * len(codes) else Counter()


def _is_money(unit: str) -> bool:
    return any(category(letter) == "Sc" for letter in unit)


def _parse(table: Table, text: pd.Series, unit: str) -> tuple[Array, AnyArray, str]:
    """Each cell's number or NaN, whether it holds anything, and the column's decimal mark."""
    codes, written = text.factorize()
    sample = (_without(unit, tidy(cell)) for cell in written[:_SAMPLE])
    mark = decimal_mark(sample).strip("?") or table.decimal
    parsed, filled = np.full(len(written) + 1, nan), np.arange(len(written) + 1) < len(written)
    if mark == ".":
        parsed[:-1] = pd.to_numeric(written, errors="coerce")
    for k in np.flatnonzero(np.isnan(parsed[:-1])):
        cell = tidy(written[k])
        parsed[k], filled[k] = number(_without(unit, cell), mark), cell.lower() not in NO_NUMBER
    return parsed[codes], filled[codes], mark


def _without(unit: str, cell: str) -> str:
    return parts[0] if unit and (parts := split_unit(cell))[1] == unit else cell


def _merge_spellings(text: pd.Series, name: str) -> tuple[pd.Series, tuple[str, ...]]:
    """Give "Yes", "yes" and "YES." their commonest spelling, but keep "AA" and "Aa" apart."""
    counts, merged, notes = text.value_counts(), {}, []
    commonest: dict[str, str] = {}
    for other in counts.index if len(counts) <= 100 * MAX_CATEGORIES else ():
        if (usual := commonest.setdefault(key := fold(other), other)) == other:
            continue
        plain = all(s.islower() or s.isupper() or s == s.capitalize() for s in (usual, other))
        word, same = plain and (len(key) > 2 or key == "no"), tidy(other) == tidy(usual)
        if same or word or not isnan(number(key)) or 5 * counts[other] < counts[usual]:
            merged[other] = usual
            notes += [f"In column {name!r}, {other!r} is read as {usual!r}."] * (not same)
        else:
            notes.append(f"In column {name!r}, {other!r} and {usual!r} are kept apart.")
    return text.map(merged).fillna(text) if merged else text, tuple(notes[:3])

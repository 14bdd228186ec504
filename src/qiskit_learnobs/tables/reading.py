"""From text to a table: its separator, header and rows, and what the text of a cell stands for."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from math import isnan, nan
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from qiskit_learnobs import limits
from qiskit_learnobs.arrays import Indices
from qiskit_learnobs.errors import check_choice, unknown
from qiskit_learnobs.files import PathLike

type Source = PathLike | pd.DataFrame
type _Rows = Sequence[Sequence[str]]

SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "spaces": " "}
_DECIMALS = {"point": ".", "comma": ","}
_SAMPLE_CHARACTERS = 2**17
MISSING = frozenset(
    {"", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "\\N"}
    | {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
)
# Among numbers these mean nothing; among words they may be a category, such as "-" beside "+".
NO_NUMBER = frozenset({"-", "--", "–", "—", ".", "none", "na", "n.a.", "n/a", "nan", "null"})

_NEGATIVE = re.compile(r"\((\d[^()]*)\)|(\d.*)-")  # as ledgers write it
_MARKED = re.compile(
    r"([-+(]?) ?((?:[^\d\s().,+-]{1,12}(?:(?<=[^\W\d])\.)?)?) ?([-+(]?)"  # sign, mark, sign
    r"([.,]?\d[\d.,' ]*?(?:[eE][-+]?\d+)?)"
    r"([-)]?) ?((?:[^\d\s().,+-][^\d\s()]{0,11}?(?:(?<=[mt])[23])?)?)([-)]?)"
)


@dataclass(frozen=True)
class Dialect:
    """How a file is written. What is left at None is chosen from its first lines.

    Attributes:
        separator: "comma", "semicolon", "tab", "bar" or "spaces".
        decimal: "point" or "comma".
        header: Whether a row names the columns.
        encoding: Any that Python knows.
        missing: Further texts that stand for a missing value.
    """

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str = "utf-8-sig"
    missing: tuple[str, ...] = ()


class Table:
    """UTF-8 ``content`` whose rows all have one width. ``known`` names help to find its header.

    Attributes:
        origin: What to call it in messages.
        names: One for each column; without a header, its 0-based position.
        filled_width: The width without the empty, nameless columns at the end.
        lines: The line on which each row of data starts, from 1.
        slots: Each such row's place among them and the spreadsheet's empty rows between them.
        skipped: The lines above the table, such as titles.
    """

    def __init__(self, origin: str, content: bytes, dialect: Dialect, known: Collection[str]):
        self.origin, self._content, self.further_missing = origin, content, dialect.missing
        kind = dialect.separator or _choose_separator(content)
        self._separator = SEPARATORS[check_choice("separator", kind, SEPARATORS)]
        sample, shapes = _scan(content, self._separator)
        if not len(rows := np.flatnonzero(shapes[:, 2])):
            raise ValueError("The file is empty.")
        start, self.has_header = _choose_header(sample, dialect.header, known)
        self.skipped, header = shapes[rows[:start], 0], sample[start] if self.has_header else []
        sample, rows = sample[start + self.has_header :], rows[start + self.has_header :]
        if not len(rows):
            raise ValueError("There is a header, but no row of data.")
        self.lines, widths, filled = shapes[rows].T
        width = _common_width(self.lines, widths, filled, header, kind)
        self.filled_width = max(_filled_width(header), int(filled.max()))
        written = [*header, *[""] * width][:width]
        names = [name or f"{'Unnamed: ' * self.has_header}{j}" for j, name in enumerate(written)]
        self.names = (names[0].removeprefix("# "), *names[1:])  # as NumPy writes a header
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ValueError(f"The header names {twice[0]!r} more than once. Rename one of them.")
        decimal = dialect.decimal or _choose_decimal(sample)
        self.decimal = _DECIMALS[check_choice("decimal", decimal, _DECIMALS)]
        self._records = rows - rows[0]
        is_row = (shapes[:, 2] > 0) | (shapes[:, 1] >= min(width, 2))
        self.slots = np.cumsum(is_row[rows[0] :])[self._records] - 1

    def read(self, as_text: Collection[int] = (), verbatim: bool = False) -> pd.DataFrame:
        """The cells, in columns 0, 1, ... and indexed by line.

        Columns of clean numbers come as numbers, unless they are wanted ``as_text``. With
        ``verbatim``, only those columns are read, and "NA" stays as it is written.
        """
        stream, columns = _text(self._content), range(len(self.names))
        for _ in range(self.lines[0] - 1):
            stream.readline()
        frame = pd.read_csv(
            stream,
            sep=r"\s+" if self._separator == " " else self._separator,
            decimal=self.decimal,
            names=columns,
            usecols=list(as_text) if verbatim else columns,
            nrows=self._records[-1] + 1,
            dtype=dict.fromkeys(as_text, object),
            na_values=MISSING.union(self.further_missing),
            na_filter=not verbatim,
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
        return frame.iloc[self._records].set_axis(self.lines)

    def find(self, name: str) -> int | None:
        """The position of the one column called ``name``, spelt exactly or else loosely."""
        return self._places.get(name, self._places.get(fold(name)))

    @cached_property
    def _places(self) -> dict[str, int]:
        counts = Counter(folded := list(map(fold, self.names)))
        loose = {name: j for j, name in enumerate(folded) if counts[name] == 1}
        return loose | {name: j for j, name in enumerate(self.names)}

    def position(self, column: str | int) -> int:
        """The position of a column that the user gave by name or by 0-based index."""
        if isinstance(column, str) and (found := self.find(column)) is not None:
            return found
        width = self.filled_width
        if re.fullmatch(r"-?[0-9]+", str(column)) and -width <= int(column) < width:
            return int(column) % width
        if self.has_header and not str(column).lstrip("-").isdecimal():
            raise unknown("column", column, self.names[:width])
        header = "" if self.has_header else "no header and "
        raise ValueError(
            f"{self.origin} has {header}{width} columns: give an index from 0 to {width - 1}, "
            f"got {column!r}."
        )


def open_table(
    source: Source, dialect: Dialect | None = None, known: Collection[str] = ()
) -> Table:
    """The `Table` of a file or a data frame."""
    dialect = dialect or Dialect()
    if isinstance(source, pd.DataFrame):
        named = not isinstance(source.columns, pd.RangeIndex)
        content = source.to_csv(index=False, header=named, na_rep="NaN").encode()
        dialect = Dialect("comma", "point", named, missing=dialect.missing)
        return Table("the data frame", content, dialect, known)
    check_size(Path(source))
    try:
        return Table(str(source), _read_utf8(Path(source), dialect.encoding), dialect, known)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def check_size(path: Path, size: int = 0) -> None:
    """Refuse a file that is too large for a table."""
    if max(size, path.stat().st_size) > (most := limits.MAX_TABLE_BYTES):
        raise ValueError(f"{path} is larger than the limit of {most // 2**20} MiB.")


def _read_utf8(path: Path, encoding: str) -> bytes:
    with path.open("rb") as file:
        content = file.read() if path.is_file() else file.read(limits.MAX_TABLE_BYTES + 1)
    check_size(path, len(content))  # a pipe has no size until it is read
    if max(content.count(b"\n"), content.count(b"\r")) > limits.MAX_TABLE_LINES:
        raise ValueError(f"It has more than the limit of {limits.MAX_TABLE_LINES:,} lines.")
    try:
        content = content.decode(encoding).encode()
        fault = content.find(b"\0")
    except UnicodeDecodeError as error:
        fault = error.start
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}. Try cp1252 or utf-16.") from None
    if fault >= 0:
        line = content.count(b"\n", 0, fault) + 1
        raise ValueError(
            f"It is not {encoding.removesuffix('-sig').upper()} text (line {line}), or "
            "holds a NUL. If it is a workbook or another binary file, save it as CSV (UTF-8); "
            "if it is text, pass its --encoding, such as cp1252 or utf-16."
        )
    start = 0
    while (end := start + limits.MAX_TABLE_LINE_BYTES) < len(content):
        start = max(content.rfind(b"\n", start, end), content.rfind(b"\r", start, end)) + 1
        if not start:
            raise ValueError(
                f"It has a line past the limit of {limits.MAX_TABLE_LINE_BYTES:,} bytes."
            )
    return content


def _text(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig")


def _scan(content: bytes, separator: str) -> tuple[list[list[str]], Indices]:
    """The first rows that are not empty, and each record's (line, width, filled width).

    pandas pads a short row without a word, so the widths are counted here.
    """
    reader = _records(_text(content), separator)
    sample: list[list[str]] = []
    shapes: list[int] = []
    line, room = 1, _SAMPLE_CHARACTERS // 8
    try:
        for row in reader:
            if len(row) > limits.MAX_TABLE_COLUMNS:
                raise ValueError(
                    f"Line {line} has more than the limit of {limits.MAX_TABLE_COLUMNS:,} columns."
                )
            filled = _filled_width(row)
            shapes += line, len(row), filled
            line = reader.line_num + 1
            if filled and (room > 0 or len(sample) < 10):
                sample.append([tidy(cell) for cell in row])
                room -= max(len(row), 16)
    except csv.Error as error:
        raise ValueError(
            f"Line {line} has a quotation mark that is not closed where its cell ends, "
            f"or a very long cell ({error})."
        ) from None
    return sample, np.array(shapes, dtype=np.intp).reshape(-1, 3)


def _filled_width(row: Sequence[str]) -> int:
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def _common_width(
    lines: Indices, widths: Indices, filled: Indices, header: Sequence[str], kind: str
) -> int:
    """The width of every row, which the header must fit."""
    counts = np.bincount(widths, minlength=len(header) + 1)
    width = len(header) if counts[len(header)] == counts.max() else int(counts.argmax())
    if (ragged := widths != width).any():
        cells = f"{widths[ragged][0]} cell{'s' * int(widths[ragged][0] > 1)}"
        others = f"; {ragged.sum():,} lines differ" if ragged.sum() > 1 else ""
        raise ValueError(
            f"Line {lines[ragged][0]} has {cells} where the table has {width} (separator: "
            f"{kind}{others}). Mend or delete it, and quote text that holds the separator."
        )
    if header and (_filled_width(header) > width or len(header) < filled.max()):
        raise ValueError(
            f"The header has {_filled_width(header)} names, but the rows from line {lines[0]} "
            f"have {width} cells (separator: {kind}). Give every column one name."
        )
    return width


def _records(lines: Iterable[str], separator: str, strict: bool = True) -> Any:
    """A ``csv.reader``; the separator ``" "`` stands for any run of spaces and tabs."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip(" \n") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _usual_width(rows: _Rows) -> tuple[int, int]:
    """The commonest number of cells in a row, the wider of equals, and how many rows have it."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def _choose_separator(content: bytes) -> str:
    """The separator that gives most rows one width, without leaving numbers run together."""
    stream = _text(content)
    lines = stream.readlines(_SAMPLE_CHARACTERS)[:1_000]
    lines += islice(stream, max(0, 10 - len(lines)))
    lines = [line for line in lines if not line.startswith("# ")] or lines
    best, best_score, best_width = "tab", (0, False), 2
    for kind, separator in SEPARATORS.items():
        try:
            rows = list(_records(lines, separator, strict=False))
        except csv.Error:  # one endless cell
            continue
        width, count = _usual_width(rows)
        last: Sequence[str] = next((row for row in reversed(rows) if len(row) == width), ())
        together = (cell.split() for cell in last[:50] if not is_number(cell.strip()))
        apart = all(len(parts) < 2 or any(map(is_word, parts)) for parts in together)
        # Spaces also split sentences and timestamps, so they must find no fewer columns.
        if width >= (best_width if separator == " " else 2) and (count, apart) > best_score:
            best, best_score, best_width = kind, (count, apart), width
    return best


def _choose_header(rows: _Rows, header: bool | None, known: Collection[str]) -> tuple[int, bool]:
    """The index of the row that starts the table, and whether that row names the columns.

    ``rows`` are tidy and not empty. ``header`` is the user's word on it, and ``known`` the names
    that a model expects.
    """
    width = _usual_width(rows)[0]
    body = [row for row in rows[len(rows) // 2 :][-50:] if len(row) == width]
    columns = list(zip(*body, strict=True))
    numeric = [j for j, c in enumerate(columns) if sum(map(is_number, c)) > sum(map(is_word, c))]

    def names_numbers(row: Sequence[str]) -> int:
        """How many numeric columns have a word here that is not one of their own, like "5+"."""
        return sum(
            is_word(row[j]) and columns[j].count(row[j]) < 2 for j in numeric if j < len(row)
        )

    def is_title(row: Sequence[str]) -> bool:
        filled = sum(map(bool, row))
        sparse = filled == 1 < width or (filled * 2 <= width and names_numbers(row) > 0)
        narrow = len(row) != width and (filled <= 2 < width or row[0].startswith(("#", "sep=")))
        return is_word(row[0]) and (sparse or narrow)

    start = next((i for i, row in enumerate(rows) if not is_title(row)), 0)
    if header is False:
        return start, False
    above = []
    for i, row in enumerate(rows[:50]):
        if len(row) == width and numeric and not is_title(row) and not names_numbers(row):
            break
        above.append(i)
    wanted = {fold(name) for name in known if is_word(name)}
    if named := [i for i in above if 2 * len(wanted & set(map(fold, rows[i]))) > len(wanted)]:
        return named[0], True
    if not numeric:
        below = [row for row in rows[start + 1 :] if len(row) == len(rows[start])]
        recur = sum(any(row[j] == cell for row in below) for j, cell in enumerate(rows[start]))
        named_here = bool(wanted & set(map(fold, rows[start])))
        return start, header or named_here or (2 * recur < width and (bool(below) or not known))
    full = [i for i in above if len(rows[i]) == width and not is_title(rows[i])]
    first = max(full, key=lambda i: len(set(rows[i]) - {""}), default=start)
    return first, header or _is_header(rows[first], names_numbers(rows[first]), len(numeric))


def _choose_decimal(rows: _Rows) -> str:
    """The decimal mark for columns, such as 1,234 and 5,678, that do not show their own."""
    marks, doubtful = set(), []
    for column in zip(*rows, strict=False):
        cells = [split_unit(cell)[0] for cell in dict.fromkeys(column[:200])]
        if sum(map(is_number, cells)) > sum(map(is_word, cells)):
            marks.add(mark := decimal_mark(cells))
            doubtful += [cell for cell in cells if mark == "?" and not cell.lstrip("-").isdigit()]
    marks -= {"", "?"}
    unsettled = doubtful if len(marks) > 1 else [c for c in doubtful if "," in c and not marks]
    if unsettled:
        raise ValueError(
            f"The mark in {unsettled[0]!r} could be for decimals or thousands. "
            "Pass --decimal comma or --decimal point."
        )
    return "comma" if marks == {","} else "point"


def _is_header(row: Sequence[str], words: int, numeric: int) -> bool:
    """Decide for a row that has ``words`` words above the table's ``numeric`` numeric columns."""
    numbers = [cell for cell in row if is_number(cell)]
    counted = len(numbers) >= 3 and numbers == [str(j) for j in range(len(numbers))]
    rising = all(map(str.isdecimal, numbers)) and numbers == sorted(set(numbers), key=int)
    if 2 * words > numeric or (words and rising) or (counted and len(numbers) < len(row)):
        return True
    if words or counted:
        raise ValueError(
            f"Its first row ({', '.join(row)[:60]}) could be column names or data. "
            "Pass --header or --no-header."
        )
    return False


def tidy(text: str) -> str:
    """``text`` with one form of each character, and single spaces between words."""
    return unquote(" ".join(normalize("NFKC", text).replace("−", "-").split()))


def unquote(text: str) -> str:
    """``text`` without single quotes round all of it."""
    return text[1:-1] if text[:1] == text[-1:] == "'" and text.count("'") == 2 else text


def fold(text: str) -> str:
    """What is left of a name or label without its letter case, spacing and number format."""
    value = number(tidy(text))
    if abs(value) < 2**53:
        return repr(value)
    return re.sub(r"[ _]|(?<=\w)\.$", "", tidy(text).casefold())


def number(text: str, decimal: str = ".") -> float:
    """The value of a tidy cell, or NaN. Thousands marks count only in their usual places."""
    if text.endswith((")", "-")) and (ledger := _NEGATIVE.fullmatch(text)):
        text = "-" + (ledger[1] or ledger[2])
    if not _number_pattern(decimal).fullmatch(text):
        return nan
    thousands = "," if decimal == "." else "."
    return float(text.replace(thousands, "").replace(" ", "").replace("'", "").replace(",", "."))


def decimal_mark(cells: Iterable[str]) -> str:
    """The mark of most tidy ``cells`` that can be read in one way only.

    It is "?" if all that have a point or a comma, such as 1,234, can be read in two, and ""
    if none has either.
    """
    readings = Counter(
        "".join(mark for mark in ".," if not isnan(number(cell, mark)))
        for cell in cells
        if "," in cell or "." in cell
    )
    if readings["."] or readings[","]:
        return "," if readings[","] > readings["."] else "."
    return "?" if readings[".,"] else ""


def split_unit(text: str) -> tuple[str, str]:
    """A tidy cell's number, and the mark before or after it: ``"($5)"`` gives ``("(5)", "$")``."""
    match = _MARKED.fullmatch(text)
    return ("".join(match.group(1, 3, 4, 5, 7)), match[2] + match[6]) if match else (text, "")


def is_number(text: str) -> bool:
    """Whether a tidy cell is a number, with either decimal mark."""
    return not (isnan(number(text)) and isnan(number(text, ",")))


def is_word(text: str) -> bool:
    """Whether a tidy cell holds something other than a number."""
    return not (text in MISSING or text.lower() in NO_NUMBER or is_number(text))


@cache
def _number_pattern(decimal: str) -> re.Pattern[str]:
    point, thousands = (r"\.", "[, ']") if decimal == "." else (",", "[. ']")
    lakhs = "(?:,[0-9]{2})*" if decimal == "." else ""
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}{lakhs}(?:{thousands}[0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:e[-+]?[0-9]+)?"
    return re.compile(rf"[-+]?(?:{digits}|inf|infinity)", re.IGNORECASE | re.ASCII)

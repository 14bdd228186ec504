"""From a table to features and a target, with the reason for all that was left out."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from qiskit_learnobs.arrays import AnyArray, Array, Indices
from qiskit_learnobs.errors import check_choice
from qiskit_learnobs.tables.columns import (
    Column,
    Kind,
    describe_gaps,
    describe_lines,
    list_names,
    numbers_and_words,
    parse_column,
    to_text,
    why_unusable,
)
from qiskit_learnobs.tables.reading import Dialect, Source, Table, is_word, open_table

TASKS = ("classification", "regression")
_KINDS: dict[str | None, Kind] = {"classification": "category", "regression": "number"}
_CHANCE = 1e-4  # a row is left out only if data would look like it more seldom than this
_LAST_ROWS = 4  # where totals are expected
_COLUMNS = 6  # that are added up: the last ones that have a number in the last row


@dataclass(frozen=True)
class Dataset:
    """What a table offers to learn from.

    Attributes:
        features: The usable columns, as floats or strings with NaN for a missing value, indexed
            by line. `TableEncoder` turns rows of it into a matrix.
        target: Floats for regression. Labels are strings as written, or integers where that is
            how all are written.
        names: All the file's columns, in order.
        units: The mark that the numbers of a column share, such as "mm" or "USD".
        missing: Further texts that were read as a missing value.
        left_out: The reason for each column that is not used.
        left_out_lines: The rows that have no target.
        notes: Each assumption and omission, as a sentence.
    """

    features: pd.DataFrame
    target: AnyArray
    task: str
    target_name: str
    names: tuple[str, ...]
    has_header: bool
    units: dict[str, str]
    missing: tuple[str, ...]
    left_out: dict[str, str]
    left_out_lines: tuple[int, ...]
    notes: tuple[str, ...]


def load_dataset(
    source: Source,
    target: str | int | None = None,
    task: str | None = None,
    *,
    ignore: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    numeric: Sequence[str | int] = (),
    dialect: Dialect | None = None,
) -> Dataset:
    """Read a table for learning.

    Args:
        source: A text file or a data frame.
        target: A column's name or 0-based index; by default the last column.
        task: "classification" or "regression"; by default whichever the target looks like.
        ignore: Columns to leave out.
        categorical: Columns to use as categories, whatever they look like.
        numeric: Columns to use as numbers, whatever they look like.
        dialect: How the file is written, where that should not be chosen for you.
    """
    if task is not None:
        check_choice("task", task, TASKS)
    table = open_table(source, dialect)
    if table.filled_width < 2:
        raise ValueError(
            f"{table.origin} has one column, and needs a feature and a target. If it has more, "
            "separate them by commas, semicolons, tabs or spaces."
        )
    ignored = {table.position(column) for column in ignore}
    kinds: dict[int, Kind] = {table.position(column): "category" for column in categorical}
    kinds |= {table.position(column): "number" for column in numeric}
    others = [j for j in range(table.filled_width) if j not in ignored]
    where = table.position(target if target is not None else others[-1] if others else -1)
    frame, notes = read_rows(table, {where, *(j for j in kinds if kinds[j] == "category")})

    labels, task = _read_target(table, frame, where, task, kinds.get(where), target is not None)
    notes += labels.notes
    y = given_targets(table, labels.values, notes)
    absent, frame = frame.index.difference(y.index), frame.loc[y.index]

    columns = {j: parse_column(table, frame[j], kinds.get(j)) for j in others if j != where}
    reasons = {j: why_unusable(table.names[j], c) for j, c in columns.items() if j not in kinds}
    if list(reasons.values()) == ["row numbers"] and len(columns) == 1:
        reasons = {}  # y against x = 1, 2, 3, ...
    reasons |= dict.fromkeys(ignored - {where}, "ignored on request")
    left_out = {table.names[j]: reason for j, reason in sorted(reasons.items()) if reason}
    used = {table.names[j]: c for j, c in columns.items() if table.names[j] not in left_out}
    omissions = []
    for reason in dict.fromkeys(left_out.values()):
        names = [name for name in left_out if left_out[name] == reason]
        omissions += [f"Left out column{'s' * (len(names) > 1)} {list_names(names, 10)}: {reason}."]
    if not used:
        raise ValueError(
            f"{table.origin} has no column to learn from. {' '.join(omissions)}"
            " --numeric COLUMN or --categorical COLUMN uses one regardless."
        )
    features = pd.DataFrame({name: column.values for name, column in used.items()})
    notes += [*omissions, *(note for column in used.values() for note in column.notes)]
    notes += describe_gaps(features)
    described = used | {table.names[where]: labels}
    return Dataset(
        features=features,
        target=_to_array(y),
        task=task,
        target_name=table.names[where],
        names=table.names[: table.filled_width],
        has_header=table.has_header,
        units={name: column.unit for name, column in described.items() if column.unit},
        missing=table.further_missing,
        left_out=left_out,
        left_out_lines=tuple(absent.tolist()),
        notes=tuple(notes),
    )


def load_target(
    source: Source, target: str | int | None, task: str | None, dialect: Dialect | None = None
) -> tuple[AnyArray, str]:
    """One column as `load_dataset` reads a target, and the task. No row is left out."""
    table = open_table(source, dialect)
    where = table.position(-1 if target is None else target)
    labels, task = _read_target(table, table.read({where}), where, task, None, named=True)
    if (y := labels.values).hasnans:
        raise ValueError(f"{table.origin} has no target in {describe_lines(y.index[y.isna()])}.")
    return _to_array(y), task


def read_rows(table: Table, as_text: Collection[int]) -> tuple[pd.DataFrame, list[str]]:
    """`Table.read` without further headers, sums and means, in any language; and notes."""
    frame = table.read(as_text)
    values, repeats = numbers_and_words(table, frame)
    headers = _headers(table, frame, values, repeats)
    values[headers] = np.nan
    totals = _totals(values, repeats) | _totals(values[::-1], repeats[::-1])[::-1]
    final, others = values[-1], values[:-1]
    near = np.abs(final - np.nansum(others, axis=0)) < 0.25 * final
    near &= final > 5 * np.fmax.reduce(others, initial=0)
    if len(others) >= 8 and not totals[-1] and 2 * near.sum() > np.isfinite(final).sum():
        raise ValueError(
            f"{table.origin}, line {table.lines[-1]} looks like a total that does not add up. "
            "Delete it, or move it higher up if it is data."
        )
    reasons = {
        "above the table": table.skipped,
        "headings, not data": table.lines[headers],
        "sums or means of other rows": table.lines[totals],
    }
    notes = [f"Left out {describe_lines(at)}: {why}." for why, at in reasons.items() if len(at)]
    return frame[~(headers | totals)], notes


def given_targets(table: Table, y: pd.Series, notes: list[str]) -> pd.Series:
    """The targets that are there, with a sentence in ``notes`` on the rest."""
    if y.isna().all():
        raise ValueError(f"{table.origin}: the target has no values.")
    notes += [f"Left out {describe_lines(y.index[y.isna()])}: no target."] * y.hasnans
    return y.dropna()


def with_na(table: Table, labels: pd.Series, where: int, certain: bool) -> pd.Series:
    """Put back the label NA if it is ``certain``, or among codes such as EU and AS."""
    words = pd.Series([label for label in labels.dropna().unique() if is_word(label)], dtype=object)
    if not labels.hasnans or "NA" in table.further_missing or (words.empty and not certain):
        return labels
    written = table.read([where], verbatim=True)[where][labels.index].str.strip(" '") == "NA"
    if certain or words.str.fullmatch("[A-Z]{2}").mean() > 0.5:
        return labels.mask(written, "NA")
    if written.mean() > 0.1:
        raise ValueError(
            f"{table.origin}: the target is 'NA' in {describe_lines(labels.index[written])}. Pass "
            f"--missing NA to drop them, or --categorical {table.names[where]!r} for a class."
        )
    return labels


def hold_out(target: AnyArray, classify: bool, seed: int) -> tuple[Indices, Indices]:
    """Rows to train on, and a quarter to test on. Each class keeps its share and a training row."""
    order = np.random.default_rng(seed).permutation(len(target))
    if classify:
        _, codes, counts = np.unique(target, return_inverse=True, return_counts=True)
        order = order[counts[codes[order]] > 1]
        order = order[np.argsort(codes[order], kind="stable")]
    test = np.sort(order[3::4])
    if len(test) < 2:
        usable = " in classes of two rows or more" if len(order) < len(target) else ""
        raise ValueError(f"Holding out a quarter needs at least 8 rows, got {len(order)}{usable}.")
    return np.setdiff1d(np.arange(len(target)), test), test


def sample_rows(target: AnyArray, rows: Indices, size: int, classify: bool, seed: int) -> Indices:
    """``size`` of the ``rows``. Each class has one if it can, and otherwise keeps its share."""
    shuffled = np.random.default_rng(seed).permutation(rows)
    labels = pd.Series(target[shuffled] if classify else np.zeros(len(rows)))
    classes = labels.groupby(labels)
    rank = classes.cumcount() / classes.transform("size")
    return np.sort(shuffled[np.argsort(rank.to_numpy(), kind="stable")[:size]])


def _read_target(
    table: Table, frame: pd.DataFrame, where: int, task: str | None, kind: Kind | None, named: bool
) -> tuple[Column, str]:
    """The target, with notes that say what was assumed, and the task."""
    name, column = table.names[where], parse_column(table, frame[where], _KINDS.get(task, kind))
    if column.kind == "category" and (kind or not why_unusable(name, column)):
        column = replace(column, values=with_na(table, column.values, where, kind == "category"))
    counts = column.values.value_counts()
    subject = f"column {name!r}" if named else f"the last column, {name!r}"
    if reason := _why_no_target(name, column, task, named):
        raise ValueError(
            f"{table.origin}: the target cannot be {subject}: {reason}. "
            f"Choose one with --target, such as {_suggest_targets(table, frame, where)}."
        )
    notes = []
    if task is None and column.kind == "number":
        task = "classification" if _looks_like_classes(counts) else "regression"
        notes.append(
            f"The target is {subject}: {len(counts):,} different numbers, so {task} is assumed "
            f"(or --task {TASKS[task == 'classification']}{'' if named else '; see --target'})."
        )
        if task == "classification":
            column = parse_column(table, frame[where].where(column.values.notna()), "category")
    elif not named:
        notes.append(f"The target is {subject}. --target chooses another.")
    if task != "regression" and (rare := counts.index[counts < 4].tolist()):
        notes.append(f"Classes of under 4 rows are hard to learn: {list_names(rare)}.")
    return replace(column, notes=(*notes, *column.notes)), task or "classification"


def _why_no_target(name: str, column: Column, task: str | None, named: bool) -> str | None:
    """The more the user has said, the less is doubted."""
    counts = column.values.value_counts()
    if len(counts) < 2:
        return f"one value only, {counts.index.tolist()[0]!r}" if len(counts) else "no values"
    if task == "classification" and len(counts) > max(3, counts.sum() / 2):
        return f"nearly a class for every row ({len(counts):,} in {counts.sum():,} rows)"
    reason = why_unusable(name, column)
    trusted = named and (task is not None or column.kind == "number")
    return None if trusted or (reason or "").startswith("more than") else reason


def _looks_like_classes(counts: pd.Series) -> bool:
    """Two values, a few whole numbers, or 0, 1, 2, ... in about equal shares."""
    values = counts.index.to_numpy(float)
    if len(values) == 2:
        return True
    if (values != np.round(values)).any() or counts.mean() < 3:
        return False
    numbered = values.min() in (0, 1) and np.ptp(values) == len(values) - 1
    return len(values) <= 10 or bool(numbered and counts.min() >= max(4, counts.mean() / 3))


def _suggest_targets(table: Table, frame: pd.DataFrame, where: int) -> str:
    usable = []
    for j in range(min(table.filled_width, 50)):
        try:
            if j != where and not why_unusable(table.names[j], parse_column(table, frame[j])):
                example = f" ({frame[j].dropna().iloc[0]!s:.20}, ...)" * (not table.has_header)
                usable.append(f"{j}{example}" if example else repr(table.names[j][:60]))
        except ValueError:
            continue
    return ", ".join(usable[:8]) or "one that repeats its labels"


def _to_array(values: pd.Series) -> AnyArray:
    if values.dtype.kind == "f":
        return values.to_numpy()
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in values.unique())
    return values.to_numpy(dtype=np.int64 if whole else str)


def _headers(table: Table, frame: pd.DataFrame, values: Array, repeats: AnyArray) -> AnyArray:
    """Rows below the header with words of their own alone; the header again, and its title."""
    numeric, lone = np.isfinite(values).any(axis=0), repeats == 1
    wordy = np.asarray(np.isnan(values).all(axis=1)) & table.has_header
    found = wordy & (repeats.max(axis=1) <= 1 + len(frame) // 5)
    for j in range(table.filled_width)[-3:]:
        found[found] = to_text(table, frame[j][found]) == table.names[j]
    found[:-1] |= found[1:] & wordy[:-1] & ((repeats[:-1] > 0).sum(axis=1) == 1)
    for i in range(min(3, len(frame) - 1)):
        own = (lone[i] & numeric).sum() > 1 or lone.mean(axis=0)[lone[i]].prod() < _CHANCE
        if not (wordy[i] and own and repeats[i].max() == 1):
            break
        found[i] = True
    return found


def _totals(values: Array, repeats: AnyArray) -> AnyArray:
    """Rows that stand out from the rest, and hold sums or means of the rows above them."""
    size, present, found = len(values), np.isfinite(values), np.zeros(len(values), bool)
    counters = (np.abs(np.diff(values[:1_000], axis=0)) == 1).sum(axis=0) > 0.9 * min(size, 1_000)
    usable = np.flatnonzero(present.any(axis=0) & ~counters)
    if size < 4 or not len(usable):
        return found
    values = values[:, usable[np.argsort(present[-1, usable], kind="stable")[-_COLUMNS:]]]
    sample = values[:: 1 + size // 1_000]
    gaps = np.diff(np.sort(sample, axis=0), axis=0)
    gaps, digits = np.where(gaps > 0, gaps, np.nan), _last_digit(sample)
    parts = ((sample, [0.2, 0.5, 0.8]), (gaps, [0.5]), (digits, [0.5]))
    columns = np.vstack([pd.DataFrame(v).quantile(q, interpolation="lower") for v, q in parts])
    # A row stands out by a rare word, an empty cell or a large number, as a share of rows do.
    rare, empty = (repeats > 0) & (repeats <= 1 + size // 50), ~present & (repeats == 0)
    large = np.abs(values) > 2 * np.maximum(-columns[0], columns[2])
    ways = [way[:, way.any(axis=0)] for way in (rare, empty, large)]
    odd = np.prod([np.where(w, w.mean(axis=0), 1).min(axis=1, initial=1) for w in ways], axis=0)
    last = np.arange(size) >= size - _LAST_ROWS
    waiting, since = np.flatnonzero(last | (odd < 0.35)), 0

    cells = np.stack([np.where(np.isnan(values), 0, values), ~np.isnan(values)], axis=1)
    running = np.cumsum(cells, axis=0)  # of sums and of counts
    removed, window = np.zeros_like(cells[0]), 16
    starts = [removed]  # the running sums of the data at the top, and at each total
    while len(rows := waiting[:window]):
        above = running[rows] - cells[rows]
        blocks = [above - removed - start for start in starts[:1] + starts[1:][-8:]]
        blocks += [above] * (len(starts) > 1)  # a total may count the subtotals too
        labelled = (repeats[rows] > 0).sum(axis=1) > 2 * rare[rows].sum(axis=1) + empty[rows].sum(1)
        # Data has had a try at every row of the block. At the end, a total is expected.
        tries = np.where(last[rows], np.maximum(odd[rows], 0.2), 4 * (rows - since) + 1)
        luck = _luck(values[rows], np.stack(blocks), columns, labelled)
        if len(hits := rows[luck * odd[rows] * tries < _CHANCE]):
            since = hits[0]
            starts.append(running[since] - cells[since] - removed)
            found[since], removed = True, removed + cells[since]
        done, window = (hits[0], 16) if len(hits) else (rows[-1], min(2 * window, 2_048))
        waiting = waiting[np.searchsorted(waiting, done) + 1 :]
    return found


def _luck(values: Array, blocks: Array, columns: Array, labelled: AnyArray) -> Array:
    """For each row, the chance that data match a block's sums or means so well; inf for no match.

    ``columns`` holds each one's quantiles, the gap between its values, and its usual last digit.
    """
    low, middle, high, gap, usual = np.nan_to_num(columns)
    scale = np.abs(values - middle) + 1.5 * (high - low)  # how far off a value could have been
    sums, counts, step = blocks[:, :, 0], blocks[:, :, 1], _last_digit(values)
    error, enough = np.abs(values - sums), counts > 1
    close = (error <= step * np.sqrt(counts)) & (error < 0.01 * np.abs(values))
    summed = enough & close & (scale > 6 * gap)
    matched = summed | enough & (np.abs(values * counts - sums) <= 0.51 * step * counts)
    width = np.clip(gap * step / usual, step, np.maximum(gap, step)) + 2 * error * summed
    telling = matched & ~(summed & (np.abs(values) <= np.abs(middle)))  # unlike 0 + 1 + 2 = 3
    each = np.sort(np.where(telling, width / np.maximum(scale, width + 1e-300), 1), axis=2)
    # Columns are seldom independent, so all but the best count for little.
    luck = each[:, :, 0] * np.maximum(each[:, :, 1:5], 0.2).prod(axis=2)
    share = matched.sum(axis=2) / np.maximum(np.isfinite(values).sum(axis=1), 1)
    fits = np.where(summed.any(axis=2), share > 0.5, (share == 1) & ~labelled)
    return np.where(fits, luck, np.inf).min(axis=0)


def _last_digit(values: Array) -> Array:
    """The worth of each number's last written digit: 0.01 for 3.25, and 1 for 300."""
    step = 1e-9 * np.abs(values)
    for digits in range(8, -1, -1):
        step[np.abs(values.round(digits) - values) <= 1e-12 * np.abs(values)] = 10.0**-digits
    return step

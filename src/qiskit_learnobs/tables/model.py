"""A model of a table: the encoding of its columns, as it is learned, stored and applied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from sklearn.base import BaseEstimator, TransformerMixin

from qiskit_learnobs.arrays import AnyArray, Array
from qiskit_learnobs.progress import notify
from qiskit_learnobs.tables.columns import (
    MAX_CATEGORIES,
    describe_gaps,
    describe_lines,
    list_names,
    to_numbers,
    to_text,
)
from qiskit_learnobs.tables.dataset import Dataset, given_targets, read_rows, with_na
from qiskit_learnobs.tables.reading import Dialect, Source, Table, fold, open_table


class TableEncoder(TransformerMixin, BaseEstimator):
    """From a frame of floats and strings to a matrix: the numbers in order, then the indicators.

    A missing number becomes the median. A missing string is the category ``""``. Rare and unseen
    categories have no indicator, and neither has the commoner of just two.

    Attributes:
        medians_: By numeric column.
        categories_: By text column, the categories that have an indicator.
        others_: By text column, the other categories seen in training.
    """

    medians_: dict[str, float]
    categories_: dict[str, list[str]]
    others_: dict[str, list[str]]

    def fit(self, X: pd.DataFrame, y: object = None) -> Self:
        numbers = X.select_dtypes("number")
        self.medians_, self.categories_, self.others_ = numbers.median().fillna(0).to_dict(), {}, {}
        for name in X.columns.difference(numbers.columns, sort=False):
            counts = X[name].fillna("").value_counts().sort_index()
            counts = counts.sort_values(ascending=False, kind="stable")
            # Once standardised, the indicator of a rare category is an outlier.
            common = counts[counts >= min(3, counts.iloc[0])].iloc[:MAX_CATEGORIES]
            kept = counts.iloc[1:] if len(counts) == 2 else common
            self.categories_[name] = sorted(kept.index)
            self.others_[name] = sorted(counts.index.difference(kept.index))
        return self

    def transform(self, X: pd.DataFrame) -> Array:
        numbers = X[list(self.medians_)].to_numpy(float)
        blocks = [np.where(np.isnan(numbers), list(self.medians_.values()), numbers)]
        for name, kept in self.categories_.items():
            codes = pd.Index(kept).get_indexer(X[name].astype(object).fillna(""))
            blocks.append(codes[:, None] == np.arange(len(kept)))
        return np.hstack(blocks)

    def get_feature_names_out(self, input_features: object = None) -> list[str]:
        """The matrix's columns, such as ``"island=Dream"``."""
        indicators = [f"{name}={c}" for name, kept in self.categories_.items() for c in kept]
        return [*self.medians_, *indicators]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Numbers(_Record):
    """A numeric column, with its training median and range where those are known."""

    name: str
    unit: str = ""
    median: float | None = None
    low: float | None = None
    high: float | None = None

    def is_far(self, values: Array) -> bool:
        """Whether any value is a range's width outside it, by difference or ratio, or all tiny."""
        low, high, sizes = self.low, self.high, np.abs(values[~np.isnan(values)])
        if low is None or high is None:
            return False
        least = max(2 * low - high, low * low / high if low > 0 else -np.inf)
        tiny = len(sizes) >= 8 and sizes.max() < abs(self.median or 0) / 20
        return tiny or bool(((values < least) | (values > 2 * high - low)).any())


class Categories(_Record):
    """A text column: the categories that have an indicator, and the others seen in training."""

    name: str
    encoded: list[str] = Field(min_length=1)
    others: list[str]


class Schema(_Record):
    """The model's inputs are the ``numbers`` in order, then the ``categories``' indicators.

    Attributes:
        names: All columns of the training file, for reading files without a header.
        missing: Further texts that stood for a missing value.
        seed: Of the held-out quarter, so that a refit can hold out the same rows.
    """

    version: Literal[1] = 1
    names: list[str]
    has_header: bool
    target: str
    target_unit: str = ""
    missing: list[str] = []
    seed: int = Field(default=0, ge=0)
    numbers: list[Numbers]
    categories: list[Categories] = []

    @property
    def used(self) -> list[str]:
        """The feature columns, in the file's order."""
        used = {column.name for column in self.numbers} | {c.name for c in self.categories}
        return [name for name in self.names if name in used]

    def encoder(self) -> TableEncoder:
        """The fitted encoder."""
        encoder = TableEncoder()
        encoder.medians_ = {column.name: column.median or 0.0 for column in self.numbers}
        encoder.categories_ = {column.name: column.encoded for column in self.categories}
        encoder.others_ = {column.name: column.others for column in self.categories}
        return encoder

    @model_validator(mode="after")
    def _check(self) -> Self:
        names, used = set(self.names), self.used
        if len(names) < len(self.names) or len(used) != len(self.numbers) + len(self.categories):
            raise ValueError("each column must be listed once among the names")
        if self.target not in names or self.target in used:
            raise ValueError("the target must be among the names, and not a feature")
        if any(len(set(each.encoded)) < len(each.encoded) for each in self.categories):
            raise ValueError("a category is listed twice")
        return self


def learn_schema(data: Dataset, rows: Any = slice(None), seed: int = 0) -> Schema:
    """Fit the imputing and encoding on ``rows`` of the data."""
    features = data.features.iloc[rows]
    encoder = TableEncoder().fit(features)
    ranges = {"low": features.min(numeric_only=True), "high": features.max(numeric_only=True)}
    facts = pd.DataFrame({"median": encoder.medians_, **ranges}, list(encoder.medians_))
    numbers = facts.replace(np.nan, None).to_dict("index")
    return Schema(
        names=list(data.names),
        has_header=data.has_header,
        target=data.target_name,
        target_unit=data.units.get(data.target_name, ""),
        missing=list(data.missing),
        seed=seed,
        numbers=[Numbers(name=n, unit=data.units.get(n, ""), **numbers[n]) for n in numbers],
        categories=[
            Categories(name=name, encoded=encoded, others=encoder.others_[name])
            for name, encoded in encoder.categories_.items()
        ],
    )


def _schema_of(estimator: Any) -> Schema:
    """A fitted estimator's schema. One fitted on an array reads numbers, then perhaps a target."""
    width = estimator.n_features_in_
    if not hasattr(estimator, "table_"):
        named = hasattr(estimator, "feature_names_in_")
        names = [str(name) for name in (estimator.feature_names_in_ if named else range(width))]
        target = "target" + "_" * max(map(len, names)) * ("target" in names)
        numbers = [Numbers(name=name) for name in names]
        return Schema(names=[*names, target], has_header=named, target=target, numbers=numbers)
    try:
        schema = Schema.model_validate(estimator.table_)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, ("table", *fault["loc"])))
        newer = " If a newer release wrote it, upgrade qiskit-learnobs." * ("version" in where)
        raise ValueError(f"The model's {where} is not valid: {fault['msg']}.{newer}") from None
    if (given := len(schema.encoder().get_feature_names_out())) != width:
        raise ValueError(f"The model's table section gives {given} inputs, but it takes {width}.")
    return schema


@dataclass(frozen=True)
class Rows:
    """A table's rows as a model takes them.

    Attributes:
        features: The model's columns, as in a `Dataset`.
        X: The estimator's input, a row for each row of data.
        y: The targets, or NaN if they were not asked for. Rows that lack one are left out.
        kept: The columns to copy, as they were written.
        slots: Each row's place, counting the empty rows and subtotals between them.
        notes: Each assumption and omission, as a sentence.
    """

    features: pd.DataFrame
    X: Any
    y: AnyArray
    kept: pd.DataFrame
    slots: AnyArray
    notes: tuple[str, ...]


class TableModel:
    """Applies a fitted estimator, such as one from `load`, to files and data frames.

    Columns are matched by name in any order and letter case, and by position if the training
    file or this one has no header. Other columns, the target among them, are ignored.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        self.schema = _schema_of(estimator)

    def predict(self, source: Source, dialect: Dialect | None = None) -> AnyArray:
        """A label or value for each row of data."""
        return self.estimator.predict(self.transform(source, dialect))

    def transform(self, source: Source, dialect: Dialect | None = None) -> Any:
        """The estimator's numeric input, for its other methods."""
        rows = self.read(source, dialect)
        for note in rows.notes:
            notify(note)
        return rows.X

    def read(self, source: Source, dialect: Dialect | None = None, **options: Any) -> Rows:
        """The rows, with the notes as values. ``options`` are those of `read_like`."""
        classes = getattr(self.estimator, "classes_", None)
        rows = read_like(self.schema, source, dialect, classes=classes, **options)
        names = getattr(self.estimator, "feature_names_in_", None)
        return rows if names is None else replace(rows, X=pd.DataFrame(rows.X, columns=names))


def read_like(
    schema: Schema,
    source: Source,
    dialect: Dialect | None = None,
    *,
    with_target: bool = False,
    target: str | None = None,
    classes: AnyArray | None = None,
    keep: Sequence[str] = (),
) -> Rows:
    """Read a schema's features, and if asked its target (or ``target``): numbers or ``classes``."""
    dialect = dialect or Dialect()
    dialect = replace(dialect, missing=(*dialect.missing, *schema.missing))
    table = open_table(source, dialect, schema.used if schema.has_header else schema.names)
    places, assumed = _match_columns(schema, table)
    if target is not None:
        places[schema.target] = table.position(target)
    copied = {table.names[j]: j for j in map(table.position, keep)}
    text = [*(column.name for column in schema.categories), schema.target]
    frame, notes = read_rows(table, {places[name] for name in text if name in places})
    notes += assumed
    y = pd.Series(np.nan, frame.index)
    if with_target:
        if places.get(schema.target) in {None, *map(places.get, schema.used)}:
            raise ValueError(
                f"{table.origin} needs the target, {schema.target!r}, in a column beside the "
                "features. If it has another name, give that with --target."
            )
        y = _targets(table, frame[places[schema.target]], schema.target_unit, classes, notes)
    features = _features(schema, table, frame.loc[y.index], places, notes)
    kept = table.read(copied.values(), verbatim=True) if copied else frame
    kept = kept.loc[y.index, list(copied.values())].set_axis(list(copied), axis=1)
    X, slots = schema.encoder().transform(features), table.slots[table.lines.searchsorted(y.index)]
    return Rows(features, X, np.array(y.tolist()), kept, slots - slots[0], tuple(notes))


def _targets(
    table: Table, cells: pd.Series, unit: str, classes: Any, notes: list[str]
) -> pd.Series:
    if classes is None:
        return given_targets(table, to_numbers(table, cells, unit), notes)
    known, text = {str(label): label for label in classes.tolist()}, to_text(table, cells)
    text = with_na(table, text, cells.name, certain=True) if "NA" in known else text
    text = given_targets(table, text, notes)
    if (labels := _respell(text, known)).hasnans:
        line = labels.index[labels.isna()][0]
        raise ValueError(
            f"{table.origin}, line {line}: {text[line]!r} is not one of the model's classes, "
            f"{list_names(classes.tolist(), 10)}. A new class needs a new fit."
        )
    return labels.map(known)


def _match_columns(schema: Schema, table: Table) -> tuple[dict[str, int], list[str]]:
    """The position in ``table`` of each column that it has, and what was assumed."""
    if schema.has_header and table.has_header:
        found = {name: table.find(name) for name in (*schema.used, schema.target)}
        # A loose match must not take a column that belongs to another name.
        places = {
            name: j
            for name, j in found.items()
            if j is not None and (table.names[j] == name or table.names[j] not in found)
        }
        if absent := [name for name in schema.used if name not in places]:
            raise ValueError(
                f"{table.origin} has no column {list_names(absent)}, which the model needs. "
                f"It has {list_names(table.names[: table.filled_width], 20)}."
            )
        return places, []
    without_target = [name for name in schema.names if name != schema.target]
    orders = {len(order): order for order in (schema.used, without_target, schema.names)}
    fitting = [width for width in orders if table.filled_width <= width <= len(table.names)]
    if not fitting:
        raise ValueError(
            f"{table.origin} has {table.filled_width} columns. Without a header in both files "
            f"they are matched by position, and the model takes {len(without_target)}, or "
            f"{len(schema.names)} with the target."
        )
    if len({tuple(map(orders[width].index, schema.used)) for width in fitting}) > 1:
        raise ValueError(
            f"Every row of {table.origin} ends in an empty cell, which could be a missing value "
            "or a stray separator. Write NA there, or delete the separator."
        )
    order, notes = orders[max(fitting)], []
    if schema.has_header or table.has_header:
        which = "This file" if schema.has_header else "The training data"
        notes.append(f"{which} has no header, so columns are matched by position.")
    return {name: j for j, name in enumerate(order)}, notes


def _features(
    schema: Schema, table: Table, frame: pd.DataFrame, places: dict[str, int], notes: list[str]
) -> pd.DataFrame:
    """The model's columns, with a sentence in ``notes`` for whatever it has not met."""
    columns = {}
    for each in schema.numbers:
        columns[each.name] = values = to_numbers(table, frame[places[each.name]], each.unit)
        if each.median is None and values.hasnans:
            raise ValueError(
                f"{table.origin}, line {values.index[values.isna()][0]}: column {each.name!r} is "
                "missing a value, and this model has no median to put there."
            )
    far = [each.name for each in schema.numbers if each.is_far(columns[each.name].to_numpy())]
    if far:
        notes.append(
            f"Some values of {list_names(far)} lie far outside the training range, where the "
            "model is not to be trusted. Are the units the same?"
        )
    for column in schema.categories:
        text = to_text(table, frame[places[column.name]])
        columns[column.name] = values = _respell(text, [*column.encoded, *column.others])
        if (unseen := text[values.isna() & text.notna()]).size:
            usual = len(column.encoded) == len(column.others) == 1
            notes.append(
                f"Column {column.name!r} has {list_names(unseen.unique().tolist())} in "
                f"{describe_lines(unseen.index.tolist())}: not seen in training, so read as "
                f"{repr(column.others[0]) if usual else 'none of the categories'}."
            )
            columns[column.name] = values.fillna(unseen)
    features = pd.DataFrame(columns)
    notes += describe_gaps(features)
    return features


def _respell(text: pd.Series, known: Iterable[str]) -> pd.Series:
    """Each string as it is spelt among ``known``, or NaN."""
    exact = {spelling: spelling for spelling in known}
    loose = {fold(spelling): spelling for spelling in exact}
    found = {cell: exact.get(cell, loose.get(fold(cell))) for cell in text.dropna().unique()}
    return text.map(found).astype(object)

"""Frames, series and arrays as columns, and what a result remembers of them."""

import collections
import dataclasses
import re
import warnings
from typing import Any, NamedTuple, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxkern.core.arrays import is_traced, on_host
from jaxkern.core.dates import as_times, in_days, kind_of

NUMBERS, CATEGORIES = "numbers", "categories"
_UNPARSED = re.compile(r"\s*[-+]?\.?\d[-+\d\s.,:/eETZ]*")  # the text of a number or a date


class Column(NamedTuple):
    """What is remembered of a column: its name if it has one, its kind, and its categories."""

    name: str | None
    kind: str = NUMBERS
    categories: tuple[str, ...] = ()


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _described(name: Any, values: np.ndarray, declared: Any = None) -> tuple[Column, np.ndarray]:
    """Categories are in their declared order, or else sorted."""
    name, values = None if name is None else str(name), as_times(values)
    if kind := kind_of(values):
        return Column(name, kind), values
    if declared is not None and values.dtype.kind in "OU":
        return Column(name, CATEGORIES, tuple(map(str, declared))), values
    if values.dtype.kind in "OU":
        present = {value for value in values.tolist() if not is_missing(value)}
        if present and all(map(_is_text, present)):
            return Column(name, CATEGORIES, tuple(sorted(present))), values
    return Column(name), values


def is_missing(value: Any) -> bool:
    """Whether an entry is None, NaN, or pandas' NA, which is not even unequal to itself."""
    return value is None or (value == value) is not True and (value == value) is not np.True_


def _of_series(series: Any) -> tuple[Column, np.ndarray]:
    # Only these declare their categories. Those of polars' Categorical are shared by all frames.
    declared = series.dtype.categories if series.dtype == nw.Enum else None
    if series.dtype == nw.Categorical and series.implementation.is_pandas_like():
        declared = series.cat.get_categories().to_list()
    column, values = _described(series.name, series.to_numpy(), declared)
    is_unparsed = column.categories and all(map(_UNPARSED.fullmatch, column.categories))
    if is_unparsed and series.dtype not in (nw.Categorical, nw.Enum):
        raise ValueError(
            f"The column {column.name!r} holds text, such as {column.categories[0]!r}, that reads "
            "as numbers or dates. Parse it, or give it a categorical dtype if these are labels."
        )
    return column, values


def is_frame(X: Any) -> bool:
    """Whether it is a frame or a series that narwhals reads, which needs names that differ."""
    if nw.dependencies.is_pandas_like_dataframe(X):
        return max(collections.Counter(X.columns).values(), default=0) == 1
    return nw.dependencies.is_into_dataframe(X) or nw.dependencies.is_into_series(X)


def split(X: Any) -> list[tuple[Column, np.ndarray]]:
    """Each column with its values, or none for an array of numbers or what has no columns."""
    if is_frame(X):
        frame = nw.from_native(X, eager_only=True, allow_series=True)
        return list(
            map(_of_series, [frame] if isinstance(frame, nw.Series) else frame.iter_columns())
        )
    if isinstance(X, list | tuple):
        if not X or is_traced(X) or _is_plain(X[0]):
            return []
        X = np.array(X, None if kind_of(np.asarray(X[0])) else object)
    elif getattr(getattr(X, "dtype", None), "kind", "f") not in "OUMm":
        return []
    array = np.asarray(X)
    if array.ndim not in (1, 2) or array.size == 0 or np.ma.is_masked(X):
        return []
    return [_described(getattr(X, "name", None), c) for c in array.reshape(len(array), -1).T]


def _is_plain(row: Any) -> bool:
    return np.asarray(row).dtype.kind not in "OUMm"


def stacked(columns: list[np.ndarray]) -> np.ndarray:
    """The inverse of `split`. Numbers beside text stay numbers."""
    return np.stack([c.astype(object) if c.dtype.kind == "U" else c for c in columns], axis=1)


def without_times(X: Any, name: str) -> Any:
    """Rows with days in place of any dates and durations."""
    parts = split(X)
    if not any(kind_of(values) for _, values in parts):
        return X
    return stacked([in_days(values, name) if kind_of(values) else values for _, values in parts])


# What a result remembers of its training inputs, so that new ones are read in the same way.


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """A pytree with no leaves. All schemas are equal, so that none makes two structures differ.

    A compiled function would then hand one result's schema to the next. So a schema that enters a
    compiled function is forgotten.

    Attributes:
        columns: Empty for an array of numbers, and None if they are not known.
        rows: How many rows were conditioned on, if that is known.
    """

    columns: tuple[Column, ...] | None = None
    rows: int | None = None

    def __eq__(self, other: Any) -> bool:
        return type(other) is Schema

    def __hash__(self) -> int:
        return hash(Schema)

    def tree_flatten(self) -> tuple[tuple, Self]:
        return (), self

    @classmethod
    def tree_unflatten(cls, schema: Self, _: Any) -> Self:
        return schema if (schema.columns, schema.rows) == (None, None) or on_host() else cls()

    def numbers(self, X: Any, name: str = "X") -> Any:
        """New rows, with days for their times and the remembered codes for their categories."""
        parts = split(X)
        known = self.columns or (Column(None),) * len(parts)
        if not parts or len(parts) != len(known):
            return X  # the check of shapes will speak
        given, names = ([c.name for c in each] for each in ((c for c, _ in parts), known))
        if given != names and set(given) == set(names):
            warnings.warn(
                f"{name} has the columns {given}, and the training inputs had {names}. Columns are "
                f"matched by position, so put them in that order: {name}[{names}].",
                stacklevel=4,
            )
        for j, ((column, _), old) in enumerate(zip(parts, known, strict=True)):
            self._require_alike(column, old, name, column.name or j, is_frame(X))
        if all(column.kind == NUMBERS for column, _ in parts):
            return X
        pairs = zip(parts, known, strict=True)
        return stacked([_as_numbers(*part, old, name) for part, old in pairs])

    def point(self, x: Any) -> Any:
        """`numbers` for one point, which may be a date, or a list that holds dates or text."""
        if isinstance(x, jax.Array) or is_traced(x):
            return x
        row = [list(x) if np.iterable(x) and not isinstance(x, str) else [x]]
        return x if (found := self.numbers(row, "x")) is row else found[0]

    def _require_alike(
        self, column: Column, old: Column, name: str, place: Any, in_frame: bool
    ) -> None:
        found = f"{name} holds {'text' if column.categories else column.kind} in column {place!r}"
        if column.kind == CATEGORIES and self.columns is None:
            raise ValueError(
                f"{found}, but no categories are remembered for it. Condition on a frame, outside "
                "jit, or give the codes."
            )
        # Days and codes may stand for what they mean, but a frame's own codes need not be ours.
        stands_in = column.kind == NUMBERS and not (in_frame and old.kind == CATEGORIES)
        if column.kind != old.kind and not stands_in and self.columns is not None:
            raise ValueError(
                f"{found}, where the training inputs held {old.kind}. Give the same kinds of "
                "column, in the same order."
            )


def _as_numbers(column: Column, values: np.ndarray, old: Column, name: str) -> np.ndarray:
    if column.kind != CATEGORIES:
        return values if column.kind == NUMBERS else in_days(values, name)
    codes = {category: code for code, category in enumerate(old.categories)}
    found = np.array([-1 if is_missing(v) else codes.get(str(v), -1) for v in values.tolist()])
    if found.size and found[row := found.argmin()] < 0:
        raise ValueError(
            f"{name} has {values.tolist()[row]!r} at row {row} of column {column.name!r}, which is "
            f"not among the training inputs' {len(codes)} categories, {list(codes)[:10]}. Drop "
            "that row, or declare the category in the column's dtype before conditioning."
        )
    return found


def read(X: Any, name: str = "X") -> tuple[Any, Schema]:
    """Training inputs with numbers for their times and a frame's text, and how that was done."""
    columns = tuple(column for column, _ in split(X))
    if not columns:
        return X, Schema(() if not dataclasses.is_dataclass(X) else None)
    if not is_frame(X) and any(column.kind == CATEGORIES for column in columns):
        return X, Schema()  # in an array or a list, text is more likely a mistake
    return Schema(columns).numbers(X, name), Schema(columns)

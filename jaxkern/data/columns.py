"""A frame, a series or an array, taken apart into columns of numbers, times or text."""

import collections
import re
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxkern.data.dates import as_times, in_days, kind_of
from jaxkern.errors import is_traced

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

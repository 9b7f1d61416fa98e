"""One column of a table: what it holds, and its numbers as a remembered column has them."""

import contextlib
import decimal
import functools
import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxkern.core.dates import DATES, are_too_close, as_times, in_days, kind_of, zones_of
from jaxkern.core.labels import DECLARE, is_number, listed, spelled_twice, unparsed

NUMBERS, CATEGORIES, UNREADABLE = "numbers", "categories", "cells that cannot be read"
REAL = numbers.Real | np.bool_ | decimal.Decimal
_UNNUMBERED = -(2**22) - 0.5  # from here down, numbers stand for text among integer labels


class Column(NamedTuple):
    """What is remembered of a column.

    Attributes:
        name: None in an array or a list.
        kind: Numbers, dates, durations or categories.
        categories: The labels, in the order of their codes.
        zone: That of its dates: "" if they have none, and None if that is not known.
        is_ordered: Whether the order of the categories means something.
        is_read: Whether any part reads it. If none does, it may hold anything or be missing.
        is_group: Whether it only says which rows belong together. It may then hold any labels,
            and new ones are new groups.
    """

    name: str | None
    kind: str = NUMBERS
    categories: tuple[str, ...] = ()
    zone: str | None = None
    is_ordered: bool = False
    is_read: bool = True
    is_group: bool = False

    def extended(self, labels: Iterable[str]) -> "Column":
        """With codes for new labels after the others, unless that would spoil an order."""
        if not self.categories or self.is_ordered and not self.is_group:
            return self
        return self._replace(categories=tuple(dict.fromkeys((*self.categories, *labels))))

    def codes(self, labels: Sequence[str]) -> np.ndarray:
        """`codes_of` these labels, in which each new group has a code of its own."""
        return codes_of(labels, (self.extended(labels) if self.is_group else self).categories)


def position(key: str | int, names: Sequence[str | None], owner: str) -> int:
    """Where the column with this name or number is."""
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, int) and -len(names) <= key < len(names):
        return key % len(names)
    known = f"are {listed(names)}" if all(names) else f"count from 0 to {len(names) - 1}"
    raise ValueError(f"{owner} reads the column {key!r}, but the columns {known}.")


def is_missing(value: Any) -> bool:
    """Whether an entry is None, NaN, or pandas' NA, which is not even unequal to itself."""
    return value is None or (value == value) is not True and (value == value) is not np.True_


def first_odd(cells: list[Any]) -> int | None:
    """The first cell that is no number. Text that only needs parsing comes after any other."""
    if all(issubclass(kind, REAL) for kind in set(map(type, cells))):
        return None
    odd = [i for i, cell in enumerate(cells) if not isinstance(cell, REAL)]
    return next((i for i in odd if not (isinstance(cells[i], str) and is_number(cells[i]))), odd[0])


def _label(value: Any) -> str:
    """A missing value turns integers into floats, which must not change their labels."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _factorised(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The different values, and which one each row has, with −1 where it is missing."""
    cells = values.tolist()
    index = dict.fromkeys(cells, -1)
    distinct = [value for value in index if not is_missing(value)]
    index.update(zip(distinct, range(len(distinct)), strict=True))
    return distinct, np.fromiter(map(index.__getitem__, cells), np.int64, len(cells))


def _are_exact(values: np.ndarray) -> bool:
    """Whether these are numbers, which float64 keeps apart."""
    if values.dtype.kind not in "iuO":
        return True
    is_odd = values.dtype == object and first_odd(values.tolist()) is not None
    return not is_odd and not (abs(values) >= 2**53).any()


def _as_numbered(labels: Sequence[str]) -> np.ndarray:
    """Each label's integer, or else a number of its own that is no integer. The last is NaN."""
    are_whole = (label.removeprefix("-").isdecimal() and len(label) < 16 for label in labels)
    found = (float(labels[j]) if whole else _UNNUMBERED - j for j, whole in enumerate(are_whole))
    return np.array([*found, np.nan])


def codes_of(labels: Sequence[str], categories: Sequence[str]) -> np.ndarray:
    """Each label's code or −1, and a last −1 for the rows whose label is missing."""
    codes = dict(zip(categories, range(len(categories)), strict=True))
    return np.array([*(codes.get(label, -1) for label in labels), -1])


def values_of(series: Any) -> tuple[np.ndarray, str]:
    """A series of narwhals' as an array, in which dates are in UTC; and their zone."""
    native = series.to_native()
    if series.implementation.is_pandas_like():
        if hasattr(native.dtype, "freq"):  # periods
            return native.dt.start_time.to_numpy(), ""
        if zone := getattr(native.dtype, "tz", None):
            return native.dt.tz_convert(None).to_numpy(), str(zone)
    elif series.implementation.is_polars() and series.dtype == nw.Time:
        series = series.cast(nw.Int64).cast(nw.Duration("ns"))
    return series.to_numpy(), getattr(series.dtype, "time_zone", None) or ""


def _declared(series: Any) -> tuple[Any, bool]:
    """The categories that a dtype lists, or None; and whether their order means something."""
    dtype = series.to_native().dtype if series.implementation.is_pandas_like() else series.dtype
    return getattr(dtype, "categories", None), bool(getattr(dtype, "ordered", False))


class Cells:
    """A column that a user gave, which is parsed only if it is read.

    Attributes:
        name: Its name, if it has one.
        data: A series or an array.
        where: The argument that holds it, and its name or number there, for messages.
    """

    def __init__(self, name: str | None, data: Any, where: tuple[str, Any]):
        self.name, self.data, self.where = name, data, where

    @functools.cached_property
    def _series(self) -> Any:
        is_array = isinstance(self.data, np.ndarray)
        return None if is_array else nw.from_native(self.data, series_only=True)

    @property
    def _is_categorical(self) -> bool:
        return self._series is not None and self._series.dtype in (nw.Categorical, nw.Enum)

    @functools.cached_property
    def _parsed(self) -> tuple[Column, np.ndarray]:
        """What it holds; and its numbers, its times or its own codes."""
        values, zone = (self.data, "") if self._series is None else values_of(self._series)
        if kind := kind_of(values):
            return Column(self.name, kind, zone=zone), values
        if values.dtype.kind not in "OUT" and not self._is_categorical:
            return Column(self.name), values
        try:
            distinct, rows = _factorised(values)
        except TypeError:  # cells that are lists, say
            return Column(self.name), values
        if (times := as_times(distinct)) is not None:
            if "" in (zones := zones_of(distinct)) and len(zones) > 1:
                raise self._refusal("has dates with and without a time zone", "Give all a zone.")
            times = np.append(times, np.array("NaT", times.dtype))
            return Column(self.name, kind_of(times) or DATES, zone=min(zones)), times[rows]
        is_text = bool(distinct) and all(issubclass(kind, str) for kind in set(map(type, distinct)))
        if not is_text and not self._is_categorical:
            return Column(self.name), values
        declared, is_ordered = _declared(self._series) if self._is_categorical else (None, False)
        categories = tuple(map(_label, sorted(distinct) if declared is None else declared))
        column = Column(self.name, CATEGORIES, categories, is_ordered=is_ordered)
        return column, codes_of(list(map(_label, distinct)), categories)[rows]

    @property
    def column(self) -> Column:
        """What it holds. Categories are in their declared order, or else sorted."""
        return self._parsed[0]

    def _held(self, is_group: bool) -> tuple[Column, np.ndarray]:
        """`_parsed`. Among the labels of groups, what is no exact number counts as text."""
        column, values = self._parsed
        if is_group and column.kind == NUMBERS and not _are_exact(values):
            with contextlib.suppress(TypeError):  # cells that are lists, say
                distinct, rows = _factorised(values)
                categories = tuple(sorted(set(labels := list(map(_label, distinct)))))
                return Column(self.name, CATEGORIES, categories), codes_of(labels, categories)[rows]
        return column, values

    def _refusal(self, what: str, mend: str, row: Any = None) -> ValueError:
        name, place = self.where
        at = "in" if row is None else f"at row {row},"
        return ValueError(f"{name} {what} {at} column {place!r}. {mend}")

    def learnt(self, known: Column | None = None, is_group: bool = False) -> Column:
        """The column to remember of training rows. Labels that are new follow the known ones."""
        column, codes = self._held(is_group)
        if is_group and known and known.categories:
            # In a frame, integers are labels too.
            labels = map(_label, _factorised(codes)[0]) if column.kind == NUMBERS else None
            return known.extended(labels if labels and self.name else column.categories)
        if not column.categories:
            return known or column
        if is_group:
            return column
        counts = np.bincount(codes + 1, minlength=len(column.categories) + 1)[1:]
        if known is not None:
            if (column := known.extended(itertools.compress(column.categories, counts))) == known:
                return known
        elif not self._is_categorical:
            self._require_labels(column.categories, counts)
        is_declared = self._is_categorical and _declared(self._series)[0] is not None
        if not is_declared and (alike := spelled_twice(column.categories)):
            raise self._refusal(
                f"has the labels {listed(column.categories)}",
                f"Of those, {listed(alike)} differ only in case or spaces, so spell them in one "
                f"way. {DECLARE}",
            )
        return column

    def _require_labels(self, labels: tuple[str, ...], counts: np.ndarray) -> None:
        if (cell := unparsed(labels, counts)) is not None:
            raise self._refusal(
                f"holds text, such as {cell!r}",
                f"That column reads as numbers or dates. Parse it, and mend or drop cells that are "
                f"neither. {DECLARE}",
                np.argmax(self._parsed[1] == labels.index(cell)),
            )

    def numbers(self, known: Column, is_known: bool = True) -> np.ndarray:
        """Finite numbers, days or the known codes. Unless `is_known`, any dates are days."""
        column, values = self._held(known.is_group)
        if known.kind == CATEGORIES and column.kind == NUMBERS and self.name is not None:
            # A frame holds labels, and never codes.
            if known.is_group or any(map(is_number, known.categories)):
                distinct, rows = _factorised(values)
                return self._codes(list(map(_label, distinct)), rows, known)
        elif column.kind == NUMBERS:  # days and codes may stand for what they mean
            return self._finite(values)
        if column.kind == CATEGORIES and known.kind == NUMBERS:
            if known.is_group:
                return self._finite(_as_numbered(column.categories)[values])
            cells = np.array([*column.categories, None], object)[values]
            if self._is_categorical and all(map(is_number, column.categories)):
                return self._finite(cells.astype(float))
            row = first_odd(cells.tolist())
            mend = "The training inputs held numbers there, so parse it, or give the codes."
            raise self._refusal(f"holds text, such as {cells[row]!r}", mend, row)
        if is_known:
            require_alike(column, known, *self.where)
        if column.kind == CATEGORIES:
            return self._codes(column.categories, values, known)
        if (missing := np.isnat(values)).any():
            raise self._refusal("has NaT", "Drop that row.", missing.argmax())
        if are_too_close(values, days := in_days(values)):
            raise self._refusal(
                "has times that are too close to tell apart as days in float64,",
                "Subtract the first of them, which gives durations.",
            )
        return days

    def _finite(self, values: np.ndarray) -> np.ndarray:
        mend = "It must be a finite number: drop or fill missing values, and parse text."
        if values.dtype.kind not in "biuf":
            if (row := first_odd(cells := values.tolist())) is not None:
                raise self._refusal(f"has {cells[row]!r}", mend, row)
            values = values.astype(float)
        if not (finite := np.isfinite(values)).all():
            raise self._refusal(f"has {values[finite.argmin()]}", mend, finite.argmin())
        return values

    def _codes(self, labels: Sequence[str], rows: np.ndarray, known: Column) -> np.ndarray:
        codes = known.codes(labels)[rows]
        if codes.size and codes[row := codes.argmin()] < 0:
            if rows[row] < 0:
                raise self._refusal("has a missing label", "Drop or fill that row.", row)
            raise self._refusal(
                f"has {labels[rows[row]]!r}",
                f"It is not among the training inputs' {len(known.categories)} categories, "
                f"{listed(known.categories)}. Drop that row, or declare the category in the "
                "column's dtype before training.",
                row,
            )
        return codes


def require_alike(column: Column, known: Column, name: str, place: Any) -> None:
    """Refuse a column of another kind than the known one, or with a time zone in only one."""
    if column.kind != known.kind:
        raise ValueError(
            f"{name} holds {column.kind} in column {place!r}, where the training inputs held "
            f"{known.kind}. Give the same kind of column."
        )
    if None not in (column.zone, known.zone) and bool(column.zone) != bool(known.zone):
        now, then = (
            f"the time zone {c.zone}" if c.zone else "no time zone" for c in (column, known)
        )
        raise ValueError(
            f"{name} has dates with {now} in column {place!r}, but the training inputs had {then}. "
            "Give a zone to both or to neither, with tz_localize or replace_time_zone."
        )

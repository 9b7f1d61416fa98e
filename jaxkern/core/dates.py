"""Dates as days since 1970 in UTC, as in matplotlib, and durations as days."""

import datetime
from typing import Any

import numpy as np

DATES, DURATIONS = "dates", "durations"
_EPOCH = np.datetime64(0, "D")


def _as_numpy(value: Any) -> Any:
    """NumPy's form of a date or a duration. pandas' Period stands for its start."""
    value = getattr(value, "start_time", value)
    if isinstance(value, datetime.date | datetime.timedelta) and value != value:  # pandas' NaT
        return None
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date):
        return np.datetime64(value)
    return np.timedelta64(value) if isinstance(value, datetime.timedelta) else value


def as_times(column: np.ndarray) -> np.ndarray:
    """A column of objects in NumPy's dtype for them, if they are all dates or all durations."""
    if column.dtype != object:
        return column
    values = list(map(_as_numpy, column))
    kinds = {type(value) for value in values if value is not None}
    if kinds not in ({np.datetime64}, {np.timedelta64}):
        return column
    return np.array(
        [kinds.copy().pop()("NaT", "D") if value is None else value for value in values]
    )


def kind_of(times: np.ndarray) -> str | None:
    """Whether an array holds dates, durations or neither."""
    return {"M": DATES, "m": DURATIONS}.get(times.dtype.kind)


def _days(times: Any) -> Any:
    span = times - _EPOCH if kind_of(times) == DATES else times
    is_calendar = np.datetime_data(span.dtype)[0] in "YM"  # then of average length
    return (span.astype("m8[s]") if is_calendar else span) / np.timedelta64(1, "D")


def in_days(times: np.ndarray, name: str) -> np.ndarray:
    """A column of dates or durations as numbers."""
    if (missing := np.isnat(times)).any():
        raise ValueError(f"{name} has NaT at row {missing.argmax()}. Drop that row.")
    return _days(times)


def durations_in_days(value: Any) -> Any:
    """A lengthscale or a period, with days in place of any durations among its entries."""
    if isinstance(value, list | tuple):
        return list(map(durations_in_days, value))
    value = _as_numpy(value)
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return _days(value) if is_numpy and kind_of(value) == DURATIONS else value


def as_dates(days: Any) -> np.ndarray:
    """The inverse of `in_days`, to the microsecond."""
    return _EPOCH + np.round(np.asarray(days, float) * 86400e6).astype("m8[us]")

"""Dates as days since 1970 in UTC, as in matplotlib, and durations as days."""

import datetime
from typing import Any

import numpy as np

DATES, DURATIONS = "dates", "durations"
_EPOCH = np.datetime64(0, "D")


def _as_numpy(value: Any) -> Any:
    """NumPy's form of a date or a duration. A Period is its start, and a time is since midnight."""
    value = getattr(value, "start_time", value)
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
    if not isinstance(value, datetime.date | datetime.timedelta):
        return value
    if hasattr(value, "to_numpy"):  # pandas' own keep their nanoseconds
        return value.to_numpy()
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value) if isinstance(value, datetime.date) else np.timedelta64(value)


def as_times(values: list[Any]) -> np.ndarray | None:
    """Objects in NumPy's dtype for them, if they are all dates or all durations."""
    if not values or not isinstance(_as_numpy(values[0]), np.datetime64 | np.timedelta64):
        return None
    times = list(map(_as_numpy, values))
    return np.array(times) if len(set(map(type, times))) == 1 else None


def zones_of(values: list[Any]) -> set[str]:
    """The time zones of some dates, with "" for those that have none."""
    return {str(zone or "") for zone in {getattr(value, "tzinfo", None) for value in values}}


def kind_of(times: np.ndarray) -> str | None:
    """Whether an array holds dates, durations or neither."""
    return {"M": DATES, "m": DURATIONS}.get(times.dtype.kind)


def in_days(times: Any) -> Any:
    """Dates or durations as numbers, with NaN for NaT."""
    span = times - _EPOCH if kind_of(times) == DATES else times
    is_calendar = np.datetime_data(span.dtype)[0] in "YM"  # then of average length
    return (span.astype("m8[s]") if is_calendar else span) / np.timedelta64(1, "D")


def are_too_close(times: np.ndarray, days: np.ndarray) -> bool:
    """Whether rounding to days in float64 spoils a tenth of the gaps between different times."""
    if np.all(times == times.astype(f"{times.dtype.kind}8[ms]")):
        return False
    gaps = in_days(np.diff(np.unique(times)))
    return bool(np.sum(gaps < 20 * np.spacing(abs(days).max())) > 0.1 * len(gaps))


def durations_in_days(value: Any) -> Any:
    """A lengthscale or a period, with days in place of any durations among its entries."""
    if isinstance(value, list | tuple):
        return list(map(durations_in_days, value))
    value = _as_numpy(value)
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return in_days(value) if is_numpy and kind_of(value) == DURATIONS else value


def as_dates(days: Any) -> np.ndarray:
    """The inverse of `in_days`, to the microsecond."""
    return _EPOCH + np.round(np.asarray(days, float) * 86400e6).astype("m8[us]")

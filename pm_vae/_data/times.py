"""Dates, times and durations as numbers, and back."""

from dataclasses import replace
from functools import partial
from typing import Literal, NotRequired, TypedDict

import numpy as np
import pandas as pd

from pm_vae._base.types import TableLike
from pm_vae._data.arrow import ArrowFrame, Coding
from pm_vae._data.native import as_pandas, without_arrow

_Kind = Literal["datetime", "date", "period", "duration", "time"]
_KINDS: dict[str, _Kind] = {
    "datetime64": "datetime",
    "datetime": "datetime",
    "date": "date",
    "period": "period",
    "timedelta64": "duration",
    "timedelta": "duration",
    "time": "time",
}
_DATED = ("datetime", "date", "period")
_EPOCH = pd.Timestamp("1970-01-01").as_unit("s")
_DAY = pd.Timedelta(days=1).as_unit("s")
# On fewer days, a column may lack weekends or nights by chance.
_FEWEST_DAYS = 30
_MOST_HOURS_OF_A_WORKING_DAY = 20


class Clock(TypedDict):
    """How a column's values count. Dates count by the wall clock, on which all days are alike."""

    kind: _Kind
    unit: Literal["month", "month end", "day", "second"]
    zone: str | None
    # Time stands still at the weekend, and outside these hours of the day.
    skips_weekends: NotRequired[bool]
    hours: NotRequired[list[int]]


def time_kind(seen: pd.Series) -> _Kind | None:
    return _KINDS.get(pd.api.types.infer_dtype(seen))


def _stamps(seen: pd.Series) -> pd.Series:
    if time_kind(seen) == "period":
        return pd.Series(pd.PeriodIndex(seen).start_time, seen.index)
    has_zones = seen.dtype == object and getattr(seen.iloc[0], "tzinfo", None) is not None
    return pd.to_datetime(seen, utc=has_zones)


def clock_of(seen: pd.Series) -> Clock | None:
    """The coarsest unit in which a column's values are whole. None if they are no times."""
    kind = time_kind(seen)
    if kind is None or kind not in _DATED:
        return kind and Clock(kind=kind, unit="second", zone=None)
    stamps = _stamps(seen)
    zone, stamps = stamps.dt.tz and str(stamps.dt.tz), stamps.dt.tz_localize(None)
    if (stamps != stamps.dt.normalize()).any():
        return _with_pauses(Clock(kind=kind, unit="second", zone=zone), stamps)
    if stamps.dt.is_month_start.all():
        return Clock(kind=kind, unit="month", zone=zone)
    if stamps.dt.is_month_end.all():
        return Clock(kind=kind, unit="month end", zone=zone)
    return _with_pauses(Clock(kind=kind, unit="day", zone=zone), stamps)


def _with_pauses(clock: Clock, stamps: pd.Series) -> Clock:
    if stamps.dt.normalize().nunique() < _FEWEST_DAYS:
        return clock
    if stamps.dt.day_of_week.max() < 5:
        clock["skips_weekends"] = True
    first, last = int(stamps.dt.hour.min()), int(stamps.dt.hour.max()) + 1
    if clock["unit"] == "second" and last - first <= _MOST_HOURS_OF_A_WORKING_DAY:
        clock["hours"] = [first, last]
    return clock


def _working_day(clock: Clock) -> tuple[int, int]:
    """Its start and its length, in seconds."""
    first, last = clock.get("hours", (0, 24))
    return 3600 * first, 3600 * (last - first)


def _of_dates(label: object, seen: pd.Series, clock: Clock) -> pd.Series:
    stamps = _stamps(seen)
    if stamps.dt.tz is not None:
        if clock["zone"] is None:
            raise ValueError(
                f"The column {label!r} has a time zone, and the model's times have none. Convert "
                "it to their zone, and then call dt.tz_localize(None)."
            )
        stamps = stamps.dt.tz_convert(clock["zone"]).dt.tz_localize(None)
    if clock["unit"] in ("day", "second"):
        midnights, (first, length) = stamps.dt.normalize(), _working_day(clock)
        count = (midnights - _EPOCH).dt.days.to_numpy()
        if clock.get("skips_weekends"):
            count = np.busday_count("1970-01-01", count.astype("datetime64[D]"))
        within = ((stamps - midnights).dt.total_seconds() - first).clip(0, length)
        return (count * length + within) / (length if clock["unit"] == "day" else 1)
    days = (stamps + _DAY if clock["unit"] == "month end" else stamps).dt
    return 12 * (days.year - 1970) + days.month - 1 + (days.day - 1) / days.days_in_month


def counted(label: object, column: pd.Series, clock: Clock) -> np.ndarray:
    """A column in the clock's unit, with NaN for its missing cells."""
    column = without_arrow(column)
    found, is_seen = np.full(len(column), np.nan), column.notna().to_numpy()
    seen = column[is_seen]
    if seen.empty:
        return found
    kind = time_kind(seen)
    if kind in _DATED and clock["kind"] in _DATED:
        found[is_seen] = _of_dates(label, seen, clock)
    elif kind == clock["kind"]:
        spans = seen if kind == "duration" else seen.map(lambda x: f"{x:%H:%M:%S.%f}")
        found[is_seen] = pd.to_timedelta(spans).dt.total_seconds()
    else:
        fix = "pd.to_timedelta" if clock["kind"] == "duration" else "pd.to_datetime"
        raise ValueError(
            f"The column {label!r} has {seen.tolist()[0]!r}, where the model has a "
            f"{clock['kind']}. Convert it, as with {fix}."
        )
    return found


def as_numbers(clock: Clock, table: TableLike) -> TableLike:
    """A table of times in the clock's unit. A plain array of numbers is in that unit already."""
    if isinstance(table, ArrowFrame):
        return replace(table, coding=Coding(repr(clock), partial(as_numbers, clock)))
    frame = as_pandas(table)
    if not isinstance(frame, pd.DataFrame):
        return table
    return pd.DataFrame({key: counted(key, x, clock) for key, x in frame.items()}, frame.index)


def as_times(x: np.ndarray, clock: Clock) -> pd.Series:
    """The inverse of `counted`, for whole months and days. A period comes as its start."""
    if clock["unit"] in ("month", "month end"):
        stamps = pd.Series(np.round(x).astype("int64").astype("datetime64[M]"))
        stamps = stamps - _DAY if clock["unit"] == "month end" else stamps
    else:
        microseconds = np.round(x * (86_400e6 if clock["unit"] == "day" else 1e6)).astype("int64")
        first, length = _working_day(clock)
        count, within = np.divmod(microseconds, length * 10**6)
        if clock.get("skips_weekends"):
            count = np.busday_offset(np.datetime64("1970-01-01"), count).astype("int64")
        microseconds = (86_400 * count + first) * 10**6 + within
        stamps = pd.Series(microseconds.astype("datetime64[us]"))
    if clock["kind"] == "duration":
        return stamps - _EPOCH
    if clock["kind"] in ("date", "time"):
        return stamps.dt.date if clock["kind"] == "date" else stamps.dt.time
    is_summer = np.ones(len(x), bool)
    return stamps.dt.tz_localize(clock["zone"], ambiguous=is_summer, nonexistent="shift_forward")

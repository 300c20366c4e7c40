"""Series as people hold them, in a list or in a long frame, as one array padded with NaN."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict, TypeGuard

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae._base.limits import require_memory
from pm_vae._base.types import TableLike
from pm_vae._base.validate import quoted
from pm_vae._data.misread import examine_labels
from pm_vae._data.native import as_pandas
from pm_vae._data.numeric import from_frame

# Times whose even grid would be more empty than this are taken to be irregular.
_FEWEST_STEPS_SEEN = 0.05
# In steps. Decimal times may lie so far off their grid.
_OFF_THE_GRID = 1e-3
# A gap below this share of the widest is an error of rounding.
_ROUNDING = 1e-6
# Dates count in working days if they fill at least this share of those, and no weekend.
_FEWEST_WEEKDAYS_SEEN = 0.5

_Unit = Literal["number", "months", "weekdays", "microseconds"]


def is_listed(values: object) -> TypeGuard[Sequence[TableLike]]:
    if isinstance(values, np.ndarray | pd.Series):
        return values.dtype == object and values.ndim == 1
    return isinstance(values, list | tuple)


def padded(name: str, series: Sequence[TableLike], axis: int = 1) -> np.ndarray | xr.DataArray:
    """`axis` is that of the steps, with the series first. Frames keep their columns' labels."""
    parts = [as_pandas(x) for x in series]
    columns = next((x.columns for x in parts if isinstance(x, pd.DataFrame)), None)
    for number, part in enumerate(parts):
        if columns is not None and isinstance(part, pd.DataFrame):
            if set(part.columns) != set(columns):
                raise ValueError(
                    f"Series {number} of {name!r} has the columns {quoted(part.columns)}, and "
                    f"another has {quoted(columns)}. Give all the same."
                )
            parts[number] = from_frame(name, part[columns])
    arrays: list[np.ndarray] = [np.ma.filled(np.ma.asarray(x, "float64"), np.nan) for x in parts]
    shapes = {x.shape[: axis - 1] + x.shape[axis:] for x in arrays if x.size}
    if len(shapes) != 1 or any(x.ndim < axis for x in arrays):
        raise ValueError(
            f"The steps of the series in {name!r} have the shapes {sorted(shapes)}. Pass an array "
            "for each series, with the steps first and the same columns."
        )
    shape = (len(arrays), max(x.shape[axis - 1] for x in arrays), *shapes.pop())
    require_memory({name: shape}, "Cut the longest series into pieces.", "Padding")
    found = np.full(shape, np.nan)
    for row, x in zip(found, arrays):
        if x.size:
            row[: x.shape[axis - 1]] = np.moveaxis(x, axis - 1, 0)
    found = np.moveaxis(found, 1, axis)
    if columns is None:
        return found
    return xr.DataArray(found, {"feature": columns}, ("row", "time", "feature"))


class Grid(TypedDict):
    """The distance from one step to the next."""

    unit: _Unit
    size: float


def _times(frame: pd.DataFrame, name: str) -> pd.Series:
    times = frame[name]
    if isinstance(times.dtype, pd.PeriodDtype):
        times = times.dt.start_time
    elif pd.api.types.infer_dtype(times) in ("date", "datetime"):
        times = pd.to_datetime(times)
    if isinstance(times.dtype, pd.DatetimeTZDtype):
        # Days differ in length where clocks change.
        local = times.dt.tz_localize(None)
        times = local if local.dt.time.nunique() == 1 else times.dt.tz_convert(None)
    if times.dtype.kind not in "iufmM":
        raise ValueError(
            f"The time {name!r} has dtype {times.dtype}. Make it numbers, or dates with "
            "pd.to_datetime."
        )
    return times


def _require_no_coded_dates(name: str, times: pd.Series) -> None:
    """From 202312 to 202401 is one month, but 89 as a number."""
    if not (times % 1 == 0).all():
        return
    for form, low, high in (("%Y%m", 1800e2, 2200e2), ("%Y%m%d", 1800e4, 2200e4)):
        if times.between(low, high).all() and (times // 100).nunique() > 1:
            text = times.astype("int64").astype(str)
            if pd.to_datetime(text, format=form, errors="coerce").notna().all():
                raise ValueError(
                    f"The times in {name!r} look like dates written as numbers. Convert them with "
                    f"pd.to_datetime(..., format={form!r}), or count them from zero."
                )


def _skips_weekends(times: pd.Series, units: np.ndarray) -> bool:
    if not (times.dt.day_of_week < 5).all() or times.dt.day_of_week.nunique() < 5:
        return False
    spans = pd.Series(_elapsed(times, units, "weekdays")).groupby(units).max() + 1
    return spans.max() > 5 and len(times) >= _FEWEST_WEEKDAYS_SEEN * spans.sum()


def _unit_of(times: pd.Series, units: np.ndarray) -> _Unit:
    if times.dtype.kind not in "mM":
        return "number"
    if times.dtype.kind == "m" or times.dt.time.nunique() > 1:
        return "microseconds"
    if times.dt.day.nunique() == 1 or times.dt.is_month_end.all():
        return "months"
    return "weekdays" if _skips_weekends(times, units) else "microseconds"


def _is_between(steps: np.ndarray) -> np.ndarray:
    return np.abs(steps - np.round(steps)) > _OFF_THE_GRID


def _elapsed(times: pd.Series, units: np.ndarray, unit: str) -> np.ndarray:
    """Since the start of each row's own series."""
    if unit == "months":
        times = 12 * times.dt.year + times.dt.month
    elif unit == "weekdays":
        days = times.to_numpy().astype("datetime64[D]")
        # A weekend lies between two steps.
        counts = np.busday_count(np.datetime64("1970-01-01"), days) - 0.5 * ~np.is_busday(days)
        times = pd.Series(counts)
    since = times - times.groupby(units).transform("min")
    if unit == "microseconds":
        since = since / pd.Timedelta(microseconds=1)
    return since.to_numpy("float64")


class Places(NamedTuple):
    """The unit and the step of each row of a frame, and each unit's label and first time."""

    units: np.ndarray
    steps: np.ndarray
    labels: pd.Index
    starts: np.ndarray


@dataclass(frozen=True)
class Long:
    """It reads some columns of a frame that has a row for each step of each unit.

    A column with `levels` becomes an indicator for each. Units come in their sorted order.
    """

    unit: str
    time: str
    grid: Grid | None
    levels: Mapping[str, Sequence[Hashable] | None]
    dim: str

    def _steps(self, frame: pd.DataFrame) -> tuple[np.ndarray, pd.Index, pd.Series]:
        """Each row's unit, the labels of those, and each row's time."""
        if lacking := [x for x in (self.unit, self.time, *self.levels) if x not in frame.columns]:
            raise ValueError(
                f"The frame lacks the columns {quoted(lacking)}. It has {quoted(frame.columns)}."
            )
        for name in (self.unit, self.time):
            if frame[name].isna().any():
                raise ValueError(
                    f"{name!r} is missing in row {frame[name].isna().idxmax()}. Drop such rows."
                )
        units, labels = pd.factorize(frame[self.unit].to_numpy(), sort=True)
        examine_labels(self.unit, pd.Series(labels), "series")
        return units, pd.Index(labels), _times(frame, self.time)

    def grid_of(self, frame: pd.DataFrame) -> Grid:
        """The widest steps on which all times lie."""
        units, labels, times = self._steps(frame)
        unit = _unit_of(times, units)
        if unit == "number":
            _require_no_coded_dates(self.time, times)
        elapsed = _elapsed(times, units, unit)
        if not elapsed.any():
            raise ValueError(
                f"No {self.unit!r} has more than one {self.time!r}. Name the column of the series "
                "as unit, and that of their steps as time."
            )
        if np.all(elapsed % 1 == 0):
            size = float(np.gcd.reduce(elapsed.astype("int64")))
        else:
            gaps = np.diff(np.unique(elapsed))
            size = float(f"{gaps[gaps > _ROUNDING * gaps.max()].min():.9g}")
        n_steps = pd.Series(elapsed).groupby(units).max().sum() / size + len(labels)
        if len(frame) < _FEWEST_STEPS_SEEN * n_steps or _is_between(elapsed / size).any():
            raise ValueError(
                f"The times in {self.time!r} are not evenly spaced. Round them to a grid, or "
                "number each unit's steps and pass the gaps between them as a covariate."
            )
        return {"unit": unit, "size": size}

    def _values(self, frame: pd.DataFrame) -> pd.DataFrame:
        found = {}
        for name, levels in self.levels.items():
            column = frame[name]
            if levels is None:
                found[name] = from_frame(self.dim, column.to_frame())[:, 0]
                continue
            if len(unknown := column[column.notna() & ~column.isin(levels)]):
                raise ValueError(
                    f"{name!r} has {unknown.iloc[0]!r}, which the fit has not seen. Use "
                    f"{quoted(levels)}."
                )
            for level in levels:
                found[f"{name}[{level}]"] = np.where(column.isna(), np.nan, column.isin([level]))
        return pd.DataFrame(found)

    def places(self, frame: pd.DataFrame) -> Places:
        assert self.grid is not None
        units, labels, times = self._steps(frame)
        if (times.dtype.kind in "mM") != (self.grid["unit"] != "number"):
            raise ValueError(
                f"{self.time!r} has dtype {times.dtype}, unlike in the fit. Convert it."
            )
        exact = _elapsed(times, units, self.grid["unit"]) / self.grid["size"]
        steps = np.round(exact).astype(int)
        problems = {
            "lies between two steps of the fit. Round it": _is_between(exact),
            "comes twice. Keep one row for each step": pd.MultiIndex.from_arrays(
                [units, steps]
            ).duplicated(),
        }
        for problem, is_bad in problems.items():
            if is_bad.any():
                row = frame[[self.unit, self.time]].astype(str).iloc[is_bad.argmax()]
                raise ValueError(
                    f"For {self.unit!r} {row.iloc[0]}, the {self.time!r} {row.iloc[1]} {problem}."
                )
        return Places(units, steps, labels, times.groupby(units).min().to_numpy())

    def __call__(self, values: TableLike) -> TableLike:
        frame = as_pandas(values)
        if not isinstance(frame, pd.DataFrame):
            return values
        plain = with_plain_columns(frame)
        units, steps, labels, _ = self.places(plain)
        cells = self._values(plain)
        shape = (len(labels), int(steps.max()) + 1, cells.shape[1])
        require_memory({self.dim: shape}, "Cut the longest series into pieces.", "Padding")
        found = np.full(shape, np.nan)
        found[units, steps] = cells.to_numpy()
        coords = {"row": labels, self.dim: list(cells.columns)}
        return xr.DataArray(found, coords, ("row", "time", self.dim), attrs={"frame": frame.copy()})

    def times_at(self, starts: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The time of each of some steps, by (unit, step)."""
        assert self.grid is not None
        elapsed, first = steps * self.grid["size"], starts[:, None]
        if self.grid["unit"] == "number":
            is_whole = starts.dtype.kind in "iu" and self.grid["size"] % 1 == 0
            return first + elapsed.astype(int if is_whole else float)
        if self.grid["unit"] == "microseconds":
            return first + elapsed.astype("int64").astype("timedelta64[us]")
        if self.grid["unit"] == "weekdays":
            days = first.astype("datetime64[D]")
            return np.busday_offset(days, elapsed.astype(int), roll="forward") + (first - days)
        # The last day of a month is counted back from the next month.
        ahead = np.timedelta64(int(pd.DatetimeIndex(starts).is_month_end.all()), "D")
        months = (first + ahead).astype("datetime64[M]")
        return months + elapsed.astype(int) + (first - months)


def with_plain_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """The named levels of an index count as columns, and all columns' names as text."""
    named = [name for name in frame.index.names if name and name not in frame.columns]
    return (frame.reset_index(named) if named else frame).rename(columns=str)

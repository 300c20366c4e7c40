"""What `tabular_vae` knows of each column: its kind, and its values' shape, grid and range."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd

from pm_vae._base.validate import quoted
from pm_vae._data.labels import coded, plain_labels
from pm_vae._data.native import without_arrow
from pm_vae._data.rounding import Rounding, rounded, rounding_of
from pm_vae._data.times import Clock, clock_of, counted
from pm_vae.models._table.kinds import numbers_in
from pm_vae.models._table.knots import Knots, knots_of

# The ends of a column's range, in its own type. None leaves an end open.
Bounds = Sequence[object]

# A rating also knows the levels from zero up, and so many beyond its ends.
_SPARE_LEVELS = 2
_MOST_LEVELS_TO_FILL = 100
# The rows that a level counts for if it may be drawn, and has none.
_ROWS_OF_AN_UNSEEN_LEVEL = 0.5


class Column(TypedDict):
    """A saved fit holds it."""

    label: str | int | np.integer
    kind: str
    # Whether the user named the kind, and the bounds.
    is_chosen: bool
    is_bounded: bool
    dtype: str
    is_ordered: bool
    levels: list[Hashable] | None
    # The rows at each level, or with False and True. A level with none is never drawn.
    counts: NotRequired[list[float]]
    # Its levels are the texts of intervals of numbers, as from ``pd.cut``.
    has_intervals: NotRequired[bool]
    # Only a column of numbers or times has the other fields.
    knots: NotRequired[Knots]
    rounding: NotRequired[Rounding]
    range: NotRequired[list[float | None]]
    clock: NotRequired[Clock | None]


def name_of(column: Column) -> str:
    return str(column["label"])


def is_number(column: Column) -> bool:
    return "knots" in column


def levels_of(column: Column) -> list[Hashable]:
    return column["levels"] or [False, True]


def values_of(column: Column, given: pd.Series) -> np.ndarray:
    """A column as the model sees it."""
    if clock := column.get("clock"):
        return counted(column["label"], given, clock)
    if column["levels"]:
        return np.asarray(coded(name_of(column), given, column["levels"]), "float64")
    given = without_arrow(given).astype(object)
    return given.where(given.notna(), np.nan).to_numpy("float64")


def _ends(name: str, bounds: Bounds, x: np.ndarray, clock: Clock | None) -> np.ndarray:
    """The bounds as numbers, which are infinite where they are open."""
    try:
        low, high = pd.Series(list(bounds), dtype=object).where(pd.notna(list(bounds)), np.nan)
        given = pd.Series([low, high])
        if clock and clock["kind"] != "time":
            given = (pd.to_timedelta if clock["kind"] == "duration" else pd.to_datetime)(given)
        ends = counted(name, given, clock) if clock else given.to_numpy("float64")
    except (TypeError, ValueError):
        raise ValueError(
            f"The bounds of {name!r} are {bounds!r}. Give its least and its greatest value, with "
            "None for an open end."
        ) from None
    ends = np.where(np.isnan(ends), [-np.inf, np.inf], ends)
    if outside := np.sum((x < ends[0]) | (x > ends[1])):
        raise ValueError(
            f"The column {name!r} has {outside:,} value(s) outside its bounds {bounds!r}. Correct "
            "them, or widen the bounds."
        )
    return ends


def _range(ends: np.ndarray, rounding: Rounding) -> list[float | None]:
    """The outermost values on the grid that lie within the ends."""
    near, step = rounded(ends, **rounding), rounding["step"]
    inward = np.array([1, -1]) * step
    near = np.where(
        (ends - near) * inward > 1e-3 * step**2, rounded(near + inward, **rounding), near
    )
    return [float(x) if np.isfinite(x) else None for x in near]


def _of_numbers(column: Column, seen: pd.Series, bounds: Bounds | None) -> Column:
    clock = clock_of(seen) if column["kind"] == "time" else None
    column = column | {"clock": clock}
    x = values_of(column, seen)
    dtype = getattr(seen.dtype, "numpy_dtype", seen.dtype)
    rounding = rounding_of(x, float(np.finfo("float32" if dtype == "float32" else "float64").eps))
    x = rounded(x, **rounding)
    ends = (
        np.array([x.min(), x.max()]) if bounds is None else _ends(name_of(column), bounds, x, clock)
    )
    if ends[0] < 0 and column["kind"] in ("positive", "count"):
        if column["is_chosen"]:
            ends[0] = 0
        else:
            column["kind"] = "real"
    knots = knots_of(x, rounding["step"])
    return column | {"knots": knots, "rounding": rounding, "range": _range(ends, rounding)}


def _of_ratings(column: Column, x: np.ndarray, bounds: Bounds | None) -> Column:
    """Its levels include those that other rows may have, which are drawn only within `bounds`."""
    ends = np.full(2, np.nan) if bounds is None else _ends(name_of(column), bounds, x, None)
    ends = np.where(np.isfinite(ends), ends, np.nan)
    low = np.fmin(0 if 0 <= x.min() <= 10 else x.min() - _SPARE_LEVELS, np.ceil(ends[0]))
    high = np.fmax(x.max() + _SPARE_LEVELS, np.floor(ends[1]))
    if high - low > 2 * _MOST_LEVELS_TO_FILL:
        return _of_numbers(column | {"kind": "real"}, pd.Series(x), bounds)
    levels = np.arange(int(low), int(high) + 1)
    counts = np.bincount((x - low).astype(int), minlength=len(levels)).astype(float)
    if bounds is not None:
        is_within = (levels >= np.fmin(ends[0], x.min())) & (levels <= np.fmax(ends[1], x.max()))
        counts[is_within & (counts == 0)] = _ROWS_OF_AN_UNSEEN_LEVEL
    column["levels"], column["counts"] = list(range(int(low), int(high) + 1)), list(counts)
    return column


def _describe(
    label: Hashable, given: pd.Series, kind: str, is_chosen: bool, bounds: Bounds | None
) -> Column:
    column = Column(
        label=label if isinstance(label, str | int | np.integer) else str(label),
        kind=kind,
        is_chosen=is_chosen,
        is_bounded=bounds is not None,
        # pandas cannot make Arrow's decimal type from its name, as a loaded fit must.
        dtype="float64" if str(given.dtype).startswith("decimal") else str(given.dtype),
        is_ordered=bool(getattr(given.dtype, "ordered", False)),
        levels=None,
    )
    seen = without_arrow(given).dropna()
    if kind not in ("boolean", "category", "ordered"):
        return _of_numbers(column, seen, bounds)
    x = None if isinstance(seen.dtype, pd.CategoricalDtype) else numbers_in(seen)
    is_whole = x is not None and np.all(x % 1 == 0) and np.ptp(x) <= _MOST_LEVELS_TO_FILL
    if x is not None and is_whole and kind == "ordered" and seen.dtype != bool:
        return _of_ratings(column, x, bounds)
    if bounds is not None:
        raise ValueError(
            f"The column {str(label)!r} is of the kind {kind!r}, which has no bounds. Leave it out "
            "of bounds, or name another kind in likelihoods=."
        )
    if kind == "boolean":
        counts = np.bincount(values_of(column, seen).astype(int), minlength=2)
    else:
        counted_levels = seen.astype("category").value_counts(sort=False)
        column["levels"], counts = plain_labels(counted_levels.index).tolist(), counted_levels
        subtype = getattr(counted_levels.index.categories.dtype, "subtype", np.dtype(object))
        if subtype.kind in "if":
            column["has_intervals"] = True
    return column | {"counts": np.maximum(np.array(counts), _ROWS_OF_AN_UNSEEN_LEVEL).tolist()}


def describe_columns(
    frame: pd.DataFrame,
    kinds: pd.Series,
    chosen: Mapping[Hashable, str],
    bounds: Mapping[Hashable, Bounds],
) -> list[Column]:
    if unknown := [label for label in bounds if label not in frame.columns]:
        raise ValueError(
            f"bounds has {quoted(unknown)}, which the frame lacks. Use {quoted(frame.columns)}."
        )
    return [
        _describe(label, given, kind, label in chosen, bounds.get(label))
        for (label, given), kind in zip(frame.items(), kinds)
    ]

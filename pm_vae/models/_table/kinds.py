"""Telling which likelihood suits each column of a table."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pandas as pd

from pm_vae._base.types import TableLike
from pm_vae._base.validate import one_of, quoted
from pm_vae._data.arrow import every_value, opened
from pm_vae._data.layout import require_layout
from pm_vae._data.misread import (
    explained,
    explained_emptiness,
    misreading,
    warn_of_misreading,
    warn_of_spellings,
)
from pm_vae._data.missing_codes import MOST_POINTS
from pm_vae._data.native import without_arrow
from pm_vae._data.times import time_kind

KINDS = ("real", "positive", "count", "time", "boolean", "category", "ordered")
_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean", "decimal")
_NAME_OF_ID = re.compile(r"(^|[\W_])(?i:id)$|[a-z](Id|ID)$|^Unnamed: ")
# The first and the last of the months, and of the hours.
_CYCLES = ((1, 12), (0, 11), (0, 23), (1, 24))

Label = TypeVar("Label", bound=Hashable)


@dataclass(frozen=True)
class _Rules:
    """The thresholds by which a column's values decide its kind."""

    # A column with more distinct labels than this is no category.
    most_labels: int = 200
    # This many labels are a category even if they hardly repeat, as in a small table.
    few_labels: int = 4
    # A scale that ends at this value or below is a rating, however few reach its top.
    short_scale_top: int = 7
    # A count thins out towards its largest value. The top of a longer rating has at least this
    # many rows, and this share of them.
    rows_at_top: int = 3
    share_at_top: float = 0.03
    # From zero up a count is likelier, so the top of a rating has more.
    share_at_top_from_zero: float = 0.05
    # A count's variance is at least this share of its mean. It is 1 for a Poisson count.
    least_dispersion: float = 0.7
    # Whole numbers that never come near zero, such as ages, are counts only below this mean.
    largest_count_mean: int = 20
    # Those that go beyond this are amounts, such as whole dollars.
    largest_count: int = 1000


_RULES = _Rules()


def table_of(frame: object) -> pd.DataFrame:
    table = every_value(opened(frame))
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise ValueError("frame must be a DataFrame with rows. For an array, use pv.models.vae.")
    names = table.columns.map(str)
    if names.has_duplicates:
        raise ValueError(f"The frame repeats {quoted(names[names.duplicated()])}. Rename one.")
    return table


def numbers_in(seen: pd.Series) -> np.ndarray | None:
    values = seen.astype(object) if isinstance(seen.dtype, pd.CategoricalDtype) else seen
    return values.to_numpy("float64") if pd.api.types.infer_dtype(values) in _NUMBERS else None


def _unusable(label: str, seen: pd.Series, x: np.ndarray | None) -> str | None:
    """Why no likelihood is chosen for a column."""
    distinct = seen.nunique()
    if x is None:
        if distinct > min(_RULES.most_labels, max(_RULES.few_labels, len(seen) / 2)):
            return f"has {distinct:,} labels, like an identifier or free text. Drop it"
    elif np.all(x % 1 == 0) and distinct > MOST_POINTS:
        is_serial = distinct == len(x) and np.ptp(x) < 2 * len(x)
        if is_serial or _NAME_OF_ID.search(label):
            return "looks like an identifier. Drop it, or make it the index"
    return None


def _require_usable(label: str, seen: pd.Series, x: np.ndarray | None) -> None:
    """Raise for a column that gets no likelihood, and blame its reading where that is the cause."""
    why = _unusable(label, seen, x)
    found = misreading(label, seen) if why or x is None else None
    if found and (why or found.is_certain):
        raise ValueError(f"{found.about(label)} Or name its kind in likelihoods=.")
    if why:
        raise ValueError(f"The column {label!r} {why}, or name its kind in likelihoods=.")


def _is_scale(x: np.ndarray) -> bool:
    """Whether whole numbers from zero up end at a top, as ratings, months and hours do."""
    at_top = np.sum(x == x.max())
    if (x.min(), x.max()) in _CYCLES:
        return at_top >= max(_RULES.rows_at_top, len(x) / np.ptp(x) / 4)
    share = _RULES.share_at_top if x.min() else _RULES.share_at_top_from_zero
    has_top = at_top >= max(_RULES.rows_at_top, share * len(x))
    is_short = x.min() > 0 and x.max() <= _RULES.short_scale_top
    is_narrow = x.var() < _RULES.least_dispersion * x.mean()
    return x.max() < MOST_POINTS and (has_top or is_short or is_narrow)


def _kind(seen: pd.Series, x: np.ndarray | None) -> str:
    if isinstance(seen.dtype, pd.CategoricalDtype):
        return "ordered" if seen.cat.ordered else "category"
    if x is not None and np.isin(x, (0, 1)).all():
        return "boolean"
    if x is None or np.ptp(x) == 0:
        return "category"
    if x.min() < 0:
        return "ordered" if np.all(x % 1 == 0) and np.ptp(x) < MOST_POINTS else "real"
    mean, sd = x.mean(), x.std()
    if np.all(x % 1 == 0):
        if _is_scale(x):
            return "ordered"
        is_small = (x.min() <= 1 or mean < _RULES.largest_count_mean) and (
            x.max() <= _RULES.largest_count
        )
        if is_small and sd**2 > _RULES.least_dispersion * mean:
            return "count"
    is_skewed = np.mean((x - mean) ** 3) > sd**3 and x.min() < mean / 2
    return "positive" if is_skewed or mean < 2 * sd else "real"


def _require_support(label: str, kind: str, seen: pd.Series, x: np.ndarray | None) -> None:
    if kind == "time":
        raise ValueError(
            f"The column {label!r} holds no dates or times. Convert it, as with pd.to_datetime."
        )
    if kind in ("category", "ordered"):
        if kind == "ordered" and x is None and not isinstance(seen.dtype, pd.CategoricalDtype):
            fix = (
                explained([(label, seen)])
                or "Make it a pd.Categorical with its categories in order."
            )
            raise ValueError(f"The column {label!r} is text, whose order is unknown. {fix}")
        return
    cause = explained([(label, seen)]) if x is None else None
    if cause:
        raise ValueError(f"The column {label!r} cannot be {kind!r} as it is. {cause}")
    bad = np.ones(len(seen), bool) if x is None else ~np.isfinite(x)
    if x is not None and kind != "real":
        bad |= x < 0
        if kind != "positive":
            bad |= x % 1 != 0
        if kind == "boolean":
            bad |= x > 1
    if bad.any():
        fix = explained([(label, seen)]) or "Correct it, or choose another likelihood."
        raise ValueError(
            f"The column {label!r} cannot be {kind!r}, since row {seen.index[bad.argmax()]} has "
            f"{seen.tolist()[bad.argmax()]!r}. {fix}"
        )


def _kind_of(label: Hashable, column: pd.Series, chosen: str | None) -> str:
    name = str(label)
    seen = without_arrow(column).dropna()
    if seen.empty:
        raise ValueError(
            f"The column {name!r} has nothing observed. Drop it.{explained_emptiness([label])}"
        )
    if seen.dtype == object and not all(map(pd.api.types.is_hashable, seen)):
        raise ValueError(f"The column {name!r} holds lists or the like. Drop it, or spread it out.")
    if time_kind(seen) and chosen in (None, "time"):
        return "time"
    x = numbers_in(seen)
    with np.errstate(invalid="ignore"):  # an infinite value gets its own error
        if chosen is None:
            _require_usable(name, seen, x)
        kind = chosen or _kind(seen, x)
        _require_support(name, kind, seen, x)
    if kind in ("category", "ordered"):
        warn_of_spellings(f"The column {name!r}", seen.astype("category").unique().sort_values())
    return kind


def kinds_in(frame: pd.DataFrame, chosen: Mapping[Hashable, str]) -> pd.Series:
    if not set(frame.columns) <= set(chosen):
        require_layout(frame)
    unknown = [label for label in chosen if label not in frame.columns]
    if unknown:
        raise ValueError(
            f"likelihoods has {quoted(unknown)}, which the frame lacks. Use "
            f"{quoted(frame.columns)}."
        )
    for label, kind in chosen.items():
        one_of(f"The likelihood of {label!r}", kind, KINDS)
    kinds = [_kind_of(label, column, chosen.get(label)) for label, column in frame.items()]
    warn_of_misreading(frame, chosen, "name its kind in likelihoods=")
    return pd.Series(kinds, frame.columns, name="likelihood")


def column_likelihoods(
    frame: TableLike, likelihoods: Mapping[Label, str] | None = None
) -> pd.Series:
    """The kind of likelihood that `tabular_vae` gives each column, for the same arguments."""
    return kinds_in(table_of(frame), dict((likelihoods or {}).items()))

"""Telling which likelihood suits each column of a table."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pm_vae._base.types import TableLike
from pm_vae._base.validate import one_of, quoted
from pm_vae._data.labels import plain_labels
from pm_vae._data.layout import require_layout
from pm_vae._data.misread import (
    explained,
    explained_emptiness,
    misreading,
    warn_of_misreading,
    warn_of_spellings,
)
from pm_vae._data.missing_codes import MOST_POINTS
from pm_vae._data.native import as_pandas, without_arrow

KINDS = ("real", "positive", "count", "boolean", "category", "ordered")
_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean", "decimal")
_TIMES = ("datetime64", "datetime", "date", "time", "timedelta64", "timedelta", "period")
_NAME_OF_ID = re.compile(r"(^|[\W_])(?i:id)$|[a-z](Id|ID)$|^Unnamed: ")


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
    # A count's variance is at least this share of its mean. It is 1 for a Poisson count.
    least_dispersion: float = 0.7
    # Whole numbers that never come near zero, such as ages, are counts only below this mean.
    largest_count_mean: int = 20


_RULES = _Rules()


class Column(TypedDict):
    """What `tabular_vae` knows of a column. A saved fit holds it."""

    label: str | int | np.integer
    kind: str
    # Whether the user named the kind.
    is_chosen: bool
    dtype: str
    is_ordered: bool
    levels: list[Hashable] | None
    # The mean of a column of numbers, or the centred log frequencies of the levels.
    centre: NotRequired[ArrayLike]
    # Only a column of numbers has the other fields.
    unit: NotRequired[float]
    # The usual distance between distinct values.
    step: NotRequired[float]
    # The share of zeros in a positive column.
    zeros: NotRequired[float | np.floating]
    is_whole: NotRequired[bool | np.bool_]
    is_signed: NotRequired[bool]
    is_fraction: NotRequired[bool]


def table_of(frame: object) -> pd.DataFrame:
    table = as_pandas(frame)
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise ValueError("frame must be a DataFrame with rows. For an array, use pv.models.vae.")
    names = table.columns.map(str)
    if names.has_duplicates:
        raise ValueError(f"The frame repeats {quoted(names[names.duplicated()])}. Rename one.")
    return table


def _numbers(seen: pd.Series) -> np.ndarray | None:
    values = seen.astype(object) if isinstance(seen.dtype, pd.CategoricalDtype) else seen
    return values.to_numpy("float64") if pd.api.types.infer_dtype(values) in _NUMBERS else None


def _unusable(label: str, seen: pd.Series, x: np.ndarray | None) -> str | None:
    """Why no likelihood is chosen for a column."""
    distinct = seen.nunique()
    if x is None:
        if pd.api.types.infer_dtype(pd.Series(seen.unique()).astype(object)) in _TIMES:
            return "holds dates or times. Drop it, or turn it into a number such as an age"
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
        pile = max(_RULES.rows_at_top, _RULES.share_at_top * len(x))
        has_top = x.max() <= _RULES.short_scale_top or np.sum(x == x.max()) >= pile
        least_variance = _RULES.least_dispersion * mean
        if x.max() < MOST_POINTS and ((x.min() > 0 and has_top) or sd**2 < least_variance):
            return "ordered"
        if sd**2 > least_variance and (x.min() <= 1 or mean < _RULES.largest_count_mean):
            return "count"
    is_skewed = np.mean((x - mean) ** 3) > sd**3 and x.min() < mean / 2
    return "positive" if is_skewed or mean < 2 * sd else "real"


def _require_support(label: str, kind: str, seen: pd.Series, x: np.ndarray | None) -> None:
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


def _describe(label: Hashable, column: pd.Series, chosen: str | None) -> Column:
    name = str(label)
    seen = without_arrow(column).dropna()
    if seen.empty:
        raise ValueError(
            f"The column {name!r} has nothing observed. Drop it.{explained_emptiness([label])}"
        )
    if seen.dtype == object and not all(map(pd.api.types.is_hashable, seen)):
        raise ValueError(f"The column {name!r} holds lists or the like. Drop it, or spread it out.")
    x = _numbers(seen)
    with np.errstate(invalid="ignore"):  # an infinite value gets its own error
        if chosen is None:
            _require_usable(name, seen, x)
        kind = chosen or _kind(seen, x)
        _require_support(name, kind, seen, x)
    found: Column = {
        "label": label if isinstance(label, str | int | np.integer) else name,
        "kind": kind,
        "is_chosen": chosen is not None,
        # pandas cannot make Arrow's decimal type from its name, as a loaded fit must.
        "dtype": "float64" if str(column.dtype).startswith("decimal") else str(column.dtype),
        "is_ordered": bool(getattr(column.dtype, "ordered", False)),
        "levels": None,
    }
    if kind in ("category", "ordered") or x is None:
        counts = seen.astype("category").value_counts(sort=False)
        warn_of_spellings(f"The column {name!r}", counts.index[counts > 0])
        logits = np.log(counts.to_numpy("float64") + 0.5)
        return found | {
            "levels": plain_labels(counts.index).tolist(),
            "centre": logits - logits.mean(),
        }
    centre = x[x > 0].mean() if kind == "positive" and x.any() else x.mean()
    steps = np.diff(np.unique(x))
    return found | {
        "centre": centre,
        "unit": x.std() or 1.0,
        # A density must not close in on the few values that a rounded column has.
        "step": np.median(steps) if len(steps) else 1.0,
        "zeros": np.mean(x == 0) if kind == "positive" else 0.0,
        "is_whole": np.all(x % 1 == 0),
        "is_signed": x.min() < 0,
        "is_fraction": x.min() >= 0 and 0.5 < x.max() <= 1,
    }


def describe_columns(frame: pd.DataFrame, chosen: Mapping[Any, str] | None) -> list[Column]:
    chosen = dict(chosen or {})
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
    columns = [_describe(label, column, chosen.get(label)) for label, column in frame.items()]
    warn_of_misreading(frame, chosen, "name its kind in likelihoods=")
    return columns


def column_likelihoods(frame: TableLike, likelihoods: Mapping[Any, str] | None = None) -> pd.Series:
    """The kind of likelihood that `tabular_vae` gives each column, for the same arguments."""
    table = table_of(frame)
    kinds = [column["kind"] for column in describe_columns(table, likelihoods)]
    return pd.Series(kinds, table.columns, name="likelihood")

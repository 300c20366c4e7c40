"""Results as a DataFrame, with the columns, dtypes and labels that the data came with."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae._base.validate import warn
from pm_vae._data.arrow import in_memory
from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset
from pm_vae._data.labels import plain_labels
from pm_vae._data.native import as_pandas
from pm_vae._data.rounding import rounded
from pm_vae._data.times import as_times
from pm_vae._model.structure import Input, Site
from pm_vae._model.support import support_of
from pm_vae._results.centres import row_likelihoods
from pm_vae._results.generation import Generated
from pm_vae._variational.fit import Fit

Spec = dict[str, Any]


def require_table(fit: Fit) -> list[Site]:
    sites = row_likelihoods(fit)
    for site in sites:
        if len(site.shape) > 1 or site.within is not sites[0].within:
            why = "more than one axis of columns" if site.shape[1:] else "rows of its own"
            raise ValueError(
                f"{site.name!r} has {why}, so the data is no single table. Leave out as_frame."
            )
    return sites


def _specs(fit: Fit) -> dict[str, Spec]:
    """What a builder has noted of each column, which a loaded fit has too."""
    columns = (fit.origin.recipe or {}).get("options", {}).get("columns", ())
    return {str(column["label"]): column for column in columns}


def _labels(fit: Fit, item: Input | None, name: str, dims: tuple[str, ...], size: int) -> list[Any]:
    if not dims:
        return [item.source if item and item.source else name]
    labels = fit.structure.coords.get(dims[0])
    return [f"{name}_{i}" for i in range(size)] if labels is None else list(labels)


def _decoded(x: np.ndarray, levels: Any) -> np.ndarray:
    return x if levels is None else pd.Index(list(levels)).to_numpy()[x.astype(int)]


def _cast(x: np.ndarray, dtype: Any) -> Any:
    if isinstance(dtype, pd.CategoricalDtype):
        known = pd.Index(plain_labels(dtype.categories))
        new = pd.Index(x).unique().difference(known)
        if len(new):
            dtype = pd.CategoricalDtype(dtype.categories.append(new), dtype.ordered)
        return pd.Categorical.from_codes(known.append(new).get_indexer(x), dtype=dtype)
    if pd.api.types.is_integer_dtype(dtype) and x.dtype.kind == "f":
        limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
        x = np.round(x).clip(limits.min, limits.max)
    return x if dtype is None else pd.Series(x).astype(dtype)


def _within_support(x: np.ndarray, site: Site, spec: Spec, dtype: Any) -> np.ndarray:
    if support_of(site.rv).kind == "binary":
        return x >= 0.5 if dtype == "object" else (x >= 0.5) * 1
    if site.discrete:
        return np.round(x).astype("int64")
    if "rounding" not in spec:
        return x
    low, high = spec["range"]
    x = rounded(np.asarray(x, "float64"), **spec["rounding"])
    return x.clip(-np.inf if low is None else low, np.inf if high is None else high)


def _times(x: np.ndarray, spec: Spec, dtype: Any) -> pd.Series:
    """A column that was set to NaN has lost its dtype."""
    dtype = _dtype_of(spec) if pd.api.types.is_float_dtype(dtype) else dtype
    found = as_times(x, spec["clock"])
    if spec["clock"]["kind"] == "period":
        found = found.dt.to_period(_dtype_of(spec).freq)
    if found.dtype.kind == "M" and dtype.kind == "M" and getattr(dtype, "tz", None) is None:
        found = found if isinstance(dtype, pd.ArrowDtype) else found.dt.tz_localize(None)
    return found.astype(dtype)


def _interval(text: str) -> pd.Interval:
    closed = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}[text[0] + text[-1]]
    return pd.Interval(*pd.to_numeric(text[1:-1].split(", ")).tolist(), closed)


def _dtype_of(spec: Spec) -> Any:
    if spec.get("has_intervals"):
        return pd.CategoricalDtype(list(map(_interval, spec["levels"])), spec["is_ordered"])
    if spec.get("dtype") == "category":
        return pd.CategoricalDtype(spec["levels"], spec["is_ordered"]) if spec["levels"] else None
    return pd.api.types.pandas_dtype(spec["dtype"]) if spec else None


def _own_columns(item: Input | None, dataset: Dataset | None) -> dict[str, pd.Series]:
    """The columns in which an input came, by the text of their labels."""
    frame = dataset.frames.get(item) if dataset and item else None
    return {} if frame is None else {str(label): column for label, column in frame.items()}


def _as_written(x: np.ndarray, examples: list[pd.Series]) -> np.ndarray:
    """Labels of mixed types are known by their text, and here become the user's own again."""
    mixed = [column.dropna().unique() for column in examples if column.dtype == object]
    if not mixed or x.dtype != object:
        return x
    own = {str(value): value for values in mixed for value in values}
    return np.array([own.get(value, value) for value in x], object)


def _with_given_cells(filled: pd.Series, given: pd.Series) -> pd.Series:
    """A given cell is copied, since its way through the model's floats could change it."""
    is_given = given.notna().to_numpy()
    cells = given[is_given]
    if isinstance(filled.dtype, pd.DatetimeTZDtype) and getattr(cells.dtype, "tz", 0) == 0:
        # Times without a zone are read by the model's wall clock.
        cells = cells.dt.tz_localize(filled.dtype.tz) if cells.dtype.kind == "M" else cells
    has_fractions = pd.api.types.is_float_dtype(cells) and np.any(cells.astype(float) % 1)
    if has_fractions and pd.api.types.is_integer_dtype(filled):
        filled = filled.astype("float64")
    elif pd.api.types.is_integer_dtype(filled) and pd.api.types.is_numeric_dtype(cells):
        limits = np.iinfo(getattr(filled.dtype, "numpy_dtype", filled.dtype))
        if not cells.between(limits.min, limits.max).all():
            filled = filled.astype("int64")
    filled = filled.copy()
    filled[is_given] = cells.astype(filled.dtype).array
    return filled


def _given_columns(item: Input, labels: list[Any], given: Dataset) -> list[pd.Series | None]:
    """An input's columns as the user passed them, in the order of the results."""
    own, places = _own_columns(item, given), given.origins(item.within)
    if own and (item.within or not given.members):
        names = list(own) if len(own) == len(labels) == 1 else list(map(str, labels))
        names = names if own.keys() >= set(names) else list(own)
        return [own[name].iloc[places] for name in names]
    if item.is_index or item.categories is not None:
        return [None] * len(labels)
    return [pd.Series(x) for x in given.tables[item].raw(places).reshape(len(places), -1).T]


def _columns(
    fit: Fit, found: xr.Dataset, inputs: Batch, like: Dataset | None, given: Dataset | None
) -> Iterator[tuple[Any, pd.Series]]:
    """The columns have the labels and dtypes of those in `like`, and the cells in `given`."""
    structure, sites, specs = fit.structure, require_table(fit), _specs(fit)
    training = fit.split.given.dataset if fit.split else None
    parts: list[tuple[Input | None, Site | None, np.ndarray]] = [
        (item, None, x)
        for item, x in inputs.items()
        if item.keys and item.within is sites[0].within and len(item.shape) < 2
        if not structure.observers(item)
    ]
    for site in sites:
        own = next((x for x in structure.inputs if x.variable is site.observed), None)
        parts.append((own, site, found[site.name].to_numpy()))
    for item, observed, values in parts:
        holder, values = observed or item, values.reshape(len(values), -1)
        assert holder is not None
        patterns = _own_columns(item, like)
        labels = _labels(fit, item, holder.name, holder.dims, values.shape[1])
        labels = list(patterns) if len(patterns) == len(labels) == 1 else labels
        is_imputed = given is not None and given is like
        cells: list[pd.Series | None] = [None] * len(labels)
        if given and item and (is_imputed or observed):
            cells = _given_columns(item, labels, given)
        for label, x, kept in zip(labels, values.T, cells):
            spec, pattern = specs.get(str(label), {}), patterns.get(str(label))
            dtype = _dtype_of(spec) if pattern is None else pattern.dtype
            if dtype is None and is_imputed and kept is not None and kept.dtype.kind in "iu":
                dtype = kept.dtype
            levels = item.categories if item else None
            if item and item.is_index and is_imputed and given:
                levels = given.index
            levels = levels.get(str(label)) if isinstance(levels, Mapping) else levels
            if levels is not None and pattern is not None and pattern.isna().all():
                # A column that was set to NaN has lost the dtype of its labels.
                dtype = _dtype_of(spec) if pattern.dtype.kind == "f" else dtype
            x = _decoded(_within_support(x, observed, spec, dtype) if observed else x, levels)
            examples = [_own_columns(item, training).get(str(label)), kept]
            x = _as_written(x, [column for column in examples if column is not None])
            filled = _times(x, spec, dtype) if spec.get("clock") else pd.Series(_cast(x, dtype))
            label = spec.get("label", label) if pattern is None else pattern.name
            yield label, filled if kept is None else _with_given_cells(filled, kept)


def _frame(fit: Fit, columns: Iterator[tuple[Any, Any]], dataset: Dataset | None) -> pd.DataFrame:
    frame = pd.DataFrame(dict(columns))
    order = [*map(str, dataset.columns if dataset else ()), *_specs(fit), *map(str, frame)]
    return frame[sorted(frame, key=lambda label: order.index(str(label)))]


def imputed(fit: Fit, found: xr.Dataset, dataset: Dataset, data: Any) -> pd.DataFrame:
    """A frame that was passed keeps the columns that the model does not read."""
    dataset = dataset.joined.given if dataset.joined else dataset
    frame = _frame(fit, _columns(fit, found, dataset.whole(), dataset, dataset), dataset)
    within, given = require_table(fit)[0].within, as_pandas(in_memory(data))
    index = dataset.members[within].labels if within else dataset.index
    frame.index = frame.index if index is None else index
    if not (isinstance(given, pd.DataFrame) and len(given) == len(frame)):
        return frame
    whole = given.copy()
    for label in frame:
        whole[label] = frame[label].set_axis(given.index)
    return whole


def warn_of_far_conditions(fit: Fit, new: Generated) -> None:
    """A table's model knows nothing of a column beyond its range."""
    specs, given = _specs(fit), new.conditions.whole() if new.conditions else {}
    for item, values in given.items():
        labels = _labels(fit, item, item.name, item.dims, values[0].size) if specs else []
        for label, x in zip(labels, values.reshape(len(values), -1).T):
            low, high = specs.get(str(label), {}).get("range", (None, None))
            slack = 1e-6 * np.abs(x)
            if (low is not None and any(x + slack < low)) or (
                high is not None and any(x - slack > high)
            ):
                warn(
                    f"The condition on {str(label)!r} lies outside the range of that column, so "
                    "what is drawn beside it is an extrapolation. Keep it within the values seen."
                )


def generated(fit: Fit, new: Generated) -> pd.DataFrame:
    training = fit.split.given.dataset if fit.split else None
    return _frame(fit, _columns(fit, new.rows, new.covariates, training, new.conditions), training)

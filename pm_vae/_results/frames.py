"""Results as a DataFrame, with the columns, dtypes and labels that the data came with."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset
from pm_vae._data.table import as_pandas, plain_labels
from pm_vae._fit import Fit
from pm_vae._model.structure import Input, Site
from pm_vae._model.support import support_of
from pm_vae._results.centres import row_likelihoods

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
        if len(new := pd.Index(x).unique().difference(known)):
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
    if spec.get("is_whole"):
        x = (
            np.maximum(np.round(x), 1)
            if spec["kind"] == "positive" and not spec["zeros"]
            else np.round(x)
        )
    return x if spec.get("is_signed", True) else x.clip(0, 1 if spec["is_fraction"] else None)


def _dtype_of(spec: Spec) -> Any:
    if spec.get("dtype") == "category":
        return pd.CategoricalDtype(spec["levels"], spec["is_ordered"]) if spec["levels"] else None
    return pd.api.types.pandas_dtype(spec["dtype"]) if spec else None


def _columns(
    fit: Fit, found: xr.Dataset, inputs: Batch, dataset: Dataset | None, is_given: bool
) -> Iterator[tuple[Any, Any]]:
    structure, sites, specs = fit.structure, require_table(fit), _specs(fit)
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
        empty = dataset.empties.get(item) if dataset and item else None
        labels = _labels(fit, item, holder.name, holder.dims, values.shape[1])
        known = {} if empty is None else {str(label): label for label in empty}
        labels = list(known.values()) if len(known) == len(labels) == 1 else labels
        seen = inputs[item].reshape(values.shape) if is_given and item in inputs else None
        for j, (label, x) in enumerate(zip(labels, values.T)):
            spec, levels = specs.get(str(label), {}), item.categories if item else None
            label = known.get(str(label), spec.get("label", label))
            dtype = empty[label].dtype if empty is not None and label in empty else _dtype_of(spec)
            if observed:
                inside = _within_support(x, observed, spec, dtype)
                is_kept = seen is not None and not observed.discrete
                x = np.where(np.isnan(seen[:, j]), inside, x) if is_kept else inside  # type: ignore[index]
            if item and item.is_index and is_given and dataset:
                levels = dataset.index
            levels = levels.get(str(label)) if isinstance(levels, Mapping) else levels
            yield label, _cast(_decoded(x, levels), dtype)


def _frame(fit: Fit, columns: Iterator[tuple[Any, Any]], dataset: Dataset | None) -> pd.DataFrame:
    frame = pd.DataFrame(dict(columns))
    order = [*map(str, dataset.columns if dataset else ()), *_specs(fit), *map(str, frame)]
    return frame[sorted(frame, key=lambda label: order.index(str(label)))]


def imputed(fit: Fit, found: xr.Dataset, dataset: Dataset, data: Any) -> pd.DataFrame:
    """A frame that was passed keeps the columns that the model does not read."""
    frame = _frame(fit, _columns(fit, found, dataset.whole(), dataset, True), dataset)
    within, given = require_table(fit)[0].within, as_pandas(data)
    index = dataset.members[within].labels if within else dataset.index
    frame.index = frame.index if index is None else index
    if not (isinstance(given, pd.DataFrame) and len(given) == len(frame)):
        return frame
    whole = given.copy()
    for label in frame:
        whole[label] = frame[label].set_axis(given.index)
    return whole


def generated(fit: Fit, found: xr.Dataset, covariates: Batch) -> pd.DataFrame:
    dataset = fit.split.given.dataset if fit.split else None
    return _frame(fit, _columns(fit, found, covariates, dataset, False), dataset)

"""The observed variables at given values of the local ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae._base.validate import quoted
from pm_vae._data.dataset import Dataset
from pm_vae._data.labels import coded
from pm_vae._data.table import Table
from pm_vae._graph import random
from pm_vae._model.structure import Site
from pm_vae._model.support import support_of
from pm_vae._results.centres import Centres, summarize
from pm_vae._results.collect import Collector, Outputs
from pm_vae._results.forward import Forward
from pm_vae._variational.fit import Fit

# Draws of the global variables that a decoded mean averages over.
_GLOBAL_DRAWS_IN_A_MEAN = 100


def _links(fit: Fit) -> list[Site]:
    """A table's copies of its categories. One that is not given takes its likeliest level."""
    return [q.site for q in fit.program.local_qs if q.is_exact]


def _given_values(fit: Fit, values: Any) -> tuple[dict[Site, np.ndarray], dict[Site, pd.Index]]:
    """The values, and the labels of their rows where they have any."""
    structure = fit.structure
    if not isinstance(values, Mapping):
        own = [site for site in structure.declared_locals if site not in _links(fit)]
        if len(own) != 1:
            raise ValueError("Pass decode a dict from the names of local variables to values.")
        values = {own[0].name: values}
    sites = {site.label: site for site in structure.latents}
    given, labels = {}, {}
    for key, value in values.items():
        name = getattr(key, "name", key)
        if name not in sites:
            raise ValueError(f"{name!r} is not a free variable of the model. Use {quoted(sites)}.")
        site = sites[name]
        for item in structure.inputs_of([site.data] if site.completes else []):
            value = value if item.categories is None else coded(name, value, item.categories)
        table = Table(name, value if site.per_row else np.asarray(value)[None])
        array = table.conform(site.shape, site.dims, structure.coords).raw(slice(None))
        outside = support_of(site.rv).excludes(array)
        if not np.isfinite(array).all() or outside.any():
            raise ValueError(f"The values of {name!r} must be finite {support_of(site.rv)}.")
        given[site] = (array if site.per_row else array[0]).astype(site.value.dtype)
        if site.per_row and table.index is not None:
            labels[site] = table.index
    return given, labels


def _in_order(values: np.ndarray, labels: pd.Index, dataset: Dataset) -> np.ndarray:
    """Rows that have the labels of the data's are matched by those."""
    wanted = pd.Index([] if dataset.index is None else dataset.index)
    is_alike = labels.is_unique and len(labels) == len(wanted) and set(labels) == set(wanted)
    return values[labels.get_indexer(wanted)] if is_alike else values


def decode(fit: Fit, values: Any, data: Any, seed: int) -> xr.Dataset:
    structure, means = fit.structure, Centres(fit).graphs
    given, labels = _given_values(fit, values)
    links = [site for site in _links(fit) if site not in given]
    parents = [x for x in structure.sites_of([*means, *(x.rv for x in links)]) if x not in links]
    for item, twin in structure.twins.items() if data is not None else ():
        if twin in parents and twin not in given:
            found = fit.rows(data, [item]).dataset.whole()[item]
            given |= {} if np.isnan(found).any() else {twin: found.astype(twin.value.dtype)}
    if lacking := [s.label for s in parents if s in structure.locals and s not in given]:
        raise ValueError(f"decode needs values for {quoted(lacking)} too. Add them to the dict.")
    needed = structure.inputs_of([*means, *(s.observed for s in parents if s.observed is not None)])
    if needed and data is None:
        raise ValueError(
            f"The decoder also reads {quoted([item.name for item in needed])}. Pass data= with "
            "one row of it for each row of values."
        )
    rows = None if data is None else fit.rows(data, needed)
    if rows:
        given |= {site: _in_order(given[site], x, rows.dataset) for site, x in labels.items()}
    lengths = {len(x) for site, x in given.items() if site.per_row} | (
        {len(rows)} if rows else set()
    )
    if len(lengths) > 1 and structure.observations:
        raise ValueError(
            f"values and data differ in their number of groups: {sorted(lengths)}. Pass values for "
            "each group of the data, in the sorted order of their labels."
        )
    if len(lengths) > 1:
        raise ValueError(f"values and data differ in their number of rows: {sorted(lengths)}.")
    n_rows = lengths.pop() if lengths else 1

    is_random = any(site in structure.globals and site not in given for site in parents)
    n_draws = _GLOBAL_DRAWS_IN_A_MEAN if is_random else 1

    def compute(centres: Centres) -> Outputs:
        forward, result = (
            Forward(fit, seed),
            Collector(rows.dataset if rows else Dataset({}, n_rows)),
        )
        for part in forward.pieces(n_rows):
            known = {s.value: x[part] if s.per_row else x for s, x in given.items()}
            inputs, totals = rows.dataset.read(part) if rows else {}, dict[Site, np.ndarray]()
            for number in range(n_draws):
                shared = forward.global_values(number) if is_random else {}
                interpreter = forward.interpreter(part.stop - part.start, inputs, shared | known)
                for link in links:
                    chances = interpreter.value(random.params(link.rv)[0])
                    interpreter.values[link.value] = chances.argmax(axis=-1)
                for site, x in centres.at(forward, interpreter, n_draws).items():
                    totals[site] = totals.get(site, 0) + x / n_draws
            result[part] = totals
        return result.arrays

    return summarize(fit, compute, rows.dataset if rows else None)

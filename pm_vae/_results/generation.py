"""Drawing new rows from the fitted model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr

from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted, warn
from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset
from pm_vae._data.partial import partial_rows, read_by_rows
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Input, Site
from pm_vae._problem.new_rows import suited_to
from pm_vae._results.ancestral import Ancestral, Drawn
from pm_vae._results.causes import Causes
from pm_vae._results.centres import Centres, has_classes, row_likelihoods, summarize
from pm_vae._results.collect import Collector, Outputs, dims_of, label
from pm_vae._results.forward import Forward
from pm_vae._results.given_cells import with_given
from pm_vae._variational.fit import Fit
from pm_vae._variational.widening import at_length


class Generated(NamedTuple):
    rows: xr.Dataset
    # The inputs that the rows were given.
    covariates: Batch
    # The row of `data` behind each new one, where that holds conditions.
    conditions: Dataset | None


def _conditioned(fit: Fit, rows: Rows) -> list[Site]:
    """The observed variables of which `rows` give any cell."""
    structure, sites = fit.structure, row_likelihoods(fit)
    at = Forward(fit, 0).interpreter(len(rows), rows.dataset.whole(), {})
    holes = {site: np.isnan(at.value(site.observed)) for site in sites}
    if not any(x.any() for x in holes.values()):
        for site in sites:
            if set(structure.inputs_of([site.rv])) & set(structure.inputs_of([site.observed])):
                # Complete rows are how such a model is given its totals, or its other cells.
                return []
        warn(
            "data gives every observation, so nothing is left to draw, and the result repeats it. "
            "Leave out those that you want drawn, or set them to NaN."
        )
    return [site for site in sites if not holes[site].all()]


def _sources(fit: Fit, rows: Rows | None, n: int, is_given: bool, forward: Forward) -> Dataset:
    """The row whose covariates and conditions each new one gets."""
    if rows is None:
        return Dataset({}, n)
    if not is_given:
        return rows.dataset.select(forward.rng.integers(len(rows), size=n))
    return rows.dataset if len(rows) == n else rows.dataset.select(np.zeros(n, int))


def _centres(centres: Centres, ancestral: Ancestral, drawn: Drawn) -> Outputs:
    found = centres.at(ancestral.forward, drawn.at)
    # The mean of a cause given only its own parents would forget the conditions.
    causes = {site: drawn.at.value(site.value) for site in ancestral.causes if site in found}
    for site, given in (drawn.given | causes).items():
        if has_classes(site):
            flags = given[..., None] == np.arange(found[site].shape[-1])
            given = np.where(np.isnan(given)[..., None], np.nan, flags)
        found[site] = with_given(site, found[site], given, drawn.at)
    return found


def _given(fit: Fit, data: object) -> list[Input]:
    """The inputs that `data` must hold. Unless it is a dict, it has the covariates or else all."""
    structure = fit.structure
    needed = [item for item in read_by_rows(structure) if not structure.observers(item)]
    return needed if needed or isinstance(data, Mapping) else structure.model_inputs


def generate(
    fit: Fit, n: int, data: object, mean: bool, seed: int, ready_for: Callable[[Fit, Rows], Fit]
) -> Generated:
    """`ready_for` gives a fit whose q can read rows that lack what no training row lacked."""
    if data is not None and fit.program.is_any_length:
        fit = at_length(fit, suited_to(fit.structure, data, _given(fit, data)).n_steps)
    structure, observed = fit.structure, row_likelihoods(fit)
    shapes = {site.name: (n, *site.shape) for site in observed}
    require_memory(shapes, "Ask for fewer rows in n.", copies=2)
    needed, conditioned = read_by_rows(structure), []
    if data is None:
        rows = fit.rows(None) if needed or structure.observations else None
    else:
        rows = partial_rows(structure, data)
        if len(rows) not in (1, n):
            raise ValueError(f"data has {len(rows)} rows. Pass one, or one for each of the {n}.")
        conditioned = _conditioned(fit, rows)

    def compute(centres: Centres | None) -> Outputs:
        forward = Forward(fit, seed)
        dataset = _sources(fit, rows, n, data is not None, forward)
        ancestral, result = Ancestral(forward, conditioned), Collector(dataset)
        causes = Causes(ancestral, rows, n, ready_for) if rows and conditioned else None
        parts = causes.parts if causes else forward.parts(n)
        for number, part in enumerate(parts):
            fixed = forward.global_values(number) | (causes.draw(number) if causes else {})
            drawn = ancestral(part.stop - part.start, dataset.read(part), fixed)
            if centres:
                result[part] = _centres(centres, ancestral, drawn)
            else:
                result[part] = {site: drawn.at.value(site.value) for site in observed}
        for name, read in ancestral.stale.items():
            warn(
                f"{name!r} reads {quoted(read)}, which also holds observations, in a way that "
                "cannot be drawn in order. generate takes it from existing rows, so the new rows "
                "are conditional on those."
            )
        return result.arrays

    if mean:
        found = summarize(fit, compute)
    else:
        found = label(
            structure, {s.name: (dims_of(structure, s), x) for s, x in compute(None).items()}
        )
    # Long data means nothing without its index and its covariates.
    wanted = [i for i in needed if i.keys and not structure.observers(i)]
    wanted += [axis.index for axis in structure.observations]
    sources = _sources(fit, rows, n, data is not None, Forward(fit, seed))
    design = {item: x for item, x in sources.whole().items() if item in wanted} if wanted else {}
    if structure.observations:
        found = found.assign_coords({i.name: (dims_of(structure, i), x) for i, x in design.items()})
    return Generated(found, design, sources if conditioned else None)

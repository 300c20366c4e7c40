"""The observed variables of given rows, as the model sees them: reconstructed, or imputed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._base.limits import require_memory
from pm_vae._data.batch import Batch
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Site
from pm_vae._q.terms import Terms
from pm_vae._results import kernels
from pm_vae._results.centres import (
    Centres,
    has_classes,
    of_twins,
    summarize,
    template,
)
from pm_vae._results.climbing import FirstRung, climbs
from pm_vae._results.collect import (
    Collector,
    Outputs,
    mean_of,
    shape_of,
    within_of,
)
from pm_vae._results.forward import Forward
from pm_vae._results.kernels import Query, weighted_latents
from pm_vae._variational.fit import Fit

# Draws of a row's posterior whose mean is imputed, where a higher rung has found that.
_DRAWS_FOR_A_MEAN = 128

# Some rows: a run of them, or their positions.
Part = slice | np.ndarray


def _means(terms: Terms, reweighted: bool = False) -> dict[Any, Variable]:
    structure = terms.structure
    templates = {site: template(structure, site) for site in structure.observed if site.per_row}
    values = {s: terms.scope.fill_one(x, 1) for s, x in (templates | of_twins(structure)).items()}
    arranged = {site: terms.draws.arrange(x, site.within) for site, x in values.items()}
    return {site: terms.expectation(x, site.within, reweighted) for site, x in arranged.items()}


def _weighted_means(terms: Terms) -> dict[Any, Variable]:
    return {None: terms.log_weights, **_means(terms, reweighted=True)}


def _owners(key: object, inputs: Batch) -> np.ndarray | slice:
    """The row of each entry of an output."""
    within = within_of(key)
    return slice(None) if within is None else inputs[within.index].astype(int)


def _self_normalized(draws: Iterator[Outputs], inputs: Batch) -> Outputs:
    """Means weighted by the output None, rescaled whenever a larger weight turns up."""
    peak: Any = -np.inf
    sums: dict[Any, Any] = {}
    for outputs in draws:
        log_weights = outputs[None].astype("float64")
        previous, peak = peak, np.maximum(peak, log_weights.max(axis=1))
        weights, shrink = np.exp(log_weights - peak[:, None]), np.exp(previous - peak)
        for name, values in {**outputs, None: np.ones_like(weights)}.items():
            owners = _owners(name, inputs)
            added = np.einsum("rd,rd...->...r", weights[owners], values)
            sums[name] = sums.get(name, 0) * shrink[owners] + added
    total = sums.pop(None)
    return {key: np.moveaxis(x / total[_owners(key, inputs)], -1, 0) for key, x in sums.items()}


def count_of(part: Part) -> int:
    return part.stop - part.start if isinstance(part, slice) else len(part)


def observed_in(forward: Forward, sites: list[Site], rows: Rows, part: Part) -> Outputs:
    interpreter = forward.interpreter(count_of(part), rows.dataset.read(part), {})
    return {site: interpreter.value(site.observed) for site in sites}


def have_holes(observations: Outputs, inputs: Batch, n_rows: int) -> np.ndarray:
    found = np.zeros(n_rows, bool)
    for site, x in observations.items():
        has_holes = np.isnan(x).reshape(len(x), -1).any(axis=1)
        found[np.arange(n_rows)[_owners(site, inputs)][has_holes]] = True
    return found


def _centres_at(
    forward: Forward, centres: Centres, inputs: Batch, latents: Iterator[Outputs], n_draws: int
) -> Iterator[Outputs]:
    """The centres by way of NumPy. Latents without the output None have equal weights."""
    sites, twins = forward.structure.locals, of_twins(forward.structure)
    draws = ((found, i) for found in latents for i in range(next(iter(found.values())).shape[1]))
    for number, (found, i) in enumerate(draws):
        values = forward.global_values(number) | {s.value: found[s][:, i] for s in sites}
        log_weights = found[None][:, i] if None in found else np.zeros(len(found[sites[0]]))
        interpreter = forward.interpreter(len(log_weights), inputs, values)
        at = centres.at(forward, interpreter, n_draws)
        at |= {twin: interpreter.value(graph) for twin, graph in twins.items()}
        yield {key: x[:, None] for key, x in {None: log_weights, **at}.items()}


def _centres_by_draw(
    fit: Fit, centres: Centres, query: Query, rows: Rows, n_draws: int, seed: int
) -> Iterator[tuple[slice, Iterator[Outputs]]]:
    """The draws of `query`, or where a centre has no formula, the same by way of NumPy."""
    shapes = {site.name: shape_of(rows.dataset, site) for site in centres.sites}
    require_memory(shapes, "Pass fewer rows.")
    if not centres.drawn:
        return kernels.run(fit, query, rows, n_draws, seed)
    forward = Forward(fit, seed)
    latents = kernels.run(fit, Query(weighted_latents, enumerate=False), rows, n_draws, seed)
    return (
        (part, _centres_at(forward, centres, rows.dataset.read(part), batches, n_draws))
        for part, batches in latents
    )


def reconstruct(fit: Fit, rows: Rows, n_draws: int, seed: int) -> xr.Dataset:
    def compute(centres: Centres) -> Outputs:
        result = Collector(rows.dataset)
        for part, draws in _centres_by_draw(fit, centres, Query(_means), rows, n_draws, seed):
            result[part] = {site: x for site, x in mean_of(draws).items() if site is not None}
        return result.arrays

    return summarize(fit, compute, rows.dataset)


def impute(fit: Fit, rows: Rows, n_draws: int, seed: int) -> xr.Dataset:
    has_labels = any(twin.discrete for twin in fit.structure.twins.values())
    forward, query = Forward(fit, seed), Query(_weighted_means, enumerate=has_labels)

    def compute(centres: Centres) -> Outputs:
        result, first = Collector(rows.dataset), FirstRung(fit, len(rows))

        def fill(part: Part, draws: Iterator[Outputs]) -> None:
            inputs = rows.dataset.read(part)
            guesses = _self_normalized(draws, inputs)
            observations = observed_in(forward, centres.sites, rows, part)
            first.estimate.is_good[part] |= ~have_holes(observations, inputs, count_of(part))
            for site, x in observations.items():
                missing, guess = np.isnan(x), guesses[fit.structure.twin_of(site) or site]
                if has_classes(site):
                    x, missing = x[..., None] == np.arange(guess.shape[-1]), missing[..., None]
                result[part] = {site: np.where(missing, guess, x)}

        for part, draws in _centres_by_draw(fit, centres, query, rows, n_draws, seed):
            fill(part, first.watching(part, draws))
        first.accept_for_draws()
        count = max(_DRAWS_FOR_A_MEAN, n_draws // 8)
        for climb in climbs(fit, rows, first.estimate, seed):
            latents = climb.draws(np.arange(count))
            fill(climb.rows, _centres_at(forward, centres, climb.densities.inputs, latents, count))
        return result.arrays

    return summarize(fit, compute, rows.dataset)

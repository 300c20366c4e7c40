"""The observed variables of given rows, as the model sees them: reconstructed, or imputed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._base.limits import require_memory
from pm_vae._data.batch import Batch
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Site
from pm_vae._problem.chunks import Chunk
from pm_vae._q.terms import Terms
from pm_vae._results import kernels
from pm_vae._results.centres import (
    Centres,
    has_classes,
    of_twins,
    row_likelihoods,
    summarize,
    template,
)
from pm_vae._results.collect import (
    Collector,
    Outputs,
    all_of,
    dims_of,
    label,
    mean_of,
    shape_of,
    within_of,
)
from pm_vae._results.forward import Forward
from pm_vae._results.kernels import Query
from pm_vae._results.refinement import chunks
from pm_vae._variational.fit import Fit


def _means(terms: Terms, reweighted: bool = False) -> dict[Any, Variable]:
    structure = terms.structure
    templates = {site: template(structure, site) for site in structure.observed if site.per_row}
    values = {s: terms.scope.fill_one(x, 1) for s, x in (templates | of_twins(structure)).items()}
    arranged = {site: terms.draws.arrange(x, site.within) for site, x in values.items()}
    return {site: terms.expectation(x, site.within, reweighted) for site, x in arranged.items()}


def _weighted_means(terms: Terms) -> dict[Any, Variable]:
    return {None: terms.log_weights, **_means(terms, reweighted=True)}


def _weighted_latents(terms: Terms) -> dict[Any, Variable]:
    values = {site: terms.draws.value(site) for site in terms.structure.locals}
    latents = {site: terms.draws.arrange(value)[:, :, 0] for site, value in values.items()}
    return {None: terms.log_weights, **latents}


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


def _observations(forward: Forward, sites: list[Site], rows: Rows, part: slice) -> Outputs:
    interpreter = forward.interpreter(part.stop - part.start, rows.dataset.read(part), {})
    return {site: interpreter.value(site.observed) for site in sites}


def _centres_by_draw(
    fit: Fit, centres: Centres, query: Query, rows: Rows, n_draws: int, seed: int
) -> Iterator[tuple[slice, Iterator[Outputs]]]:
    """The draws of `query`, or where a centre has no formula, the same by way of NumPy."""
    shapes = {site.name: shape_of(rows.dataset, site) for site in centres.sites}
    require_memory(shapes, "Pass fewer rows.")
    if not centres.drawn:
        return kernels.run(fit, query, rows, n_draws, seed)
    forward, sites, twins = Forward(fit, seed), fit.structure.locals, of_twins(fit.structure)

    def each(part: slice, batches: Iterator[Outputs]) -> Iterator[Outputs]:
        inputs = rows.dataset.read(part)
        draws = ((found, i) for found in batches for i in range(found[None].shape[1]))
        for number, (found, i) in enumerate(draws):
            values = forward.global_values(number) | {s.value: found[s][:, i] for s in sites}
            interpreter = forward.interpreter(len(found[None]), inputs, values)
            at = centres.at(forward, interpreter, n_draws)
            at |= {twin: interpreter.value(graph) for twin, graph in twins.items()}
            yield {key: x[:, None] for key, x in {None: found[None][:, i], **at}.items()}

    latents = kernels.run(fit, Query(_weighted_latents, enumerate=False), rows, n_draws, seed)
    return ((part, each(part, batches)) for part, batches in latents)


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
        result = Collector(rows.dataset)
        for part, draws in _centres_by_draw(fit, centres, query, rows, n_draws, seed):
            guesses = _self_normalized(draws, rows.dataset.read(part))
            for site, x in _observations(forward, centres.sites, rows, part).items():
                missing, guess = np.isnan(x), guesses[fit.structure.twin_of(site) or site]
                if has_classes(site):
                    x, missing = (
                        x[..., None] == np.arange(guess.shape[-1]),
                        missing[..., None],
                    )
                result[part] = {site: np.where(missing, guess, x)}
        return result.arrays

    return summarize(fit, compute, rows.dataset)


def _resample(outputs: Outputs, chunk: Chunk, number: int) -> dict[Variable, np.ndarray]:
    """One draw for each row, chosen in proportion to its weight by the Gumbel trick."""
    log_weights = outputs.pop(None)
    keys = hashed.key(chunk.keys[: len(chunk)], "resample", number)
    gumbel = -np.log(-np.log(hashed.uniform(keys, log_weights.shape[1])))
    chosen = np.argmax(log_weights + gumbel, axis=1)
    return {site.value: x[np.arange(len(chunk)), chosen] for site, x in outputs.items()}


def imputations(fit: Fit, rows: Rows, n_draws: int, count: int, seed: int) -> xr.Dataset:
    """Completed data sets. Each has its own draw of the global variables, shared by its rows."""
    sites, forward = row_likelihoods(fit), Forward(fit, seed)
    shapes = {site.name: (count, *shape_of(rows.dataset, site)) for site in sites}
    latent = sum(site.size for site in fit.structure.locals)
    candidates = {"n_samples": (min(len(rows), 256), n_draws, 2 + latent)}
    require_memory(shapes | candidates, "Ask for fewer draws, or pass fewer rows.")
    result = {name: np.empty(shape) for name, shape in shapes.items()}
    query = Query(_weighted_latents, enumerate=False)
    kernel = kernels.kernel(fit, query, rows.missing, n_draws, shared_globals=True)
    for chunk in chunks(fit, rows, kernel.n_rows, seed):
        observations = _observations(forward, sites, rows, chunk.rows)
        inputs = rows.dataset.read(chunk.rows)
        for number in range(count):
            draws = kernel.draws(fit, chunk, n_draws, seed, group=number)
            values = forward.global_values(number) | _resample(all_of(draws), chunk, number)
            interpreter = forward.interpreter(len(chunk), inputs, values)
            guesses = {site: forward.observe(site, interpreter) for site in sites}
            for site, x in observations.items():
                places = rows.dataset.places(chunk.rows, site.within)
                result[site.name][number, places] = np.where(np.isnan(x), guesses[site], x)
    variables = {
        site.name: (("draw", *dims_of(fit.structure, site)), result[site.name]) for site in sites
    }
    return label(fit.structure, variables, rows.dataset)

"""The observed variables of given rows, as the model sees them: reconstructed, or imputed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae import _noise
from pm_vae._data.rows import Rows
from pm_vae._fit import Fit
from pm_vae._limits import require_memory
from pm_vae._model.structure import Site
from pm_vae._q.terms import Terms
from pm_vae._results import kernels
from pm_vae._results.collect import Collector, Outputs, all_of, dims_of, label
from pm_vae._results.forward import Forward, mean_of_site, row_likelihoods
from pm_vae._results.kernels import Chunk, Query


def _means(terms: Terms) -> dict[Any, Variable]:
    sites = [site for site in terms.structure.observed if site.per_row]
    return {
        site.name: terms.expectation(
            terms.draws.arrange(terms.scope.fill_one(mean_of_site(site), 1))
        )
        for site in sites
    }


def reconstruct(fit: Fit, rows: Rows, n_draws: int, seed: int) -> xr.Dataset:
    sites = row_likelihoods(fit)
    require_memory({site.name: (len(rows), *site.shape) for site in sites}, "Pass fewer rows.")
    means = kernels.means(fit, Query(_means), rows, n_draws, seed)
    variables = {site.name: (dims_of(fit.structure, site), means[site.name]) for site in sites}
    return label(fit.structure, variables, rows.dataset.index)


def _weighted_means(terms: Terms) -> dict[Any, Variable]:
    return {None: terms.log_weights, **_means(terms)}


def _weighted_latents(terms: Terms) -> dict[Any, Variable]:
    values = {site: terms.draws.value(site) for site in terms.structure.locals}
    latents = {site: terms.draws.arrange(value)[:, :, 0] for site, value in values.items()}
    return {None: terms.log_weights, **latents}


def _self_normalized(draws: Iterator[Outputs]) -> Outputs:
    """Means weighted by the output None, rescaled whenever a larger weight turns up."""
    peak: Any = -np.inf
    sums: dict[Any, Any] = {}
    for outputs in draws:
        log_weights = outputs[None].astype("float64")
        previous, peak = peak, np.maximum(peak, log_weights.max(axis=1))
        weights, shrink = np.exp(log_weights - peak[:, None]), np.exp(previous - peak)
        for name, values in {**outputs, None: np.ones_like(weights)}.items():
            added = np.einsum("rd,rd...->...r", weights, values)
            sums[name] = sums.get(name, 0) * shrink + added
    total = sums.pop(None)
    return {name: np.moveaxis(values / total, -1, 0) for name, values in sums.items()}


def _observations(forward: Forward, sites: list[Site], rows: Rows, part: slice) -> Outputs:
    interpreter = forward.interpreter(part.stop - part.start, rows.dataset.read(part), {})
    return {site.name: interpreter.value(site.observed) for site in sites}


def _filled(observations: Outputs, guesses: Outputs) -> Outputs:
    return {name: np.where(np.isnan(x), guesses[name], x) for name, x in observations.items()}


def impute(fit: Fit, rows: Rows, n_draws: int, seed: int) -> xr.Dataset:
    sites, forward = row_likelihoods(fit), Forward(fit, seed)
    require_memory({site.name: (len(rows), *site.shape) for site in sites}, "Pass fewer rows.")
    result = Collector(len(rows))
    for part, draws in kernels.run(
        fit, Query(_weighted_means, enumerate=False), rows, n_draws, seed
    ):
        result[part] = _filled(_observations(forward, sites, rows, part), _self_normalized(draws))
    variables = {
        site.name: (dims_of(fit.structure, site), result.arrays[site.name]) for site in sites
    }
    return label(fit.structure, variables, rows.dataset.index)


def _resample(outputs: Outputs, chunk: Chunk, number: int) -> dict[Variable, np.ndarray]:
    """One draw for each row, chosen in proportion to its weight by the Gumbel trick."""
    log_weights = outputs.pop(None)
    keys = _noise.key(chunk.keys[: len(chunk)], "resample", number)
    gumbel = -np.log(-np.log(_noise.uniform(keys, log_weights.shape[1])))
    chosen = np.argmax(log_weights + gumbel, axis=1)
    return {site.value: x[np.arange(len(chunk)), chosen] for site, x in outputs.items()}


def imputations(fit: Fit, rows: Rows, n_draws: int, count: int, seed: int) -> xr.Dataset:
    """Completed data sets. Each has its own draw of the global variables, shared by its rows."""
    sites, forward = row_likelihoods(fit), Forward(fit, seed)
    shapes = {site.name: (count, len(rows), *site.shape) for site in sites}
    latent = sum(site.size for site in fit.structure.locals)
    candidates = {"n_samples": (min(len(rows), 256), n_draws, 2 + latent)}
    require_memory(shapes | candidates, "Ask for fewer draws, or pass fewer rows.")
    result = {name: np.empty(shape) for name, shape in shapes.items()}
    query = Query(_weighted_latents, enumerate=False)
    kernel = kernels.kernel(fit, query, rows.missing, n_draws, shared_globals=True)
    for chunk in kernels.chunks(fit, rows, kernel.n_rows, seed):
        observations = _observations(forward, sites, rows, chunk.rows)
        inputs = rows.dataset.read(chunk.rows)
        for number in range(count):
            draws = kernel.draws(fit, chunk, n_draws, seed, group=number)
            values = forward.global_values(number) | _resample(all_of(draws), chunk, number)
            interpreter = forward.interpreter(len(chunk), inputs, values)
            guesses = {site.name: forward.draw(site, interpreter) for site in sites}
            for name, completed in _filled(observations, guesses).items():
                result[name][number, chunk.rows] = completed
    variables = {
        site.name: (("draw", *dims_of(fit.structure, site)), result[site.name]) for site in sites
    }
    return label(fit.structure, variables, rows.dataset.index)

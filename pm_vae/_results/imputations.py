"""Multiple imputation: completed data sets, each with its own draw of all that is unknown."""

import math
from collections.abc import Iterator

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable
from scipy.special import softmax

from pm_vae._base import hashed
from pm_vae._base.limits import require_memory
from pm_vae._data.rows import Rows
from pm_vae._problem.chunks import Chunk
from pm_vae._results import kernels
from pm_vae._results.centres import row_likelihoods
from pm_vae._results.climbing import FirstRung, climbs
from pm_vae._results.collect import Outputs, all_of, dims_of, label, shape_of
from pm_vae._results.completion import Part, count_of, have_holes, observed_in
from pm_vae._results.forward import Forward
from pm_vae._results.kernels import Query, weighted_latents
from pm_vae._results.refinement import chunks
from pm_vae._variational.bootstrap import plausible_fits
from pm_vae._variational.fit import Fit

# After the first data set, all but this share of the rows get so many effective candidates.
_SHARE_OF_HARD_ROWS, _EFFECTIVE_CANDIDATES = 0.05, 10

Values = dict[Variable, np.ndarray]


def _resample(outputs: Outputs, chunk: Chunk, number: int) -> Values:
    """One draw for each row, chosen in proportion to its weight by the Gumbel trick."""
    log_weights = outputs[None]
    keys = hashed.key(chunk.keys[: len(chunk)], "resample", number)
    gumbel = -np.log(-np.log(hashed.uniform(keys, log_weights.shape[1])))
    chosen = np.argmax(log_weights + gumbel, axis=1)
    return {site.value: x[np.arange(len(chunk)), chosen] for site, x in outputs.items() if site}


def _enough_draws(log_weights: np.ndarray, at_once: int) -> int:
    """How many candidates these rows need, in whole calls, and no more than they have had."""
    most = log_weights.shape[1]
    waste = most * np.sum(softmax(np.nan_to_num(log_weights), axis=1) ** 2, axis=1)
    needed = _EFFECTIVE_CANDIDATES * np.quantile(waste, 1 - _SHARE_OF_HARD_ROWS)
    return min(most, at_once * math.ceil(needed / at_once))


def imputations(fit: Fit, rows: Rows, n_draws: int, count: int, seed: int) -> xr.Dataset:
    """The rows of a data set share its global variables and its point estimates."""
    sites, forward = row_likelihoods(fit), Forward(fit, seed)
    shapes = {site.name: (count, *shape_of(rows.dataset, site)) for site in sites}
    latent = sum(site.size for site in fit.structure.locals)
    candidates = {"n_samples": (min(len(rows), 256), n_draws, 2 + latent)}
    require_memory(shapes | candidates, "Ask for fewer draws, or pass fewer rows.")
    result = {name: np.empty(shape) for name, shape in shapes.items()}
    query = Query(weighted_latents, enumerate=False)
    kernel = kernels.kernel(fit, query, rows.missing, n_draws, shared_globals=True)
    first = FirstRung(fit, len(rows))
    has_holes = np.zeros(len(rows), bool)
    for part in rows.dataset.chunks():
        observations = observed_in(forward, sites, rows, part)
        has_holes[part] = have_holes(observations, rows.dataset.read(part), count_of(part))
        for site, x in observations.items():
            result[site.name][:, rows.dataset.places(part, site.within)] = x
    holed = np.flatnonzero(has_holes)
    plausible = plausible_fits(fit, count, seed) if len(holed) else lambda number: fit

    def fill(part: Part, latents: Iterator[Values]) -> None:
        observations, inputs = observed_in(forward, sites, rows, part), rows.dataset.read(part)
        for number, own in enumerate(latents):
            values = Forward(plausible(number), seed).weights | forward.global_values(number) | own
            interpreter = forward.interpreter(count_of(part), inputs, values)
            guesses = {site: forward.observe(site, interpreter) for site in sites}
            for site, x in observations.items():
                places = rows.dataset.places(part, site.within)
                result[site.name][number, places] = np.where(np.isnan(x), guesses[site], x)

    def from_q(chunk: Chunk) -> Iterator[Values]:
        draws = kernel.draws(plausible(0), chunk, n_draws, seed)
        outputs = all_of(first.watching(holed[chunk.rows], draws))
        yield _resample(outputs, chunk, 0)
        enough = _enough_draws(outputs[None], kernel.n_draws)
        for number in range(1, count):
            # The groups lie far enough apart that none shares a draw with the first.
            place = {"group": number * math.ceil(n_draws / enough), "globals_of": number}
            draws = kernel.draws(plausible(number), chunk, enough, seed, **place)
            yield _resample(all_of(draws), chunk, number)

    for chunk in chunks(fit, rows.select(holed), kernel.n_rows, seed) if len(holed) else ():
        fill(holed[chunk.rows], from_q(chunk))
    first.accept_for_draws()
    for climb in climbs(fit, rows, first.estimate, seed):
        draws = all_of(climb.draws(np.arange(count)))
        fill(climb.rows, ({s.value: x[:, i] for s, x in draws.items()} for i in range(count)))
    variables = {
        site.name: (("draw", *dims_of(fit.structure, site)), result[site.name]) for site in sites
    }
    return label(fit.structure, variables, rows.dataset)

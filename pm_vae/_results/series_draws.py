"""Draws of each series' local variables from their posterior, by the lowest rung that will do."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pm_vae._anneal.annealing import Weighted
from pm_vae._data.rows import Rows
from pm_vae._problem.chunks import Chunk
from pm_vae._results import kernels
from pm_vae._results.climbing import Climber, FirstRung, can_climb, effort_for
from pm_vae._results.collect import Outputs, all_of
from pm_vae._results.kernels import Query, weighted_latents
from pm_vae._results.refinement import chunks
from pm_vae._variational.fit import Fit

_QUERY = Query(weighted_latents, enumerate=False)
# Draws at one value of the global variables, which tell whether q is exact.
_DRAWS_TO_JUDGE = 100
# Where draws may repeat, a higher rung gives this many.
_DISTINCT = 128


def _judged(fit: Fit, chunk: Chunk, rows: Rows, seed: int, outputs: Outputs) -> FirstRung:
    log_weights, first = outputs[None], FirstRung(fit, len(chunk))
    if fit.structure.globals or log_weights.shape[1] < _DRAWS_TO_JUDGE:
        kernel = kernels.kernel(
            fit,
            _QUERY,
            rows.missing,
            _DRAWS_TO_JUDGE,
            shared_globals=True,
            chunk_size=len(chunk.keys),
        )
        log_weights = all_of(kernel.draws(fit, chunk, _DRAWS_TO_JUDGE, seed))[None]
    first.judge(slice(None), log_weights)
    return first


def series_draws(
    fit: Fit, rows: Rows, n_draws: int, seed: int, may_repeat: bool
) -> Iterator[tuple[slice, Outputs]]:
    """Each local variable by (row, draw). A draw's place is the number of its global draw."""
    kernel = kernels.kernel(fit, _QUERY, rows.missing, n_draws)
    effort = replace(effort_for(fit), runs=1) if may_repeat else effort_for(fit)
    for chunk in chunks(fit, rows, kernel.n_rows, seed):
        found = all_of(kernel.draws(fit, chunk, n_draws, seed))
        estimate = _judged(fit, chunk, rows, seed, found).estimate
        log_weights = found.pop(None)
        is_done = np.isneginf(estimate.pareto_k)
        if may_repeat and not fit.structure.globals:
            is_even = estimate.is_reliable & (estimate.error**2 * _DISTINCT < 1) & ~is_done
            numbers = Weighted(np.indices(log_weights.shape)[1], log_weights)
            picks = numbers.resampled(n_draws, chunk.keys[: len(chunk)])[is_even]
            for x in found.values():
                x[is_even] = x[np.flatnonzero(is_even)[:, None], picks]
            is_done |= is_even
        if not is_done.all() and can_climb(fit):
            # Each draw must be given its own global draw.
            count = min(n_draws, _DISTINCT) if may_repeat and not fit.structure.globals else n_draws
            positions = chunk.rows.start + np.flatnonzero(~is_done)
            for climb in Climber(fit, rows.missing, seed, effort)(rows, positions):
                for site, x in all_of(climb.draws(np.arange(count))).items():
                    found[site][climb.rows - chunk.rows.start] = x[:, np.arange(n_draws) % count]
        yield chunk.rows, found

"""Each row's evidence, and its gap from the ELBO."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable
from scipy.special import logsumexp

from pm_vae._anneal.weights import Estimate
from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted, warn
from pm_vae._data.rows import Rows
from pm_vae._problem.chunks import even_size
from pm_vae._problem.new_rows import require_rows
from pm_vae._q.terms import Terms
from pm_vae._results import climbing, kernels
from pm_vae._results.climbing import FirstRung
from pm_vae._results.collect import Collector, all_of, by_row
from pm_vae._results.kernels import Query
from pm_vae._results.lengths import by_length, parts_of
from pm_vae._results.refinement import chunks
from pm_vae._variational.fit import Fit

# The higher rungs work harder in proportion as `n_samples` exceeds this.
USUAL_DRAWS = 1000
# Fewer weights cannot tell whether a row must climb.
_FEWEST_TO_JUDGE = 100
# A fit judges itself with the most of these draws that keep a score within so many numbers.
_DRAWS_FOR_A_SCORE = (10, 30, 100, 300, 1000)
_NUMBERS_FOR_A_SCORE = 2**23


def _weight_terms(terms: Terms) -> dict[str | None, Variable]:
    return {None: terms.log_weights, "elbo": terms.expectation(terms.log_weights_by_outcome)}


WEIGHTS = Query(_weight_terms)


def require_room_for_weights(n_rows: int, n_draws: int) -> None:
    """Importance weights are kept for a whole chunk of rows, and sorted for Pareto k."""
    require_memory({"rows by draws": (n_rows, n_draws)}, "Lower n_samples.", "The weights", 4)


def warn_if_unnormalized(fit: Fit) -> None:
    truncated = [site.name for site in fit.structure.locals if site.truncated]
    if truncated:
        warn(
            f"The transform of {quoted(truncated)} may cut off part of the prior, which PyMC does "
            "not renormalize. The evidence is then too low by a constant: log K! for an ordered "
            "variable with K exchangeable entries."
        )


class Evidence(NamedTuple):
    estimate: Estimate
    # Without the global terms.
    elbo: np.ndarray


def _from_q(fit: Fit, rows: Rows, n_draws: int, seed: int, chunk_size: int | None) -> Evidence:
    require_rows(fit.structure)
    warn_if_unnormalized(fit)
    require_room_for_weights(min(len(rows), chunk_size or 256), n_draws)
    first, elbo = FirstRung(fit, len(rows)), np.zeros(len(rows))
    for part, draws in kernels.run(fit, WEIGHTS, rows, n_draws, seed, chunk_size):
        for outputs in first.watching(part, draws):
            elbo[part] += outputs["elbo"].sum(axis=1, dtype="float64") / n_draws
    return Evidence(first.estimate, elbo)


def _climb(fit: Fit, rows: Rows, estimate: Estimate, n_draws: int, seed: int) -> None:
    effort = climbing.effort_for(fit, n_draws / USUAL_DRAWS)
    for _ in climbing.climbs(fit, rows, estimate, seed, effort):
        pass


def _evidence(
    fit: Fit, rows: Rows, n_draws: int, seed: int, chunk_size: int | None, climbs: bool
) -> Evidence:
    found = Evidence(Estimate.blank(len(rows)), np.zeros(len(rows)))
    count = max(n_draws, _FEWEST_TO_JUDGE) if climbs else n_draws
    for positions, own, some in parts_of(fit, rows):
        estimate, found.elbo[positions] = _from_q(own, some, count, seed, chunk_size)
        if climbs:
            _climb(own, some, estimate, n_draws, seed)
        found.estimate.put(positions, estimate)
    return found


def by_ladder(
    fit: Fit, rows: Rows, n_draws: int, seed: int, chunk_size: int | None = None
) -> Evidence:
    return _evidence(fit, rows, n_draws, seed, chunk_size, climbs=True)


def log_evidence(
    fit: Fit, rows: Rows, n_draws: int, seed: int, chunk_size: int | None, climbs: bool
) -> xr.Dataset:
    estimate, elbo = _evidence(fit, rows, n_draws, seed, chunk_size, climbs)
    columns = {
        "log_evidence": estimate.log_integral,
        "mcse": estimate.error,
        "pareto_k": estimate.pareto_k,
        "gap": estimate.log_integral - elbo,
        "reliable": estimate.is_reliable,
        "rung": estimate.rung,
    }
    return by_row(fit.structure, columns, rows).assign_attrs(n_samples=n_draws)


def held_out_score(fit: Fit, rows: Rows) -> float:
    """The mean of the rows' importance-weighted bounds, which a poor encoder hardly lowers.

    The draws are the same at each call, so that two states of a fit compare closely.
    """
    n_draws = 1
    if fit.structure.latents:
        affordable = _NUMBERS_FOR_A_SCORE // (len(rows) * fit.program.width)
        n_draws = max((x for x in _DRAWS_FOR_A_SCORE if x <= affordable), default=10)
    total, seed = 0.0, fit.settings.seed
    for _, own, some in parts_of(fit, rows):
        size = even_size(len(some), kernels.kernel(own, WEIGHTS, some.missing, n_draws).n_rows)
        for _, draws in kernels.run(own, WEIGHTS, some, n_draws, seed, size, refine=0):
            bounds = logsumexp(all_of(draws)[None], axis=1) - math.log(n_draws)
            total += bounds.sum(dtype="float64")
    return total / len(rows)


def gaps(fit: Fit, rows: Rows, n_draws: int, steps: int, seed: int) -> xr.Dataset:
    if not fit.structure.locals:
        raise ValueError("The model has no local variables, so there is no row's q to refine.")
    return by_length(fit, rows, lambda own, some: _gaps(own, some, n_draws, steps, seed))


def _gaps(fit: Fit, rows: Rows, n_draws: int, steps: int, seed: int) -> xr.Dataset:
    kernel = kernels.kernel(fit, WEIGHTS, rows.missing, n_draws)
    require_room_for_weights(min(len(rows), kernel.n_rows), 2 * n_draws)
    bounds, first = Collector(rows.dataset), FirstRung(fit, len(rows))
    for chunk in chunks(fit, rows, kernel.n_rows, seed, steps):
        both = (replace(chunk, offsets=[0 * x for x in chunk.offsets]), chunk)
        amortized, optimized = (all_of(kernel.draws(fit, x, n_draws, seed)) for x in both)
        elbo, refined = (x["elbo"].mean(axis=1, dtype="float64") for x in (amortized, optimized))
        first.judge(
            chunk.rows, np.where((refined > elbo)[:, None], optimized[None], amortized[None])
        )
        bounds[chunk.rows] = {"elbo": elbo, "refined_elbo": np.maximum(refined, elbo)}
    _climb(fit, rows, first.estimate, n_draws, seed)
    evidence, elbo, refined = first.estimate.log_integral, *bounds.arrays.values()
    columns = {
        "log_evidence": evidence,
        **bounds.arrays,
        "gap": evidence - elbo,
        "amortization_gap": refined - elbo,
        "approximation_gap": evidence - refined,
    }
    return by_row(fit.structure, columns, rows)

"""Each row's evidence, and its gap from the ELBO."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._anneal.weights import Estimate
from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted, warn
from pm_vae._data.rows import Rows
from pm_vae._problem.new_rows import require_rows
from pm_vae._q.terms import Terms
from pm_vae._results import climbing, kernels
from pm_vae._results.climbing import FirstRung
from pm_vae._results.collect import Collector, all_of, by_row
from pm_vae._results.kernels import Query
from pm_vae._results.refinement import chunks
from pm_vae._variational.fit import Fit

# The higher rungs work harder in proportion as `n_samples` exceeds this.
USUAL_DRAWS = 1000
# Fewer weights cannot tell whether a row must climb.
_FEWEST_TO_JUDGE = 100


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


def by_ladder(
    fit: Fit, rows: Rows, n_draws: int, seed: int, chunk_size: int | None = None
) -> Evidence:
    found = _from_q(fit, rows, max(n_draws, _FEWEST_TO_JUDGE), seed, chunk_size)
    _climb(fit, rows, found.estimate, n_draws, seed)
    return found


def log_evidence(
    fit: Fit, rows: Rows, n_draws: int, seed: int, chunk_size: int | None, climbs: bool
) -> xr.Dataset:
    estimate, elbo = (by_ladder if climbs else _from_q)(fit, rows, n_draws, seed, chunk_size)
    columns = {
        "log_evidence": estimate.log_integral,
        "mcse": estimate.error,
        "pareto_k": estimate.pareto_k,
        "gap": estimate.log_integral - elbo,
        "reliable": estimate.is_reliable,
        "rung": estimate.rung,
    }
    return by_row(fit.structure, columns, rows).assign_attrs(n_samples=n_draws)


def gaps(fit: Fit, rows: Rows, n_draws: int, steps: int, seed: int) -> xr.Dataset:
    if not fit.structure.locals:
        raise ValueError("The model has no local variables, so there is no row's q to refine.")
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

"""The ELBO of each row, its evidence by importance sampling, and the gap between them."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from scipy.special import logsumexp

from pm_vae._base import compat
from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted, warn
from pm_vae._data.rows import Rows
from pm_vae._problem.new_rows import require_rows
from pm_vae._q.terms import Terms, total
from pm_vae._results import kernels
from pm_vae._results.collect import Collector, all_of, by_row
from pm_vae._results.kernels import Query
from pm_vae._results.refinement import chunks
from pm_vae._variational.fit import Fit
from pm_vae._variational.objective import closed_forms
from pm_vae._variational.objectives import ELBO

# Above this Pareto k, importance sampling is unreliable (Vehtari and others 2024).
PARETO_K_LIMIT = 0.7
# Fewer draws leave too short a tail to estimate k from.
_FEWEST_FOR_K = 30
# With this many held-out rows, one draw of each leaves little noise beside the spread of the rows.
_ROWS_FOR_ONE_DRAW = 5000


def _elbo_terms(terms: Terms) -> dict[Any, Variable]:
    once = pt.atleast_2d(total(terms.global_likelihood.values()))
    outputs: dict[Any, Variable] = {"likelihood": terms.log_likelihood, "once": once}
    for q, kl in terms.kl.items():
        outputs[q] = (
            terms.expectation(kl.sum(axis=-1)) if q.site.per_row else pt.atleast_2d(kl.sum())
        )
    return outputs


def elbo(
    fit: Fit,
    rows: Rows,
    n_draws: int,
    seed: int,
    kl: str | None = None,
    chunk_size: int | None = None,
    refine: int | None = None,
) -> xr.Dataset:
    # An objective that samples even the global KL terms has asked for no closed form at all.
    kl = fit.settings.objective.sampling().global_kl if kl is None else kl
    query = Query(_elbo_terms, closed_forms(fit.program, ELBO(kl=kl).sampling()))
    means = kernels.means(fit, query, rows, n_draws, seed, chunk_size, refine)
    qs = sorted(fit.program.qs, key=lambda q: not q.site.per_row)
    kls = {f"kl_{q.site.name}": means[q] / (1 if q.site.per_row else fit.n_train) for q in qs}
    likelihood = means["likelihood"] + means["once"] / fit.n_train
    terms = {"elbo": likelihood - sum(kls.values()), "expected_log_likelihood": likelihood, **kls}
    return by_row(fit.structure, terms, rows)


def validation_score(fit: Fit, rows: Rows) -> float:
    """The ELBO per row of held-out rows, as the bare encoder gives it."""
    n_draws = 1 if len(rows) >= _ROWS_FOR_ONE_DRAW else 10
    return float(elbo(fit, rows, n_draws, fit.settings.seed, refine=0)["elbo"].to_numpy().mean())


def _weight_terms(terms: Terms) -> dict[Any, Variable]:
    return {"weight": terms.log_weights, "elbo": terms.expectation(terms.log_weights_by_outcome)}


WEIGHTS = Query(_weight_terms)


def log_mean_exp(log_weights: np.ndarray) -> np.ndarray:
    return logsumexp(log_weights.astype("float64"), axis=1) - math.log(log_weights.shape[1])


def require_room_for_weights(n_rows: int, n_draws: int) -> None:
    """Importance weights are kept for a whole chunk of rows, and sorted for Pareto k."""
    require_memory({"rows by draws": (n_rows, n_draws)}, "Lower n_samples.", "The weights", 4)


def _pareto_k(log_weights: np.ndarray, precision: float) -> np.ndarray:
    k = np.full(len(log_weights), np.nan)
    # Weights that differ by rounding alone have no tail: q is exact, which is the best case.
    spread, size = np.ptp(log_weights, axis=1), np.abs(log_weights).max(axis=1)
    is_flat = np.isfinite(spread) & (spread <= np.maximum(1e-3, 64 * precision * size))
    k[is_flat] = -np.inf
    usable = ~is_flat & np.isfinite(log_weights.max(axis=1))
    if log_weights.shape[1] >= _FEWEST_FOR_K and usable.any():
        # Discrete draws tie, which the Pareto fit cannot take; the offsets are far below any error.
        untied = log_weights[usable] + np.linspace(0, 1e-6, log_weights.shape[1])
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            k[usable] = compat.psis(untied - untied.max(axis=1, keepdims=True))[1]
    # No finite weight, or for ArviZ 1 a tail too heavy to fit, is the worst case.
    return np.where(np.isnan(k) & (log_weights.shape[1] >= _FEWEST_FOR_K), np.inf, k)


def warn_if_unnormalized(fit: Fit) -> None:
    truncated = [site.name for site in fit.structure.locals if site.truncated]
    if truncated:
        warn(
            f"The transform of {quoted(truncated)} may cut off part of the prior, which PyMC does "
            "not renormalize. The evidence is then too low by a constant: log K! for an ordered "
            "variable with K exchangeable entries."
        )


def log_evidence(
    fit: Fit, rows: Rows, n_draws: int, seed: int, chunk_size: int | None
) -> xr.Dataset:
    require_rows(fit.structure)
    warn_if_unnormalized(fit)
    require_room_for_weights(min(len(rows), chunk_size or 256), n_draws)
    result = Collector(rows.dataset)
    precision = float(np.finfo(fit.settings.dtype).eps)
    for part, draws in kernels.run(fit, WEIGHTS, rows, n_draws, seed, chunk_size):
        bound, parts = 0, []
        for outputs in draws:
            bound = bound + outputs["elbo"].sum(axis=1, dtype="float64") / n_draws
            parts.append({"weight": outputs["weight"]})
        log_weights = all_of(iter(parts))["weight"].astype("float64")
        evidence = log_mean_exp(log_weights)
        # The delta method: the relative error of the mean weight.
        spread = np.exp(log_weights - evidence[:, None]).std(axis=1)
        result[part] = {
            "log_evidence": evidence,
            "mcse": spread / math.sqrt(n_draws - 1) if n_draws > 1 else spread * np.nan,
            "pareto_k": _pareto_k(log_weights, precision),
            "gap": evidence - bound,
        }
    return by_row(fit.structure, result.arrays, rows).assign_attrs(n_samples=n_draws)


def gaps(fit: Fit, rows: Rows, n_draws: int, steps: int, seed: int) -> xr.Dataset:
    if not fit.structure.locals:
        raise ValueError("The model has no local variables, so there is no row's q to refine.")
    kernel = kernels.kernel(fit, WEIGHTS, rows.missing, n_draws)
    require_room_for_weights(min(len(rows), kernel.n_rows), 2 * n_draws)
    result = Collector(rows.dataset)
    for chunk in chunks(fit, rows, kernel.n_rows, seed, steps):
        both = (replace(chunk, offsets=[0 * x for x in chunk.offsets]), chunk)
        amortized, optimized = (all_of(kernel.draws(fit, x, n_draws, seed)) for x in both)
        elbo, best = (x["elbo"].mean(axis=1, dtype="float64") for x in (amortized, optimized))
        best = np.maximum(best, elbo)
        # Each estimate is too low on average, and most so for the worse proposal.
        evidence = np.maximum(*(log_mean_exp(x["weight"]) for x in (amortized, optimized)))
        result[chunk.rows] = {
            "log_evidence": evidence,
            "elbo": elbo,
            "refined_elbo": best,
            "gap": evidence - elbo,
            "amortization_gap": best - elbo,
            "approximation_gap": evidence - best,
        }
    return by_row(fit.structure, result.arrays, rows)

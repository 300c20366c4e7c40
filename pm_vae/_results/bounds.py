"""The ELBO of each row, and its evidence by importance sampling."""

import math
import warnings
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from scipy.special import logsumexp

from pm_vae import _compat
from pm_vae._q.terms import Terms, total
from pm_vae._results.evaluator import Query, Rows
from pm_vae._results.fitted import Collector, Fitted, all_of
from pm_vae._training.estimators import closed_forms
from pm_vae._training.objectives import ELBO
from pm_vae._validate import quoted

# Above this Pareto k, importance sampling is unreliable (Vehtari and others 2024).
PARETO_K_LIMIT = 0.7
# Fewer draws leave too short a tail to estimate k from.
_FEWEST_FOR_K = 25


def _elbo_terms(terms: Terms) -> dict[Any, Variable]:
    likelihood = terms.expectation(terms.zeros + total(terms.likelihood))
    outputs = {"likelihood": likelihood, "once": pt.atleast_2d(total(terms.global_likelihood))}
    outputs.update((f"kl_{name}", terms.expectation(kl)) for name, kl in terms.local_kl.items())
    outputs.update((f"kl_{name}", pt.atleast_2d(kl)) for name, kl in terms.global_kl.items())
    return outputs


def elbo(
    fitted: Fitted, rows: Rows, n_draws: int, seed: int, kl: str | None, chunk_size: int | None
) -> xr.Dataset:
    if kl is None:
        objective = fitted.settings.objective
        is_sampled = isinstance(objective, ELBO) and (
            objective.kl == "monte_carlo" or objective.stl
        )
        kl = "monte_carlo" if is_sampled else "auto"
    query = Query(_elbo_terms, closed_forms(fitted.program, ELBO(kl=kl)))
    kls = fitted.means(query, rows, n_draws, seed, chunk_size)
    for site in fitted.structure.globals:
        kls[f"kl_{site.name}"] /= fitted.n_train
    likelihood = kls.pop("likelihood") + kls.pop("once") / fitted.n_train
    terms = {"elbo": likelihood - sum(kls.values()), "expected_log_likelihood": likelihood, **kls}
    dims = [fitted.structure.row_dim]
    return fitted.label({name: (dims, x) for name, x in terms.items()}, rows.dataset.index)


def _weight_terms(terms: Terms) -> dict[Any, Variable]:
    return {"weight": terms.marginal_log_weights, "elbo": terms.expectation(terms.log_weights)}


WEIGHTS = Query(_weight_terms)


def log_mean_exp(log_weights: np.ndarray) -> np.ndarray:
    return logsumexp(log_weights.astype("float64"), axis=1) - math.log(log_weights.shape[1])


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
            k[usable] = _compat.pareto_k(untied - untied.max(axis=1, keepdims=True))
    return k


def warn_if_unnormalized(fitted: Fitted) -> None:
    truncated = [site.name for site in fitted.structure.locals if site.truncated]
    if truncated:
        warnings.warn(
            f"The transform of {quoted(truncated)} may cut off part of the prior, which PyMC does "
            "not renormalize. The evidence is then too low by a constant: log K! for an ordered "
            "variable with K exchangeable entries.",
            stacklevel=4,
        )


def log_evidence(
    fitted: Fitted, rows: Rows, n_draws: int, seed: int, chunk_size: int | None
) -> xr.Dataset:
    warn_if_unnormalized(fitted)
    result = Collector(len(rows))
    precision = float(np.finfo(fitted.evaluator.runner.dtype).eps)
    for part, draws in fitted.run(WEIGHTS, rows, n_draws, seed, chunk_size):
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
    dims = [fitted.structure.row_dim]
    dataset = fitted.label({n: (dims, x) for n, x in result.arrays.items()}, rows.dataset.index)
    return dataset.assign_attrs(n_samples=n_draws)

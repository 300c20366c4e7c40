"""Optimizing each row's q on its own, starting from the encoder's answer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae import _noise
from pm_vae._q.terms import Terms
from pm_vae._results.bounds import WEIGHTS, log_mean_exp
from pm_vae._results.evaluator import Chunk, Kernel, Outputs, Query, Rows
from pm_vae._results.fitted import Collector, Fitted, all_of, mean_of
from pm_vae._training.estimators import elbo_of_rows
from pm_vae._training.optimizer import Cycle

_DRAWS_PER_STEP = 10
_RATE = 0.1


def _slopes(terms: Terms) -> dict[Any, Variable]:
    offsets = [offset for group in terms.offsets.values() for offset in group]
    _, surrogate = elbo_of_rows(terms)
    slopes = pytensor.grad(surrogate.sum(), offsets, disconnected_inputs="ignore")
    return {i: slope[:, None] for i, slope in enumerate(slopes)}


def _optimize(
    fitted: Fitted, kernel: Kernel, chunk: Chunk, steps: int, seed: int
) -> list[np.ndarray]:
    """Adam on the offsets. It works element by element, so the rows do not affect each other."""
    dtype = fitted.evaluator.runner.dtype
    offsets = [np.zeros((kernel.n_rows, *var.type.shape[1:]), dtype) for var in kernel.offsets]
    moments = [(np.zeros_like(x), np.zeros_like(x)) for x in offsets]
    seed = int(_noise.key(seed, "refine")[0])
    chunk = Chunk(slice(0, kernel.n_rows), chunk.values, _noise.key(chunk.keys, "refine"))
    for step, factor in enumerate(Cycle(0, steps).factors(np.arange(steps)), start=1):
        slopes = mean_of(
            fitted.evaluator.draws(
                kernel, fitted.weights, chunk, _DRAWS_PER_STEP, seed, group=step, offsets=offsets
            )
        )
        rate = _RATE * factor * np.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        for i, (mean, square) in enumerate(moments):
            slope = np.nan_to_num(slopes[i], posinf=0, neginf=0)
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope**2 - square)
            offsets[i] = (offsets[i] + rate * mean / (np.sqrt(square) + 1e-8)).astype(dtype)
    return offsets


def refined(
    fitted: Fitted, query: Query, rows: Rows, n_draws: int, steps: int, seed: int
) -> Iterator[tuple[slice, Iterator[Outputs], Iterator[Outputs]]]:
    """For each chunk of rows, a query's draws from the encoder's q and from the optimized q."""
    if not fitted.structure.locals:
        raise ValueError("The model has no local variables, so there is no row's q to refine.")
    evaluator = fitted.evaluator
    slopes = Query(_slopes, offsets=True)
    stepper = evaluator.kernel(
        slopes, rows.missing, _DRAWS_PER_STEP, shared_globals=True, chunk_size=64, fewest_draws=2
    )
    query = Query(query.outputs, query.closed_form, query.enumerate, offsets=True)
    kernel = evaluator.kernel(query, rows.missing, n_draws, chunk_size=stepper.n_rows)
    for chunk in evaluator.chunks(rows, kernel.n_rows, seed):
        offsets = _optimize(fitted, stepper, chunk, steps, seed)
        before, after = (
            evaluator.draws(kernel, fitted.weights, chunk, n_draws, seed, offsets=x)
            for x in ([np.zeros_like(x) for x in offsets], offsets)
        )
        yield chunk.rows, before, after


def gaps(fitted: Fitted, rows: Rows, n_draws: int, steps: int, seed: int) -> xr.Dataset:
    result = Collector(len(rows))
    for part, before, after in refined(fitted, WEIGHTS, rows, n_draws, steps, seed):
        amortized, optimized = all_of(before), all_of(after)
        elbo, best = (x["elbo"].mean(axis=1, dtype="float64") for x in (amortized, optimized))
        best = np.maximum(best, elbo)
        # Each estimate is too low on average, and most so for the worse proposal.
        evidence = np.maximum(*(log_mean_exp(x["weight"]) for x in (amortized, optimized)))
        result[part] = {
            "log_evidence": evidence,
            "elbo": elbo,
            "refined_elbo": best,
            "gap": evidence - elbo,
            "amortization_gap": best - elbo,
            "approximation_gap": evidence - best,
        }
    dims = [fitted.structure.row_dim]
    return fitted.label({n: (dims, x) for n, x in result.arrays.items()}, rows.dataset.index)

"""Optimizing each row's q on its own, starting from the encoder's answer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr

from pm_vae import _noise
from pm_vae._data.rows import Rows
from pm_vae._fit import Fit
from pm_vae._graph.walk import leaves
from pm_vae._model.structure import Input
from pm_vae._q.draws import Plan, draw
from pm_vae._q.terms import Terms, total
from pm_vae._results import kernels
from pm_vae._results.bounds import WEIGHTS, log_mean_exp, require_room_for_weights
from pm_vae._results.collect import Collector, Outputs, all_of, by_row
from pm_vae._results.kernels import Chunk, Query
from pm_vae._runners.base import StepGraph
from pm_vae._training.objectives import elbo_of_rows
from pm_vae._training.optimizer import Cycle

_DRAWS_PER_STEP, _STEPS_PER_CALL = 10, 25
_RATE = 0.1


class _Refiner:
    """Adam on offsets to each row's q. It works entry by entry, so rows stay independent."""

    def __init__(self, fit: Fit, missing: frozenset[Input]) -> None:
        program, runner = fit.program, fit.runner
        self.n_rows = n_rows = int(np.clip(2**22 // (_DRAWS_PER_STEP * program.width), 2, 64))
        offsets = {
            q: [
                pytensor.shared(np.zeros((n_rows, *x.type.shape[1:])), shape=x.type.shape)
                for x in q.slots
            ]
            for q in program.local_qs
        }
        draws = draw(program, Plan(n_rows, _DRAWS_PER_STEP, missing), offsets)
        terms, moved = Terms(draws), [x for group in offsets.values() for x in group]
        loss = -elbo_of_rows(terms, total(terms.local_kl.values())).surrogate.sum()  # type: ignore[union-attr]
        slopes = pytensor.grad(loss, moved, disconnected_inputs="ignore")
        slopes = [pt.switch(pt.isnan(x) | pt.isinf(x), 0.0, x) for x in slopes]
        rate = pt.dscalar("rate")
        updates = pm.adam(slopes, moved, learning_rate=rate, beta2=0.99)

        used = set(leaves(updates.values()))
        self.noise = [item for item in draws.noise if item.variable in used]
        self.data = {item: var for item, var in draws.inputs.items() if var in used}
        changing = list(dict.fromkeys([*moved, *updates]))
        self.start, self.n_offsets = [var.get_value() for var in changing], len(moved)
        # The weights and the rows ride along in the state, unchanged.
        fixed = [*(p.variable for p in program.parameters), *self.data.values()]
        new_state = [*(updates[var].astype(var.dtype) for var in changing), *fixed]
        feed = [rate, *(item.variable for item in self.noise)]
        graph = StepGraph(changing + fixed, new_state, rate[None], feed, {}, [])
        self.loop = cache(lambda precision: runner.at(precision).loop(graph))

    def __call__(self, fit: Fit, chunk: Chunk, steps: int, seed: int) -> list[Any]:
        state = [*self.start, *fit.weights.values(), *(chunk.values[item] for item in self.data)]
        loop = self.loop(max(fit.runner.precision, chunk.precision))
        row_keys, seed = _noise.key(chunk.keys, "refine"), int(_noise.key(seed, "refine")[0])
        for first in range(0, steps, _STEPS_PER_CALL):
            block = first + np.arange(_STEPS_PER_CALL)
            numbers = (block[:, None, None] + 1) * _DRAWS_PER_STEP + np.arange(_DRAWS_PER_STEP)
            keys = {
                True: _noise.key(row_keys[:, None], numbers).reshape(len(block), -1),
                False: _noise.key(seed, "global", block[:, None] + 1),
            }
            rates = _RATE * Cycle(0, steps).factors(block)
            feed = loop.stage([rates, *(item.draw(keys[item.per_row]) for item in self.noise)])
            state = loop(state, feed, 0, min(len(block), steps - first))[0]
        return [np.asarray(x) for x in state[: self.n_offsets]]


def refined(
    fit: Fit, query: Query, rows: Rows, n_draws: int, steps: int, seed: int
) -> Iterator[tuple[slice, Iterator[Outputs], Iterator[Outputs]]]:
    """For each chunk of rows, a query's draws from the encoder's q and from the optimized q."""
    if not fit.structure.locals:
        raise ValueError("The model has no local variables, so there is no row's q to refine.")
    refiner = fit.compiled((_Refiner, rows.missing), lambda: _Refiner(fit, rows.missing))
    query = replace(query, offsets=True)
    kernel = kernels.kernel(fit, query, rows.missing, n_draws, chunk_size=refiner.n_rows)
    for chunk in kernels.chunks(fit, rows, kernel.n_rows, seed):
        offsets = refiner(fit, chunk, steps, seed)
        before, after = (
            kernel.draws(fit, chunk, n_draws, seed, offsets=x)
            for x in ([np.zeros_like(x) for x in offsets], offsets)
        )
        yield chunk.rows, before, after


def gaps(fit: Fit, rows: Rows, n_draws: int, steps: int, seed: int) -> xr.Dataset:
    require_room_for_weights(min(len(rows), 64), 2 * n_draws)
    result = Collector(len(rows))
    for part, before, after in refined(fit, WEIGHTS, rows, n_draws, steps, seed):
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
    return by_row(fit.structure, result.arrays, rows)

"""Optimizing each row's q on its own, starting from the encoder's answer."""

from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._graph.walk import leaves
from pm_vae._integrate.newton import diagonal
from pm_vae._model.structure import Input
from pm_vae._problem.chunks import Chunk, Chunker
from pm_vae._q.draws import Plan, draw
from pm_vae._q.terms import Terms, total
from pm_vae._runners.base import Loop, StepGraph
from pm_vae._variational.fit import Fit
from pm_vae._variational.objectives import elbo_of_rows
from pm_vae._variational.schedule import Cycle

_DRAWS_PER_STEP = 10
_STEPS_PER_CALL = 25
_RATE = 0.1


def _updates(
    offset: Variable,
    slope: Variable,
    rate: Variable,
    least: Variable | float,
    most: Variable | float,
) -> dict[Variable, Variable]:
    """Adam, with a gain for each entry that grows while its steps go downhill (delta-bar-delta)."""
    slope = pt.switch(pt.isnan(slope) | pt.isinf(slope), 0.0, slope)
    gain = pytensor.shared(np.ones_like(offset.get_value()), shape=offset.type.shape)
    updates = pm.adam(
        [slope], [offset], learning_rate=rate * gain, beta1=0.8, beta2=0.95, epsilon=1e-18
    )
    is_downhill = slope * (updates[offset] - offset) < 0
    return {**updates, gain: pt.clip(gain * pt.switch(is_downhill, 1.15, 0.5), least, most)}


class Refiner:
    """Optimizes offsets to each row's q. It works entry by entry, so rows stay independent."""

    def __init__(self, fit: Fit, missing: frozenset[Input]) -> None:
        program, runner = fit.program, fit.runner
        self.n_rows = n_rows = int(np.clip(2**18 // (_DRAWS_PER_STEP * program.width), 2, 64))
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
        slopes = dict(zip(moved, pytensor.grad(loss, moved, disconnected_inputs="ignore")))
        rate, updates = pt.dscalar("rate"), dict[Variable, Variable]()
        for q, group in offsets.items():
            for i, (constraint, offset) in enumerate(zip(q.family.constraints, group)):
                least, most = 1.0, 10.0
                if constraint == "location":
                    # It must be able to go far, and then as finely as its new scale asks.
                    growth = group[i + 1]
                    least = pt.exp(growth if growth.ndim == offset.ndim else diagonal(growth))
                    most = 1e6 * pt.maximum(least, 1)
                if q.is_exact:
                    updates[offset] = offset
                else:
                    updates |= _updates(offset, slopes[offset], rate, least, most)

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

    def __call__(
        self,
        fit: Fit,
        chunk: Chunk,
        places: np.ndarray,
        steps: int,
        seed: int,
    ) -> list[np.ndarray]:
        """Offsets for each row of a chunk, which are zero except at `places`."""
        loop = self.loop(max(fit.runner.precision, chunk.precision))
        chunker = Chunker(fit.structure, fit.program.scaling, self.n_rows)
        offsets = [np.zeros((len(chunk.keys), *x.shape[1:])) for x in self.start[: self.n_offsets]]
        for first in range(0, len(places), self.n_rows):
            own = places[first : first + self.n_rows]
            part = chunker.part_of(chunk, own)
            state = [*self.start, *fit.weights.values(), *(part.values[item] for item in self.data)]
            for whole, found in zip(offsets, self._run(loop, state, part.keys, steps, seed)):
                whole[own] = np.asarray(found)[: len(own)]
        return offsets

    def _run(
        self, loop: Loop, state: list[Any], row_keys: np.ndarray, steps: int, seed: int
    ) -> list[Any]:
        row_keys, seed = hashed.key(row_keys, "refine"), int(hashed.key(seed, "refine")[0])
        for first in range(0, steps, _STEPS_PER_CALL):
            block = first + np.arange(_STEPS_PER_CALL)
            numbers = (block[:, None, None] + 1) * _DRAWS_PER_STEP + np.arange(_DRAWS_PER_STEP)
            keys = {
                True: hashed.key(row_keys[:, None], numbers).reshape(len(block), -1),
                False: hashed.key(seed, "global", block[:, None] + 1),
            }
            rates = _RATE * Cycle(0, steps).factors(block)
            feed = loop.stage([rates, *(item.draw(keys[item.per_row]) for item in self.noise)])
            state = loop(state, feed, 0, min(len(block), steps - first))[0]
        return state

"""Each row's local variables as a Markov chain that follows the draws of a calibrated fit.

At each global draw a row chooses by importance weight among fresh points and the one that it has
(iterated sampling importance resampling). Its points are standardized by a Gaussian that is solved
for anew, so they move with the global variables.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pm_vae._base import hashed
from pm_vae._data.rows import Rows
from pm_vae._graph.precision import Precision
from pm_vae._integrate.anchors import cold_anchors
from pm_vae._integrate.integrand import Integrand, continuous, heavy_tailed, n_outcomes
from pm_vae._model.structure import Input
from pm_vae._problem.scope import Value
from pm_vae._q.joint import bind, size_of
from pm_vae._results.chunks import Chunk, chunks, even_size
from pm_vae._results.collect import Outputs
from pm_vae._runners.base import StepGraph
from pm_vae._variational.fit import Fit

_STEPS_PER_CALL = 20
# Numbers for one draw of all rows. With more rows the global draws are close together, so a row's
# last point stays good and fewer new ones are needed.
_WORK = 2**17


class _Chain:
    def __init__(self, fit: Fit, missing: frozenset[Input], n_rows: int, n_fresh: int) -> None:
        self.model = model = Integrand(fit.program, missing, n_rows, ())
        self.n_fresh, size, rows = n_fresh, model.size, np.arange(n_rows)
        anchors = model.anchors()
        held, fresh = (pt.tensor(shape=(n_rows, count, size)) for count in (1, n_fresh))
        pick, scope = pt.tensor(shape=(n_rows,)), model.scope.branch()
        uniform, following = pt.concatenate([held, fresh], axis=1), []
        if model.joint:
            solution = model.solve(anchors)
            noise, spread = heavy_tailed(uniform, 0.2 / size, 1.0)
            points = model.points(solution, noise)
            weights = model.log_joint(solution, points) + pt.log(spread).sum(axis=2)[:, None]
        else:
            weights = model.log_joint(None, None)
        flat = weights.reshape((n_rows, -1))
        edges = pt.cumsum(pt.exp(flat - flat.max(axis=1, keepdims=True)), axis=1)
        chosen = (edges < pick[:, None] * edges[:, -1:]).sum(axis=1)
        outcome, point = chosen // weights.shape[2], chosen % weights.shape[2]
        for site in (site for site in fit.structure.locals if site.discrete):
            listed = scope.values[site.value].tensor.reshape((n_rows, -1, *site.shape))
            scope.values[site.value] = Value(listed[rows, outcome], 1)
        if model.joint:
            following = [uniform[rows, point][:, None], solution.mean, solution.chol]
            for q, columns in model.joint.parts:
                base = points[rows, outcome, point][:, columns].reshape((-1, *q.shape))
                bind(scope, q, Value(base, 1))
        values = [scope.values[site.value].tensor.ravel() for site in fit.structure.locals]
        length = n_rows * sum(site.size for site in fit.structure.locals)
        found = pt.specify_shape(pt.concatenate(values), (length,))
        # The weights and the rows ride along in the state, unchanged.
        self.inputs = fit.structure.model_inputs
        fixed = [*(p.variable for p in model.fixed), *map(model.data.get, self.inputs)]
        state = [held, *anchors] * bool(model.joint) + fixed
        feed = [pick, fresh, model.theta]
        graph = StepGraph(state, following + fixed, found, feed, {}, [])
        self.loop = fit.runner.alone().at(Precision.DOUBLE).loop(graph)

    def run(
        self, fit: Fit, chunk: Chunk, means: np.ndarray, thetas: np.ndarray
    ) -> Iterator[Outputs]:
        model, n_rows, weights = self.model, self.model.n_rows, fit.weights
        state: list[Any] = [np.full((n_rows, 1, model.size), 0.5)] * bool(model.joint)
        state += cold_anchors(means, n_rows, model.n_outcomes)
        state += [*(weights[p.name] for p in model.fixed), *map(chunk.values.get, self.inputs)]
        # The first call warms the chain up.
        for first in range(-_STEPS_PER_CALL, len(thetas), _STEPS_PER_CALL):
            numbers = np.arange(first, first + _STEPS_PER_CALL)
            keys = hashed.key(chunk.keys, "conditional", numbers[:, None] + _STEPS_PER_CALL)
            uniform = hashed.uniform(keys, 1 + self.n_fresh * model.size)
            fresh = uniform[..., 1:].reshape(*keys.shape, self.n_fresh, model.size)
            feed = self.loop.stage([uniform[..., 0], fresh, thetas[numbers % len(thetas)]])
            state, found, _ = self.loop(state, feed, 0, min(len(numbers), len(thetas) - first))
            if first < 0:
                continue
            outputs, start = {}, 0
            for site in fit.structure.locals:
                part = found[:, start : (start := start + n_rows * site.size)]
                values = part.reshape(-1, n_rows, *site.shape)[:, : len(chunk)]
                outputs[site] = np.swapaxes(values, 0, 1).astype(site.value.dtype, copy=False)
            yield outputs


def run(
    fit: Fit, rows: Rows, means: np.ndarray, thetas: np.ndarray, seed: int
) -> Iterator[tuple[slice, Iterator[Outputs]]]:
    """For each chunk of rows, each local variable by (row, draw), a few draws at a time."""
    program, size = fit.program, size_of(continuous(fit.program))
    width = program.row_width * n_outcomes(program)
    n_fresh = max(4 * size, min(_WORK // (fit.n_train * width), int(16 * math.sqrt(size))))
    n_rows = even_size(fit.n_train, 2**16 // (width * (n_fresh + 1)))
    key = (rows.missing, n_rows, n_fresh)
    chain = fit.compiled((_Chain, *key), lambda: _Chain(fit, *key))
    for chunk in chunks(fit, rows, n_rows, seed, 0):
        yield chunk.rows, chain.run(fit, chunk, means[chunk.rows], thetas)

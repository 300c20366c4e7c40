"""Draws of the local variables from their posterior, given each draw of a calibrated fit.

A row follows the global draws as a Markov chain. At each it chooses by importance weight among
fresh points and the one that it has (iterated sampling importance resampling). Its points are
standardized, so they move with the global variables.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae import _noise
from pm_vae._data.rows import Rows
from pm_vae._fit import Fit
from pm_vae._graph.precision import Precision
from pm_vae._model.structure import Input
from pm_vae._q.integrand import Integrand, continuous, heavy_tailed, n_outcomes
from pm_vae._q.joint import bind, size_of
from pm_vae._q.scope import Value
from pm_vae._q.start import unconstrained
from pm_vae._q.terms import Terms
from pm_vae._results import kernels
from pm_vae._results.chunks import Chunk, chunks, even_size
from pm_vae._results.collect import Outputs
from pm_vae._results.forward import Forward
from pm_vae._results.kernels import Query
from pm_vae._runners.base import StepGraph

_STEPS_PER_CALL = 20
# Numbers for one draw of all rows. With more rows the global draws are close together, so a row's
# last point stays good and fewer new ones are needed.
_WORK = 2**17
# Below this mean squared move, in a row's own standard deviations, its proposal stays put.
_STILL = 0.02


def _unconstrained(terms: Terms) -> dict[Any, Variable]:
    values = [unconstrained(site, site.value) for site in continuous(terms.program)]
    flat = [x.reshape((terms.structure.n_rows, -1)) for x in values]
    return {None: terms.draws.arrange(terms.scope.fill_one(pt.concatenate(flat, axis=1)))[:, :, 0]}


def first_means(fit: Fit, rows: Rows, seed: int) -> np.ndarray:
    """Where each row's search begins. Behind a deep network, only the encoder can tell."""
    size = size_of(continuous(fit.program))
    if not (fit.structure.has_deep_network and fit.state.step and size):
        return np.broadcast_to(np.nan, (len(rows), size))
    return kernels.means(fit, Query(_unconstrained, enumerate=False), rows, 10, seed)[None]


def cold_anchors(means: np.ndarray, n_rows: int, outcomes: int) -> list[np.ndarray]:
    size = means.shape[1]
    mean = np.repeat(means[np.arange(n_rows) % len(means)], outcomes, axis=0)
    return [mean, np.full((len(mean), size, size), np.nan)] if size else []


class _Chain:
    def __init__(self, fit: Fit, missing: frozenset[Input], n_rows: int, n_fresh: int) -> None:
        self.model = model = Integrand(fit.program, missing, n_rows, ())
        self.n_fresh, size, rows = n_fresh, model.size, np.arange(n_rows)
        anchors, stay = model.anchors(), pt.dscalar()
        held, fresh = (pt.tensor(shape=(n_rows, count, size)) for count in (1, n_fresh))
        pick, scope = pt.tensor(shape=(n_rows,)), model.scope.branch()
        uniform, moved, following = pt.concatenate([held, fresh], axis=1), pt.constant(0.0), []
        if model.joint:
            solution = model.solve(anchors, skip=stay)
            noise, spread = heavy_tailed(uniform, 0.2 / size, 1.0)
            points = model.points(solution, noise)
            weights = model.log_joint(solution, points) + pt.log(spread).sum(axis=2)[:, None]
            variance = (solution.chol**2).sum(axis=2)
            moved = ((solution.mean - anchors[0]) ** 2 / variance).mean()
            moved += (pt.log(variance / (anchors[1] ** 2).sum(axis=2)) ** 2).mean() / 4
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
        length = 1 + n_rows * sum(site.size for site in fit.structure.locals)
        found = pt.specify_shape(pt.concatenate([moved[None], *values]), (length,))
        # The weights and the rows ride along in the state, unchanged.
        self.inputs = fit.structure.model_inputs
        fixed = [*(p.variable for p in model.fixed), *map(model.data.get, self.inputs)]
        state = [held, *anchors] * bool(model.joint) + fixed
        feed = [pick, fresh, stay, model.theta]
        graph = StepGraph(state, following + fixed, found, feed, {}, [])
        self.loop = fit.runner.alone().at(Precision.DOUBLE).loop(graph)

    def run(
        self, fit: Fit, chunk: Chunk, means: np.ndarray, thetas: np.ndarray
    ) -> Iterator[Outputs]:
        model, n_rows, weights = self.model, self.model.n_rows, fit.weights
        state: list[Any] = [np.full((n_rows, 1, model.size), 0.5)] * bool(model.joint)
        state += cold_anchors(means, n_rows, model.n_outcomes)
        state += [*(weights[p.name] for p in model.fixed), *map(chunk.values.get, self.inputs)]
        stay = np.zeros(_STEPS_PER_CALL)
        # The first call warms the chain up.
        for first in range(-_STEPS_PER_CALL, len(thetas), _STEPS_PER_CALL):
            numbers = np.arange(first, first + _STEPS_PER_CALL)
            keys = _noise.key(chunk.keys, "conditional", numbers[:, None] + _STEPS_PER_CALL)
            uniform = _noise.uniform(keys, 1 + self.n_fresh * model.size)
            fresh = uniform[..., 1:].reshape(*keys.shape, self.n_fresh, model.size)
            feed = self.loop.stage([uniform[..., 0], fresh, stay, thetas[numbers % len(thetas)]])
            state, found, _ = self.loop(state, feed, 0, min(len(numbers), len(thetas) - first))
            if first < 0:
                stay = stay + (found[1:, 0].mean() < _STILL)
                continue
            outputs, start = {}, 1
            for site in fit.structure.locals:
                part = found[:, start : (start := start + n_rows * site.size)]
                values = part.reshape(-1, n_rows, *site.shape)[:, : len(chunk)]
                outputs[site] = np.swapaxes(values, 0, 1).astype(site.value.dtype, copy=False)
            yield outputs


def local_draws(
    fit: Fit, rows: Rows, n_draws: int, seed: int
) -> Iterator[tuple[slice, Iterator[Outputs]]]:
    """For each chunk of rows, each local variable by (row, draw), a few draws at a time."""
    program, size = fit.program, size_of(continuous(fit.program))
    width = program.row_width * n_outcomes(program)
    n_fresh = int(np.clip(_WORK // (fit.n_train * width), 2 * size, 32 * math.sqrt(size)))
    n_fresh = max(n_fresh, 2 * size)
    n_rows = even_size(fit.n_train, 2**16 // (width * (n_fresh + 1)))
    key = (rows.missing, n_rows, n_fresh)
    chain = fit.compiled((_Chain, *key), lambda: _Chain(fit, *key))
    thetas, means = Forward(fit, seed).calibrated(n_draws), first_means(fit, rows, seed)
    for chunk in chunks(fit, rows, n_rows, seed, 0, drawn=True):
        yield chunk.rows, chain.run(fit, chunk, means[chunk.rows], thetas)

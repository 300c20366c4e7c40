"""Draws of the local variables from their posterior, given each draw of a calibrated fit.

With many rows the global draws lie close together, and a row's posterior moves with them in a
straight line. Its draws are then made once, by importance resampling, and moved along that line.
Where that does not hold, each row follows the global draws as a Markov chain.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from pm_vae._base import hashed
from pm_vae._data.rows import Rows
from pm_vae._graph.precision import Precision
from pm_vae._integrate import chains
from pm_vae._integrate.anchors import cold_anchors, first_means
from pm_vae._integrate.integrand import Integrand, continuous, heavy_tailed, n_outcomes
from pm_vae._model.structure import Input
from pm_vae._q.joint import size_of
from pm_vae._results import symbolic
from pm_vae._results.chunks import Chunk, chunks, even_size
from pm_vae._results.collect import Outputs
from pm_vae._results.forward import Forward
from pm_vae._variational.fit import Fit

_POINTS = 50
# Lines pay from this many numbers in the training rows on, and up to this many global values.
_MANY, _MOST_VALUES = 2**12, 200
# How far the rows' means and log sds may bend away from a line, in their own sds.
_MOST_BEND = 0.05


class _Lines:
    def __init__(self, fit: Fit, missing: frozenset[Input], n_rows: int) -> None:
        self.model = model = Integrand(fit.program, missing, n_rows, ())
        uniform, anchors = pt.tensor(shape=(n_rows, _POINTS, model.size)), model.anchors()
        solution = model.solve(anchors, skip := pt.dscalar())
        noise, spread = heavy_tailed(uniform, 0.2 / model.size, 1.0)
        points = model.points(solution, noise)
        weights = model.log_joint(solution, points)[:, 0] + pt.log(spread).sum(axis=2)
        inputs = [model.theta, skip, uniform, *anchors, *(p.variable for p in model.fixed)]
        inputs += map(model.data.get, fit.structure.model_inputs)
        self.runner = fit.runner.alone().at(Precision.DOUBLE)
        self.function = self.runner.function(inputs, [points[:, 0], weights, *solution[:2]])

    def draws(
        self, fit: Fit, chunk: Chunk, means: np.ndarray, noise: np.ndarray
    ) -> np.ndarray | None:
        """By (row, draw, value), for global draws in the units of the fit's basis. None if bent."""
        model, centre, basis = self.model, symbolic.mean(fit), fit.program.form.basis
        assert basis is not None
        fixed = [fit.weights[p.name] for p in model.fixed]
        fixed = self.runner.place(fixed + [chunk.values[x] for x in fit.structure.model_inputs])
        anchors = cold_anchors(means, model.n_rows, 1)

        def call(theta: np.ndarray, skip: bool, number: int) -> list[Any]:
            uniform = hashed.uniform(hashed.key(chunk.keys, "line", number), _POINTS * model.size)
            uniform = uniform.reshape(model.n_rows, _POINTS, model.size)
            return self.function([theta, np.array(skip * 1.0), uniform, *anchors, *fixed])

        def moments(results: list[Any]) -> np.ndarray:
            points, weights = np.asarray(results[0]), special.softmax(results[1], axis=1)[..., None]
            mean = (weights * points).sum(axis=1)
            return np.array(
                [mean, np.log((weights * (points - mean[:, None]) ** 2).sum(axis=1)) / 2]
            )

        anchors = call(centre, False, 0)[2:]
        middle = moments(call(centre, False, 0))
        up, down = (
            np.array([moments(x) for x in [call(centre + move, False, 0) for move in moves]])
            for moves in (basis.T, -basis.T)
        )
        units = np.array([np.exp(middle[1]), np.ones_like(middle[1])])
        bend = np.linalg.norm((up + down - 2 * middle) / 2 / units, axis=0)
        if not np.quantile(bend[:, : len(chunk)], 0.99) < _MOST_BEND:
            return None
        count = math.ceil(max(len(noise), 500) * math.sqrt(model.size) / _POINTS)
        pool = [call(centre, True, number) for number in range(count)]
        points, weights = (np.concatenate([x[i] for x in pool], axis=1) for i in (0, 1))
        edges = np.cumsum(np.exp(weights - weights.max(axis=1, keepdims=True)), axis=1)
        offset = hashed.uniform(hashed.key(chunk.keys, "resample"), 1)
        ends = (edges / edges[:, -1:] * len(noise) + offset).astype(int)
        chosen = np.repeat(points.reshape(-1, model.size), np.diff(ends, prepend=0).ravel(), axis=0)
        chosen = chosen.reshape(model.n_rows, len(noise), model.size)
        shift, widen = (noise @ np.moveaxis(x, 0, 1) for x in np.moveaxis(up - down, 1, 0) / 2)
        return (chosen + shift + np.expm1(widen) * (chosen - middle[0, :, None]))[: len(chunk)]


def local_draws(
    fit: Fit, rows: Rows, n_draws: int, seed: int
) -> Iterator[tuple[slice, Iterator[Outputs]]]:
    """For each chunk of rows, each local variable by (row, draw), a few draws at a time."""
    program, sites, forward = fit.program, continuous(fit.program), Forward(fit, seed)
    means, noise = first_means(fit, rows, seed), forward.calibrated_noise(np.arange(n_draws))
    thetas = forward.calibrated(np.arange(n_draws))
    is_plain = n_outcomes(program) == 1 and not any(x.transform or x.completes for x in sites)
    if not (
        is_plain and 0 < noise.shape[1] <= _MOST_VALUES and fit.n_train * program.row_width > _MANY
    ):
        yield from chains.run(fit, rows, means, thetas, seed)
        return
    most = min(2**18 // (program.row_width * _POINTS), 2**21 // (n_draws * size_of(sites)))
    key = (rows.missing, even_size(fit.n_train, most))
    lines = fit.compiled((_Lines, *key), lambda: _Lines(fit, *key))
    for chunk in chunks(fit, rows, key[1], seed, 0):
        first, found = chunk.rows.start, lines.draws(fit, chunk, means[chunk.rows], noise)
        if found is None:
            rest = rows.select(np.arange(first, len(rows)))
            for part, draws in chains.run(fit, rest, means[first:], thetas, seed):
                yield slice(first + part.start, first + part.stop), draws
            return
        parts = np.split(found, np.cumsum([site.size for site in sites]), axis=2)
        yield (
            chunk.rows,
            iter([{s: x.reshape(*x.shape[:2], *s.shape) for s, x in zip(sites, parts)}]),
        )

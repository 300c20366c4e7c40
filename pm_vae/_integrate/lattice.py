"""The log posterior of the global values, with each row's local variables integrated out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt

from pm_vae._base import hashed
from pm_vae._base.limits import require_memory
from pm_vae._data.rows import Rows
from pm_vae._graph.precision import Precision
from pm_vae._graph.stable import logsumexp
from pm_vae._integrate.anchors import cold_anchors, first_means
from pm_vae._integrate.integrand import Integrand, continuous, heavy_tailed, n_outcomes
from pm_vae._model.parameters import Parameter
from pm_vae._q.joint import size_of
from pm_vae._results.chunks import Chunk, chunks, even_size
from pm_vae._runners.base import Function
from pm_vae._variational.fit import Fit

_NUMBERS_PER_CALL = 2**17
# Of rows and points that are kept ready. Beyond it they are made again for each evaluation.
_MOST_KEPT = 2**25
# Below this, a row's posterior is a Gaussian but for rounding.
_NO_MISFIT = 1e-6
# In a row's own standard deviations, about how far its points go.
_REACH = 4.0


@cache
def _lattice(count: int, size: int) -> np.ndarray:
    """Korobov's points, with the multiplier that integrates smooth periodic functions best."""

    def points(multiplier: int) -> np.ndarray:
        powers = [pow(multiplier, i, count) for i in range(size)]
        return np.outer(np.arange(count), powers) % count / count

    tried = (points(x) for x in range(1, count // 2 + 1, 2 * max(1, count // 256)))
    return min(tried, key=lambda u: np.prod(2 + 6 * (u**2 - u), axis=1).mean())


class Rule(NamedTuple):
    """The points of each row. `exact` ones are right only where its posterior is a Gaussian."""

    n_points: int
    exact: bool = False

    def points(self, keys: np.ndarray, size: int) -> list[np.ndarray]:
        """Standardized points by (row, point, value), and the log of the volume of each."""
        if self.exact or not size:
            axes = (
                math.sqrt(size) * np.r_[np.eye(size), -np.eye(size)] if size else np.zeros((1, 0))
            )
            volume = size * (1 + math.log(2 * math.pi)) / 2 - math.log(len(axes))
            return [np.tile(axes, (len(keys), 1, 1)), np.full((len(keys), len(axes)), volume)]
        # A lattice, shifted at random for each row. Its error falls fast with a proposal so wide
        # that the weights fade out smoothly, which is affordable in few dimensions.
        u = (_lattice(self.n_points, size) + hashed.uniform(keys, size)[:, None]) % 1
        noise, spread = heavy_tailed(u.clip(1e-9, 1 - 1e-9), 0.04, 0.94 + min(0.82, 1.5 / size))
        return [noise, np.log(spread).sum(axis=2) - math.log(self.n_points)]


class Evaluation(NamedTuple):
    value: float
    gradient: np.ndarray
    # Each row's log-likelihood.
    rows: np.ndarray
    # Whether every row's posterior is a Gaussian, and for how many Newton's method failed.
    is_gaussian: bool
    unsettled: int


@dataclass
class _Part:
    """A chunk's arrays, as the kernel takes them."""

    rows: slice
    arrays: list[Any]


def first_rule(fit: Fit) -> Rule:
    size = size_of(continuous(fit.program))
    return Rule(min(128, 16 << (size - 1).bit_length()) if size else 1)


def cost(fit: Fit, rule: Rule) -> int:
    """About how many numbers one row's evaluation holds."""
    return fit.program.row_width * n_outcomes(fit.program) * rule.n_points


def require_room_for_rows(fit: Fit, n_rows: int) -> None:
    size = size_of(continuous(fit.program))
    shape = (n_rows, n_outcomes(fit.program), size, size + 2)
    require_memory({"each row's covariance": shape}, "Use fewer rows.", "Calibration", 2)


class Marginal:
    """A function of the global variables, unconstrained, and then of the `free` point estimates.

    Each row's points follow from a Gaussian that is solved for at every evaluation, so they move
    with the global values and their error barely does. The gradient is by Fisher's identity.
    """

    def __init__(
        self,
        fit: Fit,
        rows: Rows,
        free: Sequence[Parameter],
        rule: Rule,
        seed: int,
        tick: Callable[[], None],
    ) -> None:
        self.fit, self.rows, self.free, self.rule, self.seed = fit, rows, free, rule, seed
        self.tick, self.work = tick, len(rows) * cost(fit, rule)
        self.runner = fit.runner.alone().at(Precision.DOUBLE)
        self.n_rows = even_size(len(rows), _NUMBERS_PER_CALL // cost(fit, rule))
        self.model = model = Integrand(fit.program, rows.missing, self.n_rows, free)
        require_room_for_rows(fit, len(rows))
        self._weights = self.runner.place([fit.weights[p.name] for p in model.fixed])
        self._means = first_means(fit, rows, seed)
        self._function = cache(self._compile)
        self._kept: list[_Part] = []
        self.restart()

    def restart(self) -> None:
        """Forget the solutions at the best point so far, from which each search begins."""
        self._anchors: dict[int, list[Any]] = {}
        self._best = -math.inf

    def settle(self) -> None:
        """Keep those solutions from now on, so that the function no longer changes."""
        self._best = math.inf

    def _compile(self, with_gradient: bool) -> Function:
        model, count = self.model, self.rule.n_points
        noise, volume = (
            pt.tensor(shape=(self.n_rows, count, model.size)),
            pt.tensor(shape=(self.n_rows, count)),
        )
        counted, factors, anchors = pt.dvector(), pt.dvector(), model.anchors()
        solution = model.solve(anchors, is_linear=self.rule.exact) if model.joint else None
        points = solution and model.points(solution, noise)
        by_row = logsumexp(model.log_joint(solution, points) + volume[:, None], axis=(1, 2))
        total = factors[0] * pt.switch(counted > 0, by_row, 0).sum() + factors[1] * model.once()
        gradient = pt.zeros_like(model.theta)
        if with_gradient:
            gradient = pytensor.grad(total, model.theta, disconnected_inputs="ignore")
        checks = pt.zeros(2)
        if solution:
            failed = solution.unsettled.reshape((self.n_rows, -1)).min(axis=1)
            checks = pt.stack([solution.misfit.max(), failed @ counted])
        outputs = [pt.concatenate([checks, total[None], gradient]), by_row]
        inputs = [model.theta, factors, *(p.variable for p in model.fixed), *anchors]
        inputs += [*map(model.data.get, self.fit.structure.model_inputs), counted, noise, volume]
        return self.runner.function(inputs, outputs + list(solution[:2] if solution else ()))

    def _prepared(self, chunk: Chunk, variant: int) -> _Part:
        points = self.rule.points(hashed.key(chunk.keys, "points", variant), self.model.size)
        data = [chunk.values[item] for item in self.fit.structure.model_inputs]
        counted = np.arange(self.n_rows) < len(chunk)
        return _Part(chunk.rows, self.runner.place([*data, counted, *points]))

    def _parts(self, variant: int) -> Iterator[_Part]:
        found = chunks(self.fit, self.rows, self.n_rows, self.seed, 0)
        parts = (self._prepared(chunk, variant) for chunk in found)
        size = self.rows.dataset.row_size + self.rule.n_points * (self.model.size + 1)
        if variant or len(self.rows) * size > _MOST_KEPT:
            return parts
        self._kept = self._kept or list(parts)
        return iter(self._kept)

    def evaluate(
        self,
        theta: np.ndarray,
        gradient: bool = True,
        variant: int = 0,
        most_rows: float = math.inf,
    ) -> Evaluation:
        """Each `variant` has other points. About `most_rows` of the rows can stand for all."""
        function, model, n_rows = self._function(gradient), self.model, len(self.rows)
        step = max(1, int(n_rows / max(most_rows, self.n_rows)))
        parts = (part for i, part in enumerate(self._parts(variant)) if i % step == 0)
        results: list[tuple[slice, list[Any]]] = []
        for part in parts:
            anchors = self._anchors.get(part.rows.start) or cold_anchors(
                self._means[part.rows], self.n_rows, model.n_outcomes
            )
            factors = np.array([step, not results], "float64")
            results.append(
                (part.rows, function([theta, factors, *self._weights, *anchors, *part.arrays]))
            )
            if len(results) > 2:
                np.asarray(results[-3][1][0])  # so that few calls wait with their rows in memory
        sums = np.array([np.asarray(outputs[0]) for _, outputs in results])
        total = sums[:, 2:].sum(axis=0)
        value = float(total[0]) if np.isfinite(total).all() else -math.inf
        if value > self._best:
            self._best = value
            self._anchors |= {rows.start: outputs[2:] for rows, outputs in results}
        by_row = np.concatenate([np.asarray(x[1])[: rows.stop - rows.start] for rows, x in results])
        self.tick()
        return Evaluation(
            value, total[1:], by_row, sums[:, 0].max() < _NO_MISFIT, int(sums[:, 1].sum())
        )

    def rows_with_other_modes(self, theta: np.ndarray) -> tuple[int, int]:
        """How many of some rows have a mode of real mass beyond their points, and how many."""
        part, model = next(self._parts(0)), self.model
        *data, noise, volume = part.arrays
        fixed, rows = [theta, np.ones(2), *self._weights], np.arange(self.n_rows)

        def search(anchors: list[np.ndarray], at: np.ndarray | None = None) -> list[np.ndarray]:
            points = noise if at is None else np.broadcast_to(at[:, None], noise.shape)
            found = self._function(True)([*fixed, *anchors, *data, points, volume])
            return [np.asarray(x) for x in found[1:]]

        cold = cold_anchors(self._means[part.rows], self.n_rows, model.n_outcomes)
        value, mean, chol = search(self._anchors.get(0) or cold)
        centre = np.broadcast_to(mean.mean(axis=0), mean.shape)
        reach = 2 * np.sqrt(mean.var(axis=0) + (chol**2).sum(axis=2).mean(axis=0))
        found = np.zeros(self.n_rows, bool)
        for start in (-mean, 2 * centre - mean, centre + reach, centre - reach):
            other, elsewhere, _ = search([start, chol])
            moves = np.linalg.solve(chol, (elsewhere - mean)[..., None])
            moves = moves.reshape(self.n_rows, -1, model.size)
            move = moves[rows, np.linalg.norm(moves, axis=2).argmin(axis=1)]
            is_far = (np.linalg.norm(move, axis=1) > _REACH) & (other > value - 3)
            if is_far.any():
                # A search can also stall in a long tail, but then no valley lies between.
                heights = [search([mean, chol], x * move)[0] for x in (0, 0.3, 0.5, 0.7, 1)]
                valley = np.min(heights[1:-1], axis=0)
                found |= is_far & (valley < np.minimum(heights[0], heights[-1]) - 1)
        return int(found[: part.rows.stop].sum()), part.rows.stop

"""The integrator for independent rows: a lattice of points around each row's Gaussian.

The Gaussian is solved for at every evaluation, so the points move with the global values, and their
error barely does. The gradient is by Fisher's identity.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from pm_vae._base import hashed
from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted
from pm_vae._graph.stable import logsumexp
from pm_vae._integrate import chains, lines, row_modes
from pm_vae._integrate.concavity import is_log_concave
from pm_vae._integrate.density import MOST_VALUES_IN_A_ROW
from pm_vae._integrate.integrand import Integrand
from pm_vae._integrate.modal import Modal
from pm_vae._integrate.protocol import DrawsByChunk, Evaluation, Integral, Integrator, Spread
from pm_vae._integrate.rules import Rule
from pm_vae._integrate.solutions import RowModes, Solutions
from pm_vae._model.structure import Structure
from pm_vae._problem.chunks import Chunk, even_size
from pm_vae._problem.outcomes import n_outcomes
from pm_vae._problem.problem import Problem
from pm_vae._problem.unconstrained import size_of
from pm_vae._runners.base import Function


@dataclass(frozen=True)
class Limits:
    """What a lattice may cost.

    Attributes
    ----------
    outcomes
        Joint values of a row's discrete variables, each of which has a lattice of its own.
    points
        Points for each row. One that needs more is too far from a Gaussian for any lattice.
    work
        Numbers in one evaluation, beyond which the points are not raised.
    doublings
        How often the points are doubled at once, since an error is known only roughly.
    numbers_per_call
        Numbers in a chunk's largest array, few enough to stay in a processor's cache.
    numbers_kept
        Numbers of rows and points that are kept ready. More are made again for each evaluation.
    misfit
        In a row's standard deviations. Below it, the row is a Gaussian but for rounding.
    """

    outcomes: int = 1024
    points: int = 2**13
    work: int = 2**27
    doublings: int = 3
    numbers_per_call: int = 2**17
    numbers_kept: int = 2**25
    misfit: float = 1e-6


LIMITS = Limits()


def obstacle(structure: Structure) -> str | None:
    """Why the local variables cannot be integrated out."""
    if (size := size_of(structure.continuous_locals)) > MOST_VALUES_IN_A_ROW:
        names = quoted([site.name for site in structure.continuous_locals])
        return f"{names} has {size:,} values in each row, above the limit of {MOST_VALUES_IN_A_ROW}"
    if n_outcomes(structure.discrete_locals) > LIMITS.outcomes:
        names = quoted([site.name for site in structure.discrete_locals])
        return f"{names} has more outcomes in each row than the limit of {LIMITS.outcomes:,}"
    return None


def require_room(structure: Structure, n_rows: int) -> None:
    size = size_of(structure.continuous_locals)
    shape = (n_rows, n_outcomes(structure.discrete_locals), size, size + 2)
    require_memory({"each row's covariance": shape}, "Use fewer rows.", "Calibration", 2)


def work_per_row(problem: Problem) -> int:
    """About how many numbers one row's evaluation computes under the first rule."""
    structure = problem.structure
    n_points = Rule.first(size_of(structure.continuous_locals)).n_points
    return problem.row_width * n_outcomes(structure.discrete_locals) * n_points


class _Part(NamedTuple):
    """A chunk's arrays, where the kernel runs."""

    rows: slice
    data: list[ArrayLike]
    # 1 for each row, and 0 for the filling.
    counted: ArrayLike
    noise: ArrayLike
    log_volume: ArrayLike


class _Found(NamedTuple):
    """What the kernel gives for a chunk. JAX may still be computing it."""

    # The largest misfit, the number of unsettled rows, the log density and then its gradient.
    sums: ArrayLike
    by_row: ArrayLike
    solution: list[ArrayLike]


class _Checked(NamedTuple):
    evaluation: Evaluation
    # Whether every row's posterior is a Gaussian, and in how many Newton's method has not settled.
    is_gaussian: bool
    n_unsettled: int


class Lattice:
    """An `Integrator`. Nothing is compiled before it is needed."""

    def __init__(
        self,
        integral: Integral,
        rule: Rule | None = None,
        left_out: np.ndarray | None = None,
        has_global_terms: bool = True,
    ) -> None:
        """Another lattice may count the rows in `left_out`, or the global terms."""
        self.integral, self.size = integral, size_of(integral.problem.structure.continuous_locals)
        self.rule = rule or Rule.first(self.size)
        self._left_out, self._has_global_terms = left_out, has_global_terms
        self._runner = integral.exact_runner
        self._kept: list[_Part] = []
        self.restart()

    @property
    def work(self) -> int:
        return len(self.integral.rows) * self._work_per_row

    @property
    def _work_per_row(self) -> int:
        return self.integral.problem.row_width * self.integral.n_cases * self.n_points

    @property
    def n_points(self) -> int:
        return self.rule.n_points

    @property
    def is_exact(self) -> bool:
        return self.rule.is_on_axes or not self.size

    def restart(self) -> None:
        # By each chunk's first row: its rows, and its solution at the best point so far.
        self._solved: dict[int, tuple[slice, list[ArrayLike]]] = {}
        self._best = -math.inf

    def settle(self) -> None:
        self._best = math.inf

    def solutions(self) -> Solutions:
        if not (self._solved and self.size):
            return self.integral.start
        mean, chol = (np.array(x) for x in self.integral.start)
        for rows, solution in self._solved.values():
            for whole, part in zip((mean, chol), solution):
                whole[rows] = np.reshape(part, (-1, *whole.shape[1:]))[: rows.stop - rows.start]
        return Solutions(mean, chol)

    def log_marginal(
        self,
        theta: np.ndarray,
        gradient: bool = True,
        variant: int = 0,
        most_rows: float = math.inf,
    ) -> Evaluation:
        return self._evaluate(theta, gradient, variant, most_rows).evaluation

    def draw(self, thetas: np.ndarray, spread: Spread) -> DrawsByChunk:
        integral, first = replace(self.integral, start=self.solutions()), 0
        for rows, draws in lines.draw(integral, thetas, spread):
            yield rows, iter([draws])
            first = rows.stop
        yield from chains.draw(integral, thetas, first)

    def suited_to(self, theta: np.ndarray) -> "Lattice":
        if not self.size or self._evaluate(theta).is_gaussian == self.rule.is_on_axes:
            return self
        if self.rule.is_on_axes:
            return Lattice(self.integral)
        return Lattice(self.integral, Rule(2 * self.size, is_on_axes=True))

    def finer(self, excess: float) -> "Lattice | None":
        affordable = min(LIMITS.points // self.n_points, LIMITS.work // self.work)
        if affordable < 2:
            return None
        # The error falls about as the points to the power of 2/3.
        needed = math.ceil(1.5 * math.log2(excess))
        doublings = min(needed, LIMITS.doublings, affordable.bit_length() - 1)
        rule = Rule(self.n_points << doublings)
        return Lattice(self.integral, rule, self._left_out, self._has_global_terms)

    def with_row_modes(self, theta: np.ndarray) -> Integrator:
        if self.integral.modes is None:
            self.integral = replace(self.integral, modes=self._find_row_modes(theta))
        modes = self.integral.modes
        if modes is None or not len(modes.rows):
            return self
        whole = replace(self.integral, start=self.solutions())
        few = replace(whole, rows=whole.rows.select(modes.rows), start=modes.solutions)
        rule = None if self.rule.is_on_axes else self.rule
        return Modal(
            Lattice(whole, self.rule, modes.rows), Lattice(few, rule, None, False), modes.rows
        )

    def row_modes(self) -> RowModes | None:
        return self.integral.modes

    def doubts(self, theta: np.ndarray) -> list[str]:
        count = self._evaluate(theta).n_unsettled
        if not count:
            return []
        return [
            f"In {count:,} rows or groups the search for the local variables did not settle, so "
            "their part of the posterior may be wrong. Take any jump or hard bound out of their "
            "density."
        ]

    @cached_property
    def _integrand(self) -> Integrand:
        most = LIMITS.numbers_per_call // self._work_per_row
        return Integrand(self.integral, even_size(len(self.integral.rows), most))

    @cached_property
    def _weights(self) -> list[ArrayLike]:
        return self._runner.place(self._integrand.weights_of(self.integral))

    def _compile(self, with_gradient: bool) -> Function:
        model = self._integrand
        noise = pt.tensor(shape=(model.n_rows, self.n_points, model.size))
        log_volume = pt.tensor(shape=(model.n_rows, self.n_points))
        counted, factors, start = pt.dvector(), pt.dvector(), model.start_inputs()
        solution = model.solve(start, is_linear=self.rule.is_on_axes) if model.size else None
        points = solution and model.points(solution, noise)
        by_row = logsumexp(model.log_joint(solution, points) + log_volume[:, None], axis=(1, 2))
        of_rows = pt.switch(counted > 0, by_row, 0).sum()
        total = factors[0] * of_rows + factors[1] * model.global_terms()
        gradient = pt.zeros_like(model.theta)
        if with_gradient:
            gradient = pytensor.grad(total, model.theta, disconnected_inputs="ignore")
        checks, solved = pt.zeros(2), []
        if solution:
            unsettled = solution.unsettled.reshape((model.n_rows, -1)).min(axis=1)
            checks = pt.stack([solution.misfit.max(), unsettled @ counted])
            solved = [solution.mean, solution.chol]
        inputs = [model.theta, factors, *model.weight_inputs, *start, *model.data_inputs]
        sums = pt.concatenate([checks, total[None], gradient])
        return self._runner.function([*inputs, counted, noise, log_volume], [sums, by_row, *solved])

    def _call(
        self,
        theta: np.ndarray,
        part: _Part,
        start: list[ArrayLike],
        gradient: bool = True,
        factors: tuple[float, float] = (1, 1),
    ) -> _Found:
        """`factors` multiply the rows' terms, and the global terms."""
        integral = self.integral
        sizes = (self._integrand.n_rows, integral.n_cases, integral.layout.size)
        key = (Lattice, self.rule, gradient, integral.rows.missing, sizes)
        kernel = integral.kernels(key, lambda: self._compile(gradient))
        inputs = [theta, np.array(factors, "float64"), *self._weights, *start, *part.data]
        sums, by_row, *solution = kernel([*inputs, part.counted, part.noise, part.log_volume])
        return _Found(sums, by_row, solution)

    def _prepared(self, chunk: Chunk, variant: int) -> _Part:
        model = self._integrand
        points = self.rule.points(hashed.key(chunk.keys, "points", variant), self.size)
        counted = np.arange(model.n_rows) < len(chunk)
        if self._left_out is not None:
            counted &= ~np.isin(chunk.rows.start + np.arange(model.n_rows), self._left_out)
        data = self._runner.place(model.data_of(chunk))
        return _Part(chunk.rows, data, *self._runner.place([counted, *points]))

    def _parts(self, variant: int) -> Iterator[_Part]:
        rows = self.integral.rows
        chunks = self._integrand.chunker(rows, self.integral.seed)
        parts = (self._prepared(chunk, variant) for chunk in chunks)
        numbers = len(rows) * (rows.dataset.row_size + self.n_points * (self.size + 1))
        if variant or numbers > LIMITS.numbers_kept:
            return parts
        self._kept = self._kept or list(parts)
        return iter(self._kept)

    def _start_of(self, part: _Part) -> list[ArrayLike]:
        if part.rows.start in self._solved:
            return self._solved[part.rows.start][1]
        return [*self.integral.start.of_rows(part.rows).filled(self._integrand.n_rows)]

    def _evaluate(
        self,
        theta: np.ndarray,
        gradient: bool = True,
        variant: int = 0,
        most_rows: float = math.inf,
    ) -> _Checked:
        stride = max(1, int(len(self.integral.rows) / max(most_rows, self._integrand.n_rows)))
        results: list[tuple[slice, _Found]] = []
        for number, part in enumerate(self._parts(variant)):
            if number % stride:
                continue
            # The global terms count once, with the first chunk.
            factors = (stride, int(self._has_global_terms and not results))
            found = self._call(theta, part, self._start_of(part), gradient, factors)
            results.append((part.rows, found))
            if len(results) > 2:
                # Waiting for an earlier call keeps few chunks in memory at once.
                np.asarray(results[-3][1].sums)
        sums = np.array([np.asarray(found.sums) for _, found in results])
        misfit, unsettled, total = sums[:, 0].max(), sums[:, 1].sum(), sums[:, 2:].sum(axis=0)
        value = float(total[0]) if np.isfinite(total).all() else -math.inf
        if value > self._best:
            self._best = value
            self._solved |= {rows.start: (rows, found.solution) for rows, found in results}
        by_row = [np.asarray(found.by_row)[: rows.stop - rows.start] for rows, found in results]
        evaluation = Evaluation(value, total[1:], np.concatenate(by_row))
        return _Checked(evaluation, bool(misfit < LIMITS.misfit), int(unsettled))

    def _find_row_modes(self, theta: np.ndarray) -> RowModes:
        structure, found = self.integral.problem.structure, self.solutions()
        if not self.size or is_log_concave(structure):
            return RowModes(np.zeros(0, int), found.of_rows(slice(0)))
        # A row can be Gaussian around each of its modes, which the axes would take on trust.
        lattice = Lattice(replace(self.integral, start=found))
        return row_modes.joined([lattice._modes_of(theta, part) for part in lattice._parts(0)])

    def _modes_of(self, theta: np.ndarray, part: _Part) -> RowModes:
        structure = self.integral.problem.structure

        def solve(
            start: Sequence[ArrayLike], observation: int | None = None, at: np.ndarray | None = None
        ) -> list[np.ndarray]:
            data, noise = part.data, part.noise
            if at is not None:
                noise = np.broadcast_to(at[:, None], np.shape(noise))
            if observation is not None:
                data = [
                    row_modes.only(np.asarray(x), observation) if item.is_index else x
                    for item, x in zip(structure.model_inputs, data)
                ]
            found = self._call(theta, part._replace(data=data, noise=noise), list(start))
            return [np.asarray(x) for x in (found.by_row, *found.solution)]

        sizes = [self.integral.rows.dataset.sizes(axis).max() for axis in structure.observations]
        return row_modes.search(solve, self._start_of(part), part.rows, max(sizes, default=0))

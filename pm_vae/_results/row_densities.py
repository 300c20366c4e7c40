"""The joint density of some rows, as a function of their continuous variables, unconstrained.

Discrete variables are summed out. Each chain has its own draw of the global variables.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch, take
from pm_vae._graph.mapping import mapped
from pm_vae._graph.precision import Precision
from pm_vae._graph.stable import logsumexp
from pm_vae._integrate.density import RowDensity
from pm_vae._model.structure import Input, Site
from pm_vae._problem.chunks import Chunk, Chunker
from pm_vae._problem.outcomes import every_outcome, n_outcomes
from pm_vae._problem.scope import Value
from pm_vae._problem.unconstrained import size_of
from pm_vae._q.draws import Draws, Plan, draw_globals
from pm_vae._q.program import Program
from pm_vae._q.q import Q
from pm_vae._q.terms import Terms, total
from pm_vae._results import kernels
from pm_vae._runners.base import Function
from pm_vae._variational.fit import Fit

# A call has this many chains for each row, and about so many numbers in its largest array.
CHAINS_PER_CALL = 8
_NUMBERS_PER_CALL = 2**19
_FEWEST_ROWS, _MOST_ROWS = 4, 64
# A call for the few rows that go on longest has this many.
_FEW_ROWS = 4
# Waiting for an earlier call keeps few of them in memory at once.
_CALLS_UNDER_WAY = 8

# The rows and chains of one call, and its results, which JAX may still be computing.
_Call = tuple[tuple[slice, slice], list[ArrayLike]]


def _rows_per_call(fit: Fit, n_rows: int) -> int:
    structure = fit.structure
    width = fit.program.scaling.row_width(structure) * n_outcomes(structure.discrete_locals)
    width = max([width, *(q.shaping.width // 4 for q in fit.program.shaped)])
    capacity = _NUMBERS_PER_CALL // (CHAINS_PER_CALL * width)
    usual = 2 ** int(math.log2(np.clip(capacity, _FEWEST_ROWS, _MOST_ROWS)))
    return usual if n_rows > usual // 8 else _FEW_ROWS


def unshaped(program: Program) -> list[Site]:
    """The continuous local variables that are coordinates themselves.

    They come first in a point. Then comes the noise of each q that shapes noise, since only there
    can a long chain move freely.
    """
    shaped = [q.site for q in program.shaped]
    return [site for site in program.structure.continuous_locals if site not in shaped]


def _bind(draws: Draws, points: Value) -> list[Variable]:
    """Give each continuous variable its value, and return the templates of the points' density."""
    program, priors = draws.program, []
    sites = unshaped(program)
    if sites:
        density = RowDensity(program.structure, sites, program.scaling)
        density.bind(draws.scope, points)
        priors += density.log_priors
    noise: dict[Q, Value] = {}
    first = size_of(sites)
    for q in program.shaped:
        own = points.tensor[:, first : first + math.prod(q.shape)].reshape((-1, *q.shape))
        noise[q], first = Value(own, points.copies), first + math.prod(q.shape)
    draws.bind_all(program.shaped, lambda q: noise[q])
    return priors + [q.log_prior for q in program.shaped]


class _Kernel:
    def __init__(
        self, fit: Fit, missing: frozenset[Input], with_potentials: bool, n_rows: int
    ) -> None:
        program, structure, self.n_rows = fit.program, fit.structure, n_rows
        self.chunker = Chunker(structure, program.scaling, self.n_rows)
        # With global variables the graph is that of one chain, and is repeated for the others.
        self._copies = copies = 1 if structure.globals else CHAINS_PER_CALL
        self._draws = draws = draw_globals(program, Plan(self.n_rows, copies, missing))
        for site, value in every_outcome(structure.discrete_locals, self.n_rows, copies).items():
            draws.scope.values[site.value] = value
        self._points = pt.tensor(shape=(self.n_rows, copies, size_of(structure.continuous_locals)))
        self._uniform = pt.tensor(shape=(self.n_rows, copies))
        log_priors = _bind(draws, Value(self._points.reshape((self.n_rows * copies, -1)), copies))
        terms, potentials = Terms(draws), [x.name for x in structure.potentials]
        parts = [
            x for name, x in terms.likelihood.items() if with_potentials or name not in potentials
        ]
        priors = [*log_priors, *(site.log_density for site in structure.discrete_locals)]
        parts += [terms.sum_of(prior, per_row=True) for prior in priors]
        self._by_outcome = terms.zeros + total(parts)
        self.noise = [item.stacked() for item in draws.noise]
        self._runner, self.function = fit.runner.alone(), cache(self._compile)

    def _density(self) -> list[Variable]:
        value = self._by_outcome[:, :, 0]
        if self._draws.program.structure.discrete_locals:
            value = logsumexp(self._by_outcome, axis=2)
        return [value, pytensor.grad(value.sum(), self._points)]

    def _values(self) -> list[Variable]:
        """Each local variable, with the discrete ones drawn given the continuous ones."""
        weights = pt.exp(self._by_outcome - self._by_outcome.max(axis=2, keepdims=True))
        edges = pt.cumsum(weights, axis=2)
        outcome = (edges[:, :, :-1] < self._uniform[:, :, None] * edges[:, :, -1:]).sum(axis=2)
        rows, chains = np.ogrid[: self.n_rows, : self._copies]
        found = []
        for site in self._draws.program.structure.locals:
            value = self._draws.value(site)
            places = outcome if value.copies > self._copies else 0
            found.append(self._draws.arrange(value)[rows, chains, places])
        return found

    def _compile(self, precision: Precision, gives_values: bool) -> Function:
        draws, own = self._draws, [self._points, self._uniform]
        outputs = self._values() if gives_values else self._density()
        if draws.program.structure.globals:
            stacks = {x: pt.tensor(shape=(CHAINS_PER_CALL, *x.type.shape)) for x in own}
            own = list(stacks.values())
            stacks |= {a.variable: b.variable for a, b in zip(draws.noise, self.noise)}
            outputs = mapped(outputs, stacks)
        data = [draws.inputs[item] for item in draws.program.structure.model_inputs]
        weights = [p.variable for p in draws.program.parameters]
        inputs = [*weights, *data, *(item.variable for item in self.noise), *own]
        return self._runner.at(precision).function(inputs, outputs)

    def packed(self, x: np.ndarray) -> np.ndarray:
        """An array by (row, chain) as a call takes it. What it lacks repeats the first entries."""
        if x.shape[:2] != (self.n_rows, CHAINS_PER_CALL):
            x = x.take(np.arange(self.n_rows), axis=0, mode="wrap")
            x = x.take(np.arange(CHAINS_PER_CALL), axis=1, mode="wrap")
        return x.swapaxes(0, 1)[:, :, None] if self._copies == 1 else x

    def unpacked(self, result: ArrayLike) -> np.ndarray:
        x = np.asarray(result)
        return x[:, :, 0].swapaxes(0, 1) if self._copies == 1 else x


@dataclass(frozen=True, eq=False)
class RowDensities:
    """`Densities` of the rows at `places` in a chunk."""

    fit: Fit
    missing: frozenset[Input]
    with_potentials: bool
    chunk: Chunk
    places: np.ndarray
    keys: np.ndarray
    seed: int
    precision: Precision
    # The number of each chain's global draw, in turn. By default it is the chain's own.
    numbers: np.ndarray | None = None

    @classmethod
    def of(
        cls, fit: Fit, chunk: Chunk, missing: frozenset[Input], seed: int, with_potentials: bool
    ) -> "RowDensities":
        precision = max(kernels.least_precision(fit), chunk.precision)
        places = np.arange(len(chunk))
        return cls(
            fit, missing, with_potentials, chunk, places, chunk.keys[places], seed, precision
        )

    def select(self, rows: np.ndarray) -> "RowDensities":
        return replace(self, places=self.places[rows], keys=self.keys[rows])

    @property
    def inputs(self) -> Batch:
        return take(self.fit.structure, self.chunk.unfilled, self.places)

    @cached_property
    def kernel(self) -> _Kernel:
        key = (self.missing, self.with_potentials, _rows_per_call(self.fit, len(self.places)))
        return self.fit.compiled((_Kernel, key), lambda: _Kernel(self.fit, *key))

    @cached_property
    def _data(self) -> list[list[ArrayLike]]:
        """What each call's rows hold, where the kernel runs."""
        runner, size = self.fit.runner.alone().at(self.precision), self.kernel.n_rows
        parts = np.split(self.places, range(size, len(self.places), size))
        chunks = (self.kernel.chunker.part_of(self.chunk, part) for part in parts)
        inputs = self.fit.structure.model_inputs
        return [runner.place([chunk.values[item] for item in inputs]) for chunk in chunks]

    def _calls(
        self, points: np.ndarray, uniform: np.ndarray, gives_values: bool
    ) -> Iterator[_Call]:
        kernel, fit = self.kernel, self.fit
        function = kernel.function(self.precision, gives_values)
        weights = fit.weights_for(fit.runner.alone().at(self.precision))
        for first in range(0, points.shape[1], CHAINS_PER_CALL):
            numbers = np.arange(first, first + CHAINS_PER_CALL)
            if self.numbers is not None:
                numbers = self.numbers[numbers % len(self.numbers)]
            noise = [
                x.draw(fit.program.global_keys(self.seed, numbers)[:, None]) for x in kernel.noise
            ]
            for count, data in enumerate(self._data):
                rows = slice(count * kernel.n_rows, (count + 1) * kernel.n_rows)
                place = (rows, slice(first, first + CHAINS_PER_CALL))
                own = [kernel.packed(x[place]) for x in (points, uniform)]
                yield place, function([*weights, *data, *noise, *own])

    def _fill(self, wholes: Sequence[np.ndarray], calls: Iterator[_Call]) -> None:
        while batch := list(islice(calls, _CALLS_UNDER_WAY)):
            for place, results in batch:
                for whole, result in zip(wholes, results):
                    n_rows, n_chains = whole[place].shape[:2]
                    whole[place] = self.kernel.unpacked(result)[:n_rows, :n_chains]

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = np.empty(points.shape[:2]), np.empty(points.shape)
        self._fill([values, gradients], self._calls(points, np.zeros(values.shape), False))
        values[~np.isfinite(values)] = -np.inf
        gradients[~np.isfinite(gradients)] = 0
        return values, gradients

    def values_at(self, points: np.ndarray, uniform: np.ndarray) -> dict[Site, np.ndarray]:
        """Each local variable by (row, chain), on its own scale."""
        sites = self.fit.structure.locals
        found = [np.empty((*uniform.shape, *site.shape), site.value.dtype) for site in sites]
        self._fill(found, self._calls(points, uniform, True))
        return dict(zip(sites, found))

"""Each row's local variables as a Markov chain that follows the draws of the global values.

At each global draw a row chooses by importance weight among fresh points and the one that it has
(iterated sampling importance resampling). Its points are standardized by a Gaussian that is solved
for anew, so they move with the global variables.
"""

import math
from collections.abc import Iterator

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._integrate.integrand import Integrand
from pm_vae._integrate.protocol import DrawsByChunk, Integral, LocalDraws
from pm_vae._problem.chunks import Chunk, even_size
from pm_vae._problem.scope import Value
from pm_vae._problem.unconstrained import size_of
from pm_vae._runners.base import StepGraph

# Global draws in one call. One more call comes first, to warm the chain up.
_STEPS_PER_CALL = 20
# Numbers in a call's largest array.
_NUMBERS_PER_MOVE = 2**16
# Numbers for one draw of all rows. With more rows the global draws are close together, so a row's
# last point stays good and fewer new ones are needed.
_WORK_PER_DRAW = 2**17
# A chunk for a few rows has this many, or a power of two times that, so that kernels serve again.
_FEW_ROWS = 16


def _n_fresh(size: int, work_per_point: int) -> int:
    """Four fresh points for each value, or as many more as are cheap and still help."""
    return max(4 * size, min(_WORK_PER_DRAW // work_per_point, int(16 * math.sqrt(size))))


def _choice(log_weights: Variable, uniform: Variable) -> tuple[Variable, Variable]:
    """Each row's outcome and point, drawn by their weights."""
    flat = log_weights.reshape((log_weights.shape[0], -1))
    edges = pt.cumsum(pt.exp(flat - flat.max(axis=1, keepdims=True)), axis=1)
    chosen = (edges < uniform[:, None] * edges[:, -1:]).sum(axis=1)
    return chosen // log_weights.shape[2], chosen % log_weights.shape[2]


class _Kernel:
    """A loop whose state is each row's point, as uniform numbers, and its Gaussian."""

    def __init__(self, integral: Integral, n_rows: int, n_fresh: int) -> None:
        self.integrand = model = Integrand(integral, n_rows)
        self.n_fresh, structure, rows = n_fresh, model.structure, np.arange(n_rows)
        fresh, pick = pt.tensor(shape=(n_rows, n_fresh, model.size)), pt.tensor(shape=(n_rows,))
        scope, state, following = model.scope.branch(), [], []
        if model.density:
            held, start = pt.tensor(shape=(n_rows, 1, model.size)), model.start_inputs()
            uniform, solution = pt.concatenate([held, fresh], axis=1), model.solve(start)
            points, log_weights = model.proposed(solution, uniform)
            state = [held, *start]
        else:
            log_weights = model.log_joint(None, None)
        outcome, point = _choice(log_weights, pick)
        for site in structure.discrete_locals:
            listed = scope.values[site.value].tensor.reshape((n_rows, -1, *site.shape))
            scope.values[site.value] = Value(listed[rows, outcome], 1)
        if model.density:
            model.density.bind(scope, Value(points[rows, outcome, point], 1))
            following = [uniform[rows, point][:, None], solution.mean, solution.chol]
        values = [scope.values[site.value].tensor.ravel() for site in structure.locals]
        length = n_rows * sum(site.size for site in structure.locals)
        drawn = pt.specify_shape(pt.concatenate(values), (length,))
        # The weights and the rows ride along in the state, unchanged.
        fixed = [*model.weight_inputs, *model.data_inputs]
        feed = [pick, fresh, model.theta]
        graph = StepGraph(state + fixed, following + fixed, drawn, feed, {}, [])
        self.loop = integral.exact_runner.loop(graph)

    def _first_state(self, integral: Integral, chunk: Chunk) -> list[ArrayLike]:
        model, state = self.integrand, list[ArrayLike]()
        if model.size:
            state.append(np.full((model.n_rows, 1, model.size), 0.5))
            state += integral.start.of_rows(chunk.rows).filled(model.n_rows)
        return [*state, *model.weights_of(integral), *model.data_of(chunk)]

    def _by_site(self, drawn: np.ndarray, n_kept: int) -> LocalDraws:
        sites, n_rows = self.integrand.structure.locals, self.integrand.n_rows
        parts = np.split(drawn, np.cumsum([n_rows * site.size for site in sites]), axis=1)
        found = {}
        for site, part in zip(sites, parts):
            values = part.reshape(-1, n_rows, *site.shape)[:, :n_kept]
            found[site] = np.swapaxes(values, 0, 1).astype(site.value.dtype, copy=False)
        return found

    def run(self, integral: Integral, chunk: Chunk, thetas: np.ndarray) -> Iterator[LocalDraws]:
        state, size = self._first_state(integral, chunk), self.integrand.size
        for first in range(-_STEPS_PER_CALL, len(thetas), _STEPS_PER_CALL):
            numbers = np.arange(first, first + _STEPS_PER_CALL)
            keys = hashed.key(chunk.keys, "conditional", numbers[:, None] + _STEPS_PER_CALL)
            uniform = hashed.uniform(keys, 1 + self.n_fresh * size)
            fresh = uniform[..., 1:].reshape(*keys.shape, self.n_fresh, size)
            feed = self.loop.stage([uniform[..., 0], fresh, thetas[numbers % len(thetas)]])
            state, drawn, _ = self.loop(state, feed, 0, min(len(numbers), len(thetas) - first))
            if first >= 0:
                yield self._by_site(drawn, len(chunk))


def draw(
    integral: Integral, thetas: np.ndarray, first: int, most_rows: int | None = None
) -> DrawsByChunk:
    """The draws of the rows from `first` on. `most_rows` is given where there are only a few."""
    if first == len(integral.rows):
        return
    problem, structure = integral.problem, integral.problem.structure
    width = problem.row_width * integral.n_cases
    count = most_rows or problem.n_train
    n_fresh = _n_fresh(size_of(structure.continuous_locals), count * width)
    n_rows = even_size(count, _NUMBERS_PER_MOVE // (width * (n_fresh + 1)))
    key = (_Kernel, integral.rows.missing, n_rows, n_fresh, integral.n_cases)
    kernel = integral.kernels(key, lambda: _Kernel(integral, n_rows, n_fresh))
    rest = integral.rows.select(np.arange(first, len(integral.rows))) if first else integral.rows
    for chunk in kernel.integrand.chunker(rest, integral.seed):
        chunk.rows = slice(first + chunk.rows.start, first + chunk.rows.stop)
        yield chunk.rows, kernel.run(integral, chunk, thetas)


def draw_all(integral: Integral, thetas: np.ndarray) -> LocalDraws:
    """All the draws of a few rows."""
    most_rows = _FEW_ROWS << (len(integral.rows) // (4 * _FEW_ROWS)).bit_length()
    chunks = [list(steps) for _, steps in draw(integral, thetas, 0, most_rows)]
    return {
        site: np.concatenate([np.concatenate([x[site] for x in steps], axis=1) for steps in chunks])
        for site in integral.problem.structure.locals
    }

"""Running a fitted q over any number of rows and draws, in chunks of one compiled shape."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._base.limits import require_memory
from pm_vae._data.rows import Rows
from pm_vae._graph.mapping import mapped
from pm_vae._graph.precision import Precision
from pm_vae._graph.walk import leaves
from pm_vae._integrate.newton import n_points
from pm_vae._model.structure import Input
from pm_vae._problem.chunks import Chunk
from pm_vae._q.draws import NoiseInput, Plan, draw
from pm_vae._q.q import Q
from pm_vae._q.terms import Terms
from pm_vae._results.collect import Collector, Outputs, mean_of, within_of
from pm_vae._results.refinement import chunks
from pm_vae._runners.base import Function
from pm_vae._variational.fit import Fit

# A call works on about this many numbers in its largest array.
_NUMBERS_PER_CALL = 2**21
# Bounds on the rows of a call. Fewer would waste it, and short data would be mostly filler in more.
_FEWEST_ROWS = 16
_MOST_ROWS = 256
# The same for series, whose calls may have this many times the numbers.
_FEWEST_SERIES, _MOST_SERIES, _MORE_FOR_SERIES = 2, 32, 2
# Up to so many numbers in a row, float64 costs little.
_NARROW = 128
# From this size on, a float32 result may be off by 0.01.
_COARSE = 2.0**14


@dataclass(frozen=True)
class Query:
    """What to compute. The first axes of each output are (row, draw), or broadcast so."""

    outputs: Callable[[Terms], Mapping[Any, Variable]]
    closed_form: frozenset[Q] = frozenset()
    enumerate: bool = True


def weighted_latents(terms: Terms) -> dict[Any, Variable]:
    values = {site: terms.draws.value(site) for site in terms.structure.locals}
    latents = {site: terms.draws.arrange(value)[:, :, 0] for site, value in values.items()}
    return {None: terms.log_weights, **latents}


@dataclass
class Kernel:
    function: Callable[[Precision, bool], Function]
    names: list[Any]
    data: dict[Input, Variable]
    noise: list[NoiseInput]
    n_rows: int
    n_draws: int
    # Whether each draw has its own global variables; if not, the draws of a call have the same.
    separate: bool

    def _start(
        self,
        fit: Fit,
        precision: Precision,
        chunk: Chunk,
        draws: np.ndarray,
        global_keys: np.ndarray,
    ) -> list[Any]:
        """Start one call. JAX returns before it has finished."""
        if self.separate:
            keys = {True: hashed.key(chunk.keys, draws[:, None]), False: global_keys[:, None]}
        else:
            keys = {True: hashed.key(chunk.keys[:, None], draws).ravel(), False: global_keys[:1]}
        noise = [item.draw(keys[item.per_row]) for item in self.noise]
        weights, data = fit.weights_for(fit.runner.at(precision)), map(chunk.values.get, self.data)
        return self.function(precision, bool(chunk.offsets))(
            [*weights, *data, *noise, *chunk.offsets]
        )

    def _collect(self, results: list[Any], chunk: Chunk, n_draws: int) -> Outputs:
        outputs = {}
        for name, result in zip(self.names, map(np.asarray, results)):
            result = np.moveaxis(result[:, :, 0], 0, 1) if self.separate else result
            length = len(result) if within_of(name) else self.n_rows
            full = np.broadcast_to(result, (length, self.n_draws, *result.shape[2:]))
            outputs[name] = full[: chunk.length(within_of(name)), :n_draws]
        return outputs

    def draws(
        self,
        fit: Fit,
        chunk: Chunk,
        n_draws: int,
        seed: int,
        *,
        group: int = 0,
        globals_of: int | None = None,
    ) -> Iterator[Outputs]:
        """Outputs by (row, draw), a few draws at a time. Each `group` has other random numbers.

        Where all draws have the same global variables, those are the group's, or `globals_of` it.
        """
        shared = group if globals_of is None else globals_of
        precision = max(least_precision(fit), chunk.precision)

        def start(first: int) -> list[Any]:
            numbers = group * n_draws + first + np.arange(self.n_draws)
            global_keys = fit.program.global_keys(seed, numbers if self.separate else shared)
            return self._start(fit, precision, chunk, numbers, global_keys)

        following = start(0)
        for first in range(0, n_draws, self.n_draws):
            results, after = following, first + self.n_draws
            following = start(after) if after < n_draws else []
            if precision is Precision.SINGLE and any(map(is_coarse, results)):
                precision = Precision.MIXED
                results, following = start(first), start(after) if following else []
            yield self._collect(results, chunk, min(self.n_draws, n_draws - first))


def least_precision(fit: Fit) -> Precision:
    """float32 is worth its rounding only for a network or for wide rows."""
    is_cheap = fit.structure.width <= _NARROW and not fit.structure.has_network
    return max(fit.runner.precision, Precision.MIXED if is_cheap else Precision.SINGLE)


def is_coarse(result: ArrayLike) -> bool:
    """Whether float32 has overflowed, or may be off by 0.01, as it is far in a tail."""
    values = np.asarray(result)
    return not max(-float(values.min(initial=0)), float(values.max(initial=0))) < _COARSE


def kernel(
    fit: Fit,
    query: Query,
    missing: frozenset[Input],
    n_draws: int,
    *,
    shared_globals: bool = False,
    chunk_size: int | None = None,
) -> Kernel:
    """The compiled form of a query. It does not depend on the number of rows asked about."""
    global_size = sum(site.size for site in fit.structure.globals)
    separate = global_size > 0 and not shared_globals
    solved = fit.program.joint
    width = fit.program.width * (n_points(solved.density.size) if solved and separate else 1)
    capacity = max(1, _NUMBERS_PER_CALL // width)
    # Few distinct sizes, so that other numbers of draws seldom compile anew.
    wanted = 1 if n_draws == 1 else 10 if n_draws < 100 else 100
    n_rows = max(capacity // 8, min(capacity, 32))
    if not separate and capacity // wanted >= _FEWEST_ROWS and wanted > 10:
        # More draws of fewer rows: the encoder runs less often, and short data has less filler.
        n_rows = capacity // wanted
    if fit.program.shaped and not separate:
        # Reading a series costs as much as many of its draws.
        capacity *= _MORE_FOR_SERIES
        n_rows = max(capacity // wanted, _FEWEST_SERIES)
    few_groups = max(_FEWEST_ROWS, fit.n_train) if fit.structure.observations else n_rows
    most_rows = _MOST_SERIES if fit.program.shaped else _MOST_ROWS
    n_rows = chunk_size or min(most_rows, n_rows, few_groups)
    require_memory({"chunk_size": (n_rows, fit.program.width)}, "Lower it.", "A chunk", copies=3)
    most = capacity // n_rows
    if separate:
        most = min(most, _NUMBERS_PER_CALL // global_size)
    key = (query, missing, n_rows, min(max(1, most), wanted), separate)
    return fit.compiled(key, lambda: _compile(fit, *key))


def _compile(
    fit: Fit, query: Query, missing: frozenset[Input], n_rows: int, n_draws: int, separate: bool
) -> Kernel:
    program, runner = fit.program, fit.runner
    plan = Plan(n_rows, 1 if separate else n_draws, missing, query.enumerate)

    @cache
    def graph(
        is_refined: bool,
    ) -> tuple[list[Variable], dict[Any, Variable], dict[Input, Variable], list[NoiseInput]]:
        moved = program.local_qs if is_refined else []
        offsets = {q: [slot.type() for slot in q.slots] for q in moved}
        draws = draw(program, plan, offsets)
        named = dict(query.outputs(Terms(draws, query.closed_form)))
        used = set(leaves(named.values()))
        noise = [item for item in draws.noise if item.variable in used]
        if separate:
            single, noise = noise, [item.stacked() for item in noise]
            stacks = {a.variable: b.variable for a, b in zip(single, noise)}
            named = dict(zip(named, mapped(list(named.values()), stacks)))
        data = {item: var for item, var in draws.inputs.items() if var in used}
        inputs = [*(p.variable for p in program.parameters), *data.values()]
        inputs += [*(item.variable for item in noise), *(x for q in moved for x in offsets[q])]
        return inputs, named, data, noise

    @cache
    def function(precision: Precision, is_refined: bool) -> Function:
        inputs, named, *_ = graph(is_refined)
        return runner.at(precision).function(inputs, list(named.values()))

    # Offsets change neither the outputs' names nor the data and noise that they need.
    _, named, data, noise = graph(False)
    return Kernel(function, list(named), data, noise, n_rows, n_draws, separate)


def run(
    fit: Fit,
    query: Query,
    rows: Rows,
    n_draws: int,
    seed: int,
    chunk_size: int | None = None,
    refine: int | None = None,
) -> Iterator[tuple[slice, Iterator[Outputs]]]:
    """For each chunk of rows, the query's outputs by (row, draw), a few draws at a time."""
    chunk_size = chunk_size and min(chunk_size, max(len(rows), _MOST_ROWS))
    compiled = kernel(fit, query, rows.missing, n_draws, chunk_size=chunk_size)
    for chunk in chunks(fit, rows, compiled.n_rows, seed, refine):
        yield chunk.rows, compiled.draws(fit, chunk, n_draws, seed)


def means(
    fit: Fit,
    query: Query,
    rows: Rows,
    n_draws: int,
    seed: int,
    chunk_size: int | None = None,
    refine: int | None = None,
) -> Outputs:
    """Each output's mean over draws, for every row."""
    result = Collector(rows.dataset)
    for part, draws in run(fit, query, rows, n_draws, seed, chunk_size, refine):
        result[part] = mean_of(draws)
    return result.arrays

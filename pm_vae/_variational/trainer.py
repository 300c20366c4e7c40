"""Taking steps: prefetching their input, and keeping non-finite ones from the weights."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._base.types import Array
from pm_vae._data.rows import Rows
from pm_vae._problem.outcomes import n_classes
from pm_vae._q.program import Program
from pm_vae._runners.base import Runner
from pm_vae._variational.batches import batches_of
from pm_vae._variational.feed import Bootstrap
from pm_vae._variational.hints import hinter, selector
from pm_vae._variational.history import History
from pm_vae._variational.optimizer import rate_factors
from pm_vae._variational.schedule import Cycle
from pm_vae._variational.settings import Settings
from pm_vae._variational.sheared import Units
from pm_vae._variational.state import TrainState
from pm_vae._variational.step import build_step

# This many non-finite steps within the window end a fit.
_MOST_SKIPPED = 10
_WINDOW = 100


class NonFiniteError(FloatingPointError):
    """A fit kept meeting NaN or infinite values.

    Attributes
    ----------
    approx : AmortizedApproximation
        The fit after its last good step.
    """

    approx: Any = None


class Pace(NamedTuple):
    """The rate and the rows of a run of steps."""

    cycle: Cycle
    # A factor on every rate.
    damping: float = 1.0
    # The positions of the rows that these steps must not see, in order.
    left_out: tuple[int, ...] = ()
    # Failures before this step have been undone.
    undone_until: int = 0
    # The number of a mixture's start, if its rows get hints.
    hinted: int = 0
    bootstrap: Bootstrap | None = None
    # A further factor on the rates outside a network's layers.
    haste: float = 1.0


class _Block(NamedTuple):
    """The feed of a run of steps, and by step that of those with a very large group."""

    usual: list[Array]
    large: dict[int, list[Array]]

    def span(self, first: int, start: int, end: int) -> tuple[list[Array], int, int]:
        """The feed for as many of the steps from `start` to `end` as one call can take."""
        if start in self.large:
            return self.large[start], 0, 1
        end = min([end, *(step for step in self.large if step > start)])
        return self.usual, start - first, end - first


class Trainer:
    def __init__(
        self, program: Program, settings: Settings, runner: Runner, rows: Rows, names: Sequence[str]
    ) -> None:
        self.runner, size, dataset = runner, settings.batch_size, rows.dataset
        found, feed = batches_of(program, settings, runner, rows)
        self._optimizer = settings.own_optimizer
        self.step = build_step(program, settings, found, names, Units.of(program, settings, rows))
        self._feed = cache(feed)
        self._selector = selector(program)
        self._hinter = cache(partial(hinter, program, rows, settings.seed))
        self.loop = runner.loop(self.step.graph)
        # Long enough to hide the cost of a call, short enough to answer Ctrl-C.
        work = sum(var.get_value(borrow=True).size for var in self.step.graph.state)
        work += 3000 * program.structure.width  # a convolution's cost is not in its weights
        work *= size * found.n_draws * (found.n_passes or 1)
        length = min(2**23 // self._feed(()).numbers_per_step, 2**37 // max(work, 1), 512)
        self.block_length = max(1, length) if runner.can_loop(self.step.graph) else 1
        self._prefetch = max(2, 512 // self.block_length) if dataset.on_disk else 2
        self.last_fault = ""

    def _block(self, start: int, stop: int, pace: Pace) -> _Block:
        steps = np.arange(start, stop)
        large = steps[self._feed(pace.left_out).doublings(steps) > 0]
        usual = self._staged(steps, pace, self.block_length) if len(large) < len(steps) else []
        return _Block(usual, {int(x): self._staged(x[None], pace, 1) for x in large})

    def _hints(self, arrays: Mapping[Variable, np.ndarray], number: int) -> np.ndarray:
        found, dtype = self.step.estimate, self.runner.dtype
        assert self._selector is not None
        if not number:
            return np.zeros(
                (*arrays[found.row_weights].shape, n_classes(self._selector.site)), dtype
            )
        batches = {item: arrays[var] for item, var in found.data.items() if var in arrays}
        return self._hinter(number)(batches).astype(dtype)

    def _staged(self, steps: np.ndarray, pace: Pace, length: int) -> list[Array]:
        arrays = self._feed(pace.left_out)(steps, pace.bootstrap)
        factors = pace.damping * rate_factors(self._optimizer, pace.cycle, steps)
        arrays[self.step.rate_factor] = factors.astype(self.runner.dtype)
        arrays[self.step.decay] = np.full(len(steps), pace.cycle.decay, self.runner.dtype)
        arrays[self.step.haste] = np.full(len(steps), pace.haste, self.runner.dtype)
        if self._selector:
            arrays[self.step.estimate.hints] = self._hints(arrays, pace.hinted)
        block = [arrays[var] for var in self.step.graph.feed]
        # One length, so that the loop compiles once.
        if spare := length - len(steps):
            block = [np.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for x in block]
        return self.loop.stage(block)

    def _blocks(self, start: int, stop: int, pace: Pace) -> Iterator[tuple[int, _Block]]:
        pool = ThreadPoolExecutor(1, "pm_vae-feed")
        pending: deque[tuple[int, Future[_Block]]] = deque()
        try:
            for first in range(start, stop, self.block_length):
                last = min(first + self.block_length, stop)
                pending.append((first, pool.submit(self._block, first, last, pace)))
                if len(pending) >= min(self._prefetch, 8):
                    first, future = pending.popleft()
                    yield first, future.result()
            for first, future in pending:
                yield first, future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def run(
        self,
        state: TrainState,
        stop: int,
        pace: Pace,
        history: History,
        next_pause: Callable[[int], int] | None = None,
    ) -> Generator[TrainState, None, None]:
        """Train up to step `stop`. Yields the state often, and at each `next_pause(step)`."""
        columns = list(self.step.estimate.statistics)
        history.write(state.step, columns, np.zeros((0, len(columns))))
        for first, block in self._blocks(state.step, stop, pace):
            careful_until, last = 0, min(first + self.block_length, stop)
            while state.step < last:
                start = state.step
                decomposition = self.step.next_decomposition(start)
                end = min(last, next_pause(start) if next_pause else last, decomposition)
                if start < careful_until:
                    end = start + 1
                feed, low, high = block.span(first, start, end)
                arrays, table, finite = self.loop(self.step.flatten(state), feed, low, high)
                end = start + high - low
                if finite and np.isfinite(table).all():
                    if end == decomposition:
                        arrays = self.step.in_new_bases(arrays, self.runner)
                    history.write(start, columns, table)
                    state = self.step.unflatten(end, arrays)
                    yield state
                elif end > start + 1:
                    # Checking many steps at once costs nothing. Now find the bad ones among them.
                    careful_until = end
                else:
                    self.last_fault = self._blame(table[0], arrays)
                    history.write(start, columns, np.full(table.shape, np.nan))
                    state = replace(state, step=end)
                    yield state
                    recent = history.loss[max(pace.undone_until, end - _WINDOW) :]
                    if np.isnan(recent).sum() >= _MOST_SKIPPED:
                        raise self._error(history)
        if 0 < state.step == len(history.skipped):
            raise self._error(history)

    def _blame(self, statistics: np.ndarray, arrays: list[ArrayLike]) -> str:
        faults = [
            f"the {'KL term' if key.kind == 'kl' else 'log-density'} of {key.name!r} was {value}"
            for key, value in zip(self.step.estimate.statistics, statistics)
            if key.kind != "loss" and not np.isfinite(value)
        ] or [
            f"the gradient of {name!r} was not finite"
            for name, value in zip(self.step.names, arrays)
            if not np.isfinite(np.asarray(value)).all()
        ]
        return " and ".join(faults[:3]) or "the objective was not finite, or a gradient too large"

    def _error(self, history: History) -> NonFiniteError:
        step = len(history.loss)
        recent = history.skipped[history.skipped >= step - _WINDOW]
        return NonFiniteError(
            f"At step {step} {self.last_fault}, and {len(recent)} steps since step "
            f"{recent[0] + 1} have failed. Check that the parameters of that term stay inside "
            'their support, rescale the data, lower the learning rate, or try dtype="float64".'
        )

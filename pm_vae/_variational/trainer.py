"""Taking steps: prefetching their input, and keeping non-finite ones from the weights."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pm_vae._base.types import Array
from pm_vae._data.rows import Rows
from pm_vae._q.program import Program
from pm_vae._runners.base import Runner
from pm_vae._variational.classifier import classifier_weights
from pm_vae._variational.estimators import estimate
from pm_vae._variational.feed import Feed, padded_size
from pm_vae._variational.history import History
from pm_vae._variational.optimizer import Cycle, rate_factors
from pm_vae._variational.settings import Settings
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
        padded = padded_size(size, runner)
        supervised = classifier_weights(program, rows, settings.classifier_weight)
        found = estimate(program, settings.objective, padded, len(rows), rows.missing, supervised)
        self._optimizer = settings.own_optimizer
        self.step = build_step(program, settings, found, names)
        self.feed = Feed(found, settings.objective, dataset, size, settings.seed, runner)
        self.loop = runner.loop(self.step.graph)
        # Long enough to hide the cost of a call, short enough to answer Ctrl-C.
        work = sum(var.get_value(borrow=True).size for var in self.step.graph.state)
        work += 3000 * program.structure.width  # a convolution's cost is not in its weights
        work *= size * found.n_draws * (found.n_passes or 1)
        length = min(2**23 // self.feed.numbers_per_step, 2**37 // max(work, 1), 512)
        self.block_length = max(1, length) if runner.can_loop(self.step.graph) else 1
        self._prefetch = max(2, 512 // self.block_length) if dataset.on_disk else 2
        self.last_fault = ""

    def _block(self, start: int, stop: int, cycle: Cycle) -> _Block:
        steps = np.arange(start, stop)
        large = steps[self.feed.doublings(steps) > 0]
        usual = self._staged(steps, cycle, self.block_length) if len(large) < len(steps) else []
        return _Block(usual, {int(x): self._staged(x[None], cycle, 1) for x in large})

    def _staged(self, steps: np.ndarray, cycle: Cycle, length: int) -> list[Array]:
        arrays = self.feed(steps)
        factors = rate_factors(self._optimizer, cycle, steps)
        arrays[self.step.rate_factor] = factors.astype(self.runner.dtype)
        block = [arrays[var] for var in self.step.graph.feed]
        # One length, so that the loop compiles once.
        if spare := length - len(steps):
            block = [np.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for x in block]
        return self.loop.stage(block)

    def _blocks(self, start: int, stop: int, cycle: Cycle) -> Iterator[tuple[int, _Block]]:
        pool = ThreadPoolExecutor(1, "pm_vae-feed")
        pending: deque[tuple[int, Future[_Block]]] = deque()
        try:
            for first in range(start, stop, self.block_length):
                last = min(first + self.block_length, stop)
                pending.append((first, pool.submit(self._block, first, last, cycle)))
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
        cycle: Cycle,
        history: History,
        next_pause: Callable[[int], int],
    ) -> Generator[TrainState, None, None]:
        """Train up to step `stop`. Yields the state often, and at each `next_pause(step)`."""
        columns = list(self.step.estimate.statistics)
        history.write(state.step, columns, np.zeros((0, len(columns))))
        for first, block in self._blocks(state.step, stop, cycle):
            careful_until, last = 0, min(first + self.block_length, stop)
            while state.step < last:
                start = state.step
                decomposition = self.step.next_decomposition(start)
                end = min(last, next_pause(start), decomposition)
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
                    if np.isnan(history.loss[-_WINDOW:]).sum() >= _MOST_SKIPPED:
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

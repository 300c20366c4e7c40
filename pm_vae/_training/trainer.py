"""Taking steps: prefetching their input, and keeping non-finite ones from the weights."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from pm_vae._data.dataset import Dataset
from pm_vae._model.structure import Input
from pm_vae._q.program import Program
from pm_vae._runners.base import Runner
from pm_vae._training.feed import Feed, padded_size
from pm_vae._training.optimizer import Cycle
from pm_vae._training.record import Position, Record
from pm_vae._training.settings import Settings
from pm_vae._training.step import build_step

# This many non-finite steps within the window end a fit.
_MOST_SKIPPED, _WINDOW = 10, 100


class NonFiniteError(FloatingPointError):
    """A fit kept meeting NaN or infinite values.

    Attributes
    ----------
    approx : AmortizedApproximation
        The fit after its last good step.
    """

    approx: Any = None


class Trainer:
    def __init__(
        self,
        program: Program,
        settings: Settings,
        runner: Runner,
        dataset: Dataset,
        missing: frozenset[Input],
    ) -> None:
        self.program, self.runner = program, runner
        size, n_rows = settings.batch_size, len(dataset)
        self.step = build_step(program, settings, padded_size(size, runner), n_rows, missing)
        estimate = self.step.estimate
        self.feed = Feed(estimate, settings.objective, dataset, size, settings.seed, runner)
        self.loop = runner.loop(self.step.graph)
        # Long enough to hide the cost of a call, short enough to answer Ctrl-C.
        work = sum(var.get_value(borrow=True).size for var in self.step.graph.state)
        work += 3000 * program.structure.width  # a convolution's cost is not in its weights
        work *= size * estimate.n_draws * (estimate.n_passes or 1)
        length = min(2**22 // self.feed.numbers_per_step, 2**37 // max(work, 1), 512)
        self.block_length = max(1, length) if runner.can_loop(self.step.graph) else 1
        self._prefetch = max(2, 512 // self.block_length) if dataset.on_disk else 2
        self.last_fault = ""

    def _block(self, start: int, stop: int, cycle: Cycle) -> list[Any]:
        steps = np.arange(start, stop)
        arrays = self.feed(steps)
        arrays[self.step.rate_factor] = cycle.factors(steps).astype(self.runner.dtype)
        block = [arrays[var] for var in self.step.graph.feed]
        # One length, so that the loop compiles once.
        if spare := self.block_length - len(steps):
            block = [np.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for x in block]
        return self.loop.stage(block)

    def _blocks(self, start: int, stop: int, cycle: Cycle) -> Iterator[tuple[int, list[Any]]]:
        pool = ThreadPoolExecutor(1, "pm_vae-feed")
        pending: deque[tuple[int, Future[list[Any]]]] = deque()
        try:
            for first in range(start, stop, self.block_length):
                last = min(first + self.block_length, stop)
                pending.append((first, pool.submit(self._block, first, last, cycle)))
                if len(pending) >= min(self._prefetch, 16):
                    first, future = pending.popleft()
                    yield first, future.result()
            for first, future in pending:
                yield first, future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def run(
        self, record: Record, stop: int, next_pause: Callable[[int], int]
    ) -> Generator[None, None, None]:
        """Train up to step `stop`, yielding now and then, and always at `next_pause(step)`."""
        record.reserve(list(self.step.estimate.statistics), stop)
        if len(record.position.state) < len(self.step.graph.state):
            state = [*map(np.asarray, record.position.state), *self.step.optimizer_start]
            record.position = Position(record.step, state)
        for first, block in self._blocks(record.step, stop, record.cycle):
            while record.step < (last := min(first + self.block_length, stop)):
                end = min(last, next_pause(record.step))
                # Checking a whole run of steps afterwards costs nothing per step.
                if not self._try(record, block, first, end):
                    while record.step < end:
                        if not self._try(record, block, first, record.step + 1):
                            self._skip(record)
                yield
        if 0 < record.step == len(record.skipped):
            raise self._error(record)

    def _try(self, record: Record, block: list[Any], first: int, end: int) -> bool:
        start, state = record.position
        state, statistics, finite = self.loop(state, block, start - first, end - first)
        if finite and np.isfinite(statistics).all():
            record.table[start:end] = statistics
            record.position = Position(end, state)
            return True
        if end == start + 1:
            self.last_fault = self._blame(record.names, statistics[0], state)
        return False

    def _blame(self, names: list[str], statistics: np.ndarray, state: list[Any]) -> str:
        labels = {"logp_": "log-density", "global_logp_": "log-density", "kl_": "KL term"}
        faults = [
            f"the {label} of {name.removeprefix(prefix)!r} was {value}"
            for name, value in zip(names, statistics)
            for prefix, label in labels.items()
            if name.startswith(prefix) and not np.isfinite(value)
        ] or [
            f"the gradient of {parameter.name!r} was not finite"
            for parameter, value in zip(self.program.structure.parameters, state)
            if not np.isfinite(np.asarray(value)).all()
        ]
        return " and ".join(faults[:3]) or "a gradient was too large to square"

    def _skip(self, record: Record) -> None:
        record.table[record.step] = np.nan
        record.position = Position(record.step + 1, record.position.state)
        if np.sum(record.skipped >= record.step - _WINDOW) >= _MOST_SKIPPED:
            raise self._error(record)

    def _error(self, record: Record) -> NonFiniteError:
        recent = record.skipped[record.skipped >= record.step - _WINDOW]
        return NonFiniteError(
            f"At step {record.step} {self.last_fault}, and {len(recent)} steps since step "
            f"{recent[0] + 1} have failed. Check that the parameters of that term stay inside "
            'their support, rescale the data, lower the learning rate, or try dtype="float64". '
            "The error's `approx` holds the fit after the last good step."
        )

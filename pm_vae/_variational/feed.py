"""The batches, noise and schedules of a run of steps, as arrays with one entry per step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._data.batch import Batch, padded
from pm_vae._data.dataset import Dataset
from pm_vae._data.order import BlockOrder, Order
from pm_vae._runners.base import Runner
from pm_vae._variational.estimators import Estimate
from pm_vae._variational.objective import Objective
from pm_vae._variational.packing import Packing


class Bootstrap(NamedTuple):
    """Random weights for the rows, with a mean of 1."""

    seed: int
    # Their sd, which is 1 in the Bayesian bootstrap.
    spread: float

    def weights(self, rows: np.ndarray) -> np.ndarray:
        exponential = -np.log(hashed.uniform(hashed.key(self.seed, rows.ravel()), 1))
        return 1 + self.spread * (exponential.reshape(rows.shape) - 1)


def padded_size(batch_size: int, runner: Runner) -> int:
    return math.ceil(batch_size / runner.n_devices) * runner.n_devices


class Feed:
    def __init__(
        self,
        estimate: Estimate,
        objective: Objective,
        dataset: Dataset,
        batch_size: int,
        seed: int,
        runner: Runner,
        left_out: Sequence[int] = (),
    ) -> None:
        self.estimate, self.dataset, self.seed, self.dtype = estimate, dataset, seed, runner.dtype
        self.schedule = objective.schedule
        self.places = runner.own_places(padded_size(batch_size, runner))
        self.runner, self.packing = runner, None
        # A group's observations may lie on any device, so each process packs the whole batch.
        read = np.arange(padded_size(batch_size, runner)) if dataset.members else self.places
        order = BlockOrder if dataset.on_disk else Order
        self.order = order(dataset, batch_size, seed, read, np.array(left_out, int))
        if dataset.members:
            self.packing = Packing(dataset, batch_size, runner.n_devices)

    def _kept(self, steps: np.ndarray) -> np.ndarray:
        return self.order.places < self.order.sizes(steps)[:, None]

    def doublings(self, steps: np.ndarray) -> np.ndarray:
        """Above 0 for the steps whose groups do not fit into the usual capacity."""
        if self.packing is None:
            return np.zeros(len(steps), int)
        return self.packing.doublings(self.order.rows(steps), self._kept(steps))

    def _rows(self, steps: np.ndarray, keys: np.ndarray) -> Batch:
        """The batches have the least capacity that any step needs. A larger one is left empty."""
        if self.packing is None:
            found = self.dataset.observe(self.order.read(steps), keys.ravel())
            return {item: x.reshape(len(steps), -1, *item.shape) for item, x in found.items()}
        doublings, rows = self.doublings(steps), self.order.rows(steps)
        least = int(doublings.min())
        kept = self._kept(steps) & (doublings == least)[:, None]
        batch = self.dataset.raw(rows.ravel(), kept.ravel())
        batch = padded(batch, len(steps), rows.shape[1], self.packing.capacity(least))
        return {item: x[:, self.runner.own_places(x.shape[1])] for item, x in batch.items()}

    @property
    def numbers_per_step(self) -> int:
        estimate, rows = self.estimate, self.order.batch_size
        sizes = [
            math.prod(noise.shape) * (rows * estimate.n_draws if noise.per_row else 1)
            for noise in estimate.noise
        ]
        return rows * self.dataset.row_size + sum(sizes) * (estimate.n_passes or 1)

    def __call__(
        self, steps: np.ndarray, bootstrap: Bootstrap | None = None
    ) -> dict[Variable, np.ndarray]:
        estimate, count = self.estimate, len(steps)
        step_keys = hashed.key(self.seed, "step", steps)
        row_keys = hashed.key(step_keys[:, None], self.places)
        arrays = {}
        for item, rows in self._rows(steps, row_keys).items():
            dtype = None if rows.dtype.itemsize == 1 else self.dtype
            arrays[estimate.data[item]] = np.ascontiguousarray(rows, dtype)

        sizes = self.order.sizes(steps)[:, None]
        weights = (self.places < sizes) / sizes
        if bootstrap:
            rows = self.order.rows(steps)
            weights = weights * bootstrap.weights(rows[:, self.places] if self.packing else rows)
        arrays[estimate.row_weights] = weights.astype(self.dtype)
        arrays[estimate.beta] = np.fromiter(map(self.schedule, steps.tolist()), self.dtype)

        passes = np.arange(estimate.n_passes or 1)[:, None]
        draws = passes * estimate.n_draws + np.arange(estimate.n_draws)
        for noise in estimate.noise:
            if noise.per_row:
                keys = hashed.key(row_keys[:, None, :, None], draws[:, None, :] >> noise.paired)
            else:
                keys = hashed.key(step_keys[:, None, None], "global", passes)
            keys = keys.reshape(count, len(passes), -1)
            arrays[noise.variable] = noise.draw(keys if estimate.n_passes else keys[:, 0])
            if noise.paired:
                by_draw = arrays[noise.variable].reshape(-1, estimate.n_draws, *noise.shape)
                by_draw[:, 1::2] *= -1
                arrays[noise.variable] = by_draw.reshape(arrays[noise.variable].shape)
        return arrays

"""The batches, noise and schedules of a run of steps, as arrays with one entry per step."""

import math

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae import _noise
from pm_vae._data.dataset import Dataset
from pm_vae._data.order import BlockOrder, Order
from pm_vae._runners.base import Runner
from pm_vae._training.estimators import Estimate
from pm_vae._training.objective import Objective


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
    ) -> None:
        self.estimate, self.dataset, self.seed, self.dtype = estimate, dataset, seed, runner.dtype
        self.schedule = objective.schedule
        self.places = runner.own_places(padded_size(batch_size, runner))
        self.order = (BlockOrder if dataset.on_disk else Order)(
            dataset, batch_size, seed, self.places
        )

    @property
    def numbers_per_step(self) -> int:
        estimate, rows = self.estimate, self.order.batch_size
        sizes = [
            math.prod(noise.shape) * (rows * estimate.n_draws if noise.per_row else 1)
            for noise in estimate.noise
        ]
        return rows * self.dataset.row_size + sum(sizes) * (estimate.n_passes or 1)

    def __call__(self, steps: np.ndarray) -> dict[Variable, np.ndarray]:
        estimate, count = self.estimate, len(steps)
        step_keys = _noise.key(self.seed, "step", steps)
        row_keys = _noise.key(step_keys[:, None], self.places)
        arrays = {}
        for item, rows in self.dataset.observe(self.order.read(steps), row_keys.ravel()).items():
            is_compact = rows.dtype.itemsize == 1
            rows = np.ascontiguousarray(rows, None if is_compact else self.dtype)
            arrays[estimate.data[item]] = rows.reshape(count, -1, *item.shape)

        sizes = self.order.sizes(steps)[:, None]
        arrays[estimate.row_weights] = ((self.places < sizes) / sizes).astype(self.dtype)
        arrays[estimate.beta] = np.fromiter(map(self.schedule, steps.tolist()), self.dtype)

        passes = np.arange(estimate.n_passes or 1)[:, None]
        draws = passes * estimate.n_draws + np.arange(estimate.n_draws)
        for noise in estimate.noise:
            if noise.per_row:
                keys = _noise.key(row_keys[:, None, :, None], draws[:, None, :])
            else:
                keys = _noise.key(step_keys[:, None, None], "global", passes)
            keys = keys.reshape(count, len(passes), -1)
            arrays[noise.variable] = noise.draw(keys if estimate.n_passes else keys[:, 0])
        return arrays

"""Which rows each training step gets: shuffled epochs, as a function of the seed and the step."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from pm_vae._base import hashed
from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset

# The blocks of all lanes that are in memory at one time take at most this many bytes.
_WINDOW_BYTES = 2**27
# A block has at least this many rows where memory allows, since each read has a fixed cost.
_BLOCK_ROWS = 256


class Order:
    """Batches of rows in memory, freshly permuted for each epoch.

    An epoch's last batch is filled up with repeated rows. `places` are the positions in a batch
    that this process reads. The rows in `left_out`, which is sorted, never come.
    """

    def __init__(
        self, dataset: Dataset, batch_size: int, seed: int, places: np.ndarray, left_out: np.ndarray
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.seed = seed
        self.places = places
        self.n_rows = len(dataset) - len(left_out)
        # How many rows in use come before each that is left out.
        self._gaps = left_out - np.arange(len(left_out))
        self.steps_per_epoch = math.ceil(self.n_rows / batch_size)
        self._permutation = lru_cache(1)(self._permute)

    def _in_dataset(self, rows: np.ndarray) -> np.ndarray:
        """Where the rows with these numbers among those in use lie."""
        return rows + np.searchsorted(self._gaps, rows, "right")

    def sizes(self, steps: np.ndarray) -> np.ndarray:
        """How many distinct rows each step has."""
        start = steps % self.steps_per_epoch * self.batch_size
        return np.minimum(self.batch_size, self.n_rows - start)

    def read(self, steps: np.ndarray) -> Batch:
        """The raw rows of consecutive steps, one after another."""
        return self.dataset.raw(self.rows(steps).ravel())

    def rows(self, steps: np.ndarray) -> np.ndarray:
        """The row at each of the places, for each step."""
        epochs, within = np.divmod(steps, self.steps_per_epoch)
        rows = within[:, None] * self.batch_size + self.places % self.sizes(steps)[:, None]
        for epoch in np.unique(epochs).tolist():
            rows[epochs == epoch] = self._permutation(epoch)[rows[epochs == epoch]]
        return self._in_dataset(rows)

    def _permute(self, epoch: int) -> np.ndarray:
        return hashed.generator(self.seed, "epoch", epoch).permutation(self.n_rows)


class BlockOrder(Order):
    """Batches of rows on disk, read in blocks, in memory that does not grow with the file.

    The file is rotated by a random offset and cut into as many lanes as a batch has rows. Each
    batch takes one row from every lane, so it spans the whole file even if that is sorted. All
    lanes go through their blocks, and through the rows of a block, in random order.
    """

    def __init__(
        self, dataset: Dataset, batch_size: int, seed: int, places: np.ndarray, left_out: np.ndarray
    ) -> None:
        super().__init__(dataset, batch_size, seed, places, left_out)
        arrays = [table.values for table in dataset.tables.values()]
        row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays)
        # A compressed chunk costs the same to read in part as whole.
        stored = max(np.max((getattr(array, "chunks", None) or [1])[0]) for array in arrays)
        affordable = max(1, _WINDOW_BYTES // (row_bytes * batch_size))
        self._block_rows = int(min(max(_BLOCK_ROWS, stored), affordable))
        self._window = lru_cache(1)(self._load)

    def read(self, steps: np.ndarray) -> Batch:
        epochs, within = np.divmod(steps, self.steps_per_epoch)
        positions = self.places % self.sizes(steps)[:, None]
        parts = [
            part
            for epoch in np.unique(epochs)
            for part in self._read(int(epoch), within[epochs == epoch], positions[epochs == epoch])
        ]
        if len(parts) == 1:
            return parts[0]
        return {item: np.concatenate([part[item] for part in parts]) for item in parts[0]}

    def _permute(self, epoch: int) -> np.ndarray:
        full_blocks = (self.steps_per_epoch - 1) // self._block_rows
        return hashed.generator(self.seed, "epoch", epoch).permutation(full_blocks)

    def _rows(self, epoch: int, depths: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        n_rows = self.n_rows
        short = self.steps_per_epoch - 1
        long_lanes = n_rows - short * self.batch_size
        offset = hashed.generator(self.seed, "offset", epoch).integers(n_rows)
        rows = (offset + lanes * short + np.minimum(lanes, long_lanes) + depths) % n_rows
        return self._in_dataset(rows)

    def _depths(self, epoch: int, window: int) -> np.ndarray:
        """How far into the lanes each step of a window reads."""
        blocks = self._permutation(epoch)
        # What is left after the full blocks comes last.
        start = (blocks[window] if window < len(blocks) else window) * self._block_rows
        length = min(self._block_rows, self.steps_per_epoch - 1 - start)
        return start + hashed.generator(self.seed, "window", epoch, window).permutation(length)

    def _load(self, epoch: int, window: int) -> Batch:
        depths, lanes = self._depths(epoch, window), self.places % self.batch_size
        return self.dataset.raw(self._rows(epoch, depths[:, None], lanes).ravel())

    def rows(self, steps: np.ndarray) -> np.ndarray:
        found = []
        for step, size in zip(steps.tolist(), self.sizes(steps)):
            epoch, depth = divmod(step, self.steps_per_epoch)
            if depth < self.steps_per_epoch - 1:
                window, within = divmod(depth, self._block_rows)
                depth = self._depths(epoch, window)[within]
            found.append(self._rows(epoch, np.array(depth), self.places % size))
        return np.array(found)

    def _read(self, epoch: int, steps: np.ndarray, positions: np.ndarray) -> Iterator[Batch]:
        last = self.steps_per_epoch - 1
        windows, within = np.divmod(steps[steps < last], self._block_rows)
        for window in np.unique(windows):
            wanted = within[windows == window] * len(self.places)
            rows = slice(wanted[0], wanted[-1] + len(self.places))
            yield {item: block[rows] for item, block in self._window(epoch, int(window)).items()}
        if steps[-1] == last:
            yield self.dataset.raw(self._rows(epoch, np.array(last), positions[-1]))

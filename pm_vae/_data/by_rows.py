"""Reading rows of a sparse matrix that its file stores by columns."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

T = TypeVar("T")

# Sorting a block of this many stored entries takes about 200 MB.
_ENTRIES_PER_BLOCK = 2**22


def _temporary(length: int, dtype: np.dtype) -> np.ndarray:
    """An array in a nameless file, which is gone when the array is."""
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=max(length, 1))


class RowCopy:
    """A backed CSC matrix, copied by rows into a temporary file when it is first read.

    Any slice of the original's rows would read its whole file. The copy reads that twice.
    """

    def __init__(self, name: str, matrix: Any) -> None:
        self._name = name
        self._matrix = matrix
        self.shape: tuple[int, int] = matrix.shape
        self.dtype: np.dtype = matrix.dtype

    def __getitem__(self, rows: slice) -> scipy.sparse.csr_array:
        values, columns, row_starts = self._stored
        wanted = range(self.shape[0])[rows]
        first, last = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        starts = row_starts[first : last + 2]
        span = slice(starts[0], starts[-1])
        block = scipy.sparse.csr_array(
            (np.array(values[span]), np.array(columns[span]), starts - starts[0]),
            shape=(len(starts) - 1, self.shape[1]),
        )
        return block if wanted.step == 1 else block[:: wanted.step]

    def _column_blocks(self) -> Iterator[tuple[int, scipy.sparse.csr_array]]:
        """Runs of whole columns, each with the position of its first."""
        column_starts = self._matrix.group["indptr"][:-1]
        firsts = np.unique(column_starts // _ENTRIES_PER_BLOCK, return_index=True)[1]
        for first, stop in itertools.pairwise([*firsts.tolist(), self.shape[1]]):
            yield first, scipy.sparse.csr_array(self._matrix[:, first:stop])

    def _require_disk_space(self, n_entries: int) -> None:
        """Refuse a full disk, on which writing to a mapped file would kill the process."""
        folder = tempfile.gettempdir()
        needed = n_entries * (self.dtype.itemsize + np.dtype("int32").itemsize)
        if needed > shutil.disk_usage(folder).free:
            raise ValueError(
                f"The file for {self._name!r} is stored by columns (CSC), and {folder} has no room "
                f"for a copy by rows of {needed / 1e9:,.1f} GB. Set TMPDIR to a larger disk, or "
                "write the file again with X.tocsr()."
            )

    @cached_property
    def _stored(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The entries row by row, the column of each, and where each row's begin."""
        row_starts = np.zeros(self.shape[0] + 1, "int64")
        for _, block in self._column_blocks():
            row_starts += block.indptr
        n_entries = int(row_starts[-1])
        self._require_disk_space(n_entries)
        values = _temporary(n_entries, self.dtype)
        columns = _temporary(n_entries, np.dtype("int32"))
        next_free = row_starts[:-1].copy()
        for first, block in self._column_blocks():
            lengths = np.diff(block.indptr)
            places = np.repeat(next_free - block.indptr[:-1], lengths) + np.arange(block.nnz)
            values[places] = block.data
            columns[places] = block.indices + first
            next_free += lengths
        return values, columns, row_starts


def by_rows(name: str, values: T) -> T | RowCopy:
    """The values in a form that reads by rows. Only anndata's backed CSC matrix needs a copy."""
    is_backed = hasattr(type(values), "group") and hasattr(type(values), "to_memory")
    return RowCopy(name, values) if is_backed and getattr(values, "format", "") == "csc" else values

"""One array of rows, whatever holds it: NumPy, pandas, xarray, SciPy sparse, or a file."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from pm_vae._base import hashed
from pm_vae._base.types import TableLike
from pm_vae._base.validate import quoted
from pm_vae._data import annotated
from pm_vae._data.arrow import ArrowFrame, opened
from pm_vae._data.by_rows import by_rows
from pm_vae._data.labels import can_match, plain_labels
from pm_vae._data.misread import explained_names
from pm_vae._data.native import as_pandas, shape_of
from pm_vae._data.numeric import from_array, from_frame

# A larger array stays the caller's, since holding it twice could exhaust the memory.
_MOST_BYTES_TO_COPY = 2**28


@dataclass(frozen=True, eq=False)
class Binarized:
    """Grey levels that become fresh 0/1 draws in every training batch.

    Outside training, each row has one fixed draw, so that fits are scored on the same data.

    Parameters
    ----------
    images : array_like
        ``uint8`` levels from 0 to 255, or probabilities from 0 to 1, with the rows first.

    Examples
    --------
    >>> approx = pv.fit(data=pv.Binarized(train_images))
    >>> approx.elbo(pv.Binarized(test_images))
    """

    images: TableLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "images", opened(self.images))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `images`."""
        return shape_of(self.images)


def _needs_converting(data: object) -> bool:
    """Whether data must go through NumPy, unlike an array that can be read in slices as it is."""
    if isinstance(data, np.ndarray | pd.Index):
        return True
    if hasattr(data, "chunks"):
        return False
    is_sliceable = all(hasattr(data, part) for part in ("shape", "dtype", "__getitem__"))
    return not is_sliceable or isinstance(data, pd.api.extensions.ExtensionArray)


class Table:
    """Rows that can be read a few at a time, as a dense array with NaN for missing cells.

    An array that is not in memory needs only `shape`, `dtype` and slicing along its first axis.
    """

    def __init__(self, name: str, data: Any, row_axis: int = 0, may_be_empty: bool = False) -> None:
        self.name = name
        data = opened(data)
        self.binarize = isinstance(data, Binarized)
        if self.binarize:
            data = data.images
        if annotated.is_anndata(data):
            data = annotated.matrix(name, data, None)
        # A polars or Arrow frame gains an index in pandas, which does not label its rows.
        has_index = isinstance(data, pd.DataFrame | pd.Series)
        data = as_pandas(data)
        self.index: pd.Index | None = None
        # Labels along the other axes, by their position.
        self.labels: dict[int, pd.Index] = {}
        self.dims: tuple[Hashable, ...] = ()
        self._selections: dict[int, np.ndarray] = {}
        # Whether `values` is still the caller's, who may edit it.
        self.is_borrowed = True

        if isinstance(data, pd.DataFrame | pd.Series):
            self.index = data.index if has_index else None
            is_nameless = isinstance(data, pd.Series) and data.name is None
            values = from_frame(name, data.to_frame(name) if is_nameless else pd.DataFrame(data))
            if isinstance(data, pd.DataFrame):
                self.labels[1] = data.columns
            data = values if data.ndim == 2 else values[:, 0]
        elif isinstance(data, ArrowFrame):
            self.labels = {1: data.columns} if data.ndim == 2 else {}
            data = data.numbers(name)
        elif isinstance(data, annotated.Labelled):
            self.index = data.index
            self.labels[1] = data.columns
            data = data.values
        elif isinstance(data, xr.DataArray):
            self.dims = data.dims
            self.labels = {i: data.indexes[d] for i, d in enumerate(data.dims) if d in data.indexes}
            self.index = self.labels.pop(0, None)
            data = data.data
        data = by_rows(name, data)
        if scipy.sparse.issparse(data):
            data = scipy.sparse.csr_array(data)
        elif _needs_converting(data):
            data = from_array(name, data)
        if row_axis:
            data = np.moveaxis(data, row_axis, 0)
            self.index = None
            self.labels = {}
        self.values = data
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.on_disk = isinstance(data, np.memmap) or not (
            isinstance(data, np.ndarray) or scipy.sparse.issparse(data) or hasattr(data, "device")
        )
        if not self.on_disk and not scipy.sparse.issparse(data):
            self.values = np.asanyarray(data)
        if np.dtype(data.dtype).kind not in "buif":
            raise ValueError(
                f"The data for {name!r} has dtype {data.dtype}, not numbers. Convert it with "
                "astype(float), or code groups with pd.factorize."
            )
        if not self.shape or not (self.shape[0] or may_be_empty):
            raise ValueError(
                f"The data for {name!r} has no rows (its shape is {self.shape}). Pass an array "
                "with at least one row."
            )

    def __len__(self) -> int:
        return self.shape[0]

    def copied(self) -> "Table":
        """A table with values of its own, unless they are on disk or too large to hold twice."""
        if self.on_disk or self.values.size * self.values.dtype.itemsize > _MOST_BYTES_TO_COPY:
            return self
        table = copy.copy(self)
        table.values = self.values.copy()
        table.is_borrowed = False
        return table

    def loaded(self, rows: np.ndarray | slice = slice(None)) -> "Table":
        """Some rows, dense and in memory, with the same labels for the columns."""
        table = Table(self.name, np.array(self.raw(rows)), may_be_empty=True)
        table.is_borrowed = False
        table.labels = {
            axis: labels[self._selections.get(axis, slice(None))]
            for axis, labels in self.labels.items()
        }
        return table

    def conform(
        self, shape: tuple[int, ...], dims: Sequence[str], coords: Mapping[str, np.ndarray]
    ) -> "Table":
        """This table with rows of `shape`, and its labelled columns in the order of `coords`."""
        table = copy.copy(self)
        table._selections = {}
        for axis, dim in enumerate(dims, start=1):
            if can_match(self.labels.get(axis), coords.get(dim)):
                table._selections[axis] = self._positions(self.labels[axis], coords[dim], dim)
        if [n for n in self.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            hint = " For one row, pass data[None]." if self.shape == shape else ""
            hint += explained_names(self.labels.get(1, ()))
            raise ValueError(
                f"Each row of the data for {self.name!r} has shape {self.shape[1:]}, but the model "
                f"expects {shape}. Reshape it to {('rows', *shape)}.{hint}"
            )
        table.shape = (len(self), *shape)
        return table

    def with_shape(self, shape: tuple[int, ...]) -> "Table":
        """This table with rows of another shape: cut short, or padded with NaN."""
        if shape == self.shape[1:]:
            return self
        is_view = isinstance(self.values, np.ndarray) and not self._selections
        values = self.values.reshape(self.shape) if is_view else self.raw(slice(None))
        values = values[(slice(None), *map(slice, shape))]
        if values.shape[1:] != shape:
            added = [(0, 0), *((0, n - m) for n, m in zip(shape, values.shape[1:]))]
            values = np.pad(np.ma.filled(values * 1.0, np.nan), added, constant_values=np.nan)
        table = copy.copy(self)
        table.values, table.shape, table._selections, table.labels = values, values.shape, {}, {}
        table.on_disk = isinstance(values, np.memmap)
        return table

    def _positions(self, given: pd.Index, wanted: np.ndarray, dim: str) -> np.ndarray:
        have, want = plain_labels(given).astype(str), plain_labels(wanted).astype(str)
        if np.array_equal(have, want):
            return np.arange(len(want))
        problems = {
            "lacks": np.setdiff1d(want, have),
            "has the unknown": np.setdiff1d(have, want),
            "repeats": np.unique(have[pd.Index(have).duplicated()]),
        }
        found = [f"{what} {quoted(x.tolist())}" for what, x in problems.items() if len(x)]
        if found or len(have) != len(want):
            raise ValueError(
                f"Along {dim!r}, the data for {self.name!r} {' and '.join(found) or 'differs'}. "
                "Pass the columns that the model was fitted on, with NaN for missing ones."
                + explained_names(problems["has the unknown"].tolist())
            )
        return pd.Index(have).get_indexer(want)

    def raw(self, rows: np.ndarray | slice) -> np.ndarray:
        """Rows as they are stored, before any binarizing."""
        if isinstance(rows, slice) or not self.on_disk:
            block = self.values[rows]
        else:
            block = self._runs(rows)
        if scipy.sparse.issparse(block):
            block = block.toarray()
        if isinstance(block, np.ma.MaskedArray):
            block = np.ma.filled(block.astype("float64"), np.nan)
        block = np.asarray(block)
        for axis, positions in self._selections.items():
            block = block.take(positions, axis)
        return block.reshape(len(block), *self.shape[1:])

    def _runs(self, rows: np.ndarray) -> np.ndarray:
        """Read from a file in as few slices as the rows allow."""
        unique, inverse = np.unique(rows, return_inverse=True)
        runs = np.split(unique, np.flatnonzero(np.diff(unique) > 1) + 1)
        parts = [self.values[int(run[0]) : int(run[-1]) + 1] for run in runs]
        if scipy.sparse.issparse(parts[0]):
            return scipy.sparse.vstack(parts).toarray()[inverse]
        # One call, so that dask reads a chunk once for all the slices in it.
        return np.asarray(np.concatenate(parts))[inverse]

    @property
    def grey_scale(self) -> int:
        return 255 if self.values.dtype == np.uint8 else 1

    def observe(self, block: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """What the model sees of raw rows, given a random key for each."""
        if not self.binarize:
            return block
        size = block[0].size
        keys = hashed.key(keys, "binarize")
        if block.dtype == np.uint8:
            levels = hashed.bits(keys, size, np.uint16) % np.uint16(255)
            return (levels.reshape(block.shape) < block).view(np.uint8)
        drawn = hashed.uniform(keys, size).reshape(block.shape) * self.grey_scale < block
        return np.where(np.isnan(block), np.float32(np.nan), drawn)

"""Parquet files and Arrow datasets, as a frame whose rows stay on disk.

A row group can only be decoded whole, and a batch needs rows from all over a file. So the columns
of an input are decoded once, into a temporary file of plain numbers.
"""

import io
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
import pandas as pd

from pm_vae._base.types import TableLike
from pm_vae._base.validate import quoted
from pm_vae._data.native import as_pandas
from pm_vae._data.numeric import from_frame
from pm_vae._data.sample_size import sampled_rows

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.dataset

T = TypeVar("T")

# Rows are decoded in batches of about this many cells.
_CELLS_PER_BATCH = 2**20
# A digest holds each value of a column that has up to this many.
_MOST_DISTINCT = 4096


@dataclass(frozen=True)
class Coding:
    """How labels become numbers. Two codings with one `key` are the same."""

    key: str
    function: Callable[[pd.DataFrame], TableLike] = field(compare=False)


@dataclass(frozen=True, eq=False)
class ArrowFrame:
    """Some columns of a dataset. With `ndim` 1 it stands for a single column."""

    dataset: "pyarrow.dataset.Dataset"
    n_rows: int
    columns: pd.Index
    ndim: int = 2
    coding: Coding | None = None
    # All selections from one dataset share their copies.
    copies: dict[Hashable, "RowFile"] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.n_rows

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_rows, len(self.columns))[: self.ndim]

    def __getitem__(self, labels: Hashable | list[Hashable]) -> "ArrowFrame":
        if isinstance(labels, list):
            return replace(self, columns=pd.Index(labels))
        return replace(self, columns=pd.Index([labels]), ndim=1)

    def batches(self) -> Iterator["pyarrow.RecordBatch"]:
        # Reading ahead would fill the memory while the rows are converted.
        found = self.dataset.to_batches(
            columns=list(self.columns),
            batch_size=max(1, _CELLS_PER_BATCH // len(self.columns)),
            batch_readahead=0,
            fragment_readahead=0,
            use_threads=False,
        )
        return (batch for batch in found if len(batch))

    def _as_pandas(self, table: "pyarrow.Table") -> pd.DataFrame | pd.Series:
        frame = _frame(table)
        return frame if self.ndim == 2 else frame.iloc[:, 0]

    def loaded(self) -> pd.DataFrame | pd.Series:
        return self._as_pandas(self.dataset.to_table(columns=list(self.columns)))

    @cached_property
    def head(self) -> pd.DataFrame | pd.Series:
        return self._as_pandas(next(self.batches()))

    @cached_property
    def digest(self) -> pd.DataFrame | pd.Series:
        """A sample of the rows, and further ones so that no label or extreme value is lacking."""
        import pyarrow

        wanted, first = sampled_rows(self.n_rows, len(self.columns)), 0
        seen = {label: pd.Index([]) for label in self.columns}
        parts, numbers = [], []
        for batch in self.batches():
            kept = [wanted[(wanted >= first) & (wanted < first + len(batch))] - first]
            for label, column in _frame(batch).items():
                seen[label], news = _news(column.dropna(), seen[label])
                kept.append(news)
            places = np.unique(np.concatenate(kept)).astype(int)
            parts.append(batch.take(places))
            numbers.append(first + places)
            first += len(batch)
        table = pyarrow.Table.from_batches(parts)
        return self._as_pandas(table).set_axis(np.concatenate(numbers))

    def numbers(self, name: str) -> "RowFile":
        key = (tuple(self.columns), self.ndim, self.coding)
        return self.copies.setdefault(key, RowFile(name, self))


def _frame(table: "pyarrow.Table | pyarrow.RecordBatch") -> pd.DataFrame:
    """As ``pd.read_parquet`` would give it, but with the rows numbered."""
    return table.to_pandas(use_threads=False).reset_index(drop=True)


def _news(column: pd.Series, seen: pd.Index) -> tuple[pd.Index, np.ndarray]:
    """The values seen so far, and the rows that bring new ones or, among too many, new extremes."""
    if column.empty or not pd.api.types.is_hashable(column.iloc[0]):
        return seen, np.zeros(0, int)
    if len(seen) < _MOST_DISTINCT:
        new = column[~column.isin(seen)].drop_duplicates().iloc[: _MOST_DISTINCT - len(seen)]
        seen = seen.append(pd.Index(new.to_numpy())) if len(seen) else pd.Index(new.to_numpy())
        if len(seen) < _MOST_DISTINCT:
            return seen, new.index.to_numpy()
    if not (pd.api.types.is_numeric_dtype(column) or column.dtype.kind in "mM"):
        return seen, np.zeros(0, int)
    return seen, np.array([column.idxmin(), column.idxmax()])


def _require_disk_space(name: str, needed: int) -> None:
    folder = tempfile.gettempdir()
    if needed > shutil.disk_usage(folder).free:
        raise ValueError(
            f"The rows of {name!r} take {needed / 1e9:,.1f} GB once they are decoded, and {folder} "
            "has no room for that. Set TMPDIR to a larger disk."
        )


class RowFile:
    """The numbers of an `ArrowFrame`, in a nameless file that is written when it is first read."""

    def __init__(self, name: str, frame: ArrowFrame) -> None:
        self._name, self._frame, self.shape = name, frame, frame.shape
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return RowFile, (self._name, replace(self._frame, copies={}))

    def _written(self, dtype: np.dtype | None) -> tuple[io.BufferedRandom, np.dtype]:
        file, coding = tempfile.TemporaryFile(), self._frame.coding  # noqa: SIM115
        weakref.finalize(self, file.close)
        for number, batch in enumerate(self._frame.batches()):
            frame = as_pandas(_frame(batch))
            values = from_frame(self._name, coding.function(frame) if coding else frame)
            dtype = values.dtype if dtype is None else dtype
            if not np.can_cast(values.dtype, dtype):
                # Whole numbers turn out to have missing cells.
                file.close()
                return self._written(np.dtype("float64"))
            if number == 0:
                _require_disk_space(self._name, math.prod(self.shape) * dtype.itemsize)
            file.write(np.ascontiguousarray(values, dtype).data)
        return file, np.dtype(dtype)

    @cached_property
    def _stored(self) -> tuple[io.BufferedRandom, np.dtype]:
        # A code may be missing in any batch.
        return self._written(np.dtype("float64") if self._frame.coding else None)

    @property
    def dtype(self) -> np.dtype:
        return self._stored[1]

    def __getitem__(self, rows: slice) -> np.ndarray:
        (file, dtype), wanted = self._stored, range(self.shape[0])[rows]
        first, last = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        block = np.empty((last + 1 - first, *self.shape[1:]), dtype)
        with self._lock:
            file.seek(first * math.prod(self.shape[1:]) * dtype.itemsize)
            file.readinto(block.reshape(-1).view("uint8").data)
        return block[:: wanted.step]


def _with_common_schema(dataset: "pyarrow.dataset.FileSystemDataset") -> "pyarrow.dataset.Dataset":
    """Arrow reads all files as it does the first, and leaves empty a column that one lacks."""
    import pyarrow.dataset

    schemas = {part.path: part.physical_schema for part in dataset.get_fragments()}
    if len(set(schemas.values())) < 2:
        return dataset
    columns = {path: _data_columns(schema) for path, schema in schemas.items()}
    for path, own in columns.items():
        if differing := sorted({*own} ^ {*columns[dataset.files[0]]}):
            raise ValueError(
                f"Only one of {dataset.files[0]!r} and {path!r} has the column(s) "
                f"{quoted(differing)}. Give all files the same columns."
            )
    try:
        schema = pyarrow.unify_schemas(
            [dataset.schema, *schemas.values()], promote_options="permissive"
        )
    except pyarrow.ArrowTypeError as error:
        raise ValueError(
            f"The files differ in a column's type ({error}). Make them alike."
        ) from None
    return pyarrow.dataset.FileSystemDataset(
        list(dataset.get_fragments()), schema, dataset.format, dataset.filesystem
    )


def _data_columns(schema: "pyarrow.Schema") -> list[str]:
    """pandas writes its index as columns."""
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in schema.names if name not in index and not name.startswith("__index_")]


def _dataset_at(path: str | os.PathLike[str]) -> "pyarrow.dataset.Dataset":
    path = os.fspath(path)
    if not os.path.exists(path):
        raise ValueError(f"There is no file or folder {path!r}. Pass a Parquet one, or the rows.")
    try:
        import pyarrow.dataset
    except ImportError:
        raise ImportError(f"Reading {path!r} needs pyarrow. Run `pip install pyarrow`.") from None
    # Buffering ahead would hold a whole file in memory.
    options = pyarrow.dataset.ParquetFragmentScanOptions(pre_buffer=False)
    form = pyarrow.dataset.ParquetFileFormat(default_fragment_scan_options=options)
    try:
        dataset = pyarrow.dataset.dataset(os.path.abspath(path), format=form, partitioning="hive")
        return _with_common_schema(dataset)
    except pyarrow.ArrowInvalid as error:
        raise ValueError(
            f"{path!r} cannot be read as Parquet ({error}). Read any other kind of file yourself, "
            "as with pd.read_csv or np.load, and pass the result."
        ) from None


def _is_dataset(data: object) -> bool:
    """It is known by name, since pyarrow need not be installed."""
    return any(x.__name__ == "Dataset" and "pyarrow" in x.__module__ for x in type(data).__mro__)


def opened(data: T) -> T | ArrowFrame:
    """A path or an Arrow dataset as a frame, also within a dict. All else stays."""
    if isinstance(data, dict):
        return cast(T, {key: opened(values) for key, values in data.items()})
    if isinstance(data, Iterator) and not hasattr(data, "__arrow_c_stream__"):
        raise ValueError(
            f"The data is a {type(data).__name__}, whose rows come only once and in one order. "
            "Pass an array or a frame; or for rows that do not fit in memory, a Parquet file or "
            "folder, an Arrow dataset or a memory map."
        )
    if not (isinstance(data, str | os.PathLike) or _is_dataset(data)):
        return data
    dataset: pyarrow.dataset.Dataset = (
        _dataset_at(data) if isinstance(data, str | os.PathLike) else data
    )
    columns = pd.Index(_data_columns(dataset.schema))
    frame = ArrowFrame(dataset, dataset.count_rows(), columns)
    if not (frame.n_rows and len(columns)):
        raise ValueError(f"{data!r} holds no rows. Pass a Parquet file, or a folder of them.")
    return frame


def in_memory(data: T) -> T | pd.DataFrame | pd.Series:
    """What `opened` has left on disk, for the uses that need all rows at once."""
    if isinstance(data, dict):
        return {key: in_memory(values) for key, values in data.items()}
    found = opened(data)
    return found.loaded() if isinstance(found, ArrowFrame) else data


def examples(data: T) -> T | pd.DataFrame | pd.Series:
    """The rows in which a misreading is looked for: all of them, or the first of those on disk."""
    return data.head if isinstance(data, ArrowFrame) else as_pandas(data)


def every_value(data: T) -> T | pd.DataFrame | pd.Series:
    """Rows that show each label and each extreme of a table."""
    return data.digest if isinstance(data, ArrowFrame) else as_pandas(data)

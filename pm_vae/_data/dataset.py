"""The rows that a model is fitted on or asked about: one table for each of its inputs."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pm_vae._base import hashed
from pm_vae._data.batch import Batch, runs
from pm_vae._data.members import Members
from pm_vae._data.table import Table
from pm_vae._model.structure import Input, Observations, Structure

# Rows are read in chunks of about this many cells, which take 16 MB in float64.
_CELLS_PER_CHUNK = 2**21


class Past(NamedTuple):
    """Some groups of new long data, and the rows that they had in the fit."""

    groups: np.ndarray
    rows: "Dataset"
    missing: frozenset[Input]


class Joined(NamedTuple):
    """New long data as it was given, and the pasts that were joined to it."""

    given: "Dataset"
    pasts: Sequence[Past]


@dataclass(frozen=True)
class Dataset:
    tables: dict[Input, Table]
    n_rows: int
    index: pd.Index | np.ndarray | None = None
    # The rows of the tables that belong to this set, where not all do.
    subset: np.ndarray | None = None
    # Where the rows are groups, these stand in for the tables of the indices.
    members: Mapping[Observations, Members] = field(default_factory=dict)
    # For results as a frame: the columns of one that was passed whole, and the frame of each input
    # that came as one.
    columns: Sequence[Hashable] = ()
    frames: Mapping[Input, pd.DataFrame] = field(default_factory=dict)
    # The long frame that series came in.
    long: pd.DataFrame | None = None
    # Whether these are the rows that the model was declared on.
    is_declared: bool = False
    # This is set if groups have their history from the fit after the observations given.
    joined: Joined | None = None

    def __len__(self) -> int:
        return self.n_rows

    @property
    def on_disk(self) -> bool:
        return any(table.on_disk for table in self.tables.values())

    @property
    def is_borrowed(self) -> bool:
        return any(table.is_borrowed for table in self.tables.values())

    def copied(self) -> "Dataset":
        tables = {item: table.copied() for item, table in self.tables.items()}
        frames = {
            item: frame.copy(deep=item not in tables or not tables[item].is_borrowed)
            for item, frame in self.frames.items()
        }
        return replace(self, tables=tables, frames=frames)

    @property
    def row_size(self) -> int:
        times = {axis: len(x.codes) / len(x.sizes) for axis, x in self.members.items()}
        cells = (math.prod(i.shape) * (times[i.within] if i.within else 1) for i in self.inputs)
        return max(1, math.ceil(sum(cells)))

    @property
    def inputs(self) -> list[Input]:
        return [*self.tables, *(axis.index for axis in self.members)]

    def _stored(self, rows: np.ndarray | slice) -> np.ndarray:
        numbers = np.arange(*rows.indices(self.n_rows)) if isinstance(rows, slice) else rows
        return numbers if self.subset is None else self.subset[numbers]

    def sizes(self, axis: Observations) -> np.ndarray:
        """How many observations each row has."""
        sizes = self.members[axis].sizes
        return sizes if self.subset is None else sizes[self.subset]

    def length(self, within: Observations | None) -> int:
        return self.n_rows if within is None else int(self.sizes(within).sum())

    def places(self, rows: slice | np.ndarray, within: Observations | None) -> np.ndarray | slice:
        """Where in a result some rows, or their observations, belong."""
        if within is None:
            return rows
        if self.subset is None:
            return self.members[within].find(self._stored(rows))[0]
        sizes = self.sizes(within)
        if isinstance(rows, slice):
            return slice(sizes[: rows.start].sum(), sizes[: rows.stop].sum())
        return runs((np.cumsum(sizes) - sizes)[rows], sizes[rows])[0]

    def origins(self, within: Observations | None) -> np.ndarray:
        """Where in the tables each row, or each observation, of a result lies."""
        rows = self._stored(slice(None))
        if within is None:
            return rows
        members = self.members[within]
        return np.arange(len(members.codes)) if self.subset is None else members.find(rows)[0]

    def labels(self, structure: Structure) -> dict[str, pd.Index | np.ndarray | None]:
        """The labels of the rows and of their observations, by dim, or None for a mere count."""
        own = {axis.dim: x.labels for axis, x in self.members.items() if self.subset is None}
        return {structure.row_dim: self.index} | own

    def select(self, rows: np.ndarray) -> "Dataset":
        index = rows if self.index is None else self.index[rows]
        subset = rows if self.subset is None else self.subset[rows]
        return replace(self, n_rows=len(rows), index=index, subset=subset)

    def raw(self, rows: np.ndarray | slice, kept: np.ndarray | bool = True) -> Batch:
        """Rows as they are stored. Observations come by group, only for rows that are `kept`."""
        stored = rows if self.subset is None else self.subset[rows]
        if not self.members:
            return {item: table.raw(stored) for item, table in self.tables.items()}
        places: dict[Observations | None, np.ndarray] = {None: self._stored(rows)}
        batch = {}
        for axis, members in self.members.items():
            places[axis], batch[axis.index] = members.find(places[None], kept)
        return batch | {item: table.raw(places[item.within]) for item, table in self.tables.items()}

    def whole(self) -> Batch:
        """All the data, in the order of the results."""
        if not self.members or self.subset is not None:
            return self.read(slice(0, self.n_rows))
        indices = {axis.index: members.codes for axis, members in self.members.items()}
        return indices | {item: table.raw(slice(None)) for item, table in self.tables.items()}

    def observe(self, raw: Batch, keys: np.ndarray) -> Batch:
        return raw | {item: table.observe(raw[item], keys) for item, table in self.tables.items()}

    def read(self, rows: np.ndarray | slice) -> Batch:
        """Rows as the model sees them outside training."""
        return self.observe(self.raw(rows), hashed.key("fixed", self._stored(rows)))

    def chunks(self, size: int | None = None) -> Iterator[slice]:
        size = size or max(1, _CELLS_PER_CHUNK // self.row_size)
        for start in range(0, self.n_rows, size):
            yield slice(start, min(start + size, self.n_rows))

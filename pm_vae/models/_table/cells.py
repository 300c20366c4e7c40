"""A table's data in its model: one container for each block, and what a q reads of them."""

from functools import cached_property, partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.arrow import ArrowFrame
from pm_vae._data.container import hold
from pm_vae._data.times import as_numbers
from pm_vae.models._table.columns import levels_of, name_of
from pm_vae.models._table.decoder import Block, Decoder
from pm_vae.models._table.number import Cell, cell_of


def held(frame: pd.DataFrame | ArrowFrame, block: Block) -> Variable:
    labels, first = list(map(name_of, block.columns)), block.columns[0]
    pm.modelcontext(None).add_coord(block.dims[1], labels)
    part = frame[list(frame.columns[frame.columns.map(str).get_indexer(labels)])]
    convert = partial(as_numbers, clock) if (clock := first.get("clock")) else None
    return hold(f"{block.name}_data", part, block.dims, first["levels"], convert=convert)


class Cells:
    """Each tensor has the rows first. It serves all blocks at once, which keeps the graph small."""

    def __init__(self, decoder: Decoder, data: dict[Block, Variable]) -> None:
        self.decoder, self.data = decoder, data
        self._is_missing = {block: pt.isnan(x.astype("float64")) for block, x in data.items()}

    def missing(self, block: Block) -> Variable:
        return self._is_missing[block].astype("float64")

    def _values(self, has_numbers: bool, filler: float) -> Variable:
        own = [block for block in self.data if block.has_numbers == has_numbers]
        return pt.concatenate(
            [pt.switch(self._is_missing[x], filler, self.data[x]) for x in own], 1
        )

    @cached_property
    def numbers_missing(self) -> Variable:
        return pt.concatenate([self.missing(x) for x in self.data if x.has_numbers], axis=1)

    @cached_property
    def numbers(self) -> Variable:
        return self._values(True, 0.0)

    @cached_property
    def scores(self) -> Cell:
        """By (row, column of numbers)."""
        return cell_of(self.numbers, self.decoder.lines)

    @cached_property
    def flags(self) -> Variable:
        """For each level of each column that has levels. A missing cell has none."""
        sizes = [len(levels_of(column)) for column in self.decoder.discrete]
        codes = self._values(False, -1.0)[:, np.repeat(np.arange(len(sizes)), sizes)]
        return pt.eq(codes, np.concatenate(list(map(np.arange, sizes)))).astype("float64")

    def flags_of(self, block: Block) -> Variable:
        """Those of a block of one column."""
        (column,) = block.columns
        first = self.decoder.levels.index((name_of(column), str(levels_of(column)[0])))
        return self.flags[:, first : first + len(levels_of(column))]

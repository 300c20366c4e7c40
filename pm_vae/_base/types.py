"""The types of what users pass, where several libraries each have a form of it."""

from collections.abc import Mapping
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable


class Shaped(Protocol):
    """A frame, a sparse matrix, an AnnData or an array on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...


# A variable of the model, or its name.
Named: TypeAlias = str | Variable
# The values of one input, with an entry for each row.
TableLike: TypeAlias = ArrayLike | Shaped
# What `data=` takes: one table, or one for each input.
DataLike: TypeAlias = TableLike | Mapping[Named, TableLike]
Seed: TypeAlias = int | np.integer | np.random.Generator | None

"""The types of values of which several libraries each have a form of their own."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

if TYPE_CHECKING:
    import jax


class Shaped(Protocol):
    """A frame, a sparse matrix, an AnnData or an array on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...


# A variable of the model, or its name.
Named: TypeAlias = str | Variable
# The values of one input, with an entry for each row. A path counts, since text is an ArrayLike.
TableLike: TypeAlias = ArrayLike | Shaped
# What `data=` takes: one table, or one for each input.
DataLike: TypeAlias = TableLike | Mapping[Named, TableLike]
Seed: TypeAlias = int | np.integer | np.random.Generator | None
# The labels along one axis.
Labels: TypeAlias = pd.Index | np.ndarray | Sequence[Hashable]
# The labels of one column. For a table, each column has its own, or None if it holds numbers.
Categories: TypeAlias = Sequence[Hashable] | Mapping[str, Sequence[Hashable] | None]
# A graph, or numbers that PyTensor turns into one.
TensorLike: TypeAlias = Variable | ArrayLike
# A shape whose lengths may be graphs.
Shape: TypeAlias = Sequence[Variable | int | None]
# An array as a runner holds it. It is quoted, since JAX is imported only for a fit that uses it.
Array: TypeAlias = "np.ndarray | jax.Array"
# The cells, one for each output, into which an Op's `perform` writes.
Storage: TypeAlias = list[list[np.ndarray | None]]

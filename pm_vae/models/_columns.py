"""What a builder needs to know about its data, and parameters that are scaled to match."""

from collections.abc import Hashable, Sequence

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.transforms import Transform
from pytensor.graph.basic import Variable

from pm_vae._base.types import TableLike
from pm_vae._base.validate import whole_number
from pm_vae._data.sample import moments
from pm_vae._data.sample_size import sampled_rows
from pm_vae._data.table import Table
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.precision import LARGE, LARGEST_VALUE, is_constant
from pm_vae._model.parameters import Fixed, declare


class Columns:
    """The axes of some data, and a sample of its rows."""

    def __init__(self, name: str, data: TableLike) -> None:
        self.name = name
        self.table = Table(name, data)
        self.shape = self.table.shape[1:]
        self.size = int(np.prod(self.shape))

    def dims(self, *choices: Sequence[str]) -> list[Hashable]:
        """The data's own dims, or else the choice that has a name for each of its axes."""
        for names in choices:
            if len(names) == len(self.table.shape):
                return list(self.table.dims or names)
        shapes = " or ".join(f"({', '.join(names)})" for names in choices)
        raise ValueError(f"The data has shape {self.table.shape}. Reshape it to {shapes}.")

    def sample(self) -> np.ndarray:
        values = self.table.raw(sampled_rows(len(self.table), self.size))
        values = np.ascontiguousarray(values, "float64")
        # A fit reports infinite values, with their row.
        return np.where(np.abs(values) < LARGEST_VALUE, values, np.nan)

    def scales(self, shared: bool = False) -> dict[str, np.ndarray]:
        """Each column's centre, and its spread or a `shared` one, which is never 0."""
        values = self.sample()
        centre, spread = moments(values)
        constant = is_constant(values)
        if shared:
            spread = np.full_like(spread, np.sqrt(np.mean(spread**2)))
            constant &= constant.all()
        # A constant's unit must outweigh float32's rounding. A large one is fitted in float64.
        coarse = np.where(np.abs(centre) > LARGE, 1, np.maximum(np.abs(centre), 1))
        return {"centre": centre, "unit": np.where(constant, coarse, spread)}


def layer_sizes(name: str, sizes: ArrayLike) -> list[int]:
    return [whole_number(name, size) for size in np.ravel(sizes).tolist()]


def direct_path(name: str, h: Variable, size: int) -> Variable:
    """A linear path past a decoder's layers. It has no weight decay, so weak links survive."""
    (width,) = ShapeReader({}).shape(h)[1:]
    return h @ declare(name, Fixed(np.zeros((width, size))), "direct")


def within(x: Variable, limit: float) -> Variable:
    """A network's output, squeezed smoothly to less than the limit in size."""
    return limit * pt.tanh(x / limit)


class InUnits(Transform):
    """centre + unit × value, so that the optimizer's steps suit data of any scale."""

    name = "in_units"

    def __init__(self, unit: ArrayLike, centre: ArrayLike = 0.0) -> None:
        self.unit = np.asarray(unit)
        self.centre = np.asarray(centre)

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return (value - self.centre) / self.unit

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return self.centre + self.unit * value


class Above(InUnits):
    """Values over a floor, the `centre`. Without one, a constant column has no best scale."""

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return pt.log(super().forward(value))

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return super().backward(pt.exp(value))


class Softmax(Transform):
    """A simplex in which, unlike in PyMC's, the last entry is no different from the others."""

    name = "softmax"

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return pt.log(value) - pt.log(value).mean(axis=-1, keepdims=True)

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return pt.special.softmax(value, axis=-1)

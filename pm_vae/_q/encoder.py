"""The network of an automatic encoder, from a row's features to the parameters of its q."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import final

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae import nets
from pm_vae._base import limits
from pm_vae._data.sample import Scale
from pm_vae._model.parameters import Fixed, declare
from pm_vae._model.structure import Structure
from pm_vae._model.support import Support, support_of

# Rows up to this size also reach q's mean by a linear path, which is exact for linear models.
_NARROW = 128
# A step of more features than this gets a larger recurrent layer.
_NARROW_STEP = 16


def _flat(x: Variable) -> Variable:
    size = math.prod(x.type.shape[1:]) if None not in x.type.shape[1:] else None
    if size is None:
        raise ValueError(
            "The size of the guide network's output is unknown. End the network with "
            "pt.specify_shape(output, (None, size))."
        )
    return x if x.ndim == 2 else x.reshape((-1, size))


def side_by_side(parts: Sequence[Variable]) -> Variable:
    return _flat(parts[0]) if len(parts) == 1 else pt.concatenate([_flat(x) for x in parts], axis=1)


def hidden_layers(name: str, x: Variable, sizes: Sequence[int]) -> Variable:
    for i, size in enumerate(sizes):
        x = nets.Dense(size, activation="relu", name=f"{name}.{i}")(x)
    return x


def _damped(structure: Structure, inputs: Variable, width: int) -> Variable:
    """Wide rows of pixels, scaled down: Adam moves a unit in proportion to its summed inputs."""
    supports = [support_of(site.rv) for site in structure.sites if site.observed is not None]
    if width <= 256 or not supports or any(s.low < 0 or s.high > 1 for s in supports):
        return inputs
    # Past 1024 columns the optimizer lowers the rate instead.
    return inputs * (256 / min(width, 1024))


def lower_triangle(entries: Variable, size: int) -> Variable:
    """Strictly lower triangular matrices from their packed entries."""
    rows, columns = np.tril_indices(size, -1)
    positions = np.zeros((size, size), int)
    positions[rows, columns] = np.arange(len(rows))
    return entries[:, positions] * np.tri(size, k=-1)


def trunk(
    name: str,
    structure: Structure,
    features: Sequence[Variable],
    sizes: Sequence[int] | None,
    network: Callable[[Variable], Variable] | None,
    first_width: int | None,
) -> tuple[Variable, bool]:
    """The last hidden layer for each row, and whether that is just the features.

    An encoder that has gained inputs since its `first_width` keeps the layout that it had.
    """
    inputs = side_by_side(features)
    width = first_width or inputs.type.shape[1]
    if network is not None:
        hidden = _flat(network(features[0] if len(features) == 1 else inputs))
    else:
        if sizes is None:
            sizes = (400,) if width > 256 else (128, 128) if width > 16 else (64, 64)
        hidden = hidden_layers(name, _damped(structure, inputs, width) if sizes else inputs, sizes)
    is_linear = hidden is inputs
    return side_by_side(
        [hidden, inputs]
    ) if width <= _NARROW and not is_linear else hidden, is_linear


def read_backwards(
    name: str,
    steps: Variable,
    is_live: Variable,
    sizes: Sequence[int] | None = None,
    network: Callable[[Variable], Variable] | None = None,
) -> tuple[Variable, Variable]:
    """By (row, step): a summary of that step and all later ones, and what it has read of the step.

    The last of the sizes is the GRU's.
    """
    *before, last = sizes or [64 if steps.type.shape[2] > _NARROW_STEP else 32]
    read = hidden_layers(name, network(steps) if network else steps, before)
    states = nets.GRU(last, backwards=True, name=f"{name}.gru")(read, is_live)
    length = steps.type.shape[1]
    return pt.specify_shape(states, (None, length, last)), read


@final
class Encoder:
    """The network that reads each row, as `Guide.build` gets it. Its last layers are the guide's.

    Attributes
    ----------
    size : int
        How many numbers the variable has in a row, on PyMC's unconstrained scale.
    loc, scale : TensorVariable of shape (rows, size)
        A location and a positive scale for each row, which start near the prior's.
    """

    def __init__(
        self, name: str, hidden: Variable, size: int, start: Scale | None, support: Support
    ) -> None:
        self.name, self.size, self.support, self._hidden = name, size, support, hidden
        self._centre, self._unit = (x.ravel() for x in start or np.array([[0.0], [1.0]]))

    def output(self, name: str, size: int, gain: float = 0.1) -> Variable:
        """A further linear layer, of shape (rows, size). It starts at about `gain` around 0."""
        shape, name = (self._hidden.type.shape[1], size), f"{self.name}.{name}"
        limits.require_room_for(name, shape)
        limit = gain / math.sqrt(shape[0])
        bias = declare(f"{name}.bias", Fixed(np.zeros(size)), "bias")
        weight = declare(f"{name}.weight", lambda rng: rng.uniform(-limit, limit, shape), "weight")
        return self._hidden @ weight + bias

    @cached_property
    def loc(self) -> Variable:
        return self._centre + self._unit * self.output("loc", self.size, gain=1)

    @cached_property
    def scale(self) -> Variable:
        return self._unit * pt.softplus(self.output("scale", self.size))

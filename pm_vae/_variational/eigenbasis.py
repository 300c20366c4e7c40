"""Adam in the eigenbasis of a layer's gradients: SOAP (Vyas and others 2024).

Steps rotate the gradient and gather its covariance. The eigendecompositions are made between steps,
in NumPy, which costs no compiling and keeps them out of the loop.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from pytensor.scalar.basic import Mul
from pytensor.tensor.math import Dot
from threadpoolctl import ThreadpoolController

from pm_vae._graph.looping import until
from pm_vae._graph.walk import op_of


@dataclass(frozen=True)
class Constants:
    """The numbers of the method.

    Attributes
    ----------
    longest_side, longest_side_of_kernel
        A longer side is not rotated. A kernel is used at every pixel, so it can bear a longer one.
    mean_decay, square_decay, covariance_decay
        How much of each running mean is kept at an update.
    steps_per_covariance, steps_per_decomposition
        Steps between updates of the covariances, and of the bases.
    least_floor, relative_floor
        A layer's floor is the first, plus the second times its root mean square gradient.
    """

    longest_side: int = 320
    longest_side_of_kernel: int = 640
    mean_decay: float = 0.9
    square_decay: float = 0.99
    covariance_decay: float = 0.95
    steps_per_covariance: int = 10
    steps_per_decomposition: int = 200
    least_floor: float = 1e-8
    relative_floor: float = 1e-3


CONSTANTS = Constants()
# The steps of the first decompositions, which are closer since the bases go stale fastest then.
_EARLY = np.cumsum([10] * 6 + [12] * 4 + [17] + [25] * 3 + [50] * 4 + [100] * 4).tolist()

_threads = cache(ThreadpoolController)


def _shared(value: np.ndarray) -> Variable:
    return pytensor.shared(value, shape=value.shape)


def _factors(x: Variable) -> tuple[Variable, Variable] | None:
    """Two matrices whose product is `x`, as a dense layer's inputs and its outputs' gradients."""
    op = op_of(x)
    if isinstance(getattr(op, "core_op", op), Dot) and all(y.ndim == 2 for y in x.owner.inputs):
        return tuple(x.owner.inputs)
    if isinstance(op, Mul) and len(x.owner.inputs) == 2:
        product, scale = x.owner.inputs
        found = _factors(product) if all(scale.broadcastable) else None
        if found:
            return found[0], found[1] * scale
    return None


@dataclass(frozen=True, eq=False)
class Side:
    """The inputs of a layer (axis 0) or its outputs (axis 1)."""

    axis: int
    basis: Variable
    # Of the gradient, in that basis.
    covariance: Variable


@dataclass(frozen=True, eq=False)
class Layer:
    """The optimizer's arrays for one weight, taken as a matrix. The moments are rotated."""

    sides: Sequence[Side]
    mean: Variable
    square: Variable
    # Added to the root of `square`, or directions that hold only rounding would get full steps.
    floor: Variable

    @classmethod
    def of_weight(cls, shape: tuple[int, ...]) -> "Layer":
        longest = CONSTANTS.longest_side_of_kernel if len(shape) > 2 else CONSTANTS.longest_side
        shape = (math.prod(shape[:-1]), shape[-1])
        sides = [
            Side(axis, _shared(np.eye(n)), _shared(np.zeros((n, n))))
            for axis, n in enumerate(shape)
            if 1 < n <= longest
        ]
        floor = _shared(np.array(CONSTANTS.least_floor))
        return cls(sides, _shared(np.zeros(shape)), _shared(np.zeros(shape)), floor)

    def into(self, gradient: Variable, n_rows: int) -> Variable:
        shape = self.mean.type.shape
        # Where the batch is shorter than the other side, rotating a factor is less work.
        early = [side for side in self.sides if n_rows < shape[1 - side.axis]]
        factors = _factors(gradient) if early else None
        if factors:
            left, right = factors
            for side in early:
                if side.axis:
                    right = right @ side.basis
                else:
                    left = (left.T @ side.basis).T
            x, rest = left @ right, [side for side in self.sides if side not in early]
        else:
            x, rest = gradient.reshape(shape), list(self.sides)
        for side in rest:
            x = x @ side.basis if side.axis else side.basis.T @ x
        return x

    def back(self, x: Variable) -> Variable:
        for side in self.sides:
            x = x @ side.basis.T if side.axis else side.basis @ x
        return x


def directions(
    rotated: Mapping[Layer, Variable],
) -> tuple[list[Variable], dict[Variable, Variable]]:
    """From rotated gradients, each layer's step at a rate of 1, and the updates of all arrays."""
    count, every = _shared(np.zeros(())), CONSTANTS.steps_per_covariance
    beta1, beta2 = CONSTANTS.mean_decay, CONSTANTS.square_decay
    # The count circles once both corrections are 1, since float32 would stop at 2**24.
    t = pt.switch(count < 1000 * every, count, count - every) + 1
    updates, found = {count: t}, []
    size = pt.sqrt(1 - beta2**t) / (1 - beta1**t)
    for layer, x in rotated.items():
        updates[layer.mean] = mean = beta1 * layer.mean + (1 - beta1) * x
        updates[layer.square] = square = beta2 * layer.square + (1 - beta2) * x**2
        updates |= {x: x for x in (layer.floor, *(side.basis for side in layer.sides))}
        found.append(layer.back(size * mean / (pt.sqrt(square) + layer.floor)))
    return found, updates | _gathered(rotated, pt.eq(t % every, 0) | (t < 3 * every))


def _gathered(rotated: Mapping[Layer, Variable], is_due: Variable) -> dict[Variable, Variable]:
    # A loop of one pass or none is a branch that computes nothing when it is not taken.
    is_done, decay = pt.scalar(dtype="bool"), CONSTANTS.covariance_decay
    start, following = {}, []
    for layer, gradient in rotated.items():
        x = gradient * pt.switch(is_done, 0.0, math.sqrt(1 - decay))
        for side in layer.sides:
            old = side.covariance.type()
            start[old] = side.covariance
            following.append(decay * old + (x.T @ x if side.axis else x @ x.T))
    found = until(start | {is_done: ~is_due}, [*following, pt.constant(np.True_)], 1)
    return dict(zip(start.values(), found))


def next_decomposition(step: int) -> int:
    every = CONSTANTS.steps_per_decomposition
    return next((x for x in _EARLY if x > step), (step // every + 1) * every)


def _decomposed(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Among equal eigenvalues, as of unused directions, rounding would else choose the vectors.
    ramp = np.linspace(0, 1e-8 * np.trace(covariance), len(covariance))
    return np.linalg.eigh(covariance + np.diag(ramp))


def in_new_bases(
    layers: Sequence[Layer], state: Mapping[Variable, ArrayLike]
) -> dict[Variable, np.ndarray]:
    """The arrays that change when each basis moves to the eigenvectors of its covariance."""
    new = {}
    # More threads would gain nothing at these sizes, and then spin beside the steps.
    with _threads().limit(limits=1):
        for layer in layers:
            mean, square = np.asarray(state[layer.mean]), np.asarray(state[layer.square])
            for side in layer.sides:
                values, vectors = _decomposed(np.asarray(state[side.covariance], "float64"))
                basis = np.asarray(state[side.basis]) @ vectors
                # A Newton step to the nearest orthogonal matrix, or rounding would pile up.
                new[side.basis] = 1.5 * basis - 0.5 * basis @ (basis.T @ basis)
                new[side.covariance] = np.diag(values)
                if side.axis:
                    mean, square = mean @ vectors, square @ vectors**2
                else:
                    mean, square = vectors.T @ mean, vectors.T**2 @ square
            typical = np.sqrt(square.mean(dtype="float64"))
            floor = CONSTANTS.least_floor + CONSTANTS.relative_floor * typical
            new |= {layer.mean: mean, layer.square: square, layer.floor: floor}
    return new

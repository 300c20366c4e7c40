"""Adam in the eigenbasis of a layer's gradients: SOAP (Vyas and others 2024).

Steps rotate the gradient and gather its covariance. The bases are turned between steps, in NumPy,
which costs no compiling and keeps the decomposition out of the loop.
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

# The longest side that is rotated. A kernel is used at every pixel, so it can bear a longer one.
_LONGEST, _LONGEST_OF_KERNEL = 320, 640
# How much of each running mean is kept at an update.
_MEAN, _SQUARE, _COVARIANCE = 0.9, 0.99, 0.95
# Steps between updates of the covariances, and between turns of the bases.
_GATHER, _TURN = 10, 200
# The bases go stale fastest at the start.
_EARLY_TURNS = np.cumsum([10] * 6 + [12] * 4 + [17] + [25] * 3 + [50] * 4 + [100] * 4).tolist()
_TINY, _FLOOR = 1e-8, 1e-3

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
        if all(scale.broadcastable) and (found := _factors(product)):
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
        longest = _LONGEST_OF_KERNEL if len(shape) > 2 else _LONGEST
        shape = (math.prod(shape[:-1]), shape[-1])
        sides = [
            Side(axis, _shared(np.eye(n)), _shared(np.zeros((n, n))))
            for axis, n in enumerate(shape)
            if 1 < n <= longest
        ]
        return cls(sides, *map(_shared, (np.zeros(shape), np.zeros(shape), np.array(_TINY))))

    def into(self, gradient: Variable, n_rows: int) -> Variable:
        shape = self.mean.type.shape
        # Where the batch is shorter than the other side, rotating a factor is less work.
        early = [side for side in self.sides if n_rows < shape[1 - side.axis]]
        if early and (factors := _factors(gradient)):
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
    count = _shared(np.zeros(()))
    # The count circles once both corrections are 1, since float32 would stop at 2**24.
    t = pt.switch(count < 1000 * _GATHER, count, count - _GATHER) + 1
    updates, found = {count: t}, []
    size = pt.sqrt(1 - _SQUARE**t) / (1 - _MEAN**t)
    for layer, x in rotated.items():
        updates[layer.mean] = mean = _MEAN * layer.mean + (1 - _MEAN) * x
        updates[layer.square] = square = _SQUARE * layer.square + (1 - _SQUARE) * x**2
        updates |= {x: x for x in (layer.floor, *(side.basis for side in layer.sides))}
        found.append(layer.back(size * mean / (pt.sqrt(square) + layer.floor)))
    return found, updates | _gathered(rotated, pt.eq(t % _GATHER, 0) | (t < 3 * _GATHER))


def _gathered(rotated: Mapping[Layer, Variable], is_due: Variable) -> dict[Variable, Variable]:
    # A loop of one pass or none is a branch that computes nothing when it is not taken.
    is_done = pt.scalar(dtype="bool")
    start, following = {}, []
    for layer, gradient in rotated.items():
        x = gradient * pt.switch(is_done, 0.0, math.sqrt(1 - _COVARIANCE))
        for side in layer.sides:
            start[old := side.covariance.type()] = side.covariance
            following.append(_COVARIANCE * old + (x.T @ x if side.axis else x @ x.T))
    found = until(start | {is_done: ~is_due}, [*following, pt.constant(np.True_)], 1)
    return dict(zip(start.values(), found))


def next_turn(step: int) -> int:
    return next((x for x in _EARLY_TURNS if x > step), (step // _TURN + 1) * _TURN)


def _decomposed(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Among equal eigenvalues, as of unused directions, rounding would else choose the vectors.
    ramp = np.linspace(0, 1e-8 * np.trace(covariance), len(covariance))
    return np.linalg.eigh(covariance + np.diag(ramp))


def turn(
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
            floor = _TINY + _FLOOR * np.sqrt(square.mean(dtype="float64"))
            new |= {layer.mean: mean, layer.square: square, layer.floor: floor}
    return new

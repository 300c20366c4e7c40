"""The best Gaussian for each row's density, by Newton's method on smoothed gradients.

The gradients at a Gaussian's centre and at √3 standard deviations along each of its axes give the
mean gradient and, by Price's theorem, the mean curvature: the natural parameters of a better
Gaussian (Opper and Archambeau 2009). So the method needs no second derivative, bears a kink,
and is exact in one step for a linear model. Rows never read each other.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pm_vae._graph.looping import until

# In standard deviations. Three such points along an axis are Gauss and Hermite's rule.
REACH = math.sqrt(3)
# Steps after which a row counts as unsettled.
_MOST_NEWTON_STEPS = 100
# Up to this size, a matrix product is written out.
LARGEST_WRITTEN_OUT = 8
# A row is done when its next step is under this many standard deviations.
TOLERANCE = 0.05


class Solution(NamedTuple):
    mean: Variable
    # Lower triangular.
    chol: Variable
    # How far the density is from a Gaussian along each axis. Both are 0 for a linear model.
    skew: Variable
    misfit: Variable
    # 1 for a row whose steps had not settled at their limit, and else 0.
    unsettled: Variable


def n_points(size: int) -> int:
    return 2 * size + 1


def diagonal(chol: Variable) -> Variable:
    """The diagonal of each row's matrix."""
    return (chol * pt.eye(chol.type.shape[-1] or chol.shape[-1])).sum(axis=-1)


def log_volume(chol: Variable) -> Variable:
    return pt.log(diagonal(chol)).sum(axis=1)


def product(a: Variable, b: Variable) -> Variable:
    """The product of each row's matrices. For small ones, a library call would cost the most."""
    is_small = (a.type.shape[-1] or math.inf) <= LARGEST_WRITTEN_OUT
    return (a[:, :, :, None] * b[:, None]).sum(axis=2) if is_small else a @ b


def inverse_cholesky(precision: Variable, size: int, is_strict: bool = False) -> Variable:
    """A lower triangular U with U Uᵀ the inverse of `precision`, by Gaussian elimination.

    Along a direction in which that is not positive, U doubles, to get out of a heavy tail. If it
    `is_strict`, U is NaN there.
    """
    basis, columns = pt.constant(np.eye(size)[None]), []
    for k in reversed(range(size)):
        pivot = precision[:, k, k]
        scale = pt.sqrt(pivot if is_strict else pt.switch(pivot > 1e-12, pivot, 0.25))[:, None]
        row, column = precision[:, k] * (np.arange(size) < k) / scale, basis[:, :, k] / scale
        precision = precision - row[:, :, None] * row[:, None]
        basis = basis - column[:, :, None] * row[:, None]
        columns.append(column)
    return pt.stack(columns[::-1], axis=2)


class _Evaluation(NamedTuple):
    """What the points of one Gaussian show. A step is in units of that Gaussian."""

    elbo: Variable
    shift: Variable
    stretch: Variable
    skew: Variable
    misfit: Variable
    # The length of the step, in the standard deviations that it leads to.
    length: Variable


def _evaluate(
    density: Callable[[Variable], Variable], mean: Variable, chol: Variable
) -> _Evaluation:
    size = mean.type.shape[1]
    arms = REACH * chol.mT
    points = pt.concatenate([mean[:, None], mean[:, None] + arms, mean[:, None] - arms], axis=1)
    flat = pt.specify_shape(points.reshape((-1, size)), (None, size))
    values = density(flat)
    gradients = pytensor.grad(values.sum(), flat).reshape((-1, n_points(size), size))
    gradients = product(pt.specify_shape(gradients, (None, n_points(size), size)), chol)
    values = values.reshape((-1, n_points(size)))
    up, down = slice(1, size + 1), slice(size + 1, None)
    bend = (values[:, up] + values[:, down] - 2 * values[:, :1]) / REACH**2
    skew = (gradients[:, up] + gradients[:, down] - 2 * gradients[:, :1]).sum(axis=1) / (
        2 * REACH**2
    )
    precision = (gradients[:, down] - gradients[:, up]) / (2 * REACH)
    stretch = inverse_cholesky((precision + precision.mT) / 2, size)
    whitened = (stretch * (gradients[:, 0] + skew)[:, :, None]).sum(axis=1)
    return _Evaluation(
        values[:, 0] + bend.sum(axis=1) / 2 + log_volume(chol),
        (stretch * whitened[:, None]).sum(axis=2),
        stretch - np.eye(size),
        skew,
        pt.sqrt(skew**2 + (bend + (precision * np.eye(size)).sum(axis=2)) ** 2),
        pt.sqrt((whitened**2).sum(axis=1) + ((stretch - np.eye(size)) ** 2).sum(axis=(1, 2))),
    )


def _choose(condition: Variable, a: Variable | float, b: Variable) -> Variable:
    return pt.switch(pt.shape_padright(condition, b.ndim - 1), a, b)


def solve(
    density: Callable[[Variable], Variable],
    mean: Variable,
    chol: Variable,
    skip: Variable | int = 0,
    is_linear: bool = False,
) -> Solution:
    """Solve from a start, which a `skip` above 0 leaves as it is. No gradient passes through.

    `density` takes `n_points` consecutive points for each row, and gives a value for each. If it
    `is_linear`, the first step is taken on trust.
    """
    size, zeros = mean.type.shape[1], pt.zeros_like(mean)
    # The best Gaussian so far, what its points showed, and how much of that step to try next.
    first = [mean, chol, zeros[:, 0] - np.inf, zeros, 0 * chol, zeros, zeros, zeros[:, 0]]
    first += [zeros[:, 0] + 1, pt.zeros_like(mean[:, 0], "bool")]
    state = [pt.tensor(dtype=x.dtype, shape=(None, *[size] * (x.ndim - 1))) for x in first]
    mean, chol, *seen, rate, done = state
    best = _Evaluation(*seen)

    def moved(
        mean: Variable, chol: Variable, evaluation: _Evaluation, rate: Variable
    ) -> list[Variable]:
        shift, stretch = rate[:, None] * evaluation.shift, rate[:, None, None] * evaluation.stretch
        return [mean + (chol * shift[:, None]).sum(axis=2), chol + product(chol, stretch)]

    tried = moved(mean, chol, best, rate)
    evaluation = _evaluate(density, *tried)
    is_finite = abs(evaluation.elbo + evaluation.length) < np.inf
    is_better = is_finite & (evaluation.elbo > best.elbo) & ~done
    kept = [_choose(is_better, new, old) for new, old in zip([*tried, *evaluation], state)]
    # Until a density has been finite, its points draw in towards the start.
    is_lost = pt.isinf(_Evaluation(*kept[2:]).elbo)
    kept[1] = _choose(is_lost, kept[1] / 10, kept[1])
    new_rate = pt.switch(is_better | is_lost, pt.minimum(3 * rate, 1), rate / 4)
    new_rate = pt.switch(done, rate, new_rate)
    length = _Evaluation(*kept[2:]).length * pt.switch(is_better, 1, new_rate)
    is_done = done | (~is_lost & (length < (np.inf if is_linear else TOLERANCE)))
    start = dict(zip(state, first)) | {pt.scalar(dtype="bool"): pt.gt(skip, 0)}
    last = until(start, [*kept, new_rate, is_done, is_done.all()], _MOST_NEWTON_STEPS)
    mean, chol, *seen, rate, done, _ = map(disconnected_grad, last)
    best = _Evaluation(*seen)
    # The last step is too small to need an evaluation.
    mean, chol = moved(mean, chol, best, rate * done)
    return Solution(mean, chol, best.skew, best.misfit, 1.0 - done)

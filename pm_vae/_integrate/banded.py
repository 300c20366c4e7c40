"""The best Gaussian for each series, whose precision is a band with a border.

A series has some values at each step, and some that hold for all steps. A step's terms read only
its window: the last few steps and those constant values. Each window's gradients at the points of
Gauss and Hermite's rule give its mean gradient and curvature, as in `newton`. A pass backwards and
one forwards then solve for the next Gaussian, so a linear model is exact in one step, and the cost
grows linearly with the length. Arrays are by (step, row).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pm_vae._graph.looping import until
from pm_vae._graph.recurrence import entry_of, recur
from pm_vae._integrate.newton import REACH, TOLERANCE, diagonal, inverse_cholesky, n_points

# Steps after which a series counts as unsettled.
_MOST_NEWTON_STEPS = 60

# From values by (row, step, value), constant values, a weight for each step's terms and one for
# all other terms, to each row's log density.
Density = Callable[[Variable, Variable, Variable, Variable], Variable]


class Gaussian(NamedTuple):
    """Each step is given the state before it: the last few steps, and then the constant values."""

    mean: Variable
    constant_mean: Variable
    # On the state's distance from its mean.
    slopes: Variable
    # Lower triangular factors of the covariances.
    root: Variable
    constant_root: Variable
    # Of all the values in a window.
    variances: Variable


class _Evaluation(NamedTuple):
    """What the points of a Gaussian show. The constant values' parts lie at the first step."""

    elbo: Variable
    gradient: Variable
    curvature: Variable
    # The length of the next step, in standard deviations.
    length: Variable


def _times(a: Variable, b: Variable) -> Variable:
    return (a[..., None] * b[..., None, :, :]).sum(axis=-2)


def _applied(a: Variable, x: Variable) -> Variable:
    return (a * x[..., None, :]).sum(axis=-1)


def _root_of_inverse(matrices: Variable, size: int) -> Variable:
    if not size:
        return matrices
    flat = pt.specify_shape(matrices.reshape((-1, size, size)), (None, size, size))
    found = inverse_cholesky(flat, size, is_strict=True).reshape(matrices.shape)
    return pt.specify_shape(found, (*[None] * (matrices.ndim - 2), size, size))


def _where(is_first: Variable, first: Variable, second: Variable, row_axis: int) -> Variable:
    return pt.switch(pt.shape_padright(is_first, second.ndim - 1 - row_axis), first, second)


@dataclass(frozen=True)
class Band:
    """A window holds `reach` earlier steps of `size` values, the present one, and `n_constant`."""

    n_steps: int
    size: int
    reach: int
    n_constant: int

    @property
    def n_past(self) -> int:
        return self.reach * self.size

    @property
    def n_timed(self) -> int:
        return self.n_past + self.size

    @property
    def width(self) -> int:
        return self.n_timed + self.n_constant

    @property
    def n_state(self) -> int:
        return self.n_past + self.n_constant

    @property
    def n_evaluations(self) -> int:
        return (self.reach + 1) * n_points(self.width)

    @property
    def _present(self) -> slice:
        return slice(self.n_past, self.n_timed)

    def _before(self, x: Variable, axis: int = -1) -> Variable:
        """Of a window, the state that its step is given."""
        return self._without(x, self._present, axis)

    def _after(self, x: Variable, axis: int = -1) -> Variable:
        """Of a window, the state that it leaves to the next step."""
        return self._without(x, slice(0, self.size), axis)

    @staticmethod
    def _without(x: Variable, part: slice, axis: int) -> Variable:
        lead = (slice(None),) * (axis % x.ndim)
        return pt.concatenate([x[*lead, : part.start], x[*lead, part.stop :]], axis)

    def _window(self, state: Variable, present: Variable, axis: int = -1) -> Variable:
        lead = (slice(None),) * (axis % state.ndim)
        past, constant = state[*lead, : self.n_past], state[*lead, self.n_past :]
        return pt.concatenate([past, present, constant], axis)

    def _backwards(self, curvature: Variable, gradient: Variable) -> list[Variable]:
        """An information filter. It gives each step's Gaussian given the state before it."""
        own, slope, count = entry_of(curvature), entry_of(gradient), self.n_state
        message, pull = pt.tensor(shape=(None, count, count)), pt.tensor(shape=(None, count))
        joint = pt.inc_subtensor(own[:, self.size :, self.size :], message)
        total = pt.inc_subtensor(slope[:, self.size :], pull)
        root = _root_of_inverse(joint[:, self._present, self._present], self.size)
        covariance, across = _times(root, root.mT), self._before(joint[:, self._present])
        slopes = -_times(covariance, across)
        shift = _applied(covariance, total[:, self._present])
        earlier = self._before(self._before(joint), 1) + _times(across.mT, slopes)
        pulled = self._before(total) - _applied(across.mT, shift)
        n_rows = gradient.shape[1]
        starts = {message: pt.zeros((n_rows, count, count)), pull: pt.zeros((n_rows, count))}
        outputs = [earlier, pulled, slopes, root, shift]
        return recur({own: curvature, slope: gradient}, starts, outputs, backwards=True)

    def _forwards(self, slopes: Variable, added: Variable, constant: Variable) -> Variable:
        """Each step's distance from its mean, given what it adds and the constant values'."""
        slope, own = entry_of(slopes), entry_of(added)
        state = pt.tensor(shape=(None, self.n_state))
        present = _applied(slope, state) + own
        start = pt.concatenate([pt.zeros((added.shape[1], self.n_past)), constant], axis=1)
        following = self._after(self._window(state, present))
        return recur({slope: slopes, own: added}, {state: start}, [following, present])[1]

    def _covariances(self, slopes: Variable, roots: Variable, constant_root: Variable) -> Variable:
        """Of each window. Steps before the first have unit variance, and nothing reads them."""
        slope, root, count = entry_of(slopes), entry_of(roots), self.n_state
        state = pt.tensor(shape=(None, count, count))
        across = _times(slope, state)
        own = _times(across, slope.mT) + _times(root, root.mT)
        window = self._window(self._window(state, across.mT), self._window(across, own), 1)
        start = pt.zeros((roots.shape[1], count, count)) + np.eye(count)
        constant = _times(constant_root, constant_root.mT)
        start = pt.set_subtensor(start[:, self.n_past :, self.n_past :], constant)
        following = self._after(self._after(window), 1)
        return recur({slope: slopes, root: roots}, {state: start}, [following, window])[1]

    def _stepped(
        self, old: Gaussian, curvature: Variable, gradient: Variable
    ) -> tuple[Gaussian, Variable]:
        """The Gaussian of that curvature after Newton's step, and its windows' covariances."""
        messages, pulls, slopes, root, shift = self._backwards(curvature, gradient)
        constant = slice(self.n_past, None)
        constant_root = _root_of_inverse(messages[0, :, constant, constant], self.n_constant)
        moved = _applied(constant_root, _applied(constant_root.mT, pulls[0, :, constant]))
        mean = old.mean + self._forwards(slopes, shift, moved)
        covariances = self._covariances(slopes, root, constant_root)
        parts = (slopes, root, constant_root, diagonal(covariances))
        return Gaussian(mean, old.constant_mean + moved, *parts), covariances

    def _at_points(self, density: Density, q: Gaussian, arms: Variable) -> list[Variable]:
        """The density by (point, row), and each window's gradient by (step, row, point).

        Windows overlap, so they take turns. In each turn those that are evaluated lie end to end.
        """
        n_turns, count, n_rows = self.reach + 1, n_points(self.width), arms.shape[1]
        steps, turns = np.arange(self.n_steps), np.arange(n_turns)[:, None]
        timed = arms[..., : self.n_timed].reshape((-1, n_rows, count, n_turns, self.size))
        timed = pt.concatenate([timed, pt.zeros_like(timed[: self.reach])])
        ahead = (turns - steps) % n_turns
        moves = timed.transpose(0, 3, 1, 2, 4)[steps + ahead, self.reach - ahead]
        points = (q.mean[:, :, None] + moves).transpose(0, 3, 2, 1, 4)
        points = points.reshape((n_turns * count, n_rows, self.n_steps, self.size))
        constants = (q.constant_mean[:, None] + arms[0, ..., self.n_timed :]).swapaxes(0, 1)
        constants = pt.concatenate([constants] * n_turns)
        weights = pt.constant(np.repeat(ahead == 0, count, axis=0) * 1.0)

        x = pt.tensor(shape=(None, self.n_steps, self.size))
        constant, weight = pt.tensor(shape=(None, self.n_constant)), entry_of(weights)
        value = density(x, constant, weight, weight[-1])
        slopes = pytensor.grad(value.sum(), [x, constant], disconnected_inputs="ignore")
        sequences = {x: points, constant: constants, weight: weights}
        values, of_steps, of_constants = recur(sequences, {}, [value, *slopes])

        of_steps = of_steps.reshape((n_turns, count, n_rows, self.n_steps, self.size))
        of_steps = of_steps.transpose(0, 3, 2, 1, 4)
        of_steps = pt.concatenate([pt.zeros_like(of_steps[:, : self.reach]), of_steps], axis=1)
        of_steps = of_steps[steps[:, None] % n_turns, steps[:, None] + turns.T]
        of_steps = of_steps.transpose(0, 2, 3, 1, 4).reshape((-1, n_rows, count, self.n_timed))
        of_constants = of_constants.reshape((n_turns, count, n_rows, self.n_constant)).sum(axis=0)
        at_first = of_constants.swapaxes(0, 1) * (steps == 0)[:, None, None, None]
        gradients = pt.concatenate([of_steps, at_first], axis=3)
        values = values.reshape((n_turns, count, n_rows)).sum(axis=0)
        return [values, pt.specify_shape(gradients, (None, None, count, self.width))]

    def _by_value(self, gradient: Variable) -> Variable:
        """Each step's values lie in several windows. Their whole gradient goes to their own."""
        total = gradient[..., self._present]
        for lag in range(1, self.reach + 1):
            first = self.n_past - lag * self.size
            total = pt.inc_subtensor(total[:-lag], gradient[lag:, :, first : first + self.size])
        zeros = pt.zeros_like(gradient[..., : self.n_past])
        return pt.concatenate([zeros, total, gradient[..., self.n_timed :]], axis=2)

    def _evaluate(
        self, density: Density, q: Gaussian, curvature: Variable, covariances: Variable
    ) -> _Evaluation:
        width, timed = self.width, self.n_timed
        inverse = _root_of_inverse(covariances, width)
        # Each row is an axis. Only the last ones move the constant values, alike in all windows.
        axes = _times(inverse.mT, covariances) * np.tri(width)
        arms = pt.concatenate([pt.zeros_like(axes[:, :, :1]), REACH * axes, -REACH * axes], axis=2)
        values, gradients = self._at_points(density, q, arms)
        centre, up, down = gradients[:, :, 0], gradients[:, :, 1:-width], gradients[:, :, -width:]
        gradient = centre + (up + down - 2 * centre[:, :, None]).sum(axis=2) / (2 * REACH**2)
        whitened = _times(down - up, axes.mT) / (2 * REACH)
        # The constant values' gradient is of all windows, so their slopes come from symmetry.
        is_timed = np.arange(width) < timed
        is_mirrored = np.outer(is_timed, ~is_timed)
        whitened = pt.switch(is_mirrored, whitened.mT, whitened)
        target = _times(_times(inverse, (whitened + whitened.mT) / 2), inverse.mT)

        mean = values[0] + (values[1:] - values[0]).sum(axis=0) / (2 * REACH**2)
        entropy = pt.log(diagonal(q.root)).sum(axis=(0, 2))
        entropy += pt.log(diagonal(q.constant_root)).sum(axis=1)
        gradient = self._by_value(gradient)
        squares = (gradient**2 * q.variances).sum(axis=2)
        squares += ((target - curvature) * covariances).sum(axis=(2, 3)) ** 2
        return _Evaluation(mean + entropy, gradient, target, pt.sqrt(squares.sum(axis=0)))

    def start(self, mean: Variable, constant_mean: Variable, sd: float) -> Gaussian:
        """A Gaussian of independent values."""
        n_rows = mean.shape[1]
        return Gaussian(
            mean,
            constant_mean,
            pt.zeros((self.n_steps, n_rows, self.size, self.n_state)),
            pt.zeros((self.n_steps, n_rows, self.size, self.size)) + sd * np.eye(self.size),
            pt.zeros((n_rows, self.n_constant, self.n_constant)) + sd * np.eye(self.n_constant),
            pt.zeros((self.n_steps, n_rows, self.width)) + sd**2,
        )

    def solve(self, density: Density, start: Gaussian) -> Gaussian:
        """Rows never read each other."""
        is_own = np.zeros((self.n_steps, 1, self.width))
        is_own[:, :, self._present] = is_own[0, :, self.n_timed :] = 1
        first = (is_own / start.variances)[..., None] * np.eye(self.width)
        zeros = pt.zeros_like(start.mean[0, :, 0])
        seen = _Evaluation(zeros - math.inf, pt.zeros_like(start.variances), first, zeros)
        # The best Gaussian so far, its curvature, what its points showed, and the next share.
        firsts = [*start, first, *seen, zeros + 1, zeros > 0]
        row_axes = [1, 0, 1, 1, 0, 1, 1, 0, 1, 1, 0, 0, 0]
        state = [x.type() for x in firsts]
        q, curvature, best = Gaussian(*state[:6]), state[6], _Evaluation(*state[7:11])
        rate, done = state[11:]

        mixed = curvature + rate[:, None, None] * (best.curvature - curvature)
        tried, covariances = self._stepped(q, mixed, rate[:, None] * best.gradient)
        found = self._evaluate(density, tried, mixed, covariances)
        is_better = (abs(found.elbo + found.length) < math.inf) & (found.elbo > best.elbo) & ~done
        kept = [
            _where(is_better, new, old, axis)
            for new, old, axis in zip([*tried, mixed, *found], state, row_axes)
        ]
        new_rate = pt.switch(is_better, pt.minimum(3 * rate, 1), rate / 4)
        length = _Evaluation(*kept[7:]).length * pt.switch(is_better, 1, new_rate)
        is_done = done | (length < TOLERANCE)
        begun = dict(zip(state, firsts)) | {pt.scalar(dtype="bool"): pt.constant(np.array(False))}
        following = [pt.specify_shape(x, y.type.shape) for x, y in zip(kept, state)]
        last = until(begun, [*following, new_rate, is_done, is_done.all()], _MOST_NEWTON_STEPS)
        solved = Gaussian(*map(disconnected_grad, last[:6]))
        return self._following(density, solved, disconnected_grad(last[6]))

    def _following(self, density: Density, q: Gaussian, curvature: Variable) -> Gaussian:
        """The same Gaussian, with the slopes that Newton's next step has in the model's values.

        An exact q then has a bound whose gradient is free of noise. With q held, the noise is
        that of the states, which are far more numerous than what a series tells of them.
        """
        covariances = self._covariances(q.slopes, q.root, q.constant_root)
        seen = self._evaluate(density, q, curvature, covariances)
        bend, pull = (x - disconnected_grad(x) for x in (seen.curvature, seen.gradient))
        return self._stepped(q, curvature + bend, pull)[0]

    def draw(self, q: Gaussian, noise: Variable, constant_noise: Variable) -> list[Variable]:
        """The values of the steps and the constant ones, from standard normal noise."""
        constant = _applied(q.constant_root, constant_noise)
        steps = self._forwards(q.slopes, _applied(q.root, noise), constant)
        return [q.mean + steps, q.constant_mean + constant]

"""Reparameterized gamma draws, from normal and uniform noise alone.

Draws come from Marsaglia and Tsang's method and are kept as logarithms, since those with a small
shape underflow. Their derivative is the implicit one of Figurnov, Mohamed and Mnih (2018).
"""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

Noise = Callable[..., Variable]

# A proposal is accepted over 95% of the time, so all of these fail once in 10^8 draws.
_ROUNDS = 6
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)


def _draw(shape: Variable, normal: Variable, uniform: Variable) -> Variable:
    d = shape - 1 / 3
    result = pt.log(d)
    for i in range(_ROUNDS):
        x = normal[..., i]
        step = x / pt.sqrt(9 * d)
        log_v = 3 * pt.log1p(pt.maximum(step, -0.999))
        accept = pt.log(uniform[..., i]) < 0.5 * x**2 + d * (log_v - pt.expm1(log_v))
        result = pt.switch(accept & (step > -0.999), pt.log(d) + log_v, result)
    return result


def _slope(shape: Variable, y: Variable) -> Variable:
    """dy/d(shape) at a fixed quantile of y, the log of a gamma variable with shape >= 1.

    That is the integral of the score over one tail, divided by the density at y. In the tail
    that leads away from the mean, the integrand has one sign and falls quickly.
    """
    score = y - pt.psi(shape)
    side = pt.switch(score > 0, 1.0, -1.0)
    length = 7 / pt.sqrt(shape) + pt.switch(score > 0, 0.0, 14 / shape)
    s = (side * length)[..., None] * (_NODES + 1) / 2
    density_ratio = pt.exp(shape[..., None] * s - pt.exp(y)[..., None] * pt.expm1(s))
    return side * length / 2 * (density_ratio * (score[..., None] + s) * _WEIGHTS).sum(axis=-1)


def log_gamma(shape: Variable, noise: Noise) -> Variable:
    """The logarithm of a Gamma(shape, 1) draw, differentiable in `shape`."""
    # Gamma(a) is Gamma(a + 1) U^(1/a).
    fixed = disconnected_grad(shape + 1)
    y = _draw(fixed, noise("normal", _ROUNDS), noise("uniform", _ROUNDS))
    boosted = y + (shape + 1 - fixed) * _slope(fixed, y)
    return boosted + pt.log(noise("uniform")) / shape

"""Distributions that autoencoders need and PyMC lacks. They work in any PyMC model."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.continuous import UnitContinuous
from pymc.distributions.distribution import Continuous
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pm_vae._base import private
from pm_vae._base.types import TensorLike
from pm_vae._graph import stable
from pm_vae._model.densities import HALF_LOG_2PI
from pm_vae._model.support import Support

__all__ = ["ContinuousBernoulli", "DiagonalNormalMixture"]

# Below this logit the closed forms cancel, and their series take over.
_SERIES_BELOW = 0.1
# Up to this many means in all, a mixture takes each difference rather than matrix products.
_FEW_MEANS = 1024


@private.printed_as("ContinuousBernoulli")
class _ContinuousBernoulliRV(RandomVariable):
    name = "continuous_bernoulli"
    signature = "()->()"
    dtype = "floatX"
    support = Support("unit", 0, 1)

    @classmethod
    def rng_fn(
        cls, rng: np.random.Generator, logit: np.ndarray, size: tuple[int, ...] | None
    ) -> np.ndarray:
        rate = np.maximum(np.abs(logit), 1e-12)
        u = rng.random(np.shape(logit) if size is None else size)
        distance = -np.log1p(u * np.expm1(-rate)) / rate
        return np.where(logit > 0, 1 - distance, distance)


class ContinuousBernoulli(UnitContinuous):
    """The density proportional to exp(logit_p x) on [0, 1] (Loaiza-Ganem and Cunningham 2019).

    It is the normalized form of the cross-entropy that is often used for grey pixels.

    Parameters
    ----------
    logit_p : tensor_like
    """

    rv_op = _ContinuousBernoulliRV()

    @classmethod
    def dist(cls, logit_p: TensorLike, **kwargs: object) -> Variable:
        """An unnamed variable of this distribution."""
        return super().dist([pt.as_tensor(logit_p) * 1.0], **kwargs)

    def support_point(rv: Variable, size: Variable, logit: Variable) -> Variable:
        is_small = pt.abs(logit) < _SERIES_BELOW
        safe = pt.switch(is_small, 1.0, logit)
        series = logit / 12 - logit**3 / 720
        mean = 0.5 + pt.switch(is_small, series, 0.5 / pt.tanh(safe / 2) - 1 / safe)
        return mean if rv_size_is_none(size) else pt.full(size, mean)

    def logp(value: Variable, logit: Variable) -> Variable:
        is_small = pt.abs(logit) < _SERIES_BELOW
        rate = pt.abs(pt.switch(is_small, 1.0, logit))
        series = logit / 2 + logit**2 / 24 - logit**4 / 2880
        log_total = pt.switch(logit > 0, logit, 0) + pt.log(-pt.expm1(-rate) / rate)
        density = value * logit - pt.switch(is_small, series, log_total)
        return pt.switch((value < 0) | (value > 1), -np.inf, density)


@private.register_mean(_ContinuousBernoulliRV)
def _continuous_bernoulli_mean(
    op: RandomVariable, rv: Variable, rng: Variable, size: Variable, logit: Variable
) -> Variable:
    return ContinuousBernoulli.support_point(rv, size, logit)


@private.printed_as("DiagonalNormalMixture")
class _DiagonalNormalMixtureRV(RandomVariable):
    name = "diagonal_normal_mixture"
    signature = "(k),(k,d),(k,d)->(d)"
    dtype = "floatX"

    @classmethod
    def rng_fn(
        cls,
        rng: np.random.Generator,
        w: np.ndarray,
        mu: np.ndarray,
        sigma: np.ndarray,
        size: tuple[int, ...] | None,
    ) -> np.ndarray:
        mu, sigma = (x.reshape(x.shape[-2:]) for x in (mu, sigma))
        chosen = rng.choice(len(mu), size, p=np.ravel(w) / np.sum(w))
        return rng.normal(mu[chosen], sigma[chosen])


def _core(params: Sequence[Variable]) -> list[Variable]:
    """The parameters without the axes of length 1 that PyTensor puts in front."""
    return [x.squeeze(tuple(range(x.ndim - ndim))) for x, ndim in zip(params, (1, 2, 2))]


class DiagonalNormalMixture(Continuous):
    """A mixture of Gaussian vectors with independent dimensions, fast for many components.

    Parameters
    ----------
    w : tensor_like of shape (components,)
        Weights that sum to 1.
    mu, sigma : tensor_like of shape (components, dimensions)
    """

    rv_op = _DiagonalNormalMixtureRV()

    @classmethod
    def dist(cls, w: TensorLike, mu: TensorLike, sigma: TensorLike, **kwargs: object) -> Variable:
        """An unnamed variable of this distribution."""
        weights = pt.as_tensor(w)
        means, sigmas = pt.broadcast_arrays(pt.as_tensor(mu), pt.as_tensor(sigma))
        if (weights.ndim, means.ndim) != (1, 2):
            raise ValueError("w must be a vector, and mu and sigma must have one row for each.")
        return super().dist([weights, means, sigmas], **kwargs)

    def support_point(rv: Variable, size: Variable, *params: Variable) -> Variable:
        w, mu, _ = _core(params)
        mean = (w[:, None] * mu).sum(axis=0)
        return mean if rv_size_is_none(size) else pt.full([*size, mu.shape[-1]], mean)

    def logp(value: Variable, *params: Variable) -> Variable:
        w, mu, sigma = _core(params)
        if None not in mu.type.shape and np.prod(mu.type.shape) <= _FEW_MEANS:
            distance = pt.sqr((value[..., None, :] - mu) / sigma).sum(axis=-1)
        else:
            centre = mu.mean(axis=0)
            precision = 1 / pt.sqr(sigma)
            value = value - centre
            mu = mu - centre
            distance = pt.dot(pt.sqr(value), precision.T) - pt.dot(value, 2 * (mu * precision).T)
            distance += (pt.sqr(mu) * precision).sum(axis=-1)
        constants = stable.log(w) - (pt.log(sigma) + HALF_LOG_2PI).sum(axis=-1)
        return stable.logsumexp(constants - 0.5 * distance, -1)

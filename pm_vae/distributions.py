"""Distributions that autoencoders need and PyMC lacks. They work in any PyMC model."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.continuous import UnitContinuous
from pymc.distributions.distribution import Continuous
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import collect_default_updates
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pm_vae._base import limits, private
from pm_vae._base.types import TensorLike
from pm_vae._graph import stable
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.looping import invariants
from pm_vae._graph.walk import inputs_of, postorder, substitute
from pm_vae._model.densities import HALF_LOG_2PI
from pm_vae._model.support import Support

__all__ = ["ContinuousBernoulli", "DiagonalNormalMixture", "MarkovChain"]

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


def _step_like(x: Variable, first: int) -> Variable:
    """A placeholder with any number of rows, and the lengths that `x` has from an axis on."""
    return pt.tensor(dtype=x.dtype, shape=(None, *ShapeReader({}).shape(x)[first:]))


def MarkovChain(
    name: str,
    initial: TensorLike,
    transition: Callable[..., Variable],
    steps: int,
    *,
    sequences: Sequence[TensorLike] = (),
    dims: Sequence[str] | None = None,
) -> Variable:
    """A chain in each row, of shape (rows, steps, ...): a ``pm.CustomDist`` around a scan.

    PyMC wants all that such a scan reads as an argument, which the layers of `pm_vae.nets` do not
    allow. This finds their weights, and any variables of the model, by itself.

    Parameters
    ----------
    name : str
    initial : tensor
        The state before the first step, with the rows first. It may be a variable of the model.
    transition : callable
        From the last state, and each sequence's entry at the step, to the next state's ``.dist()``.
    steps : int
    sequences : sequence of tensors
        By (rows, steps, ...).
    dims : sequence of str, optional

    Examples
    --------
    >>> drift = pv.nets.MLP([32, 2])
    >>> z0 = pm.Normal("z0", shape=(y.shape[0], 2))
    >>> z = pv.distributions.MarkovChain("z", z0, lambda z: pm.Normal.dist(z + drift(z), 0.3), 50)
    """
    count, named = limits.size("steps", steps), set(pm.modelcontext(None).named_vars.values())
    first = pt.as_tensor(initial).astype(pytensor.config.floatX)
    traces = [pt.as_tensor(x).swapaxes(0, 1) for x in sequences]
    if not first.ndim or any(ShapeReader({}).shape(x)[0] != count for x in traces):
        raise ValueError(
            f"For {name!r}, initial needs the rows first, and each sequence the rows and then "
            f"{count} steps. Broadcast them to those shapes."
        )
    state, entries = _step_like(first, 1), [_step_like(x, 2) for x in traces]
    step = transition(state, *entries)
    own = postorder([step], lambda var: () if var in named else inputs_of(var))
    generators = [var for var in own if isinstance(var.type, RandomType)]
    if not generators or step.ndim != state.ndim:
        raise ValueError(
            f"The transition of {name!r} must give a distribution with the state's shape, such as "
            "pm.Normal.dist(0.9 * z, 0.1)."
        )
    fixed = invariants([step], [*entries, state, *generators])

    def one_step(*values: Variable) -> tuple[Variable, dict[Variable, Variable]]:
        fresh = {var: pytensor.shared(np.random.default_rng()) for var in generators}
        (found,) = substitute([step], dict(zip([*entries, state, *fixed], values)) | fresh)
        return found.astype(state.dtype), collect_default_updates([found])

    def dist(start: Variable, *others: Variable) -> Variable:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            trace, _ = pytensor.scan(
                one_step,
                sequences=others[: len(traces)],
                outputs_info=[pt.specify_shape(start, state.type.shape)],
                non_sequences=others[len(traces) : -1],
                n_steps=count,
            )
        return trace.swapaxes(0, 1)

    shape = (first.shape[0], count, *state.type.shape[1:])
    return pm.CustomDist(name, first, *traces, *fixed, dist=dist, shape=shape, dims=dims)

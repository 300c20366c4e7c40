"""Priors for local variables that are learned with the rest of the model."""

from collections.abc import Callable, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.transforms import Transform
from pytensor.graph.basic import Variable

from pm_vae._base import limits
from pm_vae._base.types import Shape
from pm_vae._graph.interpret import ShapeReader
from pm_vae._model.parameters import param
from pm_vae.distributions import DiagonalNormalMixture

__all__ = ["mixture", "vamp"]


def mixture(
    name: str, n_components: int, *, shape: Shape | None = None, dims: Sequence[str] | None = None
) -> Variable:
    """A variable whose prior is a mixture of diagonal Gaussians, all of it point estimates.

    Parameters
    ----------
    name : str
        The point estimates are ``<name>_weights``, ``<name>_means`` and ``<name>_sigmas``.
    n_components : int
    shape, dims : tuple
        One of them, for the rows and the latent dimensions, as for any PyMC variable.

    Examples
    --------
    >>> z = pv.priors.mixture("z", 10, shape=(x.shape[0], 20))
    """
    count = limits.size("n_components", n_components)
    if shape is not None:
        length = shape[-1]
    elif dims is not None:
        length = pm.modelcontext(None).dim_lengths[dims[-1]]
    else:
        raise ValueError(f"{name!r} needs its size. Pass shape=(rows, latent) or dims.")
    size = (count, int(ShapeReader({}).value(pt.as_tensor(length))))
    limits.require_room_for(f"{name}_means", size)
    weights = param(f"{name}_weights", np.full(count, 1 / count), "simplex") if count > 1 else [1.0]
    means = param(f"{name}_means", np.random.default_rng(0).normal(0, 0.5, size))
    sigmas = param(f"{name}_sigmas", np.ones(size), "positive")
    return DiagonalNormalMixture(name, weights, means, sigmas, shape=shape, dims=dims)


def vamp(
    name: str,
    encoder: Callable[[Variable], tuple[Variable, Variable]],
    pseudo_inputs: ArrayLike,
    *,
    transform: str | Transform | None = None,
    shape: Shape | None = None,
    dims: Sequence[str] | None = None,
) -> Variable:
    """A variable with the VampPrior: the mean of q at learned inputs (Tomczak and Welling 2018).

    Parameters
    ----------
    name : str
        The learned inputs are the point estimate ``<name>_pseudo_inputs``.
    encoder : callable
        From rows to ``(mu, rho)``, with sigma = softplus(rho). Use it in `local_rv` too.
    pseudo_inputs : array_like
        Where the learned inputs start, such as a few hundred training rows.
    transform : optional
        Their constraint, as for `param`.
    shape, dims : tuple
        One of them, for the rows and the latent dimensions.

    Examples
    --------
    >>> z = pv.priors.vamp("z", encoder, train[:100], shape=(x.shape[0], 20))
    >>> approx = pv.fit(local_rv={z: encoder(x)})
    """
    if shape is None and dims is None:
        raise ValueError(f"{name!r} needs its size. Pass shape=(rows, latent) or dims.")
    count = np.shape(pseudo_inputs)[0]
    mu, rho = encoder(param(f"{name}_pseudo_inputs", pseudo_inputs, transform))
    weights = np.full(count, 1 / count)
    return DiagonalNormalMixture(name, weights, mu, pt.softplus(rho), shape=shape, dims=dims)

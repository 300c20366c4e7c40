"""A continuous variable on PyMC's unconstrained scale, as templates."""

import math
from collections.abc import Collection

import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable

from pm_vae._graph.interpret import ShapeReader
from pm_vae._model import densities
from pm_vae._model.densities import deterministic
from pm_vae._model.structure import Site


def unconstrained_shape(site: Site) -> tuple[int, ...]:
    """The shape of one row of a variable, or of a global one, on the unconstrained scale."""
    if site.transform is None or getattr(site.transform, "ndim_supp", None) == 0:
        return site.shape
    value = pt.tensor(shape=(2, *site.shape) if site.per_row else site.shape)
    shape = ShapeReader({}).shape(site.transform.forward(value, *site.rv.owner.inputs))
    return shape[1:] if site.per_row else shape


def size_of(sites: Collection[Site]) -> int:
    """How many unconstrained values the variables have, in one row if they are local."""
    return sum(math.prod(unconstrained_shape(site)) for site in sites)


def unconstrained(site: Site, value: Variable) -> Variable:
    if site.transform is None:
        return value
    return deterministic(site.transform.forward(value, *site.rv.owner.inputs))


def typical(site: Site) -> Variable:
    """The centre of a variable's prior, on its own scale."""
    try:
        return deterministic(support_point(site.rv))
    except NotImplementedError:
        return pt.constant(0.0)


def value_at(site: Site, free: Variable, transform: Transform | None) -> Variable:
    """A variable's value from `free`, which is on the far side of `transform`."""
    value = free
    if transform is not None:
        value = deterministic(transform.backward(free, *site.rv.owner.inputs))
    if site.completes and not site.discrete:
        return pt.switch(pt.isnan(site.data), value, site.data)
    return value


def log_prior_at(site: Site, free: Variable, transform: Transform | None) -> Variable:
    """The prior density of `free`. It reads the variable's value too, which `value_at` gives."""
    density = site.log_density
    if transform is not None:
        jacobian = deterministic(transform.log_jac_det(free, *site.rv.owner.inputs))
        ndim = min(density.ndim, jacobian.ndim)
        density = sum(x.sum(axis=list(range(ndim, x.ndim))) for x in (density, jacobian))
    if site.completes and not site.discrete:
        # Nothing reads an observed cell of `free`, so any density integrates it out.
        unused = densities.normal(free, pt.zeros_like(free), pt.ones_like(free))
        return pt.switch(pt.isnan(site.data), density, unused)
    return density

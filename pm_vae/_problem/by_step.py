"""The terms of a series' density, step by step, as templates."""

import math

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._model.densities import deterministic
from pm_vae._model.series import total_by_step
from pm_vae._model.structure import Site
from pm_vae._problem.unconstrained import log_prior_at, size_of


def step_size(site: Site) -> int:
    """How many unconstrained values a variable has at each step."""
    return size_of([site]) // site.shape[site.time_axis - 1]


def log_jacobian(site: Site, free: Variable) -> Variable:
    """Of a chain's transform, by (row, step)."""
    if site.transform is None:
        return pt.constant(0.0)
    jacobian = deterministic(site.transform.log_jac_det(free, *site.rv.owner.inputs))
    return total_by_step(jacobian, site)


def log_prior_by_step(site: Site, free: Variable) -> Variable:
    """The density of `free` by (row, step). It reads the variable's value too."""
    if site.chain is None:
        return total_by_step(log_prior_at(site, free, site.transform), site)
    return site.chain.log_density(site.value) + log_jacobian(site, free)


def log_standard_normal(noise: Variable) -> Variable:
    return -0.5 * noise**2 - 0.5 * math.log(2 * math.pi)

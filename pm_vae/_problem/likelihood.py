"""The terms of the data, as templates: what is left of them where cells are missing."""

from collections.abc import Collection

import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pm_vae._graph.walk import substitute
from pm_vae._model.densities import deterministic
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._model.support import support_of


def _where_observed(site: Site) -> Variable:
    missing, density = pt.isnan(site.observed), site.log_density
    if support_of(site.rv).kind not in ("binary", "categories"):
        # A stand-in inside the support keeps the gradient finite where it is then dropped.
        filler = disconnected_grad(deterministic(support_point(site.rv)).astype("float64"))
        (density,) = substitute([density], {site.value: pt.switch(missing, filler, site.value)})
    if density.ndim < missing.ndim:
        # A step of a multivariate likelihood is missing as a whole.
        missing = missing.any(axis=list(range(density.ndim, missing.ndim)))
    return pt.switch(missing, 0.0, density)


def likelihood(
    structure: Structure, missing: Collection[Input], per_row: bool
) -> dict[str, Variable]:
    """Each observed variable's and potential's term: those with the rows first, or the others."""
    found = {}
    for site in (site for site in structure.observed if site.per_row == per_row):
        has_holes = any(site.observed is item.variable for item in missing)
        density = _where_observed(site) if has_holes else site.log_density
        found[site.name] = site.within.total(density) if site.within else density
    return found | {p.name: p.value for p in structure.potentials if p.per_row == per_row}

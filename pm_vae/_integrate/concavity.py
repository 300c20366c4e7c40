"""Telling from the graph that no row can have a second mode, as in a generalized linear model."""

import pymc as pm
from pytensor.graph.basic import Variable

from pm_vae._graph import random, stable
from pm_vae._graph.linear import descendants, nonlinear_parts
from pm_vae._graph.walk import op_of
from pm_vae._model.structure import Site, Structure


def _predictor(site: Site) -> tuple[Variable | None, list[Variable]]:
    """That in which a density is log-concave, if anything is known to be, and its other inputs."""
    op, params = op_of(site.rv), list(random.params(site.rv))
    if isinstance(op, pm.Normal | pm.MvNormal):
        return params[0], params[1:]
    if isinstance(op, pm.Poisson):
        return stable.known_log(params[0]), []
    if isinstance(op, pm.Bernoulli | pm.Binomial | pm.NegativeBinomial):
        return stable.known_logit(params[-1], positive=True), params[:-1]
    return None, params


def is_log_concave(structure: Structure) -> bool:
    """Whether each row's density surely is, in its continuous variables."""
    own = [site.value for site in structure.continuous_locals]
    if any(site.transform or site.completes for site in structure.continuous_locals):
        return False
    graphs = [term.value for term in structure.potentials]
    graphs += [site.observed for site in structure.observed]
    if not descendants(graphs, own).isdisjoint(graphs):
        return False
    for site in structure.sites:
        if site.value not in own and site.rv not in descendants([site.rv], own):
            continue
        predictor, others = _predictor(site)
        if predictor is None:
            return False
        varying = descendants([predictor, *others], own)
        if not varying.isdisjoint(others) or nonlinear_parts([predictor], varying):
            return False
    return True

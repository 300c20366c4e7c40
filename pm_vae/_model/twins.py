"""Observed variables that others depend on, and whose missing cells are therefore latent.

Such a variable keeps its likelihood, from which the missing cells drop out. It gains a local twin
that equals the data where that is observed and has the same prior elsewhere. The rest of the model
reads the twin.
"""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.scan.op import Scan

from pm_vae._base import private
from pm_vae._graph import random
from pm_vae._graph.orient import Transposed
from pm_vae._graph.walk import leaves, op_of, postorder, substitute, uncast
from pm_vae._model.densities import log_density
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._model.support import support_of, with_floor

# The log-probability of a class other than the observed one. No likelihood makes up for it.
_NEVER = -1e9


def is_joint(site: Site) -> bool:
    """Whether a likelihood ties the cells of a row together. A `CustomDist` may not say so."""
    op = site.rv.owner.op
    if op.ndim_supp:
        return True
    if not (random.has_own_logp(op) or random.is_derived(op) or isinstance(op, Transposed)):
        return False
    has_scan = any(isinstance(op_of(var), Scan) for var in postorder([site.log_density]))
    return has_scan or site.log_density.ndim < site.value.ndim


def is_read(structure: Structure, item: Input) -> bool:
    """Whether the model needs an input's values, other than to score them."""
    observers = structure.observers(item)
    graphs = [site.rv for site in structure.sites] + [p.value for p in structure.potentials]
    graphs += [site.observed for site in structure.observed if site not in observers]
    variables = set(postorder(graphs))
    is_expected = any(
        isinstance(op_of(var), ps.IsNan) and uncast(var.owner.inputs[0]) is item.variable
        for var in variables
    )
    return (item.variable in variables and not is_expected) or any(
        site.value in variables for site in observers
    )


def _parents(structure: Structure, site: Site) -> list[Site]:
    read = [x for item in structure.inputs_of([site.rv]) for x in structure.observers(item)]
    return structure.sites_of([site.rv]) + read


def obstacle(structure: Structure, item: Input) -> str | None:
    """What to do about an input whose missing cells cannot be latent."""
    observers = structure.observers(item)
    others = [site.observed for site in structure.observed if site not in observers]
    if len(observers) != 1 or item in structure.inputs_of(others):
        return (
            "Drop those rows, fill them in, or give it a prior: one variable with observed= this "
            "data, as it is."
        )
    (site,) = observers
    if site.within:
        return "A group has no latent value for each observation, so drop those or fill them in."
    if site in postorder(_parents(structure, site), lambda x: _parents(structure, x)):
        return f"The distribution of {site.name!r} reads it, so drop those rows or fill them in."
    if site.discrete:
        is_plain = support_of(site.rv).kind in ("binary", "categories")
    else:
        is_plain = not isinstance(op_of(site.rv), pm.Censored | private.HurdleRV | pm.VonMises)
    if not is_plain or is_joint(site) or site.own_density is not None:
        return (
            f"A {site.distribution} variable cannot be latent, so drop those rows, or use a "
            "continuous, Bernoulli or Categorical distribution for each cell."
        )
    return None


def may_be_missing(structure: Structure, item: Input) -> bool:
    """Whether an input's missing cells drop out of the likelihood, or can be latent."""
    if any(map(is_joint, structure.observers(item))):
        return False
    return item in structure.twins or not is_read(structure, item) or not obstacle(structure, item)


def completable(structure: Structure, inputs: Collection[Input]) -> list[Input]:
    """Those of some inputs that need a twin where they are missing, and have none yet."""
    return [
        item
        for item in structure.inputs
        if item in inputs and item not in structure.twins
        if is_read(structure, item) and obstacle(structure, item) is None
    ]


def _twin(structure: Structure, site: Site) -> Site:
    name = f"{site.name}_unobserved"
    data = site.observed
    value = pt.TensorType("int64" if site.discrete else "float64", (None, *site.shape))(name)
    rv, ruled_out = with_floor(site.rv, [item.variable for item in structure.inputs])
    with warnings.catch_warnings(action="ignore"):
        transform = None if site.discrete else private.default_transform(rv)
    if transform is None and site.distribution == "LogitNormal":
        transform = pm.distributions.transforms.logodds
    elsewhere = pt.switch(pt.eq(value, data), 0.0, _NEVER) if site.discrete else 0.0
    return replace(
        site,
        name=name,
        value=value,
        rv=rv,
        transform=transform,
        observed=None,
        ruled_out=ruled_out,
        own_density=pt.switch(pt.isnan(data), log_density(rv, value), elsewhere),
        completes=site.name,
        data=data,
    )


def _completed(structure: Structure, item: Input) -> Structure:
    (own,) = structure.observers(item)
    twin = _twin(structure, own)
    memo = dict.fromkeys([item.variable, own.value], twin.value.astype("float64"))

    def new(graph: Variable | None) -> Variable:
        return None if graph is None else substitute([graph], memo)[0]

    sites = {
        x: replace(x, rv=new(x.rv), own_density=new(x.own_density), ruled_out=new(x.ruled_out))
        for x in structure.sites
    }
    sites |= {own: own, twin: twin}
    before = {x: set(leaves([sites[x].rv])) for x in sites}
    before[own].add(twin.value)
    ordered = postorder(sites, lambda x: [other for other in sites if other.value in before[x]])
    return replace(
        structure,
        sites=[sites[x] for x in ordered],
        potentials=[replace(x, value=new(x.value)) for x in structure.potentials],
        deterministics=[replace(x, value=new(x.value)) for x in structure.deterministics],
        written_q={
            name: graphs if name == own.name else list(map(new, graphs))
            for name, graphs in structure.written_q.items()
        },
        checks=[(name, new(graph)) for name, graph in structure.checks],
        twins={item: twin} | {key: sites[x] for key, x in structure.twins.items()},
        as_declared=structure.as_declared or structure,
    )


def completed(structure: Structure, inputs: Sequence[Input]) -> Structure:
    """The structure with a twin for each of these inputs, drawn before any that it has."""
    for item in sorted(inputs, key=lambda x: (structure.observers(x)[0].discrete, x.name)):
        structure = _completed(structure, item)
    return structure

"""Finding the axis of time in a model that has a chain in each row."""

import warnings
from collections.abc import Callable

from pymc.logprob.transforms import LogOddsTransform, LogTransform
from pytensor.graph.basic import Variable

from pm_vae._base import private
from pm_vae._base.cache import Cache
from pm_vae._graph import random
from pm_vae._graph.stretch import Time
from pm_vae._graph.walk import op_of, postorder
from pm_vae._model.chain import chain_of
from pm_vae._model.placeholders import Placeholders
from pm_vae._model.structure import Series, Site, Structure

# In a shorter chain, the few steps at its start could not be told from all the others.
FEWEST_STEPS = 4


def time_of(structure: Structure, placeholders: Placeholders) -> Time | None:
    """None unless the first chain has the same steps as some observations."""
    values = placeholders.declared.values
    for site in structure.locals:
        chain = chain_of(site.rv, site.shape)
        if chain and chain.n_steps >= max(FEWEST_STEPS, 2 * chain.order + 1):
            order = placeholders.values[site.name][1]
            time = Time(placeholders.resize, [(values[site.name], order[chain.axis])])
            observed = (values[x.name] for x in structure.observed if x.per_row)
            is_seen = any(time.axes_of(var) and not time.lag([var]) for var in observed)
            return time if is_seen else None
    return None


def _time_axis(time: Time, var: Variable, order: list[int]) -> int:
    axes = time.axes_of(var)
    is_plain = len(axes) == 1 and not time.lag([var]) and time.resizer.row_axes(var)
    return order.index(axes[0]) if is_plain else 0


def _take_apart(site: Site) -> None:
    """PyMC gives a scan a density that is a scan too, and no transform."""
    if site.chain is None or not random.is_derived(op_of(site.rv)):
        return
    site.own_density = site.chain.log_density(site.value).sum(axis=1)
    step = site.chain.transition.graph
    if site.transform is None and random.is_random(op_of(step)):
        with warnings.catch_warnings(action="ignore"):
            transform = private.default_transform(step)
        if isinstance(transform, LogTransform | LogOddsTransform):
            site.transform = transform


def _reach(structure: Structure, placeholders: Placeholders, time: Time) -> int:
    """Its own order for a chain, and the lags at which the rest of the model reads the states."""
    declared, parents = placeholders.declared, time.axes.parents
    states = {declared.values[site.name] for site in structure.locals if site.time_axis}
    reached = set(states)
    for var in postorder([*declared.rvs.values(), *declared.potentials.values()], parents):
        if not reached.isdisjoint(parents(var)):
            reached.add(var)
    chains = [site.chain.order for site in structure.locals if site.chain]
    return max([time.lag(list(reached)), *chains])


def as_series(
    structure: Structure,
    placeholders: Placeholders,
    time: Time,
    read: Callable[[int], Structure],
) -> Structure:
    """Tell each input and variable where its steps are."""
    declared = placeholders.declared
    for item, var in placeholders.sources.items():
        item.time_axis = _time_axis(time, var, placeholders.order(var))
    for site in structure.sites:
        order = placeholders.values[site.name][1]
        site.time_axis = _time_axis(time, declared.values[site.name], order)
        # A multivariate distribution over the steps has no term for each.
        core = range(site.value.ndim - site.rv.owner.op.ndim_supp, site.value.ndim)
        is_joint = site.time_axis in core or site.own_density is not None
        if is_joint and not (site.observed is None and chain_of(site.rv, site.shape)):
            site.time_axis = 0
        _take_apart(site)
    for derived in structure.deterministics:
        var = declared.deterministics[derived.name]
        derived.time_axis = _time_axis(time, var, placeholders.order(var))
    chained = next(site for site in structure.locals if site.chain)
    n_steps = chained.shape[chained.time_axis - 1]
    structure.series = Series(n_steps, _reach(structure, placeholders, time), read, Cache())
    return structure

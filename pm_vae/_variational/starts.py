"""Further starts for the models that have local optima: mixtures and topic models.

Where the components of observations have a location, a start puts them on the centres of k-means,
or on those of EM. Where a row has a cluster, a start may be trained with hints. Any other is the
first one, shaken.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.optimize import linear_sum_assignment

from pm_vae._base import hashed
from pm_vae._data.sample import moments
from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import leaves, op_of
from pm_vae._model.parameters import Parameter
from pm_vae._model.structure import Site, Structure
from pm_vae._problem.offsets import location_of
from pm_vae._problem.outcomes import n_classes
from pm_vae._problem.problem import train_rows
from pm_vae._problem.unconstrained import unconstrained
from pm_vae._variational.clustering import by_em, by_k_means
from pm_vae._variational.fit import Fit
from pm_vae._variational.hints import selector
from pm_vae._variational.state import TrainState
from pm_vae._variational.values import Values, values_of


@dataclass(frozen=True)
class Search:
    """How widely the starts are spread.

    Attributes
    ----------
    starts
        With the one that the model declares, and without that from EM, which comes last.
    shake
        The sd of a shake, on the unconstrained scale.
    by_k_means
        So many of them rest on k-means, where they can.
    numbers
        About how many numbers of the rows are clustered.
    """

    starts: int = 4
    shake: float = 0.5
    by_k_means: int = 2
    numbers: int = 2**18


SEARCH = Search()

Unknown = Site | Parameter


class Components(NamedTuple):
    """An observed variable that comes from one of several components."""

    site: Site
    n_components: int
    # What their locations and their scales are made of.
    locations: list[Unknown]
    scales: list[Unknown]


def _mixed(site: Site) -> list[Variable]:
    """The components of a ``pm.Mixture``. A spike at zero beside one other makes no mixture."""
    if not isinstance(op_of(site.rv), pm.Mixture):
        return []
    parts = site.rv.owner.inputs[2:]
    return [] if any(isinstance(op_of(x), pm.DiracDelta) for x in parts) else parts


def _selectors(structure: Structure) -> list[Site]:
    return [site for site in structure.declared_locals if site.discrete and site.size == 1]


def _unknowns(structure: Structure, graphs: Sequence[Variable | None]) -> list[Unknown]:
    """The global values that some graphs read, if they read no data and no network."""
    present = [graph for graph in graphs if graph is not None]
    used = set(leaves(present))
    if structure.inputs_of(present) or any(p.variable in used for p in structure.network_weights):
        return []
    sites = [site for site in structure.globals if site.value in used]
    return [*sites, *(p for p in structure.plain_parameters if p.variable in used)]


def _mean(rv: Variable) -> Variable | None:
    is_mean_first = isinstance(op_of(rv), pm.Poisson | pm.Bernoulli)
    return random.params(rv)[0] if is_mean_first else location_of(rv)


def _components(structure: Structure) -> Components | None:
    for site in structure.observed:
        parts = _mixed(site)
        read = [x for x in structure.sites_of([site.rv]) if x in _selectors(structure)]
        if not site.per_row or site.within or not (parts or read):
            continue
        if parts:
            count = len(parts) if len(parts) > 1 else site.rv.owner.inputs[1].type.shape[-1]
        else:
            parts, count = [site.rv], max(2, n_classes(read[0]))
        locations = _unknowns(structure, [_mean(x) for x in parts])
        normals = [x for x in parts if isinstance(op_of(x), pm.Normal)]
        scales = _unknowns(structure, [random.params(x)[1] for x in normals])
        size = sum(math.prod(x.shape) for x in locations)
        count = count or size // site.size
        if count > 1 and size == count * site.size:
            return Components(site, count, locations, scales)
    return None


def count(fit: Fit) -> int:
    """How many starts a fit tries. A shake would only spoil a network."""
    structure = fit.structure
    if fit.program.frozen or not (structure.globals or structure.plain_parameters):
        return 1
    if structure.has_network:
        return 1 + SEARCH.by_k_means if selector(fit.program) else 1
    has_shares = any(isinstance(op_of(site.rv), pm.Dirichlet) for site in structure.locals)
    is_mixture = has_shares or _selectors(structure) or any(map(_mixed, structure.sites))
    if not is_mixture:
        return 1
    return SEARCH.starts + (_components(structure) is not None)


def has_hints(fit: Fit, number: int) -> bool:
    return (
        0 < number <= SEARCH.by_k_means
        and selector(fit.program) is not None
        and (_components(fit.structure) is None)
    )


def _by_component(arrays: Sequence[np.ndarray], count: int) -> np.ndarray:
    """One array with an axis of components, or an array for each, by (component, value)."""
    if len(arrays) == 1 and arrays[0].shape[0] != count:
        return np.moveaxis(arrays[0], -1, 0).reshape(count, -1)
    return np.concatenate([x.ravel() for x in arrays]).reshape(count, -1)


def _split_up(table: np.ndarray, unknowns: Sequence[Unknown]) -> list[np.ndarray]:
    """The inverse of `_by_component`."""
    if len(unknowns) == 1 and unknowns[0].shape[0] != len(table):
        table = table.T
    ends = np.cumsum([math.prod(x.shape) for x in unknowns])[:-1]
    return [part.reshape(x.shape) for part, x in zip(np.split(table.ravel(), ends), unknowns)]


def _present(unknown: Unknown, values: Values) -> np.ndarray:
    if isinstance(unknown, Site):
        return values.shared[unknown.value]
    return unknown.constrained(values.shared[unknown.variable])


def _weights_for(
    fit: Fit, values: Values, unknowns: Sequence[Unknown], table: np.ndarray
) -> dict[str, np.ndarray]:
    """The weights that give the unknowns these values, wherever their support allows."""
    found = {}
    for unknown, wanted in zip(unknowns, _split_up(table, unknowns)):
        if isinstance(unknown, Site):
            name, graph = fit.program.gaussians[unknown].mean.name, pt.constant(wanted)
            graph = unconstrained(unknown, graph)
        else:
            name, transform = unknown.name, unknown.declaration.transform
            graph = transform.forward(pt.constant(wanted)) if transform else pt.constant(wanted)
        free = Interpreter(values.among()).value(graph)
        found[name] = np.where(np.isfinite(free), free, fit.weights[name])
    return found


def _centres_and_spreads(
    points: np.ndarray, count: int, seed: int, number: int
) -> tuple[np.ndarray, np.ndarray]:
    if number > SEARCH.by_k_means:
        return by_em(points, count, seed)
    clustering = by_k_means(points, count, seed, number)
    spread = moments(points - clustering.centres[clustering.nearest(points)])[1]
    return clustering.centres, np.broadcast_to(spread, clustering.centres.shape)


def _placed(fit: Fit, found: Components, number: int) -> dict[str, np.ndarray]:
    values = values_of(fit, train_rows(fit.split, "train on"), SEARCH.numbers)
    points = Interpreter(values.among()).value(found.site.observed).reshape(values.n_rows, -1)
    centres, spreads = _centres_and_spreads(points, found.n_components, fit.settings.seed, number)
    # Each component gets the nearest centre, so that labels and orderings are kept.
    before = _by_component([_present(x, values) for x in found.locations], len(centres))
    order = linear_sum_assignment(((before[:, None] - centres) ** 2).sum(axis=2))[1]
    weights = _weights_for(fit, values, found.locations, centres[order])
    if sum(math.prod(x.shape) for x in found.scales) == centres.size:
        weights |= _weights_for(fit, values, found.scales, spreads[order])
    return weights


def _shaken(fit: Fit, number: int) -> Mapping[str, np.ndarray]:
    rng, weights = hashed.generator(fit.settings.seed, "start", number), fit.weights
    means = [gaussian.mean for gaussian in fit.program.gaussians.values()]
    return {
        p.name: weights[p.name] + rng.normal(0, SEARCH.shake, p.shape)
        for p in (*means, *fit.structure.plain_parameters)
    }


def made_from(fit: Fit, number: int) -> TrainState:
    """The start with this number, from 1 on."""
    if has_hints(fit, number):
        return fit.state
    found = _components(fit.structure)
    is_placed = number <= SEARCH.by_k_means or number == SEARCH.starts
    changed = _placed(fit, found, number) if found and is_placed else _shaken(fit, number)
    return replace(fit.state, weights={**fit.state.weights, **changed})

"""Data that lies far from zero for its spread, as timestamps do.

An optimizer can neither walk that far nor, with steps in proportion to a value, settle there.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch, count
from pm_vae._data.sample import Scale, moments
from pm_vae._graph import random, stable
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.precision import LARGE, LEAST_SPREAD, is_offset
from pm_vae._graph.walk import op_of
from pm_vae._model.densities import deterministic
from pm_vae._model.structure import Site, Structure
from pm_vae._problem.scaling import Scaling

_LOCATED = (pm.Normal, pm.Laplace, pm.Cauchy, pm.Logistic, pm.Gumbel, pm.MvNormal)
# A prior allows a move that costs each element fewer nats than this.
_MOST_NATS = 50


def least_offset(structure: Structure, scaling: Scaling) -> float:
    """From this size on, a starting value is an origin and says nothing of a scale."""
    scales = [scaling.inputs[x.name] for x in structure.inputs if x.name in scaling.inputs]
    widest = max((float(np.max(scale.unit)) for scale in scales), default=math.inf)
    offsets = (np.abs(centre)[is_offset(centre, unit)] / 2 for centre, unit in scales)
    return float(np.concatenate([[max(LARGE, widest / LEAST_SPREAD)], *offsets]).min())


def location_of(rv: Variable) -> Variable | None:
    op = op_of(rv)
    if isinstance(op, pm.StudentT):
        return random.params(rv)[1]
    return random.params(rv)[0] if isinstance(op, _LOCATED) else None


def _summands(x: Variable) -> Iterator[Variable]:
    if isinstance(op_of(x), ps.Add):
        for part in x.owner.inputs:
            yield from _summands(part)
    elif stable.is_rearranged(x) or isinstance(op_of(x), ps.Sub):
        yield from _summands(x.owner.inputs[0])
    else:
        yield x


def chains_above(site: Site, movable: Mapping[Variable, Site]) -> Iterator[list[Site]]:
    """Variables that carry a site's location along when they move together, the topmost first."""
    if (location := location_of(site.rv)) is None:
        return
    for parent in (movable[x] for x in _summands(location) if x in movable):
        yield from ([*chain, parent] for chain in chains_above(parent, movable))
        yield [parent]


def centred_on_data(
    structure: Structure,
    sample: Batch,
    weights: Mapping[str, np.ndarray],
    starts: Mapping[str, Scale],
    given: Collection[str],
) -> dict[str, Scale]:
    """Move the start of an intercept with a vague prior to the data, unless it was `given`."""
    starts = dict(starts)
    movable = {
        site.value: site
        for site in structure.latents
        if not (site.discrete or site.name in given)
        and (site.transform is None and site.initval is None)
    }

    def at_start(graph: Variable, starts: Mapping[str, Scale]) -> np.ndarray:
        n_rows = count(sample)
        known = {p.variable: weights[p.name] for p in structure.parameters}
        known |= {item.variable: np.nan_to_num(x) for item, x in sample.items()}
        values = Interpreter({**known, structure.n_rows: np.int64(n_rows)})
        for site in structure.sites:
            value = site.observed
            if value is None:
                free = np.zeros(site.shape) if site.discrete else starts[site.name].centre
                value = pt.constant(free[None] if site.per_row else free)
                if site.transform is not None:
                    value = deterministic(site.transform.backward(value, *site.rv.owner.inputs))
            length = len(sample[site.within.index]) if site.within else n_rows
            shape = (length, *site.shape) if site.per_row else site.shape
            values.values[site.value] = np.broadcast_to(values.value(value), shape)
        return values.value(graph)

    for item, values in sample.items():
        for site in structure.observers(item):
            chains = list(chains_above(site, movable))
            if not (chains and is_offset(*moments(values)).any()):
                continue
            gap, spread = moments(values - at_start(location_of(site.rv), starts))
            gap = np.where(is_offset(gap, spread), gap, 0)
            if not gap.any():
                continue
            for chain in chains:
                moved = dict(starts)
                for link in chain:
                    centre, unit = starts[link.name]
                    fits = np.shape(centre)[-gap.ndim :] == gap.shape
                    moved[link.name] = Scale(centre + (gap if fits else gap.mean()), unit)
                before, after = (at_start(chain[0].log_density, x) for x in (starts, moved))
                if np.all(before - after < _MOST_NATS):
                    starts = moved
                    break
    return starts

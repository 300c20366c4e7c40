"""What an automatic encoder reads: a row's inputs, standardized."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.mixture import _HurdleRV
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch, count, with_sizes
from pm_vae._data.categories import as_predictors
from pm_vae._data.sample import Scale, moments
from pm_vae._graph.precision import is_constant
from pm_vae._graph.walk import op_of, substitute
from pm_vae._model.structure import Input, Observations, Site, Structure
from pm_vae._model.support import support_of
from pm_vae._q.encoder import hidden_layers, side_by_side

# Beyond this many indicator columns, codes are read as plain numbers.
_MOST_INDICATORS = 4096
# What an infinite covariate, such as an open bound, reads as: beyond most standardized values.
_INFINITE = 4.0
# Added to a positive value before its logarithm, as a fraction of the geometric mean.
_ABOVE_ZERO = 0.05

Features = dict[Input | Observations, list[Variable]]


def _kind(structure: Structure, item: Input) -> tuple[str, int]:
    """How to read an input, and for codes how many there are."""
    supports = [support_of(site.rv) for site in structure.observers(item)]
    levels = [int(support.high) + 1 for support in supports if support.kind == "categories"]
    levels += [n for index, n in structure.indices if structure.inputs_of([index]) == [item]]
    if levels and max(levels) * np.prod(item.shape) <= _MOST_INDICATORS:
        return "codes", max(levels)
    return "counts" if any(support.kind == "counts" for support in supports) else "numbers", 0


def _is_positive(structure: Structure, item: Input) -> bool:
    return any(
        support_of(site.rv).kind == "positive" or isinstance(op_of(site.rv), _HurdleRV)
        for site in structure.observers(item)
        if not site.discrete
    )


def measure(structure: Structure, sample: Batch) -> dict[str, Scale]:
    """The centre and scale of each input."""
    scaling, sample = {}, with_sizes(sample, count(sample))
    for item in structure.model_inputs:
        kind, values = _kind(structure, item)[0], sample[item]
        if item.is_index:
            scaling[item.name] = Scale(np.asarray(values.mean()), np.asarray(values.max() + 1))
            continue
        values = values if len(values) else np.zeros((1, *item.shape))
        if kind == "codes":
            continue
        if structure.has_deep_network and _is_positive(structure, item):
            middle, spread = moments(np.log(np.where(values > 0, values, np.nan)))
            scaling[f"log {item.name}"] = Scale(np.exp(middle), np.where(spread > 1e-6, spread, 1))
        values = np.log1p(values) if kind == "counts" else values
        values = np.where(np.isinf(values), np.nan, values)
        (centre, scale), constant = moments(values), is_constant(values)
        low, high = (
            f(values, axis=0, initial=0, where=~np.isnan(values)) for f in (np.min, np.max)
        )
        if item.shape and (kind == "counts" or (low.min() >= 0 and high.max() <= 1)):
            # Pixels and counts share a unit. Scaling each alone would blow up the rare ones.
            scale = np.full_like(scale, 2 * np.sqrt(np.mean(scale**2)))
            constant &= constant.all()
        else:
            reach = np.max(np.abs(values - centre), axis=0, initial=0, where=~np.isnan(values))
            scale = np.maximum(scale, reach / 10)
        unit = np.where(constant, np.maximum(np.abs(centre), 1), scale)
        scaling[item.name] = Scale(centre, unit)
    return scaling


def _pooled(axis: Observations, parts: list[Variable], name: str, usual: np.ndarray) -> Variable:
    """A group's observations as a set: their number, and the sum and mean of a layer on each."""
    size = axis.summed(pt.ones_like(axis.index.variable))[:, None]
    found = [pt.log((1 + size) / (1 + usual)), 1 / pt.sqrt(1 + size)]
    if parts:
        each = side_by_side(parts)
        sums = axis.summed(side_by_side([each, hidden_layers(name, each, [64, 32])]))
        found += [sums / (1 + size), sums / (1 + usual)]
    width = sum(x.type.shape[1] or 1 for x in found)
    return pt.specify_shape(pt.concatenate(found, axis=1), (None, width))


def features(
    structure: Structure, scaling: Mapping[str, Scale], masked: Collection[Input]
) -> Features:
    """One tensor for each input, and one that flags the missing cells of each in `masked`.

    Those of each axis of observations are pooled into one.
    """
    found: Features = defaultdict(list)
    for item in (item for item in structure.model_inputs if not item.is_index):
        result = found[item.within or item]
        x, missing = item.variable, pt.isnan(item.variable)
        kind, levels = _kind(structure, item)
        if kind == "codes":
            x, missing = pt.eq(x[..., None], np.arange(levels)), missing[..., None]
        elif isinstance(item.categories, Mapping):
            x, missing = (
                as_predictors(x, *scaling[item.name], dict(item.categories))[0],
                np.array(False),
            )
        elif (logs := scaling.get(f"log {item.name}")) is not None:
            x = pt.log(x / logs.centre + _ABOVE_ZERO) / logs.unit
        else:
            x = pt.log1p(x) if kind == "counts" else x
            x = (x - scaling[item.name].centre) * (1 / scaling[item.name].unit)
            if not structure.observers(item):
                x = pt.switch(pt.isinf(x), _INFINITE * pt.sign(x), x)
        result.append(pt.switch(missing, 0, x).astype("float64"))
        if item in masked:
            result.append(pt.isnan(item.variable).astype("float64"))
    for i, axis in enumerate(structure.observations):
        usual = scaling[axis.index.name].centre
        found[axis] = [_pooled(axis, found.pop(axis, []), f"observation_encoder_{i}", usual)]
    return found


def read_by(
    structure: Structure,
    site: Site,
    every: Features,
    given: Collection[Site],
    solved: Collection[Site],
) -> list[Variable]:
    """One encoder's features. It reads a twin that is drawn before it in place of the data."""
    twins = list(structure.twins.values())
    earlier = twins[: twins.index(site)] if site.completes else twins
    labels = [x for x in given if x.discrete] + [site] * (site.size == 1)
    known = [x.data if x.completes else x.observed for x in labels]
    found = []
    for key, parts in every.items():
        if isinstance(key, Input) and key.variable in known and len(every) > 1:
            continue
        if isinstance(key, Input) and (twin := structure.twins.get(key)) in earlier:
            # The solver is given all other variables, so what it solves for comes last.
            memo = {} if twin in solved else {key.variable: twin.value.astype("float64")}
            parts = substitute(parts[:1], memo)
        found += parts
    return found

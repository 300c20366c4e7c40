"""What an automatic encoder reads: a row's inputs, standardized."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.categories import as_predictors
from pm_vae._graph.walk import substitute
from pm_vae._model.structure import Input, Observations, Site, Structure
from pm_vae._problem.scaling import Scaling, reading_of
from pm_vae._q.encoder import hidden_layers, side_by_side

# What an infinite covariate, such as an open bound, reads as: beyond most standardized values.
_INFINITE = 4.0
# Added to a positive value before its logarithm, as a fraction of the geometric mean.
_ABOVE_ZERO = 0.05

Features = dict[Input | Observations, list[Variable]]


def _pooled(axis: Observations, parts: list[Variable], name: str, usual: float) -> Variable:
    """A group's observations as a set: their number, and the sum and mean of a layer on each."""
    size = axis.summed(pt.ones_like(axis.index.variable))[:, None]
    found = [pt.log((1 + size) / (1 + usual)), 1 / pt.sqrt(1 + size)]
    if parts:
        each = side_by_side(parts)
        sums = axis.summed(side_by_side([each, hidden_layers(name, each, [64, 32])]))
        found += [sums / (1 + size), sums / (1 + usual)]
    width = sum(x.type.shape[1] or 1 for x in found)
    return pt.specify_shape(pt.concatenate(found, axis=1), (None, width))


def features(structure: Structure, scaling: Scaling, masked: Collection[Input]) -> Features:
    """One tensor for each input, and one that flags the missing cells of each in `masked`.

    Those of each axis of observations are pooled into one.
    """
    found: Features = defaultdict(list)
    for item in (item for item in structure.model_inputs if not item.is_index):
        result = found[item.within or item]
        x, missing = item.variable, pt.isnan(item.variable)
        kind, levels = reading_of(structure, item)
        if kind == "codes":
            x, missing = pt.eq(x[..., None], np.arange(levels)), missing[..., None]
        elif isinstance(item.categories, Mapping):
            x, missing = (
                as_predictors(x, *scaling.inputs[item.name], dict(item.categories))[0],
                np.array(False),
            )
        elif (logs := scaling.log_inputs.get(item.name)) is not None:
            x = pt.log(x / logs.centre + _ABOVE_ZERO) / logs.unit
        else:
            x = pt.log1p(x) if kind == "counts" else x
            x = (x - scaling.inputs[item.name].centre) * (1 / scaling.inputs[item.name].unit)
            if not structure.observers(item):
                x = pt.switch(pt.isinf(x), _INFINITE * pt.sign(x), x)
        result.append(pt.switch(missing, 0, x).astype("float64"))
        if item in masked:
            result.append(pt.isnan(item.variable).astype("float64"))
    for i, axis in enumerate(structure.observations):
        usual = scaling.usual_size(axis)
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
    labels = [x for x in given if x.discrete]
    if site.size == 1:
        labels.append(site)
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

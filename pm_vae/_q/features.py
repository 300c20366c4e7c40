"""What an automatic encoder reads: a row's inputs, standardized."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch, count, with_sizes
from pm_vae._data.sample import Scale, moments
from pm_vae._graph.precision import is_constant
from pm_vae._model.structure import Input, Observations, Structure
from pm_vae._model.support import support_of
from pm_vae._q.encoder import hidden_layers, side_by_side

# Beyond this many indicator columns, codes are read as plain numbers.
_MOST_INDICATORS = 4096
# What an infinite covariate, such as an open bound, reads as: beyond most standardized values.
_INFINITE = 4.0


def _kind(structure: Structure, item: Input) -> tuple[str, int]:
    """How to read an input, and for codes how many there are."""
    supports = [support_of(site.rv) for site in structure.observers(item)]
    levels = [int(support.high) + 1 for support in supports if support.kind == "categories"]
    levels += [n for index, n in structure.indices if structure.inputs_of([index]) == [item]]
    if levels and max(levels) * np.prod(item.shape) <= _MOST_INDICATORS:
        return "codes", max(levels)
    return "counts" if any(support.kind == "counts" for support in supports) else "numbers", 0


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
) -> list[Variable]:
    """One tensor for each input, and one that flags the missing cells of each in `masked`.

    Those of each axis of observations are pooled into one.
    """
    by_axis: dict[Observations | None, list[Variable]] = defaultdict(list)
    for item in (item for item in structure.model_inputs if not item.is_index):
        result = by_axis[item.within]
        x, missing = item.variable, pt.isnan(item.variable)
        kind, levels = _kind(structure, item)
        if kind == "codes":
            x, missing = pt.eq(x[..., None], np.arange(levels)), missing[..., None]
        else:
            x = pt.log1p(x) if kind == "counts" else x
            x = (x - scaling[item.name].centre) * (1 / scaling[item.name].unit)
            if not structure.observers(item):
                x = pt.switch(pt.isinf(x), _INFINITE * pt.sign(x), x)
        result.append(pt.switch(missing, 0, x).astype("float64"))
        if item in masked:
            result.append(pt.isnan(item.variable).astype("float64"))
    return by_axis[None] + [
        _pooled(axis, by_axis[axis], f"observation_encoder_{i}", scaling[axis.index.name].centre)
        for i, axis in enumerate(structure.observations)
    ]

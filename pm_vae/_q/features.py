"""What an automatic encoder reads: a row's inputs, standardized."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.categories import as_predictors
from pm_vae._graph.walk import substitute
from pm_vae._model.series import is_live, step_shape
from pm_vae._model.structure import Input, Observations, Site, Structure
from pm_vae._problem.scaling import Scaling, reading_of
from pm_vae._q.encoder import hidden_layers, read_backwards, side_by_side

# What an infinite covariate, such as an open bound, reads as: beyond most standardized values.
_INFINITE = 4.0
# Added to a positive value before its logarithm, as a fraction of the geometric mean.
_ABOVE_ZERO = 0.05
# A step of more cells than this has one flag for all: the share of them that is missing.
_MOST_FLAGS = 16

Features = dict[Input | Observations | None, list[Variable]]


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


def _of_input(
    structure: Structure, scaling: Scaling, item: Input, is_masked: bool
) -> list[Variable]:
    """An input in units of its own, and flags for its missing cells if it `is_masked`."""
    x, missing = item.variable, pt.isnan(item.variable)
    flags = [missing.astype("float64")] if is_masked else []
    kind, levels = reading_of(structure, item)
    if kind == "codes":
        x, missing = pt.eq(x[..., None], np.arange(levels)), missing[..., None]
    elif isinstance(item.categories, Mapping):
        x = as_predictors(x, *scaling.inputs[item.name], dict(item.categories))[0]
        missing = np.array(False)
    elif (logs := scaling.log_inputs.get(item.name)) is not None:
        x = pt.log(x / logs.centre + _ABOVE_ZERO) / logs.unit
    else:
        x = pt.log1p(x) if kind == "counts" else x
        x = (x - scaling.inputs[item.name].centre) * (1 / scaling.inputs[item.name].unit)
        if not structure.observers(item):
            x = pt.switch(pt.isinf(x), _INFINITE * pt.sign(x), x)
    return [pt.switch(missing, 0, x).astype("float64"), *flags]


def step_by_step(structure: Structure, parts: Sequence[tuple[Variable, int]]) -> Variable:
    """Some features side by side, by (row, step). Each comes with the axis of its steps, if any."""
    found, n_steps = [], structure.n_steps
    for x, axis in parts:
        size = math.prod(x.type.shape[1:]) // (n_steps if axis else 1)
        own = pt.moveaxis(x, axis, 1) if axis else x
        own = own.reshape((structure.n_rows, n_steps if axis else 1, size))
        found.append(pt.broadcast_to(own, (structure.n_rows, n_steps, size)))
    width = sum(x.type.shape[2] for x in found)
    return pt.specify_shape(pt.concatenate(found, axis=2), (None, n_steps, width))


def features_of_steps(structure: Structure, scaling: Scaling) -> Variable:
    """All of a series' inputs, by (row, step). The next data may lack steps, so all have flags."""
    parts = []
    for item in structure.model_inputs:
        own = _of_input(structure, scaling, item, is_masked=bool(item.time_axis))
        if item.time_axis and math.prod(step_shape(item)) > _MOST_FLAGS:
            others = [axis for axis in range(1, own[1].ndim) if axis != item.time_axis]
            own[1] = own[1].mean(axis=others, keepdims=True)
        parts += [(x, item.time_axis) for x in own]
    return step_by_step(structure, parts)


def _summary(structure: Structure, scaling: Scaling) -> Variable:
    """A whole series in a number of features that does not depend on its length."""
    steps, live = features_of_steps(structure, scaling), is_live(structure)
    states, _ = read_backwards("series_encoder", steps, live)
    count = live.sum(axis=1, keepdims=True)
    both = pt.concatenate([states, steps], axis=2)
    means = (both * live[..., None]).sum(axis=1) / pt.maximum(count, 1)
    found = pt.concatenate([states[:, 0], means, 1 / pt.sqrt(1.0 + count)], axis=1)
    return pt.specify_shape(found, (None, states.type.shape[2] + both.type.shape[2] + 1))


def features(
    structure: Structure, scaling: Scaling, masked: Collection[Input], is_any_length: bool = False
) -> Features:
    """One tensor for each input, and one that flags the missing cells of each in `masked`.

    Those of each axis of observations are pooled into one, as are those of a series of any length.
    """
    found: Features = defaultdict(list)
    for item in (item for item in structure.model_inputs if not item.is_index):
        if not (is_any_length and item.time_axis):
            found[item.within or item] += _of_input(structure, scaling, item, item in masked)
    for i, axis in enumerate(structure.observations):
        usual = scaling.usual_size(axis)
        found[axis] = [_pooled(axis, found.pop(axis, []), f"observation_encoder_{i}", usual)]
    if is_any_length:
        found[None] = [_summary(structure, scaling)]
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

"""The units in which a model's data and variables are of about unit size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from pm_vae._base.private import HurdleRV
from pm_vae._data.batch import Batch, count, with_sizes
from pm_vae._data.sample import Scale, moments
from pm_vae._data.series import as_steps
from pm_vae._graph.precision import is_constant
from pm_vae._graph.walk import op_of
from pm_vae._model.structure import Input, Observations, Structure
from pm_vae._model.support import support_of

# Beyond this many indicator columns, codes are read as plain numbers.
_MOST_INDICATORS = 4096
# No value of the sample lies more than this many units from its centre.
_FARTHEST = 10


@dataclass(frozen=True)
class Scaling:
    """Weights keep their meaning only in the scaling that they were trained in.

    Attributes
    ----------
    inputs
        By input, of its values, or for counts of log(1 + x). Codes have none. For the index of
        groups, the centre is their mean size.
    log_inputs
        For each positive input that a network reads in logarithms: its geometric mean, and the
        spread of its logarithm.
    variables
        By continuous free variable, where it starts on the unconstrained scale.
    encoder_widths
        For each encoder that came from an earlier fit, how many features it read at first.
    """

    inputs: Mapping[str, Scale]
    log_inputs: Mapping[str, Scale]
    variables: Mapping[str, Scale]
    encoder_widths: Mapping[str, int] = field(default_factory=dict)

    @property
    def centres(self) -> list[np.ndarray]:
        parts = (self.inputs, self.log_inputs, self.variables)
        return [scale.centre for part in parts for scale in part.values()]

    def usual_size(self, axis: Observations | None) -> float:
        """The mean number of observations in a training group, or 1 for the rows themselves."""
        return 1.0 if axis is None else float(self.inputs[axis.index.name].centre)

    def row_width(self, structure: Structure) -> int:
        """About the most numbers that one of the model's own arrays holds for a row."""
        long = (math.ceil(axis.width * self.usual_size(axis)) for axis in structure.observations)
        return max([structure.width, *long])


class Reading(NamedTuple):
    """How an encoder reads an input."""

    kind: Literal["codes", "counts", "numbers"]
    n_codes: int = 0


def reading_of(structure: Structure, item: Input) -> Reading:
    supports = [support_of(site.rv) for site in structure.observers(item)]
    levels = [int(support.high) + 1 for support in supports if support.kind == "categories"]
    levels += [n for index, n in structure.indices if structure.inputs_of([index]) == [item]]
    if levels and max(levels) * np.prod(item.shape) <= _MOST_INDICATORS:
        return Reading("codes", max(levels))
    return Reading("counts" if any(x.kind == "counts" for x in supports) else "numbers")


def _is_positive(structure: Structure, item: Input) -> bool:
    return any(
        support_of(site.rv).kind == "positive" or isinstance(op_of(site.rv), HurdleRV)
        for site in structure.observers(item)
        if not site.discrete
    )


def _log_scale(values: np.ndarray) -> Scale:
    middle, spread = moments(np.log(np.where(values > 0, values, np.nan)))
    return Scale(np.exp(middle), np.where(spread > 1e-6, spread, 1))


def _scale(values: np.ndarray, are_counts: bool) -> Scale:
    values = np.log1p(values) if are_counts else values
    values = np.where(np.isinf(values), np.nan, values)
    centre, spread = moments(values)
    constant, seen = is_constant(values), ~np.isnan(values)
    are_fractions = np.all((values[seen] >= 0) & (values[seen] <= 1))
    if values.ndim > 1 and (are_counts or are_fractions):
        # Pixels and counts share a unit. Scaling each alone would blow up the rare ones.
        spread = np.full_like(spread, 2 * np.sqrt(np.mean(spread**2)))
        constant &= constant.all()
    else:
        reach = np.max(np.abs(values - centre), axis=0, initial=0, where=seen)
        spread = np.maximum(spread, reach / _FARTHEST)
    return Scale(centre, np.where(constant, np.maximum(np.abs(centre), 1), spread))


def _at_each_step(item: Input, scale: Scale) -> Scale:
    if not item.time_axis or np.shape(scale.centre) == item.shape:
        return scale
    parts = (np.expand_dims(x, item.time_axis - 1) for x in scale)
    return Scale(*(np.array(np.broadcast_to(x, item.shape)) for x in parts))


def of_inputs(structure: Structure, sample: Batch) -> Scaling:
    """The scaling of the inputs, measured on a sample of the rows. It has no variables yet."""
    inputs, log_inputs, sample = {}, {}, with_sizes(sample, count(sample))
    for item in structure.model_inputs:
        kind, values = reading_of(structure, item).kind, sample[item]
        if item.is_index:
            inputs[item.name] = Scale(np.asarray(values.mean()), np.asarray(values.max() + 1))
        elif kind != "codes":
            values = values if len(values) else np.zeros((1, *item.shape))
            if item.time_axis and len(steps := as_steps(item, values)):
                values = steps
            inputs[item.name] = _at_each_step(item, _scale(values, are_counts=kind == "counts"))
            if structure.has_network and _is_positive(structure, item):
                log_inputs[item.name] = _at_each_step(item, _log_scale(values))
    return Scaling(inputs, log_inputs, {})

"""A table's weights. Their entries have labels, so that a later fit can add a category."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base import limits
from pm_vae._model.parameters import Fixed, declare
from pm_vae.models._columns import InUnits

# These start near their best values, so they take a part of an optimizer's usual steps.
_PACE = 0.3

Labels = Sequence[Hashable] | None


def estimate(name: str, start: np.ndarray, *labels: Labels, unit: float = 1.0) -> Variable:
    """A point estimate without weight decay."""
    transform = InUnits(_PACE * unit)
    role = "direct" if start.ndim > 1 else "value"
    shared = declare(name, Fixed(start / transform.unit), role, transform, labels)
    return transform.backward(shared)


def layer(
    name: str,
    x: Variable,
    inputs: Sequence[Hashable] | int,
    outputs: Sequence[Hashable] | int,
    is_last: bool = False,
) -> Variable:
    """A ReLU layer, or a last one, which starts at zero. Each side is its labels or its size."""
    shape = tuple(side if isinstance(side, int) else len(side) for side in (inputs, outputs))
    labels = tuple(None if isinstance(side, int) else side for side in (inputs, outputs))
    limits.require_room_for(f"{name}.weight", shape)
    limit = 0.0 if is_last else math.sqrt(3 / shape[0])
    weight = declare(
        f"{name}.weight", lambda rng: rng.uniform(-limit, limit, shape), "weight", labels=labels
    )
    found = x @ weight + declare(
        f"{name}.bias", Fixed(np.zeros(shape[1])), "bias", None, labels[1:]
    )
    return found if is_last else pt.maximum(found, 0)

"""A model's few scales, given which all its other values are nearly Gaussian: the field.

A scale is a small variable that is bounded, or that multiplies or divides another. So correlations,
lags and shapes count too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pytensor.scalar as ps
from pytensor.graph.basic import Variable

from pm_vae._graph.linear import descendants, is_dot
from pm_vae._graph.walk import inputs_of, op_of, postorder
from pm_vae._model.refusals import Refusal
from pm_vae._whole.joint import Joint

# The scales are proposed all at once, which is accepted too rarely for more values than this.
_MOST_SCALES = 16
# A larger variable is a set of effects, unless it is a covariance.
_LARGEST_SCALE = 6
# A field of smaller variables is no set of effects, and NUTS is the safer method for it.
_FEWEST_EFFECTS = 3

Variables = frozenset[Variable]


class Parts(NamedTuple):
    scales: list[Variable]
    field: list[Variable]


def _products(joint: Joint) -> Iterator[tuple[Variables, Variables]]:
    """The free variables on the two sides of each product or ratio, the likelier scales first."""
    outputs = [joint.log_density]
    reach = {x: descendants(outputs, [x]) for x in joint.start}
    for var in postorder(outputs):
        op = op_of(var)
        if not (isinstance(op, ps.Mul | ps.TrueDiv | ps.Pow) or is_dot(var)):
            continue
        sides = [frozenset(x for x in reach if part in reach[x]) for part in inputs_of(var)]
        sides = [side for side in sides if side]
        if len(sides) < 2:
            continue
        if isinstance(op, ps.TrueDiv) and not sides[0] <= sides[1]:
            yield sides[1], sides[0]
        else:
            *smaller, largest = sorted(sides, key=lambda side: joint.size_of(list(side)))
            yield from ((side, largest) for side in smaller)


def parts_of(joint: Joint) -> Parts:
    """A model whose field would hold a product of two sets of effects is refused."""
    products = list(_products(joint))
    candidates = {x for x in joint.start if joint.is_bounded(x)}
    for first, second in products:
        # What both sides read, as a mean does in mean / (mean + shape), scales nothing.
        candidates |= first - second if first - second else first & candidates
    candidates -= set(joint.estimates)
    if joint.size_of(list(joint.estimates)) > _MOST_SCALES:
        raise Refusal("The model has too many point estimates.")
    scales: list[Variable] = []
    for variable in sorted(
        (x for x in joint.start if x in candidates), key=lambda x: joint.size_of([x])
    ):
        is_small = joint.size_of([variable]) <= _LARGEST_SCALE or "cholesky" in joint.transform_of(
            variable
        )
        if is_small and joint.size_of([*scales, variable]) <= _MOST_SCALES:
            scales.append(variable)
    scales += joint.estimates
    field = [x for x in joint.start if x not in scales]
    if max((joint.size_of([x]) for x in field), default=0) < _FEWEST_EFFECTS:
        raise Refusal("The model has no effects beside its scales.")
    for first, second in products:
        if first - second - set(scales) and second - first - set(scales):
            raise Refusal("The model multiplies two sets of effects.")
    return Parts(scales, field)

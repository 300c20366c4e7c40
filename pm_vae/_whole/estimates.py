"""Point estimates of a whole model, as further scales of its sparse Gaussian."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pm_vae._marginal.density import LogDensity
from pm_vae._marginal.errors import standard_errors, warnings_about
from pm_vae._marginal.estimates import with_variables_integrated_out
from pm_vae._marginal.maximum import maximum
from pm_vae._model.parameters import Parameter
from pm_vae._problem.layout import Layout
from pm_vae._whole.conditionals import Anchor
from pm_vae._whole.field import Field
from pm_vae._whole.laplace import TOLERANCES

# In standard deviations, the step of the gradient's differences.
_STEP = 0.02


class Estimates(NamedTuple):
    # By name: the unconstrained values, and the standard errors on the estimates' own scales.
    weights: dict[str, np.ndarray]
    errors: dict[str, np.ndarray]
    warnings: list[str]


def _marginal(field: Field, anchor: Anchor) -> LogDensity:
    steps = _STEP * np.diag(np.minimum(anchor.peak.sd, np.where(field.is_bounded, 1, np.inf)))

    def value(scales: np.ndarray) -> float:
        found = field.laplace.solve(scales, anchor.guess(scales), TOLERANCES.exact)
        return found.log_mass if found else -math.inf

    def evaluate(scales: np.ndarray) -> tuple[float, np.ndarray]:
        points = [scales, *(scales + steps), *(scales - steps)]
        middle, *others = field.each(value, points, field.costs.factorization)
        up, down = np.reshape(others, (2, -1))
        if not np.isfinite(up + down).all():
            return -math.inf, np.zeros(len(scales))
        return middle, (up - down) / (2 * np.diag(steps))

    return LogDensity(evaluate, field.is_bounded)


def find(
    field: Field, anchor: Anchor, parameters: Sequence[Parameter], rng: np.random.Generator
) -> Estimates:
    """The maximum of the marginal likelihood. The parameters are the last of the scales."""
    layout, density = Layout([], parameters), _marginal(field, anchor)
    peak = density.peak_from(anchor.peak.point, anchor.peak.factor)
    variables, estimates = np.split(peak.point, [len(peak.point) - layout.size])
    if len(variables):
        own = density.given(estimates).peak_from(variables)
        found, _ = with_variables_integrated_out(density, own, estimates, rng)
    else:
        found = maximum(density, estimates, density.is_bounded)
    errors = standard_errors(layout, found)
    warnings = warnings_about(found, errors)
    if not field.laplace.is_quadratic:
        warnings.append(
            "The point estimates rest on Laplace's approximation, which is biased where an effect "
            "has few observations. Give them priors to get an exact posterior."
        )
    return Estimates(layout.by_estimate(found.peak.point), errors, warnings)

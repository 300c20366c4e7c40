"""The standard errors of point estimates on their own scale, and which of them mean nothing."""

import numpy as np

from pm_vae._marginal.maximum import TOLERANCES, Maximum
from pm_vae._model.parameters import Parameter
from pm_vae._problem.layout import Layout

# The step of the delta method's differences, on the unconstrained scale.
_STEP = 1e-5
# A warning names at most this many entries of one estimate.
_MOST_NAMED = 8


def _standard_error(parameter: Parameter, value: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """The standard error on the parameter's own scale, by the delta method."""
    if parameter.declaration.transform is None:
        return np.linalg.norm(factor, axis=1).reshape(value.shape)
    variance = np.zeros_like(parameter.constrained(value))
    for column in factor.T[factor.any(axis=0)]:
        size = _STEP / np.abs(column).max()
        move = size * column.reshape(value.shape)
        change = parameter.constrained(value + move) - parameter.constrained(value - move)
        variance = variance + (change / (2 * size)) ** 2
    return np.sqrt(variance)


def standard_errors(layout: Layout, found: Maximum) -> dict[str, np.ndarray]:
    """NaN marks an estimate on a boundary, or one that is not identified."""
    places, errors = layout.by_estimate(np.arange(len(found.peak.point))), {}
    for p in layout.estimates:
        place = places[p.name]
        value = np.asarray(found.peak.point[place])
        error = _standard_error(p, value, found.peak.factor[place.ravel()])
        is_firm, estimate = error > 0, p.constrained(value)
        for rival in found.rivals:
            other = p.constrained(np.asarray(rival.point[place]))
            is_firm = is_firm & (np.abs(other - estimate) < TOLERANCES.different * error)
        errors[p.name] = np.where(is_firm, error, np.nan)
    return errors


def _at_fault(errors: dict[str, np.ndarray]) -> list[str]:
    names = []
    for name, error in errors.items():
        if np.isnan(error).all():
            names.append(repr(name))
        elif np.isnan(error).any():
            entries = np.argwhere(np.isnan(error)).tolist()
            names += [f"{name!r}{entry}" for entry in entries[:_MOST_NAMED]]
            if len(entries) > _MOST_NAMED:
                names.append(f"{len(entries) - _MOST_NAMED:,} more entries of {name!r}")
    return names


def warnings_about(found: Maximum, errors: dict[str, np.ndarray]) -> list[str]:
    warnings = []
    if names := _at_fault(errors):
        warnings.append(
            f"The marginal likelihood has no clear maximum in {', '.join(names)}. Those estimates "
            "lie on a boundary or are not identified, so their standard errors are NaN. Take them "
            "out of the model, or give them priors."
        )
    if not found.peak.is_mode:
        warnings.append(
            "The search for the point estimates did not settle, so they and their standard errors "
            "may be wrong. Start them nearer to their values, or give them priors."
        )
    return warnings

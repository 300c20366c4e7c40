"""An observed variable of which some cells are given, and the others are NaN."""

import numpy as np
import pymc as pm

from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import op_of
from pm_vae._model.structure import Site


def _is_gaussian(site: Site) -> bool:
    return isinstance(op_of(site.rv), pm.MvNormal)


def _whitened(cov: np.ndarray, distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The given cells' covariance, with the identity elsewhere, and its solve for `distance`."""
    is_given = ~np.isnan(distance)
    part = np.where(is_given[..., None] & is_given[..., None, :], cov, np.eye(cov.shape[-1]))
    return part, np.linalg.solve(part, np.nan_to_num(distance)[..., None])


def with_given(site: Site, x: np.ndarray, given: np.ndarray, at: Interpreter) -> np.ndarray:
    """A draw or the mean given the variable's parents, as one that is given these cells too."""
    if _is_gaussian(site):
        # Matheron's rule: the other cells move by their regression on the given ones.
        cov = at.value(random.params(site.rv)[1])
        x = x + (cov @ _whitened(cov, given - x)[1])[..., 0]
    return np.where(np.isnan(given), x, given)


def log_density(site: Site, given: np.ndarray, at: Interpreter) -> np.ndarray:
    """Of the given cells, for each row or observation, but for a constant."""
    if _is_gaussian(site):
        mean, cov = at(random.params(site.rv))
        part, solved = _whitened(cov, given - mean)
        squares = (np.nan_to_num(given - mean) * solved[..., 0]).sum(axis=-1)
        density = -(squares + np.linalg.slogdet(part)[1]) / 2
    else:
        density = at.value(site.log_density)
        joined = tuple(range(density.ndim, given.ndim))
        is_given = ~np.isnan(given).any(axis=joined)
        if np.any(is_given == np.isnan(given).all(axis=joined)):
            raise ValueError(
                f"The {site.distribution} likelihood of {site.name!r} ties a row's cells together, "
                "so it cannot be given some of them. Pass all of a row's cells, or none."
            )
        density = np.where(is_given, density, 0.0)
    return density.sum(axis=tuple(range(1, density.ndim)))

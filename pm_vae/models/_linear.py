"""Factor analysis."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pm_vae import guides
from pm_vae._base import limits
from pm_vae._base.types import TableLike
from pm_vae._base.validate import one_of
from pm_vae._data.arrow import opened
from pm_vae._data.container import hold
from pm_vae._model.parameters import param
from pm_vae.models._columns import Above, Columns, InUnits
from pm_vae.models._rebuild import build, declarer

# An encoder of more factors than this has too many correlations to learn.
_MOST_ENCODED_FACTORS = 8
# The share of a column's variance that starts as noise.
_LEAST_FIRST_NOISE = 1e-3
# Full steps from a good start would leave noise that the cooling cannot undo.
_PACE_NEAR_THE_BEST = 0.1


def _posterior(
    x: Variable, mean: Variable, loadings: Variable, sigma: Variable, has_holes: bool
) -> Variable:
    """The factors' exact posterior. Without holes, all rows have one covariance."""
    # The bound has no slope at its best q, so a gradient through it would only add noise.
    mean, loadings, sigma = map(disconnected_grad, (mean, loadings, sigma))
    scaled, missing = loadings / sigma, pt.isnan(x.astype("float64"))
    n_factors, n_features = loadings.type.shape
    limits.require_room_for("z", (n_factors, n_factors, n_features if has_holes else 1))
    if has_holes:
        products = (scaled[:, None] * scaled).reshape((n_factors**2, n_features))
        information = (pt.switch(missing, 0.0, 1.0) @ products.T).reshape(
            (-1, n_factors, n_factors)
        )
    else:
        information = scaled @ scaled.T
    cov = pt.linalg.inv(np.eye(n_factors) + information)
    score = pt.switch(missing, 0.0, (x - mean) / sigma) @ scaled.T
    return pm.MvNormal.dist((cov * score[:, None]).sum(axis=-1), cov=cov)


def _components(standardized: np.ndarray, count: int) -> np.ndarray:
    """The loadings of probabilistic PCA, which gradient steps near slowly for many factors."""
    x = np.nan_to_num(standardized) / np.sqrt(len(standardized))
    _, sizes, directions = np.linalg.svd(x, full_matrices=False)
    noise = np.sum(sizes[count:] ** 2) / max(x.shape[1] - count, 1)
    found = np.sqrt(np.maximum(sizes**2 - noise, 0))[:count, None] * directions[:count]
    return np.pad(found, [(0, count - len(found)), (0, 0)]).round(4)


@declarer
def _factor_analysis(
    x: TableLike,
    dims: list[str],
    n_factors: int,
    isotropic: bool,
    centre: ArrayLike,
    unit: ArrayLike,
    q: str = "encoder",
    components: ArrayLike | None = None,
) -> None:
    observed = hold("x", x, dims)
    centre = np.asarray(centre)
    unit = np.asarray(unit)
    pm.modelcontext(None).add_coord("factor", range(n_factors))
    limits.require_room_for("loadings", (n_factors, len(unit)))
    start = np.random.default_rng(0).normal(0, 0.1, (n_factors, len(unit)))
    left, pace = np.full(len(unit), 0.7), 1.0
    if components is not None:
        start, pace = 0.01 * start + np.asarray(components), _PACE_NEAR_THE_BEST
        left = np.sqrt(np.maximum(1 - np.sum(start**2, axis=0), _LEAST_FIRST_NOISE))
    loadings = param("loadings", unit * start, InUnits(pace * unit))
    mean = param("mean", centre, InUnits(pace * unit, centre))
    noise = unit.min() if isotropic else unit
    sigma = param("sigma", (left.mean() if isotropic else left) * noise, Above(noise, 1e-3 * noise))
    z = pm.Normal("z", 0, 1, dims=(dims[0], "factor"))
    pm.Normal("obs", mean + z @ loadings, sigma, observed=observed, dims=dims)
    if q == "encoder":
        guides.set_default(z, guides.FullRank())
    else:
        guides.set_default(z, _posterior(observed, mean, loadings, sigma, q == "by_row"))


def factor_analysis(data: TableLike, n_factors: int = 2, *, noise: str = "diagonal") -> pm.Model:
    """``obs ~ Normal(mean + z @ loadings, sigma)`` with standard normal factors ``z``.

    ``mean``, ``loadings`` and ``sigma`` are point estimates in the data's units. The loadings are
    determined only up to a rotation. With over 8 factors they start at the principal components,
    and q is the posterior in closed form.

    Parameters
    ----------
    data : array_like of shape (rows, features)
    n_factors : int
    noise : {"diagonal", "isotropic"}
        A sigma for each feature, or one for all, which is probabilistic PCA.
    """
    data = opened(data)
    columns = Columns("x", data)
    isotropic = one_of("noise", noise, ("diagonal", "isotropic")) == "isotropic"
    dims, scales = columns.dims(("row", "feature")), columns.scales(shared=isotropic)
    count, q, components = limits.size("n_factors", n_factors), "encoder", None
    if count > _MOST_ENCODED_FACTORS:
        limits.require_room_for("loadings", (count, columns.size))
        sample = (columns.sample() - scales["centre"]) / scales["unit"]
        q, components = "by_row" if np.isnan(sample).any() else "shared", _components(sample, count)
    return build(
        _factor_analysis,
        {"x": data},
        dims=dims,
        n_factors=count,
        q=q,
        isotropic=isotropic,
        components=components,
        **scales,
    )

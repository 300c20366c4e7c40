"""Factor analysis."""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from pm_vae import guides
from pm_vae._base import limits
from pm_vae._base.types import TableLike
from pm_vae._base.validate import one_of
from pm_vae._data.container import hold
from pm_vae._model.parameters import param
from pm_vae.models._columns import Above, Columns, InUnits
from pm_vae.models._rebuild import build, declarer


@declarer
def _factor_analysis(
    x: TableLike,
    dims: list[str],
    n_factors: int,
    isotropic: bool,
    centre: ArrayLike,
    unit: ArrayLike,
) -> None:
    observed = hold("x", x, dims)
    centre = np.asarray(centre)
    unit = np.asarray(unit)
    pm.modelcontext(None).add_coord("factor", range(n_factors))
    limits.require_room_for("loadings", (n_factors, len(unit)))
    start = np.random.default_rng(0).normal(0, 0.1, (n_factors, len(unit)))
    loadings = param("loadings", unit * start, InUnits(unit))
    mean = param("mean", centre, InUnits(unit, centre))
    noise = unit.min() if isotropic else unit
    sigma = param("sigma", 0.7 * noise, Above(noise, 1e-3 * noise))
    z = pm.Normal("z", 0, 1, dims=(dims[0], "factor"))
    pm.Normal("obs", mean + z @ loadings, sigma, observed=observed, dims=dims)
    guides.set_default(z, guides.FullRank())


def factor_analysis(data: TableLike, n_factors: int = 2, *, noise: str = "diagonal") -> pm.Model:
    """``obs ~ Normal(mean + z @ loadings, sigma)`` with standard normal factors ``z``.

    ``mean``, ``loadings`` and ``sigma`` are point estimates in the data's units. The loadings are
    determined only up to a rotation.

    Parameters
    ----------
    data : array_like of shape (rows, features)
    n_factors : int
    noise : {"diagonal", "isotropic"}
        A sigma for each feature, or one for all, which is probabilistic PCA.
    """
    columns = Columns("x", data)
    isotropic = one_of("noise", noise, ("diagonal", "isotropic")) == "isotropic"
    return build(
        _factor_analysis,
        {"x": data},
        dims=columns.dims(("row", "feature")),
        n_factors=limits.size("n_factors", n_factors),
        isotropic=isotropic,
        **columns.scales(shared=isotropic),
    )

"""The likelihoods that an autoencoder's output can feed."""

from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._base.validate import one_of, positive, quoted, warn
from pm_vae._model.parameters import param
from pm_vae.distributions import ContinuousBernoulli
from pm_vae.models._columns import Above, Columns, direct_path, within

_LOCATION_SCALE = ("normal", "student_t")
_NAMES = ("bernoulli", "continuous_bernoulli", *_LOCATION_SCALE, "poisson", "negative_binomial")
# A row's scale differs from its column's by at most the exponential of this.
_WIDEST_LOG_FACTOR = 3.0
# In fewer rows a value can repeat by chance.
_FEWEST_REPEATS = 20


class Likelihood(TypedDict):
    """The options of `observe`. All but the name are for a location and a scale."""

    name: str
    sigma: NotRequired[float | None]
    centre: NotRequired[ArrayLike]
    unit: NotRequired[ArrayLike]


def describe(columns: Columns, name: str, sigma: float | None) -> Likelihood:
    one_of("likelihood", name, _NAMES)
    if name not in _LOCATION_SCALE:
        if sigma is not None:
            raise ValueError(f'sigma is for likelihood="normal" or "student_t", not {name!r}.')
        return {"name": name}
    # Pixels share a unit, since one that is nearly always 0 would have a tiny one of its own.
    sample = columns.sample()
    shared = len(columns.shape) > 1 or not (np.any(sample < 0) or np.any(sample > 1))
    sigma = None if sigma is None else positive("sigma", sigma)
    scales = columns.scales(shared)
    return {"name": name, "sigma": sigma, "centre": scales["centre"], "unit": scales["unit"]}


def warn_of_spikes(columns: Columns, name: str) -> None:
    """A learned scale shrinks onto a value that fills half of a column, and misses the rest."""
    cells = pd.DataFrame(columns.sample(), columns=columns.table.labels.get(1))
    repeats, counts = (cells == cells.median()).sum(), cells.count()
    is_spike = (repeats >= np.maximum(counts / 2, _FEWEST_REPEATS)) & (repeats < counts)
    if is_spike.any():
        warn(
            f"In the columns {quoted(cells.columns[is_spike])} of {columns.name!r}, one value "
            f"fills over half of the rows. A {name!r} likelihood cannot describe that, so their "
            "imputed and generated values will be off. Use pv.models.tabular_vae."
        )


def _learned_sigma(unit: np.ndarray, noise_from: Variable | None) -> Variable:
    floor = 0.01 * unit
    sigma = param("sigma", 0.5 * unit, Above(unit, floor))
    if noise_from is None:
        return sigma
    # With one small scale for all rows, a single outlying row can cost hundreds of nats.
    logs = direct_path("decoder.noise", noise_from, unit.size)
    return floor + (sigma - floor) * pt.exp(within(logs, _WIDEST_LOG_FACTOR))


def observe(
    x: Variable,
    output: Variable,
    dims: list[str],
    name: str,
    sigma: float | Variable | None = None,
    centre: ArrayLike = 0.0,
    unit: ArrayLike = 1.0,
    shape: tuple[int, ...] | None = None,
    noise_from: Variable | None = None,
) -> None:
    """`shape` is that of the likelihood's own parameters, and by default that of a row.

    A learned scale varies with `noise_from`, if that is given.
    """
    common = {"observed": x, "dims": dims}
    shape = x.get_value(borrow=True).shape[1:] if shape is None else shape
    if name == "bernoulli":
        pm.Bernoulli("obs", logit_p=output, **common)
    elif name == "continuous_bernoulli":
        ContinuousBernoulli("obs", logit_p=output, **common)
    elif name == "poisson":
        pm.Poisson("obs", pt.exp(output), **common)
    elif name == "negative_binomial":
        alpha = param("alpha", np.full(shape, 2.0), "positive")
        pm.NegativeBinomial("obs", mu=pt.exp(output), alpha=alpha, **common)
    else:
        centre, unit = np.asarray(centre), np.asarray(unit)
        if sigma is None:
            sigma = _learned_sigma(unit, noise_from)
        mu = centre + unit * output
        if name == "normal":
            pm.Normal("obs", mu, sigma, **common)
        else:
            nu = param("nu", np.full(shape, 6.0), Above(1.0, 2.0))
            pm.StudentT("obs", nu=nu, mu=mu, sigma=sigma, **common)

"""The deep Markov model."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypedDict

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae import nets
from pm_vae._base import limits
from pm_vae._base.types import TableLike
from pm_vae._base.validate import quoted
from pm_vae._data.arrow import in_memory
from pm_vae._data.categories import column_levels
from pm_vae._data.container import hold
from pm_vae._data.misread import examine, explained
from pm_vae._data.native import as_pandas
from pm_vae._data.panel import Grid, Long, is_listed, padded, with_plain_columns
from pm_vae._data.table import Table
from pm_vae._model.parameters import Fixed, declare
from pm_vae._model.timing import FEWEST_STEPS
from pm_vae._variational.objectives import ELBO, Warmup
from pm_vae._variational.preferences import Preferences, prefer
from pm_vae.distributions import MarkovChain
from pm_vae.models._columns import Columns, layer_sizes
from pm_vae.models._likelihoods import Likelihood, describe, observe
from pm_vae.models._rebuild import build, declarer

# A step of more numbers than this gets wider layers by default.
_WIDE_STEP_ABOVE = 8
# The least sd of a transition, without which a state that nothing needs would overflow the KL.
_LEAST_SD = 1e-3


class Frame(TypedDict):
    """How a long frame is read. A column that holds categories has their labels."""

    unit: str
    time: str
    grid: Grid
    x: dict[str, list[Hashable] | None]
    covariates: dict[str, list[Hashable] | None]


def _reader(frame: Frame, name: str) -> Long:
    levels, dim = (frame["x"], "feature") if name == "x" else (frame["covariates"], "covariate")
    return Long(frame["unit"], frame["time"], frame["grid"], levels, dim)


def _linear(x: Variable, shape: tuple[int, int], name: str) -> Variable:
    """A path that starts at zero."""
    limits.require_room_for(name, shape)
    return x @ declare(name, Fixed(np.zeros(shape)), "weight")


def _predictors(given: Variable, scales: Mapping[str, ArrayLike]) -> Variable:
    """Standardized. A missing one counts as a value that is learned, and at first as the mean."""
    centre, unit = (np.ravel(scales[name]) for name in ("centre", "unit"))
    stand_in = declare("covariates.missing", Fixed(np.zeros(centre.size)), "direct")
    if given.ndim == 2:
        return pt.switch(pt.isnan(given), stand_in[0], (given - centre[0]) / unit[0])[..., None]
    return pt.switch(pt.isnan(given), stand_in, (given - centre) / unit)


def _transition(latent: int, width: int, n_covariates: int) -> Callable[..., Variable]:
    """A gate mixes a linear step with a network's, and the network also gives the sds."""
    # The norm bounds the network's step, so that a long chain cannot feed on itself.
    hidden = nets.Sequential(
        nets.Dense(width, lambda x: x, name="transition.0"),
        nets.LayerNorm(name="transition.0.norm"),
        lambda x: pt.maximum(x, 0),
    )
    last = nets.Dense(3 * latent, name="transition.1")

    def following(z: Variable, kept: Variable, *covariates: Variable) -> Variable:
        known = pt.concatenate([z, *covariates], axis=1) if covariates else z
        known = pt.specify_shape(known, (None, latent + n_covariates))
        output = last(pt.specify_shape(kept * hidden(known), (None, width)))
        gate, proposed, spread = (output[:, i * latent : (i + 1) * latent] for i in range(3))
        linear = z + _linear(known, (latent + n_covariates, latent), "transition.direct")
        mean = linear + pt.sigmoid(gate) * (proposed - linear)
        return pm.Normal.dist(mean, pt.softplus(spread) + _LEAST_SD)

    return following


@declarer
def _sequence_vae(
    x: TableLike,
    dims: list[str],
    latent: int,
    hidden: list[int],
    dropout: float,
    likelihood: Likelihood,
    frame: Frame | None,
    covariates: TableLike | None = None,
    covariate_scales: Mapping[str, ArrayLike] | None = None,
) -> None:
    observed = hold("x", x, dims, convert=_reader(frame, "x") if frame else None)
    _, n_steps, *shape = observed.get_value(borrow=True).shape
    pm.modelcontext(None).add_coord("latent", range(latent))
    given, count = [], 0
    if covariate_scales is not None:
        own = (*dims[:2], "covariate")[: 2 + np.ndim(covariate_scales["centre"])]
        reader = _reader(frame, "covariates") if frame else None
        held = hold("covariates", covariates, own, convert=reader)
        given, count = [_predictors(held, covariate_scales)], np.size(covariate_scales["centre"])
    start = declare("z_start", Fixed(np.zeros(latent)), "direct")
    kept = nets.Dropout(dropout)(pt.ones((observed.shape[0], n_steps, hidden[0] if dropout else 1)))
    z = MarkovChain(
        "z",
        pt.broadcast_to(start, (observed.shape[0], latent)),
        _transition(latent, hidden[0], count),
        n_steps,
        sequences=[kept, *given],
        dims=(*dims[:2], "latent"),
    )
    known, size = pt.concatenate([z, *given], axis=2) if given else z, int(np.prod(shape))
    output = nets.MLP([*hidden, size], name="decoder")(known)
    output += _linear(known, (latent + count, size), "decoder.direct")
    observe(observed, output if shape else output[..., 0], dims, **likelihood, shape=tuple(shape))
    prefer(Preferences(lambda steps: ELBO(beta=Warmup(min(300, steps // 4 or 300), start=0.2))))


def _frame_of(table: pd.DataFrame, unit: str, time: str, covariates: object) -> Frame:
    if covariates is None or isinstance(covariates, str):
        covariates = [covariates] if covariates else []
    if not isinstance(covariates, list | tuple | pd.Index):
        raise ValueError("With a long frame, covariates names its columns, as in ['dose'].")
    names = [str(name) for name in covariates]
    grid = Long(unit, time, None, dict.fromkeys(names), "covariate").grid_of(table)
    outcomes = [name for name in table.columns if name not in (unit, time, *names)]
    labelled = [
        name for name in outcomes if column_levels(table[name]) and table[name].dtype != bool
    ]
    if cause := explained((name, table[name]) for name in labelled):
        raise ValueError(cause)
    if labelled or not outcomes:
        raise ValueError(
            f"The observations are all columns but unit, time and covariates, and must be numbers. "
            f"Drop {quoted(labelled)}, or name them in covariates."
            if labelled
            else "The frame has no column of observations beside unit, time and covariates."
        )
    examine("x", table[outcomes + names])
    return {
        "unit": unit,
        "time": time,
        "grid": grid,
        "x": dict.fromkeys(outcomes),
        "covariates": {name: column_levels(table[name]) for name in names},
    }


def _as_series(
    name: str, values: TableLike | Sequence[TableLike], n_steps: int = 0
) -> xr.DataArray | np.ndarray:
    """An array by (series, step) or (series, step, column), with at least that many steps."""
    found = padded(name, values) if is_listed(values) else values
    if not isinstance(found, xr.DataArray):
        found = Table(name, found).raw(slice(None))
    if found.ndim not in (2, 3):
        raise ValueError(
            f"{name!r} has shape {found.shape}. Pass (series, steps) or (series, steps, columns), "
            "a list of series, or a long frame with unit= and time=."
        )
    if (more := n_steps - found.shape[1]) <= 0:
        return found
    if isinstance(found, xr.DataArray):
        return found.drop_vars([found.dims[1]], errors="ignore").pad({found.dims[1]: (0, more)})
    return np.pad(found * 1.0, [(0, 0), (0, more), (0, 0)][: found.ndim], constant_values=np.nan)


def _steps(name: str, series: xr.DataArray | np.ndarray) -> Columns:
    flat = np.asarray(series, "float64").reshape(-1, *series.shape[2:])
    is_seen = ~np.isnan(flat.reshape(len(flat), -1)).all(axis=1)
    if not is_seen.any():
        raise ValueError(f"{name!r} holds nothing but NaN. Pass some observed steps.")
    return Columns(name, flat[is_seen])


def sequence_vae(
    data: TableLike | Sequence[TableLike],
    latent: int = 10,
    *,
    hidden: Sequence[int] | None = None,
    dropout: float = 0.0,
    likelihood: str = "bernoulli",
    sigma: float | None = None,
    covariates: TableLike | Sequence[TableLike] | Sequence[str] | None = None,
    unit: str | None = None,
    time: str | None = None,
) -> pm.Model:
    """A deep Markov model (Krishnan, Shalit and Sontag 2017), with `guides.Recurrent` as its q.

    Each series has a state ``z`` at each step. One network gives the Gaussian of a state from the
    one before, and another gives the step's observations.

    Parameters
    ----------
    data : array_like, list of them, or DataFrame
        By (series, step) or (series, step, column), padded with NaN; or an array for each series;
        or with `unit` and `time`, a long frame in any order, whose other columns are observed.
    latent : int
        The number of dimensions of ``z``.
    hidden : sequence of int, optional
        The decoder's layers, the first of which also sizes the transition. By default one of 32, or
        of 96 for steps of over 8 numbers.
    dropout : float
        Its rate in the transition, which may otherwise learn few series by heart.
    likelihood, sigma
        As for `vae`.
    covariates : array_like, list of them, or list of str, optional
        Values at each step that both networks read, in the form of `data`. For a long frame, the
        names of its columns, which may hold categories.
    unit, time : str, optional
        The columns of a long frame that say whose step a row is, and when. Times are numbers or
        dates on an even grid, and a step without a row is missing.

    Examples
    --------
    >>> model = pv.models.sequence_vae(visits, 2, likelihood="normal", unit="id", time="week")
    >>> ahead = pv.fit(model=model).forecast(visits, 4)
    """
    frame = None
    if (unit is None) != (time is None):
        raise ValueError("A long frame needs both unit and time. Name the two columns.")
    if unit is not None:
        table = as_pandas(in_memory(data))
        if not isinstance(table, pd.DataFrame):
            raise ValueError("unit and time name columns of a long frame. Leave them out here.")
        table = with_plain_columns(table)
        frame = _frame_of(table, str(unit), str(time), covariates)
        data = _reader(frame, "x")(table)
        covariates = _reader(frame, "covariates")(table) if frame["covariates"] else None
    elif isinstance(as_pandas(data), pd.DataFrame):
        raise ValueError(
            "For a long frame, name its columns with unit= and time=. If each row is a series, "
            "pass data.to_numpy()."
        )
    given = {"x": data} | ({} if covariates is None else {"covariates": covariates})
    n_steps = max(FEWEST_STEPS, *(_as_series(name, x).shape[1] for name, x in given.items()))
    inputs = {name: _as_series(name, x, n_steps) for name, x in given.items()}
    steps = _steps("x", inputs["x"])
    default = [96 if steps.size > _WIDE_STEP_ABOVE else 32]
    layers = default if hidden is None else layer_sizes("hidden", hidden)
    if not layers:
        raise ValueError(
            "hidden needs at least one layer. For a linear model, write it with pm.AR."
        )
    return build(
        _sequence_vae,
        inputs,
        dims=Columns("x", inputs["x"]).dims(("row", "time"), ("row", "time", "feature")),
        latent=limits.size("latent", latent),
        hidden=layers,
        dropout=dropout,
        likelihood=describe(steps, likelihood, sigma),
        frame=frame,
        covariate_scales=None
        if covariates is None
        else _steps("covariates", inputs["covariates"]).scales(),
    )

"""`sample`: a posterior to report, in one call."""

import inspect
from collections.abc import Sequence
from typing import Any

import pymc as pm

from pm_vae import _limits
from pm_vae._approximation import AmortizedApproximation, fit_of
from pm_vae._calibration.calibrate import require_within_limits
from pm_vae._calibration.layout import Layout
from pm_vae._calibration.search import FEW_VALUES
from pm_vae._fit import double_precision
from pm_vae._inference import AmortizedADVI, fit, untrained
from pm_vae._results.posterior import require_drawable
from pm_vae._validate import quoted, warn

# Enough to bring many global values near their mass, where calibration takes over.
_STEPS = 2000
# Options of pm.sample that have no meaning here.
_OF_MCMC = ("tune", "chains", "cores", "target_accept", "nuts_sampler", "init", "step")


def _trained(
    options: dict[str, Any], draws: int, var_names: Sequence[str] | None, progressbar: bool
) -> AmortizedApproximation:
    """Newton's method needs no training, but for networks and for many global values."""
    # Any option that says how to train asks for training.
    basic = inspect.signature(AmortizedADVI).parameters.keys() - {"patience", "devices"}
    is_asked = not options.keys() <= basic
    approx = fit(progressbar=progressbar, **options) if is_asked else untrained(options)
    whole = fit_of(approx)
    require_within_limits(whole)
    require_drawable(whole, draws, var_names)
    layout = Layout.of(whole)
    has_network = len(layout.free) < len(whole.structure.used_parameters)
    if is_asked or not (has_network or len(layout.names) > FEW_VALUES):
        return approx
    return fit(None if has_network else _STEPS, progressbar=progressbar, **options)


@double_precision()
def sample(
    draws: int = 1000,
    *,
    model: pm.Model | None = None,
    group: str | None = "auto",
    data: Any = None,
    var_names: Sequence[str] | None = None,
    log_likelihood: bool = False,
    random_seed: Any = None,
    progressbar: bool = True,
    **fit_options: Any,
) -> Any:
    """Draw from the posterior of a model with many independent units, in place of ``pm.sample``.

    It is `fit`, `AmortizedApproximation.calibrate` and `AmortizedApproximation.sample` in one call.
    Each check that fails gives a warning that says what to do.

    Parameters
    ----------
    draws : int
    model : pm.Model, optional
        By default, the model of the enclosing ``with`` block.
    group, data : optional
        As for `fit`.
    var_names : list of str, optional
        By default, every free variable and deterministic.
    log_likelihood : bool
        Add each row's or group's log-likelihood, for ``az.loo``.
    random_seed : int or Generator, optional
    progressbar : bool
    **fit_options
        Further options of `fit`.

    Returns
    -------
    arviz.InferenceData or xarray.DataTree
        One chain of nearly independent draws. The group `calibration` holds the checks, and any
        point estimates with their standard errors.

    Examples
    --------
    >>> with pm.Model(coords={"patient": labels}):
    ...     u = pm.Normal("u", 0, pm.HalfNormal("tau", 5), dims="patient")
    ...     pm.Bernoulli("y", logit_p=pm.Normal("b", 0, 5) + u[idx], observed=y)
    ...     idata = pv.sample(random_seed=1)
    """
    draws = _limits.draws("draws", draws)
    if unused := [name for name in fit_options if name in _OF_MCMC]:
        warn(f"pv.sample has no use for {quoted(unused)}, since it tunes itself. Leave that out.")
    options = {name: x for name, x in fit_options.items() if name not in _OF_MCMC}
    options |= {"model": model, "group": group, "data": data}
    options |= {"random_seed": random_seed}
    approx = _trained(options, draws, var_names, progressbar).calibrate(
        max(draws, 1000), progressbar=progressbar
    )
    if approx.calibration is None:
        raise KeyboardInterrupt
    return approx.sample(draws, None, var_names, log_likelihood)

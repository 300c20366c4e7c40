"""`sample`: a posterior to report, in one call."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pymc as pm

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._api.inference import AmortizedADVI, fit, untrained
from pm_vae._base import limits
from pm_vae._base.compat import double_precision
from pm_vae._base.validate import quoted, warn
from pm_vae._marginal.calibrate import require_within_limits, until_interrupted
from pm_vae._marginal.search import FEW_VALUES
from pm_vae._problem.layout import Layout
from pm_vae._results.container import require_drawable
from pm_vae._results.pointwise import IMPORTANCE_DRAWS
from pm_vae._runners.interrupts import listening
from pm_vae._variational.conditions import require_valid
from pm_vae._variational.fit import Fit
from pm_vae._variational.train import Stretch, Watchers, train

# Enough to bring many global values near their mass, where calibration takes over.
_STEPS = 2000
# Calibration aims at no fewer effective draws than this, which its checks need.
_FEWEST_DRAWS = 1000
# Options of pm.sample that have no meaning here.
_OF_MCMC = ("tune", "chains", "cores", "target_accept", "nuts_sampler", "init", "step")


class _Training(AmortizedADVI):
    """Training as the first of several stages, which a Ctrl-C must end too."""

    def __init__(self, require: Callable[[Fit], None], **options: Any) -> None:
        super().__init__(**options)
        self._require = require

    def _train(self, fit: Fit, stretch: Stretch, watchers: Watchers) -> None:
        self._require(fit)
        if not train(fit, stretch, watchers):
            interrupt = KeyboardInterrupt()
            vars(interrupt)["approx"] = watchers.approx
            raise interrupt


def _require_possible(
    whole: Fit, draws: int, var_names: Sequence[str] | None, log_likelihood: bool
) -> None:
    """Raise now what a later stage would raise."""
    n_inner = IMPORTANCE_DRAWS if log_likelihood else None
    require_drawable(whole, whole.rows(None), draws, var_names, n_inner)
    require_within_limits(whole, max(draws, _FEWEST_DRAWS))


def _trained(
    options: dict[str, Any], require: Callable[[Fit], None], progressbar: bool
) -> AmortizedApproximation:
    """Newton's method needs no training, but for networks and for many global values."""
    inspect.signature(fit).bind(**options)  # a TypeError names an unknown option
    what = {k: x for k, x in options.items() if k in inspect.signature(AmortizedADVI).parameters}
    how = {k: x for k, x in options.items() if k not in what}
    # Any option that says how to train asks for training.
    if not (how or "patience" in what or "devices" in what):
        approx = untrained(what)
        whole = fit_of(approx)
        require(whole)
        layout = Layout.of(whole)
        has_network = len(layout.free) < len(whole.structure.used_parameters)
        if not (has_network or len(layout.names) > FEW_VALUES):
            return approx
        how["n"] = None if has_network else _STEPS
    return _Training(require, **what).fit(progressbar=progressbar, **how)


def _hand_over(error: BaseException, approx: AmortizedApproximation) -> None:
    """Put the finished stages on the exception, with a note of how to go on from them."""
    if approx.calibration is None:
        held, call = f"the fit after step {len(approx.hist):,}", "approx.calibrate().sample()"
    elif approx.calibration.warnings:
        held, call = "a calibrated fit with warnings", "print(approx.calibration)"
    else:
        held, call = "the calibrated fit", "approx.sample()"
    vars(error)["approx"] = approx
    with suppress(AttributeError):  # a frozen exception
        error.add_note(
            f"pv.sample stopped before it had draws. This exception's `approx` holds {held}. In a "
            f"notebook, run `import sys; approx = sys.last_value.approx`, and then `{call}`."
        )


def _add_log_likelihood(idata: Any, approx: AmortizedApproximation, draws: int) -> None:
    """The fit's seed gives the same global draws again."""
    try:
        with listening():
            idata["log_likelihood"] = approx.sample(draws, None, [], True)["log_likelihood"]
    except KeyboardInterrupt:
        warn(
            "pv.sample was interrupted while it computed the log-likelihood. The draws are "
            "complete, but az.loo needs another run."
        )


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

    Raises
    ------
    KeyboardInterrupt
        After Ctrl-C, with the fit so far as its `approx`. If only the log-likelihood was left to
        do, the draws are returned instead, with a warning.

    Examples
    --------
    >>> with pm.Model(coords={"patient": labels}):
    ...     u = pm.Normal("u", 0, pm.HalfNormal("tau", 5), dims="patient")
    ...     pm.Bernoulli("y", logit_p=pm.Normal("b", 0, 5) + u[idx], observed=y)
    ...     idata = pv.sample(random_seed=1)
    """
    draws = limits.draws("draws", draws)
    if unused := [name for name in fit_options if name in _OF_MCMC]:
        warn(f"pv.sample has no use for {quoted(unused)}, since it tunes itself. Leave that out.")
    options = {name: x for name, x in fit_options.items() if name not in _OF_MCMC}
    options |= {"model": model, "group": group, "data": data}
    options |= {"random_seed": random_seed}
    require = partial(
        _require_possible, draws=draws, var_names=var_names, log_likelihood=log_likelihood
    )
    approx = None
    try:
        with listening():
            approx = _trained(options, require, progressbar)
            whole, wanted = fit_of(approx), max(draws, _FEWEST_DRAWS)
            whole, is_interrupted = until_interrupted(whole, wanted, whole.seed(None), progressbar)
            approx = AmortizedApproximation(whole)
            whole.update_model()
            if is_interrupted:
                raise KeyboardInterrupt
            require_valid(whole, is_last=True)
            idata = approx.sample(draws, None, var_names)
    except BaseException as error:
        # An exception from training has brought its own.
        approx = vars(error).get("approx", approx)
        if approx is not None:
            _hand_over(error, approx)
        raise
    if log_likelihood:
        _add_log_likelihood(idata, approx, draws)
    return idata

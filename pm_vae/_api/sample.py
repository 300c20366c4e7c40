"""`sample`: a posterior to report, in one call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pymc as pm

from pm_vae._api import training
from pm_vae._api.approximation import AmortizedApproximation
from pm_vae._api.calibration import calibrated
from pm_vae._api.fit import fit
from pm_vae._api.request import Request, callbacks_of, options_of, request_of, with_run
from pm_vae._base import limits
from pm_vae._base.compat import double_precision
from pm_vae._base.containers import InferenceData
from pm_vae._base.types import DataLike, Seed
from pm_vae._base.validate import quoted, warn
from pm_vae._marginal.method import require_within_limits
from pm_vae._marginal.modes import STARTS
from pm_vae._problem.layout import Layout
from pm_vae._problem.problem import Problem
from pm_vae._results import container, pointwise
from pm_vae._results.diagnosis import findings
from pm_vae._runners.interrupts import listening
from pm_vae._variational.begin import Draft
from pm_vae._variational.fit import Fit
from pm_vae._variational.settings import Options

# Enough steps to bring many global values near their mass, where the marginal method takes over.
_STEPS_TO_THE_MASS = 2000
# The method aims at no fewer effective draws than this, which its checks need.
_FEWEST_DRAWS = 1000
# Options of pm.sample that have no meaning here.
_OF_MCMC = ("tune", "chains", "cores", "target_accept", "nuts_sampler", "init", "step")
# Options of `fit` that mean something only in training, and so ask for it.
_OF_TRAINING = (
    *("n", "epochs", "obj_n_mc", "obj_optimizer", "total_grad_norm_constraint", "patience"),
    *("more_obj_params", "more_replacements", "callbacks", "checkpoint", "devices"),
)


def _resolved(arguments: Mapping[str, Any]) -> tuple[Request, Options]:
    """The arguments of `fit`, sorted as it sorts them."""

    def taken_by(function: Callable[..., object]) -> dict[str, Any]:
        names = inspect.signature(function).parameters
        return {name: x for name, x in arguments.items() if name in names}

    # A TypeError names an unknown option.
    inspect.signature(fit).bind(**arguments)
    request = request_of(**taken_by(request_of))
    more = (arguments.get(name) for name in ("more_obj_params", "more_replacements"))
    options = with_run(options_of(**taken_by(options_of)), **taken_by(with_run))
    return request.with_more(*more), options


def _require_possible(
    problem: Problem, draws: int, var_names: Sequence[str] | None, log_likelihood: bool
) -> None:
    """Raise now what a later stage would raise."""
    assert problem.split is not None
    n_inner = pointwise.IMPORTANCE_DRAWS if log_likelihood else None
    container.require_drawable(problem.structure, problem.split.given, draws, var_names, n_inner)
    require_within_limits(problem, max(draws, _FEWEST_DRAWS))


def _with_needed_steps(draft: Draft) -> Draft | None:
    """The draft with the training that the marginal method needs, or None if it needs none."""
    if draft.problem.structure.has_network:
        return draft
    has_many_values = Layout.of(draft.problem).size > STARTS.most_values
    if has_many_values or draft.earlier or draft.settings.freeze:
        return replace(draft, n_steps=_STEPS_TO_THE_MASS)
    return None


def _start(
    arguments: Mapping[str, Any], require: Callable[[Problem], None], progressbar: bool
) -> Draft | Fit:
    """Where the marginal method starts: at the problem's own start, or at a trained fit."""
    request, options = _resolved(arguments)
    callbacks = callbacks_of(arguments.get("callbacks"))
    with training.checkpoint_at(arguments.get("checkpoint"), options) as file:
        start = training.drafted_or_resumed(request, options, file)
        require(start.problem)
        if isinstance(start, Draft) and arguments.keys().isdisjoint(_OF_TRAINING):
            if (to_train := _with_needed_steps(start)) is None:
                return start
            start = to_train
        trained, stretch = training.planned(start)
        approx = AmortizedApproximation(trained)
        if not training.run(approx, stretch, file, callbacks, progressbar):
            interrupt = KeyboardInterrupt()
            vars(interrupt)["approx"] = approx
            raise interrupt
    if trained.structure.has_network and not findings.has_converged(trained):
        warn(
            f"The network had not converged after {trained.state.step:,} steps, and its weights "
            "are held as they were then, so the posterior may be wrong. Pass a larger n, or "
            "standardize the data."
        )
    return trained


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


def _add_log_likelihood(idata: InferenceData, approx: AmortizedApproximation, draws: int) -> None:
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
    data: DataLike | None = None,
    var_names: Sequence[str] | None = None,
    log_likelihood: bool = False,
    random_seed: Seed = None,
    progressbar: bool = True,
    **fit_options: object,
) -> InferenceData:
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
        After Ctrl-C, with any fit so far as its `approx`. If only the log-likelihood was left to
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
    arguments = {name: x for name, x in fit_options.items() if name not in _OF_MCMC}
    arguments |= {"model": model, "group": group, "data": data, "random_seed": random_seed}

    def require(problem: Problem) -> None:
        _require_possible(problem, draws, var_names, log_likelihood)

    approx = None
    try:
        with listening():
            start = _start(arguments, require, progressbar)
            if isinstance(start, Fit):
                approx = AmortizedApproximation(start)
            wanted, seed = max(draws, _FEWEST_DRAWS), start.settings.seed
            found, is_interrupted = calibrated(start, wanted, seed, progressbar)
            if found is not None:
                approx = AmortizedApproximation(found)
            if is_interrupted or approx is None:
                raise KeyboardInterrupt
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

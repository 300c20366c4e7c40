"""Opening a saved fit."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pm_vae._api.approximation import AmortizedApproximation
from pm_vae._api.request import Request, require_model
from pm_vae._base.compat import double_precision
from pm_vae._base.types import DataLike, TableLike
from pm_vae._base.validate import warn
from pm_vae._problem.read import Source
from pm_vae._runners.choose import make_runner
from pm_vae._saving import contents, restore, verify
from pm_vae._saving.options import describe_optimizer
from pm_vae._saving.saved import Saved
from pm_vae._variational.choices import LocalRV
from pm_vae._variational.fit import Fit
from pm_vae._variational.objective import Objective
from pm_vae._variational.optimizer import SOAP, Adam
from pm_vae._variational.settings import Optimizer, Options, Settings
from pm_vae._variational.state import EarlyStopping
from pm_vae.models._rebuild import rebuild
from pm_vae.models._redeclare import as_saved


def _model(given: pm.Model | None, saved: Saved, path: Path) -> pm.Model:
    if given is None and saved.origin.recipe is not None:
        n_weights = sum(map(np.size, saved.state.weights.values()))
        try:
            return rebuild(saved.origin.recipe, saved.coords, n_weights)
        except Exception as error:  # a declarer trusts its options
            raise contents.damaged(path, error) from error
    model = pm.Model.get_context(error_if_none=False) if given is None else given
    if model is None:
        raise ValueError(
            "This fit is of a hand-written model, which a file cannot hold. Declare the model "
            "again, on any rows, and pass it as model=."
        )
    require_model(model)
    return model


def _is_another_optimizer(saved: Settings, now: Settings) -> bool:
    """A function of the user's has no name, and is taken for the one that was saved."""
    if type(saved.own_optimizer) is not type(now.own_optimizer):
        return True
    old, new = (describe_optimizer(settings.optimizer)["name"] for settings in (saved, now))
    return bool(old and new) and old != new


def _notice_other_validation(fit: Fit, is_passed: bool) -> None:
    saved, rows = fit.origin.validation_fingerprint, fit.split and fit.split.validation
    if is_passed and (fit.split is None or fit.settings.validation_fraction):
        why = "holds out a fraction of its own" if fit.split else "was loaded without its training"
        warn(f"validation is not used, since this fit {why} rows. Leave it out, or pass data=.")
    if rows and saved not in (None, "unknown", rows.fingerprint):
        warn(
            "These are not the validation rows of the saved fit. Later scores do not compare with "
            "the earlier ones in its trace, and early stopping starts afresh."
        )
        fit.stopping = EarlyStopping(stopped=fit.stopping.stopped)


@double_precision()
def load(
    path: str | os.PathLike[str],
    model: pm.Model | None = None,
    local_rv: LocalRV = None,
    *,
    data: DataLike | None = None,
    validation: DataLike | None = None,
    more_obj_params: Sequence[Variable] | None = None,
    more_replacements: Mapping[Variable, TableLike] | None = None,
    objective: Objective | None = None,
    obj_optimizer: Optimizer | Adam | SOAP | None = None,
) -> AmortizedApproximation:
    """Open a fit that `AmortizedApproximation.save` or a checkpoint wrote.

    A file holds no code and no data, so what was written in Python is passed again, as to `fit`.

    Parameters
    ----------
    path : path
    model : pm.Model, optional
        Not needed for a model from `pm_vae.models`. It may be declared on any rows.
    local_rv : dict, optional
        Needed for a hand-written q, or a guide of your own or with its own network.
    data : optional
        The training rows, where they are not in the model. Only `refine` and methods called
        without `data` need them.
    validation : optional
        Held-out rows for `refine`, where the fit was given rows rather than a fraction.
    more_obj_params, more_replacements : optional
    objective, obj_optimizer : optional
        Needed for `refine` where they are your own, or held functions or shared variables.

    Returns
    -------
    AmortizedApproximation
        Its point estimates are also put into the model.

    Raises
    ------
    ValueError
        If the file is damaged or newer than this version, or the model is not the one saved.
    """
    saved, given = contents.read(Path(path)), Options(objective=objective, optimizer=obj_optimizer)
    settings = replace(
        saved.settings,
        objective=given.objective or saved.settings.objective,
        optimizer=given.optimizer or saved.settings.optimizer,
    )
    model, data = as_saved(
        _model(model, saved, Path(path)), data, saved.origin.recipe, saved.coords
    )
    source = Source(model, data, validation, saved.factor)
    request = Request(source, local_rv).with_more(more_obj_params, more_replacements)
    source, choices = request.sorted_out(saved.guides)
    runner = make_runner(settings.backend, settings.dtype, None)
    try:
        fit = restore.loaded(source, choices, settings, runner, saved)
    except verify.Mismatch as error:
        raise ValueError(
            f"{error}. Pass the model, local_rv and more_obj_params as they were written for "
            "the fit."
        ) from None
    if _is_another_optimizer(saved.settings, settings):
        fit.forget_optimizer()
    _notice_other_validation(fit, validation is not None)
    fit.update_model()
    return AmortizedApproximation(fit)

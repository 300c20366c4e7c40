"""Opening a saved fit."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm

from pm_vae._api.approximation import AmortizedApproximation
from pm_vae._base.compat import double_precision
from pm_vae._base.validate import warn
from pm_vae._runners.choose import make_runner
from pm_vae._saving import contents, verify
from pm_vae._saving.options import describe_optimizer
from pm_vae._variational.assemble import Request, assemble
from pm_vae._variational.fit import Fit
from pm_vae._variational.objective import Objective
from pm_vae._variational.optimizer import SOAP, Adam
from pm_vae._variational.settings import Optimizer
from pm_vae._variational.state import EarlyStopping
from pm_vae.models._rebuild import rebuild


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
    local_rv: Any = None,
    *,
    data: Any = None,
    validation: Any = None,
    more_obj_params: Any = None,
    more_replacements: Mapping[Any, Any] | None = None,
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
    saved = contents.read(Path(path))
    if model is None and saved.origin.recipe is not None:
        try:
            model = rebuild(
                saved.origin.recipe, saved.coords, sum(map(np.size, saved.state.weights.values()))
            )
        except Exception as error:  # a declarer trusts its options
            raise contents.damaged(Path(path), error) from error
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if model is None:
        raise ValueError(
            "This fit is of a hand-written model, which a file cannot hold. Declare the model "
            "again, on any rows, and pass it as model=."
        )
    settings = saved.settings
    settings = replace(
        settings,
        objective=settings.objective if objective is None else objective,
        optimizer=settings.optimizer if obj_optimizer is None else obj_optimizer,
    )
    request = Request(
        model,
        local_rv,
        data,
        validation,
        more_obj_params,
        more_replacements,
        group=saved.factor,
        is_load=True,
    )
    try:
        fit = assemble(
            request, settings, make_runner(settings.backend, settings.dtype, None), saved
        )
    except verify.Mismatch as error:
        raise ValueError(
            f"{error}. Pass the model, local_rv and more_obj_params as they were written for "
            "the fit."
        ) from None
    old, new = (describe_optimizer(x.optimizer) for x in (saved.settings, settings))
    if type(saved.settings.own_optimizer) is not type(settings.own_optimizer) or (
        old and new and old["name"] and new["name"] not in ("", old["name"])
    ):
        fit.forget_optimizer()
    _notice_other_validation(fit, validation is not None)
    fit.update_model()
    return AmortizedApproximation(fit)

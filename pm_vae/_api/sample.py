"""`sample`: a posterior to report, in one call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import pymc as pm

from pm_vae._api import bambi
from pm_vae._api.bambi import BambiModel
from pm_vae._api.request import Request
from pm_vae._api.sampler_options import Sorted
from pm_vae._api.sampling import Sampling, resolved
from pm_vae._base import limits
from pm_vae._base.compat import double_precision
from pm_vae._base.containers import InferenceData
from pm_vae._base.types import DataLike, Seed
from pm_vae._base.validate import quoted
from pm_vae._marginal.run import Run
from pm_vae._model.views import without_initial_values
from pm_vae._results import container, extras
from pm_vae._results.container import Contents
from pm_vae._whole.ladder import Whole, holds_its_data


def _is_as_written(request: Request) -> bool:
    source = request.source
    has_other_rows = source.data is not None or source.validation is not None
    has_more = source.more_obj_params or source.more_replacements
    return not (has_other_rows or has_more) and holds_its_data(source.model)


def _names_to_draw(model: pm.Model, names: Sequence[str] | None) -> list[str]:
    """The free variables are always drawn, for the checks."""
    free, derived = ([x.name for x in part] for part in (model.free_RVs, model.deterministics))
    if names is None:
        return free + derived
    if unknown := [name for name in names if name not in free + derived]:
        raise ValueError(
            f"var_names has {quoted(unknown)}, which cannot be drawn. Choose from "
            f"{quoted(free + derived)}."
        )
    return free + [name for name in derived if name in names]


def _by_pymc(
    request: Request, given: Sorted, run: Run, contents: Contents, progressbar: bool | str
) -> InferenceData:
    """``pm.sample`` itself, for a call that asks for the workings of its samplers."""
    if not _is_as_written(request):
        raise ValueError(
            f"{quoted(given.of_a_trace)} needs PyMC's own samplers, which take only a model that "
            "holds all its data. Leave that out, or declare the model on the data."
        )
    arguments = given.of_pymc | ({} if run.tune is None else {"tune": run.tune})
    idata = pm.sample(
        run.draws,
        model=request.source.model,
        chains=run.chains,
        cores=run.cores,
        random_seed=run.seed,
        var_names=contents.names,
        progressbar=progressbar,
        **arguments,
    )
    if contents.unit and "log_likelihood" not in given.container:
        pm.compute_log_likelihood(
            idata, model=without_initial_values(request.source.model), progressbar=False
        )
    return idata


@double_precision()
def sample(
    draws: int = 1000,
    *,
    model: pm.Model | BambiModel | None = None,
    group: str | None = "auto",
    data: DataLike | None = None,
    var_names: Sequence[str] | None = None,
    log_likelihood: bool | Literal["group", "observation"] = False,
    random_seed: Seed = None,
    progressbar: bool | str = True,
    chains: int | None = None,
    tune: int | None = None,
    cores: int | None = None,
    **options: object,
) -> InferenceData:
    """Draw from the posterior of any model, in place of ``pm.sample``.

    It takes the fastest method whose checks pass: it integrates out independent units, or moves
    all the effects as one sparse Gaussian, or runs nutpie. A warning is for what none can mend.

    Parameters
    ----------
    draws : int
        For each chain.
    model : pm.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    group, data : optional
        As for `fit`.
    var_names : list of str, optional
        By default, every free variable and deterministic.
    log_likelihood : bool or {"group", "observation"}
        Add the log-likelihood for ``az.loo``, to leave out one group or one observation. True is
        the group: a row's or group's local variables are integrated out. A model without any
        leaves out one observation.
    random_seed : int or Generator, optional
    progressbar : bool or str
    chains : int, optional
        By default 2.
    tune, cores : int, optional
        Steps of warm-up where chains are run, and how many of those run at once.
    **options
        Any other argument of ``pm.sample``, or option of `fit`.

    Returns
    -------
    arviz.InferenceData or xarray.DataTree
        The draws in the order drawn, with `sample_stats` where chains were run. The group
        `calibration` names the method, and holds its checks and any point estimates.

    Raises
    ------
    KeyboardInterrupt
        After Ctrl-C, with any fit so far as its `approx`. If only the log-likelihood was left to
        do, or nutpie had begun to draw, the draws are returned instead, with a warning.

    Examples
    --------
    >>> with pm.Model(coords={"patient": labels}):
    ...     u = pm.Normal("u", 0, pm.HalfNormal("tau", 5), dims="patient")
    ...     pm.Bernoulli("y", logit_p=pm.Normal("b", 0, 5) + u[idx], observed=y)
    ...     idata = pv.sample(random_seed=1)
    """
    given, asked = Sorted.of(options), container.names_of(var_names)
    run = given.run(limits.draws("draws", draws), chains, tune, cores, random_seed)
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    backend, names = bambi.backend_of(model), asked
    if backend:
        model, names = backend.own.model, backend.needed_for(asked)
    if isinstance(model, pm.Model):
        model = given.started(model)
    arguments = given.of_fit | {"model": model, "group": group, "data": data}
    request, settings = resolved(arguments)
    model, more = request.source.model, extras.Extras(**given.container)
    unit = container.unit_of(log_likelihood) or ("observation" if more.log_likelihood else None)
    contents = Contents(run.draws, more.needed_for(model, names), unit, n_chains=run.chains)
    if given.of_a_trace:
        idata = _by_pymc(request, given, run, contents, progressbar)
        is_container = given.of_pymc.get("return_inferencedata", True)
        return backend.finished(idata, asked) if backend and is_container else idata

    whole, progress = None, partial(given.progress, progressbar)
    if _is_as_written(request):
        to_draw, others = _names_to_draw(model, contents.names), given.for_the_top_rung(progressbar)
        whole = Whole(model, to_draw, run, progress, others, settings.backend != "numba")
    # Without a seed, a checkpoint keeps its own.
    settings = replace(settings, seed=None if random_seed is None else run.seed)
    is_shown = given.is_shown(progressbar)
    groups = Sampling(
        request, settings, arguments, run, contents, progress, is_shown, whole
    ).groups()
    idata = container.assembled(more.applied(model, groups, names))
    return backend.finished(idata, asked) if backend else idata

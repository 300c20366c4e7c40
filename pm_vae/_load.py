"""Opening a saved fit."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pymc as pm

from pm_vae._approximation import AmortizedApproximation
from pm_vae._data.dataset import bind
from pm_vae._data.sample import Scale
from pm_vae._fitting.run import Run
from pm_vae._fitting.source import Source, double_precision, read_source
from pm_vae._fitting.split import Split, split
from pm_vae._q.program import Program
from pm_vae._results.evaluator import Evaluator
from pm_vae._runners.choose import make_runner
from pm_vae._saving import archive, contents
from pm_vae._saving.options import FUNCTION, restore_guide, restore_settings
from pm_vae._training.objectives import ELBO, IWAE
from pm_vae._training.record import Position, Record
from pm_vae._validate import quoted
from pm_vae.models._rebuild import rebuild

_FIX = "Pass the model, local_rv and more_obj_params as they were written for the fit."


def _restore_choices(source: Source, saved: Mapping[str, Any]) -> None:
    choices = source.choices
    for name, described in saved.items():
        if name in choices.graphs or choices.guides.get(name) is not None:
            continue
        if described == FUNCTION:
            raise ValueError(
                f"The q of {name!r} was written in Python, which a file cannot hold. Pass the same "
                "local_rv to pv.load."
            )
        choices.guides[name] = restore_guide(described)


def _program(source: Source, header: archive.Header, arrays: archive.Arrays) -> Program:
    structure = source.structure
    masked = [item for item in structure.inputs if item.name in header["masked"]]
    scaling, guide = archive.section(arrays, "scaling"), header["settings"]["global_guide"]
    if changed := {site.name for site in structure.sites} - set(header["probe"]):
        raise ValueError(f"The variable {quoted(changed)} is only in the model. {_FIX}")
    shapes = {item.name: item.shape for item in structure.model_inputs}
    shapes |= {site.name: site.shape for site in structure.latents if site.transform is None}
    for name, shape in shapes.items():
        centre = scaling.get(f"{name}/centre")
        if centre is not None and centre.shape != shape:
            raise ValueError(
                f"{name!r} has shape {shape} in the model and {centre.shape} in the file, leaving "
                f"out the rows. {_FIX}"
            )
    names = {key.rpartition("/")[0] for key in scaling}
    scales = {name: Scale(scaling[f"{name}/centre"], scaling[f"{name}/scale"]) for name in names}
    try:
        return Program.build(structure, source.choices, scales, masked, guide == "fullrank")
    except KeyError as error:
        name = error.args[0]
        raise ValueError(f"{name!r} is only in the model. {_FIX}") from None


def _training_rows(run: Run, data: Any, validation: Any) -> Split | None:
    structure, settings = run.source.structure, run.settings
    if data is None and any(item.values is None for item in structure.fit_inputs):
        return None
    dataset = bind(structure, data, structure.fit_inputs)
    share = settings.validation_share
    if len(dataset) - (max(1, round(share * len(dataset))) if share else 0) == run.n_train:
        rows = split(structure, dataset, share or validation, settings.seed, run.evaluator.runner)
        if rows.fingerprint == run.saved_fingerprint:
            return rows
    if data is not None:
        raise ValueError(
            "data is not what this fit was trained on. Leave it out here, and pass new rows to "
            "the methods of the result."
        )
    return None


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
    objective: ELBO | IWAE | None = None,
    obj_optimizer: Callable[..., Any] | None = None,
) -> AmortizedApproximation:
    """Open a fit that `AmortizedApproximation.save` or a checkpoint wrote.

    A file holds no code and no data, so what was written in Python is passed again, as to `fit`.

    Parameters
    ----------
    path : path
    model : pm.Model, optional
        Not needed for a model from `pm_vae.models`. It may be declared on any rows.
    local_rv : dict, optional
        Needed for a hand-written q, or a guide with its own network.
    data : optional
        The training rows, where they are not in the model. Only `refine` and methods called
        without `data` need them.
    validation : optional
        Held-out rows for `refine`, where the fit was given rows rather than a share.
    more_obj_params, more_replacements : optional
    objective, obj_optimizer : optional
        Needed for `refine` where they held functions or shared variables of your own.

    Returns
    -------
    AmortizedApproximation
        Its point estimates are also put into the model.

    Raises
    ------
    ValueError
        If the file is damaged or newer than this version, or the model is not the one saved.
    """
    header, arrays = archive.read(Path(path))
    coords = archive.section(arrays, "coords")
    if model is None and header["recipe"] is not None:
        model = rebuild(header["recipe"], coords)
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if model is None:
        raise ValueError(
            "This fit is of a hand-written model, which a file cannot hold. Declare the model "
            "again, on any rows, and pass it as model=."
        )
    source = read_source(model, local_rv, more_obj_params, more_replacements, data)
    _restore_choices(source, header["local_rv"])
    source.structure.coords.update(coords)
    settings, lacking = restore_settings(header["settings"], objective, obj_optimizer)
    runner = make_runner(settings.backend, settings.dtype, None)
    evaluator = Evaluator(_program(source, header, arrays), runner)
    run = Run(source, settings, evaluator, Record(Position(0, [])), header["n_train"], None)
    run = replace(run, saved_fingerprint=header["data_fingerprint"], lacking=lacking)
    contents.restore_record(run, header, arrays, _FIX)
    run.split = _training_rows(run, data, validation)
    run.update_model()
    return AmortizedApproximation(run)

"""From what the user passed, and perhaps a file, to a fit. `fit` and `load` both come this way."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted
from pm_vae._data.batch import Batch, count, with_sizes
from pm_vae._data.binding import bind, column_labels
from pm_vae._data.dataset import Dataset
from pm_vae._data.extent import Extent, warn_of_empty_columns
from pm_vae._data.rows import Split
from pm_vae._data.sample import sample
from pm_vae._graph.interpret import Interpreter
from pm_vae._model.declared import Declared
from pm_vae._model.grouping import read_model
from pm_vae._model.parameters import Fixed, Parameters, first_weights
from pm_vae._model.recipe import recipe_of
from pm_vae._model.rejoin import rejoined
from pm_vae._model.structure import Factor, Structure
from pm_vae._model.twins import completable, completed
from pm_vae._problem.offsets import centred_on_data
from pm_vae._problem.split import held_out_count, split
from pm_vae._problem.start import locate, output_biases
from pm_vae._q.check import check_independence
from pm_vae._q.draws import Plan, draw
from pm_vae._q.features import measure
from pm_vae._q.form import Form
from pm_vae._q.handwritten import Choices
from pm_vae._q.precision import needed
from pm_vae._q.program import Program, check_latents
from pm_vae._runners.base import Runner
from pm_vae._saving import verify
from pm_vae._saving.contents import Saved
from pm_vae._saving.probe import digest
from pm_vae._variational import defaults, warm
from pm_vae._variational.choices import sort_choices
from pm_vae._variational.fit import Fit, Origin
from pm_vae._variational.raw import from_curvature, has_raw_scales
from pm_vae._variational.settings import Settings
from pm_vae._variational.state import TrainState
from pm_vae.models import _redeclare


@dataclass(frozen=True)
class Request:
    """The arguments of `fit` or `load` that a file cannot hold."""

    model: pm.Model
    local_rv: Any
    data: Any
    validation: Any
    more_obj_params: Any = None
    more_replacements: Mapping[Variable, Any] | None = None
    start: Mapping[Any, Any] | None = None
    # The fit that `start` named in place of values.
    earlier: Fit | None = None
    group: str | Factor | None = None
    # Whether batch_size was passed, so that pm.Minibatch may not overrule it.
    has_batch_size: bool = False
    # For `load`: the file supplies the guides, and the model need not hold the training rows.
    is_load: bool = False
    # Whether the fit is meant to converge.
    is_long: bool = False


def assemble(request: Request, settings: Settings, runner: Runner, saved: Saved | None) -> Fit:
    request = _redeclared(request, saved)
    structure, choices = _read(request, saved.guides if saved and request.is_load else {})
    if saved:
        structure = _with_twins(structure, choices, saved.masked)
        verify.require_same_variables(structure, saved)
        structure = replace(structure, coords=structure.coords | saved.coords)
    if saved and request.is_load:
        rows = _saved_rows(request, structure, runner, saved)
    else:
        if request.earlier:
            structure = replace(structure, coords=warm.coords_from(request.earlier, structure))
        dataset = _dataset(request, structure)
        structure = replace(structure, coords=structure.coords | column_labels(dataset, structure))
        rows = split(structure, dataset, request.validation, settings.seed, runner)
        if not saved:
            holed = rows.given.missing | (rows.validation or rows.given).missing
            holed |= request.earlier.program.masked if request.earlier else set()
            structure = _with_twins(structure, choices, [item.name for item in holed])
        settings = replace(
            settings,
            batch_size=_batch_size(request, structure, settings, rows),
            optimizer=settings.optimizer
            or defaults.optimizer(request.model, structure, len(rows.train), saved),
        )

    if not (is_chosen := settings.global_guide != "auto"):
        settings = replace(settings, global_guide=defaults.global_guide(structure, saved))
    if not saved:
        assert rows is not None
        return _begun(request, structure, choices, settings, rows, runner, is_chosen)
    masked = [item for item in structure.inputs if item.name in saved.masked]
    try:
        program = Program.build(structure, choices, saved.scaling, masked, saved.form)
    except KeyError as error:
        raise verify.Mismatch(f"{error.args[0]!r} is only in the model") from None
    runner = runner.at(needed(program, sample(rows.train.dataset) if rows else {}))
    fit = Fit(request.model, program, settings, saved.origin, rows, runner, saved.state)
    verify.restore(fit, saved)
    if rows and rows.validation:
        fit.require_twins(rows.validation)
    return fit


def _begun(
    request: Request,
    structure: Structure,
    choices: Choices,
    settings: Settings,
    rows: Split,
    runner: Runner,
    is_guide_chosen: bool,
) -> Fit:
    """A fit before its first step."""
    old = request.earlier
    examples, start = sample(rows.train.dataset), named_start(structure, request.start)
    weights = first_weights(list(structure.parameters), settings.seed)
    weights |= output_biases(structure, examples)
    scaling = measure(structure, examples) | locate(structure, examples, weights, start)
    scaling = centred_on_data(structure, examples, weights, scaling, start)
    form = Form(settings.global_guide == "fullrank", correlated=True)
    masked = [*rows.given.missing, *structure.twins]
    if old:
        scaling, form, more = warm.basis_from(old, structure, scaling, form, is_guide_chosen)
        masked += more
    program = Program.build(structure, choices, scaling, masked, form)
    weights |= first_weights([p for p in program.parameters if p.internal], settings.seed)
    carried, kept = warm.weights_from(old, program) if old else ({}, None)
    form = replace(form, frozen=warm.frozen(program, settings.freeze, kept))
    program, weights = replace(program, form=form), weights | carried
    if not weights and not structure.latents:
        raise ValueError(
            "The model has nothing to fit. Give it a free variable, or a point estimate made with "
            "pv.param."
        )
    check_independence(program, weights, examples)
    warn_of_empty_columns(structure, rows.train, examples)
    described = with_sizes(examples, count(examples))
    extents = {item.name: Extent.of(described[item]) for item in structure.fit_inputs}
    extents = warm.extents_from(old, extents) if old else extents
    given, initial = start_digests(structure, request)
    origin = Origin(len(rows.train), recipe_of(request.model), given, initial, extents)
    runner = runner.at(needed(program, examples))
    fit = Fit(request.model, program, settings, origin, rows, runner, TrainState(0, weights))
    is_ours = request.is_long and settings.own_optimizer and settings.backend == "jax"
    is_ours = is_ours and not (old or settings.freeze)
    return _at_the_mode(fit, examples) if is_ours and has_raw_scales(structure, examples) else fit


def _redeclared(request: Request, saved: Saved | None) -> Request:
    model, data = request.model, request.data
    if request.earlier:
        model, data = _redeclare.for_start(model, data, request.earlier)
    elif saved and not request.is_load:
        model, data = _redeclare.for_resuming(model, data, saved)
    return replace(request, model=model, data=data)


def _at_the_mode(fit: Fit, examples: Batch) -> Fit:
    if (found := from_curvature(fit)) is None:
        return fit
    old, structure, (moved, form) = fit.program, fit.structure, found
    weights = fit.weights | moved
    # Each encoder starts at its variable's prior, which has moved too.
    draws = draw(old, Plan(2, solve=False))
    known = {p.variable: weights[p.name] for p in old.parameters}
    at = Interpreter(known | {var: 0 * x for var, x in draws.fixed_noise("start").items()})
    start = {site.name: at.value(draws.value(site).tensor) for site in structure.globals}
    scaling = {**old.scaling, **locate(structure, examples, weights, start)}
    program = Program.build(structure, old.choices, scaling, old.masked, form)
    weights |= (
        first_weights([p for p in program.parameters if p.internal], fit.settings.seed) | moved
    )
    runner = fit.runner.at(needed(program, examples))
    return Fit(
        fit.model, program, fit.settings, fit.origin, fit.split, runner, TrainState(0, weights)
    )


def _read(request: Request, saved_guides: Mapping[str, Any]) -> tuple[Structure, Choices]:
    model, data, listed = request.model, request.data, request.more_obj_params
    if not isinstance(model, pm.Model):
        raise ValueError(f"model must be a pm.Model, not {type(model).__name__}.")
    if not (model.basic_RVs or model.potentials):
        raise ValueError("The model has no random variables. Declare some before fitting it.")

    def shape_of_data(names: Sequence[str]) -> tuple[int, ...] | None:
        if not isinstance(data, Mapping):
            return None if data is None else np.shape(data)
        given = {getattr(key, "name", key): values for key, values in data.items()}
        return next((np.shape(given[name]) for name in names if name in given), None)

    model = rejoined(model)
    choices = sort_choices(model, request.local_rv, saved_guides)
    parameters = Parameters([listed] if isinstance(listed, Variable) else listed or ())
    replacements = request.more_replacements or {}
    declared = Declared(model, choices.graphs, replacements, parameters, shape_of_data)
    structure = read_model(declared, parameters, request.group, choices.names, not request.is_load)
    check_latents(structure, choices)
    return structure, choices


def _with_twins(structure: Structure, choices: Choices, holed: Collection[str]) -> Structure:
    """For the inputs with missing cells, and for the observed variables that were given a q."""
    inputs = [item for item in structure.inputs if item.name in holed]
    for site in structure.observed:
        if site.name in (*choices.names, *choices.with_default):
            own = [item for item in structure.inputs if item.variable is site.observed]
            if not completable(structure, own):
                raise ValueError(
                    f"{site.name!r} in local_rv is not a free variable of the model, nor an "
                    "observed one that others depend on and that could be missing. Leave it out."
                )
            inputs += own
    return completed(structure, completable(structure, inputs))


def _dataset(request: Request, structure: Structure) -> Dataset:
    if structure.whole_because and not (request.data is None and request.validation is None):
        raise ValueError(
            f"The model can only be fitted whole, since {structure.whole_because}. Leave out data "
            "and validation."
        )
    dataset = bind(structure, request.data, structure.fit_inputs)
    for name, size in structure.total_sizes.items():
        length = dataset.length(next(x.within for x in structure.sites if x.name == name))
        if size != length:
            raise ValueError(
                f"{name!r} has total_size={size}, but the data has {length} rows. Remove "
                "total_size: the fit counts the rows itself."
            )
    return dataset


def _saved_rows(
    request: Request, structure: Structure, runner: Runner, saved: Saved
) -> Split | None:
    """The rows that were passed to `load`, or else the model's, if the fit was trained on them."""
    if request.data is None and any(item.values is None for item in structure.fit_inputs):
        return None
    dataset, fraction = (
        bind(structure, request.data, structure.fit_inputs),
        saved.settings.validation_fraction,
    )
    if len(dataset) - held_out_count(fraction, len(dataset)) == saved.origin.n_train:
        rows = split(
            structure, dataset, fraction or request.validation, saved.settings.seed, runner
        )
        if rows.train.fingerprint == saved.origin.train_fingerprint:
            return rows
    if request.data is not None:
        raise ValueError(
            "data is not what this fit was trained on. Leave it out here, and pass new rows to "
            "the methods of the result."
        )
    return None


def _batch_size(request: Request, structure: Structure, settings: Settings, rows: Split) -> int:
    # A pm.Minibatch counts observations, and a step takes whole groups.
    declared = None if structure.observations else structure.batch_size
    if declared and request.has_batch_size and declared != settings.batch_size:
        raise ValueError(
            f"batch_size is {settings.batch_size}, but pm.Minibatch has {declared}. Leave out "
            "batch_size, or make them equal."
        )
    return min(declared or settings.batch_size, len(rows.train))


def named_start(structure: Structure, start: Mapping[Any, Any] | None) -> dict[str, Any]:
    given = {getattr(key, "name", key): value for key, value in (start or {}).items()}
    names = [site.name for site in structure.globals]
    if unknown := [name for name in given if name not in names]:
        raise ValueError(
            f"start has {quoted(unknown)}, but only global variables have a starting value. Use "
            f"{quoted(names) or 'no start'}."
        )
    return given


def start_digests(structure: Structure, request: Request) -> list[dict[str, np.ndarray]]:
    """Of `start`, and of the initial values that are written in the model."""
    start = request.earlier.weights if request.earlier else named_start(structure, request.start)
    initial = {site.name: site.initval for site in structure.globals}
    for p in structure.parameters:
        # A listed shared variable starts at its present value, which a finished fit has changed.
        if p.is_declared and isinstance(p.declaration.initializer, Fixed):
            initial[p.name] = p.declaration.initializer.value
    return [
        {name: digest(x) for name, x in values.items() if not isinstance(x, None | str | Variable)}
        for values in (start, initial)
    ]

"""From a file and the model that was passed again to the fit that was saved."""

from dataclasses import replace

from pm_vae._base.cache import Cache
from pm_vae._data.binding import bind
from pm_vae._data.rows import Split
from pm_vae._data.sample import sample
from pm_vae._graph.precision import Precision
from pm_vae._model.recipe import recipe_of
from pm_vae._model.structure import Structure
from pm_vae._problem.new_rows import require_twins
from pm_vae._problem.read import Source, read_rows, read_structure, with_twins
from pm_vae._problem.split import held_out_count, split
from pm_vae._q.handwritten import Choices
from pm_vae._q.precision import needed
from pm_vae._q.program import Program
from pm_vae._runners.base import Runner
from pm_vae._saving import migrations, verify
from pm_vae._saving.saved import Saved
from pm_vae._variational.defaults import settled
from pm_vae._variational.fit import Fit
from pm_vae._variational.settings import Options, Settings


def _structure(source: Source, saved: Saved, advises_groups: bool) -> tuple[Structure, Saved]:
    structure = read_structure(source, advises_groups, saved.is_series)
    structure = with_twins(structure, source, saved.masked)
    saved = migrations.with_model(saved, structure)
    verify.require_same_variables(structure, saved)
    return replace(structure, coords=structure.coords | saved.coords), saved


def _fit(
    source: Source,
    choices: Choices,
    structure: Structure,
    rows: Split | None,
    settings: Settings,
    runner: Runner,
    saved: Saved,
) -> Fit:
    masked = [item for item in structure.inputs if item.name in saved.masked]
    form = (saved.guiding, saved.preconditioner, saved.posterior, saved.frozen)
    try:
        program = Program.build(structure, saved.scaling, masked, choices, *form)
    except KeyError as error:
        raise verify.Mismatch(f"{error.args[0]!r} is only in the model") from None
    runner = runner.at(needed(program, sample(rows.train.dataset) if rows else {}))
    fit = Fit(source.model, program, settings, saved.origin, rows, runner, saved.state)
    put_progress(fit, saved)
    if rows and rows.validation:
        require_twins(structure, rows.validation)
    return fit


def put_progress(fit: Fit, saved: Saved) -> None:
    """Put a file's progress into a fit, provided that the fit is of the same program."""
    verify.require_same_program(fit, saved)
    fit.origin, fit.state, fit.history = saved.origin, saved.state, saved.history
    fit.cycle, fit.stopping = saved.cycle, saved.stopping
    fit.course, fit.recovery = saved.course, saved.recovery
    fit.calibration = saved.calibration
    if saved.recovery.needs_float64:
        fit.runner, fit.compiled_for_training = fit.runner.at(Precision.DOUBLE), Cache()


def _training_rows(
    source: Source, structure: Structure, runner: Runner, saved: Saved
) -> Split | None:
    """The rows that were passed to `load`, or else the model's, if the fit was trained on them."""
    if source.data is None and any(item.values is None for item in structure.fit_inputs):
        return None
    dataset = bind(structure, source.data, structure.fit_inputs)
    fraction, seed = saved.settings.validation_fraction, saved.settings.seed
    if len(dataset) - held_out_count(fraction, len(dataset)) == saved.origin.n_train:
        rows = split(structure, dataset, fraction or source.validation, seed, runner)
        if rows.train.fingerprint == saved.origin.train_fingerprint:
            return rows
    if source.data is not None:
        raise ValueError(
            "data is not what this fit was trained on. Leave it out here, and pass new rows to "
            "the methods of the result."
        )
    return None


def loaded(
    source: Source, choices: Choices, settings: Settings, runner: Runner, saved: Saved
) -> Fit:
    """The saved fit, whose model need not hold the training rows."""
    structure, saved = _structure(source, saved, advises_groups=False)
    rows = _training_rows(source, structure, runner, saved)
    return _fit(source, choices, structure, rows, settings, runner, saved)


def resumed(
    source: Source, choices: Choices, options: Options, runner: Runner, saved: Saved
) -> tuple[Fit, int | None]:
    """A checkpoint's fit with this call's rows and settings, and the call's number of steps."""
    assert options.seed is not None
    structure, saved = _structure(source, saved, advises_groups=True)
    structure, rows = read_rows(source, structure, options.seed, runner)
    settings, n_steps = settled(options, source.model, structure, rows.train, runner)
    fit = _fit(source, choices, structure, rows, settings, runner, saved)
    # From here on it is this call's model that is trained, so that is the one to build again.
    fit.origin = replace(fit.origin, recipe=recipe_of(source.model))
    return fit, n_steps

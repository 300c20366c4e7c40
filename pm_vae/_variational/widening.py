"""A fit for rows unlike its own: series of another length, or rows that lack what others read."""

from dataclasses import replace

from pm_vae._base.cache import Cache
from pm_vae._data.rows import Rows
from pm_vae._data.sample import sample
from pm_vae._data.series import n_steps_of
from pm_vae._model.parameters import first_weights
from pm_vae._model.twins import completable, completed
from pm_vae._problem.lengths import too_long
from pm_vae._problem.start import of_twins
from pm_vae._q.program import Program
from pm_vae._variational.fit import Fit
from pm_vae._variational.lengths import program_for
from pm_vae._variational.state import TrainState


def at_length(fit: Fit, n_steps: int, skips_padding: bool = False) -> Fit:
    """The same fit for series with that many steps."""
    fit = fit.trained or fit
    if n_steps == fit.structure.n_steps and not skips_padding:
        return fit
    if not fit.program.is_any_length:
        raise too_long(n_steps, fit.structure.n_steps, "its q reads a whole series at once")
    program, compiled = fit.compiled(
        (at_length, n_steps, skips_padding),
        lambda: (program_for(fit.program, n_steps, skips_padding), Cache()),
    )
    return replace(
        fit,
        program=program,
        compiled=compiled,
        trained=fit,
        split=None,
        solutions=None,
        row_modes=None,
        _of_state=None,
    )


def for_length_of(fit: Fit, rows: Rows) -> Fit:
    if set(rows.dataset.tables) <= set(fit.structure.inputs):
        return fit
    return at_length(fit, n_steps_of(rows) or fit.structure.n_steps)


def widened(fit: Fit, rows: Rows) -> Fit:
    """The fit with a twin for each such input, which its encoders read in place of the data.

    Those twins' own q is untrained, but such rows are unlike the training rows, and so are refined.
    """
    fit = for_length_of(fit, rows)
    inputs = completable(fit.structure, rows.missing)
    if not inputs:
        return fit

    def build() -> tuple[Program, Cache]:
        old, structure = fit.program, completed(fit.structure, inputs)
        examples = sample(fit.split.train.dataset) if fit.split else {}
        starts = of_twins(structure, examples, old.scaling.inputs) | dict(old.scaling.variables)
        scaling, masked = replace(old.scaling, variables=starts), {*old.masked, *inputs}
        form = (old.guiding, old.preconditioner, old.posterior, old.frozen)
        return Program.build(structure, scaling, masked, old.choices, *form), Cache()

    program, compiled = fit.compiled((widened, *inputs), build)
    weights = first_weights(program.parameters, fit.settings.seed) | fit.weights
    state = TrainState(fit.state.step, weights)
    return replace(fit, program=program, state=state, compiled=compiled, trained=None)

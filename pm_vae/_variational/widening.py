"""A fit for rows that lack what every training row had, and what other variables depend on."""

from dataclasses import replace

from pm_vae._base.cache import Cache
from pm_vae._data.rows import Rows
from pm_vae._data.sample import sample
from pm_vae._model.parameters import first_weights
from pm_vae._model.twins import completable, completed
from pm_vae._problem.start import of_twins
from pm_vae._q.program import Program
from pm_vae._variational.fit import Fit
from pm_vae._variational.state import TrainState


def widened(fit: Fit, rows: Rows) -> Fit:
    """The fit with a twin for each such input, which its encoders read in place of the data.

    Those twins' own q is untrained, but such rows are unlike the training rows, and so are refined.
    """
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
    return replace(
        fit, program=program, state=TrainState(fit.state.step, weights), compiled=compiled
    )

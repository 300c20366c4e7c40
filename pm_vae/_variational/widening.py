"""A fit for rows that lack what every training row had, and what other variables depend on."""

from collections.abc import Hashable
from dataclasses import replace

from pm_vae._data.rows import Rows
from pm_vae._data.sample import sample
from pm_vae._model.parameters import first_weights
from pm_vae._model.twins import completable, completed
from pm_vae._problem.start import twin_scales
from pm_vae._q.program import Program
from pm_vae._variational.fit import Fit
from pm_vae._variational.state import TrainState


def widened(fit: Fit, rows: Rows) -> Fit:
    """Its encoders read the new twins in place of the data. Those twins' own q is untrained, but
    such rows are unlike the training rows, and so are refined."""
    if not (inputs := completable(fit.structure, rows.missing)):
        return fit

    def build() -> Program:
        old, structure = fit.program, completed(fit.structure, inputs)
        examples = sample(fit.split.train.dataset) if fit.split else {}
        scaling = twin_scales(structure, examples, old.scaling) | dict(old.scaling)
        return Program.build(structure, old.choices, scaling, {*old.masked, *inputs}, old.form)

    program, kernels = fit.compiled((widened, *inputs), lambda: (build(), dict[Hashable, object]()))
    weights = first_weights(program.parameters, fit.settings.seed) | fit.weights
    state = TrainState(fit.state.step, weights)
    return replace(fit, program=program, state=state, _kernels=kernels, _trainer=None)

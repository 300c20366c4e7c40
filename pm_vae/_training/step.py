"""One training step as a pure graph: (state, batch, noise) to (state, statistics)."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable

from pm_vae._graph.walk import leaves
from pm_vae._model.structure import Input
from pm_vae._q.program import Program
from pm_vae._runners.base import StepGraph
from pm_vae._training.estimators import Estimate, estimate
from pm_vae._training.optimizer import default_updates
from pm_vae._training.settings import Settings


@dataclass
class Step:
    estimate: Estimate
    graph: StepGraph
    rate_factor: Variable
    # Of the optimizer's variables, which follow the parameters in the state.
    optimizer_start: list[np.ndarray]


def build_step(
    program: Program, settings: Settings, padded_size: int, n_rows: int, missing: frozenset[Input]
) -> Step:
    found = estimate(program, settings.objective, padded_size, n_rows, missing)
    parameters = list(program.structure.parameters)
    variables = [parameter.variable for parameter in parameters]
    # PyMC's scale, so that learning rates and clipping norms mean what they do in pm.fit.
    gradients = [gradient * float(settings.batch_size) for gradient in found.gradients]
    if settings.total_grad_norm_constraint is not None:
        gradients = pm.total_norm_constraint(gradients, settings.total_grad_norm_constraint)

    factor = pt.dscalar("rate_factor")
    if settings.optimizer is None:
        updates = default_updates(gradients, parameters, factor)
    else:
        updates = settings.optimizer(gradients, variables)
    own = [var for var in updates if var not in variables]
    state = [*variables, *own]
    new_state = [updates[var].astype(var.dtype) for var in state]
    statistics = pt.stack(list(found.statistics.values()))

    used = leaves([*new_state, statistics])
    row_axes = dict.fromkeys([*found.data.values(), found.shares], 0)
    per_step = [*row_axes, found.beta, factor, *(noise.variable for noise in found.noise)]
    row_axes.update((n.variable, int(found.n_passes is not None)) for n in found.noise if n.per_row)
    graph = StepGraph(
        state=state,
        new_state=new_state,
        statistics=statistics,
        feed=[var for var in per_step if var in used],
        row_axes=row_axes,
        live=[var for var in used if isinstance(var, SharedVariable) and var not in state],
    )
    return Step(found, graph, factor, [var.get_value() for var in own])

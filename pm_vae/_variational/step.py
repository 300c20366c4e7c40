"""One training step as a pure graph: (state, batch, noise) to (state, statistics)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable

from pm_vae._base import limits
from pm_vae._graph.walk import inputs_of, leaves, postorder
from pm_vae._q.program import Program
from pm_vae._runners.base import Runner, StepGraph
from pm_vae._variational import eigenbasis
from pm_vae._variational.estimators import Estimate
from pm_vae._variational.optimizer import own_updates
from pm_vae._variational.settings import Settings
from pm_vae._variational.sheared import Units
from pm_vae._variational.state import Slot, TrainState


@dataclass
class Step:
    estimate: Estimate
    graph: StepGraph
    rate_factor: Variable
    decay: Variable
    haste: Variable
    # The graph's state is these weights, then these arrays of the optimizer, at their first values.
    names: Sequence[str]
    slots: dict[Slot, np.ndarray]
    layers: Sequence[eigenbasis.Layer]

    def next_decomposition(self, step: int) -> int:
        return eigenbasis.next_decomposition(step) if self.layers else limits.MOST_STEPS + 1

    def in_new_bases(self, arrays: Sequence[ArrayLike], runner: Runner) -> list[ArrayLike]:
        state = dict(zip(self.graph.state, arrays))
        # Another kind of processor may find other eigenvectors.
        for var, value in eigenbasis.in_new_bases(self.layers, state).items():
            state[var] = runner.agreed(value.ravel()).reshape(value.shape)
        return list(state.values())

    def started(self, state: TrainState) -> TrainState:
        """`state` with an array for each slot of the optimizer."""
        found = state.optimizer or self.slots
        shapes = [{slot: np.shape(x) for slot, x in xs.items()} for xs in (found, self.slots)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                "The saved state of the optimizer does not fit obj_optimizer. Pass the one that "
                "the fit was made with; if that is the one, the file is damaged."
            )
        if state.optimizer:
            return state
        return TrainState(state.step, state.weights, found).on_host()

    def flatten(self, state: TrainState) -> list[ArrayLike]:
        weights = [state.weights[name] for name in self.names]
        return [*weights, *(state.optimizer[slot] for slot in self.slots)]

    def unflatten(self, step: int, arrays: Sequence[ArrayLike]) -> TrainState:
        optimizer = dict(zip(self.slots, arrays[len(self.names) :]))
        return TrainState(step, dict(zip(self.names, arrays)), optimizer)


def _slots(
    updates: Mapping[Variable, Variable], weights: Mapping[str, Variable], gradients: set[Variable]
) -> dict[Slot, Variable]:
    """PyMC's optimizers do not name their arrays, so each is named for the weight that reads it."""
    reads = {
        name: set(postorder([updates[var]], lambda v: () if v in gradients else inputs_of(v)))
        for name, var in weights.items()
    }
    slots, counts = {}, Counter[str | None]()
    for var in (var for var in updates if var not in weights.values()):
        readers = [name for name in weights if var in reads[name]]
        owner = readers[0] if len(readers) == 1 else None
        slots[Slot(owner, counts[owner])] = var
        counts[owner] += 1
    return slots


def build_step(
    program: Program, settings: Settings, found: Estimate, names: Sequence[str], units: Units
) -> Step:
    """`names` gives the order in which the optimizer meets the weights."""
    parameters = sorted(program.parameters, key=lambda parameter: names.index(parameter.name))
    weights = {parameter.name: parameter.variable for parameter in parameters}
    # PyMC's scale, so that learning rates and clipping norms mean what they do in pm.fit.
    gradients = [found.gradients[name] * float(settings.batch_size) for name in names]
    gradients = list(units.gradients(dict(zip(parameters, gradients))).values())
    frozen = program.frozen
    gradients = [
        pt.switch(frozen[name], 0.0, x) if name in frozen else x
        for name, x in zip(names, gradients)
    ]
    if settings.total_grad_norm_constraint is not None:
        gradients = pm.total_norm_constraint(gradients, settings.total_grad_norm_constraint)

    factor, decay, haste = map(pt.dscalar, ("rate_factor", "decay", "haste"))
    layers: list[eigenbasis.Layer] = []
    if callable(settings.optimizer):
        updates = settings.optimizer(gradients, list(weights.values()))
        # It has no rate to set, so its steps are shortened. A full step keeps its last digits.
        for var in weights.values():
            updates[var] = pt.switch(factor < 1, var + factor * (updates[var] - var), updates[var])
    else:
        by_parameter, n_rows = dict(zip(parameters, gradients)), settings.batch_size * found.n_draws
        n_rows *= program.structure.n_steps
        values = units.values(parameters)
        updates, layers = own_updates(
            settings.optimizer, values, by_parameter, program, factor, decay, haste, n_rows
        )
    # A gradient of zero is not enough, since weight decay would still move them.
    updates |= {
        weights[n]: pt.switch(x, weights[n], updates[weights[n]])
        for n, x in frozen.items()
        if n in weights
    }
    slots = _slots(updates, weights, set(gradients))
    updates = units.updates(updates)
    state = [*weights.values(), *slots.values()]
    new_state = [updates[var].astype(var.dtype) for var in state]
    statistics = pt.stack(list(found.statistics.values()))

    used = leaves([*new_state, statistics])
    row_axes, per_step = dict[Variable, int](), list[Variable]()
    for part in found.parts:
        by_row = [*part.data.values(), part.row_weights, part.hints]
        per_step += [*by_row, part.beta, *(noise.variable for noise in part.noise)]
        row_axes |= dict.fromkeys(by_row, 0)
        row_axes |= {x.variable: int(part.n_passes is not None) for x in part.noise if x.per_row}
    per_step += [factor, decay, haste, *found.strata]
    graph = StepGraph(
        state=state,
        new_state=new_state,
        statistics=statistics,
        feed=[var for var in per_step if var in used],
        row_axes=row_axes,
        live=[var for var in used if isinstance(var, SharedVariable) and var not in state],
    )
    first = {slot: var.get_value() for slot, var in slots.items()}
    return Step(found, graph, factor, decay, haste, names, first, layers)

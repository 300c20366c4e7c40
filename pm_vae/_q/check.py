"""A numerical test of each q, since an encoder may read other rows than its own."""

from collections.abc import Mapping

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch, count, take
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import substitute
from pm_vae._problem.checks import Values, require_independent_rows
from pm_vae._problem.points import FEW_ROWS
from pm_vae._q.draws import Draws, Plan, draw
from pm_vae._q.program import Program


def values_at(
    draws: Draws, weights: Values, inputs: Values, noise: Values
) -> dict[Variable, np.ndarray]:
    """The value of every variable, and of every q's base, by the templates' placeholders."""
    program = draws.program
    data = {var: inputs[i.variable] for i, var in draws.inputs.items() if i.variable in inputs}
    drawn = Interpreter({**weights, **data, **noise})
    placeholders = [site.value for site in program.structure.sites] + [q.base for q in program.qs]
    placeholders += draws.solution
    return {var: drawn.value(draws.scope.values[var].tensor) for var in placeholders}


def require_independent_qs(
    program: Program, weights: Mapping[str, np.ndarray], sample: Batch
) -> None:
    """Raise unless each of a few rows of `sample` gets the same q in company and alone."""
    structure, rng = program.structure, np.random.default_rng(0)
    graphs = [
        (f"local_rv[{q.site.name}]", param)
        for q in program.local_qs
        if q not in (*program.solved, *program.shaped)
        for param in substitute(q.params, dict(q.hoisted))
    ]
    if not graphs:
        return
    # Weights at zero would hide a dependence.
    shared = {
        p.variable: weights[p.name] + rng.normal(0, 0.01, p.shape) for p in program.parameters
    }
    batch = take(structure, sample, np.linspace(0, count(sample) - 1, FEW_ROWS).astype(int))
    per_row = {item.variable: np.nan_to_num(values) for item, values in batch.items()}
    draws = draw(program, Plan(FEW_ROWS, enumerate=False, solve=False))
    for var, x in values_at(draws, shared, per_row, draws.fixed_noise("check")).items():
        if draws.scope.values[var].copies:
            per_row[var] = x
        else:
            shared[var] = x
    require_independent_rows(structure, graphs, shared, per_row)

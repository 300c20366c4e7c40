"""A numerical test of a complete program: no row's density or q may depend on other rows.

The analysis of axes cannot see inside every Op, nor into an encoder that is built after it.
"""

from collections.abc import Mapping

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch, count, take
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import substitute
from pm_vae._model.refusals import coupled_rows
from pm_vae._problem.likelihood import likelihood
from pm_vae._q.draws import Draws, Plan, draw
from pm_vae._q.program import Program

_ROWS = 5

Values = Mapping[Variable, np.ndarray]


def _graphs(program: Program) -> list[tuple[str, Variable]]:
    structure = program.structure
    graphs = [(site.name, site.log_density) for site in structure.locals]
    graphs += likelihood(structure, (), per_row=True).items()
    for q in program.local_qs:
        graphs += [(f"local_rv[{q.site.name}]", x) for x in substitute(q.params, dict(q.hoisted))]
    return graphs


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


def check_independence(program: Program, weights: Mapping[str, np.ndarray], sample: Batch) -> None:
    """Raise unless each of a few rows of `sample` gets the same values in company and alone."""
    structure, rng = program.structure, np.random.default_rng(0)
    # Weights at zero would hide a dependence.
    shared = {
        p.variable: weights[p.name] + rng.normal(0, 0.01, p.shape) for p in program.parameters
    }
    batch = take(structure, sample, np.linspace(0, count(sample) - 1, _ROWS).astype(int))
    per_row = {item.variable: np.nan_to_num(values) for item, values in batch.items()}
    draws = draw(program, Plan(_ROWS, enumerate=False, solve=False))
    for var, x in values_at(draws, shared, per_row, draws.fixed_noise("check")).items():
        (per_row if draws.scope.values[var].copies else shared)[var] = x

    def evaluate(rows: list[int]) -> Interpreter:
        selected = take(structure, per_row, np.array(rows))
        return Interpreter({**shared, **selected, structure.n_rows: np.int64(len(rows))})

    together, graphs = evaluate(list(range(_ROWS))), _graphs(program)
    for chosen in ([_ROWS - 1], list(range(_ROWS - 2, -1, -1))):
        apart = evaluate(chosen)
        for name, graph in graphs:
            expected, found = together.value(graph), apart.value(graph)
            if len(expected) != _ROWS or len(found) != len(chosen):
                raise coupled_rows(name, "")
            if not np.allclose(expected[chosen], found, rtol=1e-4, atol=1e-6, equal_nan=True):
                raise coupled_rows(name, "")

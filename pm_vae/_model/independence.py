"""A numerical test that rows do not depend on each other.

The analysis of axes cannot see inside every Op, so this checks its verdict on a few rows.
"""

from collections.abc import Mapping

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._graph.interpret import Interpreter
from pm_vae._model.read import coupled_rows
from pm_vae._model.structure import Structure


def check_independence(
    structure: Structure,
    shared: Mapping[Variable, np.ndarray],
    per_row: Mapping[Variable, np.ndarray],
    graphs: Mapping[str, Variable],
) -> None:
    """Raise unless each of `graphs` gives a row the same value in company and alone."""
    n_rows = len(next(iter(per_row.values()), ()))

    def evaluate(rows: list[int]) -> Interpreter:
        selected = {var: values[rows] for var, values in per_row.items()}
        return Interpreter({**shared, **selected, structure.n_rows: np.int64(len(rows))})

    together = evaluate(list(range(n_rows)))
    for rows in ([n_rows - 1], list(range(n_rows - 2, -1, -1))) if n_rows > 1 else ():
        apart = evaluate(rows)
        for name, graph in graphs.items():
            expected, found = together.value(graph)[rows], apart.value(graph)
            if expected.shape != found.shape or not np.allclose(
                expected, found, rtol=1e-4, atol=1e-6, equal_nan=True
            ):
                raise coupled_rows(name, "")

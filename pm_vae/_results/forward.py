"""Running the model forwards with NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import RandomType

from pm_vae import _noise
from pm_vae._data.batch import Batch
from pm_vae._fit import Fit
from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import op_of, postorder
from pm_vae._model.structure import Site
from pm_vae._q.draws import Plan, draw
from pm_vae._results import symbolic


class Forward:
    def __init__(self, fit: Fit, seed: int) -> None:
        self.fit, self.structure, self.seed = fit, fit.structure, seed
        self.rng = _noise.generator(seed, "forward")
        pairs = zip(fit.program.parameters, fit.weights.values())
        self.weights = {p.variable: np.asarray(value, "float64") for p, value in pairs}

    def interpreter(
        self, n_rows: int, inputs: Batch, values: Mapping[Variable, Any]
    ) -> Interpreter:
        known = {**self.weights, self.structure.n_rows: np.int64(n_rows)}
        for item, x in inputs.items():
            known[item.variable] = np.asarray(x, "float64")
            known.update(
                (site.value, known[item.variable]) for site in self.structure.observers(item)
            )
        return Interpreter({**known, **values})

    def draw(self, site: Site, interpreter: Interpreter) -> np.ndarray:
        """A new draw each time, for which the parameters are not computed again."""
        for var in postorder([site.rv]):
            if random.is_random(op_of(var)):
                interpreter.values.pop(var, None)
            elif isinstance(var.type, RandomType) and var.owner is None:
                interpreter.values[var] = self.rng.spawn(1)[0]
        try:
            return interpreter.value(site.rv)
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"{site.name!r} cannot be drawn from its {site.distribution} distribution "
                f"({str(error).splitlines()[0]}). Check its parameters; a CustomDist needs random= "
                "or dist=."
            ) from error

    def calibrated(self, count: int) -> np.ndarray:
        """The first draws of a calibrated fit, flat and on the unconstrained scale."""
        program = self.fit.program
        table, basis = program.form.draws, program.form.basis
        assert table is not None and basis is not None
        chosen = table[program.global_keys(self.seed, np.arange(count)) % np.uint64(len(table))]
        return symbolic.mean(self.fit) + chosen @ basis.T

    def global_values(self, number: int) -> dict[Variable, np.ndarray]:
        """Draw `number` of the global variables: the one that the kernels use too."""
        draws = self.fit.compiled(Forward, lambda: draw(self.fit.program, Plan(2, solve=False)))
        key = self.fit.program.global_keys(self.seed, number)
        noise = {item.variable: item.draw(key) for item in draws.noise if not item.per_row}
        interpreter = Interpreter({**self.weights, **noise})
        return {s.value: interpreter.value(draws.value(s).tensor) for s in self.structure.globals}

    def pieces(self, n_rows: int) -> list[slice]:
        size = max(1, 2**22 // self.structure.width)
        return [slice(i, min(i + size, n_rows)) for i in range(0, n_rows, size)]

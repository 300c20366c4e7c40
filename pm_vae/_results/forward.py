"""Running the model forwards with NumPy."""

from collections.abc import Iterator, Mapping

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import RandomType

from pm_vae._base import hashed
from pm_vae._data.batch import Batch
from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import inputs_of, op_of, postorder
from pm_vae._model.structure import Site
from pm_vae._q.draws import Plan, draw
from pm_vae._results import symbolic
from pm_vae._variational.fit import Fit

# New rows cycle through this many draws of the global variables.
_GLOBAL_DRAWS = 1000


class Forward:
    def __init__(self, fit: Fit, seed: int) -> None:
        self.fit, self.structure, self.seed = fit, fit.structure, seed
        self.rng = hashed.generator(seed, "forward")
        pairs = zip(fit.program.parameters, fit.weights.values())
        self.weights = {p.variable: np.asarray(value, "float64") for p, value in pairs}

    def interpreter(
        self, n_rows: int, inputs: Batch, values: Mapping[Variable, np.ndarray]
    ) -> Interpreter:
        known = {**self.weights, self.structure.n_rows: np.int64(n_rows)}
        for item, x in inputs.items():
            known[item.variable] = np.asarray(x, "float64")
            known.update(
                (site.value, known[item.variable]) for site in self.structure.observers(item)
            )
        return Interpreter({**known, **values})

    def draw(
        self, site: Site, interpreter: Interpreter, part: Variable | None = None
    ) -> np.ndarray:
        """A new draw of a variable, or of a `part`. Its parameters are not computed again."""
        graph, is_random = site.rv if part is None else part, set[Variable]()
        for var in postorder([graph]):
            if random.is_random(op_of(var)) or not is_random.isdisjoint(inputs_of(var)):
                is_random.add(var)
                interpreter.values.pop(var, None)
            elif isinstance(var.type, RandomType) and var.owner is None:
                interpreter.values[var] = self.rng.spawn(1)[0]
        try:
            return interpreter.value(graph)
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"{site.name!r} cannot be drawn from its {site.distribution} distribution "
                f"({str(error).splitlines()[0]}). Check its parameters; a CustomDist needs random= "
                "or dist=."
            ) from error

    def observe(self, site: Site, interpreter: Interpreter) -> np.ndarray:
        """A draw of a variable, which is that of its twin if it has one."""
        twin = self.structure.twin_of(site)
        return self.draw(site, interpreter) if twin is None else interpreter.value(twin.value)

    def calibrated(self, numbers: np.ndarray) -> np.ndarray:
        """Some draws of a calibrated fit's global variables, flat and unconstrained."""
        program = self.fit.program
        assert program.posterior is not None
        chol, noise = program.posterior.chol, program.posterior.noise
        picks = program.global_keys(self.seed, numbers) % np.uint64(len(noise))
        return symbolic.mean(self.fit) + noise[picks] @ chol.T

    def global_values(self, number: int) -> dict[Variable, np.ndarray]:
        """Draw `number` of the global variables: the one that the kernels use too."""
        return next(self.global_draws(np.array([number])))

    def global_draws(self, numbers: np.ndarray) -> Iterator[dict[Variable, np.ndarray]]:
        program, sites = self.fit.program, self.structure.globals
        draws = self.fit.compiled(Forward, lambda: draw(program, Plan(2, solve=False)))
        graphs, values = [draws.value(site).tensor for site in sites], [x.value for x in sites]
        if self.fit.calibration:
            # Known already, which saves most of the work.
            flat, gaussians = self.calibrated(numbers), program.gaussians.values()
            known = {
                draws.base(x.q).tensor: flat[:, x.place].reshape(-1, 1, *x.q.shape)
                for x in gaussians
            }
        else:
            keys = program.global_keys(self.seed, numbers)[:, None]
            known = {item.variable: item.draw(keys) for item in draws.noise if not item.per_row}
        for i in range(len(numbers)):
            interpreter = Interpreter(self.weights | {var: x[i] for var, x in known.items()})
            yield dict(zip(values, interpreter(graphs)))

    def pieces(self, n_rows: int) -> list[slice]:
        size = max(1, 2**22 // self.structure.width)
        return [slice(i, min(i + size, n_rows)) for i in range(0, n_rows, size)]

    def parts(self, n_rows: int, global_draws: int = _GLOBAL_DRAWS) -> list[slice]:
        """Runs of new rows, each of which has one draw of the global variables."""
        count = min(n_rows, global_draws) if self.structure.globals else 1
        starts = [piece.start for piece in self.pieces(n_rows)]
        bounds = sorted({*np.linspace(0, n_rows, count + 1).astype(int).tolist(), *starts})
        return list(map(slice, bounds, bounds[1:]))

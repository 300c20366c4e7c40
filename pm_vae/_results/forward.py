"""Running the model forwards with NumPy: decoding, and drawing new rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from pymc.distributions.moments.means import mean as pymc_mean
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import RandomType

from pm_vae import _noise
from pm_vae._data.dataset import Batch
from pm_vae._data.rows import Rows
from pm_vae._data.table import Table
from pm_vae._fit import Fit
from pm_vae._graph import stable
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import leaves
from pm_vae._limits import require_memory
from pm_vae._model.densities import deterministic
from pm_vae._model.structure import Input, Site
from pm_vae._model.support import support_of
from pm_vae._q.draws import Plan, draw
from pm_vae._results.collect import Collector, dims_of, label
from pm_vae._validate import quoted

# Draws of the global variables that a decoded mean averages over, or new rows cycle through.
_GLOBAL_DRAWS = 100


def mean_of_site(site: Site) -> Variable:
    """The template of a variable's mean given its parents."""
    try:
        return deterministic(pymc_mean(site.rv)).astype("float64")
    except (NotImplementedError, ValueError) as error:
        raise ValueError(
            f"PyMC knows no mean for the {site.distribution} distribution of {site.name!r}. Use "
            "draws instead: approx.generate, or pm.sample_posterior_predictive on approx.sample()."
        ) from error


def row_likelihoods(fit: Fit) -> list[Site]:
    sites = [site for site in fit.structure.observed if site.per_row]
    if not sites:
        raise ValueError("The model has no observed variable with rows. Use approx.sample().")
    return sites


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
        for leaf in leaves([site.rv]):
            if isinstance(leaf.type, RandomType):
                interpreter.values[leaf] = self.rng.spawn(1)[0]
        return interpreter.value(site.rv)

    def global_values(self, number: int) -> dict[Variable, np.ndarray]:
        """Draw `number` of the global variables: the one that the kernels use too."""
        draws = self.fit.compiled(Forward, lambda: draw(self.fit.program, Plan(batch_size=2)))
        key = _noise.key(self.seed, "global", number)
        noise = {item.variable: item.draw(key) for item in draws.noise if not item.per_row}
        interpreter = Interpreter({**self.weights, **noise})
        return {s.value: interpreter.value(draws.value(s).tensor) for s in self.structure.globals}

    def covariates(self, data: Any, needed: Sequence[Input]) -> Rows | None:
        return self.fit.rows(data, needed) if needed or data is not None else None

    def pieces(self, n_rows: int) -> list[slice]:
        size = max(1, 2**22 // self.structure.width)
        return [slice(i, min(i + size, n_rows)) for i in range(0, n_rows, size)]


def _given_values(fit: Fit, values: Any) -> dict[Site, np.ndarray]:
    structure = fit.structure
    if not isinstance(values, Mapping):
        if len(structure.locals) != 1:
            raise ValueError("Pass decode a dict from the names of local variables to values.")
        values = {structure.locals[0].name: values}
    sites = {site.name: site for site in structure.latents}
    given = {}
    for key, value in values.items():
        name = getattr(key, "name", key)
        if name not in sites:
            raise ValueError(f"{name!r} is not a free variable of the model. Use {quoted(sites)}.")
        site = sites[name]
        table = Table(name, value if site.per_row else np.asarray(value)[None])
        array = table.conform(site.shape, site.dims, structure.coords).raw(slice(None))
        outside = support_of(site.rv).excludes(array)
        if not np.isfinite(array).all() or outside.any():
            raise ValueError(f"The values of {name!r} must be finite {support_of(site.rv)}.")
        given[site] = (array if site.per_row else array[0]).astype(site.value.dtype)
    return given


def decode(fit: Fit, values: Any, data: Any, seed: int) -> xr.Dataset:
    structure, forward = fit.structure, Forward(fit, seed)
    sites, given = row_likelihoods(fit), _given_values(fit, values)
    means = [stable.stabilize(mean_of_site(site)) for site in sites]
    parents = structure.sites_of(means)
    if lacking := [s.name for s in parents if s in structure.locals and s not in given]:
        raise ValueError(f"decode needs values for {quoted(lacking)} too. Add them to the dict.")
    needed = structure.inputs_of([*means, *(s.observed for s in parents if s.observed is not None)])
    if needed and data is None:
        raise ValueError(
            f"The decoder also reads {quoted([item.name for item in needed])}. Pass data= with "
            "one row of it for each row of values."
        )
    rows = forward.covariates(data, needed)
    lengths = {len(x) for site, x in given.items() if site.per_row} | (
        {len(rows)} if rows else set()
    )
    if len(lengths) > 1:
        raise ValueError(f"values and data differ in their number of rows: {sorted(lengths)}.")
    n_rows = lengths.pop() if lengths else 1

    is_random = any(site in structure.globals and site not in given for site in parents)
    n_draws = _GLOBAL_DRAWS if is_random else 1
    totals = [np.zeros((n_rows, *site.shape)) for site in sites]
    for number in range(n_draws):
        shared = forward.global_values(number) if is_random else {}
        for part in forward.pieces(n_rows):
            known = {s.value: x[part] if s.per_row else x for s, x in given.items()}
            inputs = rows.dataset.read(part) if rows else {}
            found = forward.interpreter(part.stop - part.start, inputs, shared | known)(means)
            for total, mean in zip(totals, found):
                total[part] += mean / n_draws
    variables = {site.name: (dims_of(structure, site), x) for site, x in zip(sites, totals)}
    return label(structure, variables, rows.dataset.index if rows else None)


def generate(fit: Fit, n: int, data: Any, mean: bool, seed: int) -> xr.Dataset:
    structure, forward = fit.structure, Forward(fit, seed)
    observed = row_likelihoods(fit)
    sites = [site for site in structure.sites if site.per_row]
    require_memory(
        {site.name: (n, *site.shape) for site in observed}, "Ask for fewer rows in n.", copies=2
    )
    means = {site: mean_of_site(site) for site in observed if mean}
    rows = forward.covariates(data, structure.inputs_of([site.rv for site in sites]))
    chosen = np.arange(n)
    if rows is not None and data is None:
        chosen = forward.rng.integers(len(rows), size=n)
    elif rows is not None:
        if len(rows) not in (1, n):
            raise ValueError(f"data has {len(rows)} rows. Pass one, or one for each of the {n}.")
        chosen %= len(rows)

    n_groups = min(n, 10 * _GLOBAL_DRAWS) if structure.globals else 1
    bounds = sorted(
        {*np.linspace(0, n, n_groups + 1).astype(int), *(p.start for p in forward.pieces(n))}
    )
    result = Collector(n)
    for number, part in enumerate(map(slice, bounds, bounds[1:])):
        inputs = rows.dataset.read(chosen[part]) if rows else {}
        shared = forward.global_values(number)
        interpreter = forward.interpreter(part.stop - part.start, inputs, shared)
        for site in structure.observed:
            if not site.per_row:
                interpreter.values[site.value] = interpreter.value(site.observed)
        for site in sites:
            interpreter.values[site.value] = forward.draw(site, interpreter)
        result[part] = {s: interpreter.value(means.get(s, s.value)) for s in observed}
    return label(structure, {s.name: (dims_of(structure, s), x) for s, x in result.arrays.items()})

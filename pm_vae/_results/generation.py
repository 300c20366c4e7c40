"""Drawing new rows from the fitted model."""

import graphlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset
from pm_vae._fit import Fit
from pm_vae._graph.interpret import Interpreter
from pm_vae._limits import require_memory
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._results.centres import Centres, row_likelihoods, summarize
from pm_vae._results.collect import Collector, Outputs, dims_of, label
from pm_vae._results.forward import Forward
from pm_vae._validate import quoted, warn

# New rows cycle through this many draws of the global variables.
_GLOBAL_DRAWS = 1000

Values = dict[Variable, np.ndarray]


def _own_input(structure: Structure, site: Site) -> Input | None:
    return next((item for item in structure.inputs if site.observed is item.variable), None)


def _in_order(structure: Structure) -> list[Site]:
    """The variables with rows, each after those whose value or whose data it reads."""
    sites = [site for site in structure.sites if site.per_row]
    parents = {}
    for site in sites:
        read = [s for item in structure.inputs_of([site.rv]) for s in structure.observers(item)]
        parents[site] = [
            s for s in structure.sites_of([site.rv]) + read if s in sites and s is not site
        ]
    if all(sites.index(parent) < sites.index(site) for site in sites for parent in parents[site]):
        return sites
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError:
        return sites


def _how_it_reads_itself(site: Site, item: Input, at: Callable[[Values], Interpreter]) -> str:
    """Whether each cell reads only "earlier" cells, only the row's "total", or "other" ones."""
    x = at({}).values[item.variable]
    flat = x.reshape(len(x), -1)

    def density(cells: np.ndarray) -> np.ndarray:
        found = at({item.variable: cells.reshape(x.shape), site.value: x}).value(site.log_density)
        return found.reshape(len(x), -1)

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        return np.allclose(a, b, equal_nan=True)

    before = density(flat)
    if before.shape == flat.shape:
        other = np.where(flat == 0, 1, flat // 2 if site.discrete else flat / 2)
        cuts = np.unique(np.linspace(0, site.size - 1, 12).astype(int))
        edited = ((j, np.concatenate([flat[:, :j], other[:, j:]], axis=1)) for j in cuts)
        if all(agree(density(cells)[:, : j + 1], before[:, : j + 1]) for j, cells in edited):
            return "earlier"
    is_total = site.discrete and site.size > 1 and agree(density(np.roll(flat, 1, axis=1)), before)
    return "total" if is_total else "other"


class _Generator:
    """Ancestral sampling, in which a decoder that reads observed data gets the generated data."""

    def __init__(self, forward: Forward) -> None:
        self.forward, self.structure = forward, forward.structure
        self.sites = _in_order(self.structure)
        self.reading: dict[Site, str] = {}
        # For each variable, the observed inputs that it took from given rows instead.
        self.stale: dict[str, list[str]] = {}

    def __call__(self, n_rows: int, inputs: Batch, shared: Values) -> Interpreter:
        structure, known = self.structure, dict(shared)
        pending = structure.inputs_of(s.observed for s in structure.observed if s.per_row)

        def at(values: Values) -> Interpreter:
            return self.forward.interpreter(n_rows, inputs, known | values)

        known.update(
            (s.value, at({}).value(s.observed)) for s in structure.observed if not s.per_row
        )
        for site in self.sites:
            item, read = _own_input(structure, site), structure.inputs_of([site.rv])
            if item in read and item is not None and site not in self.reading:
                self.reading[site] = _how_it_reads_itself(site, item, at)
            how = self.reading.get(site)
            if stale := [i for i in read if i in pending and not (i is item and how != "other")]:
                self.stale[site.name] = [i.name for i in stale]
            x = self.forward.observe(site, at({}))
            if item is not None and how == "earlier":
                flat = x.reshape(len(x), -1)
                for j in range(1, site.size):
                    again = self.forward.draw(
                        site, at({item.variable: flat.reshape(x.shape) * 1.0})
                    )
                    flat[:, j] = again.reshape(len(x), -1)[:, j]
                x = flat.reshape(x.shape)
            known[site.value] = x
            if item is not None and how in (None, "earlier"):
                known[item.variable] = x.astype("float64")
                pending = [other for other in pending if other is not item]
        return at({})


def generate(fit: Fit, n: int, data: Any, mean: bool, seed: int) -> tuple[xr.Dataset, Batch]:
    """New rows, and the inputs that they are given."""
    structure, observed = fit.structure, row_likelihoods(fit)
    shapes = {site.name: (n, *site.shape) for site in observed}
    require_memory(shapes, "Ask for fewer rows in n.", copies=2)
    needed = structure.inputs_of(site.rv for site in structure.sites if site.per_row)
    rows = fit.rows(data, needed) if needed or data is not None or structure.observations else None
    if rows and data is not None and len(rows) not in (1, n):
        raise ValueError(f"data has {len(rows)} rows. Pass one, or one for each of the {n}.")

    def sources(forward: Forward) -> Dataset:
        """The rows whose covariates the new ones get."""
        if not rows or (data is not None and len(rows) == n):
            return rows.dataset if rows else Dataset({}, n)
        is_given = data is not None
        return rows.dataset.select(
            np.zeros(n, int) if is_given else forward.rng.integers(len(rows), size=n)
        )

    def compute(centres: Centres | None) -> Outputs:
        forward = Forward(fit, seed)
        generator, result = _Generator(forward), Collector(dataset := sources(forward))
        n_groups = min(n, _GLOBAL_DRAWS) if structure.globals else 1
        starts = [part.start for part in forward.pieces(n)]
        bounds: Sequence[int] = sorted({*np.linspace(0, n, n_groups + 1).astype(int), *starts})
        for number, part in enumerate(map(slice, bounds, bounds[1:])):
            inputs = dataset.read(part)
            interpreter = generator(part.stop - part.start, inputs, forward.global_values(number))
            drawn = {site: interpreter.value(site.value) for site in observed}
            result[part] = centres.at(forward, interpreter) if centres else drawn
        for name, read in generator.stale.items():
            warn(
                f"{name!r} reads {quoted(read)}, which also holds observations, in a way that "
                "cannot be drawn in order. generate takes it from existing rows, so the new rows "
                "are conditional on those."
            )
        return result.arrays

    if mean:
        found = summarize(fit, compute)
    else:
        found = label(
            structure, {s.name: (dims_of(structure, s), x) for s, x in compute(None).items()}
        )
    # Long data means nothing without its index and its covariates.
    wanted = [i for i in needed if i.keys and not structure.observers(i)]
    wanted += [axis.index for axis in structure.observations]
    design = sources(Forward(fit, seed)).whole() if wanted else {}
    design = {item: x for item, x in design.items() if item in wanted}
    coords = {item.name: (dims_of(structure, item), x) for item, x in design.items()}
    return found.assign_coords(coords) if structure.observations else found, design

"""Ancestral sampling, in which a decoder that reads observed data gets the generated data."""

import graphlib
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import postorder
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._model.twins import is_read
from pm_vae._results.forward import Forward
from pm_vae._results.given_cells import with_given

Values = dict[Variable, np.ndarray]


def _own_input(structure: Structure, site: Site) -> Input | None:
    return next((item for item in structure.inputs if site.observed is item.variable), None)


def _parents(structure: Structure, site: Site) -> list[Site]:
    """The other variables with rows whose value or whose data a variable reads."""
    read = [s for item in structure.inputs_of([site.rv]) for s in structure.observers(item)]
    return [s for s in structure.sites_of([site.rv]) + read if s.per_row and s is not site]


def _in_order(structure: Structure) -> list[Site]:
    """The variables with rows, each after its parents."""
    sites = [site for site in structure.sites if site.per_row]
    parents = {site: _parents(structure, site) for site in sites}
    if all(sites.index(parent) < sites.index(site) for site in sites for parent in parents[site]):
        return sites
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError:
        return sites


def _how_it_reads_itself(site: Site, item: Input, at: Callable[[Values], Interpreter]) -> str:
    """Whether each cell reads only "earlier" cells, only the row's "total", or "other" ones."""
    x = np.nan_to_num(at({}).values[item.variable])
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


class Drawn(NamedTuple):
    at: Interpreter
    # The conditions on each observed variable, with NaN for the cells that were drawn.
    given: dict[Site, np.ndarray]


class Ancestral:
    """Draws each variable given its parents. The `conditioned` ones keep their observed cells."""

    def __init__(self, forward: Forward, conditioned: Collection[Site]) -> None:
        self.forward, self.structure = forward, forward.structure
        self.sites, self.conditioned = _in_order(self.structure), conditioned
        self.reading: dict[Site, str] = {}
        # For each variable, the observed inputs that it took from given rows instead.
        self.stale: dict[str, list[str]] = {}

    @property
    def causes(self) -> list[Site]:
        """The variables on whose values the density of the conditions depends."""
        direct = [parent for site in self.conditioned for parent in _parents(self.structure, site)]
        direct += [site for site in self.conditioned if self.reading.get(site) == "earlier"]
        return list(postorder(direct, lambda site: _parents(self.structure, site)))

    def __call__(
        self, n_rows: int, inputs: Batch, fixed: Values, only: Collection[Site] | None = None
    ) -> Drawn:
        """`fixed` has the global variables, and any others that have been drawn already."""
        structure, known = self.structure, dict(fixed)
        pending = structure.inputs_of(s.observed for s in structure.observed if s.per_row)

        def at(values: Values) -> Interpreter:
            return self.forward.interpreter(n_rows, inputs, known | values)

        given = {site.name: at({}).value(site.observed) for site in self.conditioned}
        known.update(
            (s.value, at({}).value(s.observed)) for s in structure.observed if not s.per_row
        )
        for site in self.sites:
            if only is not None and site.label not in [x.label for x in only]:
                continue
            item, read = _own_input(structure, site), structure.inputs_of([site.rv])
            if item in read and item is not None:
                if site not in self.reading:
                    self.reading[site] = _how_it_reads_itself(site, item, at)
                known[item.variable] = self._to_read(site, item, inputs[item])
            how = self.reading.get(site)
            self._note_reading(site, [x for x in read if x in pending], at({}))
            if site.value not in fixed:
                known[site.value] = self._draw(site, at, given.get(site.label))
            if item is not None and how in (None, "earlier"):
                known[item.variable] = known[site.value].astype("float64")
                pending = [other for other in pending if other is not item]
        return Drawn(at({}), {site: given[site.name] for site in self.conditioned})

    def _to_read(self, site: Site, item: Input, values: np.ndarray) -> np.ndarray:
        """A variable's own data, as it reads that. An empty row borrows a training row's total."""
        values = np.array(values, "float64")
        if self.reading[site] == "earlier":
            return np.nan_to_num(values)
        is_empty = np.isnan(values).all(axis=tuple(range(1, values.ndim)))
        if is_empty.any() and not item.within:
            own = self.forward.fit.rows(None).dataset
            values[is_empty] = own.read(self.forward.rng.integers(len(own), size=is_empty.sum()))[
                item
            ]
        return values

    def _note_reading(self, site: Site, undrawn: list[Input], at: Interpreter) -> None:
        """Keep track of the observations that a variable reads before they are drawn."""
        structure = self.structure
        for item in undrawn:
            if np.isnan(at.values[item.variable]).any() and is_read(structure, item):
                raise ValueError(
                    f"{site.name!r} reads {item.name!r} in a way that cannot be drawn in order, so "
                    "it cannot be given some of those cells. Pass all of them."
                )
        own = _own_input(structure, site) if self.reading.get(site) != "other" else None
        if stale := [item.name for item in undrawn if item is not own]:
            self.stale[site.name] = stale

    def _draw(
        self, site: Site, at: Callable[[Values], Interpreter], given: np.ndarray | None
    ) -> np.ndarray:
        def once(values: Values) -> np.ndarray:
            parents = at(values)
            x = self.forward.observe(site, parents)
            return x if given is None else with_given(site, x, given, parents).astype(x.dtype)

        x, item = once({}), _own_input(self.structure, site)
        if item is None or self.reading.get(site) != "earlier":
            return x
        flat = x.reshape(len(x), -1)
        for j in range(1, site.size):
            again = once({item.variable: flat.reshape(x.shape) * 1.0})
            flat[:, j] = again.reshape(len(x), -1)[:, j]
        return flat.reshape(x.shape)

"""Drawing the steps that follow the end of each series."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._base.limits import require_memory
from pm_vae._data.batch import Batch
from pm_vae._data.rows import Rows
from pm_vae._data.series import along_steps, any_in_step, for_inputs, lengths_in, lengths_of
from pm_vae._graph.interpret import Interpreter, ShapeReader
from pm_vae._graph.walk import leaves
from pm_vae._model.series import covariates, step_shape
from pm_vae._model.structure import Quantity, Site, Structure
from pm_vae._model.twins import is_read
from pm_vae._results.ancestral import Ancestral
from pm_vae._results.collect import label
from pm_vae._results.forward import Forward
from pm_vae._results.lengths import parts_of
from pm_vae._results.series_draws import series_draws
from pm_vae._variational.fit import Fit
from pm_vae._variational.lengths import is_stretchable
from pm_vae._variational.widening import at_length

# Draws that share their global values are made together, up to about so many numbers.
_NUMBERS_AT_ONCE = 2**22


def _require_covariates(structure: Structure, rows: Rows, ends: np.ndarray, n_ahead: int) -> None:
    wanted = ends[:, None] + np.arange(n_ahead)
    for item in covariates(structure):
        values = rows.dataset.tables[item].raw(rows.dataset.origins(None))
        is_lacking = any_in_step(np.isnan(values), item.time_axis)
        is_lacking = np.pad(is_lacking, [(0, 0), (0, n_ahead)], constant_values=True)
        if (found := np.take_along_axis(is_lacking, wanted, 1)).any():
            row, step = np.argwhere(found)[0]
            index = rows.dataset.index
            raise ValueError(
                f"The forecast needs {item.name!r} at the steps ahead, but series "
                f"{row if index is None else index[row]} lacks it at step {step + 1} after its "
                "end. Pass those steps too, with their covariates and NaN for the observations."
            )


def _row_axis(sequence: Variable, structure: Structure) -> int | None:
    """A scan's sequence has its steps first, and its rows on any other axis or on none."""

    def shape(n_rows: int) -> tuple[int, ...]:
        reader = ShapeReader({structure.n_rows: np.int64(n_rows)})
        for leaf in leaves([sequence]):
            if getattr(leaf.type, "shape", ())[:1] == (None,):
                reader.shapes[leaf] = (n_rows, *leaf.type.shape[1:])
        return reader.shape(sequence)

    return next((axis for axis, (a, b) in enumerate(zip(shape(2), shape(3))) if a != b), None)


class _Future:
    """It carries draws of the local variables on, in a model with enough steps."""

    def __init__(self, fit: Fit, n_ahead: int, seed: int) -> None:
        self.structure = structure = fit.structure
        self.forward, self.n_ahead = Forward(fit, seed), n_ahead
        # A likelihood that reads earlier observations must be given them.
        read = [item for item in structure.inputs if is_read(structure, item)]
        conditioned = [site for item in read for site in structure.observers(item)]
        self.ancestral = Ancestral(self.forward, conditioned)
        chains = [site.chain for site in structure.locals if site.chain]
        self.row_axes = {x: _row_axis(x, structure) for c in chains for x in c.entries.values()}

    def _entries(self, site: Site, at: Interpreter, steps: np.ndarray) -> dict:
        """What each row's transition into one of its `steps` reads."""
        assert site.chain is not None
        found, places = {}, steps - site.chain.n_first
        for entry, sequence in site.chain.entries.items():
            values, axis = at.value(sequence), self.row_axes[sequence]
            if axis is None:
                found[entry] = values[places[0]]
            else:
                index = along_steps(places[None], axis, values.ndim)
                found[entry] = np.take_along_axis(values, index, 0)[0]
        return found

    def _along_chain(self, site: Site, at: Interpreter, x: np.ndarray, ends: np.ndarray) -> None:
        chain, rows = site.chain, np.arange(len(ends))
        assert chain is not None
        given = np.zeros((0, *np.moveaxis(x, chain.axis, 0).shape[1:]))
        if chain.given is not None:
            given = at.value(chain.given)
        trace, known = np.concatenate([given, np.moveaxis(x, chain.axis, 0)]), dict(at.values)
        for ahead in range(self.n_ahead):
            steps = np.minimum(np.maximum(ends, chain.n_first) + ahead, chain.n_steps - 1)
            places = steps + len(given)
            past = {var: trace[places - chain.order + i, rows] for i, var in enumerate(chain.past)}
            now = Interpreter(known | past | self._entries(site, at, steps))
            trace[places, rows] = self.forward.draw(site, now, chain.step_drawn)
        x[:] = np.moveaxis(trace[len(given) :], 0, chain.axis)

    def __call__(
        self, inputs: Batch, values: dict[str, np.ndarray], shared: dict, ends: np.ndarray
    ) -> Interpreter:
        """`values` has each local variable up to the `ends`, by name."""
        structure, fixed = self.structure, dict(shared)
        is_past = np.arange(structure.n_steps) < ends[:, None]
        filled = {
            item: np.nan_to_num(x) if not structure.observers(item) else x
            for item, x in inputs.items()
        }
        for site in structure.locals:
            x = values[site.name]
            if site.time_axis:
                x = np.pad(
                    x, [(0, 0), *((0, n - m) for n, m in zip(site.shape, x.shape[1:]))], "edge"
                )
                at = self.forward.interpreter(len(ends), filled, fixed)
                if site.chain:
                    self._along_chain(site, at, x, ends)
                else:
                    is_kept = along_steps(is_past, site.time_axis, x.ndim)
                    x = np.where(is_kept, x, self.forward.draw(site, at))
            fixed[site.value] = x
        return self.ancestral(len(ends), filled, fixed).at

    def groups(self, ends: np.ndarray) -> list[np.ndarray]:
        """Rows that can be carried on together. A sequence without rows has one step for all."""
        if None in self.row_axes.values():
            return [np.flatnonzero(ends == end) for end in np.unique(ends)]
        return [np.arange(len(ends))]

    def runs(self, n_rows: int, n_draws: int) -> Iterator[tuple[slice, dict]]:
        """Some draws, and their global values."""
        if self.structure.globals:
            for number, shared in enumerate(self.forward.global_draws(np.arange(n_draws))):
                yield slice(number, number + 1), shared
        else:
            size = max(1, _NUMBERS_AT_ONCE // (n_rows * self.structure.width))
            yield from ((slice(i, min(i + size, n_draws)), {}) for i in range(0, n_draws, size))


def _with_steps(structure: Structure) -> list[Quantity]:
    derived = [x for x in structure.deterministics if not x.couples_rows]
    known = set(structure.fit_inputs)
    derived = [x for x in derived if set(structure.inputs_of([x.value])) <= known]
    named = [*structure.observed, *structure.declared_locals, *derived]
    return [x for x in named if x.time_axis]


def _fill(
    result: dict[str, np.ndarray],
    positions: np.ndarray,
    future: _Future,
    inputs: Batch,
    latents: dict,
) -> None:
    structure = future.structure
    ends, n_draws = lengths_in(structure, inputs), len(next(iter(result.values())))
    for group in future.groups(ends):
        for run, shared in future.runs(len(group), n_draws):
            count = run.stop - run.start
            again = np.tile(group, count)
            values = {
                site.name: np.concatenate(x[group, run].swapaxes(0, 1), dtype=site.value.dtype)
                for site, x in latents.items()
            }
            at = future({item: x[again] for item, x in inputs.items()}, values, shared, ends[again])
            steps = ends[again, None] + np.arange(future.n_ahead)
            for x in _with_steps(structure):
                found = np.moveaxis(at.value(x.value), x.time_axis, 1)
                found = found[np.arange(len(again))[:, None], steps]
                result[x.name][run, positions[group]] = found.reshape(
                    count, len(group), *found.shape[1:]
                )


def forecast(fit: Fit, rows: Rows, n_ahead: int, n_draws: int, seed: int) -> xr.Dataset:
    structure = fit.structure
    if structure.series is None:
        raise ValueError(
            "The model has no chain in each row, so it has no steps to forecast. Declare one with "
            "pm.AR, pm.GaussianRandomWalk or a scan in a pm.CustomDist, with the rows first."
        )
    quantities, ends = _with_steps(structure), lengths_of(structure, rows.dataset)
    _require_covariates(structure, rows, ends, n_ahead)
    shapes = {x.name: (n_draws, len(rows), n_ahead, *step_shape(x)) for x in quantities}
    require_memory(shapes, "Ask for fewer draws or steps, or pass fewer series.")
    result = {
        x.name: np.empty(shapes[x.name], "int64" if getattr(x, "discrete", False) else "float64")
        for x in quantities
    }
    for positions, own, some in parts_of(fit, rows):
        n_steps = own.structure.n_steps
        if is_stretchable(fit.program) or ends.max() + n_ahead > n_steps:
            n_steps = max(n_steps, int(ends[positions].max()) + n_ahead)
        future = _Future(at_length(fit, n_steps), n_ahead, seed + n_steps)
        longer = for_inputs(rows.select(positions), future.structure.inputs).dataset
        for part, latents in series_draws(own, some, n_draws, seed, may_repeat=True):
            _fill(result, positions[part], future, longer.read(part), latents)
    variables = {}
    for x in quantities:
        others = [dim for axis, dim in enumerate(x.dims, start=1) if axis != x.time_axis]
        variables[x.name] = (("draw", structure.row_dim, "step", *others), result[x.name])
    found = label(structure, variables, rows.dataset)
    return found.assign_coords(step=np.arange(1, n_ahead + 1), length=(structure.row_dim, ends))

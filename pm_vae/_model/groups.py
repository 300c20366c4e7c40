"""Finding the groups of a model in long format. Each group is then one row."""

from dataclasses import dataclass

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted
from pm_vae._graph.axes import Axes, Axis, data_inputs
from pm_vae._graph.resize import Resizer
from pm_vae._graph.walk import postorder
from pm_vae._model.declared import Declared
from pm_vae._model.gathers import Gather, gathers
from pm_vae._model.refusals import Refusal, coupled_rows
from pm_vae._model.rows import linked, resizer_for
from pm_vae._model.structure import Factor, Input, Observations


@dataclass(frozen=True)
class Candidate:
    """One way to group a model."""

    factor: Factor
    n_levels: int
    # What `group=` may call it, the most telling name first.
    names: tuple[str, ...]


def _named(declared: Declared) -> dict[str, Variable]:
    held = {held.name: var for var, held in declared.containers.items() if held.name}
    return declared.values | held | declared.deterministics


def _dims(declared: Declared) -> list[tuple[str, Axis]]:
    return [
        (dim, (var, axis))
        for name, var in _named(declared).items()
        for axis, dim in enumerate(declared.dims(name))
        if dim is not None and len(declared.dims(name)) == var.ndim
        # PyMC does not hold a Deterministic to the length of its dims.
        if dim not in declared.dim_lengths
        or declared.reader.shape(var)[axis] == declared.reader.value(declared.dim_lengths[dim])
    ]


def _dim_of(declared: Declared, axes: Axes, axis: Axis) -> str | None:
    return next((dim for dim, own in _dims(declared) if axes.are_one(own, axis)), None)


def _gather_up(declared: Declared, axes: Axes, row: Axis) -> list[Gather]:
    """Join all that runs over the groups of `row`, or over their observations."""
    every = list(gathers(declared, axes))
    dims = _dims(declared)
    found: list[Gather] = []
    while True:
        for axis in (row, *(gather.target for gather in found)):
            names = {dim for dim, own in dims if axes.are_one(own, axis)}
            axes.join(axis, *(own for dim, own in dims if dim in names))
        new = [g for g in every if g not in found and g.in_joint and axes.are_one(g.source, row)]
        for gather in every:
            if gather in found or gather in new:
                continue
            # Each use of a plain array is a constant of its own.
            has_known_index = any(gather.has_index_of(other) for other in found)
            if has_known_index and axes.length(gather.source) == axes.length(row):
                axes.join(row, gather.source)
                new.append(gather)
        if not new:
            return found
        for gather in new:
            for other in found:
                are_two = len({gather.data.name, other.data.name} - {None}) == 2
                if not are_two and gather.has_index_of(other):
                    axes.join(other.target, gather.target)
            found.append(gather)


def candidates(declared: Declared) -> list[Candidate]:
    """Each factor whose levels have free variables, those with the most levels first."""
    axes = linked(declared, 0)
    if not any(gathers(declared, axes)):
        return []
    found: list[Candidate] = []
    seen: list[Axis] = []
    for rv in declared.model.free_RVs:
        var = declared.values[rv.name]
        for position in range(var.ndim):
            row = (var, position)
            if any(axes.are_one(row, other) for other in seen):
                continue
            own = _gather_up(declared, axes, row)
            if not own:
                continue
            seen.append(row)
            names = [gather.data.name for gather in own] + [_dim_of(declared, axes, row)]
            names += [
                name
                for name, x in (declared.values | declared.deterministics).items()
                if any(axes.are_one(row, (x, axis)) for axis in range(x.ndim))
            ]
            known = tuple(dict.fromkeys(filter(None, names)))
            found.append(Candidate(Factor(rv.name, position), axes.length(row), known))
    return sorted(found, key=lambda candidate: -candidate.n_levels)


def _user_of(declared: Declared, gather: Gather) -> str:
    graphs = declared.rvs | declared.potentials | declared.densities
    users = (n for n, x in graphs.items() if gather.node.outputs[0] in postorder([x], data_inputs))
    return next(users, gather.data.name or "the model")


def _require_one_group_each(declared: Declared, axes: Axes, row: Axis, own: list[Gather]) -> None:
    if axes.are_one(own[0].target, row):
        raise coupled_rows(_user_of(declared, own[0]), " (one group reads another's variables)")
    for gather in own:
        if not gather.has_index_of(own[0]):
            names = [g.data.name for g in (own[0], gather) if g.data.name]
            by_names = f", by {quoted(names)}" if names else ""
            cause = f" (one observation reads two groups{by_names})"
            raise coupled_rows(_user_of(declared, gather), cause)
        if axes.length(gather.source) != axes.length(row):
            raise Refusal(
                f"{_user_of(declared, gather)!r} indexes arrays of {axes.length(row)} and "
                f"{axes.length(gather.source)} groups as if they were one. Make them equally long."
            )


def find_groups(
    declared: Declared, factor: Factor
) -> tuple[Resizer, str, dict[Axis, Observations]]:
    """A resizer whose rows are the groups, their dim, and each axis of observations."""
    row = (declared.values[factor.variable], factor.axis)
    axes = linked(declared, declared.reader.shape(row[0])[row[1]])
    lengths = {axes.length(gather.target) for gather in _gather_up(declared, axes, row)}
    axes = linked(declared, axes.n_rows, other_lengths=lengths)
    by_axis: dict[Axis, list[Gather]] = {}
    for gather in _gather_up(declared, axes, row):
        by_axis.setdefault(axes.find(gather.target), []).append(gather)
    n_rows = pt.lscalar("n_rows")
    dim = _dim_of(declared, axes, row)
    found = {}
    dims = {row: dim}
    for number, own in enumerate(by_axis.values(), start=1):
        _require_one_group_each(declared, axes, row, own)
        suffix = f"_{number}" if number > 1 else ""
        target = own[0].target
        keys = list(dict.fromkeys(filter(None, (gather.data.name for gather in own))))
        name = keys[0] if keys else f"{dim or factor.variable}_index{suffix}"
        if dim and len(by_axis) == 1:
            keys.append(dim)
        data = next((gather.data for gather in own if gather.data.name), own[0].data)
        variable = pt.TensorType("float64", (None,))(name)
        index = Input(name, variable, (), (), data.values, tuple(keys), categories=data.categories)
        dims[target] = _dim_of(declared, axes, target)
        index.within = found[target] = Observations(
            dims[target] or f"observation{suffix}", index, n_rows
        )
        for gather in own:
            axes.mixed[gather.node].remove(gather.source)
            axes.gathers[gather.node] = gather.entry
    lengths_by_axis = {row: n_rows} | {axis: x.length for axis, x in found.items()}
    resizer = resizer_for(declared, axes, lengths_by_axis, dims)
    resizer.owners = {axis: x.owners for axis, x in found.items()}
    return resizer, dim or "group", found

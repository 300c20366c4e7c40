"""Finding the axis of the rows in a declared model."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted, warn
from pm_vae._graph.axes import Axes, Axis
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.resize import Resizer
from pm_vae._model.declared import Declared
from pm_vae._model.refusals import Mistake, blaming


def find_rows(declared: Declared, whole: bool) -> tuple[Resizer, str | None]:
    """A resizer for the model's rows, and the name of their dimension if they have one.

    Rows run along the first axis of an observed variable: the longest one that has local
    variables, or else the longest. A model that is read `whole` has none.
    """
    attempts = []
    candidates = [] if whole else list(_candidates(declared))
    for name, anchor in candidates:
        for fixed in _ways_to_read(declared, anchor):
            resizer, dim = _trace(declared, name, anchor, fixed)
            names = local_names(declared, resizer)
            if names:
                if fixed:
                    _warn_of_one_row(declared, names, dim)
                return resizer, dim
            attempts.append((resizer, dim))
    # A model without any rows is fitted as one row of nothing.
    return attempts[0] if attempts else _trace(declared, None, pt.tensor(shape=(1,)), False)


def _ways_to_read(declared: Declared, anchor: Variable) -> list[bool]:
    """Whether to let an axis of static length 1 be the rows, for each attempt in turn."""
    if anchor.type.shape[0] == 1:
        return [True]
    if declared.reader.shape(anchor)[0] == 1:
        # On one row such an axis may be the rows, but that is the last resort.
        return [False, True]
    return [False]


def local_names(declared: Declared, resizer: Resizer) -> list[str]:
    names = (rv.name for rv in declared.model.free_RVs)
    return [name for name in names if resizer.row_axes(declared.values[name])]


def _warn_of_one_row(declared: Declared, names: list[str], dim: str | None) -> None:
    unsure = [
        name
        for name in names
        if 1 in declared.values[name].type.shape
        and name not in declared.extra
        and (dim is None or dim not in declared.dims(name))
    ]
    is_batch = any(held.batch_size for held in declared.containers.values())
    if unsure and (is_batch or (declared.other_rows() or (1,))[0] > 1):
        warn(
            f"{quoted(unsure)}: the model is declared on one row, so an axis of length 1 is taken "
            "for the rows, which makes a variable local. Declare the model on two or more rows."
        )


def _candidates(declared: Declared) -> Iterator[tuple[str | None, Variable]]:
    def length(candidate: tuple[str | None, Variable]) -> int:
        container = declared.containers.get(candidate[1])
        if container is not None and container.batch_size:
            return np.shape(container.values)[0]
        return declared.reader.shape(candidate[1])[0]

    observed = [(name, var) for name, var in declared.observations.items() if var.ndim]
    contained = [(held.name, var) for var, held in declared.containers.items() if var.ndim]
    yield from sorted(observed or contained, key=length, reverse=True)


def _all_axes(var: Variable) -> list[Axis]:
    return [(var, axis) for axis in range(var.ndim)]


def linked(
    declared: Declared, n_rows: int, fixed: bool = False, other_lengths: Collection[int] = ()
) -> Axes:
    """The axes of all the model's graphs, joined as far as their Ops say."""
    axes = Axes(declared.reader, n_rows, fixed, other_lengths)
    for key, rv in declared.rvs.items():
        for var in (rv, declared.observations.get(key), *declared.extra.get(key, ())):
            if var is not None:
                with blaming(key):
                    axes.add([var])
                axes.align(_all_axes(var), _all_axes(declared.values[key]))
    for key, var in (declared.potentials | declared.deterministics | declared.densities).items():
        with blaming(key):
            axes.add([var])
    return axes


def _trace(
    declared: Declared, name: str | None, anchor: Variable, fixed: bool
) -> tuple[Resizer, str | None]:
    reader = declared.reader
    n_rows = reader.shape(anchor)[0]
    if n_rows == 0:
        raise Mistake(f"{name!r} has no rows. Declare the model on at least one row of data.")
    axes = linked(declared, n_rows, fixed)
    row = (anchor, 0)
    dim = next(iter(declared.dims(name)), None)
    named = [*declared.values.items(), *((c.name, v) for v, c in declared.containers.items())]
    for key, var in named:
        if dim is not None and dim in declared.dims(key):
            axes.join(row, (var, declared.dims(key).index(dim)))
    columns = {axes.find(axis) for axis in _all_axes(anchor)[1:]}
    observations = declared.observations if name else {}
    for key, var in observations.items():
        same_dim = dim is None or next(iter(declared.dims(key)), None) in (None, dim)
        if reader.shape(var)[:1] == (n_rows,) and same_dim and axes.find((var, 0)) not in columns:
            axes.join(row, (var, 0))
    return resizer_for(declared, axes, {row: pt.lscalar("n_rows")}, {row: dim}), dim


def resizer_for(
    declared: Declared,
    axes: Axes,
    lengths: Mapping[Axis, Variable],
    dims: Mapping[Axis, str | None],
) -> Resizer:
    """A resizer that takes whatever grows with more data to be declared by the number of rows."""
    reader = declared.reader
    longer = ShapeReader({var: reader.values[var] for var in reader.values if var.owner is None})
    resizer = Resizer(axes, lengths, longer)
    # Each axis grows by a number of its own, which tells it from the others.
    growth: dict[Axis | None, int] = {axis: 1 + 100 * i for i, axis in enumerate(lengths)}
    for var in declared.containers:
        shape = list(reader.shape(var))
        for position in range(len(shape)):
            if var.type.shape[position] is None:
                shape[position] += growth.get(resizer.kind((var, position)), 0)
        longer.shapes[var] = tuple(shape)
    for axis, dim in dims.items():
        if dim in declared.dim_lengths:
            longer.values[declared.dim_lengths[dim]] = np.int64(axes.length(axis) + growth[axis])
    for key, rv in declared.rvs.items():
        var = declared.values[key]
        with blaming(key):
            longer.shapes[var] = longer.shape(rv)
        for i, (before, after) in enumerate(zip(reader.shape(var), longer.shape(var))):
            if before != after:
                alike = [axis for axis in lengths if growth[axis] == after - before]
                axes.join([*alike, *lengths][0], (var, i))
    return resizer

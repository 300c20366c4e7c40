"""Finding the axis of the rows in a declared model."""

from collections.abc import Iterator

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._graph.axes import Axes, Axis
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.resize import Resizer
from pm_vae._model.declared import Declared


def find_rows(declared: Declared) -> tuple[Resizer, str | None]:
    """A resizer for the model's rows, and the name of their dimension if they have one.

    Rows run along the first axis of an observed variable: the longest one that has local
    variables, or else the longest.
    """
    attempts = []
    for name, anchor in _candidates(declared):
        resizer, dim = _trace(declared, name, anchor)
        free = (declared.values[rv.name] for rv in declared.model.free_RVs)
        if any(map(resizer.row_axes, free)):
            return resizer, dim
        attempts.append((resizer, dim))
    return attempts[0]


def _candidates(declared: Declared) -> Iterator[tuple[str | None, Variable]]:
    def length(candidate: tuple[str | None, Variable]) -> int:
        container = declared.containers.get(candidate[1])
        if container is not None and container.batch_size:
            return np.shape(container.values)[0]
        return declared.reader.shape(candidate[1])[0]

    observed = [(name, var) for name, var in declared.observations.items() if var.ndim]
    contained = [(held.name, var) for var, held in declared.containers.items() if var.ndim]
    # A model without any rows is fitted as one row of nothing.
    nothing = [(None, pt.tensor(shape=(1,)))]
    yield from sorted(observed or contained or nothing, key=length, reverse=True)


def _trace(declared: Declared, name: str | None, anchor: Variable) -> tuple[Resizer, str | None]:
    reader = declared.reader
    n_rows = reader.shape(anchor)[0]
    if n_rows == 0:
        raise ValueError(f"{name!r} has no rows. Declare the model on at least one row of data.")
    fixed = any(var.type.shape[:1] == (1,) for var in (anchor, *declared.values.values()))
    axes = Axes(reader, n_rows, fixed_single_row=fixed and n_rows == 1)
    row = (anchor, 0)

    def all_axes(var: Variable) -> list[Axis]:
        return [(var, axis) for axis in range(var.ndim)]

    for key, rv in declared.rvs.items():
        for var in (rv, declared.observations.get(key), *declared.extra.get(key, ())):
            if var is not None:
                axes.add([var])
                axes.align(all_axes(var), all_axes(declared.values[key]))
    axes.add([*declared.potentials.values(), *declared.deterministics.values()])

    dim = next(iter(declared.dims(name)), None)
    named = [*declared.values.items(), *((c.name, v) for v, c in declared.containers.items())]
    for key, var in named:
        if dim is not None and dim in declared.dims(key):
            axes.join(row, (var, declared.dims(key).index(dim)))
    columns = {axes.find(axis) for axis in all_axes(anchor)[1:]}
    for key, var in declared.observations.items():
        same_dim = dim is None or next(iter(declared.dims(key)), None) in (None, dim)
        if reader.shape(var)[:1] == (n_rows,) and same_dim and axes.find((var, 0)) not in columns:
            axes.join(row, (var, 0))

    # With one more row of data, whatever grows is declared by the number of rows.
    longer = ShapeReader({var: reader.values[var] for var in reader.values if var.owner is None})
    resizer = Resizer(axes, row, longer)
    for var in declared.containers:
        longer.shapes[var] = tuple(
            length + (resizer.is_row((var, axis)) and var.type.shape[axis] is None)
            for axis, length in enumerate(reader.shape(var))
        )
    if dim in declared.dim_lengths:
        longer.values[declared.dim_lengths[dim]] = np.int64(n_rows + 1)
    for key, rv in declared.rvs.items():
        var = declared.values[key]
        longer.shapes[var] = longer.shape(rv)
        for axis, (before, after) in enumerate(zip(reader.shape(var), longer.shape(var))):
            if before != after:
                axes.join(row, (var, axis))
    return resizer, dim

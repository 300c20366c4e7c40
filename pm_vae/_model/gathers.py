"""The places where a model picks entries of an array by data, as `u[idx]` does."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.elemwise import DimShuffle

from pm_vae._base import compat
from pm_vae._graph.axes import Axes, Axis, data_inputs
from pm_vae._graph.interpret import PASS_THROUGH
from pm_vae._graph.walk import op_of, postorder
from pm_vae._model.declared import Container, Declared


@dataclass(eq=False)
class Gather:
    """`entry` stands between the brackets of `node`, and is `index` up to its dtype and shape."""

    node: Apply
    entry: Variable
    index: Variable
    # The axis that is picked from.
    source: Axis
    data: Container
    # Whether the joint density reads it, rather than only a Deterministic or a q.
    in_joint: bool

    @property
    def target(self) -> Axis:
        """The axis of the observations."""
        return self.index, 0

    def has_index_of(self, other: "Gather") -> bool:
        return self.index is other.index or np.array_equal(self.data.values, other.data.values)


def bare(entry: Variable) -> Variable:
    while isinstance(op_of(entry), (DimShuffle, ps.Cast, ps.Identity, *PASS_THROUGH)):
        entry = entry.owner.inputs[0]
    return entry


def _data_of(declared: Declared, index: Variable) -> Container | None:
    if index in declared.containers:
        return declared.containers[index]
    sources = [var for var in postorder([index], data_inputs) if var.owner is None]
    held = [var for var in sources if not isinstance(var, Constant)]
    if not all(var in declared.containers and var in declared.reader.values for var in held):
        return None
    # An index such as idx - 1 keeps the name of idx, since its new data has labels in any case.
    is_recoded = len(held) == 1 and declared.reader.shape(held[0]) == declared.reader.shape(index)
    name = declared.containers[held[0]].name if is_recoded else None
    return Container(name, declared.reader.value(index))


def gathers(declared: Declared, axes: Axes) -> Iterator[Gather]:
    """Each pick by a vector of data."""
    graphs = [*declared.rvs.values(), *declared.potentials.values(), *declared.densities.values()]
    joint = set(postorder(graphs, axes.parents))
    graphs += [
        *declared.deterministics.values(),
        *(x for xs in declared.extra.values() for x in xs),
    ]
    for var in postorder(graphs, axes.parents):
        if not isinstance(op_of(var), compat.GET_ITEM):
            continue
        entries = [x for x in compat.indices(var.owner) if x is not None]
        for axis, entry in enumerate(entries):
            is_array = isinstance(entry, Variable) and "int" in getattr(entry, "dtype", "")
            if not is_array or entry in axes.counters or getattr(bare(entry), "ndim", 0) != 1:
                continue
            data = _data_of(declared, bare(entry))
            if data is not None:
                source = (var.owner.inputs[0], axis)
                yield Gather(var.owner, entry, bare(entry), source, data, var in joint)

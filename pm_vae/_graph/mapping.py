"""Repeating a graph over a new first axis of some of its inputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op

from pm_vae._base.types import Storage
from pm_vae._graph.walk import leaves, substitute


class Map(Op):
    """An inner graph for each entry of the first `n_mapped` inputs. It has no gradient."""

    def __init__(self, inputs: list[Variable], outputs: list[Variable], n_mapped: int) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.n_mapped = n_mapped

    def make_node(self, *inputs: Variable) -> Apply:
        outputs = [pt.tensor(dtype=y.dtype, shape=(None, *y.type.shape)) for y in self.outputs]
        return Apply(self, inputs, outputs)

    @cached_property
    def _function(self) -> Callable[..., list[np.ndarray]]:
        return pytensor.function(self.inputs, self.outputs, mode="NUMBA")

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: Storage) -> None:
        mapped = inputs[: self.n_mapped]
        shared = inputs[self.n_mapped :]
        results = [self._function(*entries, *shared) for entries in zip(*mapped)]
        for cell, values in zip(storage, zip(*results)):
            cell[0] = np.stack(values)


def mapped(outputs: Sequence[Variable], stacks: Mapping[Variable, Variable]) -> list[Variable]:
    """`outputs` along a new first axis, with each key of `stacks` running through its value."""
    free = [var for var in leaves(outputs) if not isinstance(var, Constant)]
    varying = [var for var in free if var in stacks]
    if not varying:
        return [output[None] for output in outputs]
    shared = [var for var in free if var not in stacks]
    inner = {var: var.type() for var in (*varying, *shared)}
    op = Map(list(inner.values()), substitute(outputs, dict(inner)), len(varying))
    return op(*(stacks[var] for var in varying), *shared, return_list=True)

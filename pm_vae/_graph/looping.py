"""Repeating a step on some state until it says that it is done."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op

from pm_vae._base.types import Storage
from pm_vae._graph.walk import inputs_of, postorder, substitute


class Until(Op):
    """A loop that updates its first `n_state` inputs at most `limit` times. It has no gradient.

    The inner graph gives the next state, whose last entry says whether to stop.
    """

    def __init__(
        self, inputs: list[Variable], outputs: list[Variable], n_state: int, limit: int
    ) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.n_state = n_state
        self.limit = limit

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [var.type() for var in self.inputs[: self.n_state]])

    def run(
        self, step: Callable[..., Sequence[np.ndarray]], inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        state = list(inputs[: self.n_state])
        for _ in range(self.limit):
            if state[-1]:
                break
            state = list(step(*state, *inputs[self.n_state :]))
        return state

    @cached_property
    def _function(self) -> Callable[..., list[np.ndarray]]:
        return pytensor.function(self.inputs, self.outputs, mode="NUMBA", on_unused_input="ignore")

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: Storage) -> None:
        for cell, value in zip(storage, self.run(self._function, inputs)):
            cell[0] = np.array(value)


def until(
    start: Mapping[Variable, Variable], following: Sequence[Variable], limit: int
) -> list[Variable]:
    """The last state. The keys of `start` are its placeholders in `following`."""
    outputs = [old.type.filter_variable(new) for old, new in zip(start, following)]
    fixed = invariants(outputs, start)
    inner = {var: var.type() for var in fixed}
    op = Until([*start, *inner.values()], substitute(outputs, dict(inner)), len(start), limit)
    first = (var.type.filter_variable(value) for var, value in start.items())
    return op(*first, *fixed, return_list=True)


def invariants(outputs: Sequence[Variable], placeholders: Iterable[Variable]) -> list[Variable]:
    """What a loop reads and its placeholders do not reach, which is computed once, outside."""
    changing = set(placeholders)
    for var in postorder(outputs):
        if changing.intersection(inputs_of(var)):
            changing.add(var)
    body = postorder(outputs, lambda var: inputs_of(var) if _is_inner(var, changing) else ())
    return [v for v in body if not (_is_inner(v, changing) or isinstance(v, Constant))]


def _is_inner(var: Variable, changing: set[Variable]) -> bool:
    """Whether a variable is computed in the loop. A slice is, since only arrays are passed in."""
    return var in changing or (var.owner is not None and not hasattr(var.type, "dtype"))

"""Rebuilding a model's graphs with another number of steps along their axis of time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.timeseries import AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ARange, Join
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from pm_vae._base import compat
from pm_vae._graph import scan
from pm_vae._graph.axes import Axis
from pm_vae._graph.resize import Resizer
from pm_vae._graph.walk import op_of

# Which input of these is their number of steps.
_COUNTS = {AutoRegressiveRV: 3, RandomWalkRV: 2, EulerMaruyamaRV: 1, Scan: 0}
# Two events at some distance are no sign of a season.
_FEWEST_PERIODS = 3


class Unstretchable(ValueError):
    """A graph holds for its own number of steps alone."""


def continued(values: np.ndarray, axis: int, length: int) -> np.ndarray:
    """An array cut short, or carried on if it counts in even steps or repeats itself."""
    trace, count = np.moveaxis(values, axis, 0), values.shape[axis]
    if length <= count:
        return values.take(np.arange(length), axis)
    for period in range(1, count // _FEWEST_PERIODS + 1):
        if np.allclose(trace[period:], trace[:-period]):
            return values.take(np.arange(length) % period, axis)
    if count < 3 or not np.allclose(np.diff(trace, 2, axis=0), 0):
        raise Unstretchable(f"it holds an array with an entry for each of its {count} steps")
    found = trace[0] + np.multiply.outer(np.arange(length), trace[1] - trace[0])
    return np.moveaxis(found, 0, axis).astype(values.dtype)


class Time:
    """The axes that count steps. Those of lagged values are a few steps shorter or longer."""

    def __init__(self, resizer: Resizer, seeds: Sequence[Axis]) -> None:
        self.resizer, self.axes = resizer, resizer.axes
        self.n_steps = self.axes.length(seeds[0])
        self._roots = set(map(self.axes.find, seeds))
        count = 0
        while count < len(self._roots):
            count = len(self._roots)
            for node in list(self.axes.mixed):
                self._roots.update(map(self.axes.find, self._reached(node)))

    def __contains__(self, axis: Axis) -> bool:
        return self.axes.find(axis) in self._roots and not self.resizer.is_row(axis)

    def axes_of(self, var: Variable) -> list[int]:
        return [axis for axis in range(getattr(var.type, "ndim", 0)) if (var, axis) in self]

    def is_folded(self, axis: Axis) -> bool:
        """Whether an axis has an entry for each step of each row, as inside a matrix product."""
        return self.resizer.is_row(axis) and self.resizer.multiple(axis)[0] % self.n_steps == 0

    def _unfolded(self, folded: Variable, other: Variable) -> Iterator[Axis]:
        if folded.ndim and self.is_folded((folded, 0)):
            shape, total = self.axes.reader.shape(other), self.axes.length((folded, 0))
            parts = [i for i in range(1, other.ndim) if math.prod(shape[: i + 1]) <= total]
            candidates = [(other, i) for i in parts if shape[i] == self.n_steps]
            if not any(axis in self for axis in candidates):
                yield from candidates[:1]

    def _reached(self, node: Apply) -> Iterator[Axis]:
        """The axes that a node makes count steps, though they differ in length or are mixed."""
        op, out = node.op, node.outputs[0]
        if isinstance(op, Reshape):
            yield from self._unfolded(node.inputs[0], out)
            yield from self._unfolded(out, node.inputs[0])
        elif isinstance(op, Scan):
            axes = [(x, 0) for x in (*scan.parts(op, node.inputs).sequences, out)]
            yield from axes if any(axis in self for axis in axes) else ()
        elif isinstance(op, RandomWalkRV) and self.axes_of(out):
            yield node.inputs[1], 0
        elif isinstance(op, Subtensor | IncSubtensor | Join):
            parts = compat.axis_and_operands(node)[1] if isinstance(op, Join) else node.inputs[:2]
            parts = [x for x in (*parts, out) if getattr(x, "ndim", None) == out.ndim]
            for i in range(out.ndim):
                longest = max(self.axes.length((x, i)) for x in parts)
                axes = [(x, i) for x in parts if 2 * self.axes.length((x, i)) > longest]
                yield from axes if any(axis in self for axis in axes) else ()

    def lag(self, variables: Sequence[Variable]) -> int:
        """The most by which the steps of any of these differ in number from the series'."""
        axes = [(var, axis) for var in variables for axis in self.axes_of(var)]
        return max((abs(self.axes.length(axis) - self.n_steps) for axis in axes), default=0)


class Stretcher(Resizer):
    """A resizer whose graphs have `n_steps` steps."""

    def __init__(self, time: Time, n_steps: int) -> None:
        like = time.resizer
        super().__init__(like.axes, like.lengths, like.longer)
        self.time, self.n_steps, self._more = time, n_steps, n_steps - time.n_steps

    def lengths_of(self, var: Variable) -> tuple[int, ...]:
        found = list(self.reader.shape(var))
        for axis, length in enumerate(found):
            if (var, axis) in self.time:
                found[axis] += self._more
            elif self.time.is_folded((var, axis)):
                found[axis] = length // self.time.n_steps * self.n_steps
        return tuple(found)

    def array_for(self, var: Variable, values: np.ndarray) -> np.ndarray:
        for axis in self.time.axes_of(var):
            values = continued(np.asarray(values), axis, self.lengths_of(var)[axis])
        return values

    def _is_constant(self, var: Variable) -> bool:
        # A function of the steps is computed again, since its values could not be carried on.
        is_derived = var.owner and self.time.axes_of(var) and not isinstance(op_of(var), ARange)
        return not is_derived and super()._is_constant(var)

    def _constant(self, var: Variable) -> Variable:
        if not self.time.axes_of(var):
            return super()._constant(var)
        return pt.constant(self.array_for(var, np.array(self.reader.value(var), var.dtype)))

    def _rebuild(self, node: Apply) -> Sequence[Variable]:
        if isinstance(node.op, Subtensor | IncSubtensor) and self.time.axes_of(node.inputs[0]):
            return [self._indexed(node)]
        return super()._rebuild(node)

    def _inputs(self, node: Apply) -> list[Variable]:
        inputs = super()._inputs(node)
        position = next((i for kind, i in _COUNTS.items() if isinstance(node.op, kind)), None)
        if position is not None and any(map(self.time.axes_of, node.outputs)):
            count = self.reader.value(node.inputs[position])
            inputs[position] = pt.constant(np.asarray(count + self._more, inputs[position].dtype))
        return inputs

    def _indexed(self, node: Apply) -> Variable:
        """A run of most of the steps ends as far from the last one as it did."""

        def new(index: Variable | None) -> Variable | None:
            return self.memo.get(index, index) if isinstance(index, Variable) else index

        source, entries = node.inputs[0], []
        for axis, entry in enumerate(compat.indices(node)):
            if not isinstance(entry, slice):
                entries.append(new(entry))
                continue
            start, stop, step = new(entry.start), new(entry.stop), new(entry.step)
            end = int(stop.data) if stop is not None and isinstance(stop, Constant) else 0
            if (source, axis) in self.time and 2 * end > self.axes.length((source, axis)):
                stop = end + self._more
            entries.append(slice(start, stop, step))
        part = self.memo[source][tuple(entries)]
        if isinstance(node.op, Subtensor):
            return part
        change = pt.set_subtensor if node.op.set_instead_of_inc else pt.inc_subtensor
        return change(part, self.memo[node.inputs[1]])

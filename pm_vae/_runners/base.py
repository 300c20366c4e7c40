"""What a runner is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._base.types import Array
from pm_vae._graph.precision import Precision

Function = Callable[[Sequence[object]], list[Any]]


class Uncompilable(ValueError):
    """A runner has no translation for a graph."""


@dataclass
class StepGraph:
    state: list[Variable]
    new_state: list[Variable]
    statistics: Variable
    # Inputs that differ from step to step, and for those with rows, their axis.
    feed: list[Variable]
    row_axes: dict[Variable, int]
    # Shared variables that the user may change during the fit, such as a learning rate.
    live: list[Variable]


class Loop(ABC):
    """Runs steps from a block of feed, each of whose arrays has one entry per step."""

    def stage(self, block: list[np.ndarray]) -> list[Array]:
        """Move a block to where the steps run."""
        return list(block)

    @abstractmethod
    def __call__(
        self, state: Sequence[ArrayLike], block: Sequence[Array], start: int, stop: int
    ) -> tuple[list[Any], np.ndarray, bool]:
        """The new state, each step's statistics, and whether the state is finite.

        The old state stays valid until the next call, so that steps can be taken back.
        """


class Runner(ABC):
    dtype: np.dtype
    precision = Precision.DOUBLE
    n_devices = 1
    process_index = 0
    n_processes = 1

    def own_places(self, padded_size: int) -> np.ndarray:
        """The positions in a batch that this process supplies."""
        return np.arange(padded_size)

    def alone(self) -> "Runner":
        """A runner like this one, on one device."""
        return self

    def at(self, precision: Precision) -> "Runner":
        """A runner like this one, with at least that precision."""
        return self

    def gather(self, values: np.ndarray) -> np.ndarray:
        """`values` from every process, along a new first axis."""
        return values[None]

    def agreed(self, values: np.ndarray) -> np.ndarray:
        """The first process's `values`, of 64 bits each. They travel in halves, which JAX keeps."""
        halves = self.gather(np.ascontiguousarray(values).view("uint32"))[0]
        return np.ascontiguousarray(halves).view(values.dtype)

    def can_loop(self, graph: StepGraph) -> bool:
        """Whether several steps in one call are faster than one."""
        return True

    def place(self, values: Sequence[ArrayLike]) -> list[Any]:
        """Arrays in the form in which compiled functions take them fastest."""
        return [np.array(value, self.dtype) for value in values]

    @abstractmethod
    def function(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Function: ...

    @abstractmethod
    def loop(self, graph: StepGraph) -> Loop: ...

"""The Numba runner: float64, one step at a time, for any Op that PyTensor can run."""

import warnings
from collections.abc import Sequence
from typing import Any, final

import numpy as np
import pytensor
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._base.types import Array
from pm_vae._graph.walk import substitute
from pm_vae._runners.base import Function, Loop, Runner, StepGraph
from pm_vae._runners.interrupts import raise_if_pressed


@final
class NumbaRunner(Runner):
    dtype = np.dtype("float64")

    def function(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Function:
        plain = {var: var.type() for var in inputs}
        with warnings.catch_warnings():
            # Running such Ops in Python is what this runner is for.
            warnings.filterwarnings("ignore", "Numba will use object mode")
            compiled = pytensor.function(
                list(plain.values()),
                substitute(outputs, dict(plain)),
                mode="NUMBA",
                on_unused_input="ignore",
            )

        def call(values: Sequence[object]) -> list[np.ndarray]:
            raise_if_pressed()
            try:
                return compiled(*(np.asarray(x, var.dtype) for x, var in zip(values, inputs)))
            except SystemError as error:
                # Numba wraps a Ctrl-C that arrives while its code runs.
                cause: BaseException | None = error
                while cause is not None and not isinstance(cause, KeyboardInterrupt):
                    cause = cause.__cause__
                raise cause or error from None

        return call

    def loop(self, graph: StepGraph) -> Loop:
        inputs = [*graph.state, *graph.feed, *graph.live]
        return _Loop(graph, self.function(inputs, [*graph.new_state, graph.statistics]))


class _Loop(Loop):
    def __init__(self, graph: StepGraph, step: Function) -> None:
        self.graph = graph
        self.step = step

    def __call__(
        self, state: Sequence[ArrayLike], block: Sequence[Array], start: int, stop: int
    ) -> tuple[list[Array], np.ndarray, bool]:
        live = [var.get_value() for var in self.graph.live]
        statistics = []
        current: list[Any] = list(state)
        for i in range(start, stop):
            *current, found = self.step([*current, *(values[i] for values in block), *live])
            statistics.append(found)
        is_finite = all(np.isfinite(value).all() for value in current)
        return current, np.array(statistics), is_finite

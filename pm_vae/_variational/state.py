"""What a fit has learned so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Slot(NamedTuple):
    """The name of one of the optimizer's arrays, such as a weight's first moment."""

    # None for an array that serves all weights, such as a step counter.
    parameter: str | None
    number: int


@dataclass(frozen=True, eq=False)
class TrainState:
    """A step count and the arrays after it. They change together, so Ctrl-C cannot part them."""

    step: int
    weights: Mapping[str, ArrayLike]
    # Empty until the optimizer has taken a step.
    optimizer: Mapping[Slot, ArrayLike] = field(default_factory=dict)

    def on_host(self) -> "TrainState":
        """A copy in NumPy arrays."""
        weights = {name: np.array(x) for name, x in self.weights.items()}
        return TrainState(self.step, weights, {s: np.array(x) for s, x in self.optimizer.items()})


@dataclass(frozen=True)
class EarlyStopping:
    """The best state on the validation rows, and whether the fit has ended before its last step."""

    best: TrainState | None = None
    best_score: float = -math.inf
    # Validations since the best one.
    waited: int = 0
    stopped: bool = False

    def after(self, state: TrainState, score: float, patience: int) -> "EarlyStopping":
        if math.isfinite(score) and score > self.best_score:
            return EarlyStopping(state.on_host(), score)
        waited = self.waited + (self.best is not None)
        return replace(self, waited=waited, stopped=waited >= patience)

    def kept(self, state: TrainState) -> TrainState:
        """The best arrays, at the step count of `state`."""
        return state if self.best is None else replace(self.best, step=state.step)

"""What a fit has learned so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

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

    def lasting(self) -> "TrainState":
        """A state that further steps leave as it is. JAX's arrays never change, unlike NumPy's."""
        is_on_host = any(isinstance(x, np.ndarray) for x in self.weights.values())
        return self.on_host() if is_on_host else self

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


Stage = Literal["starting", "trying", "holding", "cooling", "done"]


@dataclass(frozen=True, eq=False)
class Course:
    """Where a fit stands that finds its own length."""

    stage: Stage
    # The step from which the age of the present weights counts, and that of the next decision.
    origin: int
    due: int
    # What each of a mixture's starts is made from.
    base: TrainState | None = None
    # The score of each start so far, and then of each look at the held-out rows, by its step.
    scores: Mapping[int, float] = field(default_factory=dict)
    best: TrainState | None = None
    # Without held-out rows: the mean loss and the global values at each recent look.
    path: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    # Why the fit stopped holding its rate, and whether that was only a limit on its steps.
    reason: str = ""
    is_cut_short: bool = False

    @property
    def is_open(self) -> bool:
        """Whether the fit's length is still unknown."""
        return self.stage not in ("cooling", "done")


@dataclass(frozen=True, eq=False)
class Recovery:
    """What a fit goes back to if it diverges, and what it has changed so far to go on."""

    # The state at the last check.
    good: TrainState | None = None
    # The first step of each run that was undone, and the one after its last.
    undone: tuple[tuple[int, int], ...] = ()
    needs_float64: bool = False

    @property
    def damping(self) -> float:
        """The rate is halved after each run that was undone."""
        return 0.5 ** len(self.undone)

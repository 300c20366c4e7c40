"""The options that decide a fit's result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pm_vae._training.objectives import Objective


@dataclass(frozen=True)
class Settings:
    objective: Objective
    # None is the default optimizer.
    optimizer: Callable[..., Any] | None
    batch_size: int
    seed: int
    backend: str
    dtype: str
    global_guide: str
    total_grad_norm_constraint: float | None
    patience: int | None
    # The share of the rows that is held out, where validation is given that way.
    validation_share: float | None

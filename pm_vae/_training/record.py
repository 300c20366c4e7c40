"""All that changes while a fit trains. Saving this is what lets a fit resume."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pm_vae._training.optimizer import Cycle


class Position(NamedTuple):
    """A step count and the arrays after it: the parameters, then the optimizer's variables.

    They change in one assignment, so that an interrupt cannot part them.
    """

    step: int
    state: list[Any]


@dataclass
class Record:
    position: Position
    cycle: Cycle = field(default_factory=lambda: Cycle(0, 0))
    # The statistics of each step, per row, with NaN for skipped steps and room for later ones.
    names: list[str] = field(default_factory=list)
    table: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    validation: dict[int, float] = field(default_factory=dict)
    best: Position | None = None
    stopped_early: bool = False

    @property
    def step(self) -> int:
        return self.position.step

    def statistics(self) -> dict[str, np.ndarray]:
        return dict(zip(self.names, self.table[: self.step].T))

    def trace(self) -> xr.Dataset:
        statistics, zeros = self.statistics(), np.zeros(self.step)
        kls = {name: x.copy() for name, x in statistics.items() if name.startswith("kl_")}
        parts = [x for name, x in statistics.items() if name.startswith(("logp_", "global_logp_"))]
        likelihood = sum(parts, zeros)
        terms = {"elbo": likelihood - sum(kls.values()), "expected_log_likelihood": likelihood}
        variables = {name: ("step", values) for name, values in (terms | kls).items()}
        trace = xr.Dataset(variables, {"step": np.arange(1, self.step + 1)})
        if self.validation:
            trace.coords["validation_step"] = list(self.validation)
            trace["validation_elbo"] = ("validation_step", list(self.validation.values()))
        return trace

    @property
    def skipped(self) -> np.ndarray:
        return np.flatnonzero(np.isnan(self.table[: self.step, :1]))

    def reserve(self, names: list[str], stop: int) -> None:
        table = np.full((max(stop, self.step), len(names)), np.nan)
        # By name, since PyMC versions may order a model's variables differently.
        for name, values in self.statistics().items():
            table[: self.step, names.index(name)] = values
        self.names, self.table = names, table

"""The statistics of each step, and the score of each validation."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr


class Statistic(NamedTuple):
    kind: Literal["loss", "likelihood", "global_likelihood", "kl"]
    # The variable or potential whose term it is.
    name: str = ""


LOSS = Statistic("loss")


class Series:
    """A sequence of numbers that grows at its end, in constant time on average."""

    def __init__(self, values: np.ndarray) -> None:
        self._room = self.values = np.array(values, "float64")

    def write(self, start: int, values: np.ndarray) -> None:
        """Put `values` from position `start` on, and drop whatever came after."""
        stop = start + len(values)
        if stop > len(self._room):
            self._room = np.concatenate([self._room[:start], np.empty(stop + stop - start)])
        self._room[start:stop] = values
        self.values = self._room[:stop]


class History:
    """Statistics are per row, and NaN for a skipped step."""

    def __init__(
        self, statistics: Mapping[Statistic, np.ndarray], validation: Mapping[int, float]
    ) -> None:
        self._series = {key: Series(x) for key, x in {LOSS: np.zeros(0), **statistics}.items()}
        self.validation = dict(validation)

    @property
    def statistics(self) -> dict[Statistic, np.ndarray]:
        return {key: series.values for key, series in self._series.items()}

    @property
    def loss(self) -> np.ndarray:
        return self._series[LOSS].values

    @property
    def skipped(self) -> np.ndarray:
        return np.flatnonzero(np.isnan(self.loss))

    def write(self, start: int, columns: Sequence[Statistic], table: np.ndarray) -> None:
        for key, values in zip(columns, table.T):
            if key not in self._series:
                self._series[key] = Series(np.full(start, np.nan))
            self._series[key].write(start, values)

    def truncate(self, step: int) -> None:
        for series in self._series.values():
            series.write(step, np.zeros(0))

    def _sum(self, is_kl: bool, steps: slice) -> np.ndarray:
        terms = (
            series.values[steps]
            for key, series in self._series.items()
            if key != LOSS and (key.kind == "kl") == is_kl
        )
        return sum(terms, np.zeros(len(self.loss[steps])))

    def elbo(self, steps: slice = slice(None)) -> np.ndarray:
        return self._sum(False, steps) - self._sum(True, steps)

    def kl(self, names: Collection[str], steps: slice) -> np.ndarray:
        """The sum of the KL terms of those variables."""
        terms = (self._series[Statistic("kl", name)].values[steps] for name in names)
        return sum(terms, np.zeros(len(self.loss[steps])))

    def trace(self) -> xr.Dataset:
        statistics = self.statistics
        kls = {f"kl_{key.name}": x.copy() for key, x in statistics.items() if key.kind == "kl"}
        terms = {"elbo": self.elbo(), "expected_log_likelihood": self._sum(False, slice(None))}
        variables = {name: ("step", values) for name, values in (terms | kls).items()}
        trace = xr.Dataset(variables, {"step": np.arange(1, len(self.loss) + 1)})
        if self.validation:
            trace.coords["validation_step"] = list(self.validation)
            trace["validation_elbo"] = ("validation_step", list(self.validation.values()))
        return trace

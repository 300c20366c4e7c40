"""What any way of integrating out the local variables is given, and what it must do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from pm_vae._base.cache import Cache
from pm_vae._data.rows import Rows
from pm_vae._graph.precision import Precision
from pm_vae._integrate.solutions import RowModes, Solutions
from pm_vae._model.structure import Site
from pm_vae._problem.layout import Layout
from pm_vae._problem.problem import Problem
from pm_vae._runners.base import Runner

# Each local variable by (row, draw), for a few of the draws.
LocalDraws = dict[Site, np.ndarray]
# For each chunk of rows, its draws, a few at a time.
DrawsByChunk = Iterator[tuple[slice, Iterator[LocalDraws]]]


@dataclass(frozen=True, eq=False)
class Integral:
    """The local variables of some rows of a problem, as a function of the values in `layout`."""

    problem: Problem
    rows: Rows
    layout: Layout
    runner: Runner
    seed: int
    # Where the search for each row's posterior begins.
    start: Solutions
    # Kernels that can serve again for other rows of the problem.
    kernels: Cache = field(default_factory=Cache)
    # None until they have been searched for.
    modes: RowModes | None = None

    @property
    def n_cases(self) -> int:
        return self.start.mean.shape[1]

    @property
    def exact_runner(self) -> Runner:
        """Differences of log densities between global values need float64."""
        return self.runner.alone().at(Precision.DOUBLE)


class Evaluation(NamedTuple):
    # The log posterior density, which is -inf where it is not finite.
    value: float
    gradient: np.ndarray
    # Each row's log-likelihood.
    rows: np.ndarray


class Spread(NamedTuple):
    """The mean of the global values' posterior, and a Cholesky factor of its covariance."""

    mean: np.ndarray
    chol: np.ndarray


class Integrator(Protocol):
    """The log posterior of the global values, and draws of the local variables given them."""

    @property
    def work(self) -> int:
        """About how many numbers one evaluation computes."""

    @property
    def n_points(self) -> int:
        """At how many points each row's density is evaluated."""

    @property
    def is_exact(self) -> bool:
        """Whether `log_marginal` has no Monte Carlo error."""

    def log_marginal(
        self,
        theta: np.ndarray,
        gradient: bool = True,
        variant: int = 0,
        most_rows: float = math.inf,
    ) -> Evaluation:
        """Each `variant` has other random numbers. About `most_rows` rows may stand for all."""

    def draw(self, thetas: np.ndarray, spread: Spread) -> DrawsByChunk:
        """One draw of the local variables for each of `thetas`, which come from that `spread`."""

    def suited_to(self, theta: np.ndarray) -> "Integrator":
        """The cheapest integrator of this kind that is right at `theta`, which may be this one."""

    def finer(self, excess: float) -> "Integrator | None":
        """One whose error is smaller by about that factor, unless none is affordable."""

    def with_row_modes(self, theta: np.ndarray) -> "Integrator":
        """One that weighs all the modes that each row has at `theta`, which may be this one."""

    def row_modes(self) -> RowModes | None:
        """The rows with several modes, if they have been searched for."""

    def doubts(self, theta: np.ndarray) -> list[str]:
        """A warning for each check of the rows that fails at `theta`."""

    def restart(self) -> None:
        """Forget the rows' solutions, since a search for a mode begins elsewhere."""

    def settle(self) -> None:
        """Keep the rows' solutions from now on, so that `log_marginal` no longer changes."""

    def solutions(self) -> Solutions:
        """The rows' solutions at the best global values so far."""

"""The integrator for rows of which some have several modes. Those rows get a lattice in each."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from pm_vae._integrate import chains
from pm_vae._integrate.protocol import DrawsByChunk, Evaluation, Spread
from pm_vae._integrate.solutions import RowModes, Solutions

if TYPE_CHECKING:
    from pm_vae._integrate.lattice import Lattice


@dataclass(frozen=True, eq=False)
class Modal:
    """An `Integrator`. `plain` has all the rows but counts none of `rows`, which `several` has."""

    plain: "Lattice"
    several: "Lattice"
    rows: np.ndarray
    is_exact = False

    @property
    def work(self) -> int:
        return self.plain.work + self.several.work

    @property
    def n_points(self) -> int:
        return max(self.plain.n_points, self.several.n_points)

    def log_marginal(
        self,
        theta: np.ndarray,
        gradient: bool = True,
        variant: int = 0,
        most_rows: float = math.inf,
    ) -> Evaluation:
        plain, several = (
            x.log_marginal(theta, gradient, variant) for x in (self.plain, self.several)
        )
        plain.rows[self.rows] = several.rows
        return Evaluation(
            plain.value + several.value, plain.gradient + several.gradient, plain.rows
        )

    def draw(self, thetas: np.ndarray, spread: Spread) -> DrawsByChunk:
        own = chains.draw_all(
            replace(self.several.integral, start=self.several.solutions()), thetas
        )
        for rows, steps in self.plain.draw(thetas, spread):
            parts = list(steps)
            found = {site: np.concatenate([x[site] for x in parts], axis=1) for site in own}
            is_here = (rows.start <= self.rows) & (self.rows < rows.stop)
            for site, draws in own.items():
                found[site][self.rows[is_here] - rows.start] = draws[is_here]
            yield rows, iter([found])

    def suited_to(self, theta: np.ndarray) -> "Modal":
        return self

    def finer(self, excess: float) -> "Modal | None":
        plain = None if self.plain.is_exact else self.plain.finer(excess)
        several = self.several.finer(excess)
        if not (plain or several):
            return None
        return Modal(plain or self.plain, several or self.several, self.rows)

    def with_row_modes(self, theta: np.ndarray) -> "Modal":
        return self

    def row_modes(self) -> RowModes:
        return RowModes(self.rows, self.several.solutions())

    def doubts(self, theta: np.ndarray) -> list[str]:
        return self.plain.doubts(theta) + self.several.doubts(theta)

    def restart(self) -> None:
        self.plain.restart()
        self.several.restart()

    def settle(self) -> None:
        self.plain.settle()
        self.several.settle()

    def solutions(self) -> Solutions:
        return self.plain.solutions()

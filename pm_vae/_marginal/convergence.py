"""Whether chains have converged, by ArviZ's own measures and PyMC's limits."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import arviz as az
import numpy as np

from pm_vae._marginal.calibration import Calibration


@dataclass(frozen=True)
class Limits:
    """What chains must pass.

    Attributes
    ----------
    r_hat, size_per_chain
        PyMC warns above this R-hat, below so many effective draws, and of any divergence.
    good_share
        Chains run on until this share of their draws is effective, in the bulk and in the tails.
    margin
        Chains that fall short are lengthened by this factor more than they seem to need.
    lost_r_hat
        Chains that disagree by more lie in different modes, and would not meet if they ran on.
    fewest_draws
        A shorter chain could not be judged, so it is run this long and then thinned.
    examined
        Ranks are slow to compute. They are taken for so many values by each of three quick signs.
    """

    r_hat: float = 1.01
    size_per_chain: int = 100
    good_share: float = 0.25
    margin: float = 1.3
    lost_r_hat: float = 1.3
    fewest_draws: int = 500
    examined: int = 15


LIMITS = Limits()
# Numbers that are screened at once.
_NUMBERS_AT_ONCE = 2**20


class Convergence(NamedTuple):
    # The least effective size, in the bulk or the tails, and the largest R-hat.
    effective_size: float
    r_hat: float
    divergences: int
    # The variable that mixes worst.
    worst: str
    n_chains: int
    n_draws: int

    @property
    def shortfall(self) -> float:
        """About how many times as long the chains must be. Up to 1 they are long enough."""
        size = self.n_chains * max(LIMITS.size_per_chain, LIMITS.good_share * self.n_draws)
        return max(size / self.effective_size, (self.r_hat - 1) / (LIMITS.r_hat - 1))

    @property
    def is_good(self) -> bool:
        return self.shortfall <= 1 and not self.divergences

    @property
    def thinning(self) -> float:
        """How many steps a further run should take for each that this one has kept."""
        return 1 if self.shortfall <= 1 else LIMITS.margin * self.shortfall

    @property
    def is_lost(self) -> bool:
        return self.r_hat > LIMITS.lost_r_hat

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.r_hat > LIMITS.r_hat or self.effective_size < LIMITS.size_per_chain * self.n_chains:
            found.append(
                f"The chains have not converged for {self.worst!r}: R-hat is {self.r_hat:.3f} and "
                f"the effective size {self.effective_size:.0f}. See that the model is identified "
                "and has one mode, or ask for more draws."
            )
        if self.divergences:
            found.append(
                f"The chains diverged {self.divergences:,} times, so the posterior may be off. "
                "Write effects in the non-centred form, and take any jump or hard bound out of the "
                "density."
            )
        return found

    def calibration(self, method: str, evidence: tuple[float, float]) -> Calibration:
        """`evidence` is the log marginal likelihood, with its error."""
        return Calibration(
            method,
            self.warnings,
            *evidence,
            effective_size=self.effective_size,
            r_hat=self.r_hat,
            divergences=self.divergences,
        )


def _disagreement(x: np.ndarray) -> np.ndarray:
    """The variance between the halves of the chains, as a share of all the variance."""
    half = x.shape[1] // 2
    means = np.concatenate([x[:, :half].mean(axis=1), x[:, half:].mean(axis=1)])
    return means.var(axis=0) / (x.var(axis=(0, 1)) + 1e-300)


def _signs(draws: np.ndarray) -> np.ndarray:
    """By (sign, value): how the chains differ in level and in spread, and how slowly they move."""
    centred = draws - draws.mean(axis=(0, 1))
    distances = np.abs(centred)
    lags = [np.diff(x, axis=1).var(axis=(0, 1)) for x in (centred, distances)]
    spreads = [x.var(axis=(0, 1)) + 1e-300 for x in (centred, distances)]
    slowness = -np.min(np.divide(lags, spreads), axis=0)
    signs = np.array([_disagreement(centred), _disagreement(distances), slowness])
    # A value that is fixed by construction, as a correlation matrix's diagonal is, says nothing.
    is_fixed = spreads[0] <= 1e-24 * draws[0, 0] ** 2 + 1e-299
    return np.where(is_fixed, -np.inf, signs)


def convergence(draws: Mapping[str, np.ndarray], divergences: int) -> Convergence:
    """Judge the free variables' draws, each by (chain, draw, ...)."""
    signs, places = [], []
    for name, values in draws.items():
        flat = values.reshape(*values.shape[:2], -1)
        n_chains, n_draws, size = flat.shape
        step = max(1, _NUMBERS_AT_ONCE // (n_chains * n_draws))
        signs += [_signs(flat[..., i : i + step].astype("float64")) for i in range(0, size, step)]
        places += [(name, flat, i) for i in range(size)]
    every = np.concatenate(signs, axis=1)
    suspects = np.unique(np.argsort(-every, axis=1)[:, : LIMITS.examined])
    suspects = suspects[np.isfinite(every[0, suspects])]
    if not len(suspects):
        return Convergence(1.0, math.inf, divergences, places[0][0], n_chains, n_draws)

    columns = [flat[..., i].astype("float64") for _, flat, i in map(places.__getitem__, suspects)]
    with warnings.catch_warnings(action="ignore"):
        bulk = [az.ess(x) for x in columns]
        tails = [az.ess(x, method="tail", prob=(0.05, 0.95)) for x in columns]
        r_hats = np.array([az.rhat(x) for x in columns], float)
    sizes = np.fmin(np.array(bulk, float), np.array(tails, float))
    worst = places[suspects[np.nanargmin(sizes)]][0]
    size, r_hat = float(np.nanmin(sizes)), float(np.nanmax(r_hats))
    return Convergence(size, r_hat, divergences, worst, n_chains, n_draws)

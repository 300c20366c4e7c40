"""The outcome of `calibrate`."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, final

import numpy as np

METHODS = {
    "mode": "by the mode and curvature of the marginal likelihood",
    "gaussian": "by a Gaussian, which the importance weights confirm",
    "reweighted": "by Pareto-smoothed reweighting",
    "nuts": "by NUTS on the global variables",
    "rows": "row by row, with a solved Gaussian or annealing where q's weights fail",
    "sparse": "by one sparse Gaussian, which is exact given the reweighted scales",
    "moves": "by Markov moves around one sparse Gaussian",
    "nutpie": "by nutpie, on the model as it is written",
    "pymc": "by PyMC's own samplers, on the model as it is written",
}


@final
@dataclass(frozen=True, repr=False, eq=False)
class Calibration:
    """How `AmortizedApproximation.calibrate` found its posterior, and what its checks say.

    A figure that does not apply to the method is NaN.

    Attributes
    ----------
    method : {"mode", "gaussian", "reweighted", "nuts", "rows", "sparse", "moves", "nutpie", "pymc"}
        The rung of the ladder that gave the answer.
    warnings : list of str
        The checks that failed, each with what to do.
    log_marginal_likelihood, log_marginal_likelihood_error : float
        Of the training rows, at the point estimates, and its Monte Carlo standard error.
    standard_errors : dict
        Of each `param`, on its own scale. NaN for an entry on a boundary, or not identified.
    draws_per_row : int
        The points with which each row's local variables are integrated out.
    row_error : float
        The most that their noise moves a global mean, in posterior standard deviations.
    pareto_k : float
        Of the importance weights of the global variables.
    effective_size : float
        Of the global draws. For chains, the least effective size in the bulk or the tails.
    r_hat : float
        The largest, for chains.
    divergences : int
    fixed_weights : int
        How many network weights stayed as they were fitted, with no uncertainty.
    """

    method: str
    warnings: list[str] = field(default_factory=list)
    log_marginal_likelihood: float = math.nan
    log_marginal_likelihood_error: float = math.nan
    standard_errors: dict[str, np.ndarray] = field(default_factory=dict)
    draws_per_row: int = 1
    row_error: float = 0.0
    pareto_k: float = math.nan
    effective_size: float = math.nan
    r_hat: float = math.nan
    divergences: int = 0
    fixed_weights: int = 0

    def __repr__(self) -> str:
        return "\n".join(textwrap.fill(x, 88) for x in lines(self) + self.warnings)


class GlobalDraws(NamedTuple):
    """Draws of the global variables by (draw, value), and what their method's checks say."""

    draws: np.ndarray
    checks: Calibration
    # If they are chains, laid end to end: the sampler's statistics, each by (chain, draw).
    statistics: Mapping[str, np.ndarray] = {}


def lines(found: Calibration) -> list[str]:
    checks = {"Pareto k": found.pareto_k, "R-hat": found.r_hat}
    parts = [f"{name} {x:.2f}" for name, x in checks.items() if math.isfinite(x)]
    if math.isfinite(found.r_hat):
        parts.append(f"{found.divergences} divergences")
    if math.isfinite(found.effective_size):
        parts.append(f"effective size {found.effective_size:,.0f}")
    if found.draws_per_row > 1:
        parts.append(f"{found.draws_per_row:,} points for each row")
    text = [f"Calibrated {METHODS[found.method]}"]
    if parts:
        text[0] += f": {', '.join(parts)}"
    total = found.log_marginal_likelihood
    if math.isfinite(total):
        error = found.log_marginal_likelihood_error
        text.append(f"Log marginal likelihood: {total:,.2f} ± {error:.2f}")
    if found.fixed_weights:
        text.append(f"{found.fixed_weights:,} network weights stay fixed, with no uncertainty")
    return text

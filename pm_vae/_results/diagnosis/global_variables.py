"""How far the global variables' q is from their posterior, with the local ones integrated out."""

from dataclasses import dataclass

import numpy as np

from pm_vae._integrate.lattice import work_per_row
from pm_vae._marginal.method import obstacle, stages
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.run import Run
from pm_vae._marginal.search import Search
from pm_vae._problem.layout import Layout
from pm_vae._results import symbolic
from pm_vae._results.integrals import integral_of, trained_covariance
from pm_vae._variational.fit import Fit


@dataclass(frozen=True)
class Limits:
    """When q counts as off, and what the check may cost.

    Attributes
    ----------
    shift, ratio
        By how many posterior sds a mean may be off, and by what factor an sd.
    draws
        Effective draws of the posterior, enough to tell such errors from noise.
    work, work_for_nuts
        Numbers in all the evaluations that a check may take, and in one where NUTS may be run.
    """

    shift: float = 0.5
    ratio: float = 1.5
    draws: int = 300
    work: int = 2**32
    work_for_nuts: int = 2**15


LIMITS = Limits()


def _reference(fit: Fit, layout: Layout, seed: int) -> np.ndarray | str:
    """Draws of the marginal posterior, or why there are none."""
    problem = fit.problem
    if fit.split is None:
        return "the fit was loaded without its rows"
    if why := obstacle(problem, layout):
        return why
    work, n_evaluations = fit.n_train * work_per_row(problem), 100 + 3 * layout.size
    if work * n_evaluations > LIMITS.work:
        return "that would take long for so many rows"
    rows, skips_nuts = problem.train_rows("be checked"), work > LIMITS.work_for_nuts
    run = Run(LIMITS.draws, chains=2, wanted=LIMITS.draws, seed=seed)
    search = Search(integral_of(fit, rows, seed, with_estimates=False))
    try:
        found = [*stages(search, trained_covariance(fit), run, Progress(False), skips_nuts)]
    except ValueError:
        return "their marginal posterior is not finite"
    if not found or found[-1].variables.checks.method == "mode":
        return "their marginal posterior is far from a Gaussian"
    if search.warnings or found[-1].variables.checks.warnings:
        return "their marginal posterior has several modes, or could not be found reliably"
    return found[-1].variables.draws


def check(fit: Fit, seed: int) -> tuple[bool | None, str]:
    """Whether q is off, or None if that could not be told; and what was seen."""
    if fit.calibration is not None:
        failed = fit.calibration.warnings
        return bool(failed), " ".join(failed) or "The global variables are calibrated."
    layout = Layout.of(fit.problem, with_estimates=False)
    draws = _reference(fit, layout, seed)
    if isinstance(draws, str):
        return None, (
            f"The global variables could not be checked, since {draws}. Their sds may be far too "
            "small. Use approx.calibrate()."
        )
    shifts = np.abs(symbolic.mean(fit) - draws.mean(axis=0)) / draws.std(axis=0)
    ratios = symbolic.std(fit) / draws.std(axis=0)
    factors, parts = np.maximum(ratios, 1 / ratios), []
    if shifts.max() > LIMITS.shift:
        names = layout.named(shifts > LIMITS.shift)
        parts.append(f"the mean of {names} is off by up to {shifts.max():.2g} posterior sds")
    for is_off, word in ((ratios < 1 / LIMITS.ratio, "small"), (ratios > LIMITS.ratio, "large")):
        if is_off.any():
            factor = factors[is_off].max()
            parts.append(f"the sd of {layout.named(is_off)} is up to {factor:.2g} times too {word}")
    if parts:
        return True, f"Wrong global posterior: {', and '.join(parts)}. Use approx.calibrate()."
    return False, (
        f"The global variables agree with their marginal posterior: each mean within "
        f"{shifts.max():.2f} sd, and each sd within a factor of {factors.max():.2f}."
    )

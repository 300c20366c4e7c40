"""How far the global variables' q is from their posterior, with the local ones integrated out."""

import numpy as np

from pm_vae._integrate.lattice import cost, first_rule
from pm_vae._marginal.calibrate import stages
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.search import Search
from pm_vae._problem.layout import Layout
from pm_vae._results import symbolic
from pm_vae._variational.fit import Fit

_MOST_SHIFT, _MOST_RATIO = 0.5, 1.5
_DRAWS = 300
# Numbers in all the evaluations that a check may take, and in one where NUTS may be run.
_MOST_WORK, _WORK_FOR_NUTS = 2**32, 2**15


def _reference(fit: Fit, layout: Layout, seed: int) -> np.ndarray | str:
    """Draws of the marginal posterior, or why there are none."""
    if fit.split is None:
        return "the fit was loaded without its rows"
    if why := layout.obstacle(fit):
        return why
    work = fit.n_train * cost(fit, first_rule(fit))
    if work * (100 + 3 * len(layout.names)) > _MOST_WORK:
        return "that would take long for so many rows"
    search = Search(fit, fit.train_rows("be checked"), layout, seed, lambda: None)
    try:
        found = [*stages(search, _DRAWS, Progress(False), work <= _WORK_FOR_NUTS)]
    except ValueError:
        return "their marginal posterior is not finite"
    if not found or found[-1].posterior.found.method == "mode":
        return "their marginal posterior is far from a Gaussian"
    if search.warnings or found[-1].posterior.found.warnings:
        return "their marginal posterior has several modes, or could not be found reliably"
    return found[-1].posterior.draws


def check(fit: Fit, seed: int) -> tuple[bool | None, str]:
    """Whether q is off, or None if that could not be told; and what was seen."""
    if fit.calibration is not None:
        failed = fit.calibration.warnings
        return bool(failed), " ".join(failed) or "The global variables are calibrated."
    layout = Layout.of(fit, with_points=False)
    draws = _reference(fit, layout, seed)
    if isinstance(draws, str):
        return None, (
            f"The global variables could not be checked, since {draws}. Their sds may be far too "
            "small. Use approx.calibrate(), or compare with pm.sample on a subset of the rows."
        )
    shifts = np.abs(symbolic.mean(fit) - draws.mean(axis=0)) / draws.std(axis=0)
    ratios = symbolic.std(fit) / draws.std(axis=0)
    factors, parts = np.maximum(ratios, 1 / ratios), []
    if shifts.max() > _MOST_SHIFT:
        names = layout.named(shifts > _MOST_SHIFT)
        parts.append(f"the mean of {names} is off by up to {shifts.max():.2g} posterior sds")
    for is_off, word in ((ratios < 1 / _MOST_RATIO, "small"), (ratios > _MOST_RATIO, "large")):
        if is_off.any():
            factor = factors[is_off].max()
            parts.append(f"the sd of {layout.named(is_off)} is up to {factor:.2g} times too {word}")
    if parts:
        return True, f"Wrong global posterior: {', and '.join(parts)}. Use approx.calibrate()."
    return False, (
        f"The global variables agree with their marginal posterior: each mean within "
        f"{shifts.max():.2f} sd, and each sd within a factor of {factors.max():.2f}."
    )

"""The checks behind `diagnose`. Each says whether it is a warning, and what it saw."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pm_vae._anneal.weights import FROM_Q
from pm_vae._base.validate import quoted
from pm_vae._data.rows import Rows
from pm_vae._data.series import for_inputs
from pm_vae._problem.new_rows import require_twins
from pm_vae._results import bounds, evidence, latents
from pm_vae._results.diagnosis import global_variables
from pm_vae._results.diagnosis.report import UNCHECKED, Report
from pm_vae._results.diagnosis.sandwich import sandwich
from pm_vae._results.diagnosis.variance import estimates
from pm_vae._variational.fit import Fit
from pm_vae._variational.schedule import Cycle
from pm_vae._variational.steering import trainer_of
from pm_vae._variational.trainer import NonFiniteError, Pace

Finding = tuple[bool, str]


@dataclass(frozen=True)
class Thresholds:
    """What the findings rest on.

    Attributes
    ----------
    fewest_steps
        A shorter trace cannot be split into quarters that tell anything.
    short_fit
        In steps. Below it the decay of the rate flattens the trace, so more steps are tried.
    harmless_steps, harmless_epochs
        Within either, a network has not begun to memorize its rows.
    unreliable_rows
        The share of rows whose evidence may fail its last check.
    sandwich
        In nats per row. Bounds on the evidence that are farther apart leave it in doubt.
    most_rows, evidence_rows
        Rows on which the ELBO is scored, and the costlier evidence.
    """

    fewest_steps: int = 40
    short_fit: int = 1000
    harmless_steps: int = 150
    harmless_epochs: int = 20
    unreliable_rows: float = 0.1
    sandwich: float = 0.5
    most_rows: int = 2000
    evidence_rows: int = 64


THRESHOLDS = Thresholds()


def _numbers_per_row(fit: Fit) -> float:
    sites = (site for site in fit.structure.observed if site.per_row)
    return sum(site.size * fit.program.scaling.usual_size(site.within) for site in sites)


def _difference(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """The difference of two independent means, and its standard error."""
    return a.mean() - b.mean(), math.sqrt(a.var() / len(a) + b.var() / len(b))


def _displaced_globals(fit: Fit, seed: int) -> list[str]:
    """Global variables whose mean the gradient would still move by over a standard deviation.

    With many rows that is far too little to show in the trace.
    """
    gaussians, settings = fit.program.gaussians, fit.settings
    if (
        not gaussians
        or fit.program.basis is not None
        or fit.split is None
        or "objective" in settings.lacking
    ):
        return []
    found = estimates(fit, settings.objective, fit.split.train, settings.batch_size, 400, seed)
    slopes = zip(*([gradients[x.mean.name] for x in gaussians.values()] for _, gradients in found))
    names = []
    for (site, gaussian), slope in zip(gaussians.items(), slopes):
        # The gradient in q's sds is about the distance from the optimum in those.
        distance = np.array(slope) * fit.n_train * np.exp(fit.weights[gaussian.log_scale.name])
        error = distance.std(axis=0) / math.sqrt(len(distance))
        if np.any(np.abs(distance.mean(axis=0)) > 1 + 5 * error):
            names.append(site.name)
    return names


def _gain_from_more_steps(fit: Fit, rows: Rows, seed: int) -> float:
    """What some further steps add to the ELBO per row, beyond the noise. A copy takes them."""
    other, rows = fit.continued(fit.settings), rows.spread(THRESHOLDS.most_rows)
    cycle = Cycle(fit.state.step, fit.state.step + min(fit.state.step, THRESHOLDS.short_fit))
    pace = Pace(cycle, fit.recovery.damping)
    states = trainer_of(fit).run(other.state, cycle.stop, pace, other.history)
    with suppress(NonFiniteError):
        for other.state in states:
            pass
    gains = (bounds.elbo(other, rows, 10, seed) - bounds.elbo(fit, rows, 10, seed))[
        "elbo"
    ].to_numpy()
    return float(gains.mean() - 3 * gains.std() / math.sqrt(len(gains)))


def _may_overfit(fit: Fit) -> bool:
    epochs = fit.state.step / fit.steps_per_epoch
    is_long = fit.state.step > THRESHOLDS.harmless_steps and epochs > THRESHOLDS.harmless_epochs
    return fit.structure.has_network and is_long


def _displaced(names: list[str], fix: str) -> Finding:
    seen = f"the mean of {quoted(names)} is more than one standard deviation from its optimum"
    return True, " ".join(
        filter(None, [f"Not converged: {seen}.", fix, "A larger batch_size helps."])
    )


def _more_steps(fit: Fit, held_out: Rows | None, seed: int, limit: float) -> Finding:
    """A network gains on its training rows long after that has stopped helping."""
    if held_out is None or not fit.split or fit.settings.lacking or fit.calibration:
        return False, (
            "The length was not checked: without held-out rows, a network that still gains cannot "
            "be told from one that overfits. Leave out n and epochs, and the fit finds its length."
        )
    gain = _gain_from_more_steps(fit, held_out, seed)
    if gain > limit:
        fix = f"Train on with approx.refine({fit.state.step})."
        return True, f"Not converged: more steps gain over {gain:.3g} nats per held-out row. {fix}"
    return False, "Converged: more steps gain nothing on the held-out rows."


def _convergence(fit: Fit, held_out: Rows | None, seed: int, has_globals_right: bool) -> Finding:
    history, fix = fit.history, f"Train on with approx.refine({max(fit.state.step, 1000)})."
    if fit.course and fit.course.stage == "done":
        if fit.course.is_cut_short:
            return True, f"Not converged: {fit.course.reason}. {fix}"
        if not has_globals_right and (names := _displaced_globals(fit, seed)):
            return _displaced(names, "" if _may_overfit(fit) else fix)
        return False, f"Converged: the fit stopped by itself, since {fit.course.reason}."
    best = fit.stopping.best
    if best and fit.stopping.stopped:
        return False, f"Converged: the validation ELBO was best at step {best.step:,}."
    objective = -history.loss[np.isfinite(history.loss)]
    if len(objective) < THRESHOLDS.fewest_steps:
        return True, f"Not converged: {len(objective)} steps are too few to tell. {fix}"
    before, last = np.array_split(objective, 4)[2:]
    gain, error = _difference(last, before)
    seen = f"the objective changed by {gain:+.3g} nats per row over the last quarter of the steps"
    limit = max(0.05, 0.001 * _numbers_per_row(fit))
    if gain > 0 and len(history.validation) >= 8:
        before, last = np.array_split(np.array(list(history.validation.values())), 4)[2:]
        if (change := last.mean() - before.mean()) <= limit:
            gain, seen = 0, f"{seen}, and the validation ELBO by {change:+.3g}"
    is_short = fit.state.step < THRESHOLDS.short_fit and fit.settings.own_optimizer is not None
    if _may_overfit(fit) and (gain > max(3 * error, limit) or (is_short and gain > -limit)):
        return _more_steps(fit, held_out, seed, limit)
    if abs(gain) > max(3 * error, limit):
        return True, f"Not converged: {seen}. {fix if gain > 0 else 'Lower the learning rate.'}"
    # The default rate decays to zero, which flattens the end of even the shortest trace.
    if is_short and fit.split and not fit.settings.lacking and fit.calibration is None:
        if (gain := _gain_from_more_steps(fit, fit.rows(held_out), seed)) > limit:
            return (
                True,
                f"Not converged: as many steps again gain over {gain:.3g} nats per row. {fix}",
            )
    elif is_short:
        return True, f"Not converged: {fit.state.step} steps are too few to tell. {fix}"
    if not has_globals_right and (names := _displaced_globals(fit, seed)):
        return _displaced(names, "" if _may_overfit(fit) else fix)
    return False, f"Converged: {seen}."


def _collapse(fit: Fit, rows: Rows, seed: int) -> Finding:
    if len(rows) < 2:
        return False, "Collapse was not checked, which takes at least two rows."
    usage = latents.usage(fit, rows.spread(THRESHOLDS.most_rows), 10, seed)
    sites = fit.structure.declared_locals
    counts = {site.name: int(usage[f"{site.name}_active"].sum()) for site in sites}
    if unused := [name for name, count in counts.items() if not count]:
        return True, (
            f"Collapsed: the q of {quoted(unused)} is nearly the same for every row, so it says "
            "nothing about the data. Try pv.ELBO(beta=pv.Warmup(...)), free_bits, or a likelihood "
            "with less noise. The rows may also have no structure to find."
        )
    parts = [f"{counts[site.name]} of {site.size} in {site.name!r}" for site in sites]
    return False, f"Not collapsed: the active dimensions are {', '.join(parts)}."


def _overfit(fit: Fit, held_out: Rows | None, seed: int) -> Finding:
    if held_out is None or fit.split is None:
        return False, (
            "Overfitting was not checked, which takes both the training rows and held-out ones. "
            "Pass held-out rows to diagnose, or fit with validation=0.1."
        )
    train, test = (
        bounds.elbo(fit, rows.spread(THRESHOLDS.most_rows), 10, seed)["elbo"].to_numpy()
        for rows in (fit.split.train, held_out)
    )
    gap, error = _difference(train, test)
    seen = f"the ELBO per row is {train.mean():.5g} on training rows and {test.mean():.5g} held out"
    if not gap <= max(3 * error, 0.25, 0.01 * _numbers_per_row(fit)):
        fix = "Use" if fit.course else "Leave out n and epochs so that the fit stops in time, use"
        return True, (
            f"Overfitted: {seen}. {fix} smaller networks, or give the weights priors. The held-out "
            "rows may also differ in kind from the others."
        )
    return False, f"Not overfitted: {seen}."


def _evidence(fit: Fit, rows: Rows, seed: int) -> Finding:
    some = rows.spread(THRESHOLDS.evidence_rows)
    estimate, elbo = evidence.by_ladder(fit, some, evidence.USUAL_DRAWS, seed)
    climbed, failed = np.mean(estimate.rung > FROM_Q), np.mean(~estimate.is_reliable)
    seen = (
        f"it is {np.mean(estimate.log_integral - elbo):.3g} nats per row above the ELBO. "
        f"{climbed:.0%} of the rows needed more than q's own draws, and {failed:.0%} failed their "
        "last check."
    )
    is_off, found = failed > THRESHOLDS.unreliable_rows, sandwich(fit, some, seed)
    if isinstance(found, str):
        seen += f" It was not bounded on simulated rows, since {found}."
    else:
        is_off |= not found.width - 2 * found.error < THRESHOLDS.sandwich
        seen += (
            f" On rows simulated from the fit, it lies between {found.lower.mean():.2f} and "
            f"{found.upper.mean():.2f}: bounds {found.width:z.2f} ± {found.error:.2f} apart."
        )
    if is_off:
        advice = "Read log_evidence as a lower bound, and see whether it rises with n_samples."
        return True, f"Unreliable evidence: {seen} {advice}"
    return False, f"Reliable evidence: {seen}"


def has_converged(fit: Fit) -> bool:
    """Whether the weights have settled, whatever the global variables' q has done."""
    is_warning, _ = _convergence(fit, None, fit.settings.seed, has_globals_right=True)
    return not is_warning


def diagnose(fit: Fit, data: Any, seed: int) -> Report:
    held_out = fit.split.validation if fit.split else None
    held_out = held_out if data is None else fit.rows(data, will_widen=bool(fit.structure.series))
    if held_out and fit.structure.series:
        held_out = for_inputs(held_out, fit.structure.inputs)
        require_twins(fit.structure, held_out)
    rows = fit.rows(held_out)
    found: dict[str, Finding] = {}
    caveat = fit.settings.objective.caveat() if fit.calibration is None else None
    notes, is_off = {"objective": caveat} if caveat else {}, None
    if fit.structure.globals or fit.calibration:
        is_off, text = global_variables.check(fit, seed)
        found["global_variables" if is_off is not None else UNCHECKED] = (bool(is_off), text)
    # Calibration leaves nothing to converge but a network.
    if fit.calibration is None or fit.calibration.fixed_weights:
        found["not_converged"] = _convergence(fit, held_out, seed, is_off is False)
    found["overfitted"] = _overfit(fit, held_out, seed)
    if found["overfitted"][0] and found.get("not_converged", (False,))[0]:
        found["not_converged"] = (
            False,
            "More steps would only fit the training rows more closely.",
        )
    if fit.structure.declared_locals:
        found["collapsed"] = _collapse(fit, fit.split.train if fit.split else rows, seed)
    if fit.structure.locals:
        found["unreliable_evidence"] = _evidence(fit, rows, seed)
    if count := len(fit.skipped):
        found["skipped_steps"] = (
            True,
            (
                f"Skipped steps: {count:,} were not finite, so some rows may not have been fitted. "
                "Look for rows where approx.elbo() is not finite."
            ),
        )
    warnings = {name: text for name, (is_bad, text) in found.items() if is_bad}
    passed = {name: text for name, (is_bad, text) in found.items() if not is_bad}
    return Report(warnings, passed | notes)

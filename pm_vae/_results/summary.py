"""A fit at a glance, as text and as HTML."""

import html
import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from pm_vae._marginal import calibration
from pm_vae._model.structure import Site
from pm_vae._q.program import Program
from pm_vae._variational.fit import Fit


def _lines(fit: Fit) -> list[str]:
    history, settings, step = fit.history, fit.settings, fit.state.step
    unit = "groups" if fit.structure.factor else "rows"
    lines = [
        f"Amortized fit of {fit.n_train:,} {unit}: {step:,} steps "
        f"({step / fit.steps_per_epoch:,.1f} epochs) of "
        f"{type(settings.objective).__name__} on {settings.backend}"
    ]
    if fit.structure.factor:
        sizes = (
            f"{fit.program.scaling.usual_size(x):,.3g} along {x.dim!r}"
            for x in fit.structure.observations
        )
        lines.append(
            f"Grouped by {fit.structure.group!r}: each group is a row, with on average "
            + " and ".join(sizes)
        )
    if why := fit.structure.whole_because:
        lines.append(f"The data is taken whole, as one row, since {why}")
    recent = history.trace()["elbo"].to_numpy()[-max(1, step // 20) :]
    if np.isfinite(recent).any():
        lines.append(f"ELBO per row over the last steps: {np.nanmean(recent):,.5g}")
    if scores := history.validation:
        best = fit.stopping.best
        at, score = (best.step, fit.stopping.best_score) if best else max(scores.items())
        lines.append(f"Validation ELBO per row at step {at:,}: {score:,.5g}")
    if fit.course and fit.course.stage == "done":
        lines.append(f"Stopped by itself, since {fit.course.reason}")
    if undone := fit.recovery.undone:
        steps = ", ".join(f"{stop:,}" for _, stop in undone)
        lines.append(f"Diverged, went back and halved the rate at step {steps}")
    if len(fit.skipped):
        lines.append(f"Skipped steps: {len(fit.skipped):,}")
    if fit.calibration:
        lines += calibration.lines(fit.calibration) + fit.calibration.warnings
    if count := sum(math.prod(p.shape) for p in fit.program.parameters if not p.internal):
        lines.append(f"Point estimates: {count:,} numbers")
    return lines


def _shape(site: Site) -> str:
    lengths = [str(length) for length in site.shape]
    if site.per_row:
        lengths.insert(0, site.within.dim if site.within else "rows")
    return " × ".join(lengths) or "scalar"


def _kinds_of_q(program: Program) -> dict[Site, str]:
    found = {}
    for q in program.qs:
        found[q.site] = type(q.family).__name__
        if q.unconstrained:
            found[q.site] += ", transformed"
    for q in program.solved:
        found[q.site] += ", joint"
    return found | {q.site: q.shaping.kind for q in program.shaped}


def _table(fit: Fit, kl_forms: Mapping[str, str]) -> pd.DataFrame:
    kinds = _kinds_of_q(fit.program)
    rows = {
        site.name: {
            "role": "observed" if site not in kinds else "local" if site.per_row else "global",
            "distribution": site.distribution,
            "shape": _shape(site),
            "q": kinds.get(site, ""),
            "KL": kl_forms.get(site.name, ""),
        }
        for site in fit.structure.sites
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def as_text(fit: Fit, kl_forms: Mapping[str, str]) -> str:
    return "\n".join([*_lines(fit), _table(fit, kl_forms).to_string()])


def as_html(fit: Fit, kl_forms: Mapping[str, str]) -> str:
    # These classes keep Jupyter from reading a dollar sign in a name as mathematics.
    table = _table(fit, kl_forms).to_html(escape=True, classes="tex2jax_ignore mathjax_ignore")
    return f"<p>{'<br>'.join(map(html.escape, _lines(fit)))}</p>{table}"

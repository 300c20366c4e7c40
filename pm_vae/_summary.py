"""A fit at a glance, as text and as HTML."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from pm_vae._fitting.run import Run


def _lines(run: Run) -> list[str]:
    record, settings = run.record, run.settings
    lines = [
        f"Amortized fit of {run.n_train:,} rows: {record.step:,} steps "
        f"({record.step / run.steps_per_epoch:,.1f} epochs) of "
        f"{type(settings.objective).__name__} on {settings.backend}"
    ]
    recent = record.trace()["elbo"].to_numpy()[-max(1, record.step // 20) :]
    if np.isfinite(recent).any():
        lines.append(f"ELBO per row over the last steps: {np.nanmean(recent):,.5g}")
    if record.validation:
        step = record.best.step if record.best else max(record.validation)
        lines.append(f"Validation ELBO per row at step {step:,}: {record.validation[step]:,.5g}")
    if len(record.skipped):
        lines.append(f"Skipped steps: {len(record.skipped):,}")
    count = sum(math.prod(p.shape) for p in run.parameters if not p.internal)
    return lines + [f"Point estimates: {count:,} numbers"] * bool(count)


def _table(run: Run, kl_forms: Mapping[str, str]) -> pd.DataFrame:
    families = {p.site: type(p.family).__name__ for p in run.evaluator.program.proposals}
    unconstrained = {p.site for p in run.evaluator.program.proposals if p.unconstrained}
    rows = {
        site.name: {
            "role": "observed" if site not in families else "local" if site.per_row else "global",
            "distribution": site.distribution,
            "shape": " × ".join(["rows"] * site.per_row + [*map(str, site.shape)]) or "scalar",
            "q": families.get(site, "") + ", transformed" * (site in unconstrained),
            "KL": kl_forms.get(site.name, ""),
        }
        for site in run.source.structure.sites
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def as_text(run: Run, kl_forms: Mapping[str, str]) -> str:
    return "\n".join([*_lines(run), _table(run, kl_forms).to_string()])


def as_html(run: Run, kl_forms: Mapping[str, str]) -> str:
    # These classes keep Jupyter from reading a dollar sign in a name as mathematics.
    table = _table(run, kl_forms).to_html(escape=True, classes="tex2jax_ignore mathjax_ignore")
    return f"<p>{'<br>'.join(_lines(run))}</p>{table}"

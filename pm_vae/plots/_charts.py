"""Charts of traces, latent variables and evidence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pm_vae._anneal.weights import CHECKS
from pm_vae._api.approximation import AmortizedApproximation
from pm_vae._base.types import DataLike
from pm_vae._base.validate import whole_number
from pm_vae.plots import _plane
from pm_vae.plots._common import axes, label, latent_means, legend, local_site, training_means

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More labels than this cannot be told apart by colour, so numbers get a colour bar.
_MOST_DISTINCT_COLOURS = 20


def elbo_trace(
    approx: AmortizedApproximation,
    *,
    terms: bool = False,
    window: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The ELBO of each step, its running mean over `window` steps, and the validation ELBO.

    `terms` adds the expected log-likelihood and each KL term, negated so that they sum to the ELBO.
    The vertical range leaves out the first 2% of the steps.
    """
    trace = approx.elbo_trace
    steps = trace["step"].to_numpy()
    if not len(steps):
        raise ValueError("The fit has taken no steps. Train it with approx.refine(n).")
    width = max(1, len(steps) // 50) if window is None else whole_number("window", window)
    curves = {"running mean": trace["elbo"]}
    if terms:
        curves["expected log-likelihood"] = trace["expected_log_likelihood"]
        curves |= {f"−KL of {name}": -trace[f"kl_{name}"] for name in approx.kl_forms}
    ax = axes(ax)
    lines = {"ELBO of each batch": ax.plot(steps, trace["elbo"], color="0.8", linewidth=0.5)[0]}
    for name, values in curves.items():
        smooth = pd.Series(values).rolling(width, min_periods=1, center=True).mean()
        (lines[name],) = ax.plot(steps, smooth)
    if "validation_elbo" in trace:
        held_out = trace["validation_elbo"]
        (lines["validation"],) = ax.plot(held_out["validation_step"], held_out, ".-", markersize=3)
    early = len(steps) // 50
    late = [np.asarray(x.get_ydata())[np.asarray(x.get_xdata()) > early] for x in lines.values()]
    low, high = np.nanmin(np.concatenate(late)), np.nanmax(np.concatenate(late))
    if low < high:
        ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    legend(ax, list(lines.values()), list(lines), loc="center right" if terms else "lower right")
    return label(ax, "step", "nats per row")


def _palette(n_colours: int) -> str:
    if n_colours <= 10:
        return "tab10"
    return "tab20" if n_colours <= _MOST_DISTINCT_COLOURS else "turbo"


def latent_space(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    labels: ArrayLike | None = None,
    *,
    var_name: str | None = None,
    dims: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each row's latent mean, coloured by `labels`.

    Over two dimensions are projected, unless `dims` picks two, on the first principal components of
    the training rows, or of `data` if the fit was loaded without them.
    `labels` has one entry for each row, in row order. Over 20 distinct numbers get a colour bar.
    """
    from matplotlib import colormaps

    site = local_site(approx, var_name)
    means = latent_means(approx, data, site)
    trained = training_means(approx, site) if dims is None and site.size > 2 else None
    plane = _plane.through(site, means if trained is None else trained, dims)
    if labels is not None and np.shape(labels) != (len(means),):
        raise ValueError(f"labels has shape {np.shape(labels)}. Pass one for each of {len(means)}.")
    ax = axes(ax, (6.4, 5))
    x, y = plane.project(means).T
    dot_area = np.clip(8000 / len(x), 2, 20)
    series = pd.Series([""] * len(x) if labels is None else np.asarray(labels))
    codes, names = pd.factorize(series, sort=True, use_na_sentinel=False)
    if len(names) > _MOST_DISTINCT_COLOURS and pd.api.types.is_numeric_dtype(series):
        ax.figure.colorbar(ax.scatter(x, y, c=series, s=dot_area, linewidths=0), ax=ax)
    else:
        palette = _palette(len(names))
        colours = colormaps[palette].resampled(max(len(names), 10))(np.arange(len(names)))
        ax.scatter(x, y, c=colours[codes], s=dot_area, linewidths=0)
        if labels is not None:
            dots = [ax.plot([], [], "o", color=colour)[0] for colour in colours]
            legend(ax, dots, list(names), loc="center left", bbox_to_anchor=(1, 0.5))
    return label(ax, *plane.labels)


def kl_per_dimension(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    *,
    var_name: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean KL of each latent dimension, with the inactive ones in grey."""
    from matplotlib.ticker import MaxNLocator

    site = local_site(approx, var_name)
    usage = approx.latent_usage(data, 10)
    kl, active = (usage[f"{site.name}_{part}"].to_numpy().ravel() for part in ("kl", "active"))
    if kl.size != active.size:
        raise ValueError(
            f"The KL of {site.name!r} does not split by dimension, since its prior joins them. "
            "Read approx.latent_usage() for each dimension's activity."
        )
    ax = axes(ax)
    ax.bar(np.arange(kl.size), kl, color=["C0" if flag else "0.7" for flag in active])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    # An inactive dimension's bar may have no height.
    ax.scatter(np.flatnonzero(~active), kl[~active], 16, "0.5", clip_on=False, zorder=3)
    ax.set_title(f"{active.sum()} of {active.size} dimensions are active")
    return label(ax, f"dimension of {site.name}", "KL, nats per row")


def evidence_by_draws(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    *,
    n_samples: Sequence[int] = (1, 3, 10, 30, 100, 300, 1000),
    ax: Axes | None = None,
) -> Axes:
    """The mean log evidence from q's own draws against their number, under the default's."""
    found = [approx.log_evidence(data, count, method="importance") for count in n_samples]
    climbed = float(approx.log_evidence(data)["log_evidence"].mean())
    ax = axes(ax)
    (curve,) = ax.semilogx(n_samples, [float(x["log_evidence"].mean()) for x in found], "o-")
    bound = float((found[-1]["log_evidence"] - found[-1]["gap"]).mean())
    floor = ax.axhline(bound, color="0.5", linestyle="--")
    top = ax.axhline(climbed, color="C1")
    names = ["log_evidence", "importance sampling", "ELBO"]
    legend(ax, [top, curve, floor], names, loc="center right")
    return label(ax, "draws for each row", "log evidence, nats per row")


def pareto_k(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    *,
    n_samples: int = 1000,
    ax: Axes | None = None,
) -> Axes:
    """Each row's Pareto k under q, with the limit above which q's own weights cannot be trusted."""
    count = whole_number("n_samples", n_samples, 25)
    k = approx.log_evidence(data, count, method="importance")["pareto_k"].to_numpy()
    is_high = k > CHECKS.pareto_k
    ax = axes(ax)
    colours = np.where(is_high, "C3", "C0")
    ax.scatter(np.arange(len(k)), np.clip(k, -1, 5), c=colours, s=8, linewidths=0)
    ax.axhline(CHECKS.pareto_k, color="0.3", linestyle="--")
    ax.set_title(f"{is_high.sum()} of {len(k)} rows are above {CHECKS.pareto_k}")
    return label(ax, "row", "Pareto k")

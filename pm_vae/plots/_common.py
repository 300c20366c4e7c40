"""What every plot needs: axes, text that stays text, and the variable that is meant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._base.types import DataLike
from pm_vae._base.validate import one_of
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Site

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

# This many training rows show where their latent means lie, and are quick to encode.
_ROWS_TO_ENCODE = 2000


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4)) -> Axes:
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def label(ax: Axes, x: str, y: str) -> Axes:
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    return ax


def legend(ax: Axes, handles: Sequence[Artist], names: Sequence[object], **options: Any) -> None:
    # Names are set afterwards, since Matplotlib drops one with a leading "_" and typesets a "$".
    made = ax.legend(handles, ["."] * len(handles), frameon=False, **options)
    for text, name in zip(made.get_texts(), names):
        text.set(text=str(name), parse_math=False)


def _pick(sites: Sequence[Site], name: str | None, kind: str) -> Site:
    if not sites:
        raise ValueError(f"This plot needs {kind}, and the model has none.")
    named = {site.name: site for site in sites}
    return sites[0] if name is None else named[one_of("var_name", name, named)]


def local_site(approx: AmortizedApproximation, name: str | None) -> Site:
    sites = [site for site in fit_of(approx).structure.declared_locals if not site.discrete]
    return _pick(sites, name, "a continuous local variable")


def observed_site(approx: AmortizedApproximation, name: str | None) -> Site:
    sites = [site for site in fit_of(approx).structure.observed if site.per_row]
    return _pick(sites, name, "an observed variable with rows")


def latent_means(
    approx: AmortizedApproximation, data: DataLike | Rows | None, site: Site
) -> np.ndarray:
    return approx.encode(data)[f"{site.name}_mean"].to_numpy().reshape(-1, site.size)


def training_means(approx: AmortizedApproximation, site: Site) -> np.ndarray | None:
    """The latent means of some training rows, or None for a fit loaded without them."""
    split = fit_of(approx).split
    return latent_means(approx, split.train.spread(_ROWS_TO_ENCODE), site) if split else None

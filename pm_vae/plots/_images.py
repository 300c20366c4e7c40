"""Rows shown as images, side by side in one mosaic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._base.types import DataLike, Seed
from pm_vae._base.validate import whole_number
from pm_vae._data.rows import Rows
from pm_vae._results.forward import Forward
from pm_vae.plots import _plane
from pm_vae.plots._common import axes, label, local_site, observed_site, training_means

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Shape = Sequence[int] | None

# With more images than this along a side, each would be smaller than a pixel.
_MOST_IMAGES_PER_SIDE = (1000, "images along a side")


def _as_images(rows: np.ndarray, shape: Shape) -> np.ndarray:
    """Rows as (image, height, width, 1 or 3 channels)."""
    size = rows[0].size
    if not shape:
        own = [n for n in rows.shape[1:] if n > 1]
        side = math.isqrt(size)
        shape = own if len(own) > 1 else [side, side]
    if math.prod(shape) != size or len(shape) < 2 or (len(shape) > 2 and 3 not in shape[::2]):
        raise ValueError(f"Rows of {size} numbers are not images. Pass shape=(height, width).")
    images = rows.reshape(len(rows), *shape)
    if len(shape) == 2:
        images = images[..., None]
    return images if images.shape[-1] in (1, 3) else np.moveaxis(images, 1, -1)


def _black_and_white(images: np.ndarray, data: np.ndarray | None) -> tuple[float, float]:
    """The values to show as black and as white.

    A decoder can overshoot, and its few extreme pixels would turn all others grey.
    """
    if data is not None:
        levels = np.unique(data[np.isfinite(data)])
        if len(levels) > 1:
            return levels[0], levels[-1]
    if np.nanmin(images) >= 0 and np.nanmax(images) <= 1:
        return 0, 1
    return tuple(np.nanquantile(images, [0.01, 0.99]))


def _mosaic(
    rows: np.ndarray,
    columns: int,
    shape: Shape,
    ax: Axes | None,
    extent: tuple[float, float, float, float] | None = None,
    data: np.ndarray | None = None,
) -> Axes:
    images = _as_images(np.asarray(rows, "float64"), shape)
    low, high = _black_and_white(images, data)
    padding = [(0, -len(images) % columns), (0, 1), (0, 1), (0, 0)]
    levels = np.clip((images - low) / ((high - low) or 1), 0, 1)
    tiles = np.pad(levels, padding, constant_values=np.nan)
    _, height, width, depth = tiles.shape
    sheet = tiles.reshape(-1, columns, height, width, depth).swapaxes(1, 2)
    sheet = sheet.reshape(-1, columns * width, depth)[:-1, :-1]
    ax = axes(ax, (7, min(7, 0.5 + 7 * sheet.shape[0] / sheet.shape[1])))
    shown = sheet[..., 0] if depth == 1 else np.nan_to_num(sheet, nan=1)
    ax.imshow(shown, cmap="gray", vmin=0, vmax=1, extent=extent, interpolation="nearest")
    if extent is None:
        ax.set(xticks=[], yticks=[], frame_on=False)
    else:
        ax.set_aspect("auto")
        ax.set_box_aspect(sheet.shape[0] / sheet.shape[1])
    return ax


def _some_rows(
    approx: AmortizedApproximation,
    data: DataLike | Rows | None,
    positions: slice | list[int] | np.ndarray,
) -> Rows:
    rows = fit_of(approx).rows(data)
    return rows.select(np.arange(len(rows))[positions])


def reconstructions(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    *,
    n: int = 10,
    var_name: str | None = None,
    shape: Shape = None,
    ax: Axes | None = None,
) -> Axes:
    """The first `n` rows above their reconstructions. `shape` is of one image, if not square."""
    site = observed_site(approx, var_name)
    rows = _some_rows(approx, data, slice(whole_number("n", n)))
    inputs = rows.dataset.read(slice(None))
    seen = Forward(fit_of(approx), 0).interpreter(len(rows), inputs, {}).value(site.observed)
    both = np.concatenate([seen, approx.reconstruct(rows)[site.name]])
    ax = _mosaic(both, len(rows), shape, ax, data=both[: len(rows)])
    bottom = ax.get_ylim()[0]
    ax.set_yticks([0.25 * bottom, 0.75 * bottom], ["data", "model"])
    ax.tick_params(length=0)
    return ax


def samples(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    *,
    n: int = 64,
    columns: int | None = None,
    mean: bool = True,
    var_name: str | None = None,
    shape: Shape = None,
    random_seed: Seed = None,
    ax: Axes | None = None,
) -> Axes:
    """`n` new rows from ``approx.generate``, as their means unless `mean` is False.

    They stand in a square, or in so many `columns`. Black and white are 0 and 1, or the 1% and 99%
    quantiles if some value lies outside those.
    """
    site = observed_site(approx, var_name)
    columns = None if columns is None else whole_number("columns", columns)
    rows = approx.generate(n, data, mean=mean, random_seed=random_seed)[site.name].to_numpy()
    return _mosaic(rows, min(n, columns or math.ceil(math.sqrt(n))), shape, ax)


def decoded_grid(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    *,
    n: int = 16,
    limits: tuple[float, float] | None = None,
    dims: Sequence[int] | None = None,
    var_name: str | None = None,
    shape: Shape = None,
    ax: Axes | None = None,
) -> Axes:
    """The decoder on an `n` by `n` grid that covers the latent means of the training rows.

    The plane is that of `latent_space`. With `limits`, or with (-2, 2) for a fit that was loaded
    without its rows, the grid is over two `dims`, by default the first, and the rest are at 0.
    The first row of `data` gives the covariates, if the decoder has any.
    """
    site = local_site(approx, var_name)
    n = whole_number("n", n, 2, _MOST_IMAGES_PER_SIDE)
    bounds = (-np.inf, np.inf)
    means = training_means(approx, site) if limits is None else None
    if means is not None:
        plane = _plane.through(site, means, dims)
        low, high = np.quantile(plane.project(means), [0.01, 0.99], axis=0)
        # A plane can leave the support of a constrained variable.
        if site.transform is not None:
            bounds = (means.min(0), means.max(0))
    else:
        plane = _plane.of_dimensions(site, (0, 1) if dims is None else dims)
        side = (-2.0, 2.0) if limits is None else limits
        low, high = np.transpose([side, side])
    across, up = np.linspace(low, high, n).T
    points = np.stack(np.meshgrid(across, up[::-1]), axis=-1)
    values = np.clip(plane.origin + points @ plane.directions, *bounds)
    given = None
    if data is not None:
        rows = fit_of(approx).rows(data, () if isinstance(data, dict) else None)
        given = _some_rows(approx, rows, np.zeros(n * n, int))
    decoded = approx.decode({site.name: values.reshape(n * n, *site.shape)}, given)
    half = np.where(high == low, 0.5, (high - low) / (n - 1) / 2)
    left, bottom = (low - half).tolist()
    right, top = (high + half).tolist()
    extent = (left, right, bottom, top)
    ax = _mosaic(decoded[observed_site(approx, None).name].to_numpy(), n, shape, ax, extent)
    return label(ax, *plane.labels)


def interpolation(
    approx: AmortizedApproximation,
    data: DataLike | None = None,
    *,
    rows: tuple[int, int] = (0, 1),
    n: int = 10,
    var_name: str | None = None,
    shape: Shape = None,
    ax: Axes | None = None,
) -> Axes:
    """`n` decoded points on the line between the latent means of two `rows`, given by position.

    Covariates are those of the first of the two.
    """
    site = observed_site(approx, var_name)
    n = whole_number("n", n, 2, _MOST_IMAGES_PER_SIDE)
    ends = _some_rows(approx, data, list(rows))
    encoded = approx.encode(ends)
    sites = fit_of(approx).structure.declared_locals
    means = {s.name: encoded[f"{s.name}_mean"].to_numpy() for s in sites if not s.discrete}
    path = {name: np.linspace(x[0], x[1], n) for name, x in means.items()}
    decoded = approx.decode(path, _some_rows(approx, ends, np.zeros(n, int)))
    return _mosaic(decoded[site.name].to_numpy(), n, shape, ax)

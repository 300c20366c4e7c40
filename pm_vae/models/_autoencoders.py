"""Variational autoencoders: dense, convolutional, and with clusters."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae import guides, nets
from pm_vae._base import limits
from pm_vae._base.types import TableLike
from pm_vae._base.validate import positive, warn_if_channels_first
from pm_vae._data.arrow import in_memory, opened
from pm_vae._data.categories import Levels
from pm_vae._data.container import hold
from pm_vae._data.misread import examine_numbers
from pm_vae._data.native import as_pandas
from pm_vae._model.parameters import param
from pm_vae._q.encoder import side_by_side
from pm_vae._variational.objectives import ELBO, Warmup
from pm_vae._variational.preferences import Preferences, prefer
from pm_vae.models._axes import Axes, OnAxes
from pm_vae.models._columns import Columns, Softmax, direct_path, layer_sizes
from pm_vae.models._covariates import classes_of, describe_covariates, predictors
from pm_vae.models._likelihoods import Likelihood, describe, observe, warn_of_spikes
from pm_vae.models._rebuild import build, declarer

_IMAGES = (("row", "height", "width"), ("row", "height", "width", "channel"))
# A row of more numbers than this gets a wider hidden layer by default.
_WIDE_ROW_ABOVE = 256


def _default_width(row_size: int) -> int:
    return 400 if row_size > _WIDE_ROW_ABOVE else 128


def _shared_options(
    columns: Columns,
    latent: int,
    hidden: Sequence[int] | None,
    likelihood: str,
    sigma: float | None,
) -> dict[str, object]:
    default = [_default_width(columns.size)]
    is_table = len(columns.shape) == 1 and columns.size <= _WIDE_ROW_ABOVE
    has_scales = is_table and likelihood in ("normal", "student_t")
    if has_scales and sigma is None:
        warn_of_spikes(columns, likelihood)
    return {
        "is_direct": has_scales and hidden is None,
        "dims": columns.dims(("row", "feature"), *_IMAGES),
        "latent": limits.size("latent", latent),
        "hidden": default if hidden is None else layer_sizes("hidden", hidden),
        "likelihood": describe(columns, likelihood, sigma),
    }


def _gains_from_axes(columns: Columns, hidden: Sequence[int] | None, likelihood: str) -> bool:
    # Binary cells are noisy enough to need none.
    if len(columns.shape) > 1 or "bernoulli" in likelihood:
        return False
    # A linear decoder's weights are there to be read, and a deep one of wide rows would overfit.
    return hidden is None or (np.size(hidden) > 0 and columns.size <= _WIDE_ROW_ABOVE)


def _rows_and_latents(
    x: TableLike, dims: list[str], latent: int
) -> tuple[Variable, tuple[int, ...]]:
    held = hold("x", x, dims)
    pm.modelcontext(None).add_coord("latent", range(latent))
    return held, held.get_value(borrow=True).shape[1:]


def _decode(h: Variable, hidden: list[int], shape: tuple[int, ...], is_direct: bool) -> Variable:
    output = nets.MLP([*hidden, math.prod(shape)], name="decoder")(h)
    if is_direct:
        output = output + direct_path("decoder.direct", h, math.prod(shape))
    return output.reshape((h.shape[0], *shape)) if len(shape) > 1 else output


def _decode_with_priors(h: Variable, sizes: list[int], sigma: float) -> Variable:
    rng = np.random.default_rng(0)
    for i, shape in enumerate(itertools.pairwise(sizes)):
        limits.require_room_for(f"decoder.{i}.weight", shape)
        scale = 1 / math.sqrt(shape[0])
        start = rng.normal(0, min(sigma, 1) * scale, shape)
        weight = pm.Normal(f"decoder.{i}.weight", 0, sigma * scale, shape=shape, initval=start)
        bias = pm.Normal(f"decoder.{i}.bias", 0, 10 * sigma, shape=shape[1])
        if i > 0:
            h = pt.switch(h > 0, h, 0)
        h = h @ weight + bias
    return h


def _classifier(size: int) -> nets.Sequential:
    """The encoder of the label. It adds noise to the rows, or it would overfit a few labels."""
    return nets.Sequential(
        lambda x: side_by_side([x]) * min(1, 256 / size),
        nets.Dropout(min(0.3, size / 640)),
        nets.Dense(_default_width(size), "relu", name="label_encoder.0"),
        nets.Dropout(0.2),
    )


def _classes_first(size: int, steps: int) -> ELBO:
    """Start with a high KL weight, so that the decoder uses the label before z encodes the class.

    A narrow row holds so few nats that such a weight would only switch z off.
    """
    start = min(8, round(size / 100))
    return ELBO(beta=Warmup(max(1, int(0.8 * steps)), start, end=1) if start > 1 else 1)


@declarer
def _vae(
    x: TableLike,
    dims: list[str],
    latent: int,
    hidden: list[int],
    likelihood: Likelihood,
    weight_sigma: float | None,
    covariate_scales: Mapping[str, ArrayLike] | None = None,
    covariates: TableLike | None = None,
    covariates_levels: Levels | None = None,
    labels: ArrayLike | None = None,
    labels_levels: list[Hashable] | None = None,
    is_direct: bool = False,
    has_axes: bool = False,
) -> None:
    observed, shape = _rows_and_latents(x, dims, latent)
    h = z = pm.Normal("z", 0, 1, dims=(dims[0], "latent"))
    width = latent
    guide: guides.Guide = guides.Diagonal()
    if has_axes:
        axes = Axes.declared(latent)
        h, guide = axes.origin + axes.unit * z, OnAxes(axes=axes)
        guides.set_default(z, guide)
    if covariate_scales is not None:
        given, count = predictors(covariates, dims[0], covariate_scales, covariates_levels)
        h = pt.concatenate([h, given], axis=1)
        width += count
    if labels_levels is not None:
        count = len(labels_levels)
        known = hold("labels", labels, dims[0], categories=labels_levels)
        weights = param("label_weights", np.full(count, 1 / count), Softmax())
        label = pm.Categorical("label", weights, observed=known, dims=dims[0])
        h = pt.concatenate([h, pt.eye(count)[label]], axis=1)
        width += count
        guides.set_default(z, replace(guide, given=["label"]))
        guides.set_default(label, guides.Discrete(network=_classifier(math.prod(shape))))
        prefer(Preferences(partial(_classes_first, math.prod(shape)), 200, may_rotate=False))
    noise_from = None
    if weight_sigma is None:
        output = _decode(h, hidden, shape, is_direct)
        noise_from = h if is_direct else None
    else:
        output = _decode_with_priors(h, [width, *hidden, math.prod(shape)], weight_sigma)
        output = output.reshape((h.shape[0], *shape))
    observe(observed, output, dims, **likelihood, noise_from=noise_from)


def vae(
    data: TableLike,
    latent: int = 10,
    *,
    hidden: Sequence[int] | None = None,
    likelihood: str = "bernoulli",
    sigma: float | None = None,
    covariates: TableLike | None = None,
    weight_sigma: float | None = None,
    labels: ArrayLike | None = None,
) -> pm.Model:
    """A variational autoencoder: ``z ~ Normal(0, 1)`` and a dense ReLU decoder.

    For a table of numbers or counts, the layers read ``z`` with a learned origin and unit, which
    the encoder shares. That keeps the spread of generated rows right in a short fit. With over 256
    columns, only the default layers have them.

    Parameters
    ----------
    data : array_like
        A table, or images with the rows first.
    latent : int
        The number of dimensions of ``z``.
    hidden : sequence of int, optional
        The decoder's layers. By default one of 128, or of 400 for rows of over 256 numbers. A
        narrower table with a "normal" or "student_t" likelihood then also has a linear path.
    likelihood : str
        "bernoulli" for 0 and 1; "continuous_bernoulli" for numbers from 0 to 1; "normal" or
        "student_t" for any numbers; "poisson" or "negative_binomial" for counts.
    sigma : float, optional
        A fixed scale for "normal" and "student_t". By default each column's is learned, and kept
        above 1% of its standard deviation. Beside a linear path it also varies with ``z``, so that
        an outlying row can be a noisy one.
    covariates : array_like, optional
        Numbers for each row, or a frame whose text and categorical columns become indicators. The
        decoder and encoder are conditioned on them. New rows are then passed as
        ``{"x": ..., "covariates": ...}``.
    weight_sigma : float, optional
        Makes the decoder's weights global variables, with Normal priors of this scale over the
        root of the layer's input size, and ten times this scale for biases.
    labels : array_like, optional
        A class for some of the rows, and None or NaN for the others. The decoder reads it as
        ``label``, which makes the semi-supervised model M2 of Kingma and others (2014).
        ``approx.encode(rows)["label_probs"]`` classifies rows. For wide rows the fit's beta by
        default falls from up to 8 to 1, so that the classes are learned before ``z``. Held-out
        rows cannot judge that, so by default it takes 200 epochs, within 1,000 to 10,000 steps.

    Examples
    --------
    >>> approx = pv.fit(model=pv.models.vae(pv.Binarized(images), latent=20))
    """
    data, covariates = opened(data), in_memory(covariates)
    columns = Columns("x", data)
    options = _shared_options(columns, latent, hidden, likelihood, sigma)
    options["has_axes"] = weight_sigma is None and _gains_from_axes(columns, hidden, likelihood)
    options |= {"covariate_scales": None} | describe_covariates(covariates)
    if labels is not None:
        levels = classes_of("labels", labels)
        options["labels_levels"] = levels
        examine_numbers("labels", pd.Series(as_pandas(labels)))
        if len(levels) < 2:
            raise ValueError(
                f"labels has the classes {levels}. Label some rows of each of two or more."
            )
    prior = None if weight_sigma is None else positive("weight_sigma", weight_sigma)
    inputs = {"x": data, "covariates": covariates, "labels": labels}
    return build(_vae, inputs, weight_sigma=prior, **options)


@declarer
def _mixture_vae(
    x: TableLike,
    dims: list[str],
    latent: int,
    hidden: list[int],
    likelihood: Likelihood,
    n_clusters: int,
    is_direct: bool = False,
) -> None:
    observed, shape = _rows_and_latents(x, dims, latent)
    limits.require_room_for("means", (n_clusters, latent))
    weights = param("weights", np.full(n_clusters, 1 / n_clusters), Softmax())
    means = param("means", np.random.default_rng(0).normal(0, 0.5, (n_clusters, latent)))
    sigmas = param("sigmas", np.ones((n_clusters, latent)), "positive")
    cluster = pm.Categorical("cluster", weights, dims=dims[0])
    z = pm.Normal("z", means[cluster], sigmas[cluster], dims=(dims[0], "latent"))
    observe(observed, _decode(z, hidden, shape, is_direct), dims, **likelihood)
    # In this order the decoder runs once for each row, not once for each cluster.
    guides.set_default(z, guides.Diagonal(given=[]))
    # This is the exact posterior given z. A network would lag behind the clusters, and starve some.
    logits = pt.log(weights) - (0.5 * ((z[:, None] - means) / sigmas) ** 2 + pt.log(sigmas)).sum(-1)
    guides.set_default(cluster, pm.Categorical.dist(logit_p=logits))


def mixture_vae(
    data: TableLike,
    n_clusters: int,
    latent: int = 10,
    *,
    hidden: Sequence[int] | None = None,
    likelihood: str = "bernoulli",
    sigma: float | None = None,
) -> pm.Model:
    """An autoencoder in which each row has a ``cluster``, and each cluster a Gaussian for ``z``.

    ``approx.encode()["cluster_probs"]`` gives the memberships. The point estimates ``weights``,
    ``means`` and ``sigmas`` describe the clusters.

    Parameters
    ----------
    n_clusters : int
    data, latent, hidden, likelihood, sigma
        As for `vae`.
    """
    data = opened(data)
    options = _shared_options(Columns("x", data), latent, hidden, likelihood, sigma)
    count = limits.size("n_clusters", n_clusters, 2)
    return build(_mixture_vae, {"x": data}, n_clusters=count, **options)


@declarer
def _conv_vae(
    x: TableLike,
    dims: list[str],
    latent: int,
    channels: list[int],
    likelihood: Likelihood,
    covariate_scales: Mapping[str, ArrayLike] | None = None,
    covariates: TableLike | None = None,
    covariates_levels: Levels | None = None,
) -> None:
    observed, shape = _rows_and_latents(x, dims, latent)
    height, width, depth = (*shape, 1)[:3]
    small = (*(math.ceil(n / 2 ** len(channels)) for n in (height, width)), channels[-1])
    h = z = pm.Normal("z", 0, 1, dims=(dims[0], "latent"))
    count = 0
    if covariate_scales is not None:
        given, count = predictors(covariates, dims[0], covariate_scales, covariates_levels)
        h = pt.concatenate([z, given], axis=1)
    h = nets.Dense(math.prod(small), "relu", name="decoder.0")(h).reshape((z.shape[0], *small))
    for i, size in enumerate([*channels[-2::-1], depth], start=1):
        activation = "relu" if i < len(channels) else None
        h = nets.ConvTranspose2D(size, 4, 2, "same", activation, name=f"decoder.{i}")(h)
    if h.type.shape[1:3] != (height, width):
        h = h[:, :height, :width]
    observe(observed, h.reshape((z.shape[0], *shape)), dims, **likelihood)

    def as_image(features: Variable) -> Variable:
        # Flags for missing pixels follow the pixels, and become further channels.
        planes = math.prod(features.type.shape[1:]) // math.prod(shape)
        stacked = features.reshape((-1, planes, height, width, depth)).transpose(0, 2, 3, 1, 4)
        return stacked.reshape((-1, height, width, planes * depth))

    layers = [
        nets.Conv2D(size, 4, 2, "same", "relu", name=f"z_encoder.{i}")
        for i, size in enumerate(channels)
    ]
    convolve = nets.Sequential(as_image, *layers)

    def network(features: Variable) -> Variable:
        if not count:
            return convolve(features)
        # The covariates come first, and meet the pixels after the convolutions.
        both = side_by_side([convolve(features[:, count:]), features[:, :count]])
        return nets.Dense(128, "relu", name=f"z_encoder.{len(channels)}")(both)

    guides.set_default(z, guides.Diagonal(network=network))


def conv_vae(
    data: TableLike,
    latent: int = 10,
    *,
    channels: Sequence[int] = (32, 64),
    likelihood: str = "bernoulli",
    sigma: float | None = None,
    covariates: TableLike | None = None,
) -> pm.Model:
    """An autoencoder for images, with convolutions in both the decoder and the encoder.

    Parameters
    ----------
    data : array_like
        Of shape (rows, height, width) or (rows, height, width, channels).
    channels : sequence of int
        For each 4×4 convolution of the encoder, which halves the image. The decoder mirrors it.
    latent, likelihood, sigma, covariates
        As for `vae`.
    """
    data, covariates = opened(data), in_memory(covariates)
    columns = Columns("x", data)
    sizes = layer_sizes("channels", channels)
    if not sizes:
        raise ValueError("channels needs at least one number, as in channels=[32, 64].")
    if len(columns.shape) == 3:
        warn_if_channels_first("x", *columns.shape)
    return build(
        _conv_vae,
        {"x": data, "covariates": covariates},
        dims=columns.dims(*_IMAGES),
        latent=limits.size("latent", latent),
        channels=sizes,
        likelihood=describe(columns, likelihood, sigma),
        **describe_covariates(covariates),
    )

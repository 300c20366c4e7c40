"""Models of count tables, given each row's total: words in documents, and genes in cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pm_vae import _limits, guides, nets
from pm_vae._data.container import Data
from pm_vae._data.sample import moments
from pm_vae._data.table import plain_labels
from pm_vae._model.parameters import param
from pm_vae._validate import positive
from pm_vae.models._columns import Columns, Softmax, layer_sizes
from pm_vae.models._rebuild import build, declarer


@declarer
def _topic_model(x: Any, dims: list[str], n_topics: int, alpha: float, usage: list[float]) -> None:
    x = Data("x", x, dims)
    pm.modelcontext(None).add_coord("topic", range(n_topics))
    _limits.require_room_for("topics", (n_topics, len(usage)))
    start = np.asarray(usage) * np.random.default_rng(0).lognormal(0, 0.1, (n_topics, len(usage)))
    topics = param("topics", start / start.sum(axis=1, keepdims=True), Softmax())
    theta = pm.Dirichlet("theta", np.full(n_topics, alpha), dims=(dims[0], "topic"))
    pm.Multinomial("obs", n=x.sum(axis=1), p=theta @ topics, observed=x, dims=dims)


def topic_model(data: Any, n_topics: int = 10, *, alpha: float = 0.2) -> pm.Model:
    """Latent Dirichlet allocation, with the topic of each word summed out.

    A document's words are Multinomial with probabilities ``theta @ topics``, given its length.
    ``topics`` is a point estimate of shape (topics, words), whose rows sum to 1.

    Parameters
    ----------
    data : array_like of shape (documents, words)
        Counts, dense or sparse, with none missing.
    n_topics : int
    alpha : float
        The concentration of the Dirichlet prior on ``theta``. Lower means fewer topics in each.
    """
    columns = Columns("x", data)
    sample = columns.sample()
    return build(
        _topic_model,
        {"x": data},
        dims=columns.dims(("document", "word")),
        n_topics=_limits.size("n_topics", n_topics, 2),
        alpha=positive("alpha", alpha),
        usage=np.abs(moments(sample)[0]) + 0.5 / len(sample),
    )


@declarer
def _count_vae(
    x: Any,
    dims: list[str],
    latent: int,
    hidden: list[int],
    batch_levels: Any,
    batch: Any = None,
    least_total: float = 1,
) -> None:
    x = Data("x", x, dims)
    n_genes = x.get_value(borrow=True).shape[1]
    pm.modelcontext(None).add_coord("latent", range(latent))
    h = z = pm.Normal("z", 0, 1, dims=(dims[0], "latent"))
    if batch_levels is not None:
        codes = Data("batch", batch, dims[0], categories=batch_levels)
        h = pt.concatenate([z, pt.eye(len(batch_levels))[codes]], axis=1)
    logits = nets.MLP([*hidden, n_genes], name="decoder")(h)
    # The total is of the genes that were measured, so their proportions must sum to 1.
    missing = pt.isnan(x)
    library = pt.maximum(pt.switch(missing, 0, x).sum(axis=1, keepdims=True), least_total)
    proportions = pt.special.softmax(logits, axis=1)
    unmeasured = pt.switch(missing, proportions, 0).sum(axis=1, keepdims=True)
    library = library / pt.maximum(1 - unmeasured, 1e-3)
    alpha = param("alpha", np.full(n_genes, 2.0), "positive")
    pm.NegativeBinomial("obs", mu=library * proportions, alpha=alpha, observed=x, dims=dims)
    guides.set_default(z, guides.Diagonal(hidden=hidden[::-1]))


def count_vae(
    data: Any, latent: int = 10, *, batch: Any = None, hidden: Sequence[int] = (128,)
) -> pm.Model:
    """Single-cell counts: negative binomial, with mean library size × softmax(decoder(z, batch)).

    The library size is the cell's total count, taken as known. So the evidence compares fits of
    this model with each other, but not with models that must also explain the totals.

    Parameters
    ----------
    data : array_like of shape (cells, genes)
        Raw counts, dense or sparse.
    latent : int
        The number of dimensions of ``z``.
    batch : array_like, optional
        A label for each cell, whose effect is kept out of ``z``. New cells are then passed as
        ``{"x": counts, "batch": labels}``.
    hidden : sequence of int
        The decoder's layers, which the encoder mirrors.
    """
    levels = None
    if batch is not None:
        if np.ndim(batch) != 1:
            raise ValueError(f"batch has shape {np.shape(batch)}. Pass one label for each cell.")
        levels = np.unique(plain_labels(pd.Series(batch).dropna().unique()))
    return build(
        _count_vae,
        {"x": data, "batch": batch},
        dims=Columns("x", data).dims(("cell", "gene")),
        latent=_limits.size("latent", latent),
        hidden=layer_sizes("hidden", hidden),
        batch_levels=levels,
        # So that an empty cell has no counts. Files of format 1 give it one.
        least_total=1e-9,
    )

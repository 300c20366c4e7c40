"""Models of count tables, given each row's total: words in documents, and genes in cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae import guides, nets
from pm_vae._base import limits
from pm_vae._base.validate import non_negative, one_of, positive
from pm_vae._data import annotated
from pm_vae._data.arrow import opened
from pm_vae._data.container import hold
from pm_vae._data.labels import plain_labels
from pm_vae._data.sample import moments
from pm_vae._model.parameters import param
from pm_vae._q.encoder import side_by_side
from pm_vae._variational.preferences import Preferences, prefer
from pm_vae.models._columns import Columns, Softmax, layer_sizes
from pm_vae.models._covariates import classes_of, describe_covariates, predictors
from pm_vae.models._rebuild import build, declarer


@declarer
def _topic_model(x: Any, dims: list[str], n_topics: int, alpha: float, usage: list[float]) -> None:
    x = hold("x", x, dims)
    pm.modelcontext(None).add_coord("topic", range(n_topics))
    limits.require_room_for("topics", (n_topics, len(usage)))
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
    data = opened(data)
    columns = Columns("x", data)
    sample = columns.sample()
    return build(
        _topic_model,
        {"x": data},
        dims=columns.dims(("document", "word")),
        n_topics=limits.size("n_topics", n_topics, 2),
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
    least_total: float,
    dropout: float,
    batch: Any = None,
    is_inflated: bool = False,
    sources: dict[str, str | None] | None = None,
    covariate_scales: dict[str, Any] | None = None,
    covariates: Any = None,
    covariates_levels: Any = None,
) -> None:
    sources = sources or {}
    x = hold("x", x, dims, source=sources.get("x"))
    n_genes = x.get_value(borrow=True).shape[1]
    pm.modelcontext(None).add_coord("latent", range(latent))
    h = z = pm.Normal("z", 0, 1, dims=(dims[0], "latent"))
    if batch_levels is not None:
        codes = hold("batch", batch, dims[0], categories=batch_levels, source=sources.get("batch"))
        h = pt.concatenate([h, pt.eye(len(batch_levels))[codes]], axis=1)
    if covariate_scales is not None:
        given, _ = predictors(covariates, dims[0], covariate_scales, covariates_levels)
        h = pt.concatenate([h, given], axis=1)
    logits = nets.MLP([*hidden, n_genes], name="decoder")(h)
    # The total is of the genes that were measured, so their proportions must sum to 1.
    missing = pt.isnan(x.astype("float64"))
    library = pt.maximum(pt.switch(missing, 0, x).sum(axis=1, keepdims=True), least_total)
    proportions = pt.special.softmax(logits, axis=1)
    unmeasured = pt.switch(missing, proportions, 0).sum(axis=1, keepdims=True)
    library = library / pt.maximum(1 - unmeasured, 1e-3)
    alpha = param("alpha", np.full(n_genes, 2.0), "positive")
    common = {"mu": library * proportions, "alpha": alpha, "observed": x, "dims": dims}
    if is_inflated:
        psi = param("psi", np.full(n_genes, 0.9), "unit")
        pm.ZeroInflatedNegativeBinomial("obs", psi=psi, **common)
    else:
        pm.NegativeBinomial("obs", **common)
    layers = [nets.Dense(n, "relu", name=f"z_encoder.{i}") for i, n in enumerate(hidden[::-1])]

    def network(features: Variable) -> Variable:
        # The counts come first. The batch and the covariates are never dropped.
        others = [features[:, n_genes:]] if features.type.shape[1] > n_genes else []
        counts = nets.Dropout(dropout)(features[:, :n_genes] if others else features)
        return nets.Sequential(layers)(side_by_side([counts, *others]))

    guides.set_default(z, guides.Diagonal(network=network))
    prefer(Preferences(decays=True, may_rotate=False))


def _from_anndata(cells: Any, layer: str | None, batch: Any, covariates: Any) -> list[Any]:
    if isinstance(batch, list | tuple) and len(batch) != cells.shape[0]:
        raise ValueError("batch takes one column of obs. Name the others in covariates.")
    keys = [covariates] if isinstance(covariates, str) else covariates
    if isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys):
        columns = {key: annotated.column("One of the covariates", cells, key) for key in keys}
        covariates = pd.DataFrame(columns) if keys else None
    batch = annotated.column("batch", cells, batch) if isinstance(batch, str) else batch
    return [annotated.matrix("x", cells, layer), batch, covariates]


def count_vae(
    data: Any,
    latent: int = 10,
    *,
    batch: Any = None,
    hidden: Sequence[int] = (128,),
    layer: str | None = None,
    covariates: Any = None,
    likelihood: str = "negative_binomial",
    dropout: float = 0.2,
) -> pm.Model:
    """Single-cell counts: negative binomial, with mean library size × softmax(decoder(z, batch)).

    The library size is the cell's total count, taken as known. So the evidence compares fits of
    this model with each other, but not with models that must also explain the totals.
    `pm_vae.cells` gives normalized and differential expression. By default a fit has a weight
    decay of 1,500 over the number of cells, and at most 3.

    Parameters
    ----------
    data : AnnData, or array_like of shape (cells, genes)
        Raw counts: dense, sparse or backed by a file. An AnnData's ``raw`` serves too.
    latent : int
        The number of dimensions of ``z``.
    batch : str or array_like, optional
        A column of ``data.obs``, or a label for each cell, whose effect is kept out of ``z``. New
        cells are passed as an AnnData, or as ``{"x": counts, "batch": labels}``.
    hidden : sequence of int
        The decoder's layers, which the encoder mirrors.
    layer : str, optional
        The layer of an AnnData that holds the counts, in place of ``X``.
    covariates : list of str or array_like, optional
        Further columns of ``data.obs`` to keep out of ``z``, or their values as for `vae`. Text
        and categorical columns are categories, and the others numbers.
    likelihood : {"negative_binomial", "zero_inflated"}
        The second gives each gene a chance ``1 - psi`` of a further zero.
    dropout : float
        The fraction of the counts that the encoder does not see in a training step.
    """
    data = opened(data)
    options: dict[str, Any] = {}
    if annotated.is_anndata(data):
        options["sources"] = {"x": layer, "batch": batch if isinstance(batch, str) else None}
        data, batch, covariates = _from_anndata(data, layer, batch, covariates)
    elif any(isinstance(x, str) for x in (layer, batch, covariates)):
        raise ValueError("A key for layer, batch or covariates needs an AnnData. Pass the values.")
    if one_of("likelihood", likelihood, ("negative_binomial", "zero_inflated")) == "zero_inflated":
        options["is_inflated"] = True
    if batch is not None:
        unlabelled = np.flatnonzero(pd.isna(np.asarray(batch, object)))
        if len(unlabelled):
            raise ValueError(
                f"batch is missing in row {unlabelled[0]}. Drop such cells, or give them a label."
            )
        options["batch_levels"] = np.unique(plain_labels(classes_of("batch", batch)))
    return build(
        _count_vae,
        {"x": data, "batch": batch, "covariates": covariates},
        dims=Columns("x", data).dims(("cell", "gene")),
        latent=limits.size("latent", latent),
        hidden=layer_sizes("hidden", hidden),
        # So that an empty cell has no counts.
        least_total=1e-9,
        dropout=non_negative("dropout", dropout),
        **{"batch_levels": None} | options | describe_covariates(covariates),
    )

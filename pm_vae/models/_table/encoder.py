"""The q of a table's latents: a product of one Gaussian factor for each output of the decoder.

For a linear decoder and Normal scores that is the posterior, whichever cells are missing. A network
corrects each factor, and adds one of its own for each latent dimension.
"""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from scipy.linalg import block_diag

from pm_vae._q.kl import covariance
from pm_vae.models._columns import within
from pm_vae.models._table import outputs
from pm_vae.models._table.cells import Cells
from pm_vae.models._table.columns import levels_of, name_of
from pm_vae.models._table.decoder import Decoder
from pm_vae.models._table.linked import Linked
from pm_vae.models._table.prior import Mixture
from pm_vae.models._table.weights import estimate, layer

_HIDDEN = 128
# A spike at a column's end has a cell without end, of which so many units of score count.
_WIDEST_CELL = 2.0
# The first precision of an output about which a cell says little.
_FAINT = 0.05
# The network reads no score beyond this, and changes no log precision by more.
_FURTHEST_SCORE, _MOST_GAIN, _MOST_OWN_GAIN = 8.0, 4.0, 6.0


class Factors(NamedTuple):
    """What cells say of their outputs, by (row, output)."""

    precisions: Variable
    # The slope of the log-likelihood at an output of zero.
    slopes: Variable
    # What the network reads.
    features: Variable


def _of_levels(decoder: Decoder, cells: Cells, linked: Linked) -> Factors:
    columns = decoder.discrete
    statistics = list(map(outputs.statistics_of, columns))
    fixed = [block.columns[0] for block in linked.parents]
    # Little is left to learn from a column that its category has explained.
    weights = [_FAINT if x in fixed else 1.0 for x in columns]
    precisions = []
    for x, weight in zip(columns, weights):
        noise = [decoder.starts[name_of(x)]["noise"].get(slot, 1.0) for slot in outputs.slots_of(x)]
        precisions.append(np.tile(weight * outputs.variances_of(x) * noise, (len(levels_of(x)), 1)))
    slopes = [weight * x for weight, x in zip(weights, statistics)]
    features = [
        np.eye(len(s)) if x["kind"] == "category" else s for x, s in zip(columns, statistics)
    ]
    return Factors(*(cells.flags @ block_diag(*x) for x in (precisions, slopes, features)))


def _of_numbers(decoder: Decoder, cells: Cells, linked: Linked) -> Factors:
    cell, is_seen = cells.scores, 1 - cells.numbers_missing
    low, high = cell.middle - cell.width / 2, cell.middle + cell.width / 2
    low, high = (
        pt.maximum(low, pt.minimum(high, 0) - _WIDEST_CELL),
        pt.minimum(high, pt.maximum(low, 0) + _WIDEST_CELL),
    )
    own = (low + high) / 2
    centres, factors = linked.standardization()
    scores, width = (own - centres) * factors, (high - low) * factors
    precision = is_seen * pt.gt(factors, 0) / (decoder.sigmas() ** 2 + width**2 / 12)
    features = [is_seen * pt.clip(x, -_FURTHEST_SCORE, _FURTHEST_SCORE) for x in (scores, own)]
    found = [[precision, _FAINT * is_seen], [precision * scores, 0 * is_seen], features]
    # The bound has no slope at its best q, so a gradient through it would only add noise.
    return Factors(*(disconnected_grad(pt.concatenate(x, axis=1)) for x in found))


def _factor_of_inverse(precision: Variable, size: int) -> Variable:
    """The lower Cholesky factor of the covariance, from that of the reversed precision."""
    chol = pt.linalg.cholesky(precision[:, ::-1, ::-1])
    inverse = pt.linalg.solve_triangular(chol, np.eye(size)[None], lower=True, b_ndim=2)
    return pt.specify_shape(inverse.mT[:, ::-1, ::-1], (None, size, size))


def posterior(prior: Mixture, decoder: Decoder, cells: Cells, linked: Linked) -> Variable:
    latent, labels = decoder.latent, decoder.labels
    parts = [_of_numbers(decoder, cells, linked)] if decoder.numbers else []
    parts += [_of_levels(decoder, cells, linked)] if decoder.discrete else []
    precisions, slopes, features = (pt.concatenate(x, axis=1) for x in zip(*parts))
    h = pt.concatenate([features, *map(cells.missing, decoder.blocks)], axis=1)
    inputs = [*labels, *((name_of(x),) for block in decoder.blocks for x in block.columns)]
    h = layer("z_encoder.1", layer("z_encoder.0", h, inputs, _HIDDEN), _HIDDEN, _HIDDEN)

    def head(name: str, size: list[tuple[str, str]] | int) -> Variable:
        return layer(f"z_encoder.{name}", h, _HIDDEN, size, is_last=True)

    gains = pt.exp(within(head("gains", labels), _MOST_GAIN))
    slopes = gains * (slopes + pt.sqrt(precisions) * head("slopes", labels))
    change = estimate("z_encoder.direct", np.zeros((latent, len(labels))), None, labels)
    loadings = disconnected_grad(decoder.loadings) + decoder.units * change
    products = (loadings[:, None] * loadings).reshape((latent**2, len(labels)))
    information = ((gains * precisions) @ products.T).reshape((-1, latent, latent))
    means, sds = map(disconnected_grad, prior.moments())
    own = pt.exp(within(head("precision", latent), _MOST_OWN_GAIN)) / sds**2
    chol = _factor_of_inverse(information + own[:, :, None] * np.eye(latent), latent)
    pull = slopes @ loadings.T + own * (means + sds * head("loc", latent))
    mean = (chol * (chol * pull[:, :, None]).sum(axis=1, keepdims=True)).sum(axis=2)
    return pm.MvNormal.dist(mean, cov=covariance(chol))

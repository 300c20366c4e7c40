"""Where the search for each row's posterior begins."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.rows import Rows
from pm_vae._integrate.integrand import continuous
from pm_vae._problem.start import unconstrained
from pm_vae._q.joint import size_of
from pm_vae._q.terms import Terms
from pm_vae._results import kernels
from pm_vae._results.kernels import Query
from pm_vae._variational.fit import Fit


def _unconstrained(terms: Terms) -> dict[Any, Variable]:
    values = [unconstrained(site, site.value) for site in continuous(terms.program)]
    flat = [x.reshape((terms.structure.n_rows, -1)) for x in values]
    return {None: terms.draws.arrange(terms.scope.fill_one(pt.concatenate(flat, axis=1)))[:, :, 0]}


def first_means(fit: Fit, rows: Rows, seed: int) -> np.ndarray:
    """Where each row's search begins. Behind a deep network, only the encoder can tell."""
    size = size_of(continuous(fit.program))
    if not (fit.structure.has_deep_network and fit.state.step and size):
        return np.broadcast_to(np.nan, (len(rows), size))
    return kernels.means(fit, Query(_unconstrained, enumerate=False), rows, 10, seed)[None]


def cold_anchors(means: np.ndarray, n_rows: int, outcomes: int) -> list[np.ndarray]:
    size = means.shape[1]
    mean = np.repeat(means[np.arange(n_rows) % len(means)], outcomes, axis=0)
    return [mean, np.full((len(mean), size, size), np.nan)] if size else []

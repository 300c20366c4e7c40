"""The joint values of a row's discrete variables, over which a sum integrates them out."""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
import pytensor.tensor as pt

from pm_vae._model.structure import Site
from pm_vae._model.support import support_of
from pm_vae._problem.scope import Value


def n_classes(site: Site) -> int:
    """How many values each element of a Bernoulli or Categorical variable takes."""
    return int(support_of(site.rv).high) + 1


def n_outcomes(sites: Collection[Site]) -> int:
    return math.prod(n_classes(site) ** site.size for site in sites)


def every_outcome(sites: Sequence[Site], n_rows: int, n_draws: int = 1) -> dict[Site, Value]:
    """Every joint value of some discrete variables, for each row and draw."""
    sizes = [n_classes(site) for site in sites for _ in range(site.size)]
    table = np.array(list(itertools.product(*map(range, sizes))))
    columns = np.split(table, np.cumsum([site.size for site in sites]), axis=1)
    found = {}
    for site, part in zip(sites, columns):
        tiled = pt.broadcast_to(part, (n_rows * n_draws, *part.shape))
        found[site] = Value(tiled.reshape((-1, *site.shape)), n_draws * len(table))
    return found

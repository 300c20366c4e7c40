"""Reading a bounded latent count as a choice among its values, so that it can be summed out."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Variable

from pm_vae._graph import random
from pm_vae._graph.walk import leaves, op_of
from pm_vae._model.declared import Declared
from pm_vae._model.densities import deterministic, robust
from pm_vae._model.structure import Site, Structure
from pm_vae._model.support import support_of

# More values could not be summed over in any row.
_MOST_VALUES = 1024
# In nats: the probability of a value that the prior rules out. It keeps the gradient finite.
_RULED_OUT = -1e4


def _bounds(rv: Variable) -> list[Variable] | None:
    """The least and the largest value of a count."""
    op, zero = op_of(rv), pt.constant(0)
    if isinstance(op, pm.Binomial | pm.BetaBinomial):
        return [zero, random.params(rv)[0]]
    if isinstance(op, pm.DiscreteUniform):
        return list(random.params(rv))
    if isinstance(op, TruncatedRV):
        lower, upper = rv.owner.inputs[-2:]
        is_count = isinstance(
            op.base_rv_op, pm.Poisson | pm.NegativeBinomial | pm.Geometric | pm.Binomial
        )
        return [zero if is_count else lower, upper]
    return None


def _n_values(name: str, declared: Declared) -> int | None:
    bounds = _bounds(declared.rvs[name])
    if bounds is None or not set(leaves(bounds)).isdisjoint(declared.values.values()):
        return None
    lower, upper = declared.reader(bounds)
    return int(np.max(upper)) + 1 if np.min(lower) >= 0 and np.max(upper) < _MOST_VALUES else None


def _as_categorical(site: Site, structure: Structure, n_values: int) -> Variable:
    shape = structure.shape_of(site)
    values = pt.shape_padright(pt.arange(n_values), len(shape))
    log_p = pt.maximum(robust(deterministic(pm.logp(site.rv, values))), _RULED_OUT)
    logits = pt.moveaxis(pt.broadcast_to(log_p, (n_values, *shape)), 0, -1)
    return pm.Categorical.dist(logit_p=pt.specify_shape(logits, (None, *site.shape, n_values)))


def list_counts(structure: Structure, declared: Declared) -> None:
    """Make each local count whose bounds are fixed a categorical variable of the same density."""
    for site in structure.discrete_locals:
        is_listed = support_of(site.rv).kind in ("binary", "categories")
        if not is_listed and (n_values := _n_values(site.name, declared)):
            site.rv = _as_categorical(site, structure, n_values)
            vars(site).pop("log_density", None)

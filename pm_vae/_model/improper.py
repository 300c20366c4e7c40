"""Priors that do not integrate to 1."""

import warnings

import pymc as pm
from pymc.logprob.transforms import ChainedTransform, Transform
from pytensor.graph.basic import Variable

from pm_vae._base import private
from pm_vae._graph.walk import inputs_of, op_of, postorder


def _cuts_off(chosen: Transform | None, default: Transform | None) -> bool:
    """Whether a transform may leave out part of a prior, as an ordering does."""
    if chosen is None:
        return False
    is_other = chosen.name != getattr(default, "name", None)
    return is_other or isinstance(chosen, ChainedTransform)


def _is_improper(model: pm.Model, rv: Variable) -> bool:
    own = postorder([rv], lambda x: [] if x is not rv and x in model.basic_RVs else inputs_of(x))
    parts = (x for x in own if x is rv or x not in model.basic_RVs)
    # A series may begin from a flat distribution.
    if any(isinstance(op_of(x), pm.Flat | pm.HalfFlat | pm.ICAR) for x in parts):
        return True
    with warnings.catch_warnings(action="ignore"):
        return _cuts_off(model.rvs_to_transforms[rv], private.default_transform(rv))


def improper(model: pm.Model) -> list[str]:
    return [str(rv.name) for rv in model.free_RVs if _is_improper(model, rv)]

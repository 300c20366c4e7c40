"""A model for PyMC's own density, in which the missing cells of `pv.Data` add nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.backends.arviz import find_observations
from pymc.distributions.distribution import support_point
from pymc.exceptions import SamplingError
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted
from pm_vae._graph.walk import postorder, uncast
from pm_vae._model.refusals import Refusal


def _missing(values: Variable) -> np.ndarray:
    is_held = isinstance(values, SharedVariable) and isinstance(values.type, pt.TensorType)
    return np.isnan(values.get_value(borrow=True)) if is_held else np.array(False)


def _where_observed(model: pm.Model, rv: Variable) -> Variable | None:
    """The density of the observed cells, if some are missing and can simply be left out."""
    values = model.rvs_to_values[rv]
    missing = _missing(uncast(values))
    # Rows that are all NaN may only stand in for data on disk.
    if not missing.any() or missing.all():
        return None
    core = tuple(range(-rv.owner.op.ndim_supp, 0))
    others = [x for x in (*model.basic_RVs, *model.potentials) if x is not rv]
    if rv in set(postorder(others)) or np.any(missing.any(axis=core) != missing.all(axis=core)):
        return None
    # A stand-in inside the support keeps the gradient finite where it is then dropped.
    filled = pt.switch(missing, disconnected_grad(support_point(rv)), values)
    density = pt.switch(missing.all(axis=core), 0.0, pm.logp(rv, filled, warn_rvs=False))
    density.name = rv.name
    return density


def observed_part(model: pm.Model) -> pm.Model:
    """It shares all variables with `model`, but a likelihood with holes is a potential."""
    terms = {rv: x for rv in model.observed_RVs if (x := _where_observed(model, rv)) is not None}
    if not terms:
        return model
    # PyMC's own copy would have other variables and other point estimates.
    other = object.__new__(type(model))
    vars(other).update(vars(model))
    other.observed_RVs = [rv for rv in model.observed_RVs if rv not in terms]
    other.potentials = [*model.potentials, *terms.values()]
    return other


def observations(model: pm.Model) -> dict[str, np.ndarray]:
    """PyMC would cast the NaN of a discrete variable to some whole number."""
    with np.errstate(invalid="ignore"):
        found = find_observations(model)
    for rv in model.observed_RVs:
        if _missing(values := uncast(model.rvs_to_values[rv])).any():
            found[rv.name] = values.get_value()
    return found


@contextmanager
def naming_holes(model: pm.Model) -> Iterator[None]:
    """Say why PyMC's density is NaN, where missing cells may be the cause."""
    try:
        yield
    except SamplingError as error:
        holed = [x.name for x in model.data_vars if _missing(x).any()]
        if not holed:
            raise
        raise Refusal(
            f"The model's density is not finite at its start, and {quoted(holed)} has NaN. For a "
            "model of this size, only cells that no other variable reads may be missing. Fill the "
            "padding of covariates with any number, and give missing ones a variable of their own."
        ) from error

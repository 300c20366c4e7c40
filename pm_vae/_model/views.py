"""Models that share all but a few attributes with the user's, which stays as it is."""

from collections.abc import Mapping

import pymc as pm
from pytensor.graph.basic import Variable


def view_of(model: pm.Model, **attributes: object) -> pm.Model:
    view = object.__new__(type(model))
    vars(view).update(vars(model), **attributes)
    return view


def starting_at(model: pm.Model, initial_values: Mapping[Variable, object]) -> pm.Model:
    return view_of(model, rvs_to_initial_values=initial_values)


def without_initial_values(model: pm.Model) -> pm.Model:
    """PyMC computes no pointwise densities of a model that has any."""
    return starting_at(model, dict.fromkeys(model.rvs_to_initial_values))

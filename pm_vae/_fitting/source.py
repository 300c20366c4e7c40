"""What the user wrote: a model, and the options that add graphs to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph.basic import Variable

from pm_vae._model.declared import Declared
from pm_vae._model.parameters import Parameters
from pm_vae._model.read import read
from pm_vae._model.structure import Structure
from pm_vae._q.handwritten import Choices, sort_choices
from pm_vae._q.program import check_latents


def double_precision() -> Any:
    """Our graphs are float64 whatever the user's floatX. A runner chooses its own precision."""
    return pytensor.config.change_flags(floatX="float64")


@dataclass
class Source:
    model: pm.Model
    choices: Choices
    structure: Structure


def read_source(
    model: pm.Model, local_rv: Any, more_obj_params: Any, more_replacements: Any, data: Any
) -> Source:
    if not isinstance(model, pm.Model):
        raise ValueError(f"model must be a pm.Model, not {type(model).__name__}.")
    if not (model.basic_RVs or model.potentials):
        raise ValueError("The model has no random variables. Declare some before fitting it.")

    def shape_of_data(names: Sequence[str]) -> tuple[int, ...] | None:
        if not isinstance(data, Mapping):
            return None if data is None else np.shape(data)
        given = {getattr(key, "name", key): values for key, values in data.items()}
        return next((np.shape(given[name]) for name in names if name in given), None)

    choices = sort_choices(model, local_rv)
    listed = [more_obj_params] if isinstance(more_obj_params, Variable) else more_obj_params
    parameters = Parameters(listed or ())
    declared = Declared(model, choices.graphs, more_replacements or {}, parameters, shape_of_data)
    structure = read(declared, parameters)
    check_latents(structure, choices)
    return Source(model, choices, structure)

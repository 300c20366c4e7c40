"""Any optimizer's steps, taken in the standard units of the weights on raw covariates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch
from pm_vae._data.rows import Rows
from pm_vae._data.sample import sample
from pm_vae._model.parameters import Parameter
from pm_vae._model.structure import Site
from pm_vae._problem import shears
from pm_vae._problem.rawness import raw_constants
from pm_vae._problem.shears import Shear, Unknown
from pm_vae._q.gaussians import Gaussian
from pm_vae._q.program import Program
from pm_vae._variational.settings import Settings

ByParameter = Mapping[Parameter, Variable]

# The rate of any other optimizer was chosen for the gradients as they are.
_ADAPTIVE = (pm.adam, pm.adamax, pm.adagrad, pm.adagrad_window, pm.adadelta, pm.rmsprop)


def _gaussian(program: Program, site: Site) -> Gaussian:
    # A model with twins has its own copy of each site.
    return next(x for own, x in program.gaussians.items() if own.name == site.name)


def _parameter(program: Program, unknown: Unknown) -> Parameter:
    return unknown if isinstance(unknown, Parameter) else _gaussian(program, unknown).mean


def _summed(x: Variable, shear: Shear, centres: np.ndarray, like: Parameter) -> Variable:
    """What the slopes `x` add to a predictor at the covariates' centres, for one intercept."""
    found = pt.dot(centres.T, x.reshape((len(shear.units), -1))).ravel()
    return pt.broadcast_to(found, (math.prod(like.shape),)).reshape(like.shape)


@dataclass(frozen=True)
class Units:
    """The linear map between the weights and their values on standardized covariates."""

    program: Program
    shears: Sequence[Shear] = ()

    @classmethod
    def of(cls, program: Program, settings: Settings, rows: Rows) -> "Units":
        structure, optimizer = program.structure, settings.optimizer
        is_adaptive = settings.own_optimizer or getattr(optimizer, "func", optimizer) in _ADAPTIVE
        has_covariates = not all(map(structure.observers, structure.model_inputs))
        if not (is_adaptive and (has_covariates or raw_constants(structure))):
            return cls(program)
        held: list[Unknown] = [p for p in structure.parameters if p.name in program.frozen]
        held += [site for site, x in program.gaussians.items() if x.mean.name in program.frozen]
        examples = sample(rows.dataset)
        found = shears.of_layers(structure, examples, held)
        # A fit that has started at its mode has better units for its slopes.
        if program.preconditioner.steps is None or not settings.own_optimizer:
            found += shears.of_slopes(structure, examples, held)
        return cls(program, found)

    def _scaled(self, x: Variable, shear: Shear, power: int) -> Variable:
        shape = _parameter(self.program, shear.slopes).shape
        return (x.reshape((len(shear.units), -1)) * shear.units[:, None] ** power).reshape(shape)

    def values(self, parameters: Sequence[Parameter]) -> dict[Parameter, Variable]:
        """The weights in standard units."""
        found = {p: p.variable for p in parameters}
        for shear in self.shears:
            slopes = _parameter(self.program, shear.slopes)
            found[slopes] = self._scaled(found[slopes], shear, 1)
        for shear in self.shears:
            for unknown, centres in shear.centres.items():
                slopes, target = (_parameter(self.program, x) for x in (shear.slopes, unknown))
                found[target] += _summed(slopes.variable, shear, centres, target)
        return found

    def gradients(self, gradients: ByParameter) -> dict[Parameter, Variable]:
        """The gradients by the weights in standard units."""
        found = dict(gradients)
        for shear in self.shears:
            slopes = _parameter(self.program, shear.slopes)
            own = gradients[slopes].reshape((len(shear.units), -1))
            for unknown, centres in shear.centres.items():
                other = gradients[_parameter(self.program, unknown)]
                if _is_layer(shear):
                    own = own - centres * other
                else:
                    own = own - (centres * other.ravel()).sum(axis=1, keepdims=True)
            found[slopes] = self._scaled(own, shear, -1)
        return found

    def updates(self, updates: Mapping[Variable, Variable]) -> dict[Variable, Variable]:
        """The weights after the moves that an optimizer has meant in standard units."""
        found, moves = dict(updates), {}
        for shear in self.shears:
            var = _parameter(self.program, shear.slopes).variable
            moves[var] = self._scaled(updates[var] - var, shear, -1)
            found[var] = var + moves[var]
        for shear in self.shears:
            for unknown, centres in shear.centres.items():
                slopes, target = (_parameter(self.program, x) for x in (shear.slopes, unknown))
                found[target.variable] -= _summed(moves[slopes.variable], shear, centres, target)
        return found


def _is_layer(shear: Shear) -> bool:
    return len(shear.units) < math.prod(shear.slopes.shape)


def first_spreads(program: Program, examples: Batch) -> dict[str, np.ndarray]:
    """Log sds at which the q of a slope starts no wider than it would on a scaled covariate."""
    found = {}
    for shear in shears.of_slopes(program.structure, examples):
        if isinstance(shear.slopes, Site):
            spread = _gaussian(program, shear.slopes).log_scale
            sizes = np.max(
                [shear.units, *(np.abs(x).max(axis=1) for x in shear.centres.values())], 0
            )
            start = spread.declaration.initializer(np.random.default_rng(0))
            found[spread.name] = start - np.log(sizes).reshape(spread.shape)
    return found

"""A q that is standard normal noise, which a template shapes into the variable.

The q of a series has this form, since each step's parameters depend on the draws before it. Its
density is that of the noise, and the Jacobian counts with the prior, as for any transform.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._model.structure import Site, Structure
from pm_vae._problem.by_step import step_size
from pm_vae._problem.unconstrained import size_of
from pm_vae._q import families
from pm_vae._q.q import Q


class Shaping(NamedTuple):
    """Templates on the noise, and on the placeholders in `once`."""

    # The name of this kind of q.
    kind: str
    value: Variable
    # For each row, the model's density of the noise.
    log_prior: Variable
    # What needs computing only once for all of a row's draws, by placeholder.
    once: Mapping[Variable, Variable]
    # About the most numbers in any array for one row.
    width: int
    # What stands in for `once` where NumPy would take too long.
    unsolved: Mapping[Variable, Variable] | None = None
    kl: Variable | None = None
    moments: tuple[Variable, Variable] | None = None


def noise_for(structure: Structure, site: Site) -> Variable:
    """A placeholder by (row, step, value), or by (row, value) for a variable without steps."""
    shape = (structure.n_steps, step_size(site)) if site.time_axis else (size_of([site]),)
    return pt.tensor(shape=(None, *shape))


@dataclass(frozen=True, eq=False, kw_only=True)
class ShapedNoise(Q):
    noise: Variable
    shaping: Shaping

    @classmethod
    def of(
        cls, structure: Structure, site: Site, noise: Variable, shaping: Shaping
    ) -> "ShapedNoise":
        shape = noise.type.shape[1:]
        params = [
            pt.specify_shape(pt.full((structure.n_rows, *shape), np.float64(x)), (None, *shape))
            for x in (0, 1)
        ]
        return cls(site, families.Normal(), params, shape, True, noise=noise, shaping=shaping)

    @property
    def base(self) -> Variable:
        return self.noise

    @property
    def has_path(self) -> bool:
        return False

    @property
    def value(self) -> Variable:
        return self.shaping.value

    @property
    def log_prior(self) -> Variable:
        return self.shaping.log_prior

    @property
    def closed_form_kl(self) -> Variable | None:
        return self.shaping.kl

    @property
    def templates(self) -> list[Variable]:
        return [*self.shaping.once.values(), self.value]

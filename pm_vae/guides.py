"""Guides for automatic encoders: ``pv.fit(local_rv={"z": pv.guides.FullRank()})``.

An automatic encoder reads all of a row's inputs, standardized. Continuous guides describe their
variable on PyMC's unconstrained scale, so they suit positive, interval and simplex variables too.
"""

from dataclasses import dataclass
from typing import ClassVar, final

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base import limits
from pm_vae._q import families
from pm_vae._q.encoder import Encoder, lower_triangle
from pm_vae._q.families import Family, Params
from pm_vae._q.flow import Flow
from pm_vae._q.guide import Guide

__all__ = [
    "IAF",
    "Diagonal",
    "Discrete",
    "FullRank",
    "Guide",
    "LowRank",
    "Recurrent",
    "set_default",
]


@final
@dataclass(frozen=True, kw_only=True)
class Diagonal(Guide):
    """A Gaussian with independent dimensions: the default for continuous variables.

    It takes the options of `Guide`.
    """

    def build(self, encoder: Encoder) -> tuple[Family, Params]:
        return families.Normal(), [encoder.loc, encoder.scale]


@final
@dataclass(frozen=True, kw_only=True)
class FullRank(Guide):
    """A Gaussian with any covariance. It takes the options of `Guide`."""

    def build(self, encoder: Encoder) -> tuple[Family, Params]:
        size = encoder.size
        loc, scale = encoder.loc, encoder.scale
        if size == 1:
            return families.Normal(), [loc, scale]
        below = lower_triangle(encoder.output("correlation", size * (size - 1) // 2), size)
        return families.MvNormal(), [loc, scale[:, :, None] * (np.eye(size) + below)]


@final
@dataclass(frozen=True)
class LowRank(Guide):
    """A Gaussian whose covariance is a diagonal plus a matrix of low rank.

    Parameters
    ----------
    rank : int
        The rank of that matrix. The other options are those of `Guide`.
    """

    rank: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "rank", limits.size("rank", self.rank))

    def build(self, encoder: Encoder) -> tuple[Family, Params]:
        size = encoder.size
        loc, scale = encoder.loc, encoder.scale
        limits.require_room_for(f"{encoder.name}.covariance", (8, size, size))
        factor = encoder.output("factor", size * self.rank, gain=1).reshape((-1, size, self.rank))
        chol = pt.linalg.cholesky(np.eye(size) + factor @ factor.mT)
        return families.MvNormal(), [loc, scale[:, :, None] * chol]


@final
@dataclass(frozen=True)
class IAF(Guide):
    """An inverse autoregressive flow, for posteriors that are skewed or curved.

    Its steps bend each dimension given the others, so in one dimension it is a Gaussian.

    Parameters
    ----------
    n_flows : int
        The number of autoregressive steps, which alternate in direction.
    flow_hidden : int
        Hidden units in each step. The other options are those of `Guide`.
    """

    n_flows: int = 2
    flow_hidden: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "n_flows", limits.depth("n_flows", self.n_flows))
        object.__setattr__(self, "flow_hidden", limits.size("flow_hidden", self.flow_hidden))

    def build(self, encoder: Encoder) -> tuple[Family, Params]:
        params = [encoder.loc, encoder.scale, encoder.output("context", self.flow_hidden, gain=1)]
        return Flow(f"{encoder.name}.flow", encoder.size, self.n_flows, self.flow_hidden), params


@final
@dataclass(frozen=True, kw_only=True)
class Recurrent(Guide):
    """Reads a series backwards, and draws each state given the one before.

    It is the default for a variable with steps, in a model with a chain and a network. It takes the
    options of `Guide`. The last of `hidden` is the size of its GRU, by default 32, or 64 for steps
    of over 8 numbers. Other layers, or a `network`, read each step before that. By default it is
    `given` the local variables that the model declares before its own.
    """

    is_recurrent: ClassVar[bool] = True


@final
@dataclass(frozen=True, kw_only=True)
class Discrete(Guide):
    """Independent probabilities: the default for Bernoulli and Categorical variables.

    It takes the options of `Guide`.
    """

    discrete: ClassVar[bool] = True

    def build(self, encoder: Encoder) -> tuple[Family, Params]:
        if encoder.support.kind == "binary":
            return families.Bernoulli(), [encoder.output("logit", encoder.size)]
        count = int(encoder.support.high) + 1
        logits = encoder.output("logit", encoder.size * count, gain=1)
        return families.Categorical(), [logits.reshape((-1, encoder.size, count))]


def set_default(variable: Variable, guide: Guide | Variable) -> None:
    """Choose the q that a local variable gets when `local_rv` names none for it.

    This lets a function that builds a model bring the encoder that suits it: a guide of this
    module, or a PyMC ``.dist()``.

    Examples
    --------
    >>> z = pm.Normal("z", 0, 1, dims=("row", "latent"))
    >>> pv.guides.set_default(z, pv.guides.FullRank())
    """
    if not isinstance(guide, Guide | Variable) or not hasattr(variable, "tag"):
        raise ValueError("set_default takes a model's variable and a guide such as FullRank().")
    variable.tag.pm_vae_guide = guide

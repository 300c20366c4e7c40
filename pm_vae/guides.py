"""Families for automatic encoders: ``pv.fit(local_rv={"z": pv.guides.FullRank()})``.

An automatic encoder reads all of a row's inputs, standardized. Continuous families describe their
variable on PyMC's unconstrained scale, so they suit positive, interval and simplex variables too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, final

from pytensor.graph.basic import Variable

from pm_vae._validate import whole_number

__all__ = ["IAF", "Diagonal", "Discrete", "FullRank", "Guide", "LowRank", "set_default"]


@dataclass(frozen=True, kw_only=True)
class Guide:
    """The options that all families share.

    Parameters
    ----------
    hidden : sequence of int, optional
        Sizes of the ReLU layers. Empty gives a linear encoder. By default there is one layer of
        400 for rows of more than 256 numbers, and otherwise two of 64 or 128.
    network : callable, optional
        In place of `hidden`: any function from tensor to tensor, such as ``pv.nets.Sequential``.
        A model's only input reaches it in its own shape, and several inputs as one matrix. A
        linear layer is added to give the family's parameters.
    given : sequence of str, optional
        Local or global variables on whose draws this q depends. By default, the local variables
        on which the prior depends.
    """

    hidden: Sequence[int] | None = None
    network: Callable[[Any], Any] | None = None
    given: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.hidden is not None and self.network is not None:
            raise ValueError("A guide takes either hidden or network. Leave one out.")
        if self.network is not None and not callable(self.network):
            raise ValueError("network must be a function of a tensor, such as pv.nets.MLP([64]).")
        if self.hidden is not None:
            sizes = [self.hidden] if isinstance(self.hidden, int) else self.hidden
            object.__setattr__(self, "hidden", tuple(whole_number("hidden", n) for n in sizes))
        if self.given is not None:
            names = self.given if isinstance(self.given, list | tuple) else [self.given]
            object.__setattr__(self, "given", tuple(getattr(v, "name", v) for v in names))


@final
@dataclass(frozen=True, kw_only=True)
class Diagonal(Guide):
    """A Gaussian with independent dimensions: the default for continuous variables.

    It takes the options of `Guide`.
    """


@final
@dataclass(frozen=True, kw_only=True)
class FullRank(Guide):
    """A Gaussian with any covariance. It takes the options of `Guide`."""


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
        object.__setattr__(self, "rank", whole_number("rank", self.rank))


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
        for name in ("n_flows", "flow_hidden"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))


@final
@dataclass(frozen=True, kw_only=True)
class Discrete(Guide):
    """Independent probabilities: the default for Bernoulli and Categorical variables.

    It takes the options of `Guide`.
    """


def set_default(variable: Any, guide: Any) -> None:
    """Choose the q that a local variable gets when `local_rv` names none for it.

    This lets a function that builds a model bring the encoder that suits it: a family of this
    module, or a PyMC ``.dist()``.

    Examples
    --------
    >>> z = pm.Normal("z", 0, 1, dims=("row", "latent"))
    >>> pv.guides.set_default(z, pv.guides.FullRank())
    """
    if not isinstance(guide, Guide | Variable) or not hasattr(variable, "tag"):
        raise ValueError("set_default takes a model's variable and a guide such as FullRank().")
    variable.tag.pm_vae_guide = guide

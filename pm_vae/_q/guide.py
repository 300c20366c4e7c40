"""The protocol of a guide: a recipe for the q of a local variable, on an automatic encoder."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pytensor.graph.basic import Variable

from pm_vae._base import limits
from pm_vae._base.described import Described
from pm_vae._q.encoder import Encoder
from pm_vae._q.families import Family, Params


@dataclass(frozen=True, kw_only=True)
class Guide(Described):
    """The options of every guide. For one of your own, subclass it and define `build`.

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
    network: Callable[[Variable], Variable] | None = None
    given: Sequence[str] | None = None
    # Whether it is for Bernoulli and Categorical variables.
    discrete: ClassVar[bool] = False
    # Whether it draws a series step by step.
    is_recurrent: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.hidden is not None and self.network is not None:
            raise ValueError("A guide takes either hidden or network. Leave one out.")
        if self.network is not None and not callable(self.network):
            raise ValueError("network must be a function of a tensor, such as pv.nets.MLP([64]).")
        if self.hidden is not None:
            sizes = [self.hidden] if isinstance(self.hidden, int) else self.hidden
            object.__setattr__(self, "hidden", tuple(limits.size("hidden", n) for n in sizes))
        if self.given is not None:
            names = self.given if isinstance(self.given, list | tuple) else [self.given]
            object.__setattr__(self, "given", tuple(getattr(v, "name", v) for v in names))

    def build(self, encoder: Encoder) -> Variable | tuple[Family, Params]:
        """The q of one variable, flattened, on PyMC's unconstrained scale.

        Returns
        -------
        TensorVariable or tuple
            The ``.dist()`` of a Normal, MvNormal, Laplace or StudentT; or a `Family` and its
            parameters, each with the rows first.
        """
        raise ValueError(
            f"{type(self).__name__} does not say what q is. Use a guide such as "
            "pv.guides.Diagonal(), or define its build method."
        )


def with_given(guide: Guide, names: Sequence[str]) -> Guide:
    """A copy that is given other variables. A user's guide may have any constructor."""
    other = copy.copy(guide)
    object.__setattr__(other, "given", tuple(names))
    return other

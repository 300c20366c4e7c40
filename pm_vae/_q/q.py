"""The q of one variable, as templates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pytensor.tensor as pt
from pymc.logprob.transforms import LogTransform, Transform
from pytensor.graph.basic import Variable

from pm_vae._graph import stable
from pm_vae._graph.walk import substitute
from pm_vae._model.structure import Site
from pm_vae._problem.unconstrained import log_prior_at, unconstrained, unconstrained_shape, value_at
from pm_vae._q import families, kl


@dataclass(frozen=True, eq=False)
class Q:
    """Every parameter has a leading axis: the rows, or length 1 for a global variable."""

    site: Site
    family: families.Family
    params: Sequence[Variable]
    # The shape of one draw from the family, which may be the variable flattened.
    shape: tuple[int, ...]
    # Whether the family describes the variable on PyMC's unconstrained scale.
    unconstrained: bool = False
    # Parts of `params` that need computing only once per row, by their placeholders there.
    hoisted: Mapping[Variable, Variable] = field(default_factory=dict)
    # Our variable for each weight that the family holds itself.
    weights: Mapping[Variable, Variable] = field(default_factory=dict)
    # For a twin: `params` as they would be if nothing were observed.
    unpinned: Sequence[Variable] = field(default=(), kw_only=True)
    # A discrete variable's posterior given its parents. Every draw from it has the same weight, so
    # it needs neither summing out nor a score-function gradient.
    is_exact: bool = field(default=False, kw_only=True)

    @classmethod
    def on_unconstrained_scale(
        cls,
        site: Site,
        family: families.Family,
        params: Sequence[Variable],
        shape: tuple[int, ...],
        *parts: Mapping[Variable, Variable],
    ) -> "Q":
        is_log = isinstance(site.transform, LogTransform) and not site.completes
        if is_log and isinstance(family, families.Normal):
            # The same q, in a form that has closed-form moments and KL rules.
            return cls(site, families.LogNormal(), params, shape, False, *parts)
        return cls(site, family, params, shape, site.transform is not None, *parts)

    @cached_property
    def base(self) -> Variable:
        """The placeholder for what the family draws, from which `value` follows."""
        return pt.tensor(dtype=self.site.value.dtype, shape=(None, *self.shape))

    @property
    def has_path(self) -> bool:
        """Whether gradients reach an encoder through this variable's draws."""
        return self.site.per_row and not self.site.discrete

    def trainable(self, graph: Variable) -> Variable:
        return substitute([graph], dict(self.weights))[0] if self.weights else graph

    @property
    def _transform(self) -> Transform | None:
        return self.site.transform if self.unconstrained else None

    @cached_property
    def _linked(self) -> Variable:
        site, value = self.site, self.family.link(self.base)
        shape = unconstrained_shape(site) if self.unconstrained else site.shape
        if shape != self.shape:
            value = value.reshape((-1, *shape))
        return value if site.per_row else value.reshape(shape)

    @cached_property
    def value(self) -> Variable:
        """The variable's value, from `base`."""
        return value_at(self.site, self._linked, self._transform)

    @cached_property
    def base_of_value(self) -> Variable:
        """The inverse: `base`, from the variable's value."""
        value = self.site.value
        if self.unconstrained:
            value = unconstrained(self.site, value)
        return self.family.unlink(value.reshape((-1, *self.shape)))

    @cached_property
    def log_prior(self) -> Variable:
        """The prior density on the scale that the family describes."""
        return log_prior_at(self.site, self._linked, self._transform)

    @cached_property
    def slots(self) -> list[Variable]:
        """Placeholders for the parameters, so that each is computed once."""
        return [
            pt.tensor(dtype="float64", shape=(None, *param.type.shape[1:])) for param in self.params
        ]

    @cached_property
    def log_density(self) -> Variable:
        return self.trainable(self.family.log_density(self.base, self.slots))

    @cached_property
    def closed_form_kl(self) -> Variable | None:
        """KL from the prior given both one's parents, if a rule gives it."""
        if self.unconstrained or self.shape != self.site.shape or self.site.completes:
            return None
        if self.is_exact:
            return None
        q = self.family.rv(self.slots)
        if q is None or not kl.has_rule(q, self.site.rv):
            return None
        return stable.stabilize(kl.closed_form(q, self.site.rv))

    @property
    def templates(self) -> list[Variable]:
        """All that drawing the variable reads."""
        return [*self.params, *self.hoisted.values(), self.value]

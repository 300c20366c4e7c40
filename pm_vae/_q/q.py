"""The q of one variable, as templates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pytensor.tensor as pt
from pymc.logprob.transforms import LogTransform
from pytensor.graph.basic import Variable

from pm_vae._graph import stable
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.walk import substitute
from pm_vae._model.densities import deterministic
from pm_vae._model.structure import Site
from pm_vae._q import families, kl


def unconstrained_shape(site: Site) -> tuple[int, ...]:
    """The shape of one row of a variable, or of a global one, on the unconstrained scale."""
    if site.transform is None or getattr(site.transform, "ndim_supp", None) == 0:
        return site.shape
    value = pt.tensor(shape=(2, *site.shape) if site.per_row else site.shape)
    forward = site.transform.forward(value, *site.rv.owner.inputs)
    return ShapeReader({}).shape(forward)[site.per_row :]


@dataclass(frozen=True, eq=False)
class Q:
    """Every parameter has a leading axis: the rows, or length 1 for a global variable."""

    site: Site
    family: families.Family
    params: Sequence[Variable]
    # Of one draw from the family, which may be the variable flattened.
    shape: tuple[int, ...]
    # Whether the family describes the variable on PyMC's unconstrained scale.
    unconstrained: bool = False
    # Parts of `params` that need computing only once per row, by their placeholders there.
    hoisted: Mapping[Variable, Variable] = field(default_factory=dict)
    # Our variable for each weight that the family holds itself.
    weights: Mapping[Variable, Variable] = field(default_factory=dict)
    # For a twin: `params` as they would be if nothing were observed.
    unpinned: Sequence[Variable] = field(default=(), kw_only=True)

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
        site, value = self.site, self._linked
        if self.unconstrained:
            value = deterministic(site.transform.backward(value, *site.rv.owner.inputs))
        if site.completes and not site.discrete:
            return pt.switch(pt.isnan(site.data), value, site.data)
        return value

    @cached_property
    def base_of_value(self) -> Variable:
        """The inverse: `base`, from the variable's value."""
        site, value = self.site, self.site.value
        if self.unconstrained:
            value = deterministic(site.transform.forward(value, *site.rv.owner.inputs))
        return self.family.unlink(value.reshape((-1, *self.shape)))

    @cached_property
    def log_prior(self) -> Variable:
        """The prior density on the scale that the family describes."""
        site, density, base = self.site, self.site.log_density, self._linked
        if self.unconstrained:
            jacobian = deterministic(site.transform.log_jac_det(base, *site.rv.owner.inputs))
            ndim = min(density.ndim, jacobian.ndim)
            density = sum(x.sum(axis=list(range(ndim, x.ndim))) for x in (density, jacobian))
        if site.completes and not site.discrete:
            # Nothing reads the base of an observed cell, so any density integrates it out.
            unused = families.Normal().log_density(base, [pt.zeros_like(base), pt.ones_like(base)])
            return pt.switch(pt.isnan(site.data), density, unused)
        return density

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
        q = self.family.rv(self.slots)
        if q is None or not kl.has_rule(q, self.site.rv):
            return None
        return stable.stabilize(kl.closed_form(q, self.site.rv))

    @property
    def templates(self) -> list[Variable]:
        """All that drawing the variable reads."""
        return [*self.params, *self.hoisted.values(), self.value]

    @property
    def n_outcomes(self) -> int:
        """For a discrete variable, how many values each element takes."""
        is_binary = isinstance(self.family, families.Bernoulli)
        return 2 if is_binary else self.params[0].type.shape[-1]

"""A model together with the q of each of its variables."""

import graphlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pm_vae._base import hashed
from pm_vae._base.limits import require_room_for
from pm_vae._base.validate import quoted
from pm_vae._data.sample import Scale
from pm_vae._graph.walk import leaves
from pm_vae._integrate.newton import n_points
from pm_vae._model.parameters import Parameter
from pm_vae._model.structure import Input, Observations, Site, Structure
from pm_vae._model.support import support_of
from pm_vae._q.automatic import automatic
from pm_vae._q.features import features
from pm_vae._q.form import Form
from pm_vae._q.gaussians import Gaussian, gaussians
from pm_vae._q.guide import Guide, with_given
from pm_vae._q.handwritten import Choices, handwritten
from pm_vae._q.joint import MOST_VALUES, Joint, joint, size_of
from pm_vae._q.pinning import pinned
from pm_vae._q.q import Q

# Discrete variables are summed out while a row has at most this many joint outcomes.
MOST_OUTCOMES = 64
# Up to this many continuous values in a row get one q with correlations.
_FEW_LOCAL_VALUES = 16


def check_latents(structure: Structure, choices: Choices) -> None:
    for site in structure.latents:
        require_room_for(site.name, (8,) * site.per_row + site.shape)
        if not site.per_row and site.name in choices.names:
            raise ValueError(
                f"{site.name!r} is in local_rv but does not have one entry per data row. Give it "
                "the rows as its first axis, or leave it out to fit it as a global variable."
            )
        is_simple = site.per_row and support_of(site.rv).kind in ("binary", "categories")
        if site.discrete and not is_simple:
            raise ValueError(
                f"{site.name!r} is a discrete {'local' if site.per_row else 'global'} variable "
                f"({site.distribution}). Only local Bernoulli and Categorical variables can be "
                "fitted; marginalize it, for example with pm.Mixture, or use pm.sample."
            )
        if getattr(site.transform, "name", None) == "circular":
            raise ValueError(
                f"{site.name!r} is circular, and a Gaussian q has no density on the circle. Use "
                "default_transform=pm.distributions.transforms.Interval(-np.pi, np.pi)."
            )


def _to_solve(structure: Structure, choices: Choices, form: Form) -> list[Site]:
    """A group's continuous variables without a chosen q, if they are few and cheap enough."""
    if not (structure.observations or form.solved) or structure.has_deep_network:
        return []
    chosen = () if form.solved else {*choices.graphs, *choices.guides, *choices.with_default}
    sites = [site for site in structure.locals if not (site.discrete or site.label in chosen)]
    return sites if size_of(sites) <= MOST_VALUES else []


def _guide(
    structure: Structure, choices: Choices, form: Form, site: Site, solved: Sequence[Site]
) -> Guide:
    """The guide of a variable that has an automatic encoder."""
    guide = choices.guides.get(site.label) or choices.defaults[site.label]
    if solved and (guide.given is None or form.solved):
        read = structure.local_parents(site)
        names = [x.name for x in read] if guide.given is None else guide.given
        return with_given(guide, [name for name in names if name not in [x.label for x in solved]])
    continuous = [x for x in structure.declared_locals if not x.discrete]
    is_ours = not (choices.graphs or choices.guides or choices.with_default or site.discrete)
    if not (is_ours and form.correlated and not structure.has_deep_network):
        return guide
    if site.completes or size_of(continuous) > _FEW_LOCAL_VALUES:
        return guide
    # Each is given all before it, which makes one q of them.
    before = dict.fromkeys([*structure.local_parents(site), *continuous[: continuous.index(site)]])
    return with_given(choices.correlated, [x.name for x in before])


def _parents(qs: Sequence[Q], solved: Joint | None) -> dict[Q, list[Q]]:
    used = {q: set(leaves(q.templates)) - {q.base} for q in qs}
    for q in solved.qs if solved else ():
        used[q] |= {site.value for site in solved.given} if solved else set()
    return {q: [other for other in qs if {other.site.value, other.base} & used[q]] for q in qs}


@dataclass(frozen=True, eq=False)
class Program:
    """All that is fixed about a fit's mathematics."""

    structure: Structure
    # In an order in which they can be drawn.
    qs: tuple[Q, ...]
    # The variables whose draws each q reads.
    parents: Mapping[Q, list[Q]]
    gaussians: Mapping[Site, Gaussian]
    # The model's point estimates, and the weights of every q.
    parameters: tuple[Parameter, ...]
    scaling: Mapping[str, Scale]
    # The inputs whose missing cells the automatic encoders are told about.
    masked: frozenset[Input]
    # What the user chose in `local_rv`. None marks a hand-written q.
    chosen: Mapping[str, Guide | None]
    joint: Joint | None
    choices: Choices
    form: Form

    @classmethod
    def build(
        cls,
        structure: Structure,
        choices: Choices,
        scaling: Mapping[str, Scale],
        masked: Collection[Input],
        form: Form,
    ) -> "Program":
        parameters = structure.parameters.copy()
        shared = gaussians(structure, parameters, scaling, form)
        qs, inputs = [x.q for x in shared.values()], features(structure, scaling, masked)
        sites = _to_solve(structure, choices, form)
        solved = joint(structure, parameters, sites, scaling) if sites else None
        qs += solved.qs if solved else []
        for site in (site for site in structure.locals if site not in sites):
            if site.label in choices.graphs:
                q = handwritten(structure, site)
            else:
                guide = _guide(structure, choices, form, site, sites)
                q = automatic(structure, parameters, site, guide, inputs, sites, scaling, shared)
            qs.append(pinned(q) if site.completes else q)
        parents = _parents(qs, solved)
        try:
            ordered = tuple(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as error:
            names = quoted({q.site.name: None for q in error.args[1]})
            raise ValueError(
                f"The q of {names} depend on each other in a circle. Break it, for example with "
                "given=[] in a guide."
            ) from None
        chosen = {**choices.guides, **dict.fromkeys(choices.graphs)}
        return cls(
            structure,
            ordered,
            parents,
            shared,
            tuple(parameters),
            scaling,
            frozenset(masked),
            chosen,
            solved,
            choices,
            form,
        )

    def _follows(self, site: Site, ancestor: Q) -> bool:
        parents = [q for p in self.qs if p.site is site for q in self.parents[p]]
        return any(q is ancestor or self._follows(q.site, ancestor) for q in parents)

    def has_closed_form(self, q: Q) -> bool:
        """Whether a closed-form KL is valid.

        Given its prior's parents a variable must still have its q as its distribution. That fails
        if one of those parents is drawn given the variable itself.
        """
        prior_parents = self.structure.sites_of([q.site.rv])
        return q.closed_form_kl is not None and not any(
            self._follows(parent, q) for parent in prior_parents
        )

    @cached_property
    def enumerable(self) -> list[Q]:
        chosen, outcomes = [], 1
        discrete = [q for q in self.qs if q.site.discrete]
        for q in sorted(discrete, key=lambda p: p.n_outcomes**p.site.size):
            outcomes *= q.n_outcomes**q.site.size
            if outcomes <= MOST_OUTCOMES:
                chosen.append(q)
        return chosen

    @property
    def solved(self) -> list[Q]:
        return self.joint.qs if self.joint else []

    @property
    def local_qs(self) -> list[Q]:
        return [q for q in self.qs if q.site.per_row]

    @cached_property
    def scored(self) -> list[Q]:
        """The discrete variables that are drawn, and get a score-function gradient."""
        return [q for q in self.qs if q.site.discrete and q not in self.enumerable]

    def global_keys(self, seed: int, numbers: np.ndarray | int) -> np.ndarray:
        """A calibrated fit's draws are taken in turn, so that none repeats before all have come."""
        if self.form.draws is None:
            return hashed.key(seed, "global", numbers)
        return (np.atleast_1d(numbers) + seed % len(self.form.draws)).astype("uint64")

    def table(self, site: Site) -> np.ndarray | None:
        """A calibrated global variable's part of the draws."""
        if self.form.draws is None or site.per_row:
            return None
        return self.form.draws[:, self.gaussians[site].place]

    @cached_property
    def row_width(self) -> int:
        """About the most numbers that one of the model's own arrays holds for a row."""
        axes = self.structure.observations
        return max([self.structure.width, *(math.ceil(x.width * self.usual_size(x)) for x in axes)])

    def usual_size(self, axis: Observations | None) -> float:
        """The mean number of observations in a training group; 1 for the rows themselves."""
        return 1.0 if axis is None else float(self.scaling[axis.index.name].centre)

    @cached_property
    def width(self) -> int:
        """About the most numbers that one array holds for a row and a draw."""
        outcomes = math.prod(q.n_outcomes**q.site.size for q in self.enumerable)
        hidden = [part.type.shape[-1] or 1 for q in self.qs for part in q.hoisted]
        latent = sum(site.size for site in self.structure.locals)
        solving = [n_points(self.joint.size) * self.joint.size] if self.joint else []
        return max(8, self.row_width, outcomes * latent, *hidden, *solving)

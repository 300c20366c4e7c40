"""A model together with the q of each of its variables."""

import graphlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pm_vae._base import hashed
from pm_vae._base.validate import quoted
from pm_vae._graph.walk import leaves
from pm_vae._integrate.density import MOST_VALUES_IN_A_ROW, RowDensity
from pm_vae._integrate.newton import n_points
from pm_vae._model.parameters import Parameter
from pm_vae._model.series import is_live
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._problem.outcomes import n_outcomes
from pm_vae._problem.scaling import Scaling
from pm_vae._problem.unconstrained import size_of
from pm_vae._q.automatic import automatic
from pm_vae._q.chained import band_of, chained
from pm_vae._q.features import features
from pm_vae._q.form import GuideChoice, PosteriorAsNoise, Preconditioner
from pm_vae._q.gaussians import Gaussian, gaussians
from pm_vae._q.guide import Guide, with_given
from pm_vae._q.handwritten import Choices, handwritten
from pm_vae._q.joint import Joint, joint
from pm_vae._q.pinning import pinned
from pm_vae._q.q import Q
from pm_vae._q.recurrent import recurrent
from pm_vae._q.shaped import ShapedNoise

# Discrete variables are summed out while a row has at most this many joint outcomes.
_MOST_SUMMED_OUTCOMES = 64
# Up to this many continuous values in a row get one q with correlations.
_MOST_CORRELATED_VALUES = 16
# The most values that one step's terms may read, for a series to be solved for.
_WIDEST_WINDOW = 32


def _is_chosen(choices: Choices, site: Site) -> bool:
    return site.label in (*choices.graphs, *choices.guides, *choices.with_default)


def _to_solve(structure: Structure, choices: Choices, guiding: GuideChoice) -> list[Site]:
    if guiding.solved == "none":
        return []
    sites = structure.continuous_locals
    if guiding.solved == "unchosen":
        sites = [site for site in sites if not _is_chosen(choices, site)]
    if any(site.time_axis for site in sites):
        return sites if band_of(structure, sites).width <= _WIDEST_WINDOW else []
    return sites if size_of(sites) <= MOST_VALUES_IN_A_ROW else []


def _guide(
    structure: Structure, choices: Choices, guiding: GuideChoice, site: Site, solved: Sequence[Site]
) -> Guide:
    """The guide of a variable that has an automatic encoder."""
    guide = choices.guides.get(site.label) or choices.defaults[site.label]
    if site.time_axis and not (site.discrete or _is_chosen(choices, site)):
        guide = choices.recurrent
    if guide.is_recurrent and guide.given is None:
        earlier = structure.locals[: structure.locals.index(site)]
        return with_given(guide, [x.label for x in earlier if x not in solved])
    if solved and (guide.given is None or guiding.solved == "all"):
        read = structure.local_parents(site)
        names = [x.name for x in read] if guide.given is None else guide.given
        return with_given(guide, [name for name in names if name not in [x.label for x in solved]])
    continuous = [x for x in structure.declared_locals if not x.discrete]
    is_ours = not (choices.graphs or choices.guides or choices.with_default or site.discrete)
    is_few = size_of(continuous) <= _MOST_CORRELATED_VALUES
    if not (is_ours and is_few and guiding.correlated) or site.completes or structure.series:
        return guide
    # Each is given all before it, which makes one q of them.
    before = dict.fromkeys([*structure.local_parents(site), *continuous[: continuous.index(site)]])
    return with_given(choices.correlated, [x.name for x in before])


def _parents(qs: Sequence[Q], solved: Joint | None) -> dict[Q, list[Q]]:
    # All noise that is to be shaped is drawn first.
    noise = {q.base for q in qs if isinstance(q, ShapedNoise)}
    used = {q: set(leaves(q.templates)) - {q.base} - noise for q in qs}
    if solved:
        for q in solved.qs:
            used[q] |= {site.value for site in solved.density.given}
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
    scaling: Scaling
    # The inputs whose missing cells the automatic encoders are told about.
    masked: frozenset[Input]
    # What the user chose in `local_rv`. None marks a hand-written q.
    chosen: Mapping[str, Guide | None]
    joint: Joint | None
    choices: Choices
    guiding: GuideChoice
    preconditioner: Preconditioner
    # A calibrated fit has one.
    posterior: PosteriorAsNoise | None
    # By weight, the rows that training leaves as they are.
    frozen: Mapping[str, np.ndarray]
    # The qs that follow a series' chain, and are solved for.
    chained: Sequence[Q]
    # Whether the same weights make a q for series of any length.
    is_any_length: bool

    @classmethod
    def build(
        cls,
        structure: Structure,
        scaling: Scaling,
        masked: Collection[Input],
        choices: Choices,
        guiding: GuideChoice,
        preconditioner: Preconditioner,
        posterior: PosteriorAsNoise | None = None,
        frozen: Mapping[str, np.ndarray] | None = None,
        skips_padding: bool = False,
    ) -> "Program":
        """If it `skips_padding`, its scores are right, but its values there mean nothing."""
        parameters = structure.parameters.copy()
        basis = posterior.chol if posterior else preconditioner.basis
        shared = gaussians(structure, parameters, scaling.variables, guiding.full_rank, basis)
        qs, along = [x.q for x in shared.values()], list[ShapedNoise]()
        sites, solved = _to_solve(structure, choices, guiding), None
        if any(site.time_axis for site in sites):
            along = chained(
                structure, sites, scaling, is_live(structure) if skips_padding else None
            )
            qs += along
        elif sites:
            solved = joint(RowDensity(structure, sites, scaling), parameters)
            qs += solved.qs
        others = [site for site in structure.locals if site not in sites]
        guides = {
            site: _guide(structure, choices, guiding, site, sites)
            for site in others
            if site.label not in choices.graphs
        }
        is_any_length = bool(structure.series) and not choices.graphs
        is_any_length &= all(x.is_recurrent for site, x in guides.items() if site.time_axis)
        needs_summary = is_any_length and not all(x.is_recurrent for x in guides.values())
        inputs = features(structure, scaling, masked, needs_summary)
        for site in others:
            guide = guides.get(site)
            if guide and guide.is_recurrent:
                parts = (scaling, shared, skips_padding)
                qs.append(recurrent(structure, parameters, site, guide, *parts))
                continue
            if guide is None:
                q = handwritten(structure, site, choices)
            else:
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
            guiding,
            preconditioner,
            posterior,
            frozen or {},
            along,
            is_any_length,
        )

    @property
    def basis(self) -> np.ndarray | None:
        """The units of the global variables' q, where they are not their own."""
        return self.posterior.chol if self.posterior else self.preconditioner.basis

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

    @property
    def inexact_discrete(self) -> list[Q]:
        return [q for q in self.qs if q.site.discrete and not q.is_exact]

    @cached_property
    def enumerable(self) -> list[Q]:
        chosen, outcomes = [], 1
        for q in sorted(self.inexact_discrete, key=lambda q: n_outcomes([q.site])):
            outcomes *= n_outcomes([q.site])
            if outcomes <= _MOST_SUMMED_OUTCOMES:
                chosen.append(q)
        return chosen

    @property
    def solved(self) -> Sequence[Q]:
        return self.joint.qs if self.joint else self.chained

    @property
    def shaped(self) -> list[ShapedNoise]:
        return [q for q in self.qs if isinstance(q, ShapedNoise)]

    @property
    def local_qs(self) -> list[Q]:
        return [q for q in self.qs if q.site.per_row]

    @cached_property
    def scored(self) -> list[Q]:
        """The discrete variables that are drawn, and get a score-function gradient."""
        return [q for q in self.inexact_discrete if q not in self.enumerable]

    def global_keys(self, seed: int, numbers: np.ndarray | int) -> np.ndarray:
        """A calibrated fit's draws are taken in turn, so that none repeats before all have come."""
        if self.posterior is None:
            return hashed.key(seed, "global", numbers)
        return (np.atleast_1d(numbers) + seed % len(self.posterior.noise)).astype("uint64")

    def global_numbers(self, seed: int, count: int) -> np.ndarray:
        """The numbers of the global draws that make a chain, for `global_keys`."""
        if self.posterior is None:
            return np.arange(count)
        return np.argsort(self.posterior.positions(count, seed), kind="stable")

    def table(self, site: Site) -> np.ndarray | None:
        """A calibrated global variable's part of the draws."""
        if self.posterior is None or site.per_row:
            return None
        return self.posterior.noise[:, self.gaussians[site].place]

    @cached_property
    def width(self) -> int:
        """About the most numbers that one array holds for a row and a draw."""
        hidden = [part.type.shape[-1] or 1 for q in self.qs for part in q.hoisted]
        hidden += [q.shaping.width for q in self.shaped]
        latent = sum(site.size for site in self.structure.locals)
        latent *= n_outcomes([q.site for q in self.enumerable])
        size = self.joint.density.size if self.joint else 0
        own = self.scaling.row_width(self.structure)
        return max(8, own, latent, *hidden, n_points(size) * size)

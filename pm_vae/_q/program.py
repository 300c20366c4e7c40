"""A model together with the q of each of its variables."""

import graphlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from pm_vae import guides
from pm_vae._data.sample import Scale
from pm_vae._graph.walk import leaves
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._model.support import support_of
from pm_vae._q.automatic import encoder, global_proposals
from pm_vae._q.features import features
from pm_vae._q.handwritten import Choices, handwritten
from pm_vae._q.proposal import Proposal
from pm_vae._validate import quoted

# Discrete variables are summed out while a row has at most this many joint outcomes.
MOST_OUTCOMES = 64


def check_latents(structure: Structure, choices: Choices) -> None:
    for site in structure.latents:
        if not site.per_row and site.name in (*choices.graphs, *choices.guides):
            raise ValueError(
                f"{site.name!r} is in local_rv but does not have one entry per data row. Give it "
                "the rows as its first axis, or leave it out to fit it as a global variable."
            )
        is_simple = site.per_row and support_of(site.rv).kind in ("binary", "categories")
        if site.discrete and not is_simple:
            raise ValueError(
                f"{site.name!r} is a discrete {'local' if site.per_row else 'global'} variable "
                f"({site.distribution}). Only local Bernoulli and Categorical variables can be "
                "fitted; marginalize it, for example with pm.Mixture."
            )
        if getattr(site.transform, "name", None) == "circular":
            raise ValueError(
                f"{site.name!r} is circular, and a Gaussian q has no density on the circle. Use "
                "default_transform=pm.distributions.transforms.Interval(-np.pi, np.pi)."
            )


@dataclass(eq=False)
class Program:
    structure: Structure
    # In an order in which they can be drawn.
    proposals: list[Proposal]
    scaling: Mapping[str, Scale]
    # The inputs whose missing cells the automatic encoders are told about.
    masked: frozenset[Input]

    @classmethod
    def build(
        cls,
        structure: Structure,
        choices: Choices,
        scaling: Mapping[str, Scale],
        masked: Collection[Input],
        full_rank: bool,
    ) -> "Program":
        proposals, deviations = global_proposals(structure, scaling, full_rank)
        inputs = features(structure, scaling, masked)
        for site in structure.locals:
            if site.name in choices.graphs:
                proposals.append(handwritten(structure, site))
            else:
                default = guides.Discrete() if site.discrete else guides.Diagonal()
                guide = choices.guides.get(site.name) or choices.defaults[site.name] or default
                proposals.append(encoder(structure, site, guide, inputs, scaling, deviations))
        program = cls(structure, proposals, scaling, frozenset(masked))
        try:
            program.proposals = list(graphlib.TopologicalSorter(program.parents).static_order())
        except graphlib.CycleError as error:
            names = quoted({proposal.site.name: None for proposal in error.args[1]})
            raise ValueError(
                f"The q of {names} depend on each other in a circle. Break it, for example with "
                "given=[] in a guide."
            ) from None
        return program

    @cached_property
    def parents(self) -> dict[Proposal, list[Proposal]]:
        """The variables whose draws each q reads."""
        used = {proposal: set(leaves(proposal.templates)) for proposal in self.proposals}
        return {
            proposal: [
                other
                for other in self.proposals
                if other.site.value in used[proposal]
                or (other is not proposal and other.base in used[proposal])
            ]
            for proposal in self.proposals
        }

    def _follows(self, site: Site, ancestor: Proposal) -> bool:
        parents = [q for p in self.proposals if p.site is site for q in self.parents[p]]
        return any(q is ancestor or self._follows(q.site, ancestor) for q in parents)

    def has_closed_form(self, proposal: Proposal) -> bool:
        """Whether a closed-form KL is valid.

        Given its prior's parents a variable must still have its q as its distribution. That fails
        if one of those parents is drawn given the variable itself.
        """
        prior_parents = self.structure.sites_of([proposal.site.rv])
        return proposal.closed_form_kl is not None and not any(
            self._follows(parent, proposal) for parent in prior_parents
        )

    @cached_property
    def enumerable(self) -> list[Proposal]:
        chosen, outcomes = [], 1
        discrete = [proposal for proposal in self.proposals if proposal.site.discrete]
        for proposal in sorted(discrete, key=lambda p: p.n_outcomes**p.site.size):
            outcomes *= proposal.n_outcomes**proposal.site.size
            if outcomes <= MOST_OUTCOMES:
                chosen.append(proposal)
        return chosen

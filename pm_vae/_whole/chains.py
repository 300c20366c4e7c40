"""Several chains around the sparse Gaussian: their warm-up, and a run until they have converged."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pm_vae._marginal import bridge
from pm_vae._marginal.calibration import GlobalDraws
from pm_vae._marginal.convergence import Convergence, convergence
from pm_vae._marginal.proposal import Proposal
from pm_vae._marginal.run import Run
from pm_vae._model.refusals import Refusal
from pm_vae._whole.chain import Chain, Kernel
from pm_vae._whole.conditionals import Anchor, Conditional, by_cells, refitted
from pm_vae._whole.costs import Overrun
from pm_vae._whole.field import Field


@dataclass(frozen=True)
class Tuning:
    """How the chains adapt, and when they are given up.

    Attributes
    ----------
    windows
        Steps of each chain between changes of the kernel, where `tune` is not given.
    drift, most_repeats
        In standard deviations. While the scales' centre moves by more, a window is repeated.
    anchor_within
        In standard deviations. An anchor that is farther from the scales' centre is moved there.
    acceptance, most_kicks
        What the moves of the noise aim at, and the most kicks that they may take for it.
    scouts
        The share of the scales' proposals that reach far, since a chain sticks in a tail that the
        proposal lacks. Each far cell costs a factorization, so with cells they wait for a failure.
    longest_stay
        The share of a run that a chain may spend at one place, before the run counts as warm-up.
    walks_below, least_acceptance
        Of the scales' proposals. Below the first, a random walk helps out. Below the second, a
        Gaussian that is scaled from its cell must be factorized anew.
    refits_below
        In kicks. A cheaper factorization is made at each step.
    most_lengthening, most_thinning
        By how much a run grows at once, since a new proposal may mend it; and steps for each draw.
    proposals
        Draws of q for the marginal likelihood.
    """

    windows: tuple[int, ...] = (15, 25, 50, 110)
    drift: float = 1.0
    most_repeats: int = 12
    anchor_within: float = 2.0
    acceptance: float = 0.9
    most_kicks: int = 48
    scouts: float = 0.25
    longest_stay: float = 0.04
    walks_below: float = 0.25
    least_acceptance: float = 0.4
    refits_below: float = 3.0
    most_lengthening: float = 2.5
    most_thinning: int = 12
    proposals: int = 150


TUNING = Tuning()
# Steps after which the main thread looks for a Ctrl-C.
_STEPS_AT_ONCE = 25


class _Trace(NamedTuple):
    # The scales and then the field, by (chain, draw, value), and each statistic by (chain, draw).
    draws: np.ndarray
    statistics: dict[str, np.ndarray]
    # The mean gradient of log p - log q by the noise.
    force: np.ndarray


class Chains:
    def __init__(self, field: Field, anchor: Anchor, run: Run, rng: np.random.Generator) -> None:
        self._field, self._anchor, self._run, self._rng = field, anchor, run, rng
        self._n_scales = len(anchor.peak.point)
        self._refits = field.costs.factorization < TUNING.refits_below * field.costs.kick
        self._budget = field.costs.budget * max(1, run.n_chains * run.length / 2000)
        self._has_failed = False
        proposal = self._scouting(Proposal.plain(anchor.peak.point, anchor.peak.factor))
        shift = np.zeros(field.density.size)
        self._kernel = Kernel(field.density.gradient, self._conditional(), proposal, shift)
        self._chains = [Chain(self._kernel, anchor.peak.point, x) for x in rng.spawn(run.n_chains)]

    def _conditional(self) -> Conditional:
        if self._refits:
            return refitted(self._field.laplace, self._anchor)
        return by_cells(self._field.laplace, self._anchor, self._field.is_bounded)

    def _scouting(self, proposal: Proposal) -> Proposal:
        is_worth_it = self._n_scales and (self._refits or self._has_failed)
        return proposal._replace(scouts=TUNING.scouts) if is_worth_it else proposal

    def _use(self, kernel: Kernel) -> None:
        self._kernel = kernel
        for chain in self._chains:
            chain.use(self._kernel)

    @property
    def _seconds_per_step(self) -> float:
        costs = self._field.costs
        seconds = (self._kernel.n_kicks + 1) * costs.kick
        if not self._n_scales:
            return seconds
        return seconds + (costs.factorization if self._refits else costs.kick)

    def _require_time_for(self, n_steps: float) -> None:
        if len(self._chains) * n_steps * self._seconds_per_step > self._budget:
            raise Overrun("The chains would take longer than NUTS.")

    def _advance(self, length: int, thinning: float = 1) -> _Trace:
        self._require_time_for(length * thinning)
        self._budget -= len(self._chains) * length * thinning * self._seconds_per_step
        shape, size = (len(self._chains), length), self._field.density.size
        draws, forces = np.empty((*shape, self._n_scales + size)), np.zeros((shape[0], size))
        numbers = np.empty((6, *shape))

        def advance(task: tuple[int, range]) -> None:
            chain, places = task
            for place in places:
                count = int((place + 1) * thinning) - int(place * thinning)
                steps = [self._chains[chain].step() for _ in range(count)]
                last, position = steps[-1], steps[-1].position
                draws[chain, place] = np.concatenate([last.scales, position.values])
                forces[chain] += position.force
                numbers[:, chain, place] = (
                    *(position.log_density, position.excess, last.energy, last.acceptance),
                    *(last.scale_acceptance, any(x.has_diverged for x in steps)),
                )

        for first in range(0, length, _STEPS_AT_ONCE):
            places = range(first, min(first + _STEPS_AT_ONCE, length))
            tasks = [(chain, places) for chain in range(shape[0])]
            self._field.each(advance, tasks, self._seconds_per_step / (self._kernel.n_kicks + 1))
        names = ("lp", "excess", "energy", "acceptance_rate", "scale_acceptance", "diverging")
        statistics: dict[str, np.ndarray] = dict(zip(names, numbers))
        statistics["diverging"] = statistics["diverging"] > 0
        statistics["n_steps"] = np.full(shape, self._kernel.n_kicks)
        return _Trace(draws, statistics, forces.sum(axis=0) / math.prod(shape))

    def _matched(self, trace: _Trace) -> Proposal:
        scales = trace.draws[..., : self._n_scales]
        n_moves, old = np.diff(scales, axis=1).any(axis=2).sum(), self._kernel.proposal
        if n_moves < 2:
            return self._scouting(Proposal.plain(old.mean, old.spread / 2))
        flat = scales.reshape(-1, self._n_scales)
        return self._scouting(old.matched(flat, np.full(len(flat), 1 / len(flat)), n_moves / 2))

    def _has_stuck(self, trace: _Trace) -> bool:
        stay = round(TUNING.longest_stay * self._run.length)
        scales = trace.draws[..., : self._n_scales]
        return bool((scales[:, stay:] == scales[:, :-stay]).any())

    def _window(self, length: int) -> tuple[float, float]:
        """Adapt to so many steps. The result is the scales' drift, and their acceptance."""
        trace, old = self._advance(length), self._kernel
        proposal = self._matched(trace)
        acceptance = trace.statistics["acceptance_rate"]
        # The share of rejections goes with the square of the step.
        aim = self._run.target_accept(TUNING.acceptance)
        n_kicks = max(1, math.ceil(old.n_kicks * math.sqrt((1 - acceptance.mean()) / (1 - aim))))
        if trace.statistics["diverging"].any():
            n_kicks = max(n_kicks, old.n_kicks + 1)
        # The mean force of a few states is mostly noise.
        shift = old.shift + trace.force * acceptance.sum() / (acceptance.sum() + 3)
        if np.abs(self._anchor.standardized(proposal.mean)).max(initial=0) > TUNING.anchor_within:
            peak = self._anchor.peak._replace(point=proposal.mean, factor=proposal.spread)
            self._anchor = self._field.anchor_at(peak, self._anchor.guess(peak.point))
            old = replace(old, conditional=self._conditional())
        scale_acceptance = float(np.nanmean(trace.statistics["scale_acceptance"]))
        walks = scale_acceptance < TUNING.walks_below
        n_kicks = min(n_kicks, TUNING.most_kicks)
        self._use(replace(old, proposal=proposal, shift=shift, n_kicks=n_kicks, walks=walks))
        drift = np.linalg.solve(proposal.spread, proposal.mean - old.proposal.mean)
        return float(np.abs(drift).max(initial=0)), scale_acceptance

    def warm_up(self) -> None:
        share = (self._run.tune or sum(TUNING.windows)) / sum(TUNING.windows)
        for window in TUNING.windows:
            for _ in range(TUNING.most_repeats):
                drift, acceptance = self._window(max(TUNING.windows[0], round(share * window)))
                if drift < TUNING.drift:
                    break
        with_refits = self._seconds_per_step + self._field.costs.factorization
        is_affordable = len(self._chains) * self._run.length * with_refits < self._budget / 2
        if acceptance < TUNING.least_acceptance and not self._refits and is_affordable:
            self._refits = True
            self._use(replace(self._kernel, conditional=self._conditional()))
            self.warm_up()

    def _judged(self, trace: _Trace) -> Convergence:
        variables = [*self._field.parts.scales, *self._field.parts.field]
        places = self._field.joint.places(variables).items()
        by_name = {str(x.name): trace.draws[..., place] for x, place in places}
        return convergence(by_name, int(trace.statistics["diverging"].sum()))

    def _lengthened(self, trace: _Trace, thinning: float, factor: float) -> _Trace:
        """The draws so far are thinned by `factor`, and new ones take the places that it frees."""
        kept = np.arange(0, self._run.length, factor).astype(int)
        more = self._advance(self._run.length - len(kept), thinning * factor)
        statistics = {
            name: np.concatenate([x[:, kept], more.statistics[name]], axis=1)
            for name, x in trace.statistics.items()
        }
        return _Trace(
            np.concatenate([trace.draws[:, kept], more.draws], axis=1), statistics, more.force
        )

    def _evidence(self, trace: _Trace, worth: float) -> tuple[float, float]:
        kernel, size = self._kernel, self._field.density.size
        scales = trace.draws[..., : self._n_scales].reshape(trace.statistics["lp"].size, -1)
        sampled = trace.statistics["excess"].ravel() - kernel.proposal.log_density(scales)
        proposals = kernel.proposal.draw(self._rng, 2 * TUNING.proposals)[::2]

        def log_weight(task: tuple[np.ndarray, np.random.Generator]) -> float:
            return kernel.log_weight(task[0], task[1].normal(size=size))

        tasks = zip(proposals, self._rng.spawn(len(proposals)))
        proposed = self._field.each(log_weight, tasks, self._seconds_per_step / 2)
        return bridge.bridged(sampled, np.array(proposed), worth)

    def draw(self) -> GlobalDraws:
        """The chains, laid end to end. They run on until they pass, or else are refused."""
        thinning, trace = 1.0, self._advance(self._run.length)
        while not (checks := self._judged(trace)).is_good:
            if checks.is_lost:
                raise Refusal("The chains do not meet.")
            is_first, self._has_failed = not self._has_failed, True
            proposal = self._matched(trace)
            if checks.divergences:
                n_kicks = 2 * self._kernel.n_kicks
                if n_kicks > TUNING.most_kicks:
                    raise Refusal("The chains diverge.")
                self._use(replace(self._kernel, proposal=proposal, n_kicks=n_kicks))
                trace = self._advance(self._run.length, thinning)
                continue
            if is_first and self._has_stuck(trace):
                # Thinning would keep the stay among the draws.
                self._use(replace(self._kernel, proposal=proposal))
                trace = self._advance(self._run.length)
                continue
            # A proposal that has seen the whole run about halves the need.
            self._require_time_for(self._run.length * thinning * (checks.shortfall - 1) / 2)
            factor = min(checks.thinning, TUNING.most_lengthening)
            if thinning * factor > TUNING.most_thinning:
                raise Refusal("The chains mix too slowly.")
            self._use(replace(self._kernel, proposal=proposal))
            trace, thinning = self._lengthened(trace, thinning, factor), thinning * factor
        calibration = checks.calibration("moves", self._evidence(trace, checks.effective_size))
        public = ("lp", "energy", "acceptance_rate", "diverging", "n_steps")
        statistics = {name: trace.statistics[name] for name in public}
        return GlobalDraws(trace.draws.reshape(-1, trace.draws.shape[2]), calibration, statistics)

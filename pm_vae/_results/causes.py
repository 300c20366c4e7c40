"""Draws of what lies behind a new row's conditions, from its posterior given them.

They are resampled by importance weight. Candidates from the prior have bounded weights and reach
every mode, so they serve wherever enough of them fit the conditions. Elsewhere a few values are
tempered from the prior, and many climb the ladder from q.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable
from scipy.special import logsumexp

from pm_vae._base.validate import warn
from pm_vae._data.batch import Batch, take
from pm_vae._data.rows import Rows
from pm_vae._graph.interpret import Interpreter
from pm_vae._model.densities import log_density
from pm_vae._model.structure import Site
from pm_vae._model.twins import may_be_missing
from pm_vae._problem.chunks import Chunker
from pm_vae._q.terms import Terms, total
from pm_vae._results import given_cells, kernels
from pm_vae._results.ancestral import Ancestral, Values
from pm_vae._results.climbing import Climb, FirstRung, climbs
from pm_vae._results.collect import Outputs, all_of, within_of
from pm_vae._results.kernels import Query
from pm_vae._results.refinement import chunks
from pm_vae._results.row_densities import CHAINS_PER_CALL
from pm_vae._results.tempering import Particles, effective_size, tempered
from pm_vae._variational.fit import Fit


@dataclass(frozen=True)
class Effort:
    """Numbers of candidates."""

    # The effective number to aim at. The first part keeps the bias of resampling small, and the
    # second keeps all but a twentieth of the draws distinct.
    effective: int = 50
    effective_per_draw: int = 10
    # From q, whose weights tell too little of their own worth to set the number by.
    from_q: int = 1000
    from_q_per_draw: int = 50
    # From the prior: for each new row, or in all if that is more. Rows wider than usual get fewer.
    budget_per_row: int = 2000
    budget: int = 4_000_000
    usual_width: int = 128
    # The fraction of that budget which goes to the pilot, and its least number for each row.
    pilot_fraction: float = 0.02
    least_pilot: int = 400
    # A pilot with a smaller effective size cannot tell how many are needed.
    trusted_pilot: int = 5
    # Tempered particles for a row of conditions. A random walk serves up to so many dimensions.
    particles: int = 200
    particles_per_draw: int = 4
    most_tempered_dims: int = 12
    # Tempering starts anew for each draw of the global variables, so it gets fewer of those.
    tempered_global_draws: int = 25


EFFORT = Effort()
_NUMBERS_PER_BATCH = 2**21
_MOST_ROWS = 256


def _weighted_locals(terms: Terms) -> dict[Site | None, Variable]:
    """The output None is the log weight, in which potentials play no part."""
    structure, draws = terms.structure, terms.draws
    potentials = [terms.likelihood[p.name][:, :, 0] for p in structure.potentials if p.per_row]
    found: dict[Site | None, Variable] = {None: terms.log_weights - total(potentials)}
    for site in structure.locals:
        found[site] = draws.arrange(draws.value(site))[:, :, 0]
    return found


def _finite(log_density: np.ndarray) -> np.ndarray:
    """So that a row whose candidates are all impossible still gets one."""
    return np.nan_to_num(log_density.astype("float64"), nan=-1e300, neginf=-1e300)


def _resampled(
    batches: Iterable[Outputs], inputs: Batch, count: int, rng: np.random.Generator
) -> Outputs:
    """`count` draws for each row, from batches by (row, candidate) that are never held together.

    The draws come one after another along the first axis, each with all of the rows.
    """
    kept: Outputs = {}
    so_far = np.array(-np.inf)
    for batch in batches:
        log_weights = _finite(batch[None])
        mass = logsumexp(log_weights, axis=1, keepdims=True)
        so_far = np.logaddexp(so_far, mass)
        edges = np.cumsum(np.exp(log_weights - log_weights.max(axis=1, keepdims=True)), axis=1)
        picks = np.array([np.searchsorted(x, rng.random(count) * x[-1]) for x in edges])
        is_replaced = rng.random(picks.shape) < np.exp(mass - so_far)
        for site in filter(None, batch):
            within, values = within_of(site), batch[site]
            owners = inputs[within.index].astype(int) if within else slice(None)
            picked = values[np.arange(len(values))[:, None], picks[owners]]
            kept.setdefault(site, picked)[is_replaced[owners]] = picked[is_replaced[owners]]
    return {site: np.swapaxes(x, 0, 1).reshape(-1, *x.shape[2:]) for site, x in kept.items()}


class Causes:
    """For `n` new rows. `rows` has the conditions of each, or one row for all.

    `parts` are the runs of new rows that share a draw of the global variables.
    """

    def __init__(
        self, ancestral: Ancestral, rows: Rows, n: int, ready_for: Callable[[Fit, Rows], Fit]
    ) -> None:
        self.ancestral, self.forward, self.fit = ancestral, ancestral.forward, ancestral.forward.fit
        self.rows, self.parts = rows, self.forward.parts(n)
        structure = self.fit.structure
        width = max(self.fit.program.scaling.row_width(structure), EFFORT.usual_width)
        budget = max(EFFORT.budget_per_row * n, EFFORT.budget * EFFORT.usual_width // width)
        n_pilot = max(EFFORT.least_pilot, int(EFFORT.pilot_fraction * budget / len(rows)))
        self.efficiency = self._pilot(n_pilot)
        # Each part resamples on its own, for each of its rows or for the one that they share.
        n_runs = len(self.parts) if len(rows) == 1 else n
        self.least_efficiency = (n_runs * EFFORT.effective + n * EFFORT.effective_per_draw) / budget
        self.is_far = self.efficiency < self.least_efficiency
        # The causes of the new rows whose conditions are far.
        self.found: Values = {}
        if not self.is_far.any():
            return
        has_inputs = set(structure.fit_inputs) <= set(rows.dataset.inputs)
        if self._can_temper():
            self.parts = self.forward.parts(n, EFFORT.tempered_global_draws)
            self._draw_by_tempering()
        elif has_inputs and all(may_be_missing(structure, item) for item in rows.missing):
            self._draw_from_q(ready_for(self.fit, rows))
        else:
            if self.efficiency.min() < self.least_efficiency / EFFORT.effective_per_draw:
                warn(
                    "Few draws from the model come near the conditions in data, and no q can read "
                    "such rows, so the new rows follow the conditions only roughly. Give fewer "
                    "values."
                )
            self.is_far[:] = False

    @property
    def _free_causes(self) -> list[Site]:
        """An observed variable with a twin has the twin's value."""
        return [s for s in self.ancestral.causes if self.fit.structure.twin_of(s) is None]

    def _can_temper(self) -> bool:
        """Whether the causes are a few values for each row, none of which is given in part."""
        causes, conditioned = self._free_causes, self.ancestral.conditioned
        given = {site.label for site in conditioned}
        is_plain = not any(s.within or s.truncated or s.label in given for s in causes)
        return is_plain and sum(site.size for site in causes) <= EFFORT.most_tempered_dims

    def _keep(self, site: Site, new: slice | np.ndarray, x: np.ndarray) -> None:
        shape = (self.parts[-1].stop, *site.shape)
        # A twin's draw is also that of the observed variable which it completes.
        for same in (site, *(s for s in self.fit.structure.observed if s.name == site.completes)):
            self.found.setdefault(same.value, np.zeros(shape, same.value.dtype))[new] = x

    def _cases(self, number: int) -> tuple[slice, int]:
        """The rows of conditions that a part has, and how many new rows each of them gets."""
        part = self.parts[number]
        return (slice(0, 1), part.stop - part.start) if len(self.rows) == 1 else (part, 1)

    def _from_prior(self, cases: slice, n_candidates: int, number: int) -> Iterator[Outputs]:
        """Batches by (row or observation, candidate), weighted by the conditions' density."""
        inputs, n_cases = self.rows.dataset.read(cases), cases.stop - cases.start
        capacity = max(1, self._capacity(inputs, n_cases) // n_cases)
        shared = self.forward.global_values(number)
        for first in range(0, n_candidates, capacity):
            size = min(capacity, n_candidates - first)
            tiled = take(self.fit.structure, inputs, np.tile(np.arange(n_cases), size))
            at, log_weights = self._scored(size * n_cases, tiled, shared)
            found: Outputs = {site: at.value(site.value) for site in self.ancestral.causes}
            found[None] = log_weights
            yield {
                k: np.swapaxes(x.reshape(size, -1, *x.shape[1:]), 0, 1) for k, x in found.items()
            }

    def _capacity(self, inputs: Batch, n_cases: int) -> int:
        """How many rows like these make a batch."""
        longest = max(1, *(len(x) / n_cases for x in inputs.values()))
        return int(_NUMBERS_PER_BATCH / (self.fit.structure.width * longest))

    def _scored(self, n_rows: int, inputs: Batch, fixed: Values) -> tuple[Interpreter, np.ndarray]:
        """Rows with the causes that `fixed` lacks drawn, and their conditions' log density."""
        ancestral = self.ancestral
        drawn = ancestral(n_rows, inputs, fixed, [*ancestral.conditioned, *ancestral.causes])
        log_weights = np.zeros(n_rows)
        for site, given in drawn.given.items():
            density = given_cells.log_density(site, given, drawn.at)
            if site.within:
                density = np.bincount(inputs[site.within.index].astype(int), density, n_rows)
            log_weights += density
        return drawn.at, log_weights

    def _tempered(self, cases: np.ndarray, size: int, shared: Values) -> dict[Site, np.ndarray]:
        """`size` particles for each of these rows of conditions."""
        sites, shape = self._free_causes, (len(cases), size)
        inputs = self.rows.dataset.read(np.repeat(cases, size))

        def complete(values: Mapping[Site, np.ndarray]) -> Particles[Site]:
            fixed = {site.value: x.reshape(-1, *site.shape) for site, x in values.items()}
            with np.errstate(all="ignore"):
                at, log_likelihood = self._scored(math.prod(shape), inputs, shared | fixed)
                priors = {s: at.value(self._densities[s]).reshape(*shape, -1) for s in sites}
            return Particles(
                {site: at.value(site.value).reshape(*shape, *site.shape) for site in sites},
                {site: _finite(x.sum(axis=-1)) for site, x in priors.items()},
                _finite(log_likelihood).reshape(shape),
            )

        return tempered(complete, [site for site in sites if site.discrete], self.forward.rng)

    @cached_property
    def _densities(self) -> dict[Site, Variable]:
        """A move may leave the support, which the density of data does not look for."""
        return {
            site: site.log_density if site.observed is None else log_density(site.rv, site.value)
            for site in self.ancestral.causes
        }

    def _draw_by_tempering(self) -> None:
        for number, part in enumerate(self.parts):
            cases, count = self._cases(number)
            far = cases.start + np.flatnonzero(self.is_far[cases])
            if not len(far):
                continue
            size = EFFORT.particles + EFFORT.particles_per_draw * count
            shared = self.forward.global_values(number)
            capacity = max(1, self._capacity(self.rows.dataset.read(far), len(far)) // size)
            for some in np.split(far, range(capacity, len(far), capacity)):
                for site, x in self._tempered(some, size, shared).items():
                    new = part if len(self.rows) == 1 else some
                    self._keep(site, new, x[:, :count].reshape(-1, *site.shape))

    def _pilot(self, n_candidates: int) -> np.ndarray:
        """For each row of conditions, the fraction of the prior's candidates that is effective."""
        found = np.zeros(len(self.rows))
        for cases in self.rows.dataset.chunks(_MOST_ROWS):
            batches = self._from_prior(cases, n_candidates, 0)
            log_weights = np.concatenate([_finite(batch[None]) for batch in batches], axis=1)
            size = effective_size(log_weights)
            found[cases] = np.where(size < EFFORT.trusted_pilot, 0, size / n_candidates)
        return found

    def _draw_from_q(self, fit: Fit) -> None:
        """The rows are refined together, and each has its part's global draw."""
        seed, hard = self.forward.seed, np.flatnonzero(self.is_far)
        cases = [self._cases(number) for number in range(len(self.parts))]
        size = min(_MOST_ROWS, max(rows.stop - rows.start for rows, _ in cases))
        query = Query(_weighted_locals, enumerate=False)
        kernel = kernels.kernel(
            fit, query, self.rows.missing, EFFORT.from_q, shared_globals=True, chunk_size=size
        )
        chunker = Chunker(fit.structure, fit.program.scaling, size)
        far, first = self.rows.select(hard), FirstRung(fit, len(hard))
        for chunk in chunks(fit, far, min(_MOST_ROWS, len(hard)), seed):
            own = hard[chunk.rows]
            for number, (rows, count) in enumerate(cases):
                places = np.flatnonzero((rows.start <= own) & (own < rows.stop))
                if not len(places):
                    continue
                some = chunker.part_of(chunk, places)
                wanted = EFFORT.from_q + EFFORT.from_q_per_draw * count
                batches = kernel.draws(fit, some, wanted, seed, group=number)
                batches = first.watching(chunk.rows.start + places, batches)
                new = self.parts[number] if len(self.rows) == 1 else own[places]
                for site, x in _resampled(batches, {}, count, self.forward.rng).items():
                    self._keep(site, new, x)
        for climb in climbs(fit, far, first.estimate, seed, with_potentials=False):
            if len(self.rows) == 1:
                self._draw_for_all(climb)
            else:
                self._draw_for_each(climb, hard[climb.rows])

    def _draw_for_each(self, climb: Climb, new: np.ndarray) -> None:
        for number, part in enumerate(self.parts):
            places = np.flatnonzero((part.start <= new) & (new < part.stop))
            if len(places):
                draws = all_of(climb.repeated(places, new[places]).draws(np.array([number])))
                for site, x in draws.items():
                    self._keep(site, new[places], x[:, 0])

    def _draw_for_all(self, climb: Climb) -> None:
        """Copies of the one row give a table of draws, with a column for each global draw."""
        lengths = [part.stop - part.start for part in self.parts]
        columns = np.repeat(np.arange(len(lengths)), lengths)
        copies = np.concatenate([np.arange(length) for length in lengths])
        if not self.fit.structure.globals:
            copies, columns = np.divmod(np.arange(len(columns)), CHAINS_PER_CALL)
        for first in range(0, copies.max() + 1, _MOST_ROWS):
            labels = np.arange(first, min(first + _MOST_ROWS, copies.max() + 1))
            some = climb.repeated(np.zeros(len(labels), int), labels)
            new = np.flatnonzero(np.isin(copies, labels))
            for site, x in all_of(some.draws(np.arange(columns.max() + 1))).items():
                self._keep(site, new, x[copies[new] - first, columns[new]])

    def draw(self, number: int) -> Values:
        """The causes of one part's rows."""
        (cases, count), part = self._cases(number), self.parts[number]
        causes = [site.value for site in self.ancestral.causes]
        far = {var: x[part] for var, x in self.found.items() if var in causes}
        is_far = self.is_far[cases]
        if is_far.all() or not causes:
            return far
        efficiency = max(self.efficiency[cases][~is_far].min(), self.least_efficiency)
        wanted = EFFORT.effective + EFFORT.effective_per_draw * count
        batches = self._from_prior(cases, math.ceil(wanted / efficiency), number)
        drawn = _resampled(batches, self.rows.dataset.read(cases), count, self.forward.rng)
        found = {site.value: x for site, x in drawn.items()}
        for var, x in far.items():
            found[var][is_far] = x[is_far]
        return found

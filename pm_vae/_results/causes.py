"""Draws of what lies behind a new row's conditions, from its posterior given them.

They are resampled by importance weight. Candidates from the prior have bounded weights and reach
every mode, so they serve wherever enough of them fit the conditions. Elsewhere they come from q.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from scipy.special import logsumexp

from pm_vae._base.validate import warn
from pm_vae._data.batch import Batch, take
from pm_vae._data.rows import Rows
from pm_vae._model.twins import may_be_missing
from pm_vae._problem.chunks import Chunker
from pm_vae._q.terms import Terms, total
from pm_vae._results import given_cells, kernels
from pm_vae._results.ancestral import Ancestral, Values
from pm_vae._results.collect import Outputs, within_of
from pm_vae._results.kernels import Query
from pm_vae._results.refinement import chunks
from pm_vae._variational.fit import Fit

# The effective number of candidates to aim at. The first part keeps the bias of resampling small,
# and the second keeps all but a twentieth of the draws distinct.
_EFFECTIVE, _EFFECTIVE_PER_DRAW = 50, 10
# Candidates from q, whose weights tell too little of their own worth to set their number by.
_FROM_Q, _FROM_Q_PER_DRAW = 1000, 50
# Candidates from the prior: for each new row, or in all if that is more. Wide rows get fewer.
_BUDGET_PER_ROW, _BUDGET, _USUAL_WIDTH = 2000, 4_000_000, 128
# The fraction of that budget which goes to the pilot, and its least candidates for each row.
_PILOT_FRACTION, _LEAST_PILOT = 0.02, 400
# A pilot with a smaller effective size cannot tell how many candidates are needed.
_TRUSTED_PILOT = 5
_NUMBERS_PER_BATCH = 2**21
_MOST_ROWS = 256


def _weighted_locals(terms: Terms) -> dict[Any, Variable]:
    """The output None is the log weight, in which potentials play no part."""
    structure, draws = terms.structure, terms.draws
    potentials = [terms.likelihood[p.name][:, :, 0] for p in structure.potentials if p.per_row]
    values = {site: draws.arrange(draws.value(site))[:, :, 0] for site in structure.locals}
    return {None: terms.log_weights - total(potentials), **values}


def _log_weights(candidates: Outputs) -> np.ndarray:
    """Finite, so that a row whose candidates are all impossible still gets one."""
    return np.nan_to_num(candidates[None].astype("float64"), nan=-1e300, neginf=-1e300)


def _resampled(
    batches: Iterable[Outputs], inputs: Batch, count: int, rng: np.random.Generator
) -> Outputs:
    """`count` draws for each row, from batches by (row, candidate) that are never held together.

    The draws come one after another along the first axis, each with all of the rows.
    """
    kept: Outputs = {}
    so_far = np.array(-np.inf)
    for batch in batches:
        log_weights = _log_weights(batch)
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
    """For the new rows in `parts`. `rows` has the conditions of each, or one row for all."""

    def __init__(
        self,
        ancestral: Ancestral,
        rows: Rows,
        parts: Sequence[slice],
        ready_for: Callable[[Fit, Rows], Fit],
    ) -> None:
        self.ancestral, self.forward, self.fit = ancestral, ancestral.forward, ancestral.forward.fit
        self.rows, self.parts, n = rows, parts, parts[-1].stop
        width = max(self.fit.program.scaling.row_width(self.fit.structure), _USUAL_WIDTH)
        budget = max(_BUDGET_PER_ROW * n, _BUDGET * _USUAL_WIDTH // width)
        self.efficiency = self._pilot(max(_LEAST_PILOT, int(_PILOT_FRACTION * budget / len(rows))))
        # Each part resamples on its own, for each of its rows or for the one that they share.
        n_runs = len(parts) if len(rows) == 1 else n
        self.least_efficiency = (n_runs * _EFFECTIVE + n * _EFFECTIVE_PER_DRAW) / budget
        self.is_by_q = self.efficiency < self.least_efficiency
        self.from_q: Values = {}
        if not self.is_by_q.any():
            return
        structure = self.fit.structure
        has_inputs = set(structure.fit_inputs) <= set(rows.dataset.inputs)
        if has_inputs and all(may_be_missing(structure, item) for item in rows.missing):
            self._draw_from_q(ready_for(self.fit, rows))
            return
        if self.efficiency.min() < self.least_efficiency / _EFFECTIVE_PER_DRAW:
            warn(
                "Few draws from the model come near the conditions in data, and no q can read "
                "such rows, so the new rows follow the conditions only roughly. Give fewer values."
            )
        self.is_by_q[:] = False

    def _cases(self, number: int) -> tuple[slice, int]:
        """The rows of conditions that a part has, and how many new rows each of them gets."""
        part = self.parts[number]
        return (slice(0, 1), part.stop - part.start) if len(self.rows) == 1 else (part, 1)

    def _from_prior(self, cases: slice, n_candidates: int, number: int) -> Iterator[Outputs]:
        """Batches by (row or observation, candidate), weighted by the conditions' density."""
        structure, ancestral = self.fit.structure, self.ancestral
        inputs, n_cases = self.rows.dataset.read(cases), cases.stop - cases.start
        longest = max(1, *(len(x) / n_cases for x in inputs.values()))
        room = max(1, int(_NUMBERS_PER_BATCH / (structure.width * longest * n_cases)))
        shared, wanted = (
            self.forward.global_values(number),
            [*ancestral.conditioned, *ancestral.causes],
        )
        for first in range(0, n_candidates, room):
            size = min(room, n_candidates - first)
            tiled = take(structure, inputs, np.tile(np.arange(n_cases), size))
            drawn = ancestral(size * n_cases, tiled, shared, wanted)
            log_weights = np.zeros(size * n_cases)
            for site, given in drawn.given.items():
                density = given_cells.log_density(site, given, drawn.at)
                if site.within:
                    owners = tiled[site.within.index].astype(int)
                    density = np.bincount(owners, density, len(log_weights))
                log_weights += density
            found: Outputs = {site: drawn.at.value(site.value) for site in ancestral.causes}
            found[None] = log_weights
            yield {
                k: np.swapaxes(x.reshape(size, -1, *x.shape[1:]), 0, 1) for k, x in found.items()
            }

    def _pilot(self, n_candidates: int) -> np.ndarray:
        """For each row of conditions, the fraction of the prior's candidates that is effective."""
        found = np.zeros(len(self.rows))
        for cases in self.rows.dataset.chunks(_MOST_ROWS):
            batches = self._from_prior(cases, n_candidates, 0)
            log_weights = np.concatenate([_log_weights(batch) for batch in batches], axis=1)
            size = np.exp(2 * logsumexp(log_weights, axis=1) - logsumexp(2 * log_weights, axis=1))
            found[cases] = np.where(size < _TRUSTED_PILOT, 0, size / n_candidates)
        return found

    def _draw_from_q(self, fit: Fit) -> None:
        """Fill `from_q`. The rows are refined together, and each has its part's global draw."""
        seed, hard, n = self.forward.seed, np.flatnonzero(self.is_by_q), self.parts[-1].stop
        cases = [self._cases(number) for number in range(len(self.parts))]
        size = min(_MOST_ROWS, max(rows.stop - rows.start for rows, _ in cases))
        query, observed = Query(_weighted_locals, enumerate=False), fit.structure.observed
        kernel = kernels.kernel(
            fit, query, self.rows.missing, _FROM_Q, shared_globals=True, chunk_size=size
        )
        chunker = Chunker(fit.structure, fit.program.scaling, size)
        for chunk in chunks(fit, self.rows.select(hard), min(_MOST_ROWS, len(hard)), seed):
            own = hard[chunk.rows]
            for number, (rows, count) in enumerate(cases):
                if not len(places := np.flatnonzero((rows.start <= own) & (own < rows.stop))):
                    continue
                some, wanted = (
                    chunker.part_of(chunk, places),
                    _FROM_Q + _FROM_Q_PER_DRAW * count,
                )
                batches = kernel.draws(fit, some, wanted, seed, group=number)
                new = self.parts[number] if len(self.rows) == 1 else own[places]
                for site, x in _resampled(batches, {}, count, self.forward.rng).items():
                    # A twin's draw is also that of the observed variable which it completes.
                    for same in (site, *(s for s in observed if s.name == site.completes)):
                        if same.value not in self.from_q:
                            self.from_q[same.value] = np.zeros((n, *site.shape), site.value.dtype)
                        self.from_q[same.value][new] = x

    def draw(self, number: int) -> Values:
        """The causes of one part's rows."""
        (cases, count), part = self._cases(number), self.parts[number]
        causes = [site.value for site in self.ancestral.causes]
        from_q = {var: x[part] for var, x in self.from_q.items() if var in causes}
        is_by_q = self.is_by_q[cases]
        if is_by_q.all() or not causes:
            return from_q
        efficiency = max(self.efficiency[cases][~is_by_q].min(), self.least_efficiency)
        n_candidates = math.ceil((_EFFECTIVE + _EFFECTIVE_PER_DRAW * count) / efficiency)
        batches = self._from_prior(cases, n_candidates, number)
        drawn = _resampled(batches, self.rows.dataset.read(cases), count, self.forward.rng)
        found = {site.value: x for site, x in drawn.items()}
        for var, x in from_q.items():
            found[var][is_by_q] = x[is_by_q]
        return found

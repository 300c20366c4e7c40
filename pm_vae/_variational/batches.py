"""A step's estimate, with what feeds it.

A batch of series has a stratum for each of a few lengths, and each gives its share of the rows. So
a long series costs only its own steps, and the batch varies less than a plain one would.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._data.rows import Rows
from pm_vae._q.program import Program
from pm_vae._runners.base import Runner
from pm_vae._variational.classifier import classifier_weights
from pm_vae._variational.estimators import Estimate, estimate, stratified
from pm_vae._variational.feed import Bootstrap, Feed, padded_size
from pm_vae._variational.lengths import cut, program_for, strata_of
from pm_vae._variational.settings import Settings


class _Part(NamedTuple):
    # Of its rows among all.
    positions: np.ndarray
    # From the positions among those that are left out.
    feed: Callable[[Sequence[int]], Feed]


class StratifiedFeed:
    def __init__(self, found: Estimate, parts: Sequence[_Part], left_out: Sequence[int]) -> None:
        unused = [np.flatnonzero(np.isin(part.positions, left_out)) for part in parts]
        counts = np.array([len(part.positions) - len(x) for part, x in zip(parts, unused)])
        self._shares = dict(zip(found.strata, counts / counts.sum()))
        # A stratum that is left out as a whole has no share, whatever its rows.
        self._feeds = [
            part.feed(x.tolist() if n else []) for part, x, n in zip(parts, unused, counts)
        ]
        self.numbers_per_step = sum(feed.numbers_per_step for feed in self._feeds)

    def doublings(self, steps: np.ndarray) -> np.ndarray:
        return np.zeros(len(steps), int)

    def __call__(
        self, steps: np.ndarray, bootstrap: Bootstrap | None = None
    ) -> dict[Variable, np.ndarray]:
        dtype = self._feeds[0].dtype
        arrays = {var: np.full(len(steps), x, dtype) for var, x in self._shares.items()}
        for number, feed in enumerate(self._feeds):
            own = bootstrap and bootstrap._replace(seed=_seed(bootstrap.seed, number))
            arrays |= feed(steps, own)
        return arrays


def _seed(seed: int, stratum: int) -> int:
    return int(hashed.key(seed, "stratum", stratum)[0])


def batches_of(
    program: Program, settings: Settings, runner: Runner, rows: Rows
) -> tuple[Estimate, Callable[[Sequence[int]], Feed | StratifiedFeed]]:
    """The feed is made from the positions of the rows that it must leave out."""
    objective, share = settings.objective, settings.batch_size / len(rows)

    def made(program: Program, own: Rows, size: int, seed: int) -> tuple[Estimate, partial[Feed]]:
        supervised = classifier_weights(program, own, settings.classifier_weight)
        padded = padded_size(size, runner)
        found = estimate(program, objective, padded, len(rows), own.missing, supervised)
        return found, partial(Feed, found, objective, own.dataset, size, seed, runner)

    strata = strata_of(program, rows, share)
    if not strata:
        return made(program, rows, settings.batch_size, settings.seed)
    estimates, parts = [], []
    for number, stratum in enumerate(strata):
        other = program_for(program, stratum.n_steps, skips_padding=True)
        size = math.ceil(share * len(stratum.positions) - 1e-9)
        found, feed = made(other, cut(rows, stratum, other), size, _seed(settings.seed, number))
        estimates.append((other, found))
        parts.append(_Part(stratum.positions, feed))
    whole = stratified(program, estimates)
    return whole, partial(StratifiedFeed, whole, parts)

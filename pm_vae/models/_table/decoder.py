"""From the latents to each column's likelihood: a linear path, a network beside it, and links."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae.models._columns import within
from pm_vae.models._table import outputs
from pm_vae.models._table.columns import Column, is_number, levels_of, name_of
from pm_vae.models._table.knots import N_TAILS
from pm_vae.models._table.links import Links
from pm_vae.models._table.number import DISTRIBUTIONS, Line, limits_of, n_segments
from pm_vae.models._table.start import Start
from pm_vae.models._table.weights import estimate, layer

# Of a score given the latents. Without a floor, a column that repeats another has no best fit.
_LEAST_SIGMA = 0.01
# The network multiplies or divides a score's sd by at most the exponential of this.
_WIDEST_LOG_FACTOR = 4.0
# A logit needs larger weights than a score for the same effect.
_UNIT_OF_LOGITS = 2.0


@dataclass(frozen=True, eq=False)
class Block:
    """Columns that share one observed variable."""

    name: str
    columns: list[Column]

    @property
    def kind(self) -> str:
        return self.columns[0]["kind"]

    @property
    def has_numbers(self) -> bool:
        return is_number(self.columns[0])

    @property
    def dims(self) -> tuple[str, str]:
        return "row", f"{self.name}_column"


def blocks_of(columns: Sequence[Column], links: Links) -> list[Block]:
    """A linked column has a block of its own."""
    linked = {*links, *(child for children in links.values() for child in children)}
    alike = defaultdict(list)
    for x in columns:
        own = name_of(x) if name_of(x) in linked else None
        alike[x["kind"], repr(x["levels"]), repr(x.get("clock")), own].append(x)
    counts, found = Counter[str](), []
    for (kind, *_), block in alike.items():
        counts[kind] += 1
        found.append(Block(kind if counts[kind] == 1 else f"{kind}_{counts[kind]}", block))
    return found


class Output(NamedTuple):
    """The decoder's answer for each row."""

    # By (row, column of numbers), the mean and the sd of the scores.
    mu: Variable
    sigma: Variable
    # By (row, output), with the numbers' first.
    whole: Variable


class Decoder:
    """Its weights are declared for the whole table, since a new category changes the blocks."""

    def __init__(
        self, blocks: Sequence[Block], starts: Mapping[str, Start], latent: int, hidden: list[int]
    ) -> None:
        self.blocks, self.starts, self.latent, self.hidden = blocks, starts, latent, hidden
        columns = [column for block in blocks for column in block.columns]
        self.numbers = [x for x in columns if is_number(x)]
        self.discrete = [x for x in columns if not is_number(x)]
        self.levels = [(name_of(x), str(k)) for x in self.discrete for k in levels_of(x)]
        of_scores = [(name_of(x), slot) for slot in outputs.SLOTS for x in self.numbers]
        of_logits = [(name_of(x), slot) for x in self.discrete for slot in outputs.slots_of(x)]
        self.labels = of_scores + of_logits
        self.units = np.repeat([1.0, _UNIT_OF_LOGITS], [len(of_scores), len(of_logits)])

    @cached_property
    def loadings(self) -> Variable:
        """By (latent, output)."""
        start = np.zeros((self.latent, len(self.labels)))
        for j, (name, slot) in enumerate(self.labels):
            own = self.starts[name]["loadings"].get(slot, [])[: self.latent]
            start[: len(own), j] = own
        return self.units * estimate("decoder.direct", start / self.units, None, self.labels)

    @cached_property
    def _log_sigmas(self) -> Variable:
        noise = [self.starts[name_of(x)]["noise"].get("location", 1.0) for x in self.numbers]
        return estimate("log_sigmas", np.log(noise) / 2, list(map(name_of, self.numbers)))

    def sigmas(self, log_factors: Variable | float = 0.0) -> Variable:
        return _LEAST_SIGMA + pt.exp(self._log_sigmas + log_factors)

    def __call__(self, z: Variable) -> Output:
        h, sizes, count = z, [self.latent, *self.hidden], len(self.numbers)
        for i, (inputs, size) in enumerate(itertools.pairwise(sizes)):
            h = layer(f"decoder.{i}", h, inputs, size)
        bent = layer(f"decoder.{len(self.hidden)}", h, sizes[-1], self.labels, is_last=True)
        whole = z @ self.loadings + self.units * bent
        log_factors = within(whole[:, count : 2 * count], _WIDEST_LOG_FACTOR)
        return Output(whole[:, :count], self.sigmas(log_factors) if count else None, whole)

    def place(self, block: Block) -> slice:
        """That of a block among the columns of numbers."""
        first = self.numbers.index(block.columns[0])
        return slice(first, first + len(block.columns))

    def scores(self, block: Block, output: Output) -> tuple[Variable, Variable]:
        return output.mu[:, self.place(block)], output.sigma[:, self.place(block)]

    @cached_property
    def _intercepts(self) -> Variable:
        start = np.array([self.starts[name]["intercepts"].get(k, 0.0) for name, k in self.levels])
        sizes = [len(levels_of(x)) for x in self.discrete]
        nearest = np.concatenate(list(map(outputs.nearest_drawn, self.discrete)))
        places = nearest + np.repeat(np.cumsum(sizes) - sizes, sizes)
        penalties = np.concatenate(list(map(outputs.penalties_of, self.discrete)))
        return estimate("intercepts", start, self.levels)[places] + penalties

    def intercepts(self, block: Block) -> Variable:
        """By (column, level)."""
        first = block.columns[0]
        start = self.levels.index((name_of(first), str(levels_of(first)[0])))
        shape = (len(block.columns), len(levels_of(first)))
        return self._intercepts[start : start + math.prod(shape)].reshape(shape)

    def tilts(self, block: Block, output: Output) -> Variable:
        """What the outputs add to the logits, by (row, column, level)."""
        slots = outputs.slots_of(block.columns[0])
        start = self.labels.index((name_of(block.columns[0]), slots[0]))
        own = output.whole[:, start : start + len(block.columns) * len(slots)]
        own = own.reshape((-1, len(block.columns), len(slots)))
        if block.kind == "category":
            return own
        statistics = np.stack([outputs.statistics_of(x).T for x in block.columns], axis=1)
        return pt.add(*(own[:, :, k, None] * x for k, x in enumerate(statistics)))

    @cached_property
    def lines(self) -> Line:
        """Each segment's height is learned, while the corner nearest to the median stays."""
        labels = [(name_of(x), k) for x in self.numbers for k in range(len(x["knots"]["spikes"]))]
        count = n_segments(self.numbers)
        heights, is_free, is_low = np.zeros((3, len(self.numbers), count))
        places, anchors = np.zeros(heights.shape, int), np.zeros((len(heights), 1))
        for i, column in enumerate(self.numbers):
            scores = np.array(column["knots"]["scores"])
            size, middle = len(scores) - 1, np.abs(scores).argmin()
            heights[i, :size], anchors[i] = np.diff(scores), scores[middle]
            places[i, :size] = labels.index((name_of(column), 0)) + np.arange(size)
            is_free[i, N_TAILS : size - N_TAILS], is_low[i, :middle] = 1, 1
        stretches = estimate("stretches", np.zeros(len(labels)), labels)
        learned = heights * pt.exp(is_free * stretches[places])
        below = learned @ np.tri(count, k=-1).T - (learned * is_low).sum(axis=1, keepdims=True)
        return Line.of(self.numbers, anchors + below, learned)

    def line(self, block: Block) -> Line:
        own = self.place(block), slice(n_segments(block.columns))
        return Line.of(block.columns, self.lines.starts[own], self.lines.heights[own])


def observe_levels(block: Block, logits: Variable, data: Variable) -> None:
    common = {"observed": data, "dims": block.dims}
    if block.kind == "boolean":
        pm.Bernoulli(block.name, logit_p=logits[:, :, 1] - logits[:, :, 0], **common)
    else:
        pm.Categorical(block.name, logit_p=logits, **common)


def observe_numbers(
    block: Block,
    scores: Sequence[Variable],
    line: Line,
    data: Variable,
    ends: Sequence[Variable] | None = None,
) -> None:
    """`scores` has their mean and their sd, and `ends` the least and the greatest draws."""
    low, high = ends or np.array(list(map(limits_of, block.columns))).T
    DISTRIBUTIONS[block.kind](block.name, *scores, low, high, *line, observed=data, dims=block.dims)

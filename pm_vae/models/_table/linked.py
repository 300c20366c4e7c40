"""The columns of a link. They share a latent copy of its category, which may be missing."""

from collections.abc import Hashable, Mapping
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae import guides
from pm_vae._q.handwritten import as_exact
from pm_vae.models._table import outputs
from pm_vae.models._table.cells import Cells
from pm_vae.models._table.columns import levels_of, name_of
from pm_vae.models._table.decoder import Block, Decoder, Output, observe_levels, observe_numbers
from pm_vae.models._table.links import AtLevel, Links, by_level, centres_and_spreads
from pm_vae.models._table.number import Cell, limits_of, log_density_of, misplacement
from pm_vae.models._table.weights import estimate

# The logit of a category that differs from its copy. A stray number must not outweigh it.
_NEVER = -1e4
_RARE = -10.0


class Linked:
    """A child is the block of a column that a category fixes, and that category's is its parent."""

    def __init__(self, decoder: Decoder, links: Links, cells: Cells) -> None:
        self.decoder, self.links, self.cells = decoder, links, cells
        alone = {name_of(block.columns[0]): block for block in decoder.blocks}
        # The block of each category, under those of the columns that it fixes.
        self.parents = {alone[child]: alone[name] for name, own in links.items() for child in own}

    def has(self, block: Block) -> bool:
        return block in self.parents or block in self.parents.values()

    def _rows(self, child: Block) -> Mapping[str, AtLevel]:
        return self.links[name_of(self.parents[child].columns[0])][name_of(child.columns[0])]

    def _entries(self, child: Block) -> dict[Hashable, float]:
        """The start of a child's score, or of its logits, at each level of the category."""
        (parent,), (column,) = self.parents[child].columns, child.columns
        rows = dict(zip(map(str, levels_of(parent)), by_level(parent, self._rows(child))))
        if child.has_numbers:
            return {(name_of(column), k): row.get("mean", 0.0) for k, row in rows.items()}
        # A level that came after the link was measured is rare, unless the category's is new too.
        return {
            (name_of(column), k, level): row["logits"].get(level, _RARE) if row else 0.0
            for k, row in rows.items()
            for level in map(str, levels_of(column))
        }

    @cached_property
    def _effects(self) -> dict[Block, Variable]:
        entries = {child: self._entries(child) for child in self.parents}
        start = {key: x for own in entries.values() for key, x in own.items()}
        # A score's level must be known far more finely than a logit.
        weights = estimate("links", np.array(list(start.values())), list(start), unit=0.1)
        stops = np.cumsum(list(map(len, entries.values())))
        return {x: weights[stop - len(entries[x]) : stop] for x, stop in zip(entries, stops)}

    def _levels(self, child: Block) -> tuple[Variable, np.ndarray]:
        """The centre and the spread of a number's scores at each level of its category."""
        spreads = centres_and_spreads(self.parents[child].columns[0], self._rows(child))[1]
        return self._effects[child], spreads

    def standardization(self) -> tuple[Variable | float, Variable | float]:
        """What to take from each number's score and multiply it by, or 0 without its category."""
        is_at = np.eye(len(self.decoder.numbers))
        centres, factors = 0.0, 1.0
        for child, parent in self.parents.items():
            if child.has_numbers:
                flags, (own, spreads) = self.cells.flags_of(parent), self._levels(child)
                place = is_at[self.decoder.place(child)]
                centres += (flags @ own[:, None]) * place
                factors += (flags @ (1 / spreads[:, None]) - 1) * place
        return centres, factors

    def _ends(self, child: Block) -> np.ndarray:
        """A number's least and greatest value at each level of its category."""
        whole = limits_of(child.columns[0])
        rows = by_level(self.parents[child].columns[0], self._rows(child))
        ends = np.array([row.get("range", whole) for row in rows], float)
        return np.where(np.isnan(ends), whole, ends).T

    def _numbers(self, child: Block, flags: Variable, output: Output) -> None:
        (mu, sigma), (centres, spreads) = self.decoder.scores(child, output), self._levels(child)
        centre, spread, low, high = (
            pt.switch(flags, x, 0.0).sum(axis=1, keepdims=True)
            for x in (centres, spreads, *self._ends(child))
        )
        scores, line = (centre + spread * mu, spread * sigma), self.decoder.line(child)
        observe_numbers(child, scores, line, self.cells.data[child], (low, high))

    def _table(self, child: Block) -> Variable:
        """A child's logits by (level of the category, its own level)."""
        (column,) = child.columns
        table = self._effects[child].reshape((-1, len(levels_of(column))))
        return table[:, outputs.nearest_drawn(column)] + outputs.penalties_of(column)

    def _log_likelihoods(self, child: Block, output: Output) -> Variable:
        """Of a child's cell, by (row, level of the category)."""
        if child.has_numbers:
            mu, sigma = self.decoder.scores(child, output)
            centres, spreads = self._levels(child)
            cell = Cell(*(x[:, self.decoder.place(child)] for x in self.cells.scores))
            found = log_density_of(cell, centres + spreads * mu, spreads * sigma)
            x = self.cells.numbers[:, self.decoder.place(child)]
            low, high = self._ends(child)
            found += misplacement(x, low, high, self.decoder.line(child))
        else:
            table, tilts = self._table(child), self.decoder.tilts(child, output)[:, 0]
            totals = pt.special.softmax(tilts, axis=1) @ pt.exp(table).T
            found = self.cells.flags_of(child) @ table.T - pt.log(totals + 1e-30)
        return pt.switch(self.cells.missing(child), 0.0, found)

    def _declare(self, name: str, parent: Block, output: Output) -> None:
        decoder, cells = self.decoder, self.cells
        prior = (decoder.intercepts(parent) + decoder.tilts(parent, output))[:, 0]
        copy = pm.Categorical(name, logit_p=prior, dims="row")
        flags = pt.eq(copy[:, None], np.arange(len(levels_of(parent.columns[0]))))
        observe_levels(parent, pt.switch(flags, 0.0, _NEVER)[:, None], cells.data[parent])
        posterior = prior + _NEVER * (1 - cells.missing(parent) - cells.flags_of(parent))
        for child in (x for x, own in self.parents.items() if own is parent):
            if child.has_numbers:
                self._numbers(child, flags, output)
            else:
                logits = (flags.astype("float64") @ self._table(child))[:, None]
                observe_levels(child, logits + decoder.tilts(child, output), self.cells.data[child])
            posterior += self._log_likelihoods(child, output)
        guides.set_default(copy, as_exact(pm.Categorical.dist(logit_p=posterior)))

    def declare(self, output: Output) -> None:
        for i, parent in enumerate(dict.fromkeys(self.parents.values()), start=1):
            self._declare("link" if i == 1 else f"link_{i}", parent, output)

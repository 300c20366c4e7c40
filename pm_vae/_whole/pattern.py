"""The sparse pattern of the field's Hessian, and the few directions that reveal all of it.

The log density is a sum of elements, each of which reads few values. Those values get different
colours. An element's second derivative along two colours is then one entry of its Hessian, so two
crossed factors of any size take three derivatives (Griewank and Toint 1982). A dense value takes a
product with the Hessian of its own.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from pm_vae._graph.linear import descendants, nonlinear_parts
from pm_vae._model.refusals import Refusal
from pm_vae._whole.joint import Joint
from pm_vae._whole.reach import Reach


@dataclass(frozen=True)
class Limits:
    """When a Hessian counts as dense, and how large it may be.

    Attributes
    ----------
    dense_up_to
        For so few values, a pattern would save less than it takes to compile.
    most_numbers
        Second derivatives of all elements along all directions.
    """

    dense_up_to: int = 40
    most_numbers: int = 2**27


LIMITS = Limits()


@dataclass(frozen=True, eq=False)
class HessianPattern:
    # The nonlinear parts of the density, in blocks whose elements read the same values.
    blocks: list[list[Variable]]
    # Sums of many values, and how many numbers they hold. The pattern leaves out what they join.
    totals: list[Variable]
    n_totals: int
    # Each value's colour, which is -1 for the dense ones, and the pairs of colours that meet.
    colours: np.ndarray
    pairs: np.ndarray
    # The upper triangle. Its entries are sums: each of `sources`, a place among the derivatives by
    # (pair, element) and then by (dense value, value), is added to its one of `targets`.
    upper: sparse.csc_array
    sources: np.ndarray
    targets: np.ndarray

    @property
    def dense(self) -> np.ndarray:
        return np.flatnonzero(self.colours < 0)


def _coloured(elements: sparse.csr_array, is_dense: np.ndarray) -> np.ndarray:
    """Greedy colours, in the order of the variables, which gives each factor one."""
    joined, colours = (elements.T @ elements).tocsr(), np.full(len(is_dense), -1)
    ends = joined.indptr.tolist()
    for value in np.flatnonzero(~is_dense).tolist():
        taken = set(colours[joined.indices[ends[value] : ends[value + 1]]].tolist())
        colours[value] = next(x for x in itertools.count() if x not in taken)
    n_colours = colours.max() + 1
    if n_colours * (n_colours + 1) / 2 > np.sum(~is_dense):
        return np.full(len(is_dense), -1)
    return colours


def _entries_of_elements(
    elements: sparse.csr_array, colours: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The pairs of colours, and each entry's row, column and place among the derivatives."""
    n_elements, n_colours = elements.shape[0], colours.max() + 1
    if n_elements * n_colours**2 / 2 > LIMITS.most_numbers:
        raise Refusal("The model's Hessian takes too many derivatives.")
    element, value = elements.nonzero()
    is_sparse = colours[value] >= 0
    read = np.full((n_colours, n_elements), -1)
    read[colours[value[is_sparse]], element[is_sparse]] = value[is_sparse]
    pairs, entries = list[tuple[int, int]](), []
    for a, b in itertools.combinations_with_replacement(range(n_colours), 2):
        both = np.flatnonzero((read[a] >= 0) & (read[b] >= 0))
        if len(both):
            entries.append(np.array([read[a, both], read[b, both], len(pairs) * n_elements + both]))
            pairs.append((a, b))
    return np.array(pairs, int).reshape(-1, 2), entries


def _entries_of_dense(colours: np.ndarray, first: int) -> np.ndarray:
    dense, size = np.flatnonzero(colours < 0), len(colours)
    if len(dense) * size > LIMITS.most_numbers / 8:
        raise Refusal("The model's Hessian is large and dense.")
    # An entry between two dense values counts once.
    number, other = np.nonzero((colours >= 0) | (np.arange(size) <= dense[:, None]))
    return np.array([dense[number], other, first + number * size + other])


def _assembled(blocks: list[list[Variable]], reach: Reach | None, size: int) -> HessianPattern:
    elements, colours = sparse.csr_array((0, size), dtype=bool), np.full(size, -1)
    if reach and blocks:
        elements = sparse.vstack([reach.patterns[block[0]] for block in blocks], format="csr")
        colours = _coloured(elements, reach.is_dense)
    pairs, entries = _entries_of_elements(elements, colours)
    entries.append(_entries_of_dense(colours, len(pairs) * elements.shape[0]))
    one, other, sources = np.concatenate(entries, axis=1)
    keys = np.maximum(one, other) * size + np.minimum(one, other)
    distinct, targets = np.unique(np.r_[keys, np.arange(size) * (size + 1)], return_inverse=True)
    ends = np.searchsorted(distinct, np.arange(size + 1) * size)
    upper = sparse.csc_array((np.ones(len(distinct)), distinct % size, ends), (size, size))
    totals, n_totals = (reach.totals, reach.n_totals) if reach and len(pairs) else ([], 0)
    return HessianPattern(
        blocks, totals, n_totals, colours, pairs, upper, sources, targets[: len(sources)]
    )


def pattern_of(joint: Joint, field: Sequence[Variable]) -> HessianPattern:
    size, outputs = joint.size_of(field), [joint.log_density]
    if size <= LIMITS.dense_up_to:
        return _assembled([], None, size)
    parts = nonlinear_parts(outputs, descendants(outputs, field))
    reach, blocks = Reach(joint, field, parts), dict[int, list[Variable]]()
    for part in (x for x in parts if x in reach.patterns):
        blocks.setdefault(id(reach.patterns[part]), []).append(part)
    return _assembled(list(blocks.values()), reach, size)

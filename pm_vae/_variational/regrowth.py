"""Matching a weight's rows to those of an earlier fit, when categories or flags have been added.

Nothing records what a row of a weight stands for. So the layer's input is evaluated at each
category, with all weights at zero, and the columns that act as indicators are read off.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.math import Dot

from pm_vae._base import compat
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import leaves, op_of, postorder, substitute
from pm_vae._model.parameters import Parameter
from pm_vae._model.structure import Input, Structure
from pm_vae._q.program import Program


class _Factor(NamedTuple):
    """A column of codes whose labels differ between the fits."""

    item: Input
    column: int | slice
    new: list[Any]
    old: list[Any]


def _levels(structure: Structure) -> dict[tuple[str, str | None], tuple[Input, Any, list[Any]]]:
    found: dict[tuple[str, str | None], tuple[Input, Any, list[Any]]] = {}
    for item in structure.model_inputs:
        lengths = [n for index, n in structure.indices if structure.inputs_of([index]) == [item]]
        if isinstance(item.categories, Mapping):
            for j, (label, own) in enumerate(item.categories.items()):
                found |= {(item.name, label): (item, j, list(own))} if own is not None else {}
        elif not item.shape and (item.categories is not None or lengths):
            own = range(max(lengths)) if item.categories is None else item.categories
            found[item.name, None] = (item, slice(None), list(own))
    return found


class Regrowth:
    def __init__(self, old: Program, new: Program) -> None:
        self.program, before = new, _levels(old.structure)
        self.factors = [
            _Factor(*now, before[key][2])
            for key, now in _levels(new.structure).items()
            if key in before and before[key][2] != now[2]
        ]
        graphs = [site.rv for site in new.structure.sites]
        graphs += [term.value for term in new.structure.potentials]
        graphs += [x for q in new.local_qs for x in substitute(q.params, dict(q.hoisted))]
        self.variables = list(postorder(graphs))
        known = {item.name for item in old.masked}
        holed = [item.variable for item in new.masked if item.name not in known]
        self.flags = [
            var
            for var in self.variables
            if isinstance(op_of(var), ps.Cast) and isinstance(op_of(var.owner.inputs[0]), ps.IsNan)
            if var.owner.inputs[0].owner.inputs[0] in holed
        ]

    def _at(self, graph: Variable, n_rows: int, values: Mapping[Variable, Any]) -> np.ndarray:
        def zeros(var: Variable) -> np.ndarray:
            return np.zeros([n or n_rows for n in var.type.shape], var.dtype)

        known = {var: zeros(var) for var in leaves([graph]) if not isinstance(var, Constant)}
        known |= {var: zeros(var) + x for var, x in values.items()}
        known[self.program.structure.n_rows] = np.array(n_rows)
        return np.nan_to_num(Interpreter(known).value(graph))

    def _blocks(self, layer_input: Variable, factor: _Factor) -> Iterator[int]:
        """Where each run of indicators of a factor begins."""
        count, item = len(factor.new), factor.item
        codes = np.zeros((count, *item.shape))
        codes.T[factor.column] = np.arange(count)
        twin = self.program.structure.twins.get(item)
        holders = [item.variable, *(x.value for x in self.program.structure.observers(item))]
        holders += [twin.value] if twin else []
        is_on = self._at(layer_input, count, {x: codes.astype(x.dtype) for x in holders}) != 0
        for first in np.flatnonzero(is_on[0] & (is_on.sum(axis=0) == 1)) if count > 1 else ():
            if np.array_equal(is_on[:, first : first + count], np.eye(count)):
                yield int(first)

    def _is_indexed(self, p: Parameter, factor: _Factor) -> bool:
        gaussians = self.program.gaussians.items()
        own = {p.variable, *(site.value for site, x in gaussians if p in (x.mean, x.log_scale))}
        return p.shape[:1] == (len(factor.new),) and any(
            isinstance(op_of(var), compat.GET_ITEM)
            and own & set(leaves(var.owner.inputs[:1]))
            and factor.item.variable in leaves(var.owner.inputs[1:])
            for var in self.variables
        )

    def follows_labels(self, p: Parameter) -> bool:
        return any(self._is_indexed(p, factor) for factor in self.factors)

    def _layout(self, p: Parameter) -> tuple[dict[int, _Factor], np.ndarray]:
        """The factors among a weight's rows by their first row, and which rows are new flags."""
        indexing = [factor for factor in self.factors if self._is_indexed(p, factor)]
        blocks = {0: indexing[0]} if indexing else {}
        is_flag = np.zeros(p.shape[0], bool)
        for var in self.variables:
            op = getattr(op_of(var), "core_op", op_of(var))
            if isinstance(op, Dot) and var.owner.inputs[1] is p.variable and var.ndim == 2:
                read = var.owner.inputs[0]
                blocks |= {i: x for x in self.factors for i in self._blocks(read, x)}
                off, on = (self._at(read, 2, dict.fromkeys(self.flags, x))[0] for x in (0, 1))
                is_flag |= off != on
        return blocks, is_flag

    def carried(self, p: Parameter, old: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """A weight's start, and which of its rows are the old ones. None if they do not match.

        A new category starts as the mean of the old ones, and a new flag at zero.
        """
        if not (p.shape and old.ndim and (self.factors or self.flags)):
            return (old, np.array(True)) if old.shape == p.shape else None
        blocks, is_flag = self._layout(p)
        rows: list[tuple[Sequence[int], bool]] = []
        taken = 0
        while len(rows) < p.shape[0]:
            if factor := blocks.get(len(rows)):
                places = {label: taken + i for i, label in enumerate(factor.old)}
                every = list(places.values())
                rows += [([places[x]], True) if x in places else (every, False) for x in factor.new]
                taken += len(places)
            elif is_flag[len(rows)]:
                rows.append(([], False))
            else:
                rows.append(([taken], True))
                taken += 1
        if (taken, *p.shape[1:]) != old.shape:
            return None
        start = np.array([old[list(x)].sum(axis=0) / max(len(x), 1) for x, _ in rows])
        return start, np.reshape([is_old for _, is_old in rows], (-1, *[1] * (old.ndim - 1)))


def by_labels(
    p: Parameter, was: Parameter, old: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The same for a weight whose entries have labels. New entries start as they are declared."""
    places = []
    for size, now, before in zip(old.shape, p.declaration.labels, was.declaration.labels):
        positions = {label: i for i, label in enumerate(before or range(size))}
        places.append(np.array([positions.get(label, -1) for label in now or range(size)]))
    if tuple(map(len, places)) != p.shape:
        return None
    is_old = np.ones(p.shape, bool)
    for own in np.ix_(*places):
        is_old &= own >= 0
    fresh = p.declaration.initializer(np.random.default_rng(0))
    return np.where(is_old, old[np.ix_(*places)], fresh), is_old

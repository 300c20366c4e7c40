"""Holding the joint density that we read against the one that PyMC gives the declared graphs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._graph.interpret import Interpreter
from pm_vae._model.refusals import Refusal, blaming
from pm_vae._model.structure import Structure
from pm_vae._model.validity import invalid_parameters


@dataclass(frozen=True)
class _Tolerance:
    """How far our log-density may lie from PyMC's."""

    # The difference in nats that is always allowed.
    absolute: float = 0.01
    # The share of the log-density that is allowed on top.
    relative: float = 1e-3
    # Far in a tail PyMC's formulas lose their digits, even in float64. A tail begins below this
    # many nats, and has a larger share.
    tail_below: float = -20
    relative_in_tail: float = 0.05

    def at(self, log_density: np.ndarray) -> np.ndarray:
        share = np.where(log_density < self.tail_below, self.relative_in_tail, self.relative)
        return self.absolute + np.abs(log_density) * share


_TOLERANCE = _Tolerance()


def _ours(structure: Structure, name: str, point: Interpreter) -> np.ndarray:
    """A variable's log-density by element, or as a total if it has several parts."""
    graphs = [site.log_density for site in structure.sites if site.name == name]
    graphs += [term.value for term in structure.potentials if term.name == name]
    values = point(graphs)
    return np.asarray(values[0] if len(values) == 1 else sum(map(np.sum, values)))


def require_rows(structure: Structure, values: Mapping[Variable, object]) -> None:
    """Raise unless every term can be computed on the rows in `values`, one result for each."""
    point = Interpreter(values)
    for site in structure.sites:
        with blaming(site.name):
            shape = np.shape(point.value(site.log_density))
        length = point.value(site.within.length if site.within else structure.n_rows)
        if site.per_row and shape[:1] != (length,):
            raise Refusal(
                f"{site.name!r} has a log-density that does not have one entry per row. Let its "
                "logp return one number for each row, or for each cell."
            )
    for term in structure.potentials:
        with blaming(term.name):
            point.value(term.value)


def require_agreement(structure: Structure, values: Mapping[Variable, object]) -> None:
    """Raise if a term differs from PyMC's at `values`, wherever both are finite."""
    point = Interpreter(values)
    for name, reference in structure.references.items():
        try:
            with blaming(name):
                theirs = np.asarray(point.value(reference()))
        except Refusal:
            continue  # PyMC's graph may hold only for the rows that it was declared on
        ours = _ours(structure, name, point)
        if ours.shape != theirs.shape or not any(site.name == name for site in structure.sites):
            ours, theirs = ours.sum(), theirs.sum()
        with np.errstate(all="ignore"):
            differs = np.isfinite(ours) & (np.abs(ours - theirs) > _TOLERANCE.at(theirs))
        # With invalid parameters there is no density to agree on.
        if differs.any() and invalid_parameters(structure, values) is None:
            raise Refusal(
                f"{name!r} was read with a log-density of {ours[differs][0]:.6g} where PyMC has "
                f"{theirs[differs][0]:.6g}, so a fit would be of another model. Write it with "
                "simpler functions and with the rows first, or use pv.sample."
            )

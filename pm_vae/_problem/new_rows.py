"""Rows other than those of the problem, bound to its inputs and checked."""

from collections.abc import Sequence

from pm_vae._data.binding import bind_new, n_steps_in
from pm_vae._data.checks import check
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Input, Structure
from pm_vae._model.twins import completable
from pm_vae._problem.lengths import fewest_steps, fixed_because, with_steps


def require_rows(structure: Structure) -> None:
    """Raise for a question about each row, if the model has none or was fitted whole."""
    if any(term.per_row for term in (*structure.observed, *structure.potentials)):
        return
    why = "has no rows"
    if structure.whole_because:
        why = f"was fitted whole, since {structure.whole_because}"
    raise ValueError(f"The model {why}. Use approx.sample(), with PyMC's own functions.")


def require_twins(structure: Structure, rows: Rows) -> None:
    """Raise if these rows lack what other variables depend on, and the structure cannot fill."""
    if lacking := completable(structure, rows.missing):
        raise ValueError(
            f"{lacking[0].name!r} is missing in some of these rows, but never was in training, and "
            "other variables depend on it. Fill it in here, for example from approx.impute."
        )


def suited_to(structure: Structure, data: object, needed: Sequence[Input]) -> Structure:
    """A model of series at the length of `data`. If it has one length, shorter data is padded."""
    if structure.series is None:
        return structure
    n_steps = max(n_steps_in(structure, data, needed), fewest_steps(structure))
    if n_steps < structure.n_steps and fixed_because(structure):
        return structure
    return with_steps(structure, n_steps)


def new_rows(
    structure: Structure,
    data: object,
    needed: Sequence[Input] | None = None,
    may_stretch: bool = False,
) -> Rows:
    """By default `data` must have all the inputs that a fit reads.

    If it `may_stretch`, series keep their own number of steps.
    """
    require_rows(structure)
    needed = structure.fit_inputs if needed is None else needed
    if may_stretch:
        structure, names = suited_to(structure, data, needed), [item.name for item in needed]
        needed = [item for item in structure.inputs if item.name in names]
    dataset = bind_new(structure, data, needed)
    return Rows(dataset, check(structure, dataset, dataset.chunks()))

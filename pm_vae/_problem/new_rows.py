"""Rows other than those of the problem, bound to its inputs and checked."""

from collections.abc import Sequence

from pm_vae._data.binding import bind_new
from pm_vae._data.checks import check
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Input, Structure
from pm_vae._model.twins import completable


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


def new_rows(structure: Structure, data: object, needed: Sequence[Input] | None = None) -> Rows:
    """By default `data` must have all the inputs that a fit reads."""
    require_rows(structure)
    dataset = bind_new(structure, data, structure.fit_inputs if needed is None else needed)
    return Rows(dataset, check(structure, dataset, dataset.chunks()))

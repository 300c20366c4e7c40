"""New long data whose labels name the fit's own groups, joined to what those groups have had."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from pm_vae._base.validate import quoted, warn
from pm_vae._data.batch import Batch, rows_with, sizes
from pm_vae._data.dataset import Dataset, Joined
from pm_vae._data.members import Members
from pm_vae._data.misread import warn_of_other_spellings
from pm_vae._data.rows import Rows
from pm_vae._data.table import Table
from pm_vae._model.structure import Input, Structure

# A new group has this in place of a position among the fit's groups.
_NEW = -1
_TAKE_AS_NEW = "pass known=False if these are new groups"


def _named(dataset: Dataset, chosen: np.ndarray) -> str:
    return quoted(pd.Index(dataset.index)[chosen].tolist())


def _positions(labels: pd.Index, among: pd.Index) -> np.ndarray:
    """Where each label stands. One that a file has turned into text, as dates are, is found too."""
    is_first = ~among.duplicated()
    places = np.append(np.flatnonzero(is_first), _NEW)
    distinct = among[is_first]
    as_text = {text: i for i, text in enumerate(distinct.astype(str))}
    by_text = np.array([as_text.get(text, _NEW) for text in labels.astype(str)], int)
    by_value = distinct.get_indexer(labels)
    return places[np.where(by_value == _NEW, by_text, by_value)]


def _readings(
    structure: Structure, own: Dataset, labels: pd.Index, is_by_dim: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The fitted group that each label names, and whether it could as well name another.

    The model's own index holds positions, so a number may be one of those as well as a label.
    """
    codes = pd.RangeIndex(len(own))
    names = codes if own.index is None else pd.Index(own.index)
    by_label = _positions(labels, names)
    is_repeated = np.append(names.duplicated(keep=False), False)[by_label]
    are_numbers = names.dtype.kind in "iuf"
    if not own.is_declared or (is_by_dim and are_numbers):
        return by_label, is_repeated
    categories = structure.observations[0].index.categories
    held = codes if categories is None else pd.Index(list(categories))
    by_code = _positions(labels, held)
    # Where the two numberings overlap, a number that only one of them has may be a new group.
    overlap = names.isin(held).any() and not names.equals(held)
    is_ambiguous = is_repeated | (overlap & (by_label != by_code))
    return np.where(by_label == _NEW, by_code, by_label), is_ambiguous


def _has_outcomes(structure: Structure, batch: Batch, n_groups: int) -> np.ndarray:
    """Whether anything is observed in each group's observations."""
    found = np.zeros(n_groups, bool)
    outcomes = structure.inputs_of(site.observed for site in structure.observed)
    for axis in structure.observations:
        own = [item for item in outcomes if item.within is axis and not item.is_index]
        for item in own:
            found |= rows_with(~np.isnan(batch[item]), item, batch, n_groups)
        if not own:
            # The likelihood is a potential, whose data has no missing cells.
            found |= sizes(batch[axis.index], n_groups) > 0
    return found


def _has_holes(batch: Batch, n_groups: int) -> np.ndarray:
    return np.any([rows_with(np.isnan(x), item, batch, n_groups) for item, x in batch.items()], 0)


def _conflicts(
    inputs: Collection[Input], own: Dataset, batch: Batch, fitted: np.ndarray
) -> dict[Input, np.ndarray]:
    """The groups that had another value in the fit, for each input with one entry per group."""
    found = {}
    for item in inputs:
        if item.within:
            continue
        new = batch[item] * 1.0
        old = own.tables[item].raw(np.maximum(fitted, 0)) * 1.0
        differs = ~np.isclose(new, old, rtol=1e-6, atol=0) & ~np.isnan(new + old)
        found[item] = rows_with(differs, item, batch, len(fitted)) & (fitted != _NEW)
    return found


def _joined(structure: Structure, new: Dataset, own: Dataset, fitted: np.ndarray) -> Rows:
    """The new rows, with each fitted group's earlier observations after them."""
    groups = np.flatnonzero(fitted != _NEW)
    history = own.raw(fitted[groups])
    tables = {}
    for item, table in new.tables.items():
        values = np.array(table.raw(slice(None)), "float64")
        if item.within:
            # Only a Deterministic can read an input that the fit was not given.
            unknown = np.zeros((len(history[item.within.index]), *item.shape))
            values = np.concatenate([values, history.get(item, unknown)])
        elif item in history:
            values[groups] = np.where(np.isnan(values[groups]), history[item], values[groups])
        tables[item] = Table(item.name, values, may_be_empty=True)
    members = {}
    for axis, given in new.members.items():
        codes = np.concatenate([given.codes, groups[history[axis.index]]])
        long = (item for item in structure.fit_inputs if item.within is axis and not item.is_index)
        contents = [tables[item] for item in long]
        members[axis] = Members.of(codes, len(new), contents, given.labels)
    missing = frozenset(item for item, table in tables.items() if np.isnan(table.values).any())
    joined = Joined(new, groups, fitted[groups])
    return Rows(replace(new, tables=tables, members=members, joined=joined), missing)


def with_history(
    structure: Structure,
    rows: Rows,
    own: Dataset | None,
    known: bool | None,
    *,
    is_by_dim: bool,
    tells_of_fitted: bool,
) -> Rows:
    """New rows, in which the groups that `known` picks have their history from `own`.

    `own` is None for a fit without its rows. `is_by_dim` says that the index came under the name of
    the groups' dim. With `tells_of_fitted`, a forecast that leaves out a history gets a warning.
    """
    new = rows.dataset
    batch = new.raw(slice(None))
    is_meant = np.full(len(new), True) if known else ~_has_outcomes(structure, batch, len(new))
    if own is None:
        if is_meant.any():
            raise ValueError(
                f"The groups {_named(new, is_meant)} may have been in the fit, which was loaded "
                "without its training data and so knows neither their labels nor their history. "
                f"Pass that data to pv.load as data=, or {_TAKE_AS_NEW}."
            )
        return rows

    fitted, is_ambiguous = _readings(structure, own, pd.Index(new.index), is_by_dim)
    if own.index is not None and (fitted == _NEW).any():
        strangers = pd.Index(new.index)[fitted == _NEW]
        warn_of_other_spellings(structure.observations[0].index.name, strangers, own.index)
    conflicts = _conflicts(structure.fit_inputs, own, batch, fitted)
    for item, differs in conflicts.items():
        if not known and structure.observers(item):
            is_meant &= ~differs
    if (is_meant & is_ambiguous).any():
        raise ValueError(
            f"In {structure.observations[0].index.name!r}, {_named(new, is_meant & is_ambiguous)} "
            f"could name more than one group of the fit, as a position or as a label of "
            f"{structure.row_dim!r}. Pass labels, which must be unique, under the name "
            f"{structure.row_dim!r}, or {_TAKE_AS_NEW}."
        )
    for item, differs in conflicts.items():
        if (is_meant & differs).any():
            raise ValueError(
                f"{item.name!r} has one entry per group, and for {_named(new, is_meant & differs)} "
                f"it is not the one that the fit had. Pass that one, or {_TAKE_AS_NEW}."
            )

    is_fitted = fitted != _NEW
    if known and not is_fitted.all():
        warn(f"The fit had no groups {_named(new, ~is_fitted)}, so they are taken as new.")
    is_forgotten = is_fitted & ~is_meant & _has_holes(batch, len(new))
    if tells_of_fitted and is_forgotten.any():
        warn(
            f"The groups {_named(new, is_forgotten)} were also in the fit, but they come with "
            "outcomes, so the rows given are taken as all that they have. Pass known=True to join "
            "them to their rows in the fit, or known=False if they are complete or new."
        )
    if not (is_meant & is_fitted).any():
        return rows
    return _joined(structure, new, own, np.where(is_meant, fitted, _NEW))

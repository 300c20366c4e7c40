"""New long data whose labels name the fit's own groups, joined to what those groups have had."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pm_vae._base import hashed
from pm_vae._base.validate import quoted, warn
from pm_vae._data.batch import Batch, rows_with, sizes
from pm_vae._data.dataset import Dataset, Joined, Past
from pm_vae._data.members import Members
from pm_vae._data.misread import warn_of_other_spellings
from pm_vae._data.rows import Rows
from pm_vae._data.table import Table
from pm_vae._model.structure import Input, Structure

# A new group has this in place of a position among the fit's groups.
_NEW = -1
# Fewer observations could equal a history by chance.
_FEWEST_TO_TELL_A_REPEAT = 4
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
    by_value = distinct.astype(object).get_indexer(labels.astype(object))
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
    inputs: Collection[Input], pasts: Sequence[Past], batch: Batch, n_groups: int
) -> dict[Input, np.ndarray]:
    """The groups that had another value in the fit, for each input with one entry per group."""
    found = {item: np.zeros(n_groups, bool) for item in inputs if not item.within}
    for past in pasts:
        before = past.rows.raw(slice(None))
        for item, flags in found.items():
            new, old = batch[item][past.groups] * 1.0, before[item] * 1.0
            differs = ~np.isclose(new, old, rtol=1e-6, atol=0) & ~np.isnan(new + old)
            flags[past.groups] = differs.reshape(len(new), -1).any(axis=1)
    return found


def _find(
    structure: Structure, sources: Sequence[Rows], labels: pd.Index, is_by_dim: bool
) -> tuple[list[Past], np.ndarray]:
    """Each label's past in the first source that has it, and which labels are ambiguous."""
    pasts = []
    is_new, is_ambiguous = np.ones(len(labels), bool), np.zeros(len(labels), bool)
    for own in sources:
        fitted, has_rival = _readings(structure, own.dataset, labels, is_by_dim)
        is_ambiguous |= is_new & has_rival
        groups = np.flatnonzero(is_new & (fitted != _NEW))
        is_new[groups] = False
        if len(groups):
            pasts.append(Past(groups, own.dataset.select(fitted[groups]), own.missing))
    return pasts, is_ambiguous


def _warn_of_strangers(structure: Structure, strangers: pd.Index, own: Dataset) -> None:
    """Warn of new groups that may have been meant as fitted ones."""
    if own.index is None or strangers.empty:
        return
    name = structure.observations[0].index.name
    warn_of_other_spellings(name, strangers, own.index)
    has_text = pd.api.types.is_string_dtype(pd.Index(own.index).astype(object))
    if has_text and strangers.dtype.kind in "iuf" and not own.is_declared:
        warn(
            f"{name!r} has the numbers {quoted(strangers.tolist())}, but the fit's groups are "
            f"labelled by text, such as {own.index[0]!r}, so these count as new groups. Pass the "
            f"labels, or {_TAKE_AS_NEW}."
        )


def _warn_if_repeated(structure: Structure, new: Dataset, past: Past) -> None:
    """Warn if the observations given are exactly those that the groups had."""

    def contents(dataset: Dataset) -> list[int]:
        batch, keys = dataset.raw(slice(None)), []
        for axis in structure.observations:
            columns = [batch[item] * 1.0 for item in structure.fit_inputs if item.within is axis]
            is_whole = ~np.any([np.isnan(x).any(tuple(range(1, x.ndim))) for x in columns], axis=0)
            keys += hashed.key(*map(hashed.fingerprints, columns))[is_whole].tolist()
        return sorted(keys)

    given = contents(new.select(past.groups))
    if len(given) >= _FEWEST_TO_TELL_A_REPEAT and given == contents(past.rows):
        warn(
            f"The observations of the groups {_named(new, past.groups)} are exactly those that "
            "the fit had, so known=True counts them twice. Pass only the rows that it lacks."
        )


def _joined(structure: Structure, new: Dataset, past: Past) -> Dataset:
    """The new rows, with these groups' earlier observations after them."""
    groups, history = past.groups, past.rows.raw(slice(None))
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
    return replace(new, tables=tables, members=members)


def with_history(
    structure: Structure,
    rows: Rows,
    sources: Sequence[Rows],
    known: bool | None,
    *,
    is_by_dim: bool,
    tells_of_fitted: bool,
) -> Rows:
    """New rows, in which the groups that `known` picks have their history from `sources`.

    A fit without its rows has no sources. `is_by_dim` says that the index came under the name of
    the groups' dim. With `tells_of_fitted`, a forecast that leaves out a history gets a warning.
    """
    new = rows.dataset
    batch = new.raw(slice(None))
    is_meant = np.full(len(new), True) if known else ~_has_outcomes(structure, batch, len(new))
    if not sources:
        if is_meant.any():
            raise ValueError(
                f"The groups {_named(new, is_meant)} may have been in the fit, which was loaded "
                "without its training data and so knows neither their labels nor their history. "
                f"Pass that data to pv.load as data=, or {_TAKE_AS_NEW}."
            )
        return rows

    labels, is_fitted = pd.Index(new.index), np.zeros(len(new), bool)
    pasts, is_ambiguous = _find(structure, sources, labels, is_by_dim)
    for past in pasts:
        is_fitted[past.groups] = True
    _warn_of_strangers(structure, labels[~is_fitted], sources[0].dataset)
    conflicts = _conflicts(structure.fit_inputs, pasts, batch, len(new))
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
    joined, used = new, []
    for past in pasts:
        kept = np.flatnonzero(is_meant[past.groups])
        if len(kept):
            used.append(Past(past.groups[kept], past.rows.select(kept), past.missing))
            _warn_if_repeated(structure, new, used[-1])
            joined = _joined(structure, joined, used[-1])
    missing = frozenset(item for item, x in joined.tables.items() if np.isnan(x.values).any())
    return Rows(replace(joined, joined=Joined(new, used)), missing)

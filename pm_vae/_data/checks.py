"""Checking data against the model before anything is compiled, one chunk at a time."""

from collections.abc import Callable, Collection, Iterable

import numpy as np
import pymc as pm
from pytensor.graph.basic import Constant, Variable

from pm_vae._base.validate import warn
from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset
from pm_vae._data.labels import has_labels
from pm_vae._data.series import along_steps, any_in_step, lengths_in, seen_steps
from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.precision import LARGEST_VALUE
from pm_vae._graph.walk import leaves, op_of, postorder
from pm_vae._model import twins
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._model.support import Support, support_of

_FIXES = {
    "binary": "For grey levels, pass data=pv.Binarized(images), threshold them, or use a "
    "continuous likelihood. For counts, use a Poisson or a negative binomial one.",
    "counts": "Pass raw counts, not normalized or logged ones, or use a continuous likelihood.",
    "categories": "Code the categories from 0, for example with pd.factorize.",
}
_WITH_TOTAL = (pm.Binomial, pm.BetaBinomial, pm.Multinomial, pm.DirichletMultinomial)
# Proportions may miss a sum of 1 by this much, as rounded ones do.
_SIMPLEX_TOLERANCE = 1e-4

# It takes the bad cells, all values, the problem and its fix, and raises if any cell is bad.
Refuse = Callable[[np.ndarray, np.ndarray, str, str], None]


def _refuser(dataset: Dataset, first_row: int | None) -> Refuse:
    def refuse(bad: np.ndarray, values: np.ndarray, problem: str, fix: str) -> None:
        if not bad.any():
            return
        position = tuple(int(i) for i in np.argwhere(bad)[0])
        place = "it"
        if position and first_row is not None:
            row = first_row + position[0]
            # With groups, the length tells whether these are rows or observations.
            known = [dataset.index, *(members.labels for members in dataset.members.values())]
            labels = [
                x for x in known if x is not None and (len(x) == len(bad) or not dataset.members)
            ]
            label = f" (labelled {labels[0][row]})" if labels else ""
            cell = f", column {', '.join(map(str, position[1:]))}" if position[1:] else ""
            place = f"row {row}{label}{cell}"
        raise ValueError(f"{problem}, but {place} has {values[position]:.10g}. {fix}")

    return refuse


def check(
    structure: Structure,
    dataset: Dataset,
    chunks: Iterable[slice],
    may_lack: Collection[Input] = (),
) -> frozenset[Input]:
    """Raise for data that the model cannot have produced. Return the inputs with missing cells.

    The missing cells of those in `may_lack` will be drawn, so no likelihood has to do without them.
    """
    structure = structure.as_declared or structure
    supports = {site: support_of(site.rv) for site in structure.observed}
    for site in structure.observed:
        if not site.per_row:
            values = np.asarray(Interpreter({}).value(site.observed))
            refuse = _refuser(dataset, None)
            _check_support(site, supports[site], values, refuse)
            problem = f"{site.name!r} has no rows, so it cannot be missing"
            refuse(np.isnan(values), values, problem, "Leave those cells out.")
    for item, table in dataset.tables.items():
        if item.has_twin and not (
            table.shape == np.shape(item.values) and np.array_equal(table.values, item.values)
        ):
            warn(
                f"{item.name!r} is declared with the same values as a plain array in the model, so "
                f"new data replaces that array too. Use the variable {item.name!r} in its place, "
                "or if it is meant to stay, put it in a pm.Data of its own."
            )
    missing: set[Input] = set()
    bounds = _bounds(structure)
    # Groups are checked at once, so that an error has the row of an observation as it was given.
    if dataset.members:
        chunks = [slice(0, len(dataset))]
    for rows in chunks:
        refuse = _refuser(dataset, rows.start)
        batch = dataset.whole() if dataset.members else dataset.raw(rows)
        for item in dataset.tables:
            values = batch[item]
            if not len(values):
                continue
            has_nan = _check_input(item, values, dataset, item in bounds, refuse)
            if has_nan and (item.time_axis or item not in missing):
                if item not in may_lack:
                    _check_missing(structure, item, _without_gaps(structure, item, batch), refuse)
                missing.add(item)
        # Binarized rows will be 0 or 1.
        batch |= {i: np.sign(batch[i]) for i, table in dataset.tables.items() if table.binarize}
        _check_graphs(structure, supports, batch, rows.stop - rows.start, refuse)
    return frozenset(missing)


def _bounds(structure: Structure) -> list[Input]:
    """The inputs that serve as limits of a distribution, where infinity means no limit."""
    limits = [
        limit
        for var in postorder(site.rv for site in structure.sites)
        if isinstance(op_of(var), pm.Censored | pm.Truncated | pm.TruncatedNormal)
        for limit in var.owner.inputs[-2:]
    ]
    return [item for item in structure.inputs_of(limits) if not structure.observers(item)]


def _check_input(
    item: Input, values: np.ndarray, dataset: Dataset, is_bound: bool, refuse: Refuse
) -> bool:
    """Refuse values that no model can take. Return whether any are missing."""
    name = repr(item.name)
    table = dataset.tables[item]
    low, high = float(values.min()), float(values.max())
    has_nan = bool(np.isnan(low))
    if not max(-low, high) < LARGEST_VALUE:
        fix = "Rescale the data, or mark missing values with NaN."
        huge = (np.abs(values) >= LARGEST_VALUE) & ~(is_bound & np.isinf(values))
        refuse(huge, values, f"{name} must be finite and below 1e18", fix)
    if item.whole:
        problem = f"{name} is used as an index or flag and must hold whole numbers"
        refuse(np.floor(values * 1.0) < values, values, problem, _FIXES["categories"])
    if table.binarize and (has_nan or low < 0 or high > table.grey_scale):
        problem = f"pv.Binarized needs uint8 levels or probabilities from 0 to 1 for {name}"
        refuse(
            (values < 0) | (values > table.grey_scale), values, problem, "Divide by the maximum."
        )
    return has_nan


def _without_gaps(structure: Structure, item: Input, batch: Batch) -> np.ndarray:
    """An input with zeros at those steps of a series for which nothing needs it."""
    values = batch[item]
    if not item.time_axis:
        return values
    if structure.observers(item):
        if twins.is_read(structure, item):
            return values
        is_needed = any_in_step(~np.isnan(values), item.time_axis)
    elif item in structure.inputs_of(site.rv for site in structure.locals):
        is_needed = np.arange(structure.n_steps) < lengths_in(structure, batch)[:, None]
    else:
        is_needed = seen_steps(structure, batch)
    return np.where(along_steps(is_needed, item.time_axis, values.ndim), values, 0.0)


def _check_missing(structure: Structure, item: Input, values: np.ndarray, refuse: Refuse) -> None:
    """Missing cells drop out of a likelihood that factorizes, and are latent if they are read."""
    nan = np.isnan(values)
    for site in filter(twins.is_joint, structure.observers(item)):
        problem = (
            f"The {site.distribution} likelihood of {site.name!r} cannot be marginalized cell "
            "by cell and needs complete rows"
        )
        refuse(nan, values, problem, "Drop such rows, or use an elementwise likelihood.")
    if not twins.is_read(structure, item):
        return
    fix = twins.obstacle(structure, item)
    if fix:
        problem = f"{item.name!r} is a covariate, or is transformed, so it cannot be missing"
        refuse(nan, values, problem, fix)


def _check_support(
    site: Site,
    support: Support,
    values: np.ndarray,
    refuse: Refuse,
    labels: np.ndarray | None = None,
) -> None:
    if (
        values.dtype.kind != "f"
        and not support.excludes(np.array([values.min(), values.max()])).any()
    ):
        return
    problem = f"The {site.distribution} likelihood of {site.name!r} needs {support}"
    fix = _FIXES.get(support.kind, "Correct the data, or use a likelihood that allows such values.")
    is_outside = support.excludes(values)
    if labels is not None and has_labels(labels) and is_outside.any():
        fix = f"That column is {str(labels[np.argwhere(is_outside)[0, 1]])!r}. {fix}"
    refuse(is_outside, values, problem, fix)
    if support.kind == "simplex":
        totals = values.sum(axis=-1)
        refuse(
            np.abs(totals - 1) > _SIMPLEX_TOLERANCE, totals, problem, "Divide each row by its sum."
        )


def _check_graphs(
    structure: Structure, supports: dict[Site, Support], batch: Batch, n_rows: int, refuse: Refuse
) -> None:
    known = {item.variable: values for item, values in batch.items()}
    interpreter = Interpreter({**known, structure.n_rows: np.int64(n_rows)})

    def is_known(graph: Variable) -> bool:
        return all(isinstance(v, Constant) or v in interpreter.values for v in leaves([graph]))

    for index, length in structure.indices:
        if is_known(index):
            read = structure.inputs_of([index])
            filled = {item.variable: np.nan_to_num(batch[item]) for item in read}
            values = Interpreter({**filled, structure.n_rows: np.int64(n_rows)}).value(index)
            name = read[0].name
            problem = f"{name!r} indexes {length} entries and must be from 0 to {length - 1}"
            fix = "Use the group codes of the fit; pandas codes a missing or unknown group as -1."
            refuse((values < 0) | (values >= length), values, problem, fix)
    for site, support in supports.items():
        if not site.per_row or not is_known(site.observed):
            continue
        values = interpreter.value(site.observed)
        if support.kind != "real" and values.size:
            labels = structure.coords.get(site.dims[0]) if len(site.dims) == 1 else None
            _check_support(site, support, values, refuse, labels)
        if not any(site.observed is item.variable for item in batch):
            problem = (
                f"The observations of {site.name!r}, as the model computes them, must be finite"
            )
            refuse(~np.isfinite(values), values, problem, "Correct the data or the expression.")
        if isinstance(op_of(site.rv), _WITH_TOTAL) and is_known(random.params(site.rv)[0]):
            n = interpreter.value(random.params(site.rv)[0])
            if site.rv.owner.op.ndim_supp:
                problem = f"The counts of {site.name!r} must sum to its n"
                totals = values.sum(axis=-1, dtype="float64")
                refuse((totals != n) & ~np.isnan(totals), totals, problem, "Set n=x.sum(axis=-1).")
            else:
                problem = f"The counts of {site.name!r} cannot exceed its n"
                refuse(values > n, values, problem, "Correct the counts or n.")

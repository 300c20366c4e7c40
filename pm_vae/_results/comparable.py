"""Whether the evidence of several fits, on the same rows, is that of the same thing."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pymc as pm

from pm_vae._base.validate import quoted
from pm_vae._data.batch import Batch
from pm_vae._data.rows import Rows
from pm_vae._graph.walk import op_of
from pm_vae._model.structure import Site
from pm_vae._model.support import measure_of
from pm_vae._results.ancestral import Ancestral
from pm_vae._results.forward import Forward
from pm_vae._variational.fit import Fit

# So many rows show what a model observes and reads.
_ROWS_TO_LOOK_AT = 64
# With fewer distinct values, a covariate may equal an observation by chance.
_FEWEST_DISTINCT = 2


def _kinds(fit: Fit) -> dict[str, int]:
    counts = Counter[str]()
    for site in fit.structure.observed:
        counts[measure_of(site.rv)] += site.size * site.per_row
    return dict(+counts)


def require_same_kinds(fits: Mapping[str, Fit]) -> None:
    kinds = {name: _kinds(fit) for name, fit in fits.items()}
    if any(kind != next(iter(kinds.values())) for kind in kinds.values()):
        raise ValueError(
            f"The fits observe different numbers in each row ({kinds}), and a probability cannot "
            "be ranked against a density. Compare likelihoods of one kind, for the same columns."
        )


def are_same_values(one: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> bool:
    """Whether two sets of arrays hold the same numbers, in any layout."""
    flat = (np.concatenate([np.zeros(0), *map(np.ravel, x.values())]) for x in (one, other))
    first, second = (np.sort(x[~np.isnan(x)]) for x in flat)
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-5, atol=0)


def _tells(covariate: np.ndarray, told: np.ndarray) -> bool:
    """Whether a column of `covariate` is a rising line in `told`, or in its logarithm."""
    if len(np.unique(told)) < _FEWEST_DISTINCT:
        return False
    with np.errstate(all="ignore"):
        forms = np.array([told, np.log(told), np.log1p(told)])[:, :, None]
        columns = covariate.reshape(len(told), -1)
        forms, columns = (
            (x - x.mean(-2, keepdims=True)) / x.std(-2, keepdims=True) for x in (forms, columns)
        )
        return bool((np.abs(forms - columns).max(axis=1) < 1e-4).any())


def _total(site: Site) -> str:
    is_exact = isinstance(op_of(site.rv), pm.Multinomial | pm.DirichletMultinomial)
    return "each row's total" if is_exact else "each row's total, as a scale"


def _told_by_covariates(fit: Fit, site: Site, x: np.ndarray, inputs: Batch) -> set[str]:
    structure, found = fit.structure, set()
    flat = np.nan_to_num(x).reshape(len(x), -1)
    for item in structure.inputs_of([site.rv]):
        if structure.observers(item) or item.within is not site.within or item.is_index:
            continue
        covariate = inputs[item].reshape(len(x), -1)
        is_copy = (covariate[:, :, None] == flat[:, None, : 4 * _ROWS_TO_LOOK_AT]).all(axis=0)
        if site.size > 1 and len(x) > 2 and _tells(covariate, flat.sum(axis=1)):
            found.add(_total(site))
        elif (is_copy & (np.count_nonzero(flat != flat[0], axis=0) > 4)[: is_copy.shape[1]]).any():
            found.add("some of its observations, as covariates")
    return found


def _told_by_reading(fit: Fit, inputs: Batch, n_rows: int) -> set[str]:
    structure = fit.structure
    read = structure.inputs_of(site.rv for site in structure.sites)
    if not any(structure.observers(item) for item in read):
        return set()
    forward = Forward(fit, 0)
    ancestral, whole = Ancestral(forward, []), {k: np.nan_to_num(x) for k, x in inputs.items()}
    # A variable that cannot be drawn has shown by then how it reads.
    with suppress(ValueError):
        ancestral(n_rows, whole, forward.global_values(0))
    found = {_total(site) for site, how in ancestral.reading.items() if how == "total"}
    if ancestral.stale:
        found.add("some of its observations, as covariates")
    return found


class _Explained(NamedTuple):
    observations: dict[str, np.ndarray]
    # What the likelihood is given of those, in words.
    told: set[str]


def _explained(fit: Fit, rows: Rows) -> _Explained:
    rows = rows.spread(_ROWS_TO_LOOK_AT)
    inputs = rows.dataset.whole()
    at = Forward(fit, 0).interpreter(len(rows), inputs, {})
    values = {site: at.value(site.observed) for site in fit.structure.observed if site.per_row}
    told = _told_by_reading(fit, inputs, len(rows))
    for site, x in values.items():
        told |= _told_by_covariates(fit, site, x, inputs)
    return _Explained({site.name: x for site, x in values.items()}, told)


def require_same_question(fits: Mapping[str, tuple[Fit, Rows]]) -> None:
    found = {name: _explained(*x) for name, x in fits.items()}
    sizes = {name: len(rows) for name, (_, rows) in fits.items()}
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"The fits divide the data into different numbers of rows ({sizes}). Group them alike."
        )
    (first, expected), *others = found.items()
    for name, own in others:
        if not are_same_values(expected.observations, own.observations):
            raise ValueError(
                f"{quoted(expected.observations)} of {first!r} and {quoted(own.observations)} of "
                f"{name!r} are different observations, so their evidence is of different things. "
                "Let both explain the same columns on the same scale, as with pm.LogNormal for a "
                "Normal on logarithms."
            )
        for reader, other, told in (
            (name, first, own.told - expected.told),
            (first, name, expected.told - own.told),
        ):
            if told:
                raise ValueError(
                    f"{reader!r} is told {' and '.join(sorted(told))}, and {other!r} is not, so "
                    "their evidence is of different things. Compare models that are told the same, "
                    "or let that one explain what it is told with a distribution of its own."
                )

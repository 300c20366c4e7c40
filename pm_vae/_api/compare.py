"""Choosing between fits by their evidence on the same rows."""

import math
import warnings
from collections.abc import Mapping

import numpy as np
import xarray as xr

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._base.types import DataLike, Seed
from pm_vae._base.validate import quoted
from pm_vae._results.bounds import PARETO_K_LIMIT


def _observations(approx: AmortizedApproximation) -> dict[str, int]:
    counts: dict[str, int] = {}
    for site in fit_of(approx).structure.observed:
        kind = "discrete" if site.discrete else "continuous"
        counts[kind] = counts.get(kind, 0) + site.size * site.per_row
    return {kind: count for kind, count in counts.items() if count}


def _own_part(approx: AmortizedApproximation, data: DataLike, known: set[str]) -> DataLike:
    """`data` without the covariates that only other models have."""
    if not isinstance(data, dict):
        return data
    others = known - _keys(approx)
    return {key: values for key, values in data.items() if getattr(key, "name", key) not in others}


def _keys(approx: AmortizedApproximation) -> set[str]:
    return {key for item in fit_of(approx).structure.inputs for key in item.keys}


def compare(
    fits: Mapping[str, AmortizedApproximation],
    data: DataLike,
    n_samples: int = 1000,
    *,
    random_seed: Seed = None,
) -> xr.Dataset:
    """Rank fits by their evidence on held-out rows.

    Parameters
    ----------
    fits : dict
        From names to fits of the same observations.
    data : array_like or dict
        Rows on which none of them was trained. Each fit takes the entries that it has a use for.
    n_samples : int
        Importance draws for each row.
    random_seed : int, optional

    Returns
    -------
    xarray.Dataset
        Along `model`, best first, in nats per row: the mean `log_evidence` and its standard error
        over rows `se`; the `difference` from the best and its paired `difference_se`; and
        `unreliable`, the fraction of rows whose Pareto k is above 0.7.

    Examples
    --------
    >>> pv.compare({"two": two_factors, "three": three_factors}, test).to_dataframe()
    """
    if not isinstance(fits, Mapping) or not fits:
        raise ValueError("fits must be a dict from names to the results of pv.fit.")
    if wrong := [name for name, x in fits.items() if not isinstance(x, AmortizedApproximation)]:
        raise ValueError(f"In fits, {quoted(wrong)} must be the result of pv.fit.")
    if data is None:
        raise ValueError("compare needs held-out rows, since training rows favour larger models.")
    kinds = {name: _observations(approx) for name, approx in fits.items()}
    if any(kind != next(iter(kinds.values())) for kind in kinds.values()):
        raise ValueError(
            f"The fits observe different numbers in each row ({kinds}), and a probability cannot "
            "be ranked against a density. Compare likelihoods of one kind, for the same columns."
        )
    known = set().union(*map(_keys, fits.values()))
    scored = [
        approx.log_evidence(_own_part(approx, data, known), n_samples, random_seed=random_seed)
        for approx in fits.values()
    ]
    evidence = np.array([result["log_evidence"] for result in scored])
    order = np.argsort(-evidence.mean(axis=1), kind="stable")
    differences = evidence - evidence[order[0]]
    unreliable = np.array([np.mean(result["pareto_k"] > PARETO_K_LIMIT) for result in scored])
    if doubtful := [name for name, fraction in zip(fits, unreliable) if fraction > 0.1]:
        warnings.warn(
            f"Pareto k is above {PARETO_K_LIMIT} in over a tenth of the rows for {quoted(doubtful)}"
            ", whose evidence may be too low. See whether the ranking holds with more n_samples.",
            stacklevel=2,
        )

    def error(values: np.ndarray) -> np.ndarray:
        return values.std(axis=1, ddof=1) / math.sqrt(values.shape[1])

    columns = {
        "log_evidence": evidence.mean(axis=1),
        "se": error(evidence),
        "difference": differences.mean(axis=1),
        "difference_se": error(differences),
        "unreliable": unreliable,
    }
    table = xr.Dataset({name: ("model", x) for name, x in columns.items()}, {"model": list(fits)})
    return table.isel(model=order)

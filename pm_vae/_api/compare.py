"""Choosing between models by their evidence."""

from collections.abc import Mapping

import xarray as xr

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._base import compat, limits
from pm_vae._base.compat import double_precision
from pm_vae._base.containers import InferenceData
from pm_vae._base.types import DataLike, Seed
from pm_vae._base.validate import quoted
from pm_vae._results import comparable, evidence, ranking
from pm_vae._results.questions import questioned
from pm_vae._variational.fit import Fit


def _keys(fit: Fit) -> set[str]:
    return {key for item in fit.structure.inputs for key in item.keys}


def _own_part(fit: Fit, data: DataLike, known: set[str]) -> DataLike:
    """`data` without the covariates that only other models have."""
    if not isinstance(data, dict):
        return data
    others = known - _keys(fit)
    return {key: values for key, values in data.items() if getattr(key, "name", key) not in others}


def _on_rows(fits: Mapping[str, Fit], data: DataLike, n_draws: int, seed: Seed) -> xr.Dataset:
    comparable.require_same_kinds(fits)
    known = set().union(*map(_keys, fits.values()))
    asked = {name: questioned(fit, _own_part(fit, data, known)) for name, fit in fits.items()}
    comparable.require_same_question(asked)
    found = {
        name: evidence.by_ladder(fit, rows, n_draws, fit.seed(seed)).estimate
        for name, (fit, rows) in asked.items()
    }
    return ranking.by_rows(found)


def _groups(name: str, result: AmortizedApproximation | InferenceData) -> dict[str, xr.Dataset]:
    if isinstance(result, AmortizedApproximation):
        if result.calibration is None:
            raise ValueError(
                f"For {name!r}, compare needs held-out rows as data, since training rows favour "
                "larger models. Without them, pass results of pv.sample or of calibrate."
            )
        result = result.sample(1, var_names=[])
    if not hasattr(result, "calibration") or "improper" not in result["calibration"].attrs:
        raise ValueError(f"In fits, {name!r} must be the result of pv.sample, or of pv.fit.")
    return compat.groups_of(result)


@double_precision()
def compare(
    fits: Mapping[str, AmortizedApproximation | InferenceData],
    data: DataLike | None = None,
    n_samples: int = 1000,
    *,
    random_seed: Seed = None,
) -> xr.Dataset:
    """Rank models by their evidence on held-out rows, or else by their marginal likelihood.

    Parameters
    ----------
    fits : dict
        From names to models of the same observations: results of `fit`, or without `data` those
        of `sample` or `AmortizedApproximation.calibrate`.
    data : array_like or dict, optional
        Rows on which none of them was trained. Each fit takes the entries that it has a use for.
    n_samples : int
        As for `AmortizedApproximation.log_evidence`.
    random_seed : int, optional

    Returns
    -------
    xarray.Dataset
        Along `model`, best first. With `data`, in nats per row: the mean `log_evidence`, its
        standard error `se`, and the Monte Carlo part of that, `mcse`; the `difference` from the
        best and its paired `difference_se`; and `unreliable`, the share of rows that failed their
        last check.

        Without `data`: `log_marginal_likelihood` and its Monte Carlo error `se`; `bayes_factor`
        against the best, `log_bayes_factor` and `log_bayes_factor_se`; and, for equal prior odds,
        each model's `probability` and `probability_se`.

    Raises
    ------
    ValueError
        If the models observe different things, or one is told what another explains, such as each
        row's total. Without `data`, also for an improper prior or a point estimate.

    Examples
    --------
    >>> pv.compare({"two": two_factors, "three": three_factors}, test).to_dataframe()
    >>> pv.compare({"pooled": pv.sample(model=pooled), "mixed": pv.sample(model=mixed)})
    """
    if not isinstance(fits, Mapping) or not fits:
        raise ValueError("fits must be a dict from names to the results of pv.fit or pv.sample.")
    if data is None:
        return ranking.by_marginal_likelihood({name: _groups(name, x) for name, x in fits.items()})
    own = {name: fit_of(x) for name, x in fits.items() if isinstance(x, AmortizedApproximation)}
    if wrong := [name for name in fits if name not in own]:
        raise ValueError(
            f"In fits, {quoted(wrong)} must be the result of pv.fit. To compare results of "
            "pv.sample, leave out data."
        )
    return _on_rows(own, data, limits.draws("n_samples", n_samples), random_seed)

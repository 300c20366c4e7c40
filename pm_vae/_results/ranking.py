"""The tables of `compare`."""

import json
import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import xarray as xr
from scipy.special import softmax

from pm_vae._anneal.weights import Estimate
from pm_vae._base.validate import quoted, warn
from pm_vae._results.comparable import are_same_values

# The share of rows whose evidence may fail its last check without a warning.
_UNRELIABLE_ROWS = 0.1


def _table(names: list[str], columns: Mapping[str, np.ndarray], order: np.ndarray) -> xr.Dataset:
    table = xr.Dataset({name: ("model", x) for name, x in columns.items()}, {"model": names})
    return table.isel(model=order)


def by_rows(estimates: Mapping[str, Estimate]) -> xr.Dataset:
    evidence = np.array([x.log_integral for x in estimates.values()])
    variances = np.array([x.error for x in estimates.values()]) ** 2
    unreliable = np.array([np.mean(~x.is_reliable) for x in estimates.values()])
    if doubtful := [name for name, share in zip(estimates, unreliable) if share > _UNRELIABLE_ROWS]:
        warn(
            f"Over a tenth of the rows failed their last check for {quoted(doubtful)}, whose "
            "evidence may be too low. See whether the ranking holds with more n_samples."
        )
    order, n_rows = np.argsort(-evidence.mean(axis=1), kind="stable"), evidence.shape[1]
    differences = evidence - evidence[order[0]]
    # The logarithm of a noisy mean is too low by half its variance, which no number of rows mends.
    bias = np.minimum(variances / 2, np.sqrt(variances)).mean(axis=1)
    # The rows' own noise is in their spread already.
    paired = differences.std(axis=1, ddof=1) / math.sqrt(n_rows)
    difference_se = np.sqrt(paired**2 + bias**2 + bias[order[0]] ** 2)
    difference_se[order[0]] = 0
    columns = {
        "log_evidence": evidence.mean(axis=1),
        "se": np.hypot(evidence.std(axis=1, ddof=1) / math.sqrt(n_rows), bias),
        "mcse": np.sqrt(variances.mean(axis=1) / n_rows + bias**2),
        "difference": differences.mean(axis=1),
        "difference_se": difference_se,
        "unreliable": unreliable,
    }
    return _table(list(estimates), columns, order)


def _require_marginal(name: str, checks: xr.Dataset) -> None:
    """A marginal likelihood needs a whole prior on everything, and all the rows."""
    if improper := checks.attrs["improper"]:
        raise ValueError(
            f"In {name!r}, the prior of {improper} is improper, or is cut off by a transform, so "
            "the marginal likelihood has an arbitrary constant. Give it a proper prior, and write "
            "ordered values as a first one plus positive gaps. Or use az.compare."
        )
    estimates = [str(x).removesuffix("_estimate") for x in checks if str(x).endswith("_estimate")]
    if estimates or checks["fixed_weights"]:
        raise ValueError(
            f"{name!r} has point estimates ({quoted(estimates) or 'its weights'}), which a "
            "marginal likelihood does not pay for. Give them priors, or pass held-out rows as data."
        )
    if checks.attrs["held_out"]:
        raise ValueError(
            f"{name!r} has held rows out, so its marginal likelihood is not that of its "
            "observations. Sample it without validation."
        )
    if not np.isfinite(checks["log_marginal_likelihood"]):
        why = checks.attrs["warnings"] or "Its draws are too few for so many values. Ask for more."
        raise ValueError(f"{name!r} has no marginal likelihood. {why}")
    if potentials := checks.attrs["potentials"]:
        warn(
            f"{name!r} has the potential {potentials}. Its marginal likelihood is right only if "
            "that is a normalized log-likelihood, of data that the other models explain too."
        )


def _require_same_observations(results: Mapping[str, Mapping[str, xr.Dataset]]) -> None:
    def observations(groups: Mapping[str, xr.Dataset]) -> dict[str, np.ndarray]:
        return {str(k): x.to_numpy() for k, x in groups.get("observed_data", xr.Dataset()).items()}

    def by_measure(groups: Mapping[str, xr.Dataset]) -> Counter[str]:
        measures, counts = json.loads(groups["calibration"].attrs["measures"]), Counter[str]()
        for name, x in observations(groups).items():
            counts[measures.get(name) or measures[f"{name}_observed"]] += np.isfinite(x).sum()
        return counts

    (first, expected), *others = results.items()
    for name, own in others:
        pair = f"{quoted(observations(expected))} of {first!r} and "
        pair += f"{quoted(observations(own))} of {name!r}"
        if not are_same_values(observations(expected), observations(own)):
            raise ValueError(
                f"{pair} are different observations. Let both explain the same values on the same "
                "scale, as with pm.LogNormal for a Normal on logarithms."
            )
        if by_measure(own) != by_measure(expected):
            raise ValueError(
                f"Of {pair}, one has a probability where the other has a density. Compare "
                "likelihoods of one kind."
            )


def by_marginal_likelihood(results: Mapping[str, Mapping[str, xr.Dataset]]) -> xr.Dataset:
    """Each result is the groups of a container."""
    for name, groups in results.items():
        _require_marginal(name, groups["calibration"])
    _require_same_observations(results)
    total, error = (
        np.array([float(groups["calibration"][key]) for groups in results.values()])
        for key in ("log_marginal_likelihood", "log_marginal_likelihood_error")
    )
    if doubtful := [name for name, x in results.items() if x["calibration"].attrs["warnings"]]:
        warn(f"{quoted(doubtful)} came with warnings, which hold for its marginal likelihood too.")
    order, probability = np.argsort(-total, kind="stable"), softmax(total)
    factor_se = np.hypot(error, error[order[0]])
    factor_se[order[0]] = 0
    # The delta method, with the Jacobian of the softmax.
    jacobian = np.diag(probability) - np.outer(probability, probability)
    columns = {
        "log_marginal_likelihood": total,
        "se": error,
        "log_bayes_factor": total - total[order[0]],
        "log_bayes_factor_se": factor_se,
        "bayes_factor": np.exp(total - total[order[0]]),
        "probability": probability,
        "probability_se": np.sqrt(jacobian**2 @ error**2),
    }
    return _table(list(results), columns, order)

"""Repeated estimates of an objective and its gradient, at fixed weights."""

import copy
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr

from pm_vae._data.rows import Rows
from pm_vae._q.program import Program
from pm_vae._variational.estimators import estimate
from pm_vae._variational.feed import Feed
from pm_vae._variational.fit import Fit
from pm_vae._variational.history import LOSS
from pm_vae._variational.objective import Objective
from pm_vae._variational.objectives import ELBO


def estimates(
    fit: Fit, objective: Objective, rows: Rows, batch_size: int, count: int, seed: int
) -> Iterator[tuple[float, dict[str, np.ndarray]]]:
    """The loss per row and its gradients, for `count` batches drawn as in training."""
    runner = fit.runner.alone()
    found = estimate(fit.program, objective, batch_size, fit.n_train, rows.missing)
    feed = Feed(found, objective, rows.dataset, batch_size, seed, runner)
    fed = list(feed(np.arange(1)))
    weights = [parameter.variable for parameter in fit.program.parameters]
    function = runner.function(weights + fed, [found.statistics[LOSS], *found.gradients.values()])
    for step in range(count):
        arrays = feed(np.array([step]))
        arrays[found.beta][:] = objective.schedule(fit.state.step)
        loss, *gradients = function([*fit.weights_for(runner), *(arrays[var][0] for var in fed)])
        yield float(loss), {n: np.asarray(x, "float64") for n, x in zip(found.gradients, gradients)}


def _default_estimators(program: Program) -> dict[str, Objective]:
    found: dict[str, Objective] = {"monte_carlo": ELBO(kl="monte_carlo")}
    if any(map(program.has_closed_form, program.qs)):
        found["analytic"] = ELBO(kl="auto")
    if all(q.family.has_density for q in program.qs):
        found["stl"] = ELBO(stl=True)
    return found


def estimator_variance(
    fit: Fit,
    rows: Rows,
    counts: Sequence[int],
    estimators: Mapping[str, Objective] | None,
    repeats: int,
    seed: int,
) -> xr.Dataset:
    estimators = _default_estimators(fit.program) if estimators is None else estimators
    if not isinstance(estimators, Mapping) or not all(
        isinstance(objective, Objective) for objective in estimators.values()
    ):
        raise ValueError("estimators must be a dict such as {'iwae': pv.IWAE()}.")
    batch = rows.spread(fit.settings.batch_size)
    table = np.empty((3, len(estimators), len(counts)))
    for i, objective in enumerate(estimators.values()):
        for j, count in enumerate(counts):
            with_count = copy.copy(objective)
            vars(with_count)["n_samples"] = count
            losses, total, squares = [], np.zeros(()), 0.0
            for loss, gradients in estimates(fit, with_count, batch, len(batch), repeats, seed):
                flat = np.concatenate([np.zeros(0), *map(np.ravel, gradients.values())])
                losses.append(loss)
                total, squares = total + flat, squares + flat @ flat
            spread = (squares - total @ total / repeats) / (repeats - 1)
            table[:, i, j] = np.r_[-np.mean(losses), np.var(losses, ddof=1), max(spread, 0)]
    names, dims = ("value", "value_variance", "gradient_variance"), ("estimator", "n_samples")
    coords = {"estimator": list(estimators), "n_samples": list(counts)}
    return xr.Dataset({name: (dims, values) for name, values in zip(names, table)}, coords)

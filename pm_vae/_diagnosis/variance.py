"""Repeated estimates of an objective and its gradient, at fixed weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from pm_vae._q.flow import Flow
from pm_vae._q.program import Program
from pm_vae._results.evaluator import Rows
from pm_vae._results.fitted import Fitted
from pm_vae._runners.base import Runner
from pm_vae._training.estimators import estimate
from pm_vae._training.feed import Feed
from pm_vae._training.objectives import ELBO, Objective


def estimates(
    fitted: Fitted, objective: Objective, rows: Rows, batch_size: int, count: int, seed: int
) -> Iterator[tuple[float, list[np.ndarray]]]:
    """The loss per row and its gradients, for `count` batches drawn as in training."""
    runner: Runner = fitted.evaluator.runner.alone()
    found = estimate(fitted.program, objective, batch_size, fitted.n_train, rows.missing)
    feed = Feed(found, objective, rows.dataset, batch_size, seed, runner)
    fed = list(feed(np.arange(1)))
    weights = [parameter.variable for parameter in fitted.structure.parameters]
    function = runner.function(weights + fed, [found.statistics["loss"], *found.gradients])
    for step in range(count):
        arrays = feed(np.array([step]))
        loss, *gradients = function([*fitted.weights, *(arrays[var][0] for var in fed)])
        yield float(loss), [np.asarray(gradient, "float64") for gradient in gradients]


def _default_estimators(program: Program) -> dict[str, Objective]:
    found: dict[str, Objective] = {"monte_carlo": ELBO(kl="monte_carlo")}
    if any(map(program.has_closed_form, program.proposals)):
        found["analytic"] = ELBO(kl="auto")
    if not any(isinstance(proposal.family, Flow) for proposal in program.proposals):
        found["stl"] = ELBO(stl=True)
    return found


def estimator_variance(
    fitted: Fitted,
    rows: Rows,
    counts: Sequence[int],
    estimators: Mapping[str, Objective] | None,
    repeats: int,
    seed: int,
) -> xr.Dataset:
    estimators = _default_estimators(fitted.program) if estimators is None else estimators
    if not isinstance(estimators, Mapping) or not all(
        isinstance(objective, Objective) for objective in estimators.values()
    ):
        raise ValueError("estimators must be a dict such as {'iwae': pv.IWAE()}.")
    batch = rows.spread(fitted.settings.batch_size)
    table = np.empty((3, len(estimators), len(counts)))
    for i, objective in enumerate(estimators.values()):
        for j, count in enumerate(counts):
            with_count = replace(objective, n_samples=count)
            losses, total, squares = [], np.zeros(()), 0.0
            for loss, gradients in estimates(fitted, with_count, batch, len(batch), repeats, seed):
                flat = np.concatenate([np.zeros(0), *map(np.ravel, gradients)])
                losses.append(loss)
                total, squares = total + flat, squares + flat @ flat
            spread = (squares - total @ total / repeats) / (repeats - 1)
            table[:, i, j] = np.r_[-np.mean(losses), np.var(losses, ddof=1), max(spread, 0)]
    names, dims = ("value", "value_variance", "gradient_variance"), ("estimator", "n_samples")
    coords = {"estimator": list(estimators), "n_samples": list(counts)}
    return xr.Dataset({name: (dims, values) for name, values in zip(names, table)}, coords)

"""Summaries of each row's q: its moments, and how much each latent dimension is used."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._data.rows import Rows
from pm_vae._fit import Fit
from pm_vae._q import families
from pm_vae._q.q import Q
from pm_vae._q.terms import Terms
from pm_vae._results import kernels
from pm_vae._results.collect import Collector, Outputs, dims_of, label
from pm_vae._results.kernels import Query

# A dimension is active if its posterior mean varies more than this between rows (Burda, Grosse
# and Salakhutdinov 2016).
_ACTIVE_VARIANCE = 0.01


def _exact_moments(q: Q) -> tuple[Variable, Variable] | None:
    moments = None if q.unconstrained else q.family.moments(q.slots)
    if moments is None or q.shape == q.site.shape:
        return moments
    mean, variance = (x.reshape((-1, *q.site.shape)) for x in moments)
    return mean, variance


def _moments(terms: Terms) -> dict[Any, Variable]:
    """For each draw of a variable's parents, its mean and variance given them."""
    outputs = {}
    for q in terms.program.local_qs:
        site = q.site
        templates = _exact_moments(q) or (site.value, pt.zeros_like(site.value))
        mean, variance = map(terms.draws.arrange, terms.scope.fill(templates))
        centre = terms.expectation(mean)
        outputs[site.name, "mean"] = centre
        outputs[site.name, "variance"] = terms.expectation(
            variance + (mean - centre[:, :, None]) ** 2
        )
    return outputs


def _combine(draws: Iterator[Outputs]) -> Outputs:
    """The law of total variance, about the first draw so that nothing cancels."""
    origins: Outputs = {}
    sums: dict[Any, Any] = {}
    count = 0
    for outputs in draws:
        count += next(iter(outputs.values())).shape[1]
        for name in {name for name, _ in outputs}:
            mean = outputs[name, "mean"].astype("float64")
            offset = mean - origins.setdefault(name, mean[:, :1])
            parts = np.stack([offset, offset**2 + outputs[name, "variance"]]).sum(axis=2)
            sums[name] = sums.get(name, 0) + parts
    result = {}
    for name, (first, second) in sums.items():
        result[name, "mean"] = origins[name][:, 0] + first / count
        result[name, "sd"] = np.sqrt(np.maximum(second / count - (first / count) ** 2, 0))
    return result


def encode(
    fit: Fit, rows: Rows, n_draws: int, refine_steps: int, seed: int, chunk_size: int | None
) -> xr.Dataset:
    qs, program = fit.program.local_qs, fit.program
    if not qs:
        raise ValueError("The model has no local variables to encode. Use approx.sample().")
    is_exact = all(
        _exact_moments(p) is not None and set(program.parents[p]) <= set(program.enumerable)
        for p in qs
    )
    n_draws, query = 1 if is_exact else n_draws, Query(_moments)
    parts = kernels.run(fit, query, rows, n_draws, seed, chunk_size, refine_steps or None)
    result = Collector(len(rows))
    for part, draws in parts:
        result[part] = _combine(draws)

    variables = {}
    for q in qs:
        name, dims = q.site.name, dims_of(fit.structure, q.site)
        if isinstance(q.family, families.Categorical):
            dims = (*dims, f"{name}_category")
        if q.site.discrete:
            variables[f"{name}_probs"] = (dims, result.arrays[name, "mean"])
        else:
            variables.update(
                (f"{name}_{x}", (dims, result.arrays[name, x])) for x in ("mean", "sd")
            )
    return label(fit.structure, variables, rows.dataset.index)


def _kl_by_dimension(terms: Terms) -> dict[Any, Variable]:
    return {p.site.name: terms.expectation(terms.kl[p]) for p in terms.program.local_qs}


def usage(fit: Fit, rows: Rows, n_draws: int, seed: int) -> xr.Dataset:
    program = fit.program
    encoded = encode(fit, rows, max(n_draws, 200), 0, seed, None)
    # A closed form for a correlated q has no term for each dimension, but its density has.
    elementwise = [p for p in fit.program.local_qs if not isinstance(p.family, families.MvNormal)]
    query = Query(_kl_by_dimension, frozenset(filter(program.has_closed_form, elementwise)))
    kls = kernels.means(fit, query, rows, n_draws, seed)
    variables: dict[str, Any] = {}
    for site in fit.structure.locals:
        name, kl = site.name, kls[site.name].mean(axis=0)
        centres = encoded[f"{name}_probs" if site.discrete else f"{name}_mean"].to_numpy()
        between = centres.var(axis=0).reshape(*site.shape, -1).sum(axis=-1)
        # Relative to the whole variance, so that the threshold suits any scale of prior.
        if site.discrete:
            within = (centres * (1 - centres)).mean(axis=0).reshape(*site.shape, -1).sum(axis=-1)
        else:
            within = (encoded[f"{name}_sd"].to_numpy() ** 2).mean(axis=0)
        active = between > _ACTIVE_VARIANCE * (between + within)
        splits = kl.size == site.size
        variables[f"{name}_kl"] = (site.dims, kl.reshape(site.shape)) if splits else ((), kl.sum())
        variables[f"{name}_activity"] = (site.dims, between)
        variables[f"{name}_active"] = (site.dims, active)
    return label(fit.structure, variables)

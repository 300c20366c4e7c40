"""Summaries of each row's q: its moments, and how much each latent dimension is used."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._q import families
from pm_vae._q.proposal import Proposal
from pm_vae._q.terms import Terms
from pm_vae._results.evaluator import Outputs, Query, Rows
from pm_vae._results.fitted import Collector, Fitted
from pm_vae._results.refinement import refined

# A dimension is active if its posterior mean varies more than this between rows (Burda, Grosse
# and Salakhutdinov 2016).
_ACTIVE_VARIANCE = 0.01


def _local(fitted_or_terms: Fitted | Terms) -> list[Proposal]:
    return [proposal for proposal in fitted_or_terms.program.proposals if proposal.site.per_row]


def _exact_moments(proposal: Proposal) -> tuple[Variable, Variable] | None:
    moments = None if proposal.unconstrained else proposal.family.moments(proposal.slots)
    if moments is None or proposal.shape == proposal.site.shape:
        return moments
    mean, variance = (x.reshape((-1, *proposal.site.shape)) for x in moments)
    return mean, variance


def _moments(terms: Terms) -> dict[Any, Variable]:
    """For each draw of a variable's parents, its mean and variance given them."""
    outputs = {}
    for proposal in _local(terms):
        site = proposal.site
        templates = _exact_moments(proposal) or (site.value, pt.zeros_like(site.value))
        mean, variance = map(terms.arrange, terms.scope.fill(templates))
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
    fitted: Fitted, rows: Rows, n_draws: int, refine_steps: int, seed: int, chunk_size: int | None
) -> xr.Dataset:
    proposals, program = _local(fitted), fitted.program
    if not proposals:
        raise ValueError("The model has no local variables to encode. Use approx.sample().")
    is_exact = all(
        _exact_moments(p) is not None and set(program.parents[p]) <= set(program.enumerable)
        for p in proposals
    )
    n_draws, query = 1 if is_exact else n_draws, Query(_moments)
    if refine_steps:
        chunks = refined(fitted, query, rows, n_draws, refine_steps, seed)
        parts: Any = ((part, after) for part, _, after in chunks)
    else:
        parts = fitted.run(query, rows, n_draws, seed, chunk_size)
    result = Collector(len(rows))
    for part, draws in parts:
        result[part] = _combine(draws)

    variables = {}
    for proposal in proposals:
        name, dims = proposal.site.name, fitted.dims(proposal.site)
        if isinstance(proposal.family, families.Categorical):
            dims = (*dims, f"{name}_category")
        if proposal.site.discrete:
            variables[f"{name}_probs"] = (dims, result.arrays[name, "mean"])
        else:
            variables.update(
                (f"{name}_{x}", (dims, result.arrays[name, x])) for x in ("mean", "sd")
            )
    return fitted.label(variables, rows.dataset.index)


def _kl_by_dimension(terms: Terms) -> dict[Any, Variable]:
    return {p.site.name: terms.expectation(terms.kl[p]) for p in _local(terms)}


def usage(fitted: Fitted, rows: Rows, n_draws: int, seed: int) -> xr.Dataset:
    program = fitted.program
    encoded = encode(fitted, rows, max(n_draws, 200), 0, seed, None)
    # A closed form for a correlated q has no share for each dimension, but its density has.
    elementwise = [p for p in _local(fitted) if not isinstance(p.family, families.MvNormal)]
    query = Query(_kl_by_dimension, frozenset(filter(program.has_closed_form, elementwise)))
    kls = fitted.means(query, rows, n_draws, seed)
    variables: dict[str, Any] = {}
    for site in fitted.structure.locals:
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
    return fitted.label(variables)

"""Summaries of each row's q: its moments, and how much each latent dimension is used."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Deterministic, Quantity
from pm_vae._problem.outcomes import n_classes
from pm_vae._q import families
from pm_vae._q.program import Program
from pm_vae._q.q import Q
from pm_vae._q.shaped import ShapedNoise
from pm_vae._q.terms import Terms
from pm_vae._results import integrals, kernels
from pm_vae._results.collect import Collector, Outputs, dims_of, label, with_categories
from pm_vae._results.forward import Forward
from pm_vae._results.kernels import Query
from pm_vae._variational.fit import Fit

# A dimension is active if its posterior mean varies more than this between rows (Burda, Grosse
# and Salakhutdinov 2016).
_ACTIVE_VARIANCE = 0.01


def _exact_moments(q: Q) -> tuple[Variable, Variable] | None:
    if isinstance(q, ShapedNoise):
        return q.shaping.moments
    is_merged = q.site.completes and not q.site.discrete
    moments = None if q.unconstrained or is_merged else q.family.moments(q.slots)
    if moments is None or q.shape == q.site.shape:
        return moments
    mean, variance = (x.reshape((-1, *q.site.shape)) for x in moments)
    return mean, variance


def has_exact_moments(program: Program) -> bool:
    """Whether the moments of every local variable need no draws."""
    return all(
        _exact_moments(q) is not None and set(program.parents[q]) <= set(program.enumerable)
        for q in program.local_qs
    )


@dataclass(frozen=True)
class Moments:
    """For each draw of a variable's parents, its mean and variance given them."""

    derived: tuple[Deterministic, ...]

    def __call__(self, terms: Terms) -> dict[Any, Variable]:
        exact: dict[Quantity, tuple[Variable, Variable] | None]
        exact = {q.site: _exact_moments(q) for q in terms.program.local_qs}
        outputs = {}
        for x in (*exact, *self.derived):
            templates = exact.get(x) or (x.value.astype("float64"), pt.zeros_like(x.value))
            values = terms.scope.fill(templates, at_least=1)
            mean, variance = (terms.draws.arrange(value, x.within) for value in values)
            outputs[x, "mean"] = centre = terms.expectation(mean, x.within)
            spread = variance + (mean - centre[:, :, None]) ** 2
            outputs[x, "variance"] = terms.expectation(spread, x.within)
        return outputs


def _derived(fit: Fit, rows: Rows, names: Sequence[str]) -> tuple[Deterministic, ...]:
    structure = fit.structure
    available = {
        x.name: x
        for x in structure.deterministics
        if x.per_row and not x.couples_rows
        if set(structure.inputs_of([x.value])) <= set(rows.dataset.inputs)
    }
    names = [getattr(name, "name", name) for name in ([names] if isinstance(names, str) else names)]
    known = [*(site.label for site in structure.locals), *available]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"var_names has {quoted(unknown)}, which is not a local variable or a Deterministic "
            f"of each row. Choose from {quoted(known)}, or use approx.sample()."
        )
    return tuple(x for name, x in available.items() if name in names)


def _calibrated(
    fit: Fit, rows: Rows, derived: Sequence[Deterministic], n_draws: int, seed: int
) -> Iterator[tuple[slice, Iterator[Outputs]]]:
    """What `Moments` gives, from draws of the posterior itself."""
    forward, qs = Forward(fit, seed), fit.program.local_qs
    shared = (
        list(forward.global_draws(fit.program.global_numbers(seed, n_draws))) if derived else []
    )

    def each(part: slice, batches: Iterator[Outputs]) -> Iterator[Outputs]:
        inputs, numbers = rows.dataset.read(part), iter(shared)
        for found in batches:
            points = [
                forward.interpreter(
                    part.stop - part.start,
                    inputs,
                    next(numbers) | {q.site.value: found[q.site][:, i] for q in qs},
                )
                for i in range(found[qs[0].site].shape[1] if derived else 0)
            ]
            found |= {x: np.stack([at.value(x.value) for at in points], axis=1) for x in derived}
            for q in (q for q in qs if isinstance(q.family, families.Categorical)):
                found[q.site] = found[q.site][..., None] == np.arange(n_classes(q.site))
            means = {(x, "mean"): values for x, values in found.items()}
            yield means | {(x, "variance"): np.zeros(()) for x in found}

    return ((part, each(part, x)) for part, x in integrals.local_draws(fit, rows, n_draws, seed))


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
    fit: Fit,
    rows: Rows,
    n_draws: int,
    refine_steps: int,
    seed: int,
    chunk_size: int | None,
    names: Sequence[str] = (),
) -> xr.Dataset:
    qs, program = fit.program.local_qs, fit.program
    if not qs:
        raise ValueError("The model has no local variables to encode. Use approx.sample().")
    derived = _derived(fit, rows, names)
    is_exact = not derived and has_exact_moments(program)
    query, count = Query(Moments(derived)), 1 if is_exact else n_draws
    if fit.calibration:
        parts = _calibrated(fit, rows, derived, n_draws, seed)
    else:
        parts = kernels.run(fit, query, rows, count, seed, chunk_size, refine_steps or None)
    result = Collector(rows.dataset)
    for part, draws in parts:
        result[part] = _combine(draws)

    variables = {}
    for quantity, family in [*((q.site, q.family) for q in qs), *((x, None) for x in derived)]:
        name, dims = quantity.label, dims_of(fit.structure, quantity)
        if isinstance(family, families.Categorical):
            dims = (*dims, f"{name}_category")
        if isinstance(family, families.Discrete):
            variables[f"{name}_probs"] = (dims, result.arrays[quantity, "mean"])
        else:
            variables |= {f"{name}_{x}": (dims, result.arrays[quantity, x]) for x in ("mean", "sd")}
    return with_categories(fit.structure, label(fit.structure, variables, rows.dataset))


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
    for site in fit.structure.declared_locals:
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

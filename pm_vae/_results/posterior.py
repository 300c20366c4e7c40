"""Draws from q in ArviZ's container."""

import datetime
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae import _compat, _limits
from pm_vae._calibrated import Calibration
from pm_vae._data.rows import Rows
from pm_vae._fit import Fit
from pm_vae._graph.precision import Precision, of_values
from pm_vae._limits import require_memory
from pm_vae._model.structure import Deterministic, Quantity, Site
from pm_vae._q.terms import Terms
from pm_vae._results import conditional, kernels
from pm_vae._results.bounds import (
    WEIGHTS,
    log_mean_exp,
    require_room_for_weights,
    warn_if_unnormalized,
)
from pm_vae._results.centres import row_likelihoods
from pm_vae._results.chunks import chunks
from pm_vae._results.collect import all_of, dims_of, label, shape_of
from pm_vae._results.forward import Forward
from pm_vae._results.kernels import Query
from pm_vae._validate import quoted, warn
from pm_vae._version import __version__

Draws = dict[Quantity, np.ndarray]


def _local_draws(terms: Terms) -> dict[Any, Variable]:
    return {s: terms.draws.arrange(terms.draws.value(s))[:, :, 0] for s in terms.structure.locals}


def _choose(fit: Fit, rows: Rows, is_new: bool, names: Sequence[str] | None) -> list[Quantity]:
    structure = fit.structure
    available: dict[str, Quantity] = {site.label: site for site in structure.latents}
    for derived in structure.deterministics:
        has_inputs = set(structure.inputs_of([derived.value])) <= set(rows.dataset.inputs)
        # One that combines rows was declared on the model's own rows, and means nothing for others.
        if has_inputs and not (
            derived.couples_rows and (is_new or len(rows) != structure.declared_rows)
        ):
            available[derived.name] = derived
    if names is None:
        return list(available.values())
    names = [getattr(name, "name", name) for name in ([names] if isinstance(names, str) else names)]
    if unknown := [name for name in names if name not in available]:
        raise ValueError(
            f"var_names has {quoted(unknown)}, which cannot be drawn for these rows. Choose from "
            f"{quoted(available)}."
        )
    return [available[name] for name in names]


def _shapes(
    fit: Fit, rows: Rows, wanted: list[Quantity], n_draws: int
) -> dict[Quantity, tuple[int, ...]]:
    """Of the draws that are wanted, and of the free variables that those read."""
    read = fit.structure.sites_of(quantity.value for quantity in wanted)
    needed = [*(site for site in read if site.observed is None), *wanted]
    shapes = {q: (n_draws, *shape_of(rows.dataset, q)) for q in needed}
    require_memory(
        {quantity.name: shape for quantity, shape in shapes.items()},
        "Ask for fewer draws, name the variables that you need in var_names, or pass fewer rows as "
        "data. approx.encode() gives each row's mean and sd without draws.",
    )
    _limits.draws("draws", n_draws)
    return shapes


def require_drawable(fit: Fit, n_draws: int, names: Sequence[str] | None) -> None:
    """Raise now what `sample` would raise."""
    _shapes(fit, fit.rows(None), _choose(fit, fit.rows(None), False, names), n_draws)


def _dtype(fit: Fit, quantity: Quantity, shape: tuple[int, ...]) -> str:
    """Half the memory, for a gigabyte of draws whose rounding is far below their spread."""
    is_large = fit.calibration and math.prod(shape) > 2**27 and quantity.value.dtype == "float64"
    is_plain = of_values(scale.centre for scale in fit.program.scaling.values()) is Precision.SINGLE
    return "float32" if is_large and is_plain else quantity.value.dtype


def _draw(fit: Fit, rows: Rows, wanted: list[Quantity], n_draws: int, seed: int) -> Draws:
    structure, forward = fit.structure, Forward(fit, seed)
    graphs = [quantity.value for quantity in wanted]
    latents = [site for site in structure.sites_of(graphs) if site.observed is None]
    shapes = _shapes(fit, rows, wanted, n_draws)
    draws: Draws = {q: np.empty(shape, _dtype(fit, q, shape)) for q, shape in shapes.items()}
    if local := [site for site in latents if site.per_row]:
        query = Query(_local_draws, enumerate=False, drawn=True)
        for part, outputs in (
            conditional.local_draws(fit, rows, n_draws, seed)
            if fit.calibration
            else kernels.run(fit, query, rows, n_draws, seed)
        ):
            found = all_of(outputs)
            for site in local:
                draws[site][:, part] = np.swapaxes(found[site], 0, 1)

    derived = [quantity for quantity in wanted if isinstance(quantity, Deterministic)]
    observed = [site for site in structure.sites_of(graphs) if site.observed is not None]
    reads_rows = structure.inputs_of([*graphs, *(site.observed for site in observed)])
    inputs = rows.dataset.whole() if reads_rows else {}
    for number in range(n_draws if derived or len(local) < len(latents) else 0):
        values = forward.global_values(number) | {site.value: draws[site][number] for site in local}
        interpreter = forward.interpreter(len(rows), inputs, values)
        interpreter.values.update((s.value, interpreter.value(s.observed)) for s in observed)
        for quantity in (quantity for quantity in draws if quantity not in local):
            draws[quantity][number] = interpreter.value(quantity.value)
    return {quantity: draws[quantity] for quantity in wanted}


def local_values(fit: Fit, rows: Rows, n_draws: int, seed: int) -> dict[str, np.ndarray]:
    """Each local variable by (draw, row)."""
    return {x.label: v for x, v in _draw(fit, rows, [*fit.structure.locals], n_draws, seed).items()}


def _log_likelihood(fit: Fit, rows: Rows, n_draws: int, n_inner: int, seed: int) -> np.ndarray:
    """log p(row | global variables), by (draw, row), with the local variables integrated out."""
    structure = fit.structure
    warn_if_unnormalized(fit)
    n_inner = n_inner if structure.locals else 1
    require_room_for_weights(min(len(rows), 256), n_inner)
    kernel = kernels.kernel(fit, WEIGHTS, rows.missing, n_inner, shared_globals=True)
    result = np.empty((n_draws if structure.globals else 1, len(rows)))
    for chunk in chunks(fit, rows, kernel.n_rows, seed):
        for number in range(len(result)):
            # The same local noise for every draw, so that its error does not pass for variation
            # of the likelihood, which az.loo would count as parameters.
            draws = kernel.draws(fit, chunk, n_inner, seed, globals_of=number)
            result[number, chunk.rows] = log_mean_exp(all_of(draws)["weight"])
    return np.broadcast_to(result, (n_draws, len(rows))).copy()


def _data_groups(fit: Fit, rows: Rows, seed: int) -> tuple[xr.Dataset, xr.Dataset]:
    structure, dataset = fit.structure, rows.dataset
    inputs = dataset.whole()
    interpreter = Forward(fit, seed).interpreter(len(rows), inputs, {})
    observed: dict[str, Any] = {}
    for site in structure.observed:
        values = interpreter.value(site.observed)
        is_whole = site.discrete and not np.isnan(values).any()
        observed[site.name] = (
            dims_of(structure, site),
            values.astype("int64" if is_whole else "float64"),
        )
    constant: dict[str, Any] = dict(structure.constant_data)
    for item, values in inputs.items():
        if item.is_index and rows is (fit.split and fit.split.given):
            # PyMC compares it with the model's own, and takes no wider dtype.
            own = np.asarray(item.values).dtype
            values = (
                values.astype(own)
                if own.kind in "iu" and values.max(initial=0) <= np.iinfo(own).max
                else values
            )
        if item.keys and not structure.observers(item):
            constant[item.name] = (dims_of(structure, item), values)
    return label(structure, observed, dataset), label(structure, constant, dataset)


def _in_user_order(dataset: xr.Dataset, quantities: Sequence[Quantity | Site]) -> xr.Dataset:
    ordered = {q.label: dataset[q.label].transpose(..., *q.user_dims) for q in quantities}
    return dataset.assign(ordered)


def _checks(fit: Fit, found: Calibration) -> xr.Dataset:
    variables: dict[str, Any] = {k: x for k, x in vars(found).items() if isinstance(x, int | float)}
    for p in (p for p in fit.structure.plain_parameters if p.name in found.standard_errors):
        value = p.constrained(fit.weights[p.name])
        dims = [f"{p.name}_dim_{axis}" for axis in range(value.ndim)]
        variables[f"{p.name}_estimate"] = (dims, value)
        variables[f"{p.name}_standard_error"] = (dims, found.standard_errors[p.name])
    return xr.Dataset(
        variables, attrs={"method": found.method, "warnings": "\n".join(found.warnings)}
    )


def sample(
    fit: Fit,
    data: Any,
    n_draws: int,
    names: Sequence[str] | None,
    n_inner: int | None,
    seed: int,
    extra_groups: Mapping[str, xr.Dataset],
) -> Any:
    """`n_inner` is the number of importance draws for the log-likelihood, if that is wanted."""
    structure, is_new = fit.structure, data is not None
    rows = fit.rows(data)
    sizes = {item.name: (2, *shape_of(rows.dataset, item)) for item in rows.dataset.tables}
    sizes.update({"log_likelihood": (n_draws, len(rows))} if n_inner else {})
    require_memory(sizes, "Pass fewer rows as data, or ask for fewer draws.")
    draws = _draw(fit, rows, _choose(fit, rows, is_new, names), n_draws, seed)

    def group(quantities: list[Quantity]) -> xr.Dataset:
        variables = {
            q.label: (("chain", "draw", *dims_of(structure, q)), draws[q][None]) for q in quantities
        }
        dataset = _in_user_order(label(structure, variables, rows.dataset), quantities)
        return dataset.assign_coords(chain=[0], draw=np.arange(n_draws))

    observed, constant = _data_groups(fit, rows, seed)
    observed = _in_user_order(observed, structure.observed)
    groups = {"posterior": group([q for q in draws if not (is_new and q.per_row)])}
    if is_new:
        groups["predictions"] = group([q for q in draws if q.per_row])
        groups["predictions_constant_data"] = xr.merge([observed, constant])
    else:
        groups.update(observed_data=observed, constant_data=constant)
    if n_inner:
        # A row's observed variables share its local ones, so they have one joint likelihood.
        name = "_".join(site.name for site in row_likelihoods(fit))
        values = _log_likelihood(fit, rows, n_draws, n_inner, seed)[None]
        likelihood = label(
            structure, {name: (("chain", "draw", structure.row_dim), values)}, rows.dataset
        )
        groups["predictions_log_likelihood" if is_new else "log_likelihood"] = likelihood
        if not is_new and structure.used_parameters:
            warn(
                "The model has point estimates, which az.loo cannot leave a row out of, so its "
                "result is too optimistic. Compare such fits on held-out rows, with pv.compare."
            )

    attrs = {
        "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
        "arviz_version": _compat.arviz_version(),
        "inference_library": "pm_vae",
        "inference_library_version": __version__,
    }
    groups.update(extra_groups)
    if fit.calibration:
        groups["calibration"] = _checks(fit, fit.calibration)
    kept = {name: x for name, x in groups.items() if x.data_vars or name == "posterior"}
    return _compat.inference_data({name: x.assign_attrs(attrs) for name, x in kept.items()})

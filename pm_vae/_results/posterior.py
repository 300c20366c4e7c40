"""Draws of a fit's free variables and Deterministics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._base import limits
from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted
from pm_vae._data.rows import Rows
from pm_vae._graph.precision import Precision, of_values
from pm_vae._model.structure import Deterministic, Quantity, Structure
from pm_vae._q.terms import Terms
from pm_vae._results import integrals, kernels
from pm_vae._results.collect import all_of, shape_of
from pm_vae._results.forward import Forward
from pm_vae._results.kernels import Query
from pm_vae._variational.fit import Fit

Draws = dict[Quantity, np.ndarray]


def _local_draws(terms: Terms) -> dict[Any, Variable]:
    return {s: terms.draws.arrange(terms.draws.value(s))[:, :, 0] for s in terms.structure.locals}


def chosen(
    structure: Structure, rows: Rows, names: Sequence[str] | None, is_new: bool
) -> list[Quantity]:
    """The quantities that `names` asks for, by default all that can be drawn for these rows."""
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
    if unknown := [name for name in names if name not in available]:
        raise ValueError(
            f"var_names has {quoted(unknown)}, which cannot be drawn for these rows. Choose from "
            f"{quoted(available)}."
        )
    return [available[name] for name in names]


def shapes_of(
    structure: Structure, rows: Rows, wanted: list[Quantity], n_draws: int
) -> dict[Quantity, tuple[int, ...]]:
    """The shapes of the draws that are wanted, and of the free variables that those read."""
    read = structure.sites_of(quantity.value for quantity in wanted)
    needed = [*(site for site in read if site.observed is None), *wanted]
    shapes = {q: (n_draws, *shape_of(rows.dataset, q)) for q in needed}
    require_memory(
        {quantity.name: shape for quantity, shape in shapes.items()},
        "Ask for fewer draws, name the variables that you need in var_names, or pass fewer rows as "
        "data. approx.encode() gives each row's mean and sd without draws.",
    )
    limits.draws("draws", n_draws)
    return shapes


def _dtype(fit: Fit, quantity: Quantity, shape: tuple[int, ...]) -> str:
    """Half the memory, for a gigabyte of draws whose rounding is far below their spread."""
    is_large = fit.calibration and math.prod(shape) > 2**27 and quantity.value.dtype == "float64"
    is_plain = of_values(fit.program.scaling.centres) is Precision.SINGLE
    return "float32" if is_large and is_plain else quantity.value.dtype


def draw(fit: Fit, rows: Rows, wanted: list[Quantity], n_draws: int, seed: int) -> Draws:
    structure, forward = fit.structure, Forward(fit, seed)
    graphs = [quantity.value for quantity in wanted]
    latents = [site for site in structure.sites_of(graphs) if site.observed is None]
    shapes = shapes_of(structure, rows, wanted, n_draws)
    draws: Draws = {q: np.empty(shape, _dtype(fit, q, shape)) for q, shape in shapes.items()}
    if local := [site for site in latents if site.per_row]:
        query = Query(_local_draws, enumerate=False)
        for part, outputs in (
            integrals.local_draws(fit, rows, n_draws, seed)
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
    numbers = fit.program.global_numbers(seed, n_draws)
    has_more = derived or len(local) < len(latents)
    for number, shared in enumerate(forward.global_draws(numbers) if has_more else ()):
        values = shared | {site.value: draws[site][number] for site in local}
        interpreter = forward.interpreter(len(rows), inputs, values)
        interpreter.values.update((s.value, interpreter.value(s.observed)) for s in observed)
        for quantity in (quantity for quantity in draws if quantity not in local):
            draws[quantity][number] = interpreter.value(quantity.value)
    return {quantity: draws[quantity] for quantity in wanted}


def local_values(fit: Fit, rows: Rows, n_draws: int, seed: int) -> dict[str, np.ndarray]:
    """Each local variable by (draw, row)."""
    return {x.label: v for x, v in draw(fit, rows, [*fit.structure.locals], n_draws, seed).items()}

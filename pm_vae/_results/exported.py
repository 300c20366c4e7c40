"""A fit's encoder as a function of JAX alone."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted
from pm_vae._data.table import Table
from pm_vae._graph.precision import Precision, of_rows
from pm_vae._graph.walk import leaves
from pm_vae._model.structure import Input
from pm_vae._q import families
from pm_vae._q.draws import Plan, draw
from pm_vae._q.terms import Terms
from pm_vae._results import latents
from pm_vae._variational.fit import Fit

if TYPE_CHECKING:
    import jax

Encode = Callable[[ArrayLike | Mapping[str, ArrayLike]], dict[str, "jax.Array"]]

# Where the moments have no formula, they come from so many fixed draws.
_DRAWS = 1000


def _require_rows(fit: Fit) -> None:
    if not fit.program.local_qs:
        raise ValueError("The model has no local variables to encode. Use approx.sample().")
    if fit.structure.observations:
        raise ValueError(
            "The rows of this fit are groups, which differ in size, so no function of arrays can "
            "encode them. Use approx.encode()."
        )
    if fit.calibration:
        raise ValueError(
            "A calibrated fit draws from each row's posterior, and has no encoder for that. Call "
            "encoder() on the fit from which it was made."
        )


def _moments(terms: Terms) -> dict[str, Variable]:
    """What `encode` gives, for one row."""
    by_draw, found = latents.Moments(())(terms), {}
    for q in terms.program.local_qs:
        means, variances = (by_draw[q.site, part][0] for part in ("mean", "variance"))
        mean, name = means.mean(axis=0), q.site.label
        if isinstance(q.family, families.Discrete):
            found[f"{name}_probs"] = mean
        else:
            found[f"{name}_mean"] = mean
            found[f"{name}_sd"] = (variances + (means - mean) ** 2).mean(axis=0) ** 0.5
    return found


def _by_input(rows: ArrayLike | Mapping[str, ArrayLike], items: list[Input]) -> list[ArrayLike]:
    names = quoted([item.name for item in items])
    if not isinstance(rows, Mapping):
        if len(items) > 1:
            raise ValueError(f"The encoder reads {names}. Pass a dict with an array for each.")
        return [rows]
    keys = [next((key for key in (item.name, *item.keys) if key in rows), "") for item in items]
    if not all(keys):
        raise ValueError(
            f"The encoder reads {names}, but the dict has {quoted(rows)}. Add the rest."
        )
    return [rows[key] for key in keys]


def _aligned(fit: Fit, item: Input, values: ArrayLike) -> ArrayLike:
    """A frame's columns are matched by their labels, as everywhere else."""
    if not hasattr(values, "columns"):
        return values
    table = Table(item.name, values).conform(item.shape, item.dims, fit.structure.coords)
    return table.raw(slice(None))


def encoder(fit: Fit) -> Encode:
    # JAX is imported only by those who use it.
    import jax
    import jax.numpy as jnp

    from pm_vae._runners.jax_runner import JaxRunner
    from pm_vae._runners.jax_translations import load_translations

    _require_rows(fit)
    load_translations()
    program, n_draws = fit.program, 1 if latents.has_exact_moments(fit.program) else _DRAWS
    draws = draw(program, Plan(1, n_draws, program.masked))
    outputs = _moments(Terms(draws))
    used = set(leaves(outputs.values()))
    noise = draws.fixed_noise("encoder")
    # The global variables stand at the centre of their q.
    noise |= {x.variable: np.zeros_like(noise[x.variable]) for x in draws.noise if not x.per_row}
    weights = fit.weights
    fixed = {p.variable: weights[p.name] for p in program.parameters} | noise
    fixed = {var: np.array(x) for var, x in fixed.items() if var in used}
    items = [item for item, var in draws.inputs.items() if var in used]
    has_large_numbers = _needs_float64(fit)

    def is_in_float64() -> bool:
        return jax.dtypes.canonicalize_dtype(float) == np.float64

    def of_row(*values: jax.Array) -> dict[str, jax.Array]:
        runner = JaxRunner(Precision.DOUBLE if is_in_float64() else Precision.SINGLE)
        inputs = [*fixed, *(draws.inputs[item] for item in items)]
        arrays = [*map(jnp.asarray, fixed.values()), *(x[None] for x in values)]
        with jax.default_matmul_precision("highest"):
            found = runner.trace(inputs, arrays, list(outputs.values()))
        # An encoder that never met a missing cell has no answer for one.
        holes = [jnp.isnan(x).any() for item, x in zip(items, values) if item not in program.masked]
        is_unread = jnp.any(jnp.array([False, *holes]))
        return {name: jnp.where(is_unread, jnp.nan, x) for name, x in zip(outputs, found)}

    def encode(rows: ArrayLike | Mapping[str, ArrayLike]) -> dict[str, jax.Array]:
        if has_large_numbers and not is_in_float64():
            raise ValueError(
                "This fit's numbers need float64. Call its encoder within `with jax.enable_x64():`."
            )
        arrays = [jnp.asarray(_aligned(fit, *x), float) for x in zip(items, _by_input(rows, items))]
        for item, x in zip(items, arrays):
            if x.ndim == 0 or x.shape[1:] != item.shape:
                raise ValueError(
                    f"{item.name!r} has shape {x.shape}. Reshape it to {('rows', *item.shape)}."
                )
        return jax.vmap(of_row)(*arrays)

    return encode


def _needs_float64(fit: Fit) -> bool:
    """Whether float32 would lose the digits of the rows, or of a scale."""
    extents = (np.stack([x.low, x.high]) for x in fit.origin.extents.values())
    return fit.recovery.needs_float64 or of_rows(extents) is Precision.DOUBLE

"""A fit as PyTensor tensors, in the forms that PyMC's own approximations offer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph

from pm_vae._base.limits import require_memory
from pm_vae._base.validate import quoted
from pm_vae._graph.random import is_random
from pm_vae._graph.walk import duplicate, inputs_of, leaves, op_of, postorder, substitute
from pm_vae._model.labelled import is_labelled, lower, with_dims
from pm_vae._q.draws import Plan, draw
from pm_vae._variational.fit import Fit


def _cholesky(fit: Fit) -> np.ndarray:
    """The Cholesky factor of all the global values, where they have correlations."""
    weights = {name: x.astype("float64") for name, x in fit.weights.items()}
    gaussians, basis = fit.program.gaussians.values(), fit.program.basis
    scale = np.exp(_flat([weights[x.log_scale.name] for x in gaussians]))
    deviations = np.eye(len(scale))
    for gaussian in gaussians:
        own = gaussian.place
        if gaussian.correlation:
            below = np.tril_indices(own.stop - own.start, -1)
            deviations[own, own][below] = weights[gaussian.correlation.name]
        if gaussian.slopes:
            deviations[own] += weights[gaussian.slopes.name].T @ deviations[: own.start]
    chol = scale[:, None] * deviations
    return chol if basis is None else basis @ chol


def _is_correlated(fit: Fit) -> bool:
    return fit.program.guiding.full_rank or fit.program.basis is not None


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)])


def mean(fit: Fit) -> np.ndarray:
    return _flat([fit.weights[x.mean.name] for x in fit.program.gaussians.values()])


def std(fit: Fit) -> np.ndarray:
    if _is_correlated(fit):
        return np.linalg.norm(_cholesky(fit), axis=1)
    return np.exp(_flat([fit.weights[x.log_scale.name] for x in fit.program.gaussians.values()]))


def cov(fit: Fit) -> np.ndarray:
    require_memory({"cov": (len(mean(fit)),) * 2}, "Use approx.std.")
    if not _is_correlated(fit):
        return np.diag(std(fit) ** 2)
    chol = _cholesky(fit)
    return chol @ chol.T


def sample_node(
    fit: Fit,
    nodes: Sequence[Variable],
    size: int | Variable | None,
    deterministic: bool,
    replacements: Mapping[Variable, Any],
) -> list[Variable]:
    structure, model = fit.structure, fit.model
    memo = {old: pt.as_tensor(new) for old, new in replacements.items()}
    # An expression such as model.logp() reads value variables, on the unconstrained scale.
    values = {}
    for rv in model.free_RVs:
        value = model.rvs_to_values[rv]
        if value in leaves(nodes) and value not in memo:
            transform = model.rvs_to_transforms[rv]
            values[value] = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
    nodes = substitute(nodes, values)
    free = {model[x.label]: x for x in structure.latents if model[x.label] not in memo}
    reached = set(
        postorder(nodes, lambda var: () if var in free or var in memo else inputs_of(var))
    )
    local = [site.name for var, site in free.items() if site.per_row and var in reached]
    edited = [item.name for item in structure.inputs if item.name in map(str, replacements)]
    if local and edited:
        raise ValueError(
            f"{quoted(local)} is local, so its q depends on the data, and more_replacements cannot "
            f"change {quoted(edited)}. Use approx.sample(data=...)."
        )
    rows = fit.rows(None) if local else None
    plan = Plan(len(rows), 1, rows.missing, False) if rows else Plan(1, enumerate=False)
    draws, weights = draw(fit.program, plan), fit.weights

    # From our placeholders to numbers, and then from the user's variables to our draws.
    ours = {
        p.variable: pt.constant(weights[p.name], dtype="float64") for p in fit.program.parameters
    }
    for item, x in rows.dataset.read(slice(None)).items() if rows else ():
        ours[draws.inputs[item]] = pt.constant(x, dtype="float64")
    stacks, picked = {}, None
    if posterior := fit.program.posterior:
        picked = pm.Uniform.dist(0, len(posterior.noise), size=size).astype("int64")
    for noise in draws.noise:
        shape = (plan.batch_size if noise.per_row else 1, *noise.shape)
        full = shape if size is None else (size, *shape)
        ours[noise.variable] = pt.tensor(dtype="float64", shape=shape)
        family, centre = (pm.Normal, 0.0) if noise.kind == "normal" else (pm.Uniform, 0.5)
        drawn = pt.full(full, centre) if deterministic else family.dist(0.0, 1.0, size=full)
        if noise.table is not None and not deterministic:
            drawn = pt.constant(noise.table)[picked].reshape(full)
        stacks[ours[noise.variable]] = drawn.astype("float64")
    for p in structure.parameters:
        memo.setdefault(p.origin, ours[p.variable].astype(p.origin.dtype))
    for var, site in free.items():
        if var in reached:
            (value,) = substitute([draws.value(site).tensor], ours)
            dims = [structure.row_dim, *site.dims] if site.per_row else list(site.dims)
            value = value.transpose([dims.index(dim) for dim in site.user_dims]).astype(var.dtype)
            memo[var] = with_dims(value, var.type.dims) if is_labelled(var) else value
    outputs = lower(substitute(nodes, memo, duplicate))
    if size is None:
        return substitute(outputs, stacks)
    if any(
        is_random(op_of(x)) and stacks.keys().isdisjoint(leaves([x])) for x in postorder(outputs)
    ):
        raise ValueError(
            "node has a random part that depends on no free variable, which all of its draws "
            "would have in common. Leave out size, and use pm.draw(..., draws=size)."
        )
    batched = vectorize_graph(outputs, stacks)
    return [
        x if x.ndim > y.ndim else pt.broadcast_to(x, (size, *x.shape))
        for x, y in zip(batched, outputs)
    ]

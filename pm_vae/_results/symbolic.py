"""A fit as PyTensor tensors, in the forms that PyMC's own approximations offer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph

from pm_vae._fit import Fit
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.random import is_random
from pm_vae._graph.walk import duplicate, inputs_of, leaves, op_of, postorder, substitute
from pm_vae._limits import require_memory
from pm_vae._model.labelled import is_labelled, lower, with_dims
from pm_vae._q.draws import Plan, draw
from pm_vae._validate import quoted


def _factors(fit: Fit) -> list[np.ndarray]:
    """For each global variable of a full-rank q, its rows of the joint Cholesky factor."""
    weights = {name: x.astype("float64") for name, x in fit.weights.items()}
    interpreter = Interpreter({p.variable: weights[p.name] for p in fit.program.parameters})
    deviations, factors = np.zeros((0, 0)), []
    for gaussian in fit.program.gaussians.values():
        scale = np.exp(weights[gaussian.log_scale.name]).reshape(-1, 1)
        slopes = weights[gaussian.slopes.name].T if gaussian.slopes else np.zeros((len(scale), 0))
        factors.append(
            np.c_[scale * slopes @ deviations, interpreter.value(gaussian.q.params[1])[0]]
        )
        deviations = np.r_[np.pad(deviations, [(0, 0), (0, len(scale))]), factors[-1] / scale]
    return [np.pad(x, [(0, 0), (0, len(deviations) - x.shape[1])]) for x in factors]


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)])


def mean(fit: Fit) -> np.ndarray:
    return _flat([fit.weights[x.mean.name] for x in fit.program.gaussians.values()])


def std(fit: Fit) -> np.ndarray:
    if fit.settings.global_guide == "fullrank":
        return _flat([np.linalg.norm(factor, axis=1) for factor in _factors(fit)])
    return np.exp(_flat([fit.weights[x.log_scale.name] for x in fit.program.gaussians.values()]))


def cov(fit: Fit) -> np.ndarray:
    require_memory({"cov": (len(mean(fit)),) * 2}, "Use approx.std.")
    if fit.settings.global_guide == "fullrank" and fit.program.gaussians:
        factor = np.concatenate(_factors(fit))
        return factor @ factor.T
    return np.diag(std(fit) ** 2)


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
        if (value := model.rvs_to_values[rv]) in leaves(nodes) and value not in memo:
            transform = model.rvs_to_transforms[rv]
            values[value] = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
    nodes = substitute(nodes, values)
    free = {model[site.name]: site for site in structure.latents if model[site.name] not in memo}
    reached = set(
        postorder(nodes, lambda var: () if var in free or var in memo else inputs_of(var))
    )
    local = [site.name for var, site in free.items() if site.per_row and var in reached]
    if local and (edited := [i.name for i in structure.inputs if i.name in map(str, replacements)]):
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
    stacks = {}
    for noise in draws.noise:
        shape = (plan.batch_size if noise.per_row else 1, *noise.shape)
        full = shape if size is None else (size, *shape)
        ours[noise.variable] = pt.tensor(dtype="float64", shape=shape)
        family, centre = (pm.Normal, 0.0) if noise.kind == "normal" else (pm.Uniform, 0.5)
        drawn = pt.full(full, centre) if deterministic else family.dist(0.0, 1.0, size=full)
        stacks[ours[noise.variable]] = drawn.astype("float64")
    for p in structure.parameters:
        memo.setdefault(p.origin, ours[p.variable].astype(p.origin.dtype))
    for var, site in free.items():
        if var in reached:
            (value,) = substitute([draws.value(site).tensor], ours)
            dims = [*[structure.row_dim] * site.per_row, *site.dims]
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

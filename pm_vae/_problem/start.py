"""Where a fit starts: the centre and scale of each q, and biases that match the data."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.logprob.transforms import LogTransform
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, Softmax
from scipy.special import logit

from pm_vae._data.batch import Batch, count, take
from pm_vae._data.sample import Scale, moments
from pm_vae._graph import random, stable
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import leaves, op_of
from pm_vae._model.agreement import require_agreement, require_rows
from pm_vae._model.densities import deterministic
from pm_vae._model.refusals import Refusal, blaming
from pm_vae._model.structure import Site, Structure
from pm_vae._model.support import support_of

_PROBE_ROWS = 5
_FEW_CELLS = 20_000


def unconstrained(site: Site, value: Variable) -> Variable:
    if site.transform is None:
        return value
    return deterministic(site.transform.forward(value, *site.rv.owner.inputs))


def locate(
    structure: Structure, sample: Batch, weights: Mapping[str, np.ndarray], start: Mapping[str, Any]
) -> dict[str, Scale]:
    """Each continuous variable's centre and unit on the unconstrained scale.

    Raises if, around there, the joint density is not PyMC's.
    """
    if structure.as_declared:
        filled = sample | {item: _filled(sample[item]) for item in structure.twins}
        found = locate(structure.as_declared, filled, weights, start)
        return found | twin_scales(structure, sample, {})
    at_start = _on_rows(structure, sample, weights, _PROBE_ROWS)
    finite = (np.where(np.isinf(x), np.nan, x) for i, x in sample.items() if not i.is_index)
    data_scale = max([1.0, *(float(moments(x)[1].max()) for x in finite)])
    scaling = {}
    for site in structure.sites:
        with blaming(site.name):
            centre = _begin(site, start.get(site.name, site.initval), at_start)
            if centre is not None:
                scale = np.minimum(_prior_scale(site, at_start), data_scale) * np.ones_like(centre)
                parts = (x.mean(axis=0) if site.per_row else x for x in (centre, scale))
                scaling[site.name] = Scale(*parts)
    require_rows(structure, at_start.values)
    require_agreement(structure, _varied(structure, sample, weights, scaling))
    return scaling


def _filled(values: np.ndarray) -> np.ndarray:
    """With each column's first observed value in its missing cells."""
    missing = np.isnan(values)
    return np.where(missing, np.take_along_axis(values, missing.argmin(axis=0)[None], 0), values)


def twin_scales(
    structure: Structure, sample: Batch, of_inputs: Mapping[str, Scale]
) -> dict[str, Scale]:
    """A twin starts where its observed cells lie. Without a `sample`, their scale tells that."""
    found = {}
    for item, site in structure.twins.items():
        centre, unit = np.zeros(site.shape), np.ones(site.shape)
        if item in sample and isinstance(site.transform, LogTransform):
            centre, unit = moments(np.log(np.where(sample[item] > 0, sample[item], np.nan)))
        elif site.transform is None and not site.discrete:
            centre, unit = moments(sample[item]) if item in sample else of_inputs[item.name]
        found[site.name] = Scale(np.asarray(centre), np.where(unit > 0, unit, 1.0))
    return found


def _on_rows(
    structure: Structure, sample: Batch, weights: Mapping[str, np.ndarray], n_rows: int
) -> Interpreter:
    chosen = take(structure, sample, np.linspace(0, count(sample) - 1, n_rows).astype(int))
    known: dict[Variable, Any] = {p.variable: weights[p.name] for p in structure.parameters}
    known |= {item.variable: np.where(np.isnan(x), 0, x) for item, x in chosen.items()}
    return Interpreter({**known, structure.n_rows: np.int64(n_rows)})


def _set(site: Site, value: Any, point: Interpreter, n_rows: int) -> None:
    n_rows = point.value(site.within.length) if site.within else n_rows
    shape = (n_rows, *site.shape) if site.per_row else site.shape
    point.values[site.value] = np.broadcast_to(value, shape).astype(site.value.dtype)


def _constrain(site: Site, free: np.ndarray, point: Interpreter) -> np.ndarray:
    if site.transform is None:
        return free
    return point.value(
        deterministic(site.transform.backward(pt.constant(free), *site.rv.owner.inputs))
    )


def typical(site: Site) -> Variable:
    try:
        return deterministic(support_point(site.rv))
    except NotImplementedError:
        return pt.constant(0.0)


def _begin(site: Site, given: Any, point: Interpreter) -> np.ndarray | None:
    """Put a variable at its start. For a continuous latent one, return that unconstrained."""
    if isinstance(given, Variable) and all(isinstance(x, Constant) for x in leaves([given])):
        given = point.value(given)
    is_given = not isinstance(given, str | Variable | None)
    if site.observed is not None:
        value = point.value(site.observed)
    elif not is_given:
        value = point.value(typical(site))
    elif site.per_row and np.ndim(given) > len(site.shape):
        value = np.asarray(given)[np.linspace(0, len(given) - 1, _PROBE_ROWS).astype(int)]
    else:
        value = given
    _set(site, value, point, _PROBE_ROWS)
    if site.observed is not None or site.discrete:
        return None
    centre = point.value(unconstrained(site, site.value))
    if not np.isfinite(centre).all() and site.truncated and not is_given:
        # An ordering, for one, excludes the centre of the prior.
        centre = np.zeros_like(centre)
        _set(site, _constrain(site, centre, point), point, _PROBE_ROWS)
    if not np.isfinite(centre).all():
        raise Refusal(
            f"{site.name!r} has an initial value that is not finite or is outside its support. "
            "Check the parameters of its prior, or give it an initval."
        )
    return centre


def _varied(
    structure: Structure,
    sample: Batch,
    weights: Mapping[str, np.ndarray],
    scaling: Mapping[str, Scale],
) -> dict[Variable, Any]:
    """A point near the start at which no two rows, weights or latent values are alike."""
    rng, n_rows = np.random.default_rng(0), structure.declared_rows
    # On the declared number of rows PyMC's graphs are sure to work.
    n_rows = n_rows if n_rows * structure.width <= _FEW_CELLS else _PROBE_ROWS
    moved = {name: x + rng.normal(0, 0.01, np.shape(x)) for name, x in weights.items()}
    point = _on_rows(structure, sample, moved, n_rows)
    for site in structure.sites:
        rows = (n_rows,) * site.per_row
        with blaming(site.name):
            if site.observed is not None:
                value = point.value(site.observed)
            elif site.discrete:
                value = rng.integers(int(support_of(site.rv).high) + 1, size=rows + site.shape)
            else:
                centre, unit = scaling[site.name]
                noise = rng.normal(0, 0.3, rows + centre.shape) * np.minimum(unit, 1)
                value = _constrain(site, centre + noise, point)
            _set(site, value, point, n_rows)
    return point.values


def _prior_scale(site: Site, at_start: Interpreter) -> np.ndarray:
    if site.transform is None and isinstance(op_of(site.rv), pm.Normal | pm.Laplace | pm.StudentT):
        return at_start.value(random.params(site.rv)[-1])
    return np.ones(())


def output_biases(structure: Structure, sample: Batch) -> dict[str, np.ndarray]:
    """For networks that feed a likelihood, the last bias at which it has the data's mean."""
    biases = {p.variable: p for p in structure.parameters if p.declaration.role == "output_bias"}
    found = {}
    for item, values in sample.items():
        for site in structure.observers(item):
            mean = moments(values)[0]
            for predictor, target in _predictors(site, mean, floor=0.5 / max(len(values), 1)):
                for bias in (biases[var] for var in _summands(predictor) if var in biases):
                    size = bias.shape[0]
                    if target.size == size or target.shape[-1:] == (size,) or size == 1:
                        found[bias.name] = target.reshape(-1, size).mean(axis=0)
    return found


def _predictors(
    site: Site, mean: np.ndarray, floor: float
) -> Iterator[tuple[Variable, np.ndarray]]:
    op, params = op_of(site.rv), random.params(site.rv)
    if isinstance(op, pm.NegativeBinomial):
        odds = stable.known_logit(stable.stabilize(params[1]), positive=True)
        if odds is not None and isinstance(op_of(odds), ps.Sub):
            yield odds.owner.inputs[1], np.log(np.maximum(mean, floor))
    elif isinstance(op, pm.StudentT | pm.Multinomial):
        yield from _through_link(params[1], mean, floor)
    elif isinstance(op, pm.Normal | pm.Laplace | pm.Bernoulli | pm.Poisson) or hasattr(
        op, "support"
    ):
        yield from _through_link(params[0], mean, floor)


def _through_link(
    x: Variable, mean: np.ndarray, floor: float
) -> Iterator[tuple[Variable, np.ndarray]]:
    op = op_of(x)
    if isinstance(op, DimShuffle | Reshape | SpecifyShape | ps.Cast):
        yield from _through_link(x.owner.inputs[0], mean, floor)
    elif isinstance(op, ps.Sigmoid):
        yield x.owner.inputs[0], logit(np.clip(mean, floor, 1 - floor))
    elif isinstance(op, ps.Exp | Softmax):
        yield x.owner.inputs[0], np.log(np.maximum(mean, floor))
    elif isinstance(op, ps.Mul):
        # A softmax ignores the other factors, such as a library size.
        for factor in x.owner.inputs:
            if isinstance(op_of(factor), Softmax):
                yield from _through_link(factor, mean, floor)
    else:
        yield x, mean


def _summands(x: Variable) -> Iterator[Variable]:
    op = op_of(x)
    if isinstance(op, DimShuffle | Reshape | SpecifyShape | ps.Cast | LogSoftmax | ps.Add):
        for part in x.owner.inputs[: None if isinstance(op, ps.Add) else 1]:
            yield from _summands(part)
    else:
        yield x

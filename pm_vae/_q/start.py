"""Where a fit starts: the centre and scale of each q, and biases that match the data."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.distribution import support_point
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, Softmax
from scipy.special import logit

from pm_vae._data.dataset import Batch
from pm_vae._data.sample import Scale, moments
from pm_vae._graph import random, stable
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import op_of
from pm_vae._model.densities import deterministic
from pm_vae._model.structure import Site, Structure

_PROBE_ROWS = 5


def _unconstrain(site: Site, value: Variable) -> Variable:
    if site.transform is None:
        return value
    return deterministic(site.transform.forward(value, *site.rv.owner.inputs))


def locate(
    structure: Structure, sample: Batch, weights: Mapping[str, np.ndarray], start: Mapping[str, Any]
) -> dict[str, Scale]:
    """Each continuous variable's centre and unit on the unconstrained scale."""
    n_sampled = len(next(iter(sample.values()), [0]))
    rows = np.linspace(0, n_sampled - 1, _PROBE_ROWS).astype(int)
    shared: dict[Variable, Any] = {p.variable: weights[p.name] for p in structure.parameters}
    per_row = {item.variable: np.nan_to_num(values[rows]) for item, values in sample.items()}
    at_start = Interpreter({**shared, **per_row, structure.n_rows: np.int64(len(rows))})
    data_scale = max([1.0, *(float(moments(x)[1].max()) for x in sample.values())])

    scaling = {}
    for site in structure.sites:
        shape = (len(rows), *site.shape) if site.per_row else site.shape
        given = start.get(site.name, site.initval)
        if site.observed is not None:
            value = at_start.value(site.observed)
        elif given is None or isinstance(given, str | Variable) or site.per_row:
            value = at_start.value(deterministic(support_point(site.rv)))
        else:
            value = given
        at_start.values[site.value] = np.broadcast_to(value, shape).astype(site.value.dtype)
        if site.observed is None and not site.discrete:
            free = _unconstrain(site, site.value)
            centre = at_start.value(free)
            if not np.all(np.isfinite(centre)):
                raise ValueError(
                    f"The initial value of {site.name!r} is not finite or is outside its support. "
                    "Check the parameters of its prior, or give it an initval."
                )
            scale = np.minimum(_prior_scale(site, at_start), data_scale) * np.ones_like(centre)
            parts = (x.mean(axis=0) if site.per_row else x for x in (centre, scale))
            scaling[site.name] = Scale(*parts)
    return scaling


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
            for predictor, target in _predictors(site, mean, floor=0.5 / len(values)):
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

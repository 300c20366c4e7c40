"""Where the last bias of a network starts: where its likelihood has the data's mean."""

from collections.abc import Iterator

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, Softmax
from scipy.special import logit

from pm_vae._data.batch import Batch
from pm_vae._data.sample import moments
from pm_vae._data.series import as_steps
from pm_vae._graph import random, stable
from pm_vae._graph.walk import op_of
from pm_vae._model.structure import Site, Structure

# The first parameter of these is their mean. So is that of our own, which state their `support`.
_MEAN_FIRST = (pm.Normal, pm.Laplace, pm.Bernoulli, pm.Poisson)


def output_biases(structure: Structure, sample: Batch) -> dict[str, np.ndarray]:
    """For networks that feed a likelihood, the last bias at which it has the data's mean."""
    biases = {p.variable: p for p in structure.parameters if p.declaration.role == "output_bias"}
    found = {}
    for item, rows in sample.items():
        values = as_steps(item, rows) if item.time_axis == 1 else rows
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
    """Each linear predictor of a likelihood, with the value at which that has the given mean."""
    op, params = op_of(site.rv), random.params(site.rv)
    if isinstance(op, pm.NegativeBinomial):
        odds = stable.known_logit(stable.stabilize(params[1]), positive=True)
        if odds is not None and isinstance(op_of(odds), ps.Sub):
            yield odds.owner.inputs[1], np.log(np.maximum(mean, floor))
    elif isinstance(op, pm.StudentT | pm.Multinomial):
        yield from _through_link(params[1], mean, floor)
    elif isinstance(op, _MEAN_FIRST) or hasattr(op, "support"):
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
    if isinstance(op, ps.Add):
        for part in x.owner.inputs:
            yield from _summands(part)
    elif isinstance(op, DimShuffle | Reshape | SpecifyShape | ps.Cast | LogSoftmax):
        yield from _summands(x.owner.inputs[0])
    else:
        yield x

"""The q of a series behind a network (Krishnan and others 2017).

A recurrent layer reads the series backwards, so that at each step it knows what is still to come.
Each state is then drawn given the one before. The network gives a noisy guess of the state, which
is weighed against the model's own transition. So where nothing more is observed, q is the prior.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae import nets
from pm_vae._graph.recurrence import entry_of, recur
from pm_vae._graph.walk import op_of, substitute
from pm_vae._model.chain import Chain, Random
from pm_vae._model.parameters import Parameters
from pm_vae._model.series import from_steps, is_live
from pm_vae._model.structure import Site, Structure
from pm_vae._problem.by_step import log_jacobian, log_prior_by_step, log_standard_normal
from pm_vae._problem.scaling import Scaling
from pm_vae._problem.unconstrained import unconstrained, unconstrained_shape, value_at
from pm_vae._q.automatic import as_feature, parents_of
from pm_vae._q.encoder import read_backwards
from pm_vae._q.features import features_of_steps, step_by_step
from pm_vae._q.gaussians import Gaussian
from pm_vae._q.guide import Guide
from pm_vae._q.shaped import ShapedNoise, Shaping, noise_for


class _Prior(NamedTuple):
    """Where the model has a state, on the unconstrained scale."""

    centre: Variable
    spread: Variable


class _Step(NamedTuple):
    free: Variable
    log_scale: Variable
    # From the prior, if that is a Gaussian.
    kl: Variable


@dataclass(frozen=True, eq=False)
class _Combiner:
    site: Site
    name: str
    # Of one step's values.
    middle: np.ndarray
    unit: np.ndarray
    skips_padding: bool

    def prior_of(self, random: Random, shape: Sequence[Variable | int]) -> _Prior:
        centre, beside = unconstrained(self.site, random.centre), random.beside_centre
        spread = pt.ones_like(centre)
        if beside is not None:
            spread = abs(unconstrained(self.site, beside) - centre)
        return _Prior(centre.reshape(shape), spread.reshape(shape))

    def step(
        self,
        prior: _Prior,
        past: Sequence[Variable],
        context: Variable,
        live: Variable,
        noise: Variable,
    ) -> _Step:
        """All arrays are by row. `live` is 1 where anything is observed from this step on."""
        size, width = len(self.middle), context.type.shape[1]
        known = pt.concatenate(
            [(x - self.middle) / self.unit for x in (prior.centre, *past)], axis=1
        )
        known = pt.specify_shape(known, (None, size * (1 + len(past))))
        hidden = context + nets.Dense(width, lambda x: x, name=f"{self.name}.state")(known)
        output = nets.Dense(3 * size, lambda x: x / 2, name=f"{self.name}.step")(pt.tanh(hidden))
        guess, weight, widening = (output[:, i * size : (i + 1) * size] for i in range(3))
        logit = weight + 2 * pt.log(prior.spread / self.unit)
        shift = live * pt.sigmoid(logit) * (self.middle + self.unit * guess - prior.centre)
        log_ratio = live * (pt.tanh(widening) / 2 - pt.softplus(logit) / 2)
        free = prior.centre + shift + prior.spread * pt.exp(log_ratio) * noise
        if self.skips_padding:
            # A long run of steps that nothing holds in place could overflow.
            free = pt.switch(live > 0, free, self.middle)
        kl = ((shift / prior.spread) ** 2 + pt.expm1(2 * log_ratio)) / 2 - log_ratio
        return _Step(free, pt.log(prior.spread) + log_ratio, kl)


def _along_chain(
    combiner: _Combiner, chain: Chain, sequences: Sequence[Variable]
) -> tuple[_Step, Variable]:
    """All steps by (step, row), and the density of each transition. `sequences` are a step's."""
    site, size, count = combiner.site, len(combiner.middle), chain.n_first
    shape = (-1, *chain.now.type.shape[1:])
    read = {entry_of(x): x for x in sequences}
    context, live, noise = read
    read |= {entry: pt.concatenate([*[x[:1]] * count, x]) for entry, x in chain.entries.items()}
    past = [pt.tensor(shape=(None, size)) for _ in chain.past]
    memo = {x: value_at(site, y.reshape(shape), site.transform) for x, y in zip(chain.past, past)}
    prior = _Prior(*substitute(combiner.prior_of(chain.transition, (-1, size)), memo))
    if chain.first is None:
        given = unconstrained(site, chain.given).reshape((chain.order, -1, size))
        starts = [given[i] for i in range(chain.order)]
    else:
        starts = [pt.zeros_like(sequences[2][0]) + combiner.middle] * chain.order
        steps = np.arange(chain.n_steps)
        own = [
            x[steps.clip(max=count - 1)] for x in combiner.prior_of(chain.first, (count, -1, size))
        ]
        early = {entry_of(x): x for x in (pt.constant(steps < count), *own)}
        is_first, *of_first = early
        prior = _Prior(*(pt.switch(is_first, x, y) for x, y in zip(of_first, prior)))
        read |= early
    step = combiner.step(prior, past, context, live, noise)
    memo[chain.now] = value_at(site, step.free.reshape(shape), site.transform)
    outputs = [*past[1:], *step, *substitute([chain.log_transition], memo)]
    *found, log_transition = recur(read, dict(zip(past, starts)), outputs)[-4:]
    return _Step(*found), log_transition


def _all_at_once(combiner: _Combiner, sequences: Sequence[Variable]) -> _Step:
    """The steps of a variable that is no chain."""
    site, size, n_steps = combiner.site, len(combiner.middle), sequences[2].type.shape[0]
    order = [site.time_axis, *(i for i in range(site.rv.ndim) if i != site.time_axis)]
    prior = combiner.prior_of(Random(site.rv, order), (-1, size))
    flat = [x.reshape((-1, x.type.shape[2])) for x in sequences]
    step = combiner.step(prior, [], *flat)
    if site.completes:
        # Where a cell is observed, a twin's density is a standard normal one.
        is_missing = pt.isnan(site.data).transpose(order).reshape((-1, size))
        step = step._replace(
            free=pt.switch(is_missing, step.free, flat[2]),
            log_scale=pt.switch(is_missing, step.log_scale, 0.0),
        )
    return _Step(*(x.reshape((n_steps, -1, size)) for x in step))


def _is_gaussian(site: Site) -> bool:
    chain = site.chain
    if chain is None or site.transform is not None:
        return False
    randoms = [chain.transition, *filter(None, [chain.first])]
    return all(isinstance(op_of(x.graph), pm.Normal) for x in randoms)


def recurrent(
    structure: Structure,
    parameters: Parameters,
    site: Site,
    guide: Guide,
    scaling: Scaling,
    gaussians: Mapping[Site, Gaussian],
    skips_padding: bool,
) -> ShapedNoise:
    if not site.time_axis or site.discrete:
        raise ValueError(
            f"Recurrent does not fit {site.name!r}, which is not a continuous variable with the "
            "steps of a chain. Declare a chain with pm.AR, pm.GaussianRandomWalk or a scan in a "
            "pm.CustomDist, with the rows first and at least 4 steps, or use another guide."
        )
    steps = features_of_steps(structure, scaling)
    name, noise = f"{site.label}_encoder", noise_for(structure, site)
    live, shape = is_live(structure), unconstrained_shape(site)
    states, read = read_backwards(name, steps, live, guide.hidden, guide.network)
    width = 2 * states.type.shape[2]
    summary = nets.Dense(width, lambda x: x, name=f"{name}.context")(
        pt.concatenate([states, read], axis=2)
    )
    context = placeholder = pt.tensor(shape=(None, structure.n_steps, width))
    if parents := parents_of(structure, site, guide):
        parts = [(as_feature(structure, x, scaling, gaussians), x.time_axis) for x in parents]
        given = step_by_step(structure, parts)
        context += nets.Dense(width, lambda x: x, name=f"{name}.given")(given)

    scale = (np.broadcast_to(x, shape) for x in scaling.variables[site.name])
    middle, unit = (x.take(0, site.time_axis - 1).ravel() for x in scale)
    combiner = _Combiner(site, name, middle, unit, skips_padding)
    is_on = pt.specify_shape(live[..., None].astype("float64"), (None, structure.n_steps, 1))
    sequences = [x.swapaxes(0, 1) for x in (context, is_on, noise)]
    if site.chain:
        step, of_steps = _along_chain(combiner, site.chain, sequences)
    else:
        step = _all_at_once(combiner, sequences)
    free = from_steps(step.free.swapaxes(0, 1), site, shape)
    if site.chain is None:
        log_prior = log_prior_by_step(site, free)
    else:
        if site.chain.first:
            first = site.chain.log_first(pt.moveaxis(site.value, site.time_axis, 0))
            of_steps = pt.concatenate([first, of_steps[site.chain.n_first :]])
        log_prior = of_steps.T + log_jacobian(site, free)
    log_prior += step.log_scale.sum(axis=2).T
    if skips_padding:
        log_prior = pt.switch(live, log_prior, log_standard_normal(noise).sum(axis=2))
    kl = from_steps(step.kl.swapaxes(0, 1), site, shape)
    value, log_prior, kl, summary = parameters.adopt(
        [value_at(site, free, site.transform), log_prior.sum(axis=1), kl, summary]
    )
    shaping = Shaping(
        "Recurrent",
        value,
        log_prior,
        {placeholder: summary},
        structure.n_steps * width,
        kl=kl if _is_gaussian(site) else None,
    )
    return ShapedNoise.of(structure, site, noise, shaping)

"""The sparse rung: one Gaussian over all the effects, which follows the few scales."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from threadpoolctl import threadpool_limits

from pm_vae._base import hashed
from pm_vae._base.limits import require_memory
from pm_vae._marginal.calibration import GlobalDraws
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.run import Run
from pm_vae._model.refusals import Refusal
from pm_vae._whole import estimates, exact
from pm_vae._whole.chains import Chains
from pm_vae._whole.estimates import Estimates
from pm_vae._whole.field import Field
from pm_vae._whole.groups import Sampled, constrainer, labelled
from pm_vae._whole.joint import Joint
from pm_vae._whole.scales import Parts, parts_of

# In seconds for a factorization. Exact draws take one each, so above it chains are the faster.
_EXACT_BELOW = 4e-3


@contextmanager
def _field_of(
    joint: Joint, parts: Parts, run: Run, progress: Progress, patience: float
) -> Iterator[Field]:
    pool = ThreadPoolExecutor(run.n_cores)
    try:
        with threadpool_limits(run.blas_cores), np.errstate(all="ignore"):
            progress.stage("one sparse Gaussian: compiling")
            yield Field(joint, parts, patience, pool.map, progress.tick)
    finally:
        pool.shutdown(cancel_futures=True)


def _draw(field: Field, run: Run, progress: Progress) -> GlobalDraws:
    rng = hashed.generator(run.seed, "sparse")
    progress.stage("one sparse Gaussian: finding the scales")
    anchor = field.find_anchor(rng)
    is_cheap = field.costs.factorization < _EXACT_BELOW or not field.parts.scales
    if field.laplace.is_quadratic and is_cheap:
        progress.stage("one sparse Gaussian: exact draws")
        if found := exact.draw(field, anchor, run, rng):
            return found
    progress.stage("one sparse Gaussian: warming up")
    chains = Chains(field, anchor, run, rng)
    chains.warm_up()
    progress.stage("one sparse Gaussian: Markov moves")
    return chains.draw()


def sample(
    joint: Joint, names: Sequence[str], run: Run, progress: Progress, patience: float
) -> Sampled:
    """Draws of the named variables. A `Refusal` says why the next rung must take the model."""
    parts = parts_of(joint)
    variables = [*parts.scales, *parts.field]
    shape = (run.n_chains, run.length, joint.size_of(variables))
    require_memory({"the draws": shape}, "Ask for fewer draws.", "Sampling", 2)
    constrain = constrainer(joint, variables, names, run.n_chains * run.length)
    with _field_of(joint, parts, run, progress, patience) as field:
        found = _draw(field, run, progress)
    n_chains = run.n_chains if found.statistics else run.chains
    draws = {
        name: x.reshape(n_chains, -1, *x.shape[1:]) for name, x in constrain(found.draws).items()
    }
    return Sampled(labelled(joint.model, draws, found.statistics), found.checks)


def estimate(joint: Joint, run: Run, progress: Progress, must_be_exact: bool) -> Estimates:
    """The joint's point estimates, which no other rung could find sooner."""
    rng = hashed.generator(run.seed, "estimates")
    with _field_of(joint, parts_of(joint), run, progress, math.inf) as field:
        progress.stage("one sparse Gaussian: finding the point estimates")
        anchor = field.find_anchor(rng)
        if must_be_exact and not field.laplace.is_quadratic:
            raise Refusal("Laplace's approximation is not exact for the model.")
        return estimates.find(field, anchor, list(joint.estimates.values()), rng)

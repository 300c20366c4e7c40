"""The log marginal likelihood from any sampler's draws of a whole model.

A bridge from a proposal that is fitted to the draws comes first. Where the two hardly overlap,
chains are annealed between them both ways, and the same bridge joins those (Bennett 1976).
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._anneal import annealing
from pm_vae._anneal.mixture import Mixture, blocks_of
from pm_vae._base import hashed
from pm_vae._graph.interpret import Interpreter
from pm_vae._marginal import bridge
from pm_vae._marginal.peak import Values
from pm_vae._model.refusals import Refusal, blaming
from pm_vae._whole.joint import Joint

UNKNOWN = (math.nan, math.nan)
# Log densities and their gradients, at points by (point, value).
Gradients = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Effort:
    """What the estimate may cost.

    Attributes
    ----------
    draws
        Of the posterior, evenly spaced. Half of them fit the proposal.
    enough
        In nats. With a smaller error, nothing is annealed.
    chains, steps
        The chains that are annealed each way, and the bounds on their steps.
    share
        Of the sampler's own gradients, which sets the steps within those bounds.
    """

    draws: int = 2000
    enough: float = 0.1
    chains: int = 32
    steps: tuple[int, int] = (30, 500)
    share: float = 0.3


EFFORT = Effort()


def _unconstrained(joint: Joint, posterior: xr.Dataset) -> np.ndarray:
    """The draws by (draw, value), in the order of the model's value variables."""
    model, graphs = joint.model, []
    for rv in model.free_RVs:
        transform = model.rvs_to_transforms[rv]
        graphs.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
    draws = {rv: np.concatenate(posterior[rv.name].to_numpy()) for rv in model.free_RVs}
    total = posterior.sizes["chain"] * posterior.sizes["draw"]
    found = []
    for number in np.linspace(0, total - 1, min(total, EFFORT.draws)).astype(int):
        parts = Interpreter({rv: x[number] for rv, x in draws.items()})(graphs)
        found.append(np.concatenate([np.ravel(x) for x in parts]))
    return np.array(found, "float64")


def _interpreted(joint: Joint, variables: Sequence[Variable]) -> Values:
    outputs, places = [joint.log_density, joint.is_valid], joint.places(variables).items()
    fixed = joint.fixed_parts(outputs)

    def value(point: np.ndarray) -> float:
        known = {
            x: point[place].reshape(joint.start[x].shape).astype(x.dtype) for x, place in places
        }
        found, is_valid = Interpreter(fixed | known)(outputs)
        return float(found) if is_valid and np.isfinite(found) else -math.inf

    return lambda points: np.array([value(x) for x in points])


@dataclass(frozen=True)
class _OneRow:
    """A whole model as `Densities`."""

    gradients: Gradients
    keys: np.ndarray

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = self.gradients(points[0])
        return values[None], gradients[None]

    def select(self, rows: np.ndarray) -> "_OneRow":
        return self


def _gaussian(draws: np.ndarray) -> Mixture:
    """Correlations are shrunk by as much as so few draws leave them in doubt."""
    mean, sd, roots = draws.mean(axis=0), draws.std(axis=0), []
    for block in blocks_of(len(mean)):
        scaled = (draws - mean)[:, block] / sd[block]
        doubt = scaled.shape[1] / (scaled.shape[1] + len(draws))
        correlation = (1 - doubt) * scaled.T @ scaled / len(draws) + doubt * np.eye(scaled.shape[1])
        roots.append((np.linalg.cholesky(correlation).T * sd[block])[None, None])
    return Mixture(mean[None, None], roots, np.zeros((1, 1)))


def _annealed(density: _OneRow, draws: np.ndarray, n_gradients: float) -> tuple[float, float]:
    fitted, others = np.array_split(draws, 2)
    q, count = _gaussian(fitted), EFFORT.chains
    # Each step of each chain takes three gradients, both ways.
    n_steps = int(np.clip(EFFORT.share * n_gradients / (6 * count), *EFFORT.steps))
    angles = annealing.tuned_angles(density, q, fitted[None, :: max(1, len(fitted) // count)])
    starts = others[np.linspace(0, len(others) - 1, count).astype(int)]
    forth = annealing.annealed(density, q, angles, count, n_steps).log_weights[0]
    back = annealing.annealed_back(density, q, angles, starts[None], n_steps)[0]
    return bridge.bridged(-back, forth, count)


def _estimate(
    joint: Joint, draws: np.ndarray, worth: float, n_gradients: float, seed: int, may_use_jax: bool
) -> tuple[float, float]:
    variables, rng = list(joint.start), hashed.generator(seed, "evidence")
    is_discrete = np.concatenate(
        [np.full(joint.start[x].size, "float" not in x.dtype) for x in variables]
    )
    gradients = None
    if may_use_jax and not is_discrete.any():
        from pm_vae._whole.compiled import gradients_of

        with suppress(Refusal):
            gradients = gradients_of(joint, variables, EFFORT.chains)
    if gradients is None:
        return bridge.from_draws(_interpreted(joint, variables), draws, worth, rng, is_discrete)
    first = bridge.from_draws(lambda points: gradients(points)[0], draws, worth, rng)
    if first[1] < EFFORT.enough:
        return first
    second = _annealed(_OneRow(gradients, hashed.key(seed, "evidence")), draws, n_gradients)
    return first if first[1] < second[1] else second


def from_draws(
    model: pm.Model,
    posterior: xr.Dataset,
    worth: float,
    n_gradients: float,
    seed: int,
    may_use_jax: bool,
) -> tuple[float, float]:
    """The estimate and its standard error, which are NaN where the model has no plain density.

    The draws are `worth` so many independent ones, and the sampler took `n_gradients` for them.
    """
    try:
        joint = Joint.of(model, seed, may_be_discrete=True)
        with blaming("the model"), np.errstate(all="ignore"):
            draws = _unconstrained(joint, posterior)
            return _estimate(joint, draws, min(worth, len(draws)), n_gradients, seed, may_use_jax)
    except Refusal:
        return UNKNOWN

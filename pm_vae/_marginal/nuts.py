"""Draws of the global variables by PyMC's NUTS, for where reweighting fails."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.sampling.parallel import Draw
from pytensor.graph.basic import Apply, Variable
from scipy import special

from pm_vae._base.compat import PortableOp
from pm_vae._base.types import Shape
from pm_vae._marginal.calibration import Calibration, GlobalDraws
from pm_vae._marginal.peak import Target


@dataclass(frozen=True)
class Run:
    """How long the chains run, and what they must pass.

    Attributes
    ----------
    chains, pilot, tune
        The pilot's steps find the metric, after as many of tuning. Each later run tunes anew.
    divergent_share
        Of the draws. With more divergences a longer run would not help, and the result warns.
    lost_below
        An effective size below which a longer run would not help either.
    good_share, good_r_hat
        A run is not lengthened if this share of the wanted draws is effective, within this R-hat.
    least_size, most_r_hat
        Beyond these the result warns.
    """

    chains: int = 2
    pilot: int = 100
    tune: int = 200
    divergent_share: float = 0.005
    lost_below: int = 30
    good_share: float = 0.4
    good_r_hat: float = 1.02
    least_size: int = 150
    most_r_hat: float = 1.03


RUN = Run()
_FIX = (
    "Write global effects in the non-centred form, take any jump or hard bound out of the density, "
    "or use pm.sample."
)


class _Density(PortableOp):
    """A log-density and then its gradient, as one vector."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def make_node(self, x: Variable) -> Apply:
        return Apply(self, [x], [pt.dvector()])

    def shapes(self, node: Apply, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [(pt.add(input_shapes[0][0], 1),)]

    def gradients(self, inputs: Sequence[Variable], cotangent: Variable) -> list[Variable]:
        return [cotangent[0] * self(*inputs)[1:]]

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], storage: list[list[np.ndarray]]
    ) -> None:
        value, gradient = self.target(inputs[0])
        storage[0][0] = np.r_[value, np.nan_to_num(gradient)]


@contextmanager
def _quiet() -> Iterator[None]:
    """PyMC's messages would speak of a model that the user never wrote."""
    log = logging.getLogger("pymc")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


class _Interrupted(ValueError):
    pass


@contextmanager
def _unless_cut_short(taken: np.ndarray, length: int) -> Iterator[None]:
    """Raise again the Ctrl-C that has ended a chain early. PyMC may then lack draws, and raise."""
    try:
        yield
    except ValueError as error:
        if not isinstance(error, _Interrupted) and "enough samples" not in str(error):
            raise
    if np.any(taken < length):
        raise KeyboardInterrupt


def _chains(
    target: Target,
    centre: np.ndarray,
    factor: np.ndarray,
    starts: np.ndarray,
    counts: tuple[int, int],
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, int]:
    """After `counts[0]` steps of tuning: draws and their values by chain, and the divergences."""

    def standardized(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = target(centre + factor @ x)
        return value, gradient @ factor

    taken = np.zeros(len(starts), int)

    def count(draw: Draw, **_: object) -> None:
        # pm.sample catches Ctrl-C, and goes on to its next chain.
        if np.any(taken[: draw.chain] < sum(counts)):
            raise _Interrupted
        taken[draw.chain] += 1

    with _quiet(), pm.Model(model=None), _unless_cut_short(taken, sum(counts)):
        x = pm.Flat("x", shape=len(centre))
        pm.Potential("density", _Density(standardized)(x)[0])
        python = {"mode": "FAST_COMPILE"}
        found = pm.sample(
            counts[1],
            tune=counts[0],
            chains=len(starts),
            cores=1,
            step=pm.NUTS(target_accept=0.85, max_treedepth=7, compile_kwargs=python),
            initvals=[{"x": np.linalg.solve(factor, start - centre)} for start in starts],
            random_seed=rng,
            progressbar=False,
            callback=count,
            compute_convergence_checks=False,
            compile_kwargs=python,
        )
    draws, stats = found.posterior["x"].to_numpy(), found.sample_stats
    return centre + draws @ factor.T, stats["lp"].to_numpy(), int(stats["diverging"].sum())


def _metric(draws: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """The metric that best matches draws to their gradients (Seyboldt and others, in nutpie)."""
    units = np.sqrt((draws.std(axis=0) + 1e-300) / (gradients.std(axis=0) + 1e-300))

    def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
        values, vectors = np.linalg.eigh(matrix)
        return vectors * np.maximum(values, 1e-300) ** exponent @ vectors.T

    of_draws, of_gradients = (
        np.atleast_2d(np.cov(x.T)) + 1e-5 * np.eye(len(units))
        for x in (draws / units, gradients * units)
    )
    half, inverse = power(of_gradients, 0.5), power(of_gradients, -0.5)
    return units[:, None] * power(inverse @ power(half @ of_draws @ half, 0.5) @ inverse, 0.5)


def _bridge(
    target: Target, draws: np.ndarray, values: np.ndarray, size: float, rng: np.random.Generator
) -> tuple[float, float]:
    """The log marginal likelihood and its error, by bridge sampling (Meng and Wong 1996)."""
    fitted, others = np.array_split(draws, 2)
    if len(fitted) < 3 * draws.shape[1]:
        return math.nan, math.nan
    mean, factor = fitted.mean(axis=0), np.linalg.cholesky(np.atleast_2d(np.cov(fitted.T)))
    volume = np.log(np.diag(factor)).sum() + len(mean) * math.log(2 * math.pi) / 2
    noise = rng.normal(size=others.shape)
    proposed = [target(mean + factor @ x)[0] for x in noise] + (noise**2).sum(axis=1) / 2 + volume
    distances = (np.linalg.solve(factor, (others - mean).T) ** 2).sum(axis=0)
    sampled = values[len(fitted) :] + distances / 2 + volume
    total = float(np.median(sampled))
    for _ in range(200):
        up, down = special.expit(proposed - total), special.expit(total - sampled)
        total += math.log(max(up.mean(), 1e-300) / down.mean())
    variance = up.var() / up.mean() ** 2 / len(up) + down.var() / down.mean() ** 2 / (size / 2)
    return total, math.sqrt(variance)


def sampled(
    target: Target,
    start: np.ndarray,
    factor: np.ndarray,
    wanted: int,
    names: Sequence[str],
    rng: np.random.Generator,
) -> GlobalDraws:
    """`factor` is a first guess of the scale, and `names` has each entry's variable."""
    centre, starts = start, np.tile(start, (RUN.chains, 1))
    draws, _, _ = _chains(target, centre, factor, starts, (RUN.pilot, RUN.pilot), rng)
    flat = draws.reshape(-1, len(start))
    centre, starts = flat.mean(axis=0), draws[:, -1]
    factor = _metric(flat, np.array([target(x)[1] for x in flat]))
    runs, length = [], wanted // RUN.chains + 100
    for _ in range(2):
        runs.append(_chains(target, centre, factor, starts, (RUN.tune, length), rng))
        draws, values = (np.concatenate([run[i] for run in runs], axis=1) for i in (0, 1))
        divergences, starts = sum(run[2] for run in runs), draws[:, -1]
        with _quiet():
            sizes = np.array([az.ess(x) for x in np.moveaxis(draws, -1, 0)], float)
            r_hats = np.array([az.rhat(x) for x in np.moveaxis(draws, -1, 0)], float)
        # A longer run mends only a chain that is sound, and a little short.
        is_lost = (
            divergences > RUN.divergent_share * values.size or not sizes.min() > RUN.lost_below
        )
        if is_lost or (sizes.min() > RUN.good_share * wanted and r_hats.max() < RUN.good_r_hat):
            break
        length = int(length * np.clip(0.5 * wanted / sizes.min() - 1, 1, 4))
    size, r_hat, failed = float(sizes.min()), float(r_hats.max()), []
    if not (r_hat < RUN.most_r_hat and size > RUN.least_size):
        worst = names[int(np.argmin(np.nan_to_num(sizes)))]
        failed.append(
            f"NUTS has not converged for {worst!r}: R-hat is "
            f"{r_hat:.2f} and the effective size {size:.0f}. See that the model is identified, "
            f"and has one mode. {_FIX}"
        )
    if divergences > RUN.divergent_share * values.size:
        failed.append(f"NUTS diverged {divergences} times, so the posterior may be off. {_FIX}")
    flat = draws.reshape(-1, len(start))
    total = error = math.nan
    if not failed:
        total, error = _bridge(target, flat, values.ravel(), size, rng)
    found = Calibration(
        "nuts", failed, total, error, effective_size=size, r_hat=r_hat, divergences=divergences
    )
    return GlobalDraws(flat, found)

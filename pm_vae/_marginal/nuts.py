"""Draws of the global variables by nutpie, for where reweighting fails."""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr

from pm_vae._base import compat
from pm_vae._marginal import bridge
from pm_vae._marginal.calibration import GlobalDraws
from pm_vae._marginal.convergence import Convergence, convergence
from pm_vae._marginal.peak import Peak, Target
from pm_vae._marginal.run import Run
from pm_vae._runners.interrupts import raise_if_pressed

# The mode's curvature is a good first metric, so tuning is short.
_TUNE = 300
# The aim of a first run's acceptance, and of one that follows divergences.
_ACCEPTANCE = 0.85
_CAREFUL_ACCEPTANCE = 0.98
# A second run keeps at least one draw in so many.
_MOST_THINNING = 5


def second_run(checks: Convergence, acceptance: float) -> tuple[int, float] | None:
    """The thinning and the acceptance that should mend a run, unless it is good or beyond help."""
    if checks.is_good or checks.is_lost:
        return None
    if checks.divergences:
        acceptance = max(acceptance, _CAREFUL_ACCEPTANCE)
    return min(math.ceil(checks.thinning), _MOST_THINNING), acceptance


def _chains(
    target: Target, start: Peak, run: Run, thinning: int, acceptance: float, seed: int
) -> dict[str, xr.Dataset]:
    """nutpie's groups. The variable "x" has the draws."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    size = len(start.point)

    def standardized(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = target(start.point + start.factor @ x)
        return value, np.nan_to_num(gradient) @ start.factor

    model = from_pyfunc(
        size,
        lambda: standardized,
        lambda *seeds: lambda x: {"x": start.point + start.factor @ x},
        [np.dtype("float64")],
        [(size,)],
        ["x"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).uniform(-1, 1, size),
    )
    found = nutpie.sample(
        model,
        draws=thinning * run.length,
        tune=run.tune or _TUNE,
        chains=run.n_chains,
        # An integrator serves one thread at a time.
        cores=1,
        seed=seed,
        target_accept=acceptance,
        save_warmup=False,
        progress_bar=False,
        **compat.nutpie_low_rank(),
    )
    # nutpie catches Ctrl-C, and returns what it has.
    raise_if_pressed()
    return compat.groups_of(found)


def thinned(group: xr.Dataset, thinning: int) -> xr.Dataset:
    """A draw that is kept counts as divergent if any of those that it stands for was."""
    kept = group.thin(draw=thinning)
    if "diverging" in kept:
        diverging = group["diverging"].to_numpy().reshape(*kept["diverging"].shape, thinning)
        kept["diverging"] = kept["diverging"].copy(data=diverging.any(axis=2))
    return kept


def _judged(
    groups: dict[str, xr.Dataset], thinning: int, names: Sequence[str]
) -> tuple[np.ndarray, xr.Dataset, Convergence]:
    draws = groups["posterior"]["x"].to_numpy()[:, ::thinning]
    statistics = thinned(groups["sample_stats"], thinning)
    by_name = {name: draws[..., np.array(names) == name] for name in dict.fromkeys(names)}
    return draws, statistics, convergence(by_name, int(statistics["diverging"].sum()))


def sampled(
    target: Target, start: Peak, run: Run, names: Sequence[str], rng: np.random.Generator
) -> GlobalDraws:
    """`start` has a first guess of the scale, and `names` each entry's variable."""

    def attempt(thinning: int, acceptance: float) -> tuple[np.ndarray, xr.Dataset, Convergence]:
        groups = _chains(target, start, run, thinning, acceptance, int(rng.integers(2**31)))
        return _judged(groups, thinning, names)

    acceptance = run.target_accept(_ACCEPTANCE)
    draws, statistics, checks = attempt(1, acceptance)
    if again := second_run(checks, acceptance):
        draws, statistics, checks = attempt(*again)

    def values(points: np.ndarray) -> np.ndarray:
        return np.array([target(x)[0] for x in points])

    evidence = (math.nan, math.nan)
    if not checks.warnings:
        flat = draws.reshape(-1, len(names))
        evidence = bridge.from_draws(values, flat, checks.effective_size, rng)
    by_draw = {
        str(name): x.to_numpy()[: run.chains] for name, x in statistics.items() if x.ndim == 2
    }
    kept = draws[: run.chains].reshape(-1, len(names))
    return GlobalDraws(kept, checks.calibration("nuts", evidence), by_draw)

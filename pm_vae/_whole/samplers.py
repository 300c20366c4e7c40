"""The top rung: nutpie on the model as it is written, or PyMC's samplers where NUTS cannot go."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import pymc as pm
import xarray as xr

from pm_vae._base import compat, hashed
from pm_vae._marginal import nuts
from pm_vae._marginal.calibration import Calibration
from pm_vae._marginal.convergence import Convergence, convergence
from pm_vae._marginal.run import Run
from pm_vae._runners.interrupts import listening
from pm_vae._whole import evidence, holes
from pm_vae._whole.groups import Sampled, dataset

# nutpie's own aim.
_ACCEPTANCE = 0.8


@contextmanager
def _without_advice() -> Iterator[None]:
    """A run's faults are mended by the next one, or else told in our own warnings."""
    log = logging.getLogger("pymc")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            # PyMC's workers run no JAX.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
            yield
    finally:
        log.setLevel(level)


def _suits_nutpie(model: pm.Model, others: Mapping[str, object]) -> bool:
    is_plain = others.get("init", "auto") == "auto" and "initvals" not in others
    return is_plain and not model.discrete_value_vars


class _Samplers:
    """`others` are the arguments of ``pm.sample`` that only this rung reads."""

    def __init__(
        self, model: pm.Model, names: Sequence[str], run: Run, others: Mapping[str, object]
    ) -> None:
        self._model, self._names, self._run, self._others = model, names, run, dict(others)
        self._observed = holes.observed_part(model)
        chosen = self._others.pop("nuts_sampler", None) or "nutpie"
        self.name = (
            "pymc" if chosen == "nutpie" and not _suits_nutpie(model, others) else str(chosen)
        )
        self._rng = hashed.generator(run.seed, "samplers")
        self.is_interrupted = False

    def _call(self, draws: int, options: Mapping[str, object]) -> dict[str, xr.Dataset]:
        run, arguments = self._run, dict(self._others)
        if self.name == "nutpie":
            arguments |= compat.nutpie_arguments(options, run.n_cores)
        elif options:
            arguments["nuts"] = dict(options)
        if run.tune is not None:
            arguments["tune"] = run.tune
        idata = None
        try:
            with listening(), _without_advice():
                idata = pm.sample(
                    draws,
                    model=self._observed,
                    chains=run.n_chains,
                    cores=run.n_cores,
                    random_seed=int(self._rng.integers(2**31)),
                    var_names=self._names,
                    nuts_sampler=self.name,
                    compute_convergence_checks=False,
                    **arguments,
                )
        except KeyboardInterrupt:
            # PyMC returns the draws that it has by then.
            if idata is None or not idata["posterior"].sizes.get("draw"):
                raise
            self.is_interrupted = True
        groups = {k: x for k, x in compat.groups_of(idata).items() if not k.startswith("warmup_")}
        if self._observed is not self._model:
            groups["observed_data"] = dataset(self._model, holes.observations(self._model), ())
        return groups

    def groups(self, thinning: int, options: Mapping[str, object]) -> dict[str, xr.Dataset]:
        try:
            groups = self._call(thinning * self._run.length, options)
        except (ValueError, RuntimeError, NotImplementedError):
            if self.name != "nutpie":
                raise
            # PyMC takes a density without a gradient, and says why one is not finite at its start.
            self.name = "pymc"
            groups = self._call(thinning * self._run.length, self._run.nuts)
        for name in ("posterior", "sample_stats"):
            if self.is_interrupted:
                groups[name] = groups[name].sel(draw=groups["posterior"].dropna("draw")["draw"])
            else:
                groups[name] = nuts.thinned(groups[name], thinning)
        return groups

    def judged(self, groups: Mapping[str, xr.Dataset]) -> Convergence:
        draws = {rv.name: groups["posterior"][rv.name].to_numpy() for rv in self._model.free_RVs}
        return convergence(draws, int(np.sum(groups["sample_stats"].get("diverging", 0))))


def sample(
    model: pm.Model, names: Sequence[str], run: Run, others: Mapping[str, object], may_use_jax: bool
) -> Sampled:
    """A run that fails a check is followed by a longer or a more careful one."""
    samplers = _Samplers(model, names, run, others)
    with holes.naming_holes(model):
        groups = samplers.groups(1, run.nuts)
    if not samplers.is_interrupted:
        checks = samplers.judged(groups)
        if again := nuts.second_run(checks, run.target_accept(_ACCEPTANCE)):
            thinning, acceptance = again
            careful = {"target_accept": acceptance} if checks.divergences else {}
            groups = samplers.groups(thinning, {**run.nuts, **careful})
    method = "nutpie" if samplers.name == "nutpie" else "pymc"
    if samplers.is_interrupted:
        text = "Sampling was interrupted, so the chains are short, and have not been checked."
        return Sampled(groups, Calibration(method, [text]))
    checks, found = samplers.judged(groups), evidence.UNKNOWN
    if not checks.warnings:
        n_gradients = float(np.sum(groups["sample_stats"].get("n_steps", 0)))
        given = (groups["posterior"], checks.effective_size, n_gradients, run.seed, may_use_jax)
        # The draws are worth more than their marginal likelihood.
        with suppress(KeyboardInterrupt), listening():
            found = evidence.from_draws(model, *given)
    return Sampled(groups, checks.calibration(method, found))

"""Bidirectional Monte Carlo (Grosse and others 2015), on rows simulated from the fit.

The ladder's evidence is too low on average. Annealing back from the latents that made a row is too
high on average. So their difference bounds the ladder's error, a mode that it missed included.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pm_vae._anneal import annealing
from pm_vae._anneal.weights import log_mean_exp
from pm_vae._base.validate import quoted
from pm_vae._data.rows import Rows
from pm_vae._problem.chunks import Chunk, Chunker
from pm_vae._problem.unconstrained import unconstrained
from pm_vae._results import climbing
from pm_vae._results.ancestral import Ancestral
from pm_vae._results.climbing import Climber
from pm_vae._results.forward import Forward
from pm_vae._variational.fit import Fit


class Sandwich(NamedTuple):
    """Bounds on each simulated row's log evidence, which hold on average."""

    lower: np.ndarray
    upper: np.ndarray

    @property
    def width(self) -> float:
        return float(np.mean(self.upper - self.lower))

    @property
    def error(self) -> float:
        return float(np.std(self.upper - self.lower) / math.sqrt(len(self.lower)))


def _obstacle(fit: Fit) -> str | None:
    """Why draws from the model would not be exact draws of its joint density."""
    structure = fit.structure
    if not climbing.can_climb(fit):
        return "its rows have nothing to anneal"
    if fit.program.shaped:
        return "a series is annealed in the noise of its q, which simulated states do not give"
    names = [x.name for x in structure.potentials if x.per_row]
    names += [x.label for x in structure.locals if x.truncated or x.completes]
    inputs = [item.variable for item in structure.inputs]
    names += [x.name for x in structure.observed if x.per_row and x.observed not in inputs]
    return f"no exact rows can be drawn for {quoted(names)}" if names else None


def _simulated(forward: Forward, chunker: Chunker, chunk: Chunk) -> tuple[Chunk, np.ndarray]:
    """The rows with new observations, in the same cells, and the latents that made those."""
    structure, ancestral = forward.structure, Ancestral(forward, [])
    at = ancestral(len(chunk), chunk.unfilled, forward.global_values(0)).at
    batch = dict(chunk.unfilled)
    for item in batch:
        for site in structure.observers(item):
            batch[item] = np.where(np.isnan(batch[item]), np.nan, at.value(site.value))
    for site, how in ancestral.reading.items():
        (item,) = structure.inputs_of([site.observed])
        new, old = (x[item].reshape(len(chunk), -1).sum(axis=1) for x in (batch, chunk.unfilled))
        if how == "total" and not np.array_equal(new, old):
            raise ValueError(f"{site.name!r} reads its own total")
    if ancestral.stale:
        raise ValueError(f"{quoted(ancestral.stale)} reads observations that come after it")
    latents = at([unconstrained(site, site.value) for site in structure.continuous_locals])
    points = np.concatenate([x.reshape(len(chunk), -1) for x in latents], axis=1)
    return chunker.part_of(replace(chunk, unfilled=batch), np.arange(len(chunk))), points


def sandwich(fit: Fit, rows: Rows, seed: int) -> Sandwich | str:
    """For as many rows, with their covariates and one global draw; or else why there is none."""
    if why := _obstacle(fit):
        return why
    climber, forward, parts = Climber(fit, rows.missing, seed), Forward(fit, seed), []
    chunker, effort = (
        Chunker(fit.structure, fit.program.scaling, climber.kernel.n_rows),
        climber.effort,
    )
    for given in chunker(rows, seed):
        try:
            chunk, truth = _simulated(forward, chunker, given)
        except ValueError as error:
            return str(error).rstrip(".")
        climb = climber.of_chunk(chunk, np.arange(len(chunk)), np.zeros(1, int))
        upper, lengths = np.empty(len(chunk)), np.maximum(climb.found.n_steps, effort.steps)
        for n_steps in np.unique(lengths):
            some = climb.select(np.flatnonzero(lengths == n_steps))
            points = np.repeat(truth[some.rows, None], effort.chains, axis=1)
            with np.errstate(all="ignore"):
                back = annealing.annealed_back(
                    some.densities, some.found.q, some.angles, points, n_steps
                )
            upper[some.rows] = -log_mean_exp(back)
        parts.append((climb.found.estimate.log_integral, upper))
    return Sandwich(*np.concatenate(parts, axis=1))

"""The stages of a call that trains: its checkpoint, where it starts, and its steps."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.theme import Theme

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._api.request import Callback, Request
from pm_vae._base import hashed
from pm_vae._problem.problem import train_rows
from pm_vae._problem.read import read_problem
from pm_vae._results import bounds, evidence
from pm_vae._runners.base import Runner
from pm_vae._runners.choose import make_runner
from pm_vae._saving import restore
from pm_vae._saving.checkpoint import Checkpoint, opened
from pm_vae._variational import warm
from pm_vae._variational.begin import Draft, begun
from pm_vae._variational.defaults import settled
from pm_vae._variational.fit import Fit
from pm_vae._variational.origin import Origin
from pm_vae._variational.settings import Options
from pm_vae._variational.train import Stretch, Watchers, plan, rest_of, train
from pm_vae.models._redeclare import as_in_earlier_fit, as_saved


def _runner(options: Options) -> Runner:
    return make_runner(options.backend or "jax", options.dtype, options.devices)


@contextmanager
def checkpoint_at(
    path: str | os.PathLike[str] | None, options: Options
) -> Iterator[Checkpoint | None]:
    if path is None:
        yield None
    else:
        with opened(Path(path), _runner(options)) as checkpoint:
            yield checkpoint


def _seeded(options: Options, runner: Runner) -> Options:
    """All processes take the first one's seed, since each draws its own where none is given."""
    seed = hashed.seed_from(None) if options.seed is None else options.seed
    return replace(options, seed=int(runner.agreed(np.array([seed], "uint64"))[0]))


def _redeclared(request: Request) -> Request:
    if request.earlier is None:
        return request
    model, data = as_in_earlier_fit(request.source.model, request.source.data, request.earlier)
    return replace(request, source=replace(request.source, model=model, data=data))


def drafted(request: Request, options: Options) -> Draft:
    """Read the model and its rows, and settle all that the options leave open."""
    runner, earlier = _runner(options), request.earlier
    options = _seeded(options, runner)
    assert options.seed is not None
    source, choices = _redeclared(request).sorted_out({})
    problem = read_problem(source, options.seed, runner, earlier.problem if earlier else None)
    if earlier and options.global_guide is None:
        options = replace(options, global_guide=warm.global_guide_from(earlier, problem.structure))
    rows = problem.train_rows("be fitted")
    settings, n_steps = settled(options, problem.model, problem.structure, rows, runner)
    origin = Origin.of(problem, request.start)
    return Draft(problem, choices, settings, origin, runner, n_steps, earlier)


def _resumed(request: Request, options: Options, checkpoint: Checkpoint) -> Fit:
    """An option that the call leaves out comes from the checkpoint."""
    saved = checkpoint.saved
    assert saved is not None
    options = options.completed_by(saved.settings)
    if options.n is None and options.epochs is None and saved.course is None:
        options = replace(options, n=saved.cycle.stop)
    request = _redeclared(request)
    model, data = as_saved(
        request.source.model, request.source.data, saved.origin.recipe, saved.coords
    )
    request = replace(request, source=replace(request.source, model=model, data=data))
    source, choices = request.sorted_out(saved.guides)
    if source.validation is None:
        source = replace(source, validation=options.validation_fraction)
    fit, n_steps = restore.resumed(source, choices, options, _runner(options), saved)
    checkpoint.require_same_fit(fit, request.start, n_steps)
    return fit


def drafted_or_resumed(
    request: Request, options: Options, checkpoint: Checkpoint | None
) -> Draft | Fit:
    if checkpoint and checkpoint.saved:
        return _resumed(request, options, checkpoint)
    return drafted(request, options)


def planned(start: Draft | Fit) -> tuple[Fit, Stretch]:
    """A new fit with all its steps before it, or a resumed one with the rest of them."""
    if isinstance(start, Fit):
        return start, rest_of(start)
    fit = begun(start)
    return fit, plan(fit, start.n_steps, is_fresh=start.earlier is None)


def continued(
    earlier: Fit, request: Request, options: Options, checkpoint: Checkpoint | None
) -> tuple[Fit, Stretch]:
    """A copy of a fit with a further run before it, as a second call of ``pm.fit`` asks for."""
    options = options.completed_by(earlier.settings)
    rows = train_rows(earlier.split, "train on")
    settings, n_steps = settled(options, earlier.model, earlier.structure, rows, earlier.runner)
    fit = earlier.continued(settings)
    if not (checkpoint and checkpoint.saved):
        return fit, plan(fit, n_steps)
    stop = None if n_steps is None else earlier.state.step + n_steps
    checkpoint.require_same_fit(fit, request.start, stop)
    restore.put_progress(fit, checkpoint.saved)
    return planned(fit)


def run(
    approx: AmortizedApproximation,
    stretch: Stretch,
    checkpoint: Checkpoint | None,
    callbacks: Sequence[Callback],
    progressbar: bool,
    theme: Theme | None = None,
) -> bool:
    """Take the steps. The result says whether they came to an end without a Ctrl-C."""
    scores = (bounds.validation_score, evidence.held_out_score)
    watchers = Watchers(approx, *scores, callbacks, checkpoint, progressbar, theme)
    return train(fit_of(approx), stretch, watchers)

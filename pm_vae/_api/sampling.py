"""One call of `sample`: the climb from rung to rung, and the container of whichever answers."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pm_vae._api import rungs, training
from pm_vae._api.approximation import AmortizedApproximation
from pm_vae._api.request import Request, callbacks_of, options_of, request_of, with_run
from pm_vae._base.validate import warn
from pm_vae._integrate import lattice
from pm_vae._marginal.method import Outcome, obstacle, require_within_limits
from pm_vae._marginal.modes import STARTS
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.run import Run
from pm_vae._model.refusals import Mistake, Refusal
from pm_vae._problem.layout import Layout
from pm_vae._problem.problem import Problem
from pm_vae._results import container
from pm_vae._results import whole as whole_results
from pm_vae._results.container import Contents
from pm_vae._results.diagnosis import findings
from pm_vae._results.pointwise import require_observed
from pm_vae._runners.base import Uncompilable
from pm_vae._runners.interrupts import listening
from pm_vae._variational.begin import Draft
from pm_vae._variational.fit import Fit
from pm_vae._variational.settings import Options
from pm_vae._whole.groups import Sampled, dataset
from pm_vae._whole.ladder import Whole

# Enough steps to bring many global values near their mass, where the marginal method takes over.
_STEPS_TO_THE_MASS = 2000
# Options of `fit` that mean something only in training, and so ask for it.
_OF_TRAINING = (
    *("n", "epochs", "obj_n_mc", "obj_optimizer", "total_grad_norm_constraint", "patience"),
    *("more_obj_params", "more_replacements", "callbacks", "checkpoint", "devices"),
)


def resolved(arguments: Mapping[str, Any]) -> tuple[Request, Options]:
    """The arguments of `fit`, sorted as it sorts them."""

    def taken_by(function: Callable[..., object]) -> dict[str, Any]:
        names = inspect.signature(function).parameters
        return {name: x for name, x in arguments.items() if name in names}

    request = request_of(**taken_by(request_of))
    request = replace(request, source=replace(request.source, lists_counts=True))
    more = (arguments.get(name) for name in ("more_obj_params", "more_replacements"))
    options = with_run(options_of(**taken_by(options_of)), **taken_by(with_run))
    return request.with_more(*more), options


def _with_needed_steps(draft: Draft) -> Draft | None:
    """The draft with the training that the marginal method needs, or None if it needs none."""
    if draft.problem.structure.has_network:
        return draft
    has_many_values = Layout.of(draft.problem).size > STARTS.most_values
    if has_many_values or draft.earlier or draft.settings.freeze:
        return replace(draft, n_steps=_STEPS_TO_THE_MASS)
    return None


def _hand_over(error: BaseException, approx: AmortizedApproximation) -> None:
    """Put the finished stages on the exception, with a note of how to go on from them."""
    if approx.calibration is None:
        held, call = f"the fit after step {len(approx.hist):,}", "approx.calibrate().sample()"
    elif approx.calibration.warnings:
        held, call = "a calibrated fit with warnings", "print(approx.calibration)"
    else:
        held, call = "the calibrated fit", "approx.sample()"
    vars(error)["approx"] = approx
    with suppress(AttributeError):  # a frozen exception
        error.add_note(
            f"pv.sample stopped before it had draws. This exception's `approx` holds {held}. In a "
            f"notebook, run `import sys; approx = sys.last_value.approx`, and then `{call}`."
        )


@dataclass(eq=False)
class Sampling:
    request: Request
    options: Options
    # The other arguments of `fit`, as they were given.
    arguments: Mapping[str, Any]
    run: Run
    contents: Contents
    progress: Callable[[], Progress]
    is_shown: bool
    # None if the posterior is not that of the model alone, as with `data=`.
    whole: Whole | None
    # What has been read, and the last fit, which an exception hands over.
    start: Draft | Fit | None = None
    fit: Fit | None = None

    @property
    def _can_climb(self) -> bool:
        return self.whole is not None and self.whole.is_ready

    def _finds_estimates(self, must_be_exact: bool) -> bool:
        """Whether the higher rungs can take the model, once they have found any point estimates."""
        if self.whole is None or self.options.freeze or self.request.earlier:
            return self._can_climb
        return self.whole.finds_estimates(must_be_exact)

    def _is_better_whole(self, problem: Problem) -> bool:
        if self.whole is None:
            return False
        if self.whole.is_ready:
            return self.whole.goes_first(problem)
        has_many_variables = Layout.of(problem).n_variables > STARTS.most_values
        return has_many_variables and self._finds_estimates(must_be_exact=True)

    def _require_possible(self, problem: Problem) -> None:
        """Raise now what a later stage of the lowest rung would raise."""
        assert problem.split is not None
        container.require_drawable(problem.structure, problem.split.given, self.contents)
        if not (self.whole and problem.structure.has_network):
            require_within_limits(problem, self.run.wanted)

    def _trained(self, start: Draft | Fit, file: training.Checkpoint | None) -> Draft | Fit:
        if isinstance(start, Draft) and self.arguments.keys().isdisjoint(_OF_TRAINING):
            if (to_train := _with_needed_steps(start)) is None:
                return start
            start = to_train
        self.fit, stretch = training.planned(start)
        approx, callbacks = (
            AmortizedApproximation(self.fit),
            callbacks_of(self.arguments.get("callbacks")),
        )
        if not training.run(approx, stretch, file, callbacks, self.is_shown):
            raise KeyboardInterrupt
        if self.fit.structure.has_network and not findings.has_converged(self.fit):
            warn(
                f"The network had not converged after {self.fit.state.step:,} steps, and its "
                "weights are held as they were then, so the posterior may be wrong. Pass a larger "
                "n, or standardize the data."
            )
        return self.fit

    def _is_ready_for_rows(self) -> bool:
        """Read the model, and train it if need be. False leaves it to the higher rungs."""
        with training.checkpoint_at(self.arguments.get("checkpoint"), self.options) as file:
            try:
                self.start = training.drafted_or_resumed(self.request, self.options, file)
                if self._is_better_whole(self.start.problem):
                    return False
                self._require_possible(self.start.problem)
                self.start = self._trained(self.start, file)
            except (Refusal, Uncompilable) as error:
                if isinstance(error, Mistake) or not self._finds_estimates(must_be_exact=False):
                    raise
                return False
        return True

    def _leaves_groups_out(self, whole: Whole) -> bool:
        """Whether a higher rung's draws get the log-likelihood of groups, by a lattice."""
        if self.contents.unit != "group" or self.start is None or whole.parameters:
            return False
        structure = self.start.problem.structure
        return bool(structure.locals) and not lattice.obstacle(structure)

    def _sampled(self, whole: Whole) -> Sampled:
        if self.contents.unit and not self._leaves_groups_out(whole):
            require_observed(whole.model.observed_RVs)
        return whole.sample()

    def _climb(self) -> Sampled | Outcome:
        whole, outcome = self.whole, Outcome(None)
        if whole and self.contents.unit == "observation":
            require_observed(whole.model.observed_RVs)
        needs_rows = self.contents.unit == "group" or self.arguments.keys() & _OF_TRAINING
        if whole and self._can_climb and not needs_rows and whole.answers_unread():
            return whole.sample()
        if self._is_ready_for_rows():
            assert self.start is not None
            if whole and self.fit and obstacle(self.fit.problem, Layout.of(self.fit.problem)):
                return rungs.given_the_weights(self._sampled(whole), self.fit)
            fit, outcome = rungs.by_rows(self.start, self.run, self.progress, whole)
            self.fit = fit or self.fit
            if outcome.is_interrupted:
                raise KeyboardInterrupt
            if fit:
                return outcome
        assert whole is not None
        return rungs.with_warnings(self._sampled(whole), outcome)

    def _groups_of_rows(self, outcome: Outcome) -> dict[str, xr.Dataset]:
        fit, run = self.fit, self.run
        assert (
            fit is not None and outcome.posterior is not None and fit.program.posterior is not None
        )
        seed, extra = fit.seed(None), {}
        if fit.state.step:
            extra["elbo_trace"] = AmortizedApproximation(fit).elbo_trace
        if statistics := outcome.posterior.statistics:
            kept = np.sort(fit.program.posterior.positions(run.chains * run.draws, seed))
            by_draw = {k: x.ravel()[kept].reshape(run.chains, -1) for k, x in statistics.items()}
            extra["sample_stats"] = dataset(fit.model, by_draw)
        # A group's log-likelihood comes later, so that a Ctrl-C during it loses no draws.
        contents = (
            replace(self.contents, unit=None) if self.contents.unit == "group" else self.contents
        )
        return container.groups(fit, fit.rows(None), contents, seed) | extra

    def _groups_of_whole(self, sampled: Sampled) -> dict[str, xr.Dataset]:
        assert self.whole is not None
        for message in sampled.calibration.warnings:
            warn(message)
        sampled, unit = whole_results.as_asked(sampled, self.run), self.contents.unit
        weights = self.whole.estimates.weights if self.whole.estimates else {}
        checks = container.checks(
            sampled.calibration, self.whole.model, self.whole.parameters, weights
        )
        groups = sampled.groups | {"calibration": checks}
        if self._leaves_groups_out(self.whole):
            assert self.start is not None
            self.fit = rungs.as_fit(sampled, self.start)
        elif unit:
            self.fit = None
            found = whole_results.log_likelihood(self.whole.model, sampled)
            groups["log_likelihood"] = found
        if self.contents.names is not None:
            groups["posterior"] = groups["posterior"][list(self.contents.names)]
        return groups

    def _log_likelihood_of_groups(self, fit: Fit) -> dict[str, xr.Dataset]:
        """The fit's seed gives the same global draws again."""
        try:
            with listening():
                found = container.groups(
                    fit, fit.rows(None), replace(self.contents, names=[]), fit.seed(None)
                )
                return {"log_likelihood": found["log_likelihood"]}
        except KeyboardInterrupt:
            warn(
                "pv.sample was interrupted while it computed the log-likelihood. The draws are "
                "complete, but az.loo needs another run."
            )
            return {}

    def groups(self) -> dict[str, xr.Dataset]:
        try:
            with listening():
                found = self._climb()
                if isinstance(found, Sampled):
                    groups = self._groups_of_whole(found)
                else:
                    groups = self._groups_of_rows(found)
        except BaseException as error:
            # An exception from training has brought its own.
            approx = vars(error).get("approx") or (self.fit and AmortizedApproximation(self.fit))
            if approx:
                _hand_over(error, approx)
            raise
        if self.contents.unit == "group" and self.fit:
            groups |= self._log_likelihood_of_groups(self.fit)
        return groups

"""One fit: what is fixed, what it has learned, its rows, and what has been compiled for it."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pymc as pm
import pytensor
from numpy.typing import ArrayLike
from pytensor.compile import SharedVariable

from pm_vae._base import hashed
from pm_vae._base.cache import Cache
from pm_vae._base.types import Seed
from pm_vae._data.rows import Rows, Split
from pm_vae._graph.precision import Precision
from pm_vae._integrate.solutions import RowModes, Solutions
from pm_vae._marginal.calibration import Calibration
from pm_vae._model.structure import Input, Structure
from pm_vae._problem.new_rows import new_rows, require_twins
from pm_vae._problem.problem import Problem
from pm_vae._q.program import Program
from pm_vae._runners.base import Runner
from pm_vae._runners.choose import make_runner
from pm_vae._variational.history import History
from pm_vae._variational.origin import Origin
from pm_vae._variational.schedule import Cycle
from pm_vae._variational.settings import Settings
from pm_vae._variational.snapshot import Snapshot, snapshot_of
from pm_vae._variational.state import Course, EarlyStopping, Recovery, TrainState

T = TypeVar("T")


@dataclass(eq=False)
class Fit:
    model: pm.Model
    program: Program
    settings: Settings
    origin: Origin
    # A loaded fit may lack its rows.
    split: Split | None
    runner: Runner

    # Training replaces these five, and adds to the history.
    state: TrainState
    cycle: Cycle = field(default_factory=lambda: Cycle(0, 0))
    stopping: EarlyStopping = field(default_factory=EarlyStopping)
    # Only a fit that finds its own length has a course.
    course: Course | None = None
    recovery: Recovery = field(default_factory=Recovery)
    history: History = field(default_factory=lambda: History({}, {}))

    # A calibrated fit has its checks, and until it is saved its training rows' Gaussians.
    calibration: Calibration | None = None
    solutions: Solutions | None = None
    row_modes: RowModes | None = None

    # For a fit of series at another length, the one that holds the training rows.
    trained: "Fit | None" = None

    snapshot: Snapshot = field(default_factory=dict)
    # Shared variables that users hold, each under the function that gives its value.
    mirrors: dict[Callable[["Fit"], np.ndarray], SharedVariable] = field(default_factory=dict)
    # What is built once for the program, and once for the program with these settings.
    compiled: Cache = field(default_factory=Cache)
    compiled_for_training: Cache = field(default_factory=Cache)
    _of_state: tuple[TrainState, Cache] | None = None

    def __post_init__(self) -> None:
        self.snapshot = self.snapshot or snapshot_of(self.model)

    @property
    def structure(self) -> Structure:
        return self.program.structure

    @property
    def n_train(self) -> int:
        return self.origin.n_train

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.n_train / self.settings.batch_size)

    @property
    def skipped(self) -> np.ndarray:
        """The steps that were not finite, but for those in runs that were undone."""
        steps = self.history.skipped
        for start, stop in self.recovery.undone:
            steps = steps[(steps < start) | (steps >= stop)]
        return steps

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return {p.name: np.asarray(self.state.weights[p.name]) for p in self.program.parameters}

    @property
    def problem(self) -> Problem:
        """The fit's problem, which starts where the fit stands."""
        program, weights = self.program, self.weights
        problem = Problem(
            self.model,
            program.structure,
            self.split,
            self.n_train,
            program.masked,
            examples={},
            scaling=program.scaling,
            weights={p.name: weights[p.name] for p in program.structure.parameters},
            frozen=program.frozen.keys(),
        )
        means = {site.name: weights[x.mean.name] for site, x in program.gaussians.items()}
        return problem.moved_to(means, {})

    def of_state(self, key: Hashable, make: Callable[[], T]) -> T:
        """What follows from the present weights. It is made once, until they change."""
        if self._of_state is None or self._of_state[0] is not self.state:
            self._of_state = (self.state, Cache())
        return self._of_state[1](key, make)

    def weights_for(self, runner: Runner) -> list[ArrayLike]:
        """The weights as that runner's kernels take them, in the order of the parameters."""
        return self.of_state(runner.dtype, lambda: runner.place(list(self.weights.values())))

    def seed(self, random_seed: Seed) -> int:
        return self.settings.seed if random_seed is None else hashed.seed_from(random_seed)

    def rows(
        self, data: object, needed: Sequence[Input] | None = None, will_widen: bool = False
    ) -> Rows:
        """`data` as checked rows. None means all the rows that the fit was given."""
        if isinstance(data, Rows):
            return data
        if data is not None:
            rows = new_rows(self.structure, data, needed, will_widen and self.program.is_any_length)
            if not will_widen:
                require_twins(self.structure, rows)
            return rows
        if self.split is None:
            raise ValueError(
                "This fit was loaded without its training data. Pass data= here or to pv.load."
            )
        self.split.require_unchanged()
        return self.split.given

    def continued(self, settings: Settings) -> "Fit":
        """A copy to train on, which leaves this fit as it is."""
        fit = replace(self, history=History(self.history.statistics, self.history.validation))
        if settings != self.settings:
            fit.settings, fit.compiled_for_training = settings, Cache()
        if settings.optimizer is not self.settings.optimizer:
            fit.forget_optimizer()
        return fit

    def forget_optimizer(self) -> None:
        self.state = replace(self.state, optimizer={})
        if (best := self.stopping.best) is not None:
            self.stopping = replace(self.stopping, best=replace(best, optimizer={}))
        self.recovery = replace(self.recovery, good=None)

    def mirror(self, compute: Callable[["Fit"], np.ndarray]) -> SharedVariable:
        """A shared variable that follows the training."""
        if compute not in self.mirrors:
            self.mirrors[compute] = pytensor.shared(compute(self), name=compute.__name__)
        return self.mirrors[compute]

    def update_mirrors(self) -> None:
        for compute, shared in self.mirrors.items():
            shared.set_value(compute(self))

    def update_model(self) -> None:
        weights = self.weights
        for p in self.program.parameters:
            if not p.internal:
                p.origin.set_value(np.array(weights[p.name], p.origin.dtype), borrow=True)

    def __getstate__(self) -> tuple[dict[str, object], Precision]:
        # Devices, and the arrays on them, belong to one process.
        portable: dict[str, object] = {
            "runner": None,
            "state": self.state.on_host(),
            "_of_state": None,
        }
        portable["recovery"] = replace(self.recovery, good=None)
        return vars(self) | portable, self.runner.precision

    def __setstate__(self, state: tuple[dict[str, object], Precision]) -> None:
        vars(self).update(state[0])
        self.runner = make_runner(self.settings.backend, None, None).at(state[1])

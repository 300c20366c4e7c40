"""One fit: what is fixed, what it has learned, its rows, and what has been compiled for it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile import SharedVariable

from pm_vae._base import hashed
from pm_vae._data.binding import bind_new
from pm_vae._data.checks import check
from pm_vae._data.extent import Extent
from pm_vae._data.rows import Rows, Split
from pm_vae._marginal.calibration import Calibration
from pm_vae._model.structure import Input, Structure
from pm_vae._model.twins import completable
from pm_vae._q.program import Program
from pm_vae._runners.base import Runner
from pm_vae._runners.choose import make_runner
from pm_vae._variational.history import History
from pm_vae._variational.optimizer import Cycle
from pm_vae._variational.settings import Settings
from pm_vae._variational.state import EarlyStopping, TrainState
from pm_vae._variational.trainer import Trainer

T = TypeVar("T")
# None where there are no validation rows.
Fingerprint = int | Literal["unknown"] | None


class TrainProbe(NamedTuple):
    """A digest of each term's values on some of the training rows."""

    n_rows: int
    digests: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Origin:
    """What a fit was made from, as far as its file must tell."""

    n_train: int
    # How a builder made the model.
    recipe: dict[str, Any] | None
    # Digests of `start=`, and of the model's own initial values. Unknown for format 1.
    start: Mapping[str, np.ndarray] | None
    initial: Mapping[str, np.ndarray] | None
    # By input. Format 1 has none.
    extents: Mapping[str, Extent]
    # What a file said of the rows. These stand in for the rows that were not passed again.
    train_fingerprint: int | None = None
    validation_fingerprint: Fingerprint = None
    train_probe: TrainProbe | None = None


@dataclass(eq=False)
class Fit:
    model: pm.Model
    program: Program
    settings: Settings
    origin: Origin
    # A loaded fit may lack its rows.
    split: Split | None
    runner: Runner

    # Training replaces these three, and adds to the history.
    state: TrainState
    cycle: Cycle = field(default_factory=lambda: Cycle(0, 0))
    stopping: EarlyStopping = field(default_factory=EarlyStopping)
    history: History = field(default_factory=lambda: History({}, {}))

    calibration: Calibration | None = None
    # What the model's containers held when the fit was made.
    held: dict[str, np.ndarray] = field(default_factory=dict)
    # Shared variables that users hold, each under the function that gives its value.
    mirrors: dict[Callable[["Fit"], np.ndarray], SharedVariable] = field(default_factory=dict)
    _kernels: dict[Hashable, Any] = field(default_factory=dict)
    _trainer: Trainer | None = None
    _placed: tuple[TrainState, dict[np.dtype, list[Any]]] | None = None

    def __post_init__(self) -> None:
        self.held = self.held or self._contents()

    def _contents(self) -> dict[str, np.ndarray]:
        containers = (x for x in self.model.data_vars if isinstance(x, SharedVariable))
        return {x.name: x.get_value(borrow=True) for x in containers}

    def replaced_data(self) -> list[str]:
        now = self._contents()
        return [
            name
            for name, old in self.held.items()
            if not (now[name] is old or np.array_equal(now[name], old, equal_nan=True))
        ]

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
    def weights(self) -> dict[str, np.ndarray]:
        return {p.name: np.asarray(self.state.weights[p.name]) for p in self.program.parameters}

    @property
    def placed_weights(self) -> list[Any]:
        """The weights as kernels take them, in the order of the program's parameters."""
        return self.weights_for(self.runner)

    def weights_for(self, runner: Runner) -> list[Any]:
        if self._placed is None or self._placed[0] is not self.state:
            self._placed = (self.state, {})
        placed = self._placed[1]
        if runner.dtype not in placed:
            placed[runner.dtype] = runner.place(list(self.weights.values()))
        return placed[runner.dtype]

    def compiled(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build something once for this program."""
        if key not in self._kernels:
            self._kernels[key] = build()
        return self._kernels[key]

    def train_rows(self, purpose: str) -> Rows:
        if self.split is None:
            raise ValueError(
                f"This fit was loaded without its training data, so it cannot {purpose}. Pass that "
                "data to pv.load as data=."
            )
        self.split.require_unchanged()
        return self.split.train

    def forget_calibration(self) -> None:
        """Its q stays, as the Gaussian with the posterior's moments."""
        self.program = replace(self.program, form=replace(self.program.form, draws=None))
        self.calibration, self._kernels, self._trainer = None, {}, None

    def trainer(self) -> Trainer:
        rows = self.train_rows("train on")
        if lacking := self.settings.lacking:
            raise ValueError(
                f"The fit's {' and '.join(lacking)} held Python code, which a file cannot. Pass "
                "the same again to pv.load."
            )
        if self._trainer is None:
            self._trainer = Trainer(
                self.program, self.settings, self.runner, rows, list(self.state.weights)
            )
        return self._trainer

    def require_rows(self) -> None:
        """For what is asked of each row, which a model that was fitted whole does not have."""
        structure = self.structure
        if not any(term.per_row for term in (*structure.observed, *structure.potentials)):
            why = (
                f"was fitted whole, since {x}" if (x := structure.whole_because) else "has no rows"
            )
            raise ValueError(f"The model {why}. Use approx.sample(), with PyMC's own functions.")

    def seed(self, random_seed: Any) -> int:
        return self.settings.seed if random_seed is None else hashed.seed_from(random_seed)

    def require_twins(self, rows: Rows) -> None:
        for item in completable(self.structure, rows.missing):
            raise ValueError(
                f"{item.name!r} is missing in some of these rows, but never was in training, and "
                "other variables depend on it. Fill it in here, for example from approx.impute."
            )

    def rows(
        self, data: Any, needed: Sequence[Input] | None = None, will_widen: bool = False
    ) -> Rows:
        """`data`, checked. None means all the rows that the fit was given."""
        if isinstance(data, Rows):
            return data
        structure = self.structure
        if data is not None:
            self.require_rows()
            dataset = bind_new(structure, data, structure.fit_inputs if needed is None else needed)
            rows = Rows(dataset, check(structure, dataset, dataset.chunks()))
            if not will_widen:
                self.require_twins(rows)
            return rows
        if self.split is None:
            raise ValueError(
                "This fit was loaded without its training data. Pass data= here or to pv.load."
            )
        self.split.require_unchanged()
        return self.split.given

    def was_given(self, rows: Rows) -> bool:
        """Whether these are the fit's own rows, and not new ones."""
        return self.split is not None and rows is self.split.given

    def continued(self, settings: Settings) -> "Fit":
        """A copy to train on, which leaves this fit as it is."""
        fit = replace(self, history=History(self.history.statistics, self.history.validation))
        if settings != self.settings:
            fit.settings, fit._trainer = settings, None
        if settings.optimizer is not self.settings.optimizer:
            fit.forget_optimizer()
        return fit

    def forget_optimizer(self) -> None:
        self.state = replace(self.state, optimizer={})
        if (best := self.stopping.best) is not None:
            self.stopping = replace(self.stopping, best=replace(best, optimizer={}))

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

    def __getstate__(self) -> dict[str, Any]:
        # Compiled code and devices belong to one process.
        portable: dict[str, Any] = {
            "_kernels": {},
            "_trainer": None,
            "_placed": None,
            "runner": self.runner.precision,
        }
        return vars(self) | portable | {"state": self.state.on_host()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.runner = make_runner(self.settings.backend, None, None).at(state["runner"])

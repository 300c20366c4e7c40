"""One fit with all that it needs to train on and to answer questions."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pm_vae._fitting.source import Source
from pm_vae._fitting.split import Split
from pm_vae._model.parameters import Parameter
from pm_vae._results import bounds
from pm_vae._results.evaluator import Evaluator
from pm_vae._results.fitted import Fitted
from pm_vae._training.optimizer import Cycle
from pm_vae._training.record import Position, Record
from pm_vae._training.settings import Settings
from pm_vae._training.supervise import Watchers, supervise
from pm_vae._training.trainer import NonFiniteError, Trainer


@dataclass
class Run:
    source: Source
    settings: Settings
    evaluator: Evaluator
    record: Record
    n_train: int
    # A loaded fit may lack its rows. It then keeps their fingerprint.
    split: Split | None
    saved_fingerprint: int | None = None
    # Options of a loaded fit that were Python functions, and have not been given again.
    lacking: tuple[str, ...] = ()
    _trainer: Trainer | None = None
    _fitted: tuple[Position, Fitted] | None = None

    @property
    def parameters(self) -> list[Parameter]:
        return list(self.source.structure.parameters)

    @property
    def weights(self) -> dict[Parameter, np.ndarray]:
        return {p: np.asarray(x) for p, x in zip(self.parameters, self.record.position.state)}

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.n_train / self.settings.batch_size)

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None or self._fitted[0] is not self.record.position:
            weights = self.evaluator.runner.place(list(self.weights.values()))
            rows = self.split.given if self.split else None
            fitted = Fitted(self.evaluator, self.settings, weights, rows, self.n_train)
            self._fitted = (self.record.position, fitted)
        return self._fitted[1]

    @property
    def trainer(self) -> Trainer:
        if self.split is None:
            raise ValueError(
                "This fit was loaded without its training data, so it cannot train on. Pass that "
                "data to pv.load as data=."
            )
        if self.lacking:
            raise ValueError(
                f"The fit's {' and '.join(self.lacking)} held Python functions, which a file "
                "cannot. Pass the same again to pv.load."
            )
        if self._trainer is None:
            evaluator, rows = self.evaluator, self.split.train
            self._trainer = Trainer(
                evaluator.program, self.settings, evaluator.runner, rows.dataset, rows.missing
            )
        return self._trainer

    def continued(self, settings: Settings) -> "Run":
        """A copy to train on, which leaves this run as it is."""
        record = copy.copy(self.record)
        record.validation = dict(record.validation)
        if settings.optimizer is not self.settings.optimizer:
            record.position = Position(record.step, list(self.weights.values()))
            record.best = None
        trainer = self._trainer if settings == self.settings else None
        return replace(self, settings=settings, record=record, _trainer=trainer, _fitted=None)

    def plan(self, n: int) -> int:
        """Set the rate's schedule for `n` more steps, and return the step at which they end."""
        record = self.record
        stop = record.step + n
        if record.stopped_early or stop > record.cycle.stop:
            # A few more steps at the full rate would undo more than they could mend.
            peak = min(1.0, n / max(record.step, 1))
            record.cycle = Cycle(record.step, stop, peak)
        record.stopped_early = False
        return stop

    def _validator(self) -> Callable[[], float] | None:
        rows = self.split.validation if self.split else None
        if rows is None:
            return None
        # Enough draws in all that the noise of the score is small beside the spread of the rows.
        n_draws = 1 if len(rows) >= 5000 else 10

        def validate() -> float:
            terms = bounds.elbo(self.fitted, rows, n_draws, self.settings.seed, None, None)
            return float(terms["elbo"].to_numpy().mean())

        return validate

    def train(self, stop: int, watchers: Watchers) -> None:
        watchers = replace(watchers, validate=self._validator(), patience=self.settings.patience)
        try:
            supervise(self.trainer, self.record, stop, watchers)
        except NonFiniteError as error:
            error.approx = watchers.approx
            raise
        self.update_model()

    def update_model(self) -> None:
        for parameter, value in self.weights.items():
            if not parameter.internal:
                parameter.origin.set_value(np.array(value, parameter.origin.dtype), borrow=True)

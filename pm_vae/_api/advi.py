"""The adapter by which ``pm.fit`` trains as `fit` does."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pymc as pm
from pymc.variational.inference import Inference
from pytensor.graph.basic import Variable
from rich.theme import Theme

from pm_vae._api import training
from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._api.request import (
    BACKEND,
    BATCH_SIZE,
    Callback,
    Devices,
    Freeze,
    Start,
    callbacks_of,
    options_of,
    request_of,
    with_run,
)
from pm_vae._base import hashed
from pm_vae._base.compat import double_precision
from pm_vae._base.types import DataLike, Named, Seed, TableLike
from pm_vae._variational.begin import begun
from pm_vae._variational.choices import LocalRV
from pm_vae._variational.fit import Fit
from pm_vae._variational.objective import Objective
from pm_vae._variational.optimizer import SOAP, Adam
from pm_vae._variational.settings import Optimizer, Options


class AmortizedADVI(Inference):
    """Amortized variational inference as a method for ``pm.fit``.

    It takes the options of `pm_vae.fit` that say what is fitted, and its `fit` takes the others.
    ``pm.fit`` does not hand its own `random_seed`, `start` or `model` to a method object, so give
    them here.

    Examples
    --------
    >>> with model:
    ...     method = pv.AmortizedADVI(local_rv={z: (mu, rho)}, random_seed=1)
    ...     approx = pm.fit(10_000, method=method, obj_optimizer=pm.adam(learning_rate=1e-4))
    """

    def __init__(
        self,
        *,
        model: pm.Model | None = None,
        local_rv: LocalRV = None,
        data: DataLike | None = None,
        batch_size: int = BATCH_SIZE,
        objective: Objective | None = None,
        validation: DataLike | float | None = None,
        backend: str = BACKEND,
        random_seed: Seed = None,
        patience: int | None = None,
        global_guide: str = "auto",
        start: Start = None,
        dtype: str | None = None,
        devices: Devices = None,
        group: Named | None = None,
        freeze: Freeze = (),
        classifier_weight: float | None = None,
    ) -> None:
        self._request = request_of(model, local_rv, data, validation, start, group)
        self._options = options_of(
            batch_size=batch_size,
            objective=objective,
            validation=validation,
            backend=backend,
            random_seed=random_seed,
            patience=patience,
            global_guide=global_guide,
            dtype=dtype,
            devices=devices,
            freeze=freeze,
            classifier_weight=classifier_weight,
        )
        # Without a seed, `approx` must still show the start that `fit` takes.
        self._own_seed = hashed.seed_from(None)
        self._fit: Fit | None = None
        self._approx: AmortizedApproximation | None = None

    def _seeded(self, options: Options) -> Options:
        return replace(options, seed=self._own_seed) if options.seed is None else options

    @property
    @double_precision()
    def approx(self) -> AmortizedApproximation:
        """The latest result, or the one in training. Before any, the fit as it would start."""
        if self._approx is None:
            options = replace(self._seeded(self._options), n=0, devices=None)
            try:
                fit = begun(training.drafted(self._request, options))
            except ValueError as error:
                raise AttributeError(f"There is no approximation before fit: {error}") from error
            self._approx = AmortizedApproximation(fit)
        return self._approx

    @property
    def hist(self) -> np.ndarray:
        """The loss of each step so far."""
        return np.zeros(0) if self._approx is None else self._approx.hist

    def _with_backend(self, options: Options, backend: str | None) -> Options:
        if backend is None:
            return options
        if self._fit is not None and backend != self._fit.settings.backend:
            raise ValueError(
                f"This fit began with backend={self._fit.settings.backend!r}. Keep to it."
            )
        return replace(options, backend=backend)

    @double_precision()
    def fit(
        self,
        n: int | None = None,
        score: bool | None = None,
        callbacks: Sequence[Callback] | None = None,
        progressbar: bool = True,
        progressbar_theme: Theme | None = None,
        *,
        epochs: int | None = None,
        obj_n_mc: int | None = None,
        obj_optimizer: Optimizer | Adam | SOAP | None = None,
        more_obj_params: Sequence[Variable] | None = None,
        more_replacements: Mapping[Variable, TableLike] | None = None,
        total_grad_norm_constraint: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        backend: str | None = None,
        include_transformed: bool = False,
    ) -> AmortizedApproximation:
        """Train, with the options of `pm_vae.fit`.

        A second call goes on from the first, with the same parameters and data, and returns a new
        result. `score` and `include_transformed` are there for ``pm.fit``: the loss is always
        recorded, and draws are on each variable's own scale.
        """
        request = self._request.with_more(more_obj_params, more_replacements)
        options = with_run(
            self._with_backend(self._options, backend),
            n=n,
            epochs=epochs,
            obj_n_mc=obj_n_mc,
            obj_optimizer=obj_optimizer,
            total_grad_norm_constraint=total_grad_norm_constraint,
        )
        watching = (callbacks_of(callbacks), progressbar, progressbar_theme)
        with training.checkpoint_at(checkpoint, options) as file:
            if self._fit is not None:
                fit, stretch = training.continued(self._fit, request, options, file)
            else:
                options = options if file and file.saved else self._seeded(options)
                fit, stretch = training.planned(training.drafted_or_resumed(request, options, file))
            before, approx = self._approx, AmortizedApproximation(fit)
            if before is not None:
                # A Tracker may hold the earlier approximation's mean, and wants this one's.
                fit.mirrors, fit_of(before).mirrors = fit_of(before).mirrors, {}
            self._approx = approx
            try:
                training.run(approx, stretch, file, *watching)
            except BaseException:
                self._approx = before
                raise
        self._fit = fit
        return approx

    def refine(
        self, n: int, progressbar: bool = True, progressbar_theme: Theme | None = None
    ) -> None:
        """Train the latest result for `n` more steps."""
        if self._fit is None:
            raise AttributeError("There is no fit to refine yet. Call fit first.")
        self.approx.refine(n, progressbar)

    def run_profiling(self, *args: object, **kwargs: object) -> None:
        """Not available: PyTensor's profiler cannot see inside a JAX step."""
        raise NotImplementedError("PyTensor cannot profile this fit. Use jax.profiler.trace.")

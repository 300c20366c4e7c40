"""The ways to start a fit: `fit`, and the `Inference` class behind it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
from pymc.variational.inference import Inference
from pytensor.graph.basic import Variable

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._base import hashed, limits
from pm_vae._base.compat import double_precision
from pm_vae._base.validate import non_negative, one_of, whole_number
from pm_vae._problem.split import fraction_of
from pm_vae._runners.base import Runner
from pm_vae._runners.choose import make_runner
from pm_vae._saving import verify
from pm_vae._saving.checkpoint import opened
from pm_vae._variational import defaults, warm
from pm_vae._variational.assemble import Request, assemble
from pm_vae._variational.fit import Fit
from pm_vae._variational.objective import Objective
from pm_vae._variational.objectives import ELBO
from pm_vae._variational.optimizer import SOAP, Adam
from pm_vae._variational.settings import Optimizer, Settings
from pm_vae._variational.train import Stretch, Watchers, plan, train


class _Default(int):
    """A default that can be told from the same number given on purpose."""


_BATCH_SIZE = _Default(128)
# A shorter fit is a trial, for which finding a better start would take most of the time.
_FEW_STEPS = 100


def _name_of_group(group: str | Variable | None) -> str | None:
    name = group.name if isinstance(group, Variable) else group
    if group is not None and not isinstance(name, str):
        raise ValueError(
            'group must be the name of an index\'s pm.Data, the dim that it indexes, or "auto", '
            f"not {type(group).__name__}. Pass one of those."
        )
    return name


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
        local_rv: Any = None,
        data: Any = None,
        batch_size: int = _BATCH_SIZE,
        objective: Objective | None = None,
        validation: Any = None,
        backend: str = "jax",
        random_seed: Any = None,
        patience: int | None = None,
        global_guide: str = "auto",
        start: Mapping[Any, Any] | AmortizedApproximation | None = None,
        dtype: str | None = None,
        devices: int | str | Sequence[Any] | None = None,
        group: str | Variable | None = None,
        freeze: Sequence[str | Variable] | str | bool = (),
        classifier_weight: float | None = None,
    ) -> None:
        model = pm.Model.get_context(error_if_none=False) if model is None else model
        earlier = fit_of(start) if isinstance(start, AmortizedApproximation) else None
        if not (earlier or isinstance(start, Mapping | None)):
            raise ValueError(
                f"start must be a dict of values or the result of a fit, not "
                f"{type(start).__name__}. Open a file with pv.load."
            )
        if earlier:
            model = earlier.model if model is None else model
            if local_rv is None:
                local_rv = warm.guides_of(earlier, model)
        if model is None:
            raise ValueError("There is no model. Pass model=, or call this inside `with model:`.")
        if patience is not None and validation is None:
            raise ValueError("patience needs rows to judge by. Pass validation=0.1, for example.")
        self._request = Request(
            model,
            local_rv,
            data,
            validation,
            start=start if isinstance(start, Mapping) else None,
            earlier=earlier,
            group=_name_of_group(group) or (earlier.structure.factor if earlier else None),
            has_batch_size=batch_size is not _BATCH_SIZE,
        )
        self._objective, self._dtype, self._devices = objective, dtype, devices
        self._is_seeded = random_seed is not None
        self._settings = Settings(
            objective=ELBO() if objective is None else objective,
            optimizer=None,
            batch_size=whole_number("batch_size", batch_size),
            seed=hashed.seed_from(random_seed),
            backend=one_of("backend", backend, ("jax", "numba")),
            dtype="",
            global_guide=one_of("global_guide", global_guide, ("auto", "meanfield", "fullrank")),
            total_grad_norm_constraint=None,
            patience=None if patience is None else whole_number("patience", patience),
            validation_fraction=fraction_of(validation),
            freeze=warm.patterns_of(freeze),
            classifier_weight=None
            if classifier_weight is None
            else non_negative("classifier_weight", classifier_weight),
        )
        self._fit: Fit | None = None
        self._approx: AmortizedApproximation | None = None

    @property
    def approx(self) -> AmortizedApproximation:
        """The latest result, or the one in training. Before any, the fit as it would start."""
        if self._approx is None:
            try:
                self._approx = self._start()
            except ValueError as error:
                raise AttributeError(f"There is no approximation before fit: {error}") from error
        return self._approx

    @double_precision()
    def _start(self) -> AmortizedApproximation:
        runner = make_runner(self._settings.backend, self._dtype, None)
        settings = replace(self._settings, dtype=runner.dtype.name)
        return AmortizedApproximation(assemble(self._request, settings, runner, None))

    @property
    def hist(self) -> np.ndarray:
        """The loss of each step so far."""
        return np.zeros(0) if self._approx is None else self._approx.hist

    @double_precision()
    def fit(
        self,
        n: int | None = None,
        score: bool | None = None,
        callbacks: Sequence[Callable[..., Any]] | None = None,
        progressbar: bool = True,
        progressbar_theme: Any = None,
        *,
        epochs: int | None = None,
        obj_n_mc: int | None = None,
        obj_optimizer: Optimizer | Adam | SOAP | None = None,
        more_obj_params: Any = None,
        more_replacements: Mapping[Any, Any] | None = None,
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
        if n is not None and epochs is not None:
            raise ValueError("n and epochs both say how long to train. Pass only one of them.")
        n = None if n is None else limits.steps("n", n, 0)
        epochs = None if epochs is None else whole_number("epochs", epochs)
        callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
        if not all(map(callable, callbacks)):
            raise ValueError("callbacks must be functions of (approx, losses, i).")
        settings = self._with_options(obj_n_mc, obj_optimizer, total_grad_norm_constraint, backend)
        request = replace(
            self._request,
            more_obj_params=more_obj_params,
            more_replacements=more_replacements,
            is_long=n is None or n >= _FEW_STEPS,
        )
        earlier = self._fit
        runner = (
            earlier.runner if earlier else make_runner(settings.backend, self._dtype, self._devices)
        )

        with nullcontext() if checkpoint is None else opened(Path(checkpoint), runner) as file:
            saved = file.saved if file else None
            if earlier is None:
                seed = saved.settings.seed if saved and not self._is_seeded else settings.seed
                settings = replace(
                    settings, dtype=runner.dtype.name, seed=_first_seed(seed, runner)
                )
                fit = assemble(request, settings, runner, saved)
            else:
                fit = earlier.continued(settings)
            if n is None:
                n = defaults.steps(fit) if epochs is None else epochs * fit.steps_per_epoch
            if not (earlier or self._objective or obj_n_mc):
                fit.settings = defaults.with_objective(fit, n)
            if file and saved:
                file.require_same_fit(fit, request, n + (earlier.state.step if earlier else 0))
                if earlier:
                    verify.restore(fit, saved)
                stretch = Stretch(fit.cycle.stop, fit.cycle, fit.stopping)
            else:
                stretch = plan(fit, n)
            # A Tracker may hold the earlier approximation's mean, and wants this one's.
            before, approx = self._approx, AmortizedApproximation(fit)
            if before is not None:
                fit.mirrors, fit_of(before).mirrors = fit_of(before).mirrors, {}
            self._approx = approx
            try:
                self._train(
                    fit, stretch, Watchers(approx, callbacks, file, progressbar, progressbar_theme)
                )
            except BaseException:
                self._approx = before
                raise
        self._fit, self._settings = fit, fit.settings
        return approx

    def _train(self, fit: Fit, stretch: Stretch, watchers: Watchers) -> None:
        """`pv.sample` adds its refusals before this, and its answer to Ctrl-C after."""
        train(fit, stretch, watchers)

    def refine(self, n: int, progressbar: bool = True, progressbar_theme: Any = None) -> None:
        """Train the latest result for `n` more steps."""
        if self._fit is None:
            raise AttributeError("There is no fit to refine yet. Call fit first.")
        self.approx.refine(n, progressbar)

    def run_profiling(self, *args: Any, **kwargs: Any) -> None:
        """Not available: PyTensor's profiler cannot see inside a JAX step."""
        raise NotImplementedError("PyTensor cannot profile this fit. Use jax.profiler.trace.")

    def _with_options(self, n_mc: Any, optimizer: Any, norm: Any, backend: str | None) -> Settings:
        settings = self._settings
        if n_mc is not None:
            if self._objective is not None:
                raise ValueError(
                    "obj_n_mc and objective both set the number of draws. Pass only "
                    "objective=pv.ELBO(n_samples=...)."
                )
            settings = replace(settings, objective=ELBO(limits.draws("obj_n_mc", n_mc)))
        if optimizer is not None:
            settings = replace(settings, optimizer=optimizer)
        if norm is not None:
            norm = non_negative("total_grad_norm_constraint", norm)
            settings = replace(settings, total_grad_norm_constraint=norm)
        if backend not in (None, settings.backend):
            if self._fit is not None:
                raise ValueError(f"This fit began with backend={settings.backend!r}. Keep to it.")
            settings = replace(settings, backend=backend)
        return settings


def _first_seed(seed: int, runner: Runner) -> int:
    """The first process's seed, since each has drawn its own where none was given."""
    return int(runner.agreed(np.array([seed], "uint64"))[0])


def untrained(options: Mapping[str, Any]) -> AmortizedApproximation:
    """A fit with the options of `AmortizedADVI`, as it would start."""
    return AmortizedADVI(**options)._start()


def fit(
    n: int | None = None,
    *,
    epochs: int | None = None,
    model: pm.Model | None = None,
    local_rv: Any = None,
    data: Any = None,
    batch_size: int = _BATCH_SIZE,
    objective: Objective | None = None,
    obj_n_mc: int | None = None,
    obj_optimizer: Optimizer | Adam | SOAP | None = None,
    more_obj_params: Any = None,
    more_replacements: Mapping[Any, Any] | None = None,
    validation: Any = None,
    callbacks: Sequence[Callable[..., Any]] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    backend: str = "jax",
    random_seed: Any = None,
    progressbar: bool = True,
    patience: int | None = None,
    global_guide: str = "auto",
    start: Mapping[Any, Any] | AmortizedApproximation | None = None,
    total_grad_norm_constraint: float | None = None,
    dtype: str | None = None,
    devices: int | str | Sequence[Any] | None = None,
    group: str | Variable | None = None,
    freeze: Sequence[str | Variable] | str | bool = (),
    classifier_weight: float | None = None,
) -> AmortizedApproximation:
    """Fit a PyMC model by amortized variational inference.

    Each free variable with one entry per data row gets an encoder, every other one gets a
    Gaussian, and point estimates are trained with them. Ctrl-C returns the fit so far, and any
    exception during training carries it as its `approx`.

    Parameters
    ----------
    n, epochs : int, optional
        The number of steps, or of passes over the rows. The default is 10,000 steps, or for a
        model with a deep network 200 epochs within 1,000 to 10,000 steps; never under 10 epochs.
    model : pm.Model, optional
        By default, the model of the enclosing ``with`` block.
    local_rv : dict or list, optional
        From local variables, or their names, to their q: a PyMC ``.dist()`` built from the data;
        ``(mu, rho)`` for a Gaussian on the unconstrained scale with sigma = softplus(rho); or a
        guide from `pm_vae.guides`. Variables without one get an automatic encoder.
        It may also name an observed variable that others depend on, for its missing cells.
    data : array_like or dict, optional
        Rows in place of the model's own. A dict is keyed by the names of ``pm.Data`` containers
        or observed variables. It may be sparse, on disk, or hold NaN for missing cells.
    batch_size : int
        Rows in each step. A ``pm.Minibatch`` in the model brings its own.
    objective : ELBO, IWAE or extend.Objective, optional
        By default ``ELBO()``, unless a builder says otherwise.
    obj_n_mc : int, optional
        Short for ``objective=ELBO(n_samples=obj_n_mc)``.
    obj_optimizer : Adam, SOAP or callable, optional
        Or one of PyMC's, such as ``pm.adam(learning_rate=1e-4)``. The default is ``SOAP()`` for a
        model with a deep network on at least 10,000 rows, unless a builder says otherwise, and else
        ``Adam()``. Both have a warm-up, and a rate that falls to zero over the fit.
    more_obj_params : list of shared variables, optional
        Further point estimates. Those of `param` and `pm_vae.nets` need no listing.
    more_replacements : dict, optional
        From placeholder tensors to their data, as arrays or ``pm.Minibatch``.
    validation : float or data, optional
        A fraction of the rows to hold out at random, or held-out rows in any form that `data`
        takes. Their ELBO is recorded after each epoch, or 200 times in a longer fit.
    callbacks : list of callable, optional
        Called as ``callback(approx, losses, i)`` after each step; ``StopIteration`` ends the fit.
    checkpoint : path, optional
        A file that is kept up to date during the fit. If it exists, the fit resumes from it.
    backend : {"jax", "numba"}
        Numba is slower, and runs any Op.
    random_seed : int or Generator, optional
    progressbar : bool
    patience : int, optional
        Stop after this many validations without a new best, and keep the best state.
    global_guide : {"auto", "meanfield", "fullrank"}
        Whether the global variables' Gaussian has correlations. By default it has, for up to 32
        values.
    start : dict or AmortizedApproximation, optional
        Starting values of global variables, on their own scale. Or another fit, whose weights are
        taken where names and shapes match, or where categories were added; a warning names the
        others. Its model, guides and `group` are then the defaults.
    total_grad_norm_constraint : float, optional
        Clip the norm of the gradient, as in ``pm.fit``.
    dtype : {"float32", "float64"}, optional
        The least precision. By default float32 on JAX, where a fit still takes float64 if its
        likelihood or its numbers need that. Numba computes in float64.
    devices : int, "all" or list of JAX devices, optional
        Split each batch over these.
    group : str, optional
        For long data, as in ``u[idx]``: the name of the index's ``pm.Data``, the dim that it
        indexes, or "auto" for the factor with the most levels whose groups are independent. Each
        group is then one row. Naming an indexed variable in `local_rv` implies it.
    freeze : list of str or True, optional
        What training leaves as it starts: point estimates, global variables, networks such as
        "decoder" or "z_encoder", single weights, or patterns with ``*``. True is all that came from
        `start`. The rows of a weight that belong to a new category are always trained.
    classifier_weight : float, optional
        For a partly observed label: the weight of log q(label) in each labelled row, beside its
        ELBO. By default 0, or with a deep network 5 over the fraction of rows that are labelled.

    Returns
    -------
    AmortizedApproximation

    Raises
    ------
    ValueError
        For bad data, a model that cannot be minibatched, or options that contradict each other.
    NonFiniteError
        If steps keep giving NaN or infinity.

    Examples
    --------
    >>> with pm.Model():
    ...     x = pm.Data("x", images)
    ...     z = pm.Normal("z", 0, 1, shape=(x.shape[0], 20))
    ...     pm.Bernoulli("obs", logit_p=pv.nets.MLP([400, 784])(z), observed=x)
    ...     approx = pv.fit(epochs=20, random_seed=1)
    """
    inference = AmortizedADVI(
        model=model,
        local_rv=local_rv,
        data=data,
        batch_size=batch_size,
        objective=objective,
        validation=validation,
        backend=backend,
        random_seed=random_seed,
        patience=patience,
        global_guide=global_guide,
        start=start,
        dtype=dtype,
        devices=devices,
        group=group,
        freeze=freeze,
        classifier_weight=classifier_weight,
    )
    return inference.fit(
        n,
        callbacks=callbacks,
        progressbar=progressbar,
        epochs=epochs,
        obj_n_mc=obj_n_mc,
        obj_optimizer=obj_optimizer,
        more_obj_params=more_obj_params,
        more_replacements=more_replacements,
        total_grad_norm_constraint=total_grad_norm_constraint,
        checkpoint=checkpoint,
    )

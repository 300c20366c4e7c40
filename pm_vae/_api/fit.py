"""`fit`: training in one call."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pymc as pm
from pytensor.graph.basic import Variable

from pm_vae._api import training
from pm_vae._api.approximation import AmortizedApproximation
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
from pm_vae._base.compat import double_precision
from pm_vae._base.types import DataLike, Named, Seed, TableLike
from pm_vae._runners.base import Uncompilable
from pm_vae._variational.choices import LocalRV
from pm_vae._variational.objective import Objective
from pm_vae._variational.optimizer import SOAP, Adam
from pm_vae._variational.settings import Optimizer, Options

_log = logging.getLogger("pymc")


@double_precision()
def fit(
    n: int | None = None,
    *,
    epochs: int | None = None,
    model: pm.Model | None = None,
    local_rv: LocalRV = None,
    data: DataLike | None = None,
    batch_size: int = BATCH_SIZE,
    objective: Objective | None = None,
    obj_n_mc: int | None = None,
    obj_optimizer: Optimizer | Adam | SOAP | None = None,
    more_obj_params: Sequence[Variable] | None = None,
    more_replacements: Mapping[Variable, TableLike] | None = None,
    validation: DataLike | float | None = None,
    callbacks: Sequence[Callback] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    backend: str = BACKEND,
    random_seed: Seed = None,
    progressbar: bool = True,
    patience: int | None = None,
    global_guide: str = "auto",
    start: Start = None,
    total_grad_norm_constraint: float | None = None,
    dtype: str | None = None,
    devices: Devices = None,
    group: Named | None = None,
    freeze: Freeze = (),
    classifier_weight: float | None = None,
) -> AmortizedApproximation:
    """Fit a PyMC model by amortized variational inference.

    Each free variable with one entry per data row gets an encoder, every other one gets a
    Gaussian, and point estimates are trained with them. Ctrl-C returns the fit so far, and any
    exception during training carries it as its `approx`.

    Parameters
    ----------
    n, epochs : int, optional
        The number of steps, or of passes over the rows. By default the fit holds its rate until it
        stops improving, cools down, and says why it stopped. A network is judged on rows that the
        fit holds out until then, and a mixture tries several starts first.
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
        By default ``ELBO()``, unless a builder says otherwise. Where the ELBO would bias the point
        estimates of a model without a network, a fit of no given length takes ``IWAE(10)``.
    obj_n_mc : int, optional
        Short for ``objective=ELBO(n_samples=obj_n_mc)``.
    obj_optimizer : Adam, SOAP or callable, optional
        Or one of PyMC's, such as ``pm.adam(learning_rate=1e-4)``. The default is ``SOAP()`` for a
        model with a network on at least 10,000 rows, unless a builder says otherwise, and else
        ``Adam()``. Both have a warm-up, and a rate that falls to zero by the end. If the fit
        diverges, it goes back to its last good state and halves the rate.
    more_obj_params : list of shared variables, optional
        Further point estimates. Those of `param` and `pm_vae.nets` need no listing.
    more_replacements : dict, optional
        From placeholder tensors to their data, as arrays or ``pm.Minibatch``.
    validation : float or data, optional
        A fraction of the rows to hold out at random, or held-out rows in any form that `data`
        takes. Their ELBO is recorded after each epoch, or less often in a long fit. They decide
        nothing without `patience`.
    callbacks : list of callable, optional
        Called as ``callback(approx, losses, i)`` after each step; ``StopIteration`` ends the fit.
    checkpoint : path, optional
        A file that is kept up to date during the fit. If it exists, the fit resumes from it, and
        takes from it the options that this call leaves out.
    backend : {"jax", "numba"}
        Numba is slower, and runs any Op. By default it takes what JAX cannot compile.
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
        likelihood, its numbers or its scales need that. Numba computes in float64.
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
        ELBO. By default 0, or with a network 5 over the fraction of rows that are labelled.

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
    request = request_of(model, local_rv, data, validation, start, group)
    request = request.with_more(more_obj_params, more_replacements)
    options = options_of(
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
    options = with_run(
        options,
        n=n,
        epochs=epochs,
        obj_n_mc=obj_n_mc,
        obj_optimizer=obj_optimizer,
        total_grad_norm_constraint=total_grad_norm_constraint,
    )
    watching = callbacks_of(callbacks)

    def trained(options: Options) -> AmortizedApproximation:
        with training.checkpoint_at(checkpoint, options) as file:
            whole, stretch = training.planned(training.drafted_or_resumed(request, options, file))
            approx = AmortizedApproximation(whole)
            training.run(approx, stretch, file, watching, progressbar)
        return approx

    try:
        return trained(options)
    except Uncompilable:
        if options.backend or options.devices is not None or options.dtype == "float32":
            raise
    _log.info("JAX cannot compile this model, so the fit runs on Numba.")
    return trained(replace(options, backend="numba"))

"""The arguments of the entry points, checked and sorted by what they decide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import pymc as pm
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._api.approximation import AmortizedApproximation, fit_of
from pm_vae._base import hashed, limits
from pm_vae._base.types import DataLike, Named, Seed, TableLike
from pm_vae._base.validate import non_negative, one_of, whole_number
from pm_vae._model.rejoin import rejoined
from pm_vae._model.structure import Factor
from pm_vae._problem.read import Source
from pm_vae._problem.split import fraction_of
from pm_vae._q.handwritten import Choices
from pm_vae._variational import warm
from pm_vae._variational.choices import LocalRV, sort_choices
from pm_vae._variational.fit import Fit
from pm_vae._variational.objective import Objective
from pm_vae._variational.objectives import ELBO
from pm_vae._variational.optimizer import Own
from pm_vae._variational.settings import Optimizer, Options
from pm_vae.guides import Guide

Start: TypeAlias = Mapping[Named, ArrayLike] | AmortizedApproximation | None
Freeze: TypeAlias = Sequence[Named] | str | bool
Devices: TypeAlias = int | str | Sequence[object] | None
Callback: TypeAlias = Callable[..., object]


class _DefaultNumber(int):
    """A default that can be told from the same number given on purpose."""


class _DefaultText(str):
    """A default that can be told from the same text given on purpose."""


BATCH_SIZE = _DefaultNumber(128)
BACKEND = _DefaultText("jax")


@dataclass(frozen=True)
class Request:
    """What is to be fitted."""

    source: Source
    local_rv: LocalRV
    # The fit that `start` has named in place of values.
    earlier: Fit | None = None

    @property
    def start(self) -> Mapping[str, ArrayLike]:
        """The values in `start`, or the weights of the fit that it names."""
        return self.earlier.weights if self.earlier else self.source.start

    def with_more(
        self,
        more_obj_params: Sequence[Variable] | Variable | None,
        more_replacements: Mapping[Variable, TableLike] | None,
    ) -> "Request":
        listed = [more_obj_params] if isinstance(more_obj_params, Variable) else more_obj_params
        source = replace(
            self.source, more_obj_params=listed or (), more_replacements=more_replacements or {}
        )
        return replace(self, source=source)

    def sorted_out(self, saved: Mapping[str, Guide | None]) -> tuple[Source, Choices]:
        """`local_rv` as the model's reader and as q need it. `saved` has a file's guides."""
        choices = sort_choices(rejoined(self.source.model), self.local_rv, saved)
        source = replace(
            self.source,
            written_q=choices.graphs,
            local_names=choices.names,
            with_own_q=choices.with_default,
        )
        return source, choices


def require_model(model: object) -> None:
    if not isinstance(model, pm.Model):
        raise ValueError(f"model must be a pm.Model, not {type(model).__name__}.")
    if not (model.basic_RVs or model.potentials):
        raise ValueError("The model has no random variables. Declare some before fitting it.")


def _name_of_group(group: Named | None) -> str | None:
    name = group.name if isinstance(group, Variable) else group
    if group is not None and not isinstance(name, str):
        raise ValueError(
            'group must be the name of an index\'s pm.Data, the dim that it indexes, or "auto", '
            f"not {type(group).__name__}. Pass one of those."
        )
    return name


def request_of(
    model: pm.Model | None,
    local_rv: LocalRV = None,
    data: DataLike | None = None,
    validation: DataLike | float | None = None,
    start: Start = None,
    group: Named | None = None,
) -> Request:
    """The model, guides and groups of a fit in `start` are the defaults."""
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    factor: str | Factor | None = _name_of_group(group)
    earlier, values = None, {}
    if isinstance(start, AmortizedApproximation):
        earlier = fit_of(start)
        model = earlier.model if model is None else model
        local_rv = warm.guides_of(earlier, model) if local_rv is None else local_rv
        factor = factor or earlier.structure.factor
    elif isinstance(start, Mapping):
        values = {str(getattr(key, "name", key)): value for key, value in start.items()}
    elif start is not None:
        raise ValueError(
            f"start must be a dict of values or the result of a fit, not "
            f"{type(start).__name__}. Open a file with pv.load."
        )
    if model is None:
        raise ValueError("There is no model. Pass model=, or call this inside `with model:`.")
    require_model(model)
    return Request(Source(model, data, validation, factor, values), local_rv, earlier)


def options_of(
    *,
    batch_size: int = BATCH_SIZE,
    objective: Objective | None = None,
    validation: DataLike | float | None = None,
    backend: str = BACKEND,
    random_seed: Seed = None,
    patience: int | None = None,
    global_guide: str = "auto",
    dtype: str | None = None,
    devices: Devices = None,
    freeze: Freeze = (),
    classifier_weight: float | None = None,
) -> Options:
    """The options that hold for a whole fit."""
    if patience is not None and validation is None:
        raise ValueError("patience needs rows to judge by. Pass validation=0.1, for example.")
    one_of("backend", backend, ("jax", "numba"))
    one_of("global_guide", global_guide, ("auto", "meanfield", "fullrank"))
    if classifier_weight is not None:
        classifier_weight = non_negative("classifier_weight", classifier_weight)
    return Options(
        objective=objective,
        batch_size=None if batch_size is BATCH_SIZE else whole_number("batch_size", batch_size),
        seed=None if random_seed is None else hashed.seed_from(random_seed),
        backend=None if backend is BACKEND else backend,
        dtype=one_of("dtype", getattr(dtype, "__name__", dtype), (None, "float32", "float64")),
        devices=devices,
        global_guide=None if global_guide == "auto" else global_guide,
        patience=None if patience is None else whole_number("patience", patience),
        validation_fraction=fraction_of(validation),
        freeze=warm.patterns_of(freeze) or None,
        classifier_weight=classifier_weight,
    )


def with_run(
    options: Options,
    *,
    n: int | None = None,
    epochs: int | None = None,
    obj_n_mc: int | None = None,
    obj_optimizer: Optimizer | Own | None = None,
    total_grad_norm_constraint: float | None = None,
) -> Options:
    """The options with those that ``pm.fit`` takes for each run."""
    if n is not None and epochs is not None:
        raise ValueError("n and epochs both say how long to train. Pass only one of them.")
    objective, norm = options.objective, total_grad_norm_constraint
    if obj_n_mc is not None:
        if objective is not None:
            raise ValueError(
                "obj_n_mc and objective both set the number of draws. Pass only "
                "objective=pv.ELBO(n_samples=...)."
            )
        objective = ELBO(limits.draws("obj_n_mc", obj_n_mc))
    if norm is not None:
        norm = non_negative("total_grad_norm_constraint", norm)
    return replace(
        options,
        n=None if n is None else limits.steps("n", n, 0),
        epochs=None if epochs is None else whole_number("epochs", epochs),
        objective=objective,
        optimizer=obj_optimizer,
        total_grad_norm_constraint=norm,
    )


def callbacks_of(callbacks: Sequence[Callback] | Callback | None) -> list[Callback]:
    listed = [callbacks] if callable(callbacks) else list(callbacks or ())
    if not all(map(callable, listed)):
        raise ValueError("callbacks must be functions of (approx, losses, i).")
    return listed

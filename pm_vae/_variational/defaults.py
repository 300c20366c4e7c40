"""What a fit chooses where its call does not say: by the model, or as its builder prefers."""

import math
from dataclasses import dataclass

import numpy as np
import pymc as pm

from pm_vae._model.structure import Structure
from pm_vae._problem.unconstrained import size_of
from pm_vae._runners.base import Runner
from pm_vae._variational.objectives import ELBO
from pm_vae._variational.optimizer import SOAP, Adam, Own
from pm_vae._variational.preferences import Preferences, preferences_of
from pm_vae._variational.settings import Options, Settings


@dataclass(frozen=True)
class Defaults:
    """The numbers behind a fit's choices.

    Attributes
    ----------
    batch_size
        Rows in each step.
    steps
        As in ``pm.fit``. A network gets no more, since it would only memorize the rows.
    fewest_steps_of_a_network, fewest_epochs
        However few or many the rows are.
    most_correlated_globals
        Up to this many global values get a Gaussian with correlations.
    fewest_rows_for_soap
        On fewer rows a network is held back by overfitting, which SOAP only brings on sooner.
    """

    batch_size: int = 128
    steps: int = 10_000
    fewest_steps_of_a_network: int = 1_000
    fewest_epochs: int = 10
    most_correlated_globals: int = 32
    fewest_rows_for_soap: int = 10_000


DEFAULTS = Defaults()


def _batch_size(given: int | None, structure: Structure, n_rows: int) -> int:
    # A pm.Minibatch counts observations, and a step takes whole groups.
    declared = None if structure.observations else structure.batch_size
    if declared and given and min(declared, n_rows) != min(given, n_rows):
        raise ValueError(
            f"batch_size is {given}, but pm.Minibatch has {declared}. Leave out "
            "batch_size, or make them equal."
        )
    return min(declared or given or DEFAULTS.batch_size, n_rows)


def _n_steps(options: Options, structure: Structure, epoch: int, preferred: Preferences) -> int:
    if options.n is not None:
        return options.n
    if options.epochs is not None:
        return options.epochs * epoch
    count = DEFAULTS.steps
    # Our own layers start at the data's mean. Others may need all the steps to get there.
    if structure.has_network and any(p.declaration.role == "bias" for p in structure.parameters):
        count = int(np.clip(preferred.epochs * epoch, DEFAULTS.fewest_steps_of_a_network, count))
    return max(count, DEFAULTS.fewest_epochs * epoch)


def _optimizer(structure: Structure, n_rows: int, preferred: Preferences) -> Own:
    decay = min(1, preferred.decay_rows / n_rows)
    if structure.has_network and n_rows >= DEFAULTS.fewest_rows_for_soap and preferred.may_rotate:
        return SOAP(weight_decay=decay)
    return Adam(weight_decay=decay)


def _global_guide(structure: Structure) -> str:
    is_few = size_of(structure.globals) <= DEFAULTS.most_correlated_globals
    return "fullrank" if is_few else "meanfield"


def settled(
    options: Options, model: pm.Model, structure: Structure, n_rows: int, runner: Runner
) -> tuple[Settings, int]:
    """The settings of a fit of `n_rows`, and its number of steps. The options have their seed."""
    assert options.seed is not None
    preferred = preferences_of(model)
    batch_size = _batch_size(options.batch_size, structure, n_rows)
    n_steps = _n_steps(options, structure, math.ceil(n_rows / batch_size), preferred)
    objective = options.objective
    if objective is None:
        objective = preferred.objective(n_steps) if preferred.objective else ELBO()
    settings = Settings(
        objective=objective,
        optimizer=options.optimizer or _optimizer(structure, n_rows, preferred),
        batch_size=batch_size,
        seed=options.seed,
        backend=options.backend or "jax",
        dtype=options.dtype or runner.dtype.name,
        global_guide=options.global_guide or _global_guide(structure),
        total_grad_norm_constraint=options.total_grad_norm_constraint,
        patience=options.patience,
        validation_fraction=options.validation_fraction,
        freeze=options.freeze or [],
        classifier_weight=options.classifier_weight,
    )
    return settings, n_steps

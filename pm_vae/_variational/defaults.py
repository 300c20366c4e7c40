"""What a fit chooses where its call does not say: by the model, or as its builder prefers."""

import math
from dataclasses import dataclass

import numpy as np
import pymc as pm

from pm_vae._data.rows import Rows
from pm_vae._data.series import lengths_of
from pm_vae._model.structure import Structure
from pm_vae._problem.unconstrained import size_of
from pm_vae._runners.base import Runner
from pm_vae._variational.objective import Objective
from pm_vae._variational.objectives import ELBO, IWAE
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
    steps_in_a_batch, steps_behind_a_network, fewest_series
        A batch of series has about so many steps in all, but no fewer series than the last.
    steps, fewest_steps, fewest_epochs
        Bounds on the length of a fit whose builder has set its epochs.
    most_correlated_globals
        Up to this many global values get a Gaussian with correlations.
    fewest_rows_for_soap
        On fewer rows a network is held back by overfitting, which SOAP only brings on sooner.
    decay_rows, most_decay
        Weight decay is the first over the number of rows, which makes it the same in
        each epoch, and at most the second.
    draws_for_estimates, widest_for_draws
        Importance draws that keep point estimates from q's bias, in rows up to that width.
    """

    batch_size: int = 128
    steps_in_a_batch: int = 4096
    steps_behind_a_network: int = 1024
    fewest_series: int = 16
    steps: int = 10_000
    fewest_steps: int = 1_000
    fewest_epochs: int = 10
    most_correlated_globals: int = 32
    fewest_rows_for_soap: int = 10_000
    decay_rows: int = 1500
    most_decay: float = 3.0
    draws_for_estimates: int = 10
    widest_for_draws: int = 256


DEFAULTS = Defaults()


def _batch_size(given: int | None, structure: Structure, n_rows: int, length: float) -> int:
    # A pm.Minibatch counts observations, and a step takes whole groups.
    declared = None if structure.observations else structure.batch_size
    if declared and given and min(declared, n_rows) != min(given, n_rows):
        raise ValueError(
            f"batch_size is {given}, but pm.Minibatch has {declared}. Leave out "
            "batch_size, or make them equal."
        )
    usual = DEFAULTS.batch_size
    if structure.series:
        most = (
            DEFAULTS.steps_behind_a_network if structure.has_network else DEFAULTS.steps_in_a_batch
        )
        usual = int(np.clip(most // length, DEFAULTS.fewest_series, usual))
    return min(declared or given or usual, n_rows)


def _n_steps(options: Options, epoch: int, preferred: Preferences) -> int | None:
    """None lets the fit find its own length."""
    if options.n is not None:
        return options.n
    if options.epochs is not None:
        return options.epochs * epoch
    if preferred.epochs is None:
        return None
    count = int(np.clip(preferred.epochs * epoch, DEFAULTS.fewest_steps, DEFAULTS.steps))
    return max(count, DEFAULTS.fewest_epochs * epoch)


def _objective(structure: Structure, n_steps: int | None, preferred: Preferences) -> Objective:
    if preferred.objective:
        return preferred.objective(n_steps or 0)
    has_estimates = structure.plain_parameters and not structure.has_network
    width = structure.width // structure.n_steps
    is_cheap = width <= DEFAULTS.widest_for_draws and not structure.discrete_locals
    # A q that the user wrote is there to be read as a posterior, which IWAE would not make it.
    is_biased = has_estimates and structure.locals and not structure.written_q
    if n_steps is None and is_biased and is_cheap:
        return IWAE(DEFAULTS.draws_for_estimates)
    return ELBO()


def weight_decay(n_rows: int) -> float:
    return min(DEFAULTS.most_decay, DEFAULTS.decay_rows / n_rows)


def _optimizer(structure: Structure, n_rows: int, preferred: Preferences) -> Own:
    decay = weight_decay(n_rows) if preferred.decays else 0.0
    if structure.has_network and n_rows >= DEFAULTS.fewest_rows_for_soap and preferred.may_rotate:
        return SOAP(weight_decay=decay)
    return Adam(weight_decay=decay)


def _global_guide(structure: Structure) -> str:
    is_few = size_of(structure.globals) <= DEFAULTS.most_correlated_globals
    return "fullrank" if is_few else "meanfield"


def settled(
    options: Options, model: pm.Model, structure: Structure, rows: Rows, runner: Runner
) -> tuple[Settings, int | None]:
    """The settings of a fit of `rows`, and its number of steps. The options have their seed."""
    assert options.seed is not None
    preferred, n_rows = preferences_of(model), len(rows)
    length = max(1, lengths_of(structure, rows.dataset).mean()) if structure.series else 1
    batch_size = _batch_size(options.batch_size, structure, n_rows, length)
    n_steps = _n_steps(options, math.ceil(n_rows / batch_size), preferred)
    settings = Settings(
        objective=options.objective or _objective(structure, n_steps, preferred),
        optimizer=options.optimizer or _optimizer(structure, round(n_rows * length), preferred),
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

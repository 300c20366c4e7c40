"""From a model and its rows to a run that has taken no step yet."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pm_vae import _noise
from pm_vae._data.dataset import bind, column_labels
from pm_vae._data.sample import sample
from pm_vae._fitting.run import Run
from pm_vae._fitting.source import Source
from pm_vae._fitting.split import split
from pm_vae._model.structure import Structure
from pm_vae._q.check import check_independence
from pm_vae._q.features import measure
from pm_vae._q.program import Program
from pm_vae._q.start import locate, output_biases
from pm_vae._results.evaluator import Evaluator
from pm_vae._runners.base import Runner
from pm_vae._training.record import Position, Record
from pm_vae._training.settings import Settings
from pm_vae._validate import quoted


def _fresh_weights(structure: Structure, seed: int) -> dict[str, np.ndarray]:
    return {
        p.name: np.array(p.declaration.initializer(_noise.generator(seed, p.name)), "float64")
        for p in structure.parameters
    }


def _checked_start(structure: Structure, start: Mapping[Any, Any] | None) -> dict[str, Any]:
    given = {getattr(key, "name", key): value for key, value in (start or {}).items()}
    names = [site.name for site in structure.globals]
    if unknown := [name for name in given if name not in names]:
        raise ValueError(
            f"start has {quoted(unknown)}, but only global variables have a starting value. Use "
            f"{quoted(names) or 'no start'}."
        )
    return given


def begin(
    source: Source, settings: Settings, runner: Runner, data: Any, validation: Any, start: Any
) -> Run:
    structure, seed = source.structure, settings.seed
    dataset = bind(structure, data, structure.fit_inputs)
    structure.coords.update(column_labels(dataset, structure))
    for name, size in structure.total_sizes.items():
        if size != len(dataset):
            raise ValueError(
                f"{name!r} has total_size={size}, but the data has {len(dataset)} rows. Remove "
                "total_size: the fit counts the rows itself."
            )
    rows = split(structure, dataset, validation, seed, runner)
    examples = sample(rows.train.dataset)

    weights = _fresh_weights(structure, seed) | output_biases(structure, examples)
    scaling = measure(structure, examples)
    scaling |= locate(structure, examples, weights, _checked_start(structure, start))
    full_rank = settings.global_guide == "fullrank"
    program = Program.build(structure, source.choices, scaling, rows.given.missing, full_rank)
    weights = _fresh_weights(structure, seed) | weights
    check_independence(program, weights, examples)
    if not weights and not structure.latents:
        raise ValueError(
            "The model has nothing to fit. Give it a free variable, or a point estimate made with "
            "pv.param."
        )
    record = Record(Position(0, [weights[p.name] for p in structure.parameters]))
    settings = replace(settings, batch_size=min(settings.batch_size, len(rows.train)))
    return Run(source, settings, Evaluator(program, runner), record, len(rows.train), rows)


def default_steps(run: Run) -> int:
    """PyMC's 10,000, but at least 10 epochs, and fewer where a network could memorize the rows."""
    epoch, steps = run.steps_per_epoch, 10_000
    if run.source.structure.has_deep_network:
        steps = int(np.clip(200 * epoch, 1_000, steps))
    return max(steps, 10 * epoch)

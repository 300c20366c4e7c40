"""A run as a header and arrays, and its record back from those."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pm_vae._data.table import plain_labels
from pm_vae._fitting.run import Run
from pm_vae._model.recipe import recipe_of
from pm_vae._saving import archive
from pm_vae._saving.archive import Arrays, Header, section
from pm_vae._saving.options import FUNCTION, describe_guide, describe_settings
from pm_vae._saving.probe import differing, probe
from pm_vae._training.optimizer import Cycle
from pm_vae._training.record import Position, Record
from pm_vae._validate import quoted


def _state(run: Run, prefix: str, position: Position) -> Arrays:
    names = [f"{prefix}weights/{parameter.name}" for parameter in run.parameters]
    names += [f"{prefix}optimizer/{i}" for i in range(len(position.state) - len(names))]
    return {name: np.asarray(value) for name, value in zip(names, position.state)}


def save(run: Run, path: Path) -> None:
    record, structure, choices = run.record, run.source.structure, run.source.choices
    arrays = _state(run, "", record.position) | {"trace": record.table[: record.step]}
    if record.best is not None:
        arrays |= _state(run, "best/", record.best)
    for name, (centre, unit) in run.evaluator.program.scaling.items():
        arrays |= {f"scaling/{name}/centre": centre, f"scaling/{name}/scale": unit}
    arrays |= {f"coords/{dim}": plain_labels(x) for dim, x in structure.coords.items()}
    arrays["validation/steps"] = np.array(list(record.validation), "int64")
    arrays["validation/elbo"] = np.array(list(record.validation.values()), "float64")
    chosen = {name: describe_guide(g) for name, g in choices.guides.items() if g is not None}
    header = {
        "recipe": recipe_of(run.source.model),
        "local_rv": chosen | dict.fromkeys(choices.graphs, FUNCTION),
        "settings": describe_settings(run.settings),
        "masked": sorted(item.name for item in run.evaluator.program.masked),
        "n_train": run.n_train,
        "data_fingerprint": run.split.fingerprint if run.split else run.saved_fingerprint,
        "probe": probe(run, section(arrays, "weights")),
        "step": record.step,
        "best_step": record.best.step if record.best else None,
        "stopped_early": record.stopped_early,
        "cycle": asdict(record.cycle),
        "trace_columns": record.names,
    }
    archive.write(path, header, arrays)


def _position(run: Run, step: int, arrays: Arrays) -> Position:
    weights = section(arrays, "weights")
    state = [weights[parameter.name] for parameter in run.parameters]
    return Position(step, [*state, *section(arrays, "optimizer").values()])


def _mismatch(run: Run, header: Header, weights: Arrays) -> str | None:
    shapes = {parameter.name: parameter.shape for parameter in run.parameters}
    for name in (*shapes, *weights):
        if name not in weights or name not in shapes:
            return f"The parameter {name!r} is only in the {'model' if name in shapes else 'file'}"
        if weights[name].shape != shapes[name]:
            return (
                f"The parameter {name!r} has shape {shapes[name]} in the model and "
                f"{weights[name].shape} in the file"
            )
    if names := differing(header["probe"], probe(run, weights)):
        return f"The density or the q of {quoted(names)} is not the one that was saved"
    return None


def restore_record(run: Run, header: Header, arrays: Arrays, fix: str) -> None:
    if mismatch := _mismatch(run, header, section(arrays, "weights")):
        raise ValueError(f"{mismatch}. {fix}")
    best = header["best_step"]
    run.record = Record(
        position=_position(run, header["step"], arrays),
        cycle=Cycle(**header["cycle"]),
        names=header["trace_columns"],
        table=arrays["trace"],
        validation=dict(zip(*(x.tolist() for x in section(arrays, "validation").values()))),
        best=None if best is None else _position(run, best, section(arrays, "best")),
        stopped_early=header["stopped_early"],
    )


def resume(run: Run, stop: int, path: Path, header: Header, arrays: Arrays) -> None:
    """Take up a checkpoint, provided that it is of this very fit."""
    assert run.split is not None
    wanted: dict[str, Any] = json.loads(json.dumps(describe_settings(run.settings)))
    wanted |= {"data": run.split.fingerprint, "number of steps": stop}
    found = header["settings"] | {
        "data": header["data_fingerprint"],
        "number of steps": header["cycle"]["stop"],
    }
    fix = (
        f"The checkpoint {str(path)!r} is of another fit, and was left as it is. Name another "
        "file, or delete this one to start again. To train it on, use pv.load and refine."
    )
    if changed := [name for name in wanted if wanted[name] != found[name]]:
        raise ValueError(f"This fit differs in its {', '.join(changed)}. {fix}")
    restore_record(run, header, arrays, fix)

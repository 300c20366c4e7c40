"""All that is known of earlier formats.

A file goes from each released format to the next. What only its model can tell is filled in later,
by `with_model`. A step describes the past, so it never changes.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from pm_vae._data.extent import Extent
from pm_vae._model.structure import Input, Structure
from pm_vae._model.support import support_of
from pm_vae._q.program import Program
from pm_vae._saving.archive import Document
from pm_vae._saving.probe import Arrays, changed_terms, finite_digests, terms_at
from pm_vae._saving.saved import Saved

T = TypeVar("T")


def _section(entries: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {key.removeprefix(prefix): x for key, x in entries.items() if key.startswith(prefix)}


def _option_from_1(option: Document | str | None) -> Document | None:
    if option is None:
        return None
    if isinstance(option, str):
        return {"name": "", "built_in": False, "options": {}}
    options = {key: value for key, value in option.items() if key != "name"}
    return {"name": option["name"], "built_in": True, "options": options}


def _statistic_from_1(column: str, values: np.ndarray) -> Document:
    kinds = {
        "loss": "loss",
        "logp_": "likelihood",
        "global_logp_": "global_likelihood",
        "kl_": "kl",
    }
    (prefix,) = filter(column.startswith, kinds)
    return {"kind": kinds[prefix], "name": column.removeprefix(prefix), "values": values}


def _from_1(old: Document, stored: list[np.ndarray]) -> Document:
    """Version 1 named its arrays by paths, and knew less about what a fit was made from."""
    arrays = dict(zip(old["arrays"], stored, strict=True))

    def state(step: int, prefix: str) -> Document:
        # Nothing says which weight each of the optimizer's arrays was for, so those start afresh.
        return {"step": step, "weights": _section(arrays, f"{prefix}weights/"), "optimizer": []}

    settings: Document = dict(old["settings"], freeze=[], classifier_weight=None)
    settings["validation_fraction"] = settings.pop("validation_share")
    settings.update((name, _option_from_1(settings[name])) for name in ("objective", "optimizer"))
    scaling = _section(arrays, "scaling/")
    steps, scores, best = arrays["validation/steps"], arrays["validation/elbo"], old["best_step"]
    kept = ("format", "written_by", "recipe", "masked", "n_train", "cycle")
    return {key: old[key] for key in kept} | {
        "format_version": 2,
        "local_rv": {name: _option_from_1(guide) for name, guide in old["local_rv"].items()},
        "settings": settings,
        "scaling": {
            name: {"centre": scaling[f"{name}/centre"], "unit": scaling[f"{name}/scale"]}
            for name in (key.rpartition("/")[0] for key in scaling)
        },
        "group": None,
        "form": {
            "full_rank": settings["global_guide"] == "fullrank",
            **dict.fromkeys(["correlated", "solved"], False),
            **dict.fromkeys(["basis", "steps", "draws"]),
            "frozen": {},
        },
        "calibration": None,
        "extents": {},
        "coords": _section(arrays, "coords/"),
        "train_fingerprint": old["data_fingerprint"],
        "validation_fingerprint": "unknown",
        "start": None,
        "initial": None,
        "constants": {},
        "probe": {
            "rows": {},
            "terms": {name: np.array([float(value)]) for name, value in old["probe"].items()},
        },
        "train_probe": None,
        "state": state(old["step"], ""),
        "stopping": {
            "best": None if best is None else state(best, "best/"),
            "best_score": np.array(np.fmax.reduce(scores[steps == best], initial=-np.inf)),
            "waited": 0 if best is None else int(np.sum(steps > best)),
            "stopped": old["stopped_early"],
        },
        "statistics": [
            _statistic_from_1(column, arrays["trace"][:, i])
            for i, column in enumerate(old["trace_columns"])
        ],
        "validation": {"steps": steps, "elbo": scores},
    }


def _column_from_2(column: Document) -> Document:
    """A table's column of numbers had flags for the rounding and the range of its results."""
    if "is_whole" not in column:
        return column
    has_no_zero = column["kind"] == "positive" and not column["zeros"]
    low = None if column["is_signed"] else int(column["is_whole"] and has_no_zero)
    return column | {
        "rounding": {"step": int(column["is_whole"]), "origin": 0, "decimals": 0},
        "range": [low, 1 if column["is_fraction"] else None],
    }


def _recipe_from_2(recipe: Document | None) -> Document | None:
    if recipe and recipe["builder"] == "tabular_vae":
        columns = list(map(_column_from_2, recipe["options"]["columns"]))
        return recipe | {"options": recipe["options"] | {"columns": columns}}
    if recipe and recipe["builder"] == "count_vae":
        # It gave an empty cell one count, and its encoder had no dropout.
        return recipe | {"options": {"least_total": 1, "dropout": 0.0} | recipe["options"]}
    return recipe


def _scaling_from_2(old: Document) -> Document:
    """Its keys said what each scale was. `with_model` tells the inputs from the variables."""
    logs, widths = _section(old, "log "), _section(old, "width of ")
    plain = {name: x for name, x in old.items() if not name.startswith("width of ")}
    return {
        "inputs": plain,
        "log_inputs": {name: x for name, x in logs.items() if name in old},
        "variables": plain,
        "encoder_widths": {name: int(x["unit"]) for name, x in widths.items()},
    }


def _from_2(old: Document, stored: list[np.ndarray]) -> Document:
    """Version 2 held the terms of single training rows, and the labels of every dim."""
    new, train_probe = dict(old), None
    if terms := old["train_probe"]:
        n_rows = max(values.size for values in terms.values())
        train_probe = {"n_rows": n_rows, "digests": finite_digests(terms)}
    form = new.pop("form")
    posterior, basis = None, form["basis"]
    if form["draws"] is not None:
        posterior, basis = {"chol": basis, "noise": form["draws"], "stride": 1}, None
    adam = {"learning_rate": 0.003, "weight_decay": 0.0}
    optimizer = old["settings"]["optimizer"] or {"name": "Adam", "built_in": True, "options": adam}
    return new | {
        "format_version": 3,
        "recipe": _recipe_from_2(old["recipe"]),
        "settings": old["settings"] | {"optimizer": optimizer},
        # A chain had an encoder that read its whole row.
        "is_series": False,
        "guiding": {
            "full_rank": form["full_rank"],
            "correlated": form["correlated"],
            "solved": "all" if form["solved"] else "unchosen",
        },
        "preconditioner": {"basis": basis, "steps": form["steps"]},
        "posterior": posterior,
        "frozen": form["frozen"],
        "scaling": _scaling_from_2(old["scaling"]),
        "train_probe": train_probe,
        "label_digests": {},
        "cycle": old["cycle"] | {"shape": "whole", "decay": 0.0},
        "course": None,
        "recovery": {"good": None, "undone": [], "needs_float64": False},
    }


_STEPS: dict[int, Callable[[Document, list[np.ndarray]], Document]] = {1: _from_1, 2: _from_2}


def upgrade(document: Document, arrays: list[np.ndarray]) -> Document:
    while document["format_version"] in _STEPS:
        document = _STEPS[document["format_version"]](document, arrays)
    return document


def _unbounded(item: Input, is_masked: bool) -> Extent:
    """Version 1 knew of its rows only which inputs had missing cells."""
    far, often = np.full(item.shape, np.inf), np.full(item.shape, is_masked)
    return Extent(-far, far, often, most_missing=int(often.sum()))


def with_model(saved: Saved, structure: Structure) -> Saved:
    """An upgraded file, completed by what versions 1 and 2 left to be read off the model."""
    if saved.format_version > 2:
        return saved
    guiding, scales = saved.guiding, saved.scaling.inputs
    # Only a layer's hidden bias counted as a network then.
    if any(p.declaration.role == "bias" for p in structure.used_parameters):
        guiding = replace(guiding, correlated=False, solved="none")
    elif guiding.solved == "unchosen" and not structure.observations:
        guiding = replace(guiding, solved="none")
    scaling = replace(
        saved.scaling,
        inputs={x.name: scales[x.name] for x in structure.inputs if x.name in scales},
        variables={x.name: scales[x.name] for x in structure.latents if x.name in scales},
    )
    extents = {x.name: _unbounded(x, x.name in saved.masked) for x in structure.fit_inputs}
    origin = replace(saved.origin, extents={**extents, **saved.origin.extents})
    return replace(saved, guiding=guiding, scaling=scaling, origin=origin)


def changed_terms_of_version_1(saved: Saved, program: Program, weights: Arrays) -> list[str]:
    """Its probe was each term's sum over two rows of ones."""
    rows = {}
    for item in program.structure.inputs:
        kinds = {support_of(site.rv).kind for site in program.structure.observers(item)}
        value = 0.5 if kinds & {"unit", "simplex"} else 1.0
        rows[item.name] = np.full((2, *item.shape), 0.0 if item.whole else value)
    found = {n: x.sum(keepdims=True) for n, x in terms_at(program, weights, rows, 2, frozenset())}
    # It was written with logarithms of small integers in half precision.
    return changed_terms(saved.probe_terms, found, tolerance=1e-3)

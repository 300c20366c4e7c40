"""From each released format to the next. A step describes the past, so it never changes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pm_vae._saving.archive import Document
from pm_vae._saving.probe import finite_digests


def _section(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}


def _option_from_1(option: Any) -> Document | None:
    if option is None:
        return None
    if option == "a Python function":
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
        slots = enumerate(_section(arrays, f"{prefix}optimizer/").values())
        return {
            "step": step,
            "weights": _section(arrays, f"{prefix}weights/"),
            "optimizer": [{"parameter": None, "number": i, "value": x} for i, x in slots],
        }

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
            "rows": "ones",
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


def _from_2(old: Document, stored: list[np.ndarray]) -> Document:
    """Version 2 held the terms of single training rows, and the labels of every dim."""
    train_probe = None
    if terms := old["train_probe"]:
        n_rows = max(values.size for values in terms.values())
        train_probe = {"n_rows": n_rows, "digests": finite_digests(terms)}
    return old | {"format_version": 3, "train_probe": train_probe, "label_digests": {}}


_STEPS: dict[int, Callable[[Document, list[np.ndarray]], Document]] = {1: _from_1, 2: _from_2}


def upgrade(document: Document, arrays: list[np.ndarray]) -> Document:
    while document["format_version"] in _STEPS:
        document = _STEPS[document["format_version"]](document, arrays)
    return document

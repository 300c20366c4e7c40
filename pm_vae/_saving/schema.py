"""The present format of the file, written out in full, and the check of a document against it.

Any change to `SCHEMA` needs a new `VERSION` and a step in `migrations`. In it, a type or a literal
stands for itself, a range for a whole number, a tuple for alternatives, ``[x]`` for a list of x,
``{str: x}`` for x by name, and any other dict for exactly those keys.
"""

import reprlib
from collections.abc import Iterator
from typing import get_args

import numpy as np

from pm_vae._base import limits
from pm_vae._marginal.calibration import METHODS
from pm_vae._saving.archive import Document
from pm_vae._variational.schedule import Shape
from pm_vae._variational.state import Stage

VERSION = 3

_STEP = range(limits.MOST_STEPS + 1)
_COUNT = range(1, 2**63)
_HASH = range(2**64)
_NUMBER = (int, float)
# An array of real numbers. np.ndarray allows labels too.
_REALS = np.floating
_BY_NAME = {str: _REALS}
_SCALES = {str: {"centre": _REALS, "unit": _REALS}}
# An objective, a guide or an optimizer. Only one that is built in can be made again from this.
_OPTION = {"name": str, "built_in": bool, "options": dict}
_STATE = {
    "step": _STEP,
    "weights": _BY_NAME,
    "optimizer": [{"parameter": (str, None), "number": _STEP, "value": np.number}],
}

SCHEMA = {
    "format": "pm_vae",
    "format_version": VERSION,
    "written_by": str,
    "recipe": (None, {"builder": str, "shapes": {str: [range(10**8)]}, "options": dict}),
    # None marks a q that was written in Python.
    "local_rv": {str: (None, _OPTION)},
    "settings": {
        "objective": _OPTION,
        "optimizer": _OPTION,
        "batch_size": _COUNT,
        "seed": _HASH,
        "backend": ("jax", "numba"),
        "dtype": ("float32", "float64"),
        "global_guide": ("meanfield", "fullrank"),
        "total_grad_norm_constraint": (None, *_NUMBER),
        "patience": (None, _COUNT),
        "validation_fraction": (None, float),
        "freeze": [str],
        "classifier_weight": (None, *_NUMBER),
    },
    "group": (None, {"variable": str, "axis": range(64)}),
    "is_series": bool,
    "guiding": {"full_rank": bool, "correlated": bool, "solved": ("none", "unchosen", "all")},
    "preconditioner": {"basis": (None, _REALS), "steps": (None, _REALS)},
    "posterior": (None, {"chol": _REALS, "noise": _REALS, "stride": _COUNT}),
    "frozen": {str: np.bool_},
    "calibration": (
        None,
        {
            "method": tuple(METHODS),
            "warnings": [str],
            "standard_errors": _BY_NAME,
            **dict.fromkeys(["draws_per_row", "divergences", "fixed_weights"], _HASH),
            **dict.fromkeys(["log_marginal_likelihood", "log_marginal_likelihood_error"], _REALS),
            **dict.fromkeys(["row_error", "pareto_k", "effective_size", "r_hat"], _REALS),
        },
    ),
    "masked": [str],
    "scaling": {
        "inputs": _SCALES,
        "log_inputs": _SCALES,
        "variables": _SCALES,
        "encoder_widths": {str: _COUNT},
    },
    "extents": {
        str: {"low": _REALS, "high": _REALS, "often_missing": np.bool_, "most_missing": _STEP}
    },
    "coords": {str: np.ndarray},
    "label_digests": {str: _HASH},
    "n_train": _COUNT,
    "train_fingerprint": _HASH,
    "validation_fingerprint": (None, "unknown", _HASH),
    "start": (None, _BY_NAME),
    "initial": (None, _BY_NAME),
    "constants": {str: {"form": _HASH, "digests": _REALS, "functions": [str]}},
    "probe": {"rows": _BY_NAME, "terms": _BY_NAME},
    "train_probe": (None, {"n_rows": range(1, 257), "digests": _BY_NAME}),
    "state": _STATE,
    "cycle": {
        "start": _STEP,
        "stop": _STEP,
        "peak": _NUMBER,
        "shape": get_args(Shape),
        "decay": float,
    },
    "course": (
        None,
        {
            "stage": get_args(Stage),
            "origin": _STEP,
            "due": _STEP,
            "base": (None, _STATE),
            "scores": _REALS,
            "best": (None, _STATE),
            "path": _REALS,
            "reason": str,
            "is_cut_short": bool,
        },
    ),
    "recovery": {
        "good": (None, _STATE),
        "undone": [{"start": _STEP, "stop": _STEP}],
        "needs_float64": bool,
    },
    "stopping": {"best": (None, _STATE), "best_score": _REALS, "waited": _STEP, "stopped": bool},
    "statistics": [
        {"kind": ("loss", "likelihood", "global_likelihood", "kl"), "name": str, "values": _REALS}
    ],
    "validation": {"steps": np.integer, "elbo": _REALS},
}


def _is_kind(value: object, spec: object) -> bool:
    if isinstance(spec, range):
        return type(value) is int and value in spec
    if isinstance(spec, list | dict):
        return isinstance(value, type(spec))
    if isinstance(spec, type) and issubclass(spec, np.generic):
        return isinstance(value, np.ndarray) and np.issubdtype(value.dtype, spec)
    return type(value) is spec or (type(value) is type(spec) and value == spec)


def _check(value: object, spec: object, place: str) -> None:
    choices = spec if isinstance(spec, tuple) else (spec,)
    fitting = [choice for choice in choices if _is_kind(value, choice)]
    if not fitting:
        ends = [f", outside {x.start} to {x.stop - 1:,}" for x in choices if isinstance(x, range)]
        raise ValueError(f"its {place} is {reprlib.repr(value)}{''.join(ends)}")
    spec = fitting[0]
    if isinstance(spec, list) and isinstance(value, list):
        for item in value:
            _check(item, spec[0], place)
    elif isinstance(spec, dict) and isinstance(value, dict):
        odd = spec.keys() ^ value.keys()
        if odd and str not in spec:
            raise ValueError(f"{min(odd)!r} is lacking or unknown in its {place or 'header'}")
        for key, item in value.items():
            _check(item, spec.get(str) or spec[key], f"{place} {key}".strip())


def _demands(document: Document) -> Iterator[tuple[str, object]]:
    """What must hold between entries, each under the name of the entry that is then wrong."""
    state, stopping, cycle = document["state"], document["stopping"], document["cycle"]
    step, settings, columns = state["step"], document["settings"], document["statistics"]
    yield f"step, {step:,},", all(x["values"].shape == (step,) for x in columns)
    yield "trace", not step or {x["name"] for x in columns} == {"", *document["probe"]["terms"]}
    yield "trace", all((x["kind"] == "loss") == (x["name"] == "") for x in columns)
    rows = document["probe"]["rows"]
    yield "probe", all(0 < len(x) <= 48 for x in rows.values())
    yield "cycle", cycle["start"] <= step <= cycle["stop"] and 0 <= cycle["peak"] <= 1
    states = [state, stopping["best"], document["recovery"]["good"]]
    if course := document["course"]:
        yield "course", course["origin"] <= step <= course["due"] <= cycle["stop"]
        yield "course", course["scores"].shape[1:] == (2,) and course["path"].ndim == 2
        states += [course["base"], course["best"]]
    for one in filter(None, states):
        arrays = [*one["weights"].values(), *(slot["value"] for slot in one["optimizer"])]
        yield "state", one["step"] <= step and all(np.isfinite(x).all() for x in arrays)
        yield (
            "best state",
            all(one["weights"][n].shape == x.shape for n, x in state["weights"].items()),
        )
    yield "batch_size", settings["batch_size"] <= document["n_train"]
    yield "validation_fraction", 0 <= (settings["validation_fraction"] or 0) < 1
    yield "total_grad_norm_constraint", (settings["total_grad_norm_constraint"] or 0) >= 0
    yield "validation", len(document["validation"]["steps"]) == len(document["validation"]["elbo"])
    posterior = document["posterior"] or {}
    for name in ("preconditioner", "posterior"):
        matrices = [x for x in (document[name] or {}).values() if isinstance(x, np.ndarray)]
        yield name, all(x.ndim == 2 and np.isfinite(x).all() for x in matrices)
    for name, mask in document["frozen"].items():
        shape = state["weights"][name].shape
        yield "frozen", np.broadcast_shapes(mask.shape, shape) == shape
    yield "calibration", (document["calibration"] is None) == (not posterior)
    if posterior:
        count, size = posterior["noise"].shape
        yield "posterior", count and posterior["chol"].shape == (size, size)
    yield "coords", all(x.ndim == 1 for x in document["coords"].values())
    for kind in ("inputs", "log_inputs", "variables"):
        scales = document["scaling"][kind].values()
        yield "scaling", all(np.isfinite([*x.values()]).all() for x in scales)


def check(document: Document) -> None:
    """Raise a ValueError that says which entry is off."""
    _check(document, SCHEMA, "")
    for name, is_met in _demands(document):
        if not is_met:
            raise ValueError(f"its {name} does not fit the rest")

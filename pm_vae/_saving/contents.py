"""A fit as a document of the present format, and its parts back from one."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from pm_vae._data.extent import Extent
from pm_vae._data.sample import Scale
from pm_vae._marginal.calibration import Calibration
from pm_vae._model.structure import Factor
from pm_vae._problem.scaling import Scaling
from pm_vae._q.form import GuideChoice, PosteriorAsNoise, Preconditioner
from pm_vae._saving import archive, migrations, options, privacy, probe, schema
from pm_vae._saving.archive import Document
from pm_vae._saving.saved import Saved
from pm_vae._variational.fit import Fit
from pm_vae._variational.history import History, Statistic
from pm_vae._variational.origin import Origin, TrainProbe
from pm_vae._variational.schedule import Cycle
from pm_vae._variational.state import Course, EarlyStopping, Recovery, Slot, TrainState

_KINDS_OF_SCALES = ("inputs", "log_inputs", "variables")


def _describe_scaling(scaling: Scaling) -> Document:
    def described(scales: Mapping[str, Scale]) -> Document:
        return {n: {"centre": np.asarray(x), "unit": np.asarray(u)} for n, (x, u) in scales.items()}

    scales = {kind: described(getattr(scaling, kind)) for kind in _KINDS_OF_SCALES}
    return {**scales, "encoder_widths": dict(scaling.encoder_widths)}


def _restore_scaling(found: Document) -> Scaling:
    scales = {kind: {n: Scale(**x) for n, x in found[kind].items()} for kind in _KINDS_OF_SCALES}
    return Scaling(**scales, encoder_widths=found["encoder_widths"])


def _describe_state(state: TrainState) -> Document:
    state = state.on_host()
    slots = [
        {"parameter": slot.parameter, "number": slot.number, "value": value}
        for slot, value in state.optimizer.items()
    ]
    return {"step": state.step, "weights": state.weights, "optimizer": slots}


def _restore_state(state: Document) -> TrainState:
    slots = {Slot(x["parameter"], x["number"]): x["value"] for x in state["optimizer"]}
    return TrainState(state["step"], state["weights"], slots)


def _describe_course(course: Course) -> Document:
    return vars(course) | {
        "base": course.base and _describe_state(course.base),
        "best": course.best and _describe_state(course.best),
        "scores": np.array(list(course.scores.items()), "float64").reshape(-1, 2),
    }


def _restore_course(found: Document) -> Course:
    states: Document = {x: found[x] and _restore_state(found[x]) for x in ("base", "best")}
    scores: Document = {"scores": {int(step): score for step, score in found["scores"].tolist()}}
    return Course(**found | states | scores)


def _describe_recovery(recovery: Recovery) -> Document:
    return {
        "good": recovery.good and _describe_state(recovery.good),
        "undone": [{"start": start, "stop": stop} for start, stop in recovery.undone],
        "needs_float64": recovery.needs_float64,
    }


def _restore_recovery(found: Document) -> Recovery:
    undone = tuple((run["start"], run["stop"]) for run in found["undone"])
    return Recovery(found["good"] and _restore_state(found["good"]), undone, found["needs_float64"])


def _describe_calibration(found: Calibration) -> Document:
    """JSON has no NaN, so its numbers go into arrays."""
    return {name: np.array(x) if isinstance(x, float) else x for name, x in vars(found).items()}


def _restore_calibration(found: Document) -> Calibration:
    numbers: Document = {name: float(x) for name, x in found.items() if isinstance(x, np.ndarray)}
    return Calibration(**found | numbers)


def origin_of(fit: Fit) -> Origin:
    """The fit's origin, with all that a file says of the rows in place of holding them."""
    origin, split = fit.origin, fit.split
    if split and split.validation:
        origin = replace(origin, validation_fingerprint=split.validation.fingerprint)
    if split is None:
        return origin
    terms = probe.probe_of_rows(fit.program, fit.weights, split.train)
    return replace(origin, train_fingerprint=split.train.fingerprint, train_probe=terms)


def save(fit: Fit, path: Path, is_locked: bool = False) -> None:
    program, origin, weights = fit.program, origin_of(fit), fit.weights
    stopping, validation, rows = fit.stopping, fit.history.validation, probe.made_up_rows(program)
    document = {
        "format": "pm_vae",
        "format_version": schema.VERSION,
        "written_by": probe.BUILT_BY,
        "recipe": origin.recipe,
        "local_rv": {name: options.describe_guide(x) for name, x in program.chosen.items()},
        "settings": options.describe_settings(fit.settings),
        "group": fit.structure.factor and fit.structure.factor._asdict(),
        "is_series": bool(fit.structure.series),
        "guiding": vars(program.guiding),
        "preconditioner": vars(program.preconditioner),
        "posterior": program.posterior and vars(program.posterior),
        "frozen": program.frozen,
        "calibration": fit.calibration and _describe_calibration(fit.calibration),
        "masked": sorted(item.name for item in program.masked),
        "scaling": _describe_scaling(privacy.scaling(program)),
        "extents": {name: extent._asdict() for name, extent in origin.extents.items()},
        "coords": privacy.column_labels(fit.structure),
        "label_digests": privacy.label_digests(fit.structure),
        "n_train": origin.n_train,
        "train_fingerprint": origin.train_fingerprint,
        "validation_fingerprint": origin.validation_fingerprint,
        "start": origin.start,
        "initial": origin.initial,
        "constants": {
            name: {"form": form, "digests": digests, "functions": functions}
            for name, (form, digests, functions) in probe.constants(fit.structure).items()
        },
        "probe": {"rows": rows, "terms": probe.probe(program, weights, rows)},
        "train_probe": origin.train_probe and origin.train_probe._asdict(),
        "state": _describe_state(fit.state),
        "cycle": vars(fit.cycle),
        "course": fit.course and _describe_course(fit.course),
        "recovery": _describe_recovery(fit.recovery),
        "stopping": {
            "best": stopping.best and _describe_state(stopping.best),
            "best_score": np.array(stopping.best_score),
            "waited": stopping.waited,
            "stopped": stopping.stopped,
        },
        "statistics": [
            {"kind": key.kind, "name": key.name, "values": values}
            for key, values in fit.history.statistics.items()
        ],
        "validation": {
            "steps": np.array(list(validation), "int64"),
            "elbo": np.array(list(validation.values()), "float64"),
        },
    }
    archive.write(path, document, is_locked)


def _restore(document: Document, version: int) -> Saved:
    stopping, validation = document["stopping"], document["validation"]
    facts = ["n_train", "recipe", "start", "initial"]
    facts += ["train_fingerprint", "validation_fingerprint"]
    train_probe = document["train_probe"] and TrainProbe(**document["train_probe"])
    extents = {name: Extent(**x) for name, x in document["extents"].items()}
    return Saved(
        format_version=version,
        written_by=document["written_by"],
        settings=options.restore_settings(document["settings"]),
        origin=Origin(
            extents=extents, train_probe=train_probe, **{key: document[key] for key in facts}
        ),
        guides={name: options.restore_guide(x) for name, x in document["local_rv"].items()},
        factor=document["group"] and Factor(**document["group"]),
        is_series=document["is_series"],
        guiding=GuideChoice(**document["guiding"]),
        preconditioner=Preconditioner(**document["preconditioner"]),
        posterior=document["posterior"] and PosteriorAsNoise(**document["posterior"]),
        frozen=document["frozen"],
        calibration=document["calibration"] and _restore_calibration(document["calibration"]),
        masked=document["masked"],
        scaling=_restore_scaling(document["scaling"]),
        coords=document["coords"],
        label_digests=document["label_digests"],
        constants={name: probe.Constants(**x) for name, x in document["constants"].items()},
        probe_rows=document["probe"]["rows"],
        probe_terms=document["probe"]["terms"],
        state=_restore_state(document["state"]),
        cycle=Cycle(**document["cycle"]),
        stopping=EarlyStopping(
            stopping["best"] and _restore_state(stopping["best"]),
            float(stopping["best_score"]),
            stopping["waited"],
            stopping["stopped"],
        ),
        course=document["course"] and _restore_course(document["course"]),
        recovery=_restore_recovery(document["recovery"]),
        history=History(
            {Statistic(x["kind"], x["name"]): x["values"] for x in document["statistics"]},
            dict(zip(validation["steps"].tolist(), validation["elbo"].tolist())),
        ),
    )


def damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{str(path)!r} is not a complete file from approx.save: it is cut short, damaged, edited "
        f"or of another kind ({str(error).strip()[:300]}). Copy it again from where it was saved, "
        "or name another file."
    )


def read(path: Path) -> Saved:
    with path.open("rb") as file:
        try:
            document, arrays = archive.read(file)
            version = document["format_version"]
            if document["format"] != "pm_vae" or version <= schema.VERSION:
                document = migrations.upgrade(document, arrays)
                schema.check(document)
                return _restore(document, version)
        except Exception as error:  # zipfile, NumPy and json each have their own ways to fail
            raise damaged(path, error) from error
    raise ValueError(
        f"{str(path)!r} has format version {version}, but this pm_vae reads up to "
        f"{schema.VERSION}. Upgrade pm_vae."
    )

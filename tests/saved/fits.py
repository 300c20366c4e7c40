"""The fits in this folder. ``python -m tests.saved.fits 2`` writes those of a new format version.

A file is written once, by the release that brought its version, and never again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pymc as pm

import pm_vae as pv

FOLDER = Path(__file__).parent
# Made without a generator, whose stream NumPy may change.
WAVE = np.sin(np.arange(40)[:, None] * np.arange(1, 7) ** 1.5)
COUNTS = np.floor(4 * WAVE**2)
HOLED = np.where(WAVE > 0.9, np.nan, WAVE)
BATCH = np.array(["a", "b"] * 20)
SMALL = {"z": pv.guides.Diagonal(hidden=[4])}

# Each builder's call, its rows, and the options of its fit.
BUILDERS = {
    "vae": (
        lambda: pv.models.vae(
            WAVE, 2, hidden=[4], likelihood="student_t", covariates=COUNTS[:, 0], weight_sigma=1.0
        ),
        {"x": WAVE, "covariates": COUNTS[:, 0]},
        {"local_rv": {"z": pv.guides.IAF(1, 4, hidden=[4])}},
    ),
    "conv_vae": (
        lambda: pv.models.conv_vae(WAVE.reshape(40, 2, 3) > 0, 2, channels=[2]),
        WAVE.reshape(40, 2, 3) > 0,
        {},
    ),
    "mixture_vae": (lambda: pv.models.mixture_vae(WAVE > 0, 2, 2, hidden=[4]), WAVE > 0, {}),
    "factor_analysis": (
        lambda: pv.models.factor_analysis(HOLED, 2),
        HOLED,
        {"local_rv": {"z": pv.guides.LowRank(1, hidden=[4])}, "objective": pv.IWAE(3)},
    ),
    "item_response": (
        lambda: pv.models.item_response(WAVE > 0),
        WAVE > 0,
        {
            "local_rv": {"ability": pv.guides.Diagonal(hidden=[4])},
            "obj_optimizer": pm.adagrad_window(learning_rate=0.01),
        },
    ),
    "topic_model": (
        lambda: pv.models.topic_model(COUNTS, 3),
        COUNTS,
        {"local_rv": {"theta": pv.guides.FullRank(hidden=[4])}, "validation": 0.25},
    ),
    "count_vae": (
        lambda: pv.models.count_vae(COUNTS, 2, batch=BATCH, hidden=[4]),
        {"x": COUNTS, "batch": BATCH},
        {},
    ),
}


def _written():
    with pm.Model() as model:
        x = pm.Data("x", WAVE)
        z = pm.Normal("z", pm.Normal("centre"), pm.HalfNormal("spread"), shape=(x.shape[0], 1))
        pm.Normal("obs", z * pv.param("w", np.ones(6)), pv.param("s", 1.0, "positive"), observed=x)
    return model


def _grouped():
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("centre"), pm.HalfNormal("spread"), shape=20)
        rate = pm.math.exp(u[pm.Data("idx", np.arange(40) ** 2 % 20)] + WAVE[:, 0])
        pm.Poisson("obs", rate, observed=COUNTS[:, 1])
    return model


CHECKPOINTS = {
    "default": lambda: {
        "model": pv.models.vae(WAVE > 0, 2, hidden=[4]),
        "objective": pv.ELBO(beta=pv.Warmup(30)),
        "validation": 0.25,
        "patience": 50,
    },
    "adam": lambda: {
        "model": _written(),
        "obj_optimizer": pm.adam(learning_rate=0.01),
        "validation": WAVE[:8] / 2,
        "start": {"centre": 0.5},
        "global_guide": "fullrank",
    },
    # Its default optimizer is Adam in format 1, and SOAP after.
    "deep": lambda: {
        "model": pv.models.vae(np.tile(WAVE, (250, 1)), 2, hidden=[4, 4], likelihood="normal"),
        "dtype": "float64",
    },
}
# These came with format 2.
LATER_CHECKPOINTS = {"grouped": lambda: {"model": _grouped(), "group": "idx", "local_rv": None}}


def run_checkpoint(name, path, **options):
    common = {"local_rv": SMALL, "batch_size": 10, "random_seed": 1, "progressbar": False}
    return pv.fit(
        40, checkpoint=path, **common | (CHECKPOINTS | LATER_CHECKPOINTS)[name]() | options
    )


def _interrupt(approx, losses, i):
    if i == 17:
        raise KeyboardInterrupt


def write(version, names):
    for name in names or [*BUILDERS, *CHECKPOINTS, *LATER_CHECKPOINTS]:
        is_checkpoint = name not in BUILDERS
        kind = "checkpoint_" if is_checkpoint else ""
        path = FOLDER / f"format{version}_{kind}{name}.npz"
        if path.exists():
            continue
        if is_checkpoint:
            run_checkpoint(name, path, callbacks=[_interrupt])
            with tempfile.TemporaryDirectory() as folder:
                approx = run_checkpoint(name, shutil.copy(path, folder))
        else:
            build, _, options = BUILDERS[name]
            approx = pv.fit(
                20, model=build(), batch_size=10, random_seed=1, progressbar=False, **options
            )
            approx.save(path)
        expected = {"hist": approx.hist.tolist(), "elbo": approx.elbo()["elbo"].values[:5].tolist()}
        expected["next_hist"] = approx.refine(5, progressbar=False).hist[-5:].tolist()
        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(sys.argv[1], sys.argv[2:])

"""The further kinds of fit in this folder. ``python -m tests.saved.kinds 3`` writes a version's.

A file is written once, by the release that brought its version, and never again.
"""

import json
import sys

import numpy as np
import pandas as pd
import pymc as pm

import pm_vae as pv
from tests.saved.fits import BATCH, COUNTS, FOLDER, SMALL, WAVE

COMMON = {"batch_size": 10, "random_seed": 1, "progressbar": False}
TABLE = pd.DataFrame(
    {
        "height": 170 + 10 * WAVE[:, 0],
        "income": np.exp(8 + 2 * WAVE[:, 1]),
        "visits": np.floor(6 * WAVE[:, 2] ** 4),
        "smoker": WAVE[:, 3] > 0,
        "town": np.array(["Oslo", "Bergen", "Bodø", "Oslo"])[COUNTS[:, 4].astype(int)],
        "grade": pd.Categorical.from_codes(COUNTS[:, 5].astype(int), list("dcba"), ordered=True),
    },
    index=[f"person {i}" for i in range(40)],
)
TABLE.loc[TABLE.index[::7], ["height", "town"]] = None
LABELS = pd.Series(BATCH).where(WAVE[:, 0] > -0.5)
VISITS = pd.DataFrame(
    {
        "id": np.arange(40) // 7,
        "day": pd.date_range("2024-01-01", periods=40),
        "batch": BATCH,
        "level": WAVE[:, 0],
    }
)
DATED = TABLE.assign(
    county=TABLE.town.map({"Oslo": "east", "Bergen": "west", "Bodø": "north"}),
    born=pd.Timestamp("1980-01-01") + pd.to_timedelta(np.round(3000 * WAVE[:, 5]), "D"),
)
QUERY = {"x": COUNTS[::-1], "batch": np.array(["b", "c"] * 20)}


def clinics():
    """Labelled groups, a second labelled factor, and a point estimate."""
    coords = {"patient": [f"patient {i}" for i in range(10)], "ward": ["north", "south"]}
    with pm.Model(coords=coords) as model:
        u = pm.Normal("u", 0, pm.HalfNormal("spread"), dims="patient")
        level = pm.Normal("level", dims="ward")[pm.Data("ward_of", (WAVE[:, 2] > 0) * 1)]
        slope = pv.param("slope", 0.0) * pm.Data("dose", WAVE[:, 0])
        rate = pm.math.exp(u[pm.Data("idx", np.arange(40) % 10)] + level + slope)
        pm.Poisson("obs", rate, observed=COUNTS[:, 1])
    return model


def missing_covariate():
    with pm.Model() as model:
        held = pv.Data("doses", np.where(WAVE[:, 3] > 0.7, np.nan, WAVE[:, 0]))
        dose = pm.Normal("dose", pm.Normal("centre"), 1, observed=held)
        pm.Normal("obs", pm.Normal("slope") * dose, 1, observed=WAVE[:, 0] + WAVE[:, 1])
    return model


def birth_years():
    with pm.Model() as model:
        year = pm.Data("year", np.round(1970 + 20 * WAVE[:, 0]))
        mean = pm.Normal("intercept", 0, 1000) + pm.Normal("slope") * year
        pm.Normal("obs", mean, pv.param("s", 1.0, "positive"), observed=WAVE[:, 0] + WAVE[:, 1])
    return model


def chains():
    with pm.Model() as model:
        y = pv.Data("y", np.where(np.arange(6) < 3 + COUNTS[:, :1], WAVE, np.nan), ("row", "week"))
        rho, first = pm.Normal("rho", 0, 0.5, shape=1), pm.Normal.dist()
        z = pm.AR("z", rho, 0.5, init_dist=first, dims=("row", "week"))
        pm.Normal("obs", z, pv.param("s", 1.0, "positive"), observed=y)
    return model


def _deep_markov():
    options = {"likelihood": "normal", "unit": "id", "time": "day", "covariates": ["batch"]}
    model = pv.models.sequence_vae(VISITS, 2, hidden=[4], **options)
    return pv.fit(20, model=model, local_rv={"z": pv.guides.Recurrent(hidden=[4])}, **COMMON)


def _mapped():
    atlas = pv.fit(20, model=pv.models.count_vae(COUNTS, 2, batch=BATCH, hidden=[4]), **COMMON)
    return pv.fit(20, start=atlas, data=QUERY, freeze=True, **COMMON)


def _by_soap():
    model = pv.models.vae(WAVE > 0, 2, hidden=[4])
    options = {"local_rv": SMALL, "obj_optimizer": pv.SOAP(), "dtype": "float64"}
    return pv.fit(30, model=model, **options, **COMMON)


# What makes each fit, and the arguments with which `load` opens it.
KINDS = {
    "calibrated": (
        lambda: pv.fit(20, model=clinics(), group="idx", **COMMON).calibrate(
            100, progressbar=False
        ),
        lambda: {"model": clinics()},
    ),
    "tabular_vae": (
        lambda: pv.fit(20, model=pv.models.tabular_vae(TABLE, 2, hidden=[4]), **COMMON),
        lambda: {"data": TABLE},
    ),
    "missing_covariate": (
        lambda: pv.fit(20, model=missing_covariate(), **COMMON),
        lambda: {"model": missing_covariate()},
    ),
    "missing_labels": (
        lambda: pv.fit(20, model=pv.models.vae(WAVE > 0, 2, hidden=[4], labels=LABELS), **COMMON),
        lambda: {"data": {"x": WAVE > 0, "labels": LABELS}},
    ),
    "soap": (_by_soap, lambda: {"data": WAVE > 0}),
    "frozen": (_mapped, lambda: {"data": QUERY}),
    "raw_covariates": (
        lambda: pv.fit(100, model=birth_years(), **COMMON),
        lambda: {"model": birth_years()},
    ),
}
# These came with format 3.
LATER_KINDS = {
    "chains": (lambda: pv.fit(20, model=chains(), **COMMON), lambda: {"model": chains()}),
    "sequence_vae": (_deep_markov, lambda: {"data": VISITS}),
    "dated_table": (
        lambda: pv.fit(20, model=pv.models.tabular_vae(DATED, 2, hidden=[4]), **COMMON),
        lambda: {"data": DATED},
    ),
    "own_length": (
        lambda: pv.fit(model=pv.models.vae(WAVE, 2, likelihood="normal"), **COMMON),
        lambda: {"data": WAVE},
    ),
}


def answers(approx):
    """What a fit must still say once it is opened."""
    found = {"hist": approx.hist, "elbo": approx.elbo()["elbo"].values[:5]}
    found |= {f"estimate of {name}": np.ravel(x)[:5] for name, x in approx.point_estimates.items()}
    if approx.mean.eval().size:
        found |= {"mean": approx.mean.eval(), "cov": approx.cov.eval()}
    if calibration := approx.calibration:
        found["log_marginal_likelihood"] = np.array(calibration.log_marginal_likelihood)
        found["standard_error"] = calibration.standard_errors["slope"]
        found["draws"] = (
            approx.sample(5, var_names=["spread"], calibrate=False).posterior["spread"].values
        )
    return {name: x.tolist() for name, x in found.items()}


def write(version):
    for name, (make, _) in (KINDS | LATER_KINDS).items():
        path = FOLDER / f"format{version}_{name}.npz"
        if not path.exists():
            approx = make()
            approx.save(path)
            path.with_suffix(".json").write_text(json.dumps(answers(approx)) + "\n")


if __name__ == "__main__":
    write(sys.argv[1])

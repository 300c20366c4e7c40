"""A simulated trial like toenail: a yes or no at each visit, and an effect for each patient."""

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit


def visits(sizes: np.ndarray, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(len(sizes)), sizes)
    treated, time = rng.integers(2, size=len(sizes))[patient], rng.uniform(0, 12, len(patient))
    logit = -1.6 - 0.2 * treated - 0.4 * time - 0.14 * treated * time
    y = rng.random(len(patient)) < expit(logit + rng.normal(0, 4, len(sizes))[patient])
    return pd.DataFrame({"patient": patient, "treated": treated, "time": time, "y": y * 1})


def patients(count: int) -> pd.DataFrame:
    """With 2 to 10 visits each."""
    return visits(np.random.default_rng(1).integers(2, 11, count))


def model(frame: pd.DataFrame) -> pm.Model:
    x = np.c_[np.ones(len(frame)), frame.treated, frame.time, frame.treated * frame.time]
    with pm.Model() as declared:
        u = pm.Normal("u", 0, pm.HalfNormal("tau", 5), shape=frame.patient.nunique())
        logit = x @ pm.Normal("b", 0, 5, shape=4) + u[pm.Data("idx", frame.patient.to_numpy())]
        pm.Bernoulli("y", logit_p=logit, observed=frame.y.to_numpy())
    return declared

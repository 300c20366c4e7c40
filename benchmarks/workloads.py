"""The models that are timed, written in pm_vae with named weights that the peers can copy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

import pm_vae as pv


@dataclass
class Work:
    # "dense", "conv" or "irt".
    network: str
    data: np.ndarray
    batch_size: int = 128
    n_draws: int = 1
    # Grey levels, binarized afresh for each batch.
    fresh: bool = False
    rate: float = 1e-3

    def model(self) -> tuple[pm.Model, dict[str, Any]]:
        with pm.Model() as model:
            x = pm.Data("x", np.zeros((2, *self.data.shape[1:])))
            out = {"dense": _dense, "conv": _conv, "irt": _irt}[self.network](x)
        size = out.type.shape[1] // 2
        return model, {"z": (out[:, :size], out[:, size:])}

    def fit(self, n: int, progressbar: bool = False) -> pv.AmortizedApproximation:
        model, local_rv = self.model()
        return pv.fit(
            n,
            model=model,
            local_rv=local_rv,
            data=pv.Binarized(self.data) if self.fresh else self.data,
            batch_size=self.batch_size,
            objective=pv.IWAE(self.n_draws) if self.n_draws > 1 else None,
            obj_optimizer=pm.adam(learning_rate=self.rate),
            random_seed=0,
            progressbar=progressbar,
        )


def _dense(x: Any) -> Any:
    z = pm.Normal("z", 0, 1, shape=(x.shape[0], 20))
    pm.Bernoulli("obs", logit_p=pv.nets.MLP([400, 784], name="dec")(z), observed=x)
    return pv.nets.MLP([400, 40], name="enc")(x)


def _irt(x: Any) -> Any:
    z = pm.Normal("z", 0, 1, shape=(x.shape[0], 1))
    logit = pv.param("a", np.ones(20)) * z + pv.param("b", np.zeros(20))
    pm.Bernoulli("obs", logit_p=logit, observed=x)
    return pv.nets.MLP([64, 2], name="enc")(x)


def _conv(x: Any) -> Any:
    nets = pv.nets
    encoder = nets.Sequential(
        *(nets.Conv2D(64, k, activation="relu", name=f"enc.{i}") for i, k in enumerate((3, 1, 3))),
        lambda h: h.reshape((-1, 24 * 24 * 64)),
        nets.Dense(128, "relu", name="enc.3"),
        nets.Dense(4, name="enc.4"),
    )
    decoder = nets.Sequential(
        nets.Dense(128, "relu", name="dec.0"),
        nets.Dense(24 * 24 * 64, "relu", name="dec.1"),
        lambda h: h.reshape((-1, 24, 24, 64)),
        nets.ConvTranspose2D(64, 3, activation="relu", name="dec.2"),
        nets.ConvTranspose2D(64, 1, activation="relu", name="dec.3"),
        nets.ConvTranspose2D(1, 3, name="dec.4"),
    )
    z = pm.Normal("z", 0, 1, shape=(x.shape[0], 2))
    pm.Normal("obs", pt.sigmoid(decoder(z)), 0.1, observed=x)
    return encoder(x)


def binarize(levels: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    return (rng.integers(255, size=levels.shape, dtype="uint8") < levels).view("uint8")


def responses(n_rows: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    logit = rng.uniform(0.5, 2, 20) * rng.normal(size=(n_rows, 1)) + rng.normal(size=20)
    return (rng.random(logit.shape) < expit(logit)).view("uint8")


def work(name: str) -> Work:
    if name == "irt":
        return Work("irt", responses(100_000))
    images = pv.datasets.mnist().x_train
    if name == "conv":
        return Work("conv", images[..., None] / np.float32(255), batch_size=64, rate=1e-4)
    levels = images.reshape(-1, 784)
    if name == "fresh":
        return Work("dense", levels, fresh=True)
    return Work("dense", binarize(levels), n_draws=50 if name == "iwae" else 1)

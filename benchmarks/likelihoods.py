"""Test likelihoods on MNIST, binarized afresh: ``python -m benchmarks.likelihoods elbo``.

The last 1,000 training images are validation rows. ``--no-test`` scores only those, for choosing
settings.
"""

import argparse
import math
import resource
import time

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pm_vae as pv
from pm_vae.nets import MLP, Dense, Sequential


def burda(steps: int) -> dict:
    """Two tanh layers of 200 on each side, and 50 latent dimensions."""
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((2, 784)))
        z = pm.Normal("z", 0, 1, shape=(x.shape[0], 50))
        pm.Bernoulli("obs", logit_p=MLP([200, 200, 784], "tanh")(z), observed=x)
    encoder = Sequential(Dense(200, "tanh"), Dense(200, "tanh"))
    return {"model": model, "local_rv": {z: pv.guides.Diagonal(network=encoder)}}


def _gated(size: int) -> Sequential:
    return Sequential(Dense(2 * size), lambda h: h[:, :size] * pt.sigmoid(h[:, size:]))


def mixture_and_flow(steps: int) -> dict:
    """Gated layers, a learned mixture prior, and a flow for q."""
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((2, 784)))
        z = pv.priors.mixture("z", 100, shape=(x.shape[0], 32))
        pm.Bernoulli("obs", logit_p=Sequential(_gated(300), _gated(300), Dense(784))(z), observed=x)
    encoder = Sequential(_gated(300), _gated(300))
    # Half the default rate, and clipping: networks this deep can diverge in a long fit.
    rate = pytensor.shared(0.0)

    def schedule(approx: object, losses: np.ndarray, step: int) -> None:
        rate.set_value(1.5e-3 * min(step / 200, 1, 1.5 * (1 - step / steps)))

    return {
        "model": model,
        "local_rv": {z: pv.guides.IAF(2, 128, network=encoder)},
        "obj_optimizer": pm.adam(learning_rate=rate, beta2=0.99),
        "total_grad_norm_constraint": 1000,
        "callbacks": [schedule],
    }


def _gate(size: int):
    """A gated layer in two halves, each narrow enough for SOAP to rotate."""
    value, gate = Dense(size, lambda h: h), Dense(size, lambda h: pt.sigmoid(h))
    return lambda h: value(h) * gate(h)


def _contexts(x):
    """For each pixel, its 12 nearest earlier pixels as a binary number, and the next 12."""
    image = pt.zeros((x.shape[0], 31, 34))[:, 3:, 3:-3].set(x.reshape((-1, 28, 28)))
    earlier = [(i, j) for i in range(4) for j in range(7) if (i, j) < (3, 3)]
    earlier.sort(key=lambda place: math.dist(place, (3, 3)))
    for ring in earlier[:12], earlier[12:]:
        code = sum(2**k * image[:, i : i + 28, j : j + 28] for k, (i, j) in enumerate(ring))
        yield code.reshape((-1, 784)).astype("int32")


def with_contexts(steps: int) -> dict:
    """The same, and each pixel's logit is scaled and shifted by the pixels before it."""
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((2, 784)))
        z = pv.priors.mixture("z", 100, shape=(x.shape[0], 32))
        logit = Sequential(_gate(300), _gate(300), Dense(784))(z)
        near, far = _contexts(x)
        gain, shift, far_shift = (pv.param(n, np.zeros(4096)) for n in ("gain", "near", "far"))
        logit = logit * (1 + gain[near] / 4) + shift[near] + far_shift[far] / 2
        pm.Bernoulli("obs", logit_p=logit, observed=x)
    return {
        "model": model,
        "local_rv": {z: pv.guides.IAF(2, 128, network=Sequential(_gate(300), _gate(300)))},
        "objective": pv.ELBO(kl="monte_carlo", beta=pv.Warmup(steps // 20)),
        "obj_optimizer": pv.SOAP(weight_decay=0.02),
    }


# The model, the draws of IWAE, the epochs and the batch size.
RUNS = {
    "elbo": (burda, 1, 400, 256),
    "iwae": (burda, 5, 120, 128),
    "gated": (mixture_and_flow, 5, 160, 128),
    "best": (with_contexts, 1, 120, 256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RUNS)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--no-test", action="store_true")
    parser.add_argument("--checkpoint", help="a file from which a stopped run resumes")
    options = parser.parse_args()
    build, n_draws, epochs, batch_size = RUNS[options.name]
    epochs, images = options.epochs or epochs, pv.datasets.mnist()
    train, held_out = np.split(images.x_train.reshape(-1, 784), [59_000])
    steps, start = epochs * math.ceil(len(train) / batch_size), time.perf_counter()
    elbo = pv.ELBO(kl="monte_carlo", stl=True, beta=pv.Warmup(steps // 20))
    approx = pv.fit(
        epochs=epochs,
        **{"objective": pv.IWAE(n_draws) if n_draws > 1 else elbo} | build(steps),
        data=pv.Binarized(train),
        batch_size=batch_size,
        checkpoint=options.checkpoint,
        random_seed=1,
    )
    processor = resource.getrusage(resource.RUSAGE_SELF).ru_utime
    print(f"Training: {time.perf_counter() - start:.0f} s, {processor:.0f} s of processor time")
    print(
        f"Active dimensions: {int(approx.latent_usage(pv.Binarized(held_out))['z_active'].sum())}"
    )
    rows = {"Validation": held_out, "Test": images.x_test.reshape(-1, 784)}
    for name, x in list(rows.items())[: 1 if options.no_test else 2]:
        found = approx.log_evidence(pv.Binarized(x), 5000, method="importance")
        nll, gap = -found["log_evidence"].to_numpy(), float(found["gap"].mean())
        error = nll.std() / np.sqrt(len(nll))
        print(f"{name} NLL: {nll.mean():.2f} ± {error:.2f}, gap to the ELBO {gap:.2f}", flush=True)


if __name__ == "__main__":
    main()

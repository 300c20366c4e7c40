"""S. Karita's PyMC3 convolutional VAE: ``python -m benchmarks.pymc3_example [--original]``."""

import argparse

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pm_vae as pv
from pm_vae.nets import Conv2D, ConvTranspose2D, Dense, Sequential


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", help="a file from which a stopped run resumes")
    parser.add_argument("--original", action="store_true", help="its own start, rate and length")
    parser.add_argument("--steps", type=int, default=3000, help="with our defaults")
    options = parser.parse_args()
    init = "glorot" if options.original else "auto"
    images = pv.datasets.mnist()
    train, test = (x[:, None] / np.float32(255) for x in (images.x_train, images.x_test))

    encoder = Sequential(
        lambda x: x.transpose(0, 2, 3, 1),
        *(Conv2D(64, size, activation="relu", init=init) for size in (3, 1, 3)),
        lambda h: h.reshape((-1, 24 * 24 * 64)),
        Dense(128, "relu", init=init),
        Dense(4, init=init),
    )
    decoder = Sequential(
        Dense(128, "relu", init=init),
        Dense(24 * 24 * 64, "relu", init=init),
        lambda h: h.reshape((-1, 24, 24, 64)),
        *(ConvTranspose2D(64, size, activation="relu", init=init) for size in (3, 1)),
        ConvTranspose2D(1, 3, activation="sigmoid", init=init),
        lambda x: x.transpose(0, 3, 1, 2),
    )
    xs = pt.tensor("xs", shape=(None, 1, 28, 28))
    out = encoder(xs)
    with pm.Model():
        zs = pm.Normal("zs", mu=0, sigma=1, shape=(64, 2))
        pm.Normal("xs_", mu=decoder(zs), sigma=0.1, observed=xs, total_size=len(train))
        approx = pv.fit(
            10_000 if options.original else options.steps,
            local_rv={zs: (out[:, :2], out[:, 2:])},
            more_obj_params=encoder.params + decoder.params,
            obj_optimizer=pm.adam(learning_rate=1e-4) if options.original else None,
            more_replacements={xs: pm.Minibatch(train, batch_size=64)},
            checkpoint=options.checkpoint,
            random_seed=1,
        )
    for n in (1000, 250):
        print(f"Mean loss of the last {n:,} steps: {approx.hist[-n:].mean() / len(train):.1f} nats")
    print(f"Negative test ELBO: {-approx.elbo(test, 1)['elbo'].mean():.1f} nats")


if __name__ == "__main__":
    main()

"""Fit a variational autoencoder to images, print its held-out ELBO, and draw it."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage, special

import pm_vae as pv


def _large_digits() -> pv.datasets.Images:
    """The digits at 24×24. Their 8×8 levels count the ink of a bitmap, which this redraws."""

    def redrawn(x: np.ndarray) -> np.ndarray:
        smooth = ndimage.zoom(x / 255, (1, 3, 3), mode="grid-constant", grid_mode=True)
        return np.round(255 * special.expit(20 * (smooth - 0.5))).astype("uint8")

    images = pv.datasets.digits()
    return images._replace(x_train=redrawn(images.x_train), x_test=redrawn(images.x_test))


_DATA = {
    "digits": _large_digits,
    "mnist": pv.datasets.mnist,
    "fashion-mnist": pv.datasets.fashion_mnist,
}


def _draw(approx: pv.AmortizedApproximation, images: pv.datasets.Images, folder: Path) -> None:
    from matplotlib.figure import Figure

    plots = pv.plots
    test = pv.Binarized(images.x_test)
    one_of_each = pv.Binarized(images.x_test[np.unique(images.y_test, return_index=True)[1]])
    pictures: dict[str, tuple[tuple[float, float], Callable[..., object]]] = {
        "elbo_trace": ((7, 4), plots.elbo_trace),
        "reconstructions": ((8, 2), partial(plots.reconstructions, data=one_of_each)),
        "samples": ((8, 3.3), partial(plots.samples, n=40, columns=10)),
        "latent_space": ((7, 5.5), partial(plots.latent_space, data=test, labels=images.y_test)),
    }
    for name, (size, plot) in pictures.items():
        figure = Figure(size, layout="constrained")
        plot(approx, ax=figure.subplots())
        figure.savefig(folder / f"{name}.png", dpi=110)
        print(f"Wrote {folder / name}.png")


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m pm_vae", description=__doc__)
    parser.add_argument("--data", choices=_DATA, default="digits", help="default: digits, offline")
    parser.add_argument(
        "--out", type=Path, default="pm_vae_output", metavar="DIR", help="default: %(default)s"
    )
    options = parser.parse_args(arguments)
    try:
        images = _DATA[options.data]()
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")

    train, test = pv.Binarized(images.x_train), pv.Binarized(images.x_test)
    if options.data == "digits":
        # So few images leave holes in a Gaussian prior, whose samples are then no digits.
        latent = 6
        epochs = 120
        model = pv.models.mixture_vae(train, 20, latent)
    else:
        latent = 20
        epochs = 10
        model = pv.models.vae(train, latent)
    print(f"Fitting {latent} latent dimensions to {len(images.x_train):,} images of {options.data}")
    approx = pv.fit(epochs=epochs, model=model, validation=test, random_seed=1)
    print(f"Held-out ELBO: {approx.elbo(test)['elbo'].mean():.2f} nats per image")
    _draw(approx, images, options.out)


if __name__ == "__main__":
    _main()

"""Image data sets for examples and benchmarks.

Each loader returns `Images`. MNIST and Fashion-MNIST come from ``<name>.npz`` in the folder that
the environment variable ``PM_VAE_DATA`` names, or else from OpenML through scikit-learn.
"""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

__all__ = ["Images", "digits", "fashion_mnist", "mnist"]


class Images(NamedTuple):
    """Grey images as ``uint8`` from 0 to 255, of shape (rows, height, width), and their classes."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def digits() -> Images:
    """The 8×8 digits that ship with scikit-learn (Alpaydin and Kaynak): 1,437 and 360 rows.

    Every fifth image is a test image. It needs no network.
    """
    from sklearn.datasets import load_digits

    bunch = load_digits()
    x = np.round(bunch.images * 255 / 16).astype("uint8")
    is_test = np.arange(len(x)) % 5 == 0
    return Images(x[~is_test], bunch.target[~is_test], x[is_test], bunch.target[is_test])


def mnist() -> Images:
    """MNIST's 28×28 digits (LeCun, Cortes and Burges): 60,000 and 10,000 rows."""
    return _load("mnist", "mnist_784")


def fashion_mnist() -> Images:
    """Fashion-MNIST's 28×28 clothes (Xiao, Rasul and Vollgraf): 60,000 and 10,000 rows."""
    return _load("fashion-mnist", "Fashion-MNIST")


def _load(name: str, openml_name: str) -> Images:
    folder = os.environ.get("PM_VAE_DATA")
    path = Path(folder, f"{name}.npz") if folder else None
    if path is not None and path.exists():
        with np.load(path) as file:
            lacking = [key for key in Images._fields if key not in file]
            if lacking:
                raise ValueError(f"{path} lacks the arrays {lacking}. Save it with all four.")
            return Images(*(file[key] for key in Images._fields))

    from sklearn.datasets import fetch_openml

    try:
        x, y = fetch_openml(openml_name, version=1, return_X_y=True, as_frame=False, n_retries=1)
    except OSError as error:
        raise OSError(
            f"Could not download {name} from OpenML ({error}). Go online, or put {name}.npz, with "
            "the arrays x_train, y_train, x_test and y_test, in a folder and set the environment "
            f"variable PM_VAE_DATA to it{f' (now {folder!r})' if folder else ''}. The digits data "
            "needs no network."
        ) from error
    x = x.astype("uint8").reshape(-1, 28, 28)
    y = y.astype("int64")
    return Images(x[:60_000], y[:60_000], x[60_000:], y[60_000:])

"""MNIST with 100 labels for each class: ``python -m benchmarks.semi_supervised``."""

import argparse
import time

import numpy as np

import pm_vae as pv


def error(seed: int) -> float:
    images, rng = pv.datasets.mnist(), np.random.default_rng(seed)
    labels = np.full(len(images.y_train), np.nan)
    for digit in range(10):
        labels[rng.choice(np.flatnonzero(images.y_train == digit), 100, replace=False)] = digit
    model = pv.models.vae(pv.Binarized(images.x_train), labels=labels)
    approx = pv.fit(model=model, random_seed=seed, progressbar=False)
    found = approx.encode(images.x_test > 127)["label_probs"].idxmax("label_category")
    return float(np.mean(found != images.y_test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    for seed in parser.parse_args().seeds:
        start = time.perf_counter()
        print(f"seed {seed}: {error(seed):.2%} in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()

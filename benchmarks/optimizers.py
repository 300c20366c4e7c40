"""Adam beside SOAP on held-out rows: ``python -m benchmarks.optimizers cells text``."""

import argparse
import os
import time
from pathlib import Path

import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer

import pm_vae as pv
from benchmarks import pbmc


def cells(hidden: list[int]) -> tuple:
    train = pbmc.split()[0]
    return pv.models.count_vae(train[500:].copy(), hidden=hidden), train[:500].copy(), 1200, 1


def text(hidden: list[int]) -> tuple:
    path = Path(os.environ["PM_VAE_DATA"], "bbc_news_corpus.tsv")
    tokens = pd.read_csv(path, sep="\t", header=None)[0].sample(frac=1, random_state=0)
    words = CountVectorizer(analyzer=str.split, max_features=1000).fit_transform(tokens)
    return pv.models.vae(words[400:], hidden=hidden, likelihood="poisson"), words[:400], 3000, 0


def digits(hidden: list[int]) -> tuple:
    images = pv.datasets.digits()
    return pv.models.vae(images.x_train > 127, hidden=hidden), images.x_test > 127, 2400, 0


def images(hidden: list[int]) -> tuple:
    x = pv.datasets.mnist().x_train
    model = pv.models.vae(pv.Binarized(x[:10_000]), 20, hidden=hidden)
    return model, pv.Binarized(x[-2000:]), 4000, 0


def convolutions(hidden: list[int]) -> tuple:
    x = pv.datasets.mnist().x_train
    return pv.models.conv_vae(pv.Binarized(x[:-2000])), pv.Binarized(x[-2000:]), 600, 0


# Each gives a model, validation rows, steps and the builder's weight decay.
WORK = {build.__name__: build for build in (cells, text, digits, images, convolutions)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=WORK)
    parser.add_argument("--hidden", type=int, nargs="+", default=[128, 128])
    options = parser.parse_args()
    for name in options.names:
        model, held_out, steps, decay = WORK[name](options.hidden)
        for optimizer, n in [(pv.Adam, steps), (pv.SOAP, steps // 2)]:
            start = time.perf_counter()
            chosen = optimizer(weight_decay=decay)
            approx = pv.fit(n, model=model, obj_optimizer=chosen, random_seed=1, progressbar=False)
            seconds = time.perf_counter() - start
            elbo = approx.elbo(held_out, 10)["elbo"].mean()
            print(
                f"{name}, {optimizer.__name__}: {n} steps, {seconds:.0f} s, {elbo:.2f}", flush=True
            )


if __name__ == "__main__":
    main()

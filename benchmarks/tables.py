"""Imputing a fifth of the cells of two mixed tables: ``python -m benchmarks.tables``."""

import argparse
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import pm_vae as pv


def fair() -> tuple[pd.DataFrame, list[str]]:
    """The table, and its columns that are scored as numbers."""
    from statsmodels.datasets import fair

    frame = fair.load_pandas().data.astype(
        dict.fromkeys(["occupation", "occupation_husb"], "category")
    )
    return frame, ["age", "yrs_married", "children", "educ", "affairs"]


def bfi() -> tuple[pd.DataFrame, list[str]]:
    frame = pd.read_csv(Path(os.environ["PM_VAE_DATA"]) / "mixed" / "bfi.csv")
    frame = frame.filter(regex=r"^([ACENO]\d|gender|education|age)$")
    return frame.astype({"gender": "category"}), ["age"]


def boosted(holed: pd.DataFrame, numbers: list[str], seed: int) -> pd.DataFrame:
    """Ratings are regressed and rounded, and other categories go in as indicators."""
    nominal = holed.select_dtypes("category")
    flags = {name: pd.get_dummies(x, dtype=float).mask(x.isna()) for name, x in nominal.items()}
    plain = holed.drop(columns=nominal.columns)
    trees = HistGradientBoostingRegressor(early_stopping=True, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # it never meets its own tolerance
        found = IterativeImputer(trees, random_state=seed).fit_transform(
            np.hstack([plain, *flags.values()])
        )
    parts = np.split(found, np.cumsum([x.shape[1] for x in (plain, *flags.values())]), axis=1)
    filled = pd.DataFrame(parts[0], holed.index, plain.columns).clip(
        plain.min(), plain.max(), axis=1
    )
    filled = filled.round(dict.fromkeys(plain.columns.difference(numbers), 0))
    for (name, x), part in zip(flags.items(), parts[1:]):
        filled[name] = x.columns[part.argmax(axis=1)]
    return filled


def margins(holed: pd.DataFrame, numbers: list[str], seed: int) -> pd.DataFrame:
    return holed.fillna(holed[numbers].mean()).fillna(holed.mode().iloc[0])


def ours(holed: pd.DataFrame, numbers: list[str], seed: int) -> pd.DataFrame:
    model = pv.models.tabular_vae(holed)
    return pv.fit(model=model, random_seed=seed, progressbar=False).impute(as_frame=True)


def scores(table: str, method: object, seed: int) -> dict[str, float]:
    frame, numbers = {"fair": fair, "bfi": bfi}[table]()
    gone = frame.notna() & (np.random.default_rng(seed).random(frame.shape) < 0.2)
    start = time.perf_counter()
    filled = method(frame.mask(gone), numbers, seed)[frame.columns].astype(float)
    seconds, truth = time.perf_counter() - start, frame.astype(float)
    errors = ((filled - truth) / truth.std()).where(gone)
    wrong = errors.drop(columns=numbers).abs().to_numpy()
    return {
        "error": np.sqrt(np.nanmean(errors[numbers] ** 2)),
        "accuracy": np.mean(wrong[~np.isnan(wrong)] == 0),
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    seeds = parser.parse_args().seeds
    for table in ("fair", "bfi"):
        for method in (ours, boosted, margins):
            found = pd.DataFrame([scores(table, method, seed) for seed in seeds], seeds).T
            print(
                table, method.__name__, found.assign(mean=found.mean(axis=1)).round(3), flush=True
            )


if __name__ == "__main__":
    main()

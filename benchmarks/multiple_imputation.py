"""Regressions pooled by Rubin's rules: ``python -m benchmarks.multiple_imputation [NAME ...]``.

Each data set is a sample from a population whose coefficients are known. In the columns that have
holes, 30 to 50% of the cells are missing at random, given columns that are complete.
"""

import argparse
import logging
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special, stats
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import pm_vae as pv
from benchmarks import tables

DRAWS = 20
POPULATION = 200_000


class Task(NamedTuple):
    # Its last column is regressed on the others.
    population: pd.DataFrame
    n_rows: int
    # The share of missing cells, and the columns that have them.
    share: float
    holed: list[str]


def _frame(x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def weak(rng: np.random.Generator) -> Task:
    """Twenty independent predictors, five of them binary."""
    x = rng.normal(size=(POPULATION, 20))
    x[:, 15:] = x[:, 15:] > 0
    y = x @ np.tile([0.5, -0.5, 0.25, 0], 5) + rng.normal(size=POPULATION)
    return Task(_frame(x, y), 1000, 0.4, ["y"])


def skewed(rng: np.random.Generator) -> Task:
    """Correlated predictors that are skewed, counts, or zero in half of the rows."""
    z = rng.normal(size=(POPULATION, 12)) + 0.7 * rng.normal(size=(POPULATION, 1))
    x = np.c_[z[:, :3], np.exp(0.4 * z[:, 3:6]), rng.poisson(np.exp(1 + 0.3 * z[:, 6:9]))]
    x = np.c_[x, z[:, 9:].clip(0)]
    y = x / x.std(axis=0) @ np.tile([0.4, -0.3, 0.2], 4) + rng.normal(size=POPULATION)
    return Task(_frame(x, y), 800, 0.3, ["x2", "x4", "x7", "x10", "y"])


def personality(rng: np.random.Generator) -> Task:
    """One item of bfi on the others. Its rows are drawn with replacement."""
    frame = tables.bfi()[0].filter(regex=r"^[ACENO]\d$").dropna()
    order = [*frame.columns.drop("N1"), "N1"]
    return Task(frame[order], 600, 0.3, ["A3", "C2", "E2", "E4", "N2", "N3", "O3", "N1"])


def chain(rng: np.random.Generator) -> Task:
    """Predictors along an autoregression, in few rows."""
    lags = np.abs(np.arange(15)[:, None] - np.arange(15))
    x = rng.multivariate_normal(np.zeros(15), 0.6**lags, POPULATION)
    y = x @ np.tile([0.4, 0, -0.4], 5) + rng.standard_t(6, POPULATION)
    return Task(_frame(x, y), 400, 0.5, ["x3", "x8", "x12", "y"])


def marriage(rng: np.random.Generator) -> Task:
    frame = tables.fair()[0].drop(columns=["occupation", "occupation_husb"])
    order = [*frame.columns.drop("yrs_married"), "yrs_married"]
    return Task(frame[order], 1000, 0.4, ["age", "children", "yrs_married"])


def health(rng: np.random.Generator) -> Task:
    """The RAND health insurance experiment: the log of the visits to a doctor."""
    frame = sm.datasets.randhie.load_pandas().data
    frame = frame.drop(columns="mdvis").assign(visits=np.log1p(frame.mdvis))
    return Task(frame, 1500, 0.35, ["disea", "physlm", "lpi", "visits"])


def election(rng: np.random.Generator) -> Task:
    frame = sm.datasets.anes96.load_pandas().data.drop(columns=["popul", "vote"])
    order = [*frame.columns.drop("PID"), "PID"]
    return Task(frame[order], 700, 0.4, ["selfLR", "income", "PID"])


def clinic(rng: np.random.Generator) -> Task:
    """Correlated measurements, diagnoses and five-point scales."""
    z = rng.normal(size=(POPULATION, 12)) + rng.normal(0, 0.5, (POPULATION, 3)).repeat(4, axis=1)
    x = np.where(np.arange(12) % 3 == 1, z > 0.6, z)
    x[:, 2::3] = 1 + np.digitize(z[:, 2::3], [-1.5, -0.5, 0.5, 1.5])
    y = x @ np.tile([0.3, 0.6, -0.25], 4) + rng.normal(size=POPULATION)
    return Task(_frame(x, y), 1200, 0.5, ["x3", "x7", "x11"])


# The defaults were chosen on the first four.
TASKS = {
    task.__name__: task
    for task in (weak, skewed, personality, chain, marriage, health, election, clinic)
}


def holed_sample(task: Task, rng: np.random.Generator) -> pd.DataFrame:
    frame = task.population.sample(task.n_rows, replace=True, random_state=rng, ignore_index=True)
    complete = frame.drop(columns=task.holed).iloc[:, :2]
    cause = stats.zscore(stats.zscore(complete).sum(axis=1))
    for name in task.holed:
        odds = rng.logistic(rng.choice([-1, 1]) * np.asarray(cause))
        frame[name] = frame[name].mask(odds > np.quantile(odds, 1 - task.share))
    return frame


def regression(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The slopes, and their robust variances."""
    x = frame.to_numpy(float)
    found = sm.OLS(x[:, -1], sm.add_constant(x[:, :-1])).fit(cov_type="HC3")
    return found.params[1:], found.bse[1:] ** 2


def pooled(frames: list[pd.DataFrame]) -> tuple[np.ndarray, np.ndarray]:
    """The slopes, and half the widths of their 95% intervals."""
    slopes, variances = np.moveaxis([regression(frame) for frame in frames], 1, 0)
    within, between = variances.mean(axis=0), (1 + 1 / len(frames)) * slopes.var(axis=0, ddof=1)
    quantile = special.stdtrit((len(frames) - 1) * (1 + within / between) ** 2, 0.975)
    return slopes.mean(axis=0), quantile * np.sqrt(within + between)


def ours(frame: pd.DataFrame, seed: int) -> list[pd.DataFrame]:
    approx = pv.fit(model=pv.models.tabular_vae(frame), random_seed=seed, progressbar=False)
    return approx.impute(draws=DRAWS, as_frame=True)


def chained(frame: pd.DataFrame, seed: int) -> list[pd.DataFrame]:
    def draw(number: int) -> pd.DataFrame:
        imputer = IterativeImputer(sample_posterior=True, skip_complete=True, random_state=number)
        return pd.DataFrame(imputer.fit_transform(frame), columns=frame.columns)

    return [draw(DRAWS * seed + i) for i in range(DRAWS)]


def scored(task: Task, method: Callable, seed: int) -> pd.DataFrame:
    """One row for each coefficient, in units of the sds."""
    frame = holed_sample(task, np.random.default_rng(seed))
    start = time.perf_counter()
    frames = method(frame, seed)
    seconds, sds = time.perf_counter() - start, task.population.std().to_numpy()
    units, truth = sds[:-1] / sds[-1], regression(task.population)[0]
    slopes, halves = pooled(frames)
    found = {"truth": truth * units, "slope": slopes * units, "half": halves * units}
    return pd.DataFrame(found).assign(seconds=seconds)


def summary(found: pd.DataFrame) -> pd.Series:
    """The bias is that of the slope of the estimates on the truth."""
    return pd.Series(
        {
            "coefficients": len(found),
            "bias": found.slope @ found.truth / (found.truth @ found.truth) - 1,
            "coverage": np.mean(np.abs(found.slope - found.truth) < found.half),
            "half": found.half.mean(),
            "seconds": found.seconds.mean(),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    results = {}
    for name in options.names:
        task = TASKS[name](np.random.default_rng(0))
        for method in (ours, chained):
            found = pd.concat([scored(task, method, seed) for seed in options.seeds])
            results[name, method.__name__] = found
            print(name, method.__name__, summary(found).round(3).to_dict(), flush=True)
    print(pd.concat(results).groupby(level=1).apply(summary).round(3))


if __name__ == "__main__":
    main()

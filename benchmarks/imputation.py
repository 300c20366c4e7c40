"""Mean squared error on the standardized breast cancer data, with half the cells removed."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import pm_vae as pv


def errors(seed: int) -> dict[str, float]:
    x = load_breast_cancer().data
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    missing = np.random.default_rng(seed).random(x.shape) < 0.5
    holed = np.where(missing, np.nan, x)
    model = pv.models.vae(holed, 10, likelihood="student_t")
    approx = pv.fit(model=model, objective=pv.IWAE(20), random_seed=seed, progressbar=False)
    filled = {
        "pm_vae": approx.impute()["obs"].to_numpy(),
        "IterativeImputer": IterativeImputer(random_state=0).fit_transform(holed),
        "KNNImputer": KNNImputer().fit_transform(holed),
    }
    return {name: np.mean((guess - x)[missing] ** 2) for name, guess in filled.items()}


if __name__ == "__main__":
    found = [errors(seed) for seed in (1, 2, 3)]
    for name in found[0]:
        values = np.array([one[name] for one in found])
        print(f"{name}: {values.mean():.3f} {values.round(3)}")

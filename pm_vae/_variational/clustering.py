"""Quick clusterings of the rows, from which a mixture starts."""

import warnings
from typing import NamedTuple

import numpy as np

from pm_vae._base import hashed
from pm_vae._data.sample import moments

_MOST_ROWS = 2000
# The best of so many runs is taken. EM has fewer where they would read more numbers than these.
_RUNS_OF_K_MEANS, _RUNS_OF_EM, _NUMBERS_OF_EM = 10, 50, 2**19
# EM starts from some of so many places for each component.
_PLACES = 4
# As a share of the column's. Without it a component would shrink onto a value that repeats.
_LEAST_VARIANCE = 1e-3


class Clustering(NamedTuple):
    """Centres by (cluster, column), in the columns' own units, and the units of their distances."""

    centres: np.ndarray
    units: np.ndarray

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """The cluster of each row, by the cells that it has."""
        distances = [np.nansum(((points - x) / self.units) ** 2, axis=-1) for x in self.centres]
        return np.argmin(distances, axis=0)


class _Examples(NamedTuple):
    filled: np.ndarray
    centre: np.ndarray
    units: np.ndarray


def _examples(points: np.ndarray, count: int, is_standardized: bool) -> _Examples:
    """At least as many rows as clusters, centred and without holes."""
    points = points[np.linspace(0, len(points) - 1, min(len(points), _MOST_ROWS)).astype(int)]
    centre, spread = moments(points)
    units = np.where(spread > 0, spread, 1) if is_standardized else np.ones_like(spread)
    filled = np.nan_to_num((points - centre) / units).astype(float)
    return _Examples(np.resize(filled, (max(len(filled), count), filled.shape[1])), centre, units)


def by_k_means(points: np.ndarray, count: int, seed: int, number: int) -> Clustering:
    """The columns of an odd start are standardized, and those of an even one are not."""
    # scikit-learn takes a while to import, and few fits need it.
    from sklearn.cluster import KMeans

    filled, centre, units = _examples(points, count, number % 2 == 1)
    state = int(hashed.generator(seed, "k-means", number).integers(2**31))
    with warnings.catch_warnings(action="ignore"):  # a poor clustering only loses its trial
        k_means = KMeans(count, n_init=_RUNS_OF_K_MEANS, random_state=state).fit(filled)
    return Clustering(centre + units * k_means.cluster_centers_, units)


def by_em(points: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The means and sds of a Gaussian mixture, by (component, column).

    It finds a small cluster beside a wide one, which k-means would rather split.
    """
    from sklearn.cluster import kmeans_plusplus
    from sklearn.mixture import GaussianMixture

    filled, centre, units = _examples(points, _PLACES * count, True)
    rng = np.random.RandomState(hashed.generator(seed, "EM").integers(2**31))
    # Among places that are spread evenly, a small cluster is as likely a pick as a large one.
    places = kmeans_plusplus(filled, _PLACES * count, random_state=rng)[0]

    def run() -> GaussianMixture:
        return GaussianMixture(
            count,
            covariance_type="diag",
            reg_covar=_LEAST_VARIANCE,
            init_params="random_from_data",
            means_init=kmeans_plusplus(places, count, random_state=rng, n_local_trials=1)[0],
            random_state=rng,
        ).fit(filled)

    n_runs = np.clip(_NUMBERS_OF_EM // filled.size, 1, _RUNS_OF_EM)
    with warnings.catch_warnings(action="ignore"):
        best = max((run() for _ in range(n_runs)), key=lambda x: x.lower_bound_)
    return centre + units * best.means_, units * np.sqrt(best.covariances_)

"""Item response theory: right or wrong answers, and graded ones."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import pymc as pm
from pymc.distributions.transforms import ordered
from scipy.special import logit

from pm_vae import guides
from pm_vae._base import limits
from pm_vae._base.types import TableLike
from pm_vae._base.validate import one_of, quoted
from pm_vae._data.arrow import every_value, opened
from pm_vae._data.container import hold
from pm_vae._data.labels import coded, plain_labels
from pm_vae._data.sample import moments
from pm_vae._model.parameters import param
from pm_vae.models._columns import Columns
from pm_vae.models._rebuild import build, declarer

# More distinct answers than this are a measurement, and no scale of grades.
_MOST_GRADES = 30


@declarer
def _item_response(
    x: TableLike,
    dims: list[str],
    kind: str,
    easiness: list[float] | list[list[float]],
    slopes: list[float] | list[list[float]] | None = None,
    x_levels: list[Hashable] | None = None,
) -> None:
    answers = hold("x", x, dims, categories=x_levels)
    n_items = len(easiness)
    if slopes is None or np.ndim(slopes) == 1:
        start = np.ones(n_items) if slopes is None else slopes
        slope = param("discrimination", 1.0 if kind == "1PL" else start)
        score = slope * pm.Normal("ability", 0, 1, dims=dims[0])[:, None]
    else:
        pm.modelcontext(None).add_coord("trait", range(np.shape(slopes)[1]))
        ability = pm.Normal("ability", 0, 1, dims=(dims[0], "trait"))
        guides.set_default(ability, guides.FullRank())
        slope = None
        score = ability @ param("discrimination", slopes).T
    if kind == "graded":
        cutpoints = param("cutpoints", easiness, ordered)
        pm.OrderedLogistic("obs", score, cutpoints, compute_p=False, observed=answers, dims=dims)
    else:
        intercept = param("intercept", easiness)
        if slope is not None:
            pm.Deterministic("difficulty", -intercept / slope, dims=dims[1])
        pm.Bernoulli("obs", logit_p=score + intercept, observed=answers, dims=dims)


def _grades(data: TableLike) -> list[Hashable]:
    """The answers in their order."""
    data = every_value(data)
    dtypes = set(getattr(data, "dtypes", [None]))
    if len(dtypes) == 1:
        dtype = dtypes.pop()
        if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
            return plain_labels(dtype.categories).tolist()
    values = Columns("x", data).table.raw(slice(None)).astype("float64")
    found = np.unique(values[~np.isnan(values)])
    if not 2 <= len(found) <= _MOST_GRADES or np.any(found % 1):
        raise ValueError(
            f"Graded answers must be from 2 to {_MOST_GRADES} whole numbers, but the data has "
            f"{quoted(found.tolist())}. Recode them, or give all columns one ordered Categorical."
        )
    return found.astype(int).tolist()


def _principal_slopes(answers: np.ndarray, n_traits: int) -> np.ndarray:
    """A start at which reversed items have their sign, and each trait mostly positive slopes."""
    centre, spread = moments(answers)
    x = np.nan_to_num((answers - centre) / np.where(spread > 0, spread, 1))
    values, vectors = np.linalg.eigh(x.T @ x / len(x))
    loadings = (vectors * np.sqrt(values.clip(0.01)))[:, ::-1][:, :n_traits]
    return 1.5 * loadings * np.where(loadings.sum(axis=0) < 0, -1, 1)


def item_response(data: TableLike, *, kind: str = "2PL", n_traits: int = 1) -> pm.Model:
    """Answers with ``logit p = discrimination * ability + intercept``, or graded ones.

    Each person's ``ability`` is standard normal. The items' parameters are point estimates, and
    ``difficulty`` is ``-intercept / discrimination``. With ``objective=pv.IWAE(20)`` they are the
    marginal maximum-likelihood estimates; the ELBO shrinks the discriminations of a short test.

    Parameters
    ----------
    data : array_like of shape (persons, items)
        1 for a right answer, 0 for a wrong one, NaN for an item that was not put. Graded answers
        are whole numbers from any start, or ordered categories, on one scale for all items.
    kind : {"2PL", "1PL", "graded"}
        A discrimination for each item, or one for all. "graded" is Samejima's model, in which an
        answer is above grade k with ``logit p = discrimination * ability - cutpoints[item, k]``.
    n_traits : int
        The number of dimensions of ``ability``. With several, ``discrimination`` is by (item,
        trait), is determined only up to a rotation, and there is no ``difficulty``.
    """
    data = opened(data)
    one_of("kind", kind, ("2PL", "1PL", "graded"))
    options: dict[str, object] = {}
    if kind == "graded":
        grades = _grades(data)
        options["x_levels"] = grades
        columns = Columns("x", coded("x", data, grades))
    else:
        columns = Columns("x", data)
    dims = columns.dims(("person", "item"))
    answers = columns.sample()
    count = limits.size("n_traits", n_traits)
    if count > (1 if kind == "1PL" else columns.size):
        raise ValueError(
            f"n_traits is {count}, too many for {kind} on {columns.size} items. Lower it."
        )
    if kind == "graded" or count > 1:
        slopes = _principal_slopes(answers, count)
        options["slopes"] = slopes if count > 1 else slopes[:, 0]
    if kind == "graded":
        counts = (answers[..., None] == np.arange(len(grades))).sum(axis=0) + 0.5
        easiness = logit(counts.cumsum(axis=1)[:, :-1] / counts.sum(axis=1, keepdims=True))
    else:
        easiness = logit(np.clip(moments(answers)[0], 0.01, 0.99))
    return build(_item_response, {"x": data}, dims=dims, kind=kind, easiness=easiness, **options)

"""The model of a table in a file of format 2, which only such a file declares."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, TypedDict

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.special import logit

from pm_vae import nets
from pm_vae._data.container import hold
from pm_vae._model.parameters import param
from pm_vae._variational.objectives import IWAE
from pm_vae._variational.preferences import Preferences, prefer
from pm_vae.models._columns import Above
from pm_vae.models._rebuild import declarer


class Column(TypedDict):
    label: str | int
    kind: str
    levels: list[Hashable] | None
    # The mean of a column of numbers, or the centred log frequencies of the levels.
    centre: float | list[float]
    # Only a column of numbers has its sd, the usual distance between values, and its zeros' share.
    unit: float
    step: float
    zeros: float


def _blocks(columns: Sequence[Column]) -> dict[str, list[Column]]:
    """Columns that can share one variable, under its name."""
    alike = defaultdict(list)
    for column in columns:
        alike[column["kind"], repr(column["levels"]), bool(column.get("zeros"))].append(column)
    counts = Counter[str]()
    found = {}
    for (kind, *_), block in alike.items():
        counts[kind] += 1
        found[kind if counts[kind] == 1 else f"{kind}_{counts[kind]}"] = block
    return found


def _width(column: Column) -> int:
    """How many of the decoder's outputs a column takes."""
    if column["kind"] == "category":
        return len(column["levels"] or ())
    return 2 if column["kind"] == "ordered" or column.get("zeros") else 1


def _observe(name: str, block: Sequence[Column], output: Variable, **common: object) -> None:
    """Declare the likelihood of a block of columns. `output` is by (row, column, number)."""

    def each(key: Literal["centre", "unit", "step", "zeros"]) -> np.ndarray:
        return np.array([column[key] for column in block], "float64")

    kind = block[0]["kind"]
    centre = each("centre")
    first = output[:, :, 0]
    if kind == "category":
        pm.Categorical(name, logit_p=centre + output, **common)
    elif kind == "ordered":
        # Adjacent-category logits, with one output for the level and one for how extreme it is.
        scores = np.linspace(-2, 2, centre.shape[1])
        logits = output[:, :, :1] * scores + output[:, :, 1:] * (scores**2 / 2 - 1)
        pm.Categorical(name, logit_p=param(f"{name}_intercepts", centre) + logits, **common)
    elif kind == "boolean":
        pm.Bernoulli(name, logit_p=logit(centre.clip(1e-3, 1 - 1e-3)) + first, **common)
    elif kind == "real":
        unit = each("unit")
        sigma = param(
            f"{name}_sigma", unit, Above(unit, np.clip(each("step") / 3, 0.02 * unit, 0.7 * unit))
        )
        pm.Normal(name, centre + unit * first, sigma, **common)
    elif kind == "count":
        alpha = param(f"{name}_alpha", np.full(len(block), 2.0), "positive")
        mu = pt.exp(np.log(np.maximum(centre, 1e-3)) + first)
        pm.NegativeBinomial(name, mu=mu, alpha=alpha, **common)
    else:
        spread = param(f"{name}_spread", np.full(len(block), 0.8), Above(1.0, 0.03))
        shape = {"alpha": spread**-2, "beta": spread**-2 * pt.exp(-np.log(centre) - first)}
        if block[0]["zeros"]:
            psi = pt.sigmoid(output[:, :, 1] - logit(each("zeros")))
            pm.HurdleGamma(name, psi, **shape, **common)
        else:
            pm.Gamma(name, **shape, **common)


def _weighted(steps: int) -> IWAE:
    return IWAE(10)


@declarer
def _tabular_vae(
    frame: pd.DataFrame,
    latent: int,
    hidden: list[int],
    columns: list[Column],
    frame_levels: Mapping[str, list[Hashable] | None],
) -> None:
    model = pm.modelcontext(None)
    blocks = _blocks(columns)
    held = {}
    for name, block in blocks.items():
        labels = [str(column["label"]) for column in block]
        model.add_coord(f"{name}_column", labels)
        part = frame[list(frame.columns[frame.columns.map(str).get_indexer(labels)])]
        dims = ("row", f"{name}_column")
        held[name] = hold(f"{name}_data", part, dims, categories=frame_levels[labels[0]])
    model.add_coord("latent", range(latent))
    z = pm.Normal("z", 0, 1, dims=("row", "latent"))
    output = nets.MLP([*hidden, sum(map(_width, columns))], name="decoder")(z)
    start = 0
    for name, block in blocks.items():
        shape = (len(block), _width(block[0]))
        stop = start + shape[0] * shape[1]
        part = output[:, start:stop].reshape((-1, *shape))
        start = stop
        _observe(name, block, part, observed=held[name], dims=("row", f"{name}_column"))
    prefer(Preferences(_weighted, decays=True, may_rotate=False))

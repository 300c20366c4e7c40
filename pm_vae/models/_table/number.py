"""The likelihood of a number: a Normal score, bent into the column's own shape by a broken line.

A flat stretch of the line is a gap between modes, and an upright one a spike, a floor or a ceiling.
A rounded value has the probability of its whole cell, over the cell's width.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pm_vae._base import private
from pm_vae._data.rounding import rounded
from pm_vae._model.densities import HALF_LOG_2PI
from pm_vae._model.support import Support
from pm_vae.models._table.columns import Column

# In sds. A narrower cell has the density at its middle, and a further tail takes a series.
_NARROW_CELL, _FAR_TAIL = 0.05, 8.0
# A draw outside the range is repeated up to so many times, and then moved to its end.
_REDRAWS = 20
# In nats, the cost of a value that its column may have, but not its row.
_MISPLACED = 10.0


class Segments(NamedTuple):
    """What is fixed about each segment of a line. The last axis runs over them."""

    # Which values it holds. The outermost ones have no end.
    lower: np.ndarray
    upper: np.ndarray
    # A value's place along it is (x - edge) × slope + offset, from 0 to 1.
    edge: np.ndarray
    slope: np.ndarray
    offset: np.ndarray
    # The share of it that one value takes, and the log of that share for each unit of the data.
    share: np.ndarray
    log_density: np.ndarray
    # Its first value and its extent within the range of the draws.
    first: np.ndarray
    extent: np.ndarray


def _segments(column: Column, count: int) -> np.ndarray:
    edges, step = np.array(column["knots"]["edges"]), column["rounding"]["step"]
    spikes, widths = np.array(column["knots"]["spikes"], float), np.diff(edges)
    is_spike = ~np.isnan(spikes)
    low, high = limits_of(column)
    first = np.where(is_spike, spikes, edges[:-1]).clip(low, high)
    last = np.where(is_spike, spikes, edges[1:]).clip(low, high)
    found = Segments(
        lower=np.r_[-np.inf, edges[1:-1]],
        upper=np.r_[edges[1:-1], np.inf],
        edge=np.where(is_spike, spikes, edges[:-1]),
        slope=np.where(is_spike, 0, 1 / widths),
        offset=np.where(is_spike, 0.5, 0),
        share=np.where(is_spike, 1, np.minimum(step / widths, 1)),
        log_density=-np.log(np.where(is_spike, step or 1, widths)),
        first=first,
        extent=last - first,
    )
    unused = Segments(np.inf, np.inf, last[-1], 0, 0, 0, 0, last[-1], 0)  # type: ignore[arg-type]
    return np.hstack([found, np.tile(np.array(unused)[:, None], count - len(widths))])


def n_segments(columns: Sequence[Column]) -> int:
    return max(len(column["knots"]["spikes"]) for column in columns)


def limits_of(column: Column) -> tuple[float, float]:
    low, high = column["range"]
    edges = column["knots"]["edges"]
    return edges[0] if low is None else low, edges[-1] if high is None else high


class Line(NamedTuple):
    """The lines of some columns, as the likelihood's last parameters."""

    # By (column, segment): the score at which it starts, and how far that rises along it.
    starts: Variable
    heights: Variable
    # By (column, field of `Segments`, segment).
    segments: np.ndarray | Variable
    # By (column, field of `Rounding`).
    rounding: np.ndarray | Variable

    @classmethod
    def of(cls, columns: Sequence[Column], starts: Variable, heights: Variable) -> "Line":
        segments = np.stack([_segments(column, n_segments(columns)) for column in columns])
        grids = (column["rounding"] for column in columns)
        rounding = np.array([[x["step"], x["origin"], x["decimals"]] for x in grids], float)
        return cls(starts, heights, segments, rounding)

    @property
    def fields(self) -> Segments:
        return Segments(*(self.segments[..., i, :] for i in range(len(Segments._fields))))


class Cell(NamedTuple):
    """The scores that give one value."""

    middle: Variable
    width: Variable
    # The log of the scores for each unit of the data.
    log_stretch: Variable


def cell_of(x: Variable, line: Line) -> Cell:
    fields = line.fields
    is_inside = pt.ge(x[..., None], fields.lower) & pt.lt(x[..., None], fields.upper)

    def own(values: np.ndarray | Variable) -> Variable:
        return pt.switch(is_inside, values, 0.0).sum(axis=-1)

    place = (x - own(fields.edge)) * own(fields.slope) + own(fields.offset)
    height = own(line.heights)
    log_stretch = pt.log(height) + own(fields.log_density)
    return Cell(own(line.starts) + height * place, height * own(fields.share), log_stretch)


def _survival(u: Variable) -> Variable:
    return 0.5 * pt.erfc(u / math.sqrt(2))


def _log_survival(u: Variable) -> Variable:
    near, far = pt.minimum(u, _FAR_TAIL), pt.maximum(u, _FAR_TAIL)
    series = -0.5 * far**2 - pt.log(far) - HALF_LOG_2PI + pt.log1p(-(1 - 3 / far**2) / far**2)
    return pt.switch(u < _FAR_TAIL, pt.log(_survival(near)), series)


def log_density_of(cell: Cell, mu: Variable, sigma: Variable) -> Variable:
    distance, width = pt.abs(cell.middle - mu) / sigma, cell.width / sigma
    wide = pt.maximum(width, _NARROW_CELL)
    inner, outer = _log_survival(distance - wide / 2), _log_survival(distance + wide / 2)
    mean = inner + pt.log(-pt.expm1(pt.minimum(outer - inner, -1e-3)) / wide)
    density = pt.switch(width > _NARROW_CELL, mean, -0.5 * distance**2 - HALF_LOG_2PI)
    return density + cell.log_stretch - pt.log(sigma)


def misplacement(x: Variable, low: Variable, high: Variable, line: Line) -> Variable:
    """The log of a factor on the density, where a row's range is narrower than its column's."""
    fields = line.fields
    least, most = fields.first[..., 0], fields.first[..., -1] + fields.extent[..., -1]
    margin = line.rounding[..., 0] / 2 + 1e-6 * (most - least)
    within = pt.clip(x, least, most)
    return pt.switch((within < low - margin) | (within > high + margin), -_MISPLACED, 0.0)


def _values_at(scores: np.ndarray, line: Line) -> np.ndarray:
    """One column's values."""
    fields = line.fields
    k = np.maximum(np.searchsorted(line.starts, scores) - 1, 0)
    place = np.clip((scores - line.starts[k]) / np.maximum(line.heights[k], 1e-12), 0, 1)
    is_spike = fields.slope[k] == 0
    x = fields.edge[k] + place / np.where(is_spike, np.inf, fields.slope[k])
    return np.where(is_spike, x, rounded(x, *line.rounding))


@private.printed_as("TransformedNormal")
class _RealRV(RandomVariable):
    name = "transformed_normal"
    signature = "(),(),(),(),(k),(k),(f,k),(g)->()"
    dtype = "floatX"
    support = Support("real")

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, *args: np.ndarray) -> np.ndarray:
        *params, size = args
        shape = np.broadcast_shapes(*map(np.shape, params[:4])) if size is None else size
        mu, sigma, low, high = (
            np.broadcast_to(x, shape).reshape(-1, shape[-1]) for x in params[:4]
        )
        lines = [x.reshape(x.shape[-1 - n :]) for x, n in zip(params[4:], (1, 1, 2, 1))]
        found = np.empty(mu.shape)
        for j, line in enumerate(map(Line, *lines)):
            rows = np.arange(len(mu))
            for _ in range(_REDRAWS):
                x = found[rows, j] = _values_at(rng.normal(mu[rows, j], sigma[rows, j]), line)
                rows = rows[(x < low[rows, j]) | (x > high[rows, j])]
                if not len(rows):
                    break
        return found.clip(low, high).reshape(shape)


class _PositiveRV(_RealRV):
    support = Support("positive", 0)


class _CountRV(_RealRV):
    support = Support("counts", 0, whole=True)


class TransformedNormal(Continuous):
    """Draws stay between `low` and `high`. The density does not, so that new rows have one."""

    rv_op = _RealRV()

    @classmethod
    def dist(cls, *params: Variable | np.ndarray, **kwargs: object) -> Variable:
        """The parameters are the score's mean and sd, `low`, `high`, and the fields of a `Line`."""
        return super().dist([pt.as_tensor(x) for x in params], **kwargs)

    def support_point(rv: Variable, size: Variable, *params: Variable) -> Variable:
        return Line(*params[4:]).fields.first[..., 0]

    def logp(value: Variable, *params: Variable) -> Variable:
        (mu, sigma, low, high), line = params[:4], Line(*params[4:])
        found = log_density_of(cell_of(value, line), mu, sigma)
        return found + misplacement(value, low, high, line)


class _Positive(TransformedNormal):
    rv_op = _PositiveRV()


class _Count(TransformedNormal):
    rv_op = _CountRV()


DISTRIBUTIONS = {
    "real": TransformedNormal,
    "time": TransformedNormal,
    "positive": _Positive,
    "count": _Count,
}


@private.register_mean(_RealRV)
def _mean(
    op: RandomVariable, rv: Variable, rng: Variable, size: Variable, *params: Variable
) -> Variable:
    """The integral of the survival function, segment by segment."""
    mu, sigma, low, high = params[:4]
    line = Line(*params[4:])
    first, extent = line.fields.first, line.fields.extent
    top = line.starts[..., -1:] + line.heights[..., -1:]
    u = (pt.concatenate([line.starts, top], axis=-1) - mu[..., None]) / sigma[..., None]
    above = _survival(u)
    integral = pt.exp(-0.5 * u**2 - HALF_LOG_2PI) - u * above
    along = (integral[..., :-1] - integral[..., 1:]) / pt.maximum(u[..., 1:] - u[..., :-1], 1e-6)
    # On a very flat segment the difference has lost its digits.
    along = pt.clip(along, above[..., 1:], above[..., :-1])
    jumps = first[..., 1:] - first[..., :-1] - extent[..., :-1]
    mean = first[..., 0] + (extent * along).sum(axis=-1) + (jumps * above[..., 1:-1]).sum(axis=-1)
    # That is the mean if draws outside the column's range were moved to its ends, and not repeated.
    is_within = (extent > 0) | (line.fields.offset > 0)
    under = 1 - pt.switch(is_within, above[..., :-1], 0).max(axis=-1)
    over = pt.switch(is_within, above[..., 1:], 1).min(axis=-1)
    pull = (mean - first[..., 0]) * under + (mean - first[..., -1] - extent[..., -1]) * over
    outside = pt.clip(under + over, 0, 0.999)
    return pt.clip(mean + pull * (1 - outside**_REDRAWS) / (1 - outside), low, high)

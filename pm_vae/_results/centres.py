"""What stands for a likelihood given its parents: its mean, class probabilities or median."""

import math
from collections.abc import Callable, Collection

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.moments.means import mean as pymc_mean
from pymc.distributions.truncated import TruncatedRV
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.basic import Constant, Variable

from pm_vae._base.private import BaseMixtureRV
from pm_vae._base.validate import warn
from pm_vae._data.dataset import Dataset
from pm_vae._graph import random, stable
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import inline, leaves, op_of, postorder, substitute
from pm_vae._model.densities import deterministic
from pm_vae._model.structure import Site, Structure
from pm_vae._model.support import support_of
from pm_vae._problem.new_rows import require_rows
from pm_vae._results.collect import Outputs, dims_of, label, with_categories
from pm_vae._results.forward import Forward
from pm_vae._variational.fit import Fit

# Where there is no formula, this many draws in all go into each cell.
_DRAWS = 1000
# A median of fewer would have heavy tails itself.
_FEWEST_FOR_MEDIAN = 25


def _rice(b: Variable, sigma: Variable) -> Variable:
    x = b**2 / 4
    return sigma * math.sqrt(math.pi / 2) * ((1 + 2 * x) * pt.ive(0, x) + 2 * x * pt.ive(1, x))


def _skew_t(a: Variable, b: Variable, mu: Variable, sigma: Variable) -> Variable:
    ratio = pt.exp(sum(pt.gammaln(x - 0.5) - pt.gammaln(x) for x in (a, b)))
    mean = mu + sigma * (a - b) * pt.sqrt(a + b) * ratio / 2
    return pt.switch(pt.minimum(a, b) > 0.5, mean, np.nan)


# Up to PyMC 6.2 the means of these are wrong.
_MEANS: dict[type, Callable[..., Variable]] = {
    pm.ExGaussian.rv_type: lambda mu, sigma, nu: mu + nu,
    pm.Wald.rv_type: lambda mu, lam, alpha: mu + alpha,
    pm.Rice.rv_type: _rice,
    pm.SkewStudentT.rv_type: _skew_t,
}
# These have no mean, and their median is this one of their parameters.
_MEDIANS = {pm.Cauchy.rv_type: 0, pm.HalfCauchy.rv_type: -1}


def _plain(rv: Variable) -> Variable:
    """The distribution that a CustomDist merely wraps, if it does."""
    if isinstance(op_of(rv), CustomSymbolicDistRV):
        inner = inline(rv.owner, rv.owner.inputs)[rv.index]
        return inner if random.is_random(op_of(inner)) else rv
    return rv


def has_classes(site: Site) -> bool:
    support = support_of(site.rv)
    return isinstance(op_of(_plain(site.rv)), pm.Categorical) or (
        support.kind == "categories" and math.isfinite(support.high)
    )


def _holds(rv: Variable, kinds: Collection[type]) -> bool:
    return any(type(op_of(var)) in kinds for var in postorder([rv]))


def _mean(rv: Variable) -> Variable:
    op, inputs = rv.owner.op, rv.owner.inputs
    if type(op) in _MEANS:
        return _MEANS[type(op)](*(x.astype("float64") for x in random.params(rv)))
    if isinstance(op, pm.NegativeBinomial):
        n, p = random.params(rv)
        # Near a Poisson, 1 - p has no digits left.
        if (logit := stable.known_logit(p, positive=True)) is not None:
            return n * pt.exp(-logit)
    if isinstance(op, BaseMixtureRV) and len(inputs) > 3 and not op.ndim_supp:
        return sum(inputs[1][..., i] * _mean(part) for i, part in enumerate(inputs[2:]))
    if isinstance(op, TruncatedRV) and isinstance(op.base_rv_op, pm.Poisson | pm.NegativeBinomial):
        *params, lower, upper = inputs
        bounds = [
            np.unique(Interpreter({}).value(x)).tolist() for x in (lower, upper) if _is_fixed(x)
        ]
        if bounds == [[1], [np.inf]]:  # a hurdle, whose draws by rejection could take for ever
            whole = op.base_rv_op.make_node(*params).default_output()
            return _mean(whole) / -pt.expm1(pm.logp(whole, 0))
    if _holds(rv, [*_MEANS, *_MEDIANS]):
        raise NotImplementedError
    return pymc_mean(rv)


def _is_fixed(x: Variable) -> bool:
    return all(isinstance(leaf, Constant) for leaf in leaves([x]))


def _formula(structure: Structure, site: Site) -> Variable | None:
    rv, shape = _plain(site.rv), structure.shape_of(site)
    if isinstance(op_of(rv), pm.Categorical):
        (p,) = random.params(rv)
        return pt.broadcast_to(p, (*shape, p.type.shape[-1] or p.shape[-1]))
    if has_classes(site):
        classes = [pt.full(shape, float(k)) for k in range(int(support_of(rv).high) + 1)]
        logs = [substitute([site.log_density], {site.value: k})[0] for k in classes]
        return pt.exp(pt.stack(logs, axis=-1))
    try:
        position = _MEDIANS.get(type(op_of(rv)))
        return pt.broadcast_to(
            _mean(rv) if position is None else random.params(rv)[position], shape
        )
    except (NotImplementedError, ValueError, UndefinedMomentException):
        return None


def _has_no_mean(draws: np.ndarray) -> bool:
    """By Hill's estimate of the tail index, from the top twentieth of each cell's draws."""
    top = np.sort(np.abs(draws - np.median(draws, axis=0)), axis=0)[-len(draws) // 20 :]
    top = top[:, top[0] > 0]
    return bool(top.size and np.log(top[1:] / top[0]).mean() > 0.9)


def template(structure: Structure, site: Site) -> Variable | None:
    """None where only draws can tell."""
    found = _formula(structure, site)
    return None if found is None else deterministic(found).astype("float64")


def of_twins(structure: Structure) -> dict[Site, Variable]:
    """Each twin's value in the form of a centre: for one with classes, a flag for each."""
    return {
        twin: (
            pt.eq(twin.value[..., None], np.arange(support_of(twin.rv).high + 1))
            if has_classes(twin)
            else twin.value
        ).astype("float64")
        for twin in structure.twins.values()
    }


class Centres:
    """The centre of each observed variable with rows. Those in `medians` have no finite mean."""

    def __init__(self, fit: Fit, medians: Collection[Site] = ()) -> None:
        self.structure, self.sites = fit.structure, row_likelihoods(fit)
        self.templates = {
            site: stable.stabilize(found)
            for site in self.sites
            if site not in medians and (found := template(fit.structure, site)) is not None
        }
        self.drawn = [site for site in self.sites if site not in self.templates]
        # Whether to take the median. For most, the first draws decide.
        self._is_wild = dict.fromkeys(medians, True)

    @property
    def graphs(self) -> list[Variable]:
        return [*self.templates.values(), *(site.rv for site in self.drawn)]

    def at(self, forward: Forward, interpreter: Interpreter, n_outer: int = 1) -> Outputs:
        """The centres at one value of their parents, out of `n_outer` that will be averaged."""
        found = {site: interpreter.value(graph) for site, graph in self.templates.items()}
        for site in self.drawn:
            count = math.ceil(_DRAWS / n_outer)
            if site not in self._is_wild:
                self._is_wild[site] = not site.discrete and self._try(forward, site, interpreter)
            if self._is_wild[site]:
                draws = [
                    forward.draw(site, interpreter) for _ in range(max(count, _FEWEST_FOR_MEDIAN))
                ]
                found[site] = np.median(draws, axis=0)
            else:
                found[site] = sum(forward.draw(site, interpreter) / count for _ in range(count))
        return found

    @staticmethod
    def _try(forward: Forward, site: Site, interpreter: Interpreter) -> bool:
        some = [forward.draw(site, interpreter).ravel()[:1000] for _ in range(_DRAWS // 2)]
        if is_wild := _has_no_mean(np.array(some)):
            warn(f"{site.name!r} has tails too heavy for a mean, so its median is given.")
        return is_wild


def row_likelihoods(fit: Fit) -> list[Site]:
    require_rows(fit.structure)
    sites = [site for site in fit.structure.observed if site.per_row]
    if not sites:
        raise ValueError("The model has no observed variable with rows. Use approx.sample().")
    return sites


def summarize(
    fit: Fit, compute: Callable[[Centres], Outputs], data: Dataset | None = None
) -> xr.Dataset:
    """The labelled result of `compute`. Where a mean turns out not to exist, a median stands in."""
    structure, found = fit.structure, compute(Centres(fit))
    if lacking := [s for s, x in found.items() if not s.discrete and not np.isfinite(x).all()]:
        medians = compute(Centres(fit, lacking))
        found |= {s: np.where(np.isfinite(found[s]), found[s], medians[s]) for s in lacking}
    variables = {}
    for site in row_likelihoods(fit):
        dims, values = dims_of(structure, site), found[site]
        variables[site.name] = (dims, values.argmax(axis=-1) if has_classes(site) else values)
        if has_classes(site):
            variables[f"{site.name}_probs"] = ((*dims, f"{site.name}_category"), values)
    return with_categories(structure, label(structure, variables, data))

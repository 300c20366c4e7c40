"""One Gaussian for a series' continuous variables, solved from the model's own density.

It follows the chain, so it is exact for a linear Gaussian model, and has no weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._graph import stable
from pm_vae._graph.walk import substitute
from pm_vae._integrate.banded import Band, Gaussian
from pm_vae._integrate.newton import diagonal
from pm_vae._model.chain import by_row
from pm_vae._model.series import from_steps, total_by_step
from pm_vae._model.structure import Site, Structure
from pm_vae._model.twins import may_be_missing
from pm_vae._problem.by_step import log_prior_by_step, log_standard_normal, step_size
from pm_vae._problem.likelihood import likelihood
from pm_vae._problem.scaling import Scaling
from pm_vae._problem.unconstrained import log_prior_at, size_of, unconstrained_shape, value_at
from pm_vae._q.shaped import ShapedNoise, Shaping, noise_for

# The sd of the Gaussian from which the search begins. Its points must not reach where a link
# overflows.
_FIRST_SD = 0.25


def band_of(structure: Structure, sites: Sequence[Site]) -> Band:
    assert structure.series is not None
    size = sum(step_size(site) for site in sites if site.time_axis)
    n_constant = size_of([site for site in sites if not site.time_axis])
    return Band(structure.n_steps, size, structure.series.reach, n_constant)


@dataclass(frozen=True, eq=False)
class _Chained:
    structure: Structure
    sites: Sequence[Site]
    # By (row, step), if padding is left out.
    is_live: Variable | None

    @cached_property
    def columns(self) -> dict[Site, slice]:
        """Each variable's place among the values of a step, or among the constant ones."""
        found, used = {}, {True: 0, False: 0}
        for site in self.sites:
            is_timed = bool(site.time_axis)
            size = step_size(site) if is_timed else size_of([site])
            found[site] = slice(used[is_timed], used[is_timed] + size)
            used[is_timed] += size
        return found

    def part(self, site: Site, steps: Variable, constant: Variable) -> Variable:
        """A variable's part, in its unconstrained shape. `steps` is by (row, step, value)."""
        own, shape = self.columns[site], unconstrained_shape(site)
        if site.time_axis:
            return from_steps(steps[:, :, own], site, shape)
        return pt.specify_shape(constant[:, own].reshape((-1, *shape)), (None, *shape))

    def where_live(self, term: Variable, unused: Variable) -> Variable:
        """Nothing reads the values in padding, so a standard normal density integrates them out."""
        if self.is_live is None:
            return term
        return pt.switch(self.is_live, term, log_standard_normal(unused).sum(axis=2))

    def density(
        self, x: Variable, constant: Variable, weights: Variable, rest: Variable
    ) -> Variable:
        structure, memo = self.structure, dict[Variable, Variable]()
        priors, timed, others = [], [], []
        for site in self.sites:
            free = self.part(site, x, constant)
            value = value_at(site, free, site.transform)
            memo[site.value] = substitute([value], dict(memo))[0]
            if site.time_axis:
                priors.append(log_prior_by_step(site, free))
            else:
                others.append(log_prior_at(site, free, site.transform))
        missing = [
            item for item in structure.inputs if item.time_axis or may_be_missing(structure, item)
        ]
        terms = likelihood(structure, missing, per_row=True)
        for site in (x for x in structure.sites if x.per_row and x not in self.sites):
            term = terms.pop(site.name, None) if site.observed is not None else site.log_density
            if site.time_axis and term.ndim > site.time_axis:
                timed.append(total_by_step(term, site))
            else:
                others.append(term)
        of_steps = sum(timed, self.where_live(sum(priors), x))
        total = (of_steps * weights).sum(axis=1)
        total += rest * sum(map(by_row, [*others, *terms.values()]), pt.constant(0.0))
        return substitute([total], memo, stable.stabilizing)[0]

    def start(self, band: Band, scaling: Scaling) -> Gaussian:
        n_rows, timed, constant = self.structure.n_rows, [], [np.zeros(0)]
        for site in self.sites:
            centre = np.broadcast_to(scaling.variables[site.name].centre, unconstrained_shape(site))
            if site.time_axis:
                timed.append(centre.take(0, site.time_axis - 1).ravel())
            else:
                constant.append(centre.ravel())
        mean = pt.zeros((band.n_steps, n_rows, band.size)) + np.concatenate(timed)
        constant_mean = pt.zeros((n_rows, band.n_constant)) + np.concatenate(constant)
        return band.start(mean, constant_mean, _FIRST_SD)


def _swapped(q: Gaussian) -> Gaussian:
    """Between the solver's order, with the steps first, and that of a template."""
    timed = ("mean", "slopes", "root", "variances")
    return q._replace(**{name: getattr(q, name).swapaxes(0, 1) for name in timed})


def chained(
    structure: Structure, sites: Sequence[Site], scaling: Scaling, is_live: Variable | None
) -> list[ShapedNoise]:
    """With `is_live`, the steps in padding are left out of the model."""
    model, band = _Chained(structure, sites, is_live), band_of(structure, sites)
    start = model.start(band, scaling)
    first, solved = _swapped(start), _swapped(band.solve(model.density, start))
    q = Gaussian(*(pt.tensor(shape=(None, *x.type.shape[1:])) for x in first))
    noise = {site: noise_for(structure, site) for site in sites}
    of_steps = pt.concatenate([x for site, x in noise.items() if site.time_axis], axis=2)
    constant = [x for site, x in noise.items() if not site.time_axis]
    constant_noise = pt.concatenate([pt.zeros((structure.n_rows, 0)), *constant], axis=1)
    steps, constants = band.draw(_swapped(q), of_steps.swapaxes(0, 1), constant_noise)
    variances = q.variances[:, :, band.n_past :], q.variances[:, 0, band.n_timed :]
    width = band.n_steps * band.width * max(band.width, band.n_evaluations // 4)

    found = []
    for site, own in model.columns.items():
        free = model.part(site, steps.swapaxes(0, 1), constants)
        if site.time_axis:
            log_slope = pt.log(diagonal(q.root)[:, :, own]).sum(axis=2)
            by_steps = log_prior_by_step(site, free) + log_slope
            log_prior = model.where_live(by_steps, noise[site]).sum(axis=1)
        else:
            log_prior = by_row(log_prior_at(site, free, site.transform))
            log_prior += pt.log(diagonal(q.constant_root)[:, own]).sum(axis=1)
        moments = None
        if site.transform is None and not site.completes:
            moments = model.part(site, q.mean, q.constant_mean), model.part(site, *variances)
        shaping = Shaping(
            "Gaussian chain",
            value_at(site, free, site.transform),
            log_prior,
            dict(zip(q, solved)),
            width,
            unsolved=dict(zip(q, first)),
            moments=moments,
        )
        found.append(ShapedNoise.of(structure, site, noise[site], shaping))
    return found

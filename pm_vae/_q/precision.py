"""The precision that a program needs."""

import pytensor.scalar as ps

from pm_vae._data.batch import Batch
from pm_vae._graph import precision, random
from pm_vae._graph.precision import Precision
from pm_vae._model.densities import is_single
from pm_vae._model.parameters import Fixed
from pm_vae._model.structure import Quantity, Site
from pm_vae._q.families import Beta, Dirichlet, Gamma
from pm_vae._q.program import Program


def _of_site(site: Site) -> Precision:
    if is_single(site.rv, site.value):
        return precision.of_graphs(random.params(site.rv))
    # Data can lie far in a likelihood's tails. Draws from q stay near their prior.
    least = Precision.SINGLE if site.observed is None else Precision.MIXED
    return max(least, precision.of_graphs([site.log_density]))


def _of_potential(potential: Quantity) -> Precision:
    has_log = any(isinstance(op, ps.Log | ps.Log1p) for op in precision.last_ops([potential.value]))
    least = Precision.MIXED if has_log else Precision.SINGLE
    return max(least, precision.of_graphs([potential.value]))


def needed(program: Program, sample: Batch) -> Precision:
    structure = program.structure
    has_gamma = any(isinstance(q.family, Gamma | Beta | Dirichlet) for q in program.qs)
    graphs = [
        *(site.rv for site in structure.sites),
        *(site.observed for site in structure.observed),
        *(potential.value for potential in structure.potentials),
        *(param for q in program.qs for param in q.params),
    ]
    starts = [parameter.declaration.initializer for parameter in program.parameters]
    return max(
        # Solving compares sums of densities that differ in their last digits.
        Precision.MIXED if has_gamma or program.joint else Precision.SINGLE,
        Precision.DOUBLE if program.chained else Precision.SINGLE,
        Precision.SINGLE if program.basis is None else Precision.MIXED,
        Precision.SINGLE if program.preconditioner.steps is None else Precision.DOUBLE,
        precision.of_values(precision.constants(graphs)),
        precision.of_values(start.value for start in starts if isinstance(start, Fixed)),
        precision.of_values(program.scaling.centres),
        precision.of_rows(sample.values()),
        *map(_of_site, structure.sites),
        *map(_of_potential, structure.potentials),
    )

"""The q that users write themselves."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._graph import random
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.walk import leaves
from pm_vae._model.structure import Site, Structure
from pm_vae._model.support import support_of
from pm_vae._problem.unconstrained import unconstrained_shape
from pm_vae._q import families
from pm_vae._q.guide import Guide
from pm_vae._q.q import Q


@dataclass(frozen=True)
class Choices:
    """`local_rv`, sorted by kind."""

    graphs: Mapping[str, list[Variable]]
    guides: Mapping[str, Guide]
    # For every free variable, the guide that it gets if it is local and has neither.
    defaults: Mapping[str, Guide]
    # All that `local_rv` names.
    names: Collection[str]
    # Those whose default the model itself has set.
    with_default: Collection[str]
    # The default in place of `defaults` where a row has few values.
    correlated: Guide
    # The default for a variable with steps, unless it is solved for.
    recurrent: Guide


def for_each_row(
    structure: Structure, site: Site, param: Variable, shape: tuple[int, ...]
) -> Variable:
    """A parameter broadcast to one of `shape` for each row."""
    reader = ShapeReader({structure.n_rows: np.int64(2)})
    for leaf in leaves([param]):
        if getattr(leaf.type, "shape", ())[:1] == (None,):
            reader.shapes[leaf] = (2, *leaf.type.shape[1:])
    found = reader.shape(param)
    wanted = (2, *shape)
    if len(found) > len(wanted) or any(n not in (1, m) for n, m in zip(found[::-1], wanted[::-1])):
        raise ValueError(
            f"A parameter of the q of {site.name!r} has shape {('rows', *found[1:])}, but must "
            f"have shape {('rows', *shape)}. Change the size of the encoder's output."
        )
    param = param.astype("float64")
    if found != wanted:
        param = pt.broadcast_to(param, (structure.n_rows, *shape))
    return param if param.type.shape[1:] == shape else pt.specify_shape(param, (None, *shape))


def as_exact(q: Variable) -> Variable:
    """Mark a builder's q as the posterior of a discrete variable, given the variables it reads."""
    q.tag.pm_vae_is_exact = True
    return q


def handwritten(structure: Structure, site: Site, choices: Choices) -> Q:
    graphs = structure.written_q[site.label]
    support = support_of(site.rv)
    if len(graphs) == 2:
        if site.discrete:
            raise ValueError(
                f"{site.name!r} is discrete, so the Gaussian (mu, rho) cannot be its q. Use "
                f"pm.{site.distribution}.dist(...), or leave it out of local_rv."
            )
        shape = unconstrained_shape(site)
        params = [
            for_each_row(structure, site, x, shape) for x in (graphs[0], pt.softplus(graphs[1]))
        ]
        return Q.on_unconstrained_scale(site, families.Normal(), params, shape)

    (rv,) = graphs
    family = families.family_of(site.name, rv)
    params = family.from_pymc(random.params(rv))
    fits = family.support == support.kind and not site.truncated
    if isinstance(family, families.Categorical):
        fits = fits and support_of(rv) == support
    if not fits:
        own = f"{support}, transformed" if site.truncated else support
        raise ValueError(
            f"The q of {site.name!r} is {type(family).__name__}, whose support differs from the "
            f"variable's ({own}). Use a q with the same "
            "support, or (mu, rho) for a Gaussian on the unconstrained scale."
        )
    last = (int(support.high) + 1,) if site.discrete else site.shape[-1:]
    shapes = [site.shape + last * extra for extra in family.extra_axes]
    params = [for_each_row(structure, site, x, shape) for x, shape in zip(params, shapes)]
    is_exact = hasattr(choices.graphs[site.label][0].tag, "pm_vae_is_exact")
    return Q(site, family, params, site.shape, is_exact=is_exact)

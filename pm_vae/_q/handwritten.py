"""Reading `local_rv`, and the q that users write themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._graph import random
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.walk import leaves
from pm_vae._model.structure import Site, Structure
from pm_vae._model.support import support_of
from pm_vae._q import families
from pm_vae._q.proposal import Proposal, unconstrained_shape
from pm_vae._validate import quoted
from pm_vae.guides import Guide


@dataclass
class Choices:
    """`local_rv`, sorted: graphs, and automatic guides (None for the default one)."""

    graphs: dict[str, list[Variable]] = field(default_factory=dict)
    guides: dict[str, Guide | None] = field(default_factory=dict)
    # From `guides.set_default`.
    defaults: dict[str, Any] = field(default_factory=dict)


def sort_choices(model: pm.Model, local_rv: Any) -> Choices:
    if isinstance(local_rv, str | Variable):
        local_rv = [local_rv]
    if isinstance(local_rv, Guide):
        raise ValueError("local_rv must say which variable a guide is for: local_rv={'z': guide}.")
    pairs = local_rv if isinstance(local_rv, Mapping) else dict.fromkeys(local_rv or ())
    free = [rv.name for rv in model.free_RVs]
    defaults = {rv.name: getattr(rv.tag, "pm_vae_guide", None) for rv in model.free_RVs}
    pairs = {getattr(key, "name", key): q for key, q in pairs.items()}
    pairs |= {n: q for n, q in defaults.items() if isinstance(q, Variable) and pairs.get(n) is None}
    choices = Choices(defaults=defaults)
    for name, q in pairs.items():
        if name not in free:
            raise ValueError(
                f"{name!r} in local_rv is not a free variable of the model. Use {quoted(free)}."
            )
        if isinstance(q, Mapping) and set(q) == {"mu", "rho"}:
            q = (q["mu"], q["rho"])
        if isinstance(q, type) and issubclass(q, Guide):
            q = q()
        if q is None or isinstance(q, Guide):
            choices.guides[name] = q
        elif isinstance(q, tuple | list) and len(q) == 2:
            choices.graphs[name] = [x if isinstance(x, Variable) else pt.as_tensor(x) for x in q]
        elif isinstance(q, Variable) and q not in model.basic_RVs:
            choices.graphs[name] = [q]
        else:
            raise ValueError(
                f"local_rv[{name!r}] is {q!r}. Give a distribution made with .dist(), a pair "
                "(mu, rho), or a family from pv.guides."
            )
    return choices


def _spread(structure: Structure, site: Site, param: Variable, shape: tuple[int, ...]) -> Variable:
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


def handwritten(structure: Structure, site: Site) -> Proposal:
    graphs = structure.written_q[site.name]
    support = support_of(site.rv)
    if len(graphs) == 2:
        if site.discrete:
            raise ValueError(
                f"{site.name!r} is discrete, so the Gaussian (mu, rho) cannot be its q. Use "
                f"pm.{site.distribution}.dist(...), or leave it out of local_rv."
            )
        shape = unconstrained_shape(site)
        params = [_spread(structure, site, x, shape) for x in (graphs[0], pt.softplus(graphs[1]))]
        return Proposal(site, families.Normal(), params, shape, unconstrained=True)

    (rv,) = graphs
    family = families.family_of(site.name, rv)
    params = family.from_pymc(random.params(rv))
    fits = family.support == support.kind and not site.truncated
    if isinstance(family, families.Categorical):
        fits = fits and support_of(rv) == support
    if not fits:
        raise ValueError(
            f"The q of {site.name!r} is {type(family).__name__}, whose support differs from the "
            f"variable's ({support}{', transformed' * site.truncated}). Use a q with the same "
            "support, or (mu, rho) for a Gaussian on the unconstrained scale."
        )
    last = (int(support.high) + 1,) if site.discrete else site.shape[-1:]
    shapes = [site.shape + last * extra for extra in family.extra_axes]
    params = [_spread(structure, site, x, shape) for x, shape in zip(params, shapes)]
    return Proposal(site, family, params, site.shape)

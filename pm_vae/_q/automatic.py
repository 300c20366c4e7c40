"""The q of a local variable from a guide."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted
from pm_vae._graph import random
from pm_vae._graph.walk import leaves
from pm_vae._model.parameters import Parameters
from pm_vae._model.structure import Site, Structure
from pm_vae._model.support import support_of
from pm_vae._problem.scaling import Scaling
from pm_vae._problem.unconstrained import unconstrained_shape
from pm_vae._q import families
from pm_vae._q.encoder import Encoder, hidden_layers, side_by_side, trunk
from pm_vae._q.features import Features, read_by
from pm_vae._q.gaussians import Gaussian
from pm_vae._q.guide import Guide
from pm_vae._q.handwritten import for_each_row
from pm_vae._q.q import Q


def automatic(
    structure: Structure,
    parameters: Parameters,
    site: Site,
    guide: Guide,
    features: Features,
    solved: Sequence[Site],
    scaling: Scaling,
    gaussians: Mapping[Site, Gaussian],
) -> Q:
    if site.discrete != guide.discrete:
        fix = "pv.guides.Discrete" if site.discrete else "a continuous guide such as Diagonal"
        raise ValueError(f"{type(guide).__name__} does not fit {site.name!r}. Use {fix}.")
    name, parents = f"{site.label}_encoder", parents_of(structure, site, guide)
    inputs = read_by(structure, site, features, parents, solved)
    width = scaling.encoder_widths.get(name)
    of_row, is_linear = trunk(name, structure, inputs, guide.hidden, guide.network, width)
    hidden = pt.tensor(dtype="float64", shape=(None, of_row.type.shape[1]))
    hoisted = {hidden: parameters.adopt([of_row])[0]}

    if parents:
        both = [
            hidden,
            side_by_side([as_feature(structure, x, scaling, gaussians) for x in parents]),
        ]
        mixed = [] if is_linear else [hidden_layers(f"{name}.given", side_by_side(both), [64])]
        hidden = side_by_side([*both, *mixed])

    shape = site.shape if site.discrete else unconstrained_shape(site)
    size = math.prod(shape)
    encoder = Encoder(name, hidden, size, scaling.variables.get(site.name), support_of(site.rv))
    family, params = _checked(structure, site, guide, guide.build(encoder), size)
    if not family.elementwise:
        shape = (size,)
    elif shape != (size,):
        params = [x.reshape((-1, *shape, *x.type.shape[2:])) for x in params]
    params = parameters.adopt(params)
    # Where the zeros hang on other variables, q learns to avoid them instead.
    if site.ruled_out is not None and not structure.sites_of([site.ruled_out]):
        params = [pt.specify_shape(x + site.ruled_out, x.type.shape) for x in params]
    # A family may have weights of its own, as a flow has.
    trial = family.draw(params, lambda kind, *extra: pt.tensor(shape=(None, *shape, *extra)))
    own = leaves(x for x in trial if x is not None)
    parameters.find(own, internal=True)
    weights = {var: parameters.found[var].variable for var in own if var in parameters.found}
    if trial[1] is None and not family.has_density:
        raise ValueError(
            f"{type(family).__name__}, the family of {site.name!r}, has no density. Return it from "
            "draw, or define log_density."
        )
    return Q.on_unconstrained_scale(site, family, params, shape, hoisted, weights)


def _checked(
    structure: Structure, site: Site, guide: Guide, built: object, size: int
) -> tuple[families.Family, list[Variable]]:
    """What a guide's `build` returned, as a family and parameters with rows."""
    if isinstance(built, Variable):
        family = families.family_of(site.name, built)
        shapes = [(size,) * (1 + extra) for extra in family.extra_axes]
        given = zip(family.from_pymc(random.params(built)), shapes)
        built = family, [for_each_row(structure, site, x, shape) for x, shape in given]
    match built:
        case (families.Family() as family, [*params]) if (
            family.support == (support_of(site.rv).kind if site.discrete else "real")
            and len(params) == len(family.constraints)
            and all(getattr(x, "ndim", 0) >= 2 for x in params)
        ):
            return family, params
    raise ValueError(
        f"{type(guide).__name__}.build must return the q of {site.name!r} over all real numbers: "
        "a PyMC .dist(), or a Family and a parameter of shape (rows, size) for each of its "
        "constraints."
    )


def parents_of(structure: Structure, site: Site, guide: Guide) -> list[Site]:
    if guide.given is None:
        return structure.local_parents(site)
    labels = [x for x in structure.observed if x.discrete and x.per_row and not x.within]
    others = {x.label: x for x in (*labels, *structure.latents) if x.label != site.label}
    if unknown := [name for name in guide.given if name not in others]:
        raise ValueError(
            f"The guide of {site.name!r} is given {quoted(unknown)}, which is not another free "
            f"variable or an observed label. Use {quoted(others) or 'no given'}."
        )
    return [others[name] for name in guide.given]


def as_feature(
    structure: Structure, parent: Site, scaling: Scaling, gaussians: Mapping[Site, Gaussian]
) -> Variable:
    """The draw of a variable, for an encoder that is given it."""
    if parent.per_row:
        return _standardized(parent, scaling)
    deviation = gaussians[parent].deviation
    return pt.broadcast_to(deviation, (structure.n_rows, deviation.type.shape[1]))


def _standardized(site: Site, scaling: Scaling) -> Variable:
    x, support = site.value, support_of(site.rv)
    if support.kind == "categories":
        x = pt.eq(x[..., None], np.arange(support.high + 1))
    elif site.transform is None and not site.discrete:
        x = (x - scaling.variables[site.name].centre) / scaling.variables[site.name].unit
    elif support.kind == "positive":
        x = pt.log(x) - scaling.variables[site.name].centre
    return x.astype("float64")

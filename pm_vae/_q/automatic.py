"""Automatic encoders for local variables, and ADVI's Gaussians for global ones."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae import guides, nets
from pm_vae._data.sample import Scale
from pm_vae._model.parameters import Fixed, declare
from pm_vae._model.structure import Site, Structure
from pm_vae._model.support import support_of
from pm_vae._q import families
from pm_vae._q.flow import Flow
from pm_vae._q.proposal import Proposal, unconstrained_shape
from pm_vae._validate import quoted

# Rows up to this size also reach q's mean by a linear path, which is exact for linear models.
_NARROW = 128


def _flat(x: Variable) -> Variable:
    size = math.prod(x.type.shape[1:]) if None not in x.type.shape[1:] else None
    if size is None:
        raise ValueError(
            "The size of the guide network's output is unknown. End the network with "
            "pt.specify_shape(output, (None, size))."
        )
    return x if x.ndim == 2 else x.reshape((-1, size))


def _matrix(parts: Sequence[Variable]) -> Variable:
    return _flat(parts[0]) if len(parts) == 1 else pt.concatenate([_flat(x) for x in parts], axis=1)


def _layers(name: str, x: Variable, sizes: Sequence[int]) -> Variable:
    for i, size in enumerate(sizes):
        x = nets.Dense(size, activation="relu", name=f"{name}.{i}")(x)
    return x


def _damped(structure: Structure, inputs: Variable) -> Variable:
    """Wide rows of pixels, scaled down: Adam moves a unit in proportion to its summed inputs."""
    width = inputs.type.shape[1]
    supports = [support_of(site.rv) for site in structure.sites if site.observed is not None]
    if width <= 256 or not supports or any(s.low < 0 or s.high > 1 for s in supports):
        return inputs
    # Past 1024 columns the optimizer lowers the rate instead.
    return inputs * (256 / min(width, 1024))


def _small(name: str, x: Variable, size: int, gain: float) -> Variable:
    """A linear map that starts near zero, so that q starts near where it is centred."""
    shape = (x.type.shape[1], size)
    scale = gain / math.sqrt(shape[0])
    return x @ declare(name, lambda rng: rng.uniform(-scale, scale, shape), "weight")


def _lower_triangle(entries: Variable, size: int) -> Variable:
    """Strictly lower triangular matrices from their packed entries."""
    rows, columns = np.tril_indices(size, -1)
    positions = np.zeros((size, size), int)
    positions[rows, columns] = np.arange(len(rows))
    return entries[:, positions] * np.tri(size, k=-1)


def encoder(
    structure: Structure,
    site: Site,
    guide: guides.Guide,
    features: Sequence[Variable],
    scaling: Mapping[str, Scale],
    deviations: Mapping[Site, Variable],
) -> Proposal:
    """`deviations` has each global variable's distance from the mean of its q, in its scale."""
    name, adopt = f"{site.name}_encoder", structure.parameters.adopt
    is_discrete_guide = isinstance(guide, guides.Discrete)
    if site.discrete != is_discrete_guide or type(guide) is guides.Guide:
        fix = "pv.guides.Discrete" if site.discrete else "a continuous family such as Diagonal"
        raise ValueError(f"{type(guide).__name__} does not fit {site.name!r}. Use {fix}.")

    inputs = _matrix(features)
    width = inputs.type.shape[1]
    if guide.network is not None:
        trunk = _flat(guide.network(features[0] if len(features) == 1 else inputs))
    else:
        default = (400,) if width > 256 else (128, 128) if width > 16 else (64, 64)
        sizes = default if guide.hidden is None else guide.hidden
        trunk = _layers(name, _damped(structure, inputs) if sizes else inputs, sizes)
    is_linear = trunk is inputs
    parts = [trunk, inputs] if width <= _NARROW and not is_linear else [trunk]
    trunk = _matrix(parts)
    hidden = pt.tensor(dtype="float64", shape=(None, trunk.type.shape[1]))
    hoisted = {hidden: adopt([trunk])[0]}

    if parents := _parents(structure, site, guide):
        drawn = _matrix([_as_feature(p, scaling) if p.per_row else deviations[p] for p in parents])
        mixed = [] if is_linear else [_layers(f"{name}.given", _matrix([hidden, drawn]), [64])]
        hidden = _matrix([hidden, drawn, *mixed])

    def head(label: str, size: int, gain: float = 0.1) -> Variable:
        bias = declare(f"{name}.{label}.bias", Fixed(np.zeros(size)), "bias")
        return _small(f"{name}.{label}.weight", hidden, size, gain) + bias

    if site.discrete:
        support = support_of(site.rv)
        if support.kind == "binary":
            logits = head("logit", site.size).reshape((-1, *site.shape))
            return Proposal(
                site, families.Bernoulli(), adopt([logits]), site.shape, hoisted=hoisted
            )
        n = int(support.high) + 1
        logits = head("logit", site.size * n, gain=1).reshape((-1, *site.shape, n))
        return Proposal(site, families.Categorical(), adopt([logits]), site.shape, hoisted=hoisted)

    shape = unconstrained_shape(site)
    size = math.prod(shape)
    centre, unit = map(np.ravel, scaling[site.name])
    loc = centre + unit * head("loc", size, gain=1)
    scale = unit * pt.softplus(head("scale", size))
    family: families.Family = families.MvNormal()
    if isinstance(guide, guides.IAF):
        family = Flow(f"{name}.flow", size, guide.n_flows, guide.flow_hidden, adopt)
        params = [loc, scale, head("context", guide.flow_hidden, gain=1)]
    elif isinstance(guide, guides.FullRank) and size > 1:
        below = _lower_triangle(head("correlation", size * (size - 1) // 2), size)
        params = [loc, scale[:, :, None] * (np.eye(size) + below)]
    elif isinstance(guide, guides.LowRank):
        factor = head("factor", size * guide.rank, gain=1).reshape((-1, size, guide.rank))
        params = [loc, scale[:, :, None] * pt.linalg.cholesky(np.eye(size) + factor @ factor.mT)]
    else:
        params = [x if shape == (size,) else x.reshape((-1, *shape)) for x in (loc, scale)]
        return Proposal(site, families.Normal(), adopt(params), shape, True, hoisted)
    return Proposal(site, family, adopt(params), (size,), True, hoisted)


def _parents(structure: Structure, site: Site, guide: guides.Guide) -> list[Site]:
    if guide.given is None:
        return [parent for parent in structure.sites_of([site.rv]) if parent in structure.locals]
    others = {other.name: other for other in structure.latents if other is not site}
    if unknown := [name for name in guide.given if name not in others]:
        raise ValueError(
            f"The guide of {site.name!r} is given {quoted(unknown)}, which is not another free "
            f"variable. Use {quoted(others) or 'no given'}."
        )
    return [others[name] for name in guide.given]


def _as_feature(site: Site, scaling: Mapping[str, Scale]) -> Variable:
    x, support = site.value, support_of(site.rv)
    if support.kind == "categories":
        x = pt.eq(x[..., None], np.arange(support.high + 1))
    elif site.transform is None and not site.discrete:
        x = (x - scaling[site.name].centre) / scaling[site.name].unit
    elif support.kind == "positive":
        x = pt.log(x) - scaling[site.name].centre
    return x.astype("float64")


def global_proposals(
    structure: Structure, scaling: Mapping[str, Scale], full_rank: bool
) -> tuple[list[Proposal], dict[Site, Variable]]:
    """One Gaussian for each global variable, and its deviations repeated for each row.

    In a full-rank q, each variable is given those before it.
    """
    adopt = structure.parameters.adopt
    proposals = []
    earlier: list[Variable] = []
    for site in structure.globals:
        name, start = f"{site.name}_q", scaling[site.name].centre
        shape, size = start.shape, start.size
        loc = declare(f"{name}.mu", Fixed(start))[None]
        # Many weights with a wide q would drown the signal at the start.
        spread = np.full(shape, math.log(0.1 if size <= 1000 else 0.01))
        scale = pt.exp(declare(f"{name}.log_sigma", Fixed(spread), "spread"))[None]
        if not full_rank:
            proposals.append(Proposal(site, families.Normal(), adopt([loc, scale]), shape, True))
            earlier.append(((proposals[-1].base - loc) / scale).reshape((1, size)))
            continue
        loc, scale = loc.reshape((1, size)), scale.reshape((1, size))
        chol, mean = np.eye(size)[None], loc
        if size > 1:
            packed = declare(
                f"{name}.correlation", Fixed(np.zeros(size * (size - 1) // 2)), "spread"
            )
            chol = chol + _lower_triangle(packed[None], size)
        if earlier:
            deviations = _matrix(earlier)
            slopes = Fixed(np.zeros((deviations.type.shape[1], size)))
            mean = loc + scale * (deviations @ declare(f"{name}.regression", slopes, "spread"))
        params = adopt([mean, scale[:, :, None] * chol])
        proposals.append(Proposal(site, families.MvNormal(), params, (size,), True))
        earlier.append(((proposals[-1].base - loc) / scale).reshape((1, size)))
    repeated = [pt.broadcast_to(x, (structure.n_rows, x.type.shape[1])) for x in adopt(earlier)]
    return proposals, dict(zip(structure.globals, repeated))

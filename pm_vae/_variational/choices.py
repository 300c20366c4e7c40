"""Reading `local_rv`."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.types import Named
from pm_vae._base.validate import quoted
from pm_vae._q.handwritten import Choices
from pm_vae.guides import Diagonal, Discrete, FullRank, Guide, Recurrent

# A variable's q: a distribution, a pair (mu, rho), a guide, or None for the default.
Choice: TypeAlias = (
    Variable | Sequence[Variable] | Mapping[str, Variable] | Guide | type[Guide] | None
)
LocalRV: TypeAlias = Mapping[Named, Choice] | Sequence[Named] | Named | None


def sort_choices(model: pm.Model, local_rv: LocalRV, saved: Mapping[str, Guide | None]) -> Choices:
    """`saved` has the choices of a file, which count where `local_rv` makes none."""
    if isinstance(local_rv, str | Variable):
        local_rv = [local_rv]
    if isinstance(local_rv, Guide):
        raise ValueError("local_rv must say which variable a guide is for: local_rv={'z': guide}.")
    pairs = local_rv if isinstance(local_rv, Mapping) else dict.fromkeys(local_rv or ())
    free = [rv.name for rv in model.free_RVs]
    defaults = {rv.name: getattr(rv.tag, "pm_vae_guide", None) for rv in model.basic_RVs}
    pairs = {getattr(key, "name", key): q for key, q in pairs.items()}
    pairs |= {n: q for n, q in defaults.items() if isinstance(q, Variable) and pairs.get(n) is None}
    graphs, chosen = {}, {}
    for name, q in pairs.items():
        if name not in defaults:
            raise ValueError(
                f"{name!r} in local_rv is not a free variable of the model. Use {quoted(free)}."
            )
        if isinstance(q, Mapping) and set(q) == {"mu", "rho"}:
            q = (q["mu"], q["rho"])
        if isinstance(q, type) and issubclass(q, Guide):
            q = q()
        if isinstance(q, Guide):
            chosen[name] = q
        elif isinstance(q, tuple | list) and len(q) == 2:
            graphs[name] = [x if isinstance(x, Variable) else pt.as_tensor(x) for x in q]
        elif isinstance(q, Variable) and q not in model.basic_RVs:
            graphs[name] = [q]
        elif q is not None:
            raise ValueError(
                f"local_rv[{name!r}] is {q!r}. Give a distribution made with .dist(), a pair "
                "(mu, rho), or a guide from pv.guides."
            )
    for name, guide in saved.items():
        if name not in graphs and name not in chosen:
            if guide is None:
                raise ValueError(
                    f"The q of {name!r} was written in Python, which a file cannot hold. Pass the "
                    "same local_rv to pv.load."
                )
            chosen[name] = guide
    plain = {rv.name: Diagonal() if "float" in rv.dtype else Discrete() for rv in model.basic_RVs}
    others = {name: x if isinstance(x, Guide) else plain[name] for name, x in defaults.items()}
    with_default = [name for name, x in defaults.items() if x is not None]
    return Choices(graphs, chosen, others, list(pairs), with_default, FullRank(), Recurrent())

"""Every term of a fit at one made-up row, which tells whether a model is the one that was saved.

Equal names and shapes do not: an activation or a prior's scale may have changed.
"""

from collections.abc import Mapping

import numpy as np

from pm_vae import _noise
from pm_vae._fitting.run import Run
from pm_vae._graph.interpret import Interpreter
from pm_vae._model.support import support_of
from pm_vae._q.terms import Plan, Terms


def probe(run: Run, weights: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The values are text, since JSON has no infinity."""
    structure = run.source.structure
    terms = Terms(run.evaluator.program, Plan(batch_size=2, enumerate=False))
    known = {p.variable: np.asarray(weights[p.name], "float64") for p in run.parameters}
    for item, variable in terms.inputs.items():
        kinds = {support_of(site.rv).kind for site in structure.observers(item)}
        value = 0.0 if item.whole else 0.5 if kinds & {"unit", "simplex"} else 1.0
        known[variable] = np.full((2, *item.shape), value)
    for noise in terms.noise:
        known[noise.variable] = noise.draw(_noise.key("probe", np.arange(1 + noise.per_row)))
    named = terms.likelihood | terms.global_likelihood | terms.local_kl | terms.global_kl
    with np.errstate(all="ignore"):
        values = Interpreter(known)(list(named.values()))
        return {name: repr(float(np.sum(value))) for name, value in zip(named, values)}


def differing(saved: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    def agree(name: str) -> bool:
        return bool(np.isclose(float(saved[name]), float(found[name]), 1e-4, 1e-4, equal_nan=True))

    return sorted(saved.keys() ^ found.keys()) or [name for name in saved if not agree(name)]

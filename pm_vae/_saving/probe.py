"""Evidence of which model a fit is of, since a file cannot hold the model itself.

Equal names and shapes prove little: an activation or a prior's scale may have changed. Equal graphs
are too much to ask: another PyMC builds other ones. So a file holds the value of every term on
made-up rows, and digests of each constant and of the terms on some training rows.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph.basic import Constant, Variable

from pm_vae._base import hashed
from pm_vae._base.digests import digest, same_digests
from pm_vae._data.rows import Rows
from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import op_of, postorder
from pm_vae._model.structure import Input, Structure
from pm_vae._model.support import Support, support_of
from pm_vae._q.draws import Plan, draw
from pm_vae._q.program import Program
from pm_vae._q.terms import Terms
from pm_vae._variational.origin import TrainProbe
from pm_vae._version import __version__

Arrays = Mapping[str, np.ndarray]

# Other versions build other graphs.
BUILT_BY = f"pm_vae {__version__}, PyMC {pm.__version__}, PyTensor {pytensor.__version__}"


class Constants(NamedTuple):
    """A hash of a graph's operations, and a digest of each of its constants."""

    form: int
    digests: np.ndarray
    # Its distributions and elementwise functions, which do not depend on how rows are declared.
    functions: list[str]


def finite_digests(terms: Arrays) -> dict[str, np.ndarray]:
    """Releases may differ on where a term overflows, so such a term has no digest."""
    return {name: digest(values) for name, values in terms.items() if np.isfinite(values).all()}


def _variables(graphs: list[Variable]) -> Iterator[Variable]:
    for var in postorder(graphs):
        yield var
        yield from _variables(getattr(op_of(var), "inner_outputs", []))


def _is_function(var: Variable) -> bool:
    op = op_of(var)
    is_plumbing = isinstance(op, ps.Cast | ps.Second | ps.Identity | ps.Mul | ps.Add)
    return random.is_random(op) or (
        isinstance(op, ps.ScalarOp) and "float" in var.dtype and not is_plumbing
    )


def constants(structure: Structure) -> dict[str, Constants]:
    graphs = {
        site.name: [site.rv, *structure.written_q.get(site.name, [])] for site in structure.sites
    }
    extras = [(site.name, site.observed) for site in structure.observed]
    for name, graph in [*extras, *((term.name, term.value) for term in structure.potentials)]:
        graphs.setdefault(name, []).append(graph)
    for site in structure.sites:
        if isinstance(op_of(site.rv), CustomDistRV | CustomSymbolicDistRV):
            graphs[site.name].append(site.log_density)
    found = {}
    for name, roots in graphs.items():
        form, digests, functions = [], [], set()
        for var in _variables(roots):
            form.append(type(op_of(var)).__name__)
            if _is_function(var):
                functions.add(form[-1])
            if isinstance(var, Constant) and np.asarray(var.data).dtype.kind in "buif":
                form.append(str(np.shape(var.data)))
                digests.append(digest(getattr(var.tag, "pm_vae_dropout", [var.data])[0]).tolist())
        hashed = zlib.crc32(" ".join(form).encode())
        found[name] = Constants(hashed, np.reshape(sorted(digests), (-1, 2)), sorted(functions))
    return found


def _made_up(program: Program, item: Input, count: int) -> np.ndarray:
    structure, rng = program.structure, hashed.generator("probe", item.name)
    shape = (count, *item.shape)
    if item.is_index:
        return np.arange(count) * 1.0
    supports = [support_of(site.rv) for site in structure.observers(item)]
    if item.whole:
        lengths = [n for index, n in structure.indices if item in structure.inputs_of([index])]
        supports.append(Support("integer", 0, min(lengths, default=2) - 1, whole=True))
    support = supports[-1] if supports else Support("real")
    if np.isfinite([support.low, support.high]).all():
        x = rng.uniform(support.low, support.high, shape)
        x = x / x.sum(axis=-1, keepdims=True) if support.kind == "simplex" else x
    else:
        # Near and far, since models differ in their tails too. Some rows suit a log, some a count.
        centre, unit = program.scaling.inputs.get(item.name, (0, 1))
        x = centre + unit * (rng.normal(size=shape).T * np.resize([1, 3, 20], count)).T
        x[::2] = np.abs(x[::2])
        x[::4] = np.ceil(x[::4])
        x = np.where(x < support.low, 2 * support.low - x, np.minimum(x, support.high))
    return np.round(x) if support.whole else x


def made_up_rows(program: Program) -> dict[str, np.ndarray]:
    count = int(np.clip(2**13 // program.structure.width, 4, 48))
    return {item.name: _made_up(program, item, count) for item in program.structure.fit_inputs}


def terms_at(
    program: Program, weights: Arrays, rows: Arrays, count: int, missing: frozenset[Input]
) -> Iterator[tuple[str, np.ndarray]]:
    draws = draw(program, Plan(count, missing=missing, enumerate=False, solve=False))
    terms = Terms(draws)
    known = {p.variable: np.asarray(weights[p.name], "float64") for p in program.parameters}
    known.update((var, rows[item.name]) for item, var in draws.inputs.items() if item.name in rows)
    interpreter = Interpreter(known | draws.fixed_noise("probe"))
    for group in (terms.likelihood, terms.global_likelihood, terms.local_kl, terms.global_kl):
        for name, term in group.items():
            try:
                yield name, np.ravel(interpreter.value(term)).astype("float64")
            except (LookupError, ValueError):  # a made-up row may be impossible
                yield name, np.full(1, np.nan)


def probe(
    program: Program,
    weights: Arrays,
    rows: Arrays,
    missing: frozenset[Input] = frozenset(),
    count: int | None = None,
) -> dict[str, np.ndarray]:
    """The value of each term on each row, at one fixed draw from q.

    A joint q stays at its start, since on wild rows rounding could sway its solution.
    """
    found: dict[str, np.ndarray] = {}
    count = count or len(next(iter(rows.values()), [0]))
    for name, values in terms_at(program, weights, rows, count, missing):
        found[name] = found.get(name, 0) + values
    return found


def probe_of_rows(
    program: Program, weights: Arrays, rows: Rows, count: int | None = None
) -> TrainProbe:
    rows = rows.spread(count or int(np.clip(2**17 // program.structure.width, 4, 256)))
    values = rows.dataset.read(slice(0, len(rows)))
    arrays = {item.name: np.asarray(x, "float64") for item, x in values.items()}
    terms = probe(program, weights, arrays, rows.missing, len(rows))
    return TrainProbe(len(rows), finite_digests(terms))


def changed_on_rows(saved: TrainProbe, found: TrainProbe) -> list[str]:
    return [
        name
        for name, old in saved.digests.items()
        if name not in found.digests or not same_digests(old, found.digests[name], 1e-4, 1e-4)
    ]


def changed_terms(saved: Arrays, found: Arrays, tolerance: float = 1e-4) -> list[str]:
    def agree(old: np.ndarray, new: np.ndarray) -> bool:
        if old.shape != new.shape:
            return bool(np.isnan(old).all())
        # Releases may differ on a made-up row that is outside the support, or that overflows.
        is_close = np.isclose(new, old, tolerance, tolerance)
        return bool(np.all(is_close | ~np.isfinite(old) | np.isinf(new)))

    return sorted(saved.keys() ^ found.keys()) or [
        n for n in saved if not agree(saved[n], found[n])
    ]

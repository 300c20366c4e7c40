"""Running a fitted q over any number of rows and draws, in chunks of one compiled shape."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae import _noise
from pm_vae._data.dataset import Batch, Dataset
from pm_vae._graph.mapping import mapped
from pm_vae._graph.walk import leaves
from pm_vae._model.structure import Input
from pm_vae._q.program import Program
from pm_vae._q.terms import NoiseInput, Plan, Terms
from pm_vae._runners.base import Function, Runner

# A call works on about this many numbers in its largest array.
_NUMBERS_PER_CALL = 2**21
_FEWEST_ROWS, _MOST_ROWS = 16, 256

Outputs = dict[Any, np.ndarray]


@dataclass(frozen=True)
class Query:
    """What to compute. The first axes of each output are (row, draw), or broadcast so."""

    outputs: Callable[[Terms], Mapping[Any, Variable]]
    closed_form: frozenset[Any] = frozenset()
    enumerate: bool = True
    offsets: bool = False


@dataclass(frozen=True)
class Rows:
    """Checked data, and which of its inputs have missing cells."""

    dataset: Dataset
    missing: frozenset[Input]

    def __len__(self) -> int:
        return len(self.dataset)

    def spread(self, most: int) -> "Rows":
        """At most that many of the rows, evenly spaced."""
        if len(self) <= most:
            return self
        chosen = np.linspace(0, len(self) - 1, most).astype(int)
        return Rows(self.dataset.select(chosen), self.missing)


@dataclass
class Chunk:
    """Some rows, filled up to the kernel's size, with a random key for each."""

    rows: slice
    values: Batch
    keys: np.ndarray

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start


@dataclass
class Kernel:
    function: Function
    names: list[Any]
    data: dict[Input, Variable]
    noise: list[NoiseInput]
    offsets: list[Variable]
    n_rows: int
    n_draws: int
    # Whether each draw has its own global variables; if not, the draws of a call share them.
    separate: bool

    def __call__(
        self,
        weights: Sequence[Any],
        chunk: Chunk,
        draws: np.ndarray,
        global_keys: np.ndarray,
        offsets: Sequence[np.ndarray] = (),
    ) -> list[Any]:
        """Start one call. JAX returns before it has finished."""
        if self.separate:
            keys = {True: _noise.key(chunk.keys, draws[:, None]), False: global_keys[:, None]}
        else:
            keys = {True: _noise.key(chunk.keys[:, None], draws).ravel(), False: global_keys[:1]}
        noise = [item.draw(keys[item.per_row]) for item in self.noise]
        return self.function([*weights, *(chunk.values[i] for i in self.data), *noise, *offsets])

    def collect(self, results: list[Any], n_rows: int, n_draws: int) -> Outputs:
        outputs = {}
        for name, result in zip(self.names, map(np.asarray, results)):
            result = np.moveaxis(result[:, :, 0], 0, 1) if self.separate else result
            full = np.broadcast_to(result, (self.n_rows, self.n_draws, *result.shape[2:]))
            outputs[name] = full[:n_rows, :n_draws]
        return outputs


class Evaluator:
    def __init__(self, program: Program, runner: Runner) -> None:
        self.program, self.runner = program, runner
        self._kernels: dict[Hashable, Kernel] = {}

    @cached_property
    def global_terms(self) -> Terms:
        """Terms from which only the draws of the global variables are read."""
        return Terms(self.program, Plan(batch_size=2))

    def kernel(
        self,
        query: Query,
        missing: frozenset[Input],
        n_draws: int,
        *,
        shared_globals: bool = False,
        chunk_size: int | None = None,
        fewest_draws: int = 1,
    ) -> Kernel:
        """The compiled form of a query. It does not depend on the number of rows asked about."""
        structure = self.program.structure
        outcomes = math.prod(p.n_outcomes**p.site.size for p in self.program.enumerable)
        width = max(8, structure.width, *(q.type.shape[-1] or 1 for q in self._hidden()))
        room = max(1, _NUMBERS_PER_CALL // max(width, outcomes * self._latent_size()))
        separate = bool(structure.globals) and not shared_globals
        # Few distinct sizes, so that other numbers of draws seldom compile anew.
        wanted = 1 if n_draws == 1 else 10 if n_draws < 100 else 100
        n_rows = max(room // 8, min(room, 32))
        if not separate and room // wanted >= _FEWEST_ROWS and wanted > 10:
            # More draws of fewer rows: the encoder runs less often, and short data has less filler.
            n_rows = room // wanted
        n_rows = chunk_size or min(_MOST_ROWS, n_rows)
        most = max(fewest_draws, room // n_rows)
        if separate:
            most = min(most, max(1, _NUMBERS_PER_CALL // sum(s.size for s in structure.globals)))
        per_call = min(most, wanted)
        key = (query, missing, n_rows, per_call, separate)
        if key not in self._kernels:
            self._kernels[key] = self._compile(*key)
        return self._kernels[key]

    def _hidden(self) -> list[Variable]:
        return [part for proposal in self.program.proposals for part in proposal.hoisted]

    def _latent_size(self) -> int:
        return sum(site.size for site in self.program.structure.locals)

    def _compile(
        self, query: Query, missing: frozenset[Input], n_rows: int, n_draws: int, separate: bool
    ) -> Kernel:
        plan = Plan(n_rows, 1 if separate else n_draws, missing, query.closed_form, query.enumerate)
        terms = Terms(self.program, replace(plan, offsets=query.offsets))
        named = query.outputs(terms)
        outputs = list(named.values())
        used = set(leaves(outputs))
        noise = [item for item in terms.noise if item.variable in used]
        if separate:
            single, noise = noise, [item.stacked() for item in noise]
            outputs = mapped(outputs, {a.variable: b.variable for a, b in zip(single, noise)})
        data = {item: var for item, var in terms.inputs.items() if var in used}
        offsets = [offset for group in terms.offsets.values() for offset in group]
        weights = [parameter.variable for parameter in self.program.structure.parameters]
        inputs = [*weights, *data.values(), *(item.variable for item in noise), *offsets]
        function = self.runner.function(inputs, outputs)
        return Kernel(function, list(named), data, noise, offsets, n_rows, n_draws, separate)

    def chunks(self, rows: Rows, size: int, seed: int) -> Iterator[Chunk]:
        """A row's noise follows from its contents, so it scores the same wherever it stands.

        Repeats of a row are told apart by their count, which keeps their errors independent.
        """
        dataset, inputs = rows.dataset, self.program.structure.fit_inputs
        repeats: Counter[int] = Counter()
        for part in dataset.chunks(size):
            values = dataset.read(part)
            values = {item: np.asarray(x, self.runner.dtype) for item, x in values.items()}
            prints = _noise.key(
                np.zeros(part.stop - part.start, int),
                *(_noise.fingerprints(values[item]) for item in inputs if item in values),
            )
            if dataset.on_disk:
                counts = list(range(part.start, part.stop))  # a count per row would outgrow memory
            else:
                counts = []
                for fingerprint in prints.tolist():
                    counts.append(repeats[fingerprint])
                    repeats[fingerprint] += 1
            filled = np.arange(size) % len(prints)
            keys = _noise.key(seed, prints, counts)[filled]
            yield Chunk(part, {item: x[filled] for item, x in values.items()}, keys)

    def draws(
        self,
        kernel: Kernel,
        weights: Sequence[Any],
        chunk: Chunk,
        n_draws: int,
        seed: int,
        *,
        group: int = 0,
        globals_of: int | None = None,
        offsets: Sequence[np.ndarray] = (),
    ) -> Iterator[Outputs]:
        """Outputs by (row, draw), a few draws at a time. Each `group` has other random numbers.

        Where the draws share the global variables, those are the group's, or `globals_of` it.
        """
        shared = group if globals_of is None else globals_of
        waiting = None
        for first in range(0, n_draws, kernel.n_draws):
            numbers = group * n_draws + first + np.arange(kernel.n_draws)
            global_keys = _noise.key(seed, "global", numbers if kernel.separate else shared)
            started = kernel(weights, chunk, numbers, global_keys, offsets)
            if waiting is not None:
                yield kernel.collect(*waiting)
            waiting = (started, len(chunk), min(kernel.n_draws, n_draws - first))
        if waiting is not None:
            yield kernel.collect(*waiting)

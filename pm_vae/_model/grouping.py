"""Reading a model by rows or by groups, as `group=` and `local_rv` ask."""

import warnings
from collections.abc import Collection, Sequence

from pm_vae._base.validate import quoted, warn
from pm_vae._model.declared import Declared
from pm_vae._model.groups import Candidate, candidates
from pm_vae._model.parameters import Parameters
from pm_vae._model.read import read, read_grouped
from pm_vae._model.refusals import CoupledRows, Refusal, coupled_groups
from pm_vae._model.structure import Factor, Structure

# A factor with fewer levels, such as a treatment, gets no advice to group by it.
_FEWEST_LEVELS = 5


def _first_that_holds(
    declared: Declared, parameters: Parameters, choices: Sequence[Candidate]
) -> Structure:
    errors = []
    for candidate in choices:
        try:
            structure = read_grouped(declared, parameters, candidate.factor)
        except CoupledRows as error:
            errors.append(coupled_groups(error, candidate.names[0]))
        except Refusal as error:
            errors.append(error)
        else:
            structure.group = candidate.names[0]
            return structure
    raise errors[0]


def _advice(declared: Declared, parameters: Parameters, choices: Sequence[Candidate]) -> str | None:
    if not choices:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            structure = _first_that_holds(declared, parameters, choices)
    except Refusal:
        return None
    return (
        f"Pass group={structure.group!r} to amortize {quoted([x.name for x in structure.locals])} "
        f"over its {structure.declared_rows:,} groups"
    )


def _ungrouped(
    declared: Declared, parameters: Parameters, found: Sequence[Candidate], advise: bool
) -> Structure:
    try:
        structure = read(declared, parameters)
    except CoupledRows as error:
        advice = _advice(declared, parameters, found)
        if advice:
            raise Refusal(f"{error.name!r} is in long format{error.cause}. {advice}.") from None
        raise
    many = [candidate for candidate in found if candidate.n_levels >= _FEWEST_LEVELS]
    if not advise or structure.locals:
        return structure
    advice = _advice(declared, parameters, many)
    if advice:
        warn(
            f"This model could be grouped. {advice}. As it is they are global variables, whose "
            "spread and correlations can come out far off, and new groups cannot be scored."
        )
    return structure


def read_model(
    declared: Declared,
    parameters: Parameters,
    group: str | Factor | None,
    local: Collection[str],
    advise: bool,
) -> Structure:
    """The model's structure, by rows or by groups.

    `local` has the names in `local_rv`. With `advise`, groups that go unused get a warning.
    """
    found = candidates(declared)
    if group is None:
        implied = [candidate for candidate in found if set(local) & set(candidate.names)]
        if implied:
            return _first_that_holds(declared, parameters, implied)
        return _ungrouped(declared, parameters, found, advise)
    named = [x for x in found if group == x.factor or group in x.names]
    if named:
        return _first_that_holds(declared, parameters, named)
    if isinstance(group, Factor):
        return read(declared, parameters)  # the file will be found to differ
    if group != "auto":
        if found:
            fix = f"Use {quoted([x.names[0] for x in found])}"
        else:
            fix = "It has none, so leave it out"
        raise ValueError(
            f"group={group!r} is neither an index of a free variable, as in u[idx], nor the dim "
            f"of one in this model. {fix}."
        )
    if not found:
        return read(declared, parameters)
    try:
        return _first_that_holds(declared, parameters, found)
    except Refusal as error:
        # Local variables for each observation are the factor with the most levels.
        try:
            structure = read(declared, parameters)
        except Refusal:
            raise error from None
        if not structure.locals:
            raise
        return structure

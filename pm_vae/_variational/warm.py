"""Starting from another fit's weights, and holding some of them fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted, warn
from pm_vae._data.extent import Extent
from pm_vae._data.labels import has_labels, plain_labels
from pm_vae._data.sample import Scale
from pm_vae._model.parameters import Parameter
from pm_vae._model.structure import Structure
from pm_vae._problem.lengths import scaling_for
from pm_vae._problem.problem import Problem
from pm_vae._problem.scaling import Scaling
from pm_vae._q.form import GuideChoice, Preconditioner
from pm_vae._q.program import Program
from pm_vae._variational.fit import Fit
from pm_vae._variational.regrowth import Regrowth, by_labels
from pm_vae.guides import Guide

Arrays = dict[str, np.ndarray]


def patterns_of(freeze: Sequence[str | Variable] | str | bool | None) -> list[str]:
    if isinstance(freeze, bool | None):
        return ["*"] if freeze else []
    listed = [freeze] if isinstance(freeze, str | Variable) else freeze
    return [str(getattr(name, "name", name)) for name in listed]


def guides_of(old: Fit, model: pm.Model) -> dict[str, Guide]:
    """The old weights belong to the old guides."""
    names = getattr(model, "named_vars", ())
    return {name: x for name, x in old.program.chosen.items() if x is not None and name in names}


def _require_same_columns(old: Fit, structure: Structure) -> None:
    """Weights are matched by position, so columns in another order would go unnoticed."""
    for item in structure.model_inputs:
        for dim in item.dims:
            was, now = (x.coords.get(dim, np.zeros(0)) for x in (old.structure, structure))
            if has_labels(was) and has_labels(now) and np.shape(was) == np.shape(now):
                was, now = (plain_labels(x).astype(str) for x in (was, now))
                if np.any(was != now):
                    i = np.argmax(was != now)
                    raise ValueError(
                        f"Along {dim!r}, {item.name!r} has {str(now[i])!r} where the fit in start "
                        f"had {str(was[i])!r}. Give the columns of that fit, in its order."
                    )


def _old_where_they_fit(old: Mapping[str, Scale], new: Mapping[str, Scale]) -> dict[str, Scale]:
    fitting = {
        n: old[n] for n in new if n in old and np.shape(old[n].unit) == np.shape(new[n].unit)
    }
    return {**new, **fitting}


def _encoder_widths(old: Fit, structure: Structure) -> dict[str, int]:
    """An encoder of the same inputs keeps its layout, even if it gains flags for missing cells."""
    before, now = ({x.name: x.shape for x in s.model_inputs} for s in (old.structure, structure))
    if before != now:
        return {}
    first_layers = {
        name.removesuffix(".0.weight"): len(weight)
        for name, weight in old.weights.items()
        if name.endswith("_encoder.0.weight") and weight.ndim == 2
    }
    return first_layers | dict(old.program.scaling.encoder_widths)


def _scaling_from(old: Fit, problem: Problem) -> Scaling:
    """The old weights mean what they did only in the old units."""
    before, now = old.program.scaling, problem.scaling
    if old.structure.series and problem.structure.series:
        before = scaling_for(old.structure, before, problem.structure.n_steps)
    # An input that the old encoder read without a logarithm stays so.
    read_plainly = before.inputs.keys() - before.log_inputs.keys()
    log_inputs = {name: x for name, x in now.log_inputs.items() if name not in read_plainly}
    return Scaling(
        _old_where_they_fit(before.inputs, now.inputs),
        _old_where_they_fit(before.log_inputs, log_inputs),
        _old_where_they_fit(before.variables, now.variables),
        _encoder_widths(old, problem.structure),
    )


def _has_same_globals(old: Fit, structure: Structure) -> bool:
    def shapes(of: Structure) -> list[tuple[str, tuple[int, ...]]]:
        variables = [(site.name, site.shape) for site in of.globals]
        return variables + [(p.name, p.shape) for p in of.plain_parameters]

    return shapes(old.structure) == shapes(structure)


def global_guide_from(old: Fit, structure: Structure) -> str | None:
    """The old fit's guide of the global variables, if those are the same."""
    if not _has_same_globals(old, structure):
        return None
    return "fullrank" if old.program.guiding.full_rank else "meanfield"


def form_from(
    old: Fit, problem: Problem, usual: GuideChoice
) -> tuple[Scaling, GuideChoice, Preconditioner]:
    """The scaling, guides and units under which the old weights keep their meaning."""
    structure, program = problem.structure, old.program
    _require_same_columns(old, structure)
    guiding, preconditioner = usual, Preconditioner()
    if GuideChoice.usual(old.structure, usual.full_rank) == usual:
        guiding = replace(program.guiding, full_rank=usual.full_rank)
    if _has_same_globals(old, structure):
        preconditioner = Preconditioner(program.basis, program.preconditioner.steps)
    return _scaling_from(old, problem), guiding, preconditioner


def extents_from(old: Fit, extents: Mapping[str, Extent]) -> dict[str, Extent]:
    """The encoder has met the old rows too."""
    found = dict(extents)
    for name, was in old.origin.extents.items():
        now = found.get(name)
        if now is not None and np.shape(now.low) == np.shape(was.low):
            found[name] = now.joined(was)
    return found


def _relabelled(old: Fit, program: Program) -> set[Parameter]:
    """The weights of global variables whose entries have other labels now."""
    before, coords = old.structure.coords, program.structure.coords
    return {
        p
        for site, gaussian in program.gaussians.items()
        for p in (gaussian.mean, *gaussian.spreads)
        for dim in set(site.dims) & before.keys() & coords.keys()
        if len(before[dim]) == len(coords[dim])
        if np.any(plain_labels(before[dim]).astype(str) != plain_labels(coords[dim]).astype(str))
    }


def weights_from(old: Fit, program: Program) -> tuple[Arrays, Arrays]:
    """The weights that match, and for each which of its rows are as they were."""
    before, regrowth = old.weights, Regrowth(old.program, program)
    unfit = {p for p in _relabelled(old, program) if not regrowth.follows_labels(p)}
    if old.program.basis is not None and program.basis is None:
        unfit |= {p for gaussian in program.gaussians.values() for p in gaussian.spreads}
    weights, kept, fresh = {}, {}, []
    earlier = {p.name: p for p in old.program.parameters}
    for p in program.parameters:
        was, found = None if p in unfit else earlier.get(p.name), None
        if was and any(p.declaration.labels) and any(was.declaration.labels):
            found = by_labels(p, was, before[p.name].astype("float64"))
        elif was:
            found = regrowth.carried(p, before[p.name].astype("float64"))
        if found:
            weights[p.name], kept[p.name] = found
        else:
            fresh.append(p.name)
    if not weights:
        raise ValueError(
            f"No weight of the fit in start has the name and shape of one here. It has "
            f"{quoted(before)}, and this model has {quoted(fresh)}. Name the layers alike."
        )
    unused = [name for name in before if name not in weights and name not in fresh]
    parts = []
    if fresh:
        parts.append(f"{quoted(fresh, 20)} did not match the fit in start, and began afresh.")
    if unused:
        parts.append(f"Of the fit in start, {quoted(unused, 20)} did not match any weight.")
    if parts:
        warn(" ".join(parts))
    return weights, kept


def frozen(program: Program, patterns: Sequence[str], kept: Arrays | None) -> Arrays:
    """The entries that training leaves alone. With `start`, only those that came from it."""
    names, found = [p.name for p in program.parameters], dict[str, np.ndarray | None]()
    for pattern in patterns:
        forms = (pattern, f"{pattern}.*", f"{pattern}_q.*")
        chosen = [n for n in names if n == pattern or any(fnmatchcase(n, x) for x in forms)]
        if not chosen:
            prefixes = dict.fromkeys(name.partition(".")[0].removesuffix("_q") for name in names)
            raise ValueError(
                f"freeze has {pattern!r}, which names no weight. Use {quoted(prefixes, 20)}."
            )
        if kept is not None and not kept.keys() & chosen:
            raise ValueError(
                f"freeze has {pattern!r}, which did not match the fit in start, so it would stay "
                "untrained. Leave it out."
            )
        found |= {n: np.array(True) if kept is None else kept.get(n) for n in chosen}
    masks = {name: x for name, x in found.items() if x is not None}
    if names and len(masks) == len(names) and all(x.all() for x in masks.values()):
        raise ValueError(
            "freeze leaves nothing to train. Freeze less, or pass the new rows to the methods of "
            "the fit that you have."
        )
    return masks

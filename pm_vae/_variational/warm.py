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
from pm_vae._model.structure import Input, Structure
from pm_vae._q.form import Form
from pm_vae._q.program import Program
from pm_vae._variational.fit import Fit
from pm_vae._variational.regrowth import Regrowth
from pm_vae.guides import Guide

Arrays = dict[str, np.ndarray]


def patterns_of(freeze: Sequence[str | Variable] | str | bool | None) -> list[str]:
    if isinstance(freeze, bool | None):
        return ["*"] * bool(freeze)
    listed = [freeze] if isinstance(freeze, str | Variable) else freeze
    return [str(getattr(name, "name", name)) for name in listed]


def guides_of(old: Fit, model: pm.Model) -> dict[str, Guide]:
    """The old weights belong to the old guides."""
    names = getattr(model, "named_vars", ())
    return {name: x for name, x in old.program.chosen.items() if x is not None and name in names}


def coords_from(old: Fit, structure: Structure) -> dict[str, np.ndarray]:
    """With the old labels for columns that the model leaves without, so that data is aligned."""
    before = old.structure.coords
    return {
        dim: before[dim]
        for item in structure.inputs
        for dim, length in zip(item.dims, item.shape)
        if len(before.get(dim, ())) == length
    } | structure.coords


def _require_same_columns(old: Fit, structure: Structure) -> None:
    """Weights are matched by position, so columns in another order would go unnoticed."""
    for item in structure.model_inputs:
        for dim in item.dims:
            was, now = (x.coords.get(dim, np.zeros(0)) for x in (old.structure, structure))
            if has_labels(was) and has_labels(now) and np.shape(was) == np.shape(now):
                was, now = (plain_labels(x).astype(str) for x in (was, now))
                for i in np.flatnonzero(was != now):
                    raise ValueError(
                        f"Along {dim!r}, {item.name!r} has {str(now[i])!r} where the fit in start "
                        f"had {str(was[i])!r}. Give the columns of that fit, in its order."
                    )


def _scaling_from(old: Fit, structure: Structure, scaling: Mapping[str, Scale]) -> dict[str, Scale]:
    """The old weights mean what they did only in the old units."""
    before = old.program.scaling
    found = {
        name: before[name]
        if name in before and np.shape(before[name].unit) == np.shape(x.unit)
        else x
        for name, x in scaling.items()
    }
    shapes = [{x.name: x.shape for x in s.model_inputs} for s in (old.structure, structure)]
    for name, weight in old.weights.items() if shapes[0] == shapes[1] else ():
        if name.endswith("_encoder.0.weight") and weight.ndim == 2:
            key = f"width of {name.removesuffix('.0.weight')}"
            found[key] = before.get(key, Scale(np.array(0.0), np.array(len(weight) * 1.0)))
    # Format 1 took no logarithms.
    return {n: x for n, x in found.items() if n in before or n.removeprefix("log ") not in before}


def _shapes(structure: Structure) -> list[tuple[str, tuple[int, ...]]]:
    return [(x.name, x.shape) for x in (*structure.globals, *structure.plain_parameters)]  # type: ignore[attr-defined]


def _form_from(old: Fit, structure: Structure, form: Form, is_chosen: bool) -> Form:
    before = replace(old.program.form, draws=None)
    if _shapes(old.structure) != _shapes(structure):
        return replace(before, full_rank=form.full_rank, basis=None, steps=None)
    return replace(before, full_rank=form.full_rank) if is_chosen else before


def basis_from(
    old: Fit, structure: Structure, scaling: Mapping[str, Scale], form: Form, is_chosen: bool
) -> tuple[dict[str, Scale], Form, list[Input]]:
    """The scaling, the form and the masked inputs under which the old weights keep their meaning.

    `is_chosen` says that the user has asked for the global variables' guide.
    """
    _require_same_columns(old, structure)
    masked = [x for x in structure.inputs if x.name in {y.name for y in old.program.masked}]
    return (
        _scaling_from(old, structure, scaling),
        _form_from(old, structure, form, is_chosen),
        masked,
    )


def extents_from(old: Fit, extents: Mapping[str, Extent]) -> dict[str, Extent]:
    """The encoder has met the old rows too."""
    found = dict(extents)
    for name, was in old.origin.extents.items():
        if (now := found.get(name)) is not None and np.shape(now.low) == np.shape(was.low):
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
    if old.program.form.basis is not None and program.form.basis is None:
        unfit |= {p for gaussian in program.gaussians.values() for p in gaussian.spreads}
    weights, kept, fresh = {}, {}, []
    for p in program.parameters:
        was = None if p in unfit else before.get(p.name)
        if was is not None and (found := regrowth.carried(p, was.astype("float64"))):
            weights[p.name], kept[p.name] = found
        else:
            fresh.append(p.name)
    if not weights:
        raise ValueError(
            f"No weight of the fit in start has the name and shape of one here. It has "
            f"{quoted(before)}, and this model has {quoted(fresh)}. Name the layers alike."
        )
    unused = [name for name in before if name not in weights and name not in fresh]
    parts = [f"{quoted(fresh, 20)} did not match the fit in start, and began afresh."] * bool(fresh)
    parts += [f"Of the fit in start, {quoted(unused, 20)} did not match any weight."] * bool(unused)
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

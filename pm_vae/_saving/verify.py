"""Whether a model is the one that a file was saved from."""

import numpy as np

from pm_vae._base.digests import same_digests
from pm_vae._base.validate import quoted, warn
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._problem.unconstrained import size_of, unconstrained_shape
from pm_vae._saving import migrations, privacy, probe
from pm_vae._saving.saved import Saved
from pm_vae._variational.fit import Fit


class Mismatch(ValueError):
    """Says what differs. The fix depends on whether the file is loaded or resumed."""


def require_same_variables(structure: Structure, saved: Saved) -> None:
    """What must hold before each q can be built on the saved scaling."""
    names = {quantity.name for quantity in (*structure.sites, *structure.potentials)}
    if odd := sorted(names ^ saved.probe_terms.keys()):
        name = odd[0]
        raise Mismatch(
            f"The variable {name!r} is only in the {'model' if name in names else 'file'}"
        )
    if structure.factor != saved.factor:
        ours, theirs = (
            f"the groups of {x.variable!r}" if x else "not groups"
            for x in (structure.factor, saved.factor)
        )
        raise Mismatch(f"The rows are {ours} here, and {theirs} in the file")
    shapes = {item.name: item.shape for item in structure.model_inputs}
    shapes |= {s.name: unconstrained_shape(s) for s in structure.latents if not s.discrete}
    scales = {**saved.scaling.inputs, **saved.scaling.variables}
    timed = [item.name for item in structure.inputs if item.time_axis]
    extents = {name: x for name, x in saved.origin.extents.items() if name not in timed}
    for name, shape in shapes.items():
        parts = [*scales.get(name, ()), *extents.get(name, ())[:3]]
        if others := {np.shape(part) for part in parts} - {shape}:
            raise Mismatch(
                f"{name!r} has shape {shape} in the model and {others.pop()} in the file, leaving "
                "out the rows"
            )
    basis = saved.posterior.chol if saved.posterior else saved.preconditioner.basis
    size = size_of(structure.globals)
    if basis is not None and basis.shape != (size, size):
        raise Mismatch("The file has another number of global values than the model")
    labelled: list[Input | Site] = [*structure.model_inputs, *structure.sites]
    for item in labelled:
        for dim, length in zip(item.dims, item.shape):
            if len(saved.coords.get(dim, range(length))) != length:
                raise Mismatch(f"The file has another number of labels for {dim!r} than the model")
    for dim, digest in privacy.label_digests(structure).items():
        if dim not in saved.coords and saved.label_digests.get(dim, digest) != digest:
            raise Mismatch(f"The labels of {dim!r} are not those that were saved, in their order")


def require_same_program(fit: Fit, saved: Saved) -> None:
    program, split = fit.program, fit.split
    shapes = {parameter.name: parameter.shape for parameter in program.parameters}
    weights = {name: np.asarray(x) for name, x in saved.state.weights.items()}
    for name in (*shapes, *weights):
        if name not in weights or name not in shapes:
            side = "model" if name in shapes else "file"
            raise Mismatch(f"The parameter {name!r} is only in the {side}")
        if weights[name].shape != shapes[name]:
            raise Mismatch(
                f"The parameter {name!r} has shape {shapes[name]} in the model and "
                f"{weights[name].shape} in the file"
            )
    if saved.format_version > 1:
        found = probe.probe(program, weights, saved.probe_rows)
        names = probe.changed_terms(saved.probe_terms, found)
    else:
        names = migrations.changed_terms_of_version_1(saved, program, weights)
    on_rows, fingerprint = saved.origin.train_probe, saved.origin.train_fingerprint
    if not names and on_rows and split and split.train.fingerprint == fingerprint:
        again = probe.probe_of_rows(program, weights, split.train, on_rows.n_rows)
        names = probe.changed_on_rows(on_rows, again)
    if names:
        raise Mismatch(f"The density or the q of {quoted(names)} is not the one that was saved")
    for name, new in probe.constants(program.structure).items():
        old = saved.constants.get(name, new)
        # Constants can be compared only between graphs of one form.
        if old.form == new.form and not same_digests(old.digests, new.digests):
            raise Mismatch(f"A constant in {name!r} is not the one that was saved")
        if saved.written_by == probe.BUILT_BY and (odd := {*old.functions} ^ {*new.functions}):
            warn(
                f"{name!r} is not written as it was in the saved fit: only one of them has "
                f"{quoted(sorted(odd))}. They agree on the rows that were tried. If you meant to "
                "change the model, fit it anew."
            )

"""Absurd requests and damaged files get a ValueError that names what is wrong."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pm_vae as pv
from tests.saved import fits
from tests.truth import fit

X, HUGE = fits.WAVE, 10**12


def written(shape, latent=(40, 2), **options):
    with pm.Model():
        z, w = pm.Normal("z", shape=latent), pm.Normal("w", shape=shape)
        pm.Normal("obs", z.sum(axis=1) + w.sum(), observed=X[:, 0])
        return fit(1, **options)


def requests(approx):
    yield "n is .* steps", lambda: fit(HUGE, model=approx.model)
    yield "length of the fit .* steps", lambda: fit(epochs=HUGE, model=approx.model)
    yield "n is .* steps", lambda: approx.refine(10**400)
    yield "steps is", lambda: approx.gaps(steps=HUGE)
    yield "refine is", lambda: approx.encode(refine=HUGE)
    yield "n_samples is .* draws", lambda: pv.IWAE(HUGE)
    yield "obj_n_mc is", lambda: written(1, obj_n_mc=HUGE)
    yield "Lower n_samples", lambda: written(1, objective=pv.IWAE(10**7))
    for method in ("elbo", "log_evidence", "gaps", "encode", "reconstruct", "impute"):
        yield "n_samples is", lambda method=method: getattr(approx, method)(n_samples=HUGE)
    yield "Lower n_samples", lambda: approx.log_evidence(n_samples=10**7)
    yield "Lower n_samples", lambda: approx.gaps(n_samples=10**7)
    yield "fewer draws", lambda: approx.impute(n_samples=10**7, draws=2)
    yield "fewer draws", lambda: approx.impute(draws=10**7)
    yield "fewer draws", lambda: approx.sample(10**7)
    yield "draws is", lambda: approx.sample(10**8, var_names=[])
    yield "fewer rows in n", lambda: approx.generate(HUGE)
    yield "fewer rows in n", lambda: pv.plots.samples(approx, n=HUGE)
    yield "n is", lambda: pv.plots.decoded_grid(approx, n=10**6)
    yield "repeats is", lambda: approx.estimator_variance(repeats=HUGE)
    yield "chunk_size is", lambda: approx.elbo(chunk_size=HUGE)
    yield "chunk_size", lambda: approx.elbo(np.ones((10**6, 6), bool), chunk_size=10**6)
    yield "latent is", lambda: pv.models.vae(X > 0, HUGE)
    yield "latent size", lambda: pv.models.vae(X > 0, 10**6)
    yield "latent size", lambda: pv.models.vae(X > 0, 10**6, weight_sigma=1)
    yield "latent size", lambda: pv.models.mixture_vae(X > 0, 10**5, 10**5)
    yield "latent size", lambda: fit(model=pv.models.factor_analysis(X, 10**5))
    yield "latent size", lambda: pv.models.tabular_vae(pd.DataFrame(X), 10**5)
    yield "latent size", lambda: pv.models.sequence_vae(X[..., None] > 0, 10**5)
    yield "hidden is", lambda: pv.models.count_vae(fits.COUNTS, hidden=[HUGE])
    yield "n_flows is", lambda: pv.guides.IAF(10**6)
    yield "'z'.*latent size", lambda: written(1, (40, 10**9))
    yield "'w'", lambda: written(10**10)
    yield "'w_q.correlation'", lambda: written(10**5, global_guide="fullrank")
    yield "covariance", lambda: written(1, (40, 10**4), local_rv={"z": pv.guides.LowRank()})


def refuse_all():
    approx = fit(0, model=pv.models.vae(X > 0, 2, hidden=[4]), local_rv={"z": WIDE})
    for message, request in requests(approx):
        print(message, flush=True)
        with pytest.raises(ValueError, match=message):
            request()


WIDE = pv.guides.Diagonal(hidden=[400])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.slow
def test_requests_past_a_limit_are_refused_under_a_cap_of_6_gb():
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9, -1));"
        "from tests.test_limits import refuse_all; refuse_all()"
    )
    command, root = [sys.executable, "-c", code], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr


def test_the_trace_grows_with_the_steps_taken():
    def stop(approx, losses, i):
        if i == 5:
            raise StopIteration

    with pm.Model():
        pm.Normal("obs", pv.param("mu", 0.0), observed=X)
        approx = fit(10**9, callbacks=[stop])
    assert len(approx.hist) == 5


@pytest.fixture(scope="module", params=[1, 2])
def file(request):
    return fits.FOLDER / f"format{request.param}_checkpoint_default.npz"


def edited(source, folder, place, value):
    """A file with one entry of its header replaced, or for `...` removed."""
    entries = dict(np.load(source))
    header = owner = json.loads(entries["header"].tobytes())
    for key in place[:-1]:
        owner = owner[key]
    if value is ...:
        del owner[place[-1]]
    else:
        owner[place[-1]] = value
    entries["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(folder / "edited.npz", **entries)
    return folder / "edited.npz"


@pytest.mark.parametrize(
    ("place", "value", "name"),
    [
        (("recipe", "options", "latent"), HUGE, "latent is"),
        (("recipe", "options", "hidden"), [3000] * 100, "hidden.*more weights than"),
        (("recipe", "options", "hidden"), [2] * 10**5, "hidden"),
        (("recipe", "shapes", "x"), [10**7, 10**7], "'x'"),
        (("local_rv", "z"), 5, "damaged"),
        (("settings", "batch_size"), HUGE, "batch_size"),
        (("settings", "backend"), "torch", "backend"),
        (("cycle", "stop"), HUGE, "cycle stop"),
        (("n_train",), -1, "n_train"),
    ],
)
def test_what_an_edited_file_claims_is_named(file, place, value, name, tmp_path):
    with pytest.raises(ValueError, match=name):
        pv.load(edited(file, tmp_path, place, value))


def test_an_array_that_claims_terabytes(file, tmp_path):
    claim = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": (HUGE,)}
    np.lib.format.write_array_header_1_0(claim, header)
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(tmp_path / "a", "w") as new:
        for name in old.namelist():
            new.writestr(name, claim.getvalue() if name == "arr_0.npy" else old.read(name))
    with pytest.raises(ValueError, match="damaged"):
        pv.load(tmp_path / "a")


def places(value, place=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield (*place, key)
        if isinstance(item, dict | list):
            yield from places(item, (*place, key))


def opens_whole_or_is_refused(path, original):
    try:
        approx = pv.load(path)
    except ValueError:
        return
    np.testing.assert_array_equal(approx.elbo_trace["elbo"], original.elbo_trace["elbo"])
    np.testing.assert_equal(approx.point_estimates, original.point_estimates)
    assert "Amortized fit" in repr(approx)


@pytest.fixture(scope="module")
def original(file):
    return pv.load(file)


@pytest.mark.slow
@settings(max_examples=120)
@given(data=st.data(), value=st.sampled_from([..., None, -1, HUGE, 1.5, "x", [], {}, [HUGE]]))
def test_any_edit_of_the_header(file, original, data, value, tmp_path):
    header = json.loads(np.load(file)["header"].tobytes())
    place = data.draw(st.sampled_from(list(places(header))))
    opens_whole_or_is_refused(edited(file, tmp_path, place, value), original)


@settings(max_examples=60)
@given(where=st.floats(0, 1, exclude_max=True), bits=st.integers(1, 255), cut=st.booleans())
def test_any_damaged_byte(file, original, where, bits, cut, tmp_path):
    content = bytearray(file.read_bytes())
    content[position := int(where * len(content))] ^= bits
    (tmp_path / "a").write_bytes(content[:position] if cut else content)
    opens_whole_or_is_refused(tmp_path / "a", original)

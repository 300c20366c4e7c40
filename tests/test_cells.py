"""Single cells as users hold them, against simulated expression."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse, stats

import pm_vae as pv
from pm_vae.cells._choice import chosen_cells
from tests.truth import fit

RNG = np.random.default_rng(0)
N, GENES = 600, 40
KIND = np.arange(N) % 2
# The first kind of cell is mostly from the first donor.
DONOR = np.where(RNG.random(N) < 0.8, KIND, 1 - KIND)
CHANGE, OF_DONOR = np.zeros((2, GENES))
CHANGE[:3], CHANGE[3:6], OF_DONOR[6:9], OF_DONOR[9:12] = 1, -1, 1, -1
BASE = RNG.normal(0, 0.3, GENES)


def proportions(kind, donor):
    rates = np.exp(BASE + np.multiply.outer(kind, CHANGE) + np.multiply.outer(donor, OF_DONOR))
    return rates / rates.sum(axis=-1, keepdims=True)


COUNTS = RNG.poisson(RNG.uniform(200, 800, (N, 1)) * proportions(KIND, DONOR))


def cells():
    obs = {"kind": KIND, "donor": np.array(["d1", "d2"])[DONOR], "mito": np.linspace(0, 1, N) ** 2}
    obs |= {"lane": pd.Categorical(np.arange(N) % 3)}
    return anndata.AnnData(
        np.log1p(COUNTS),
        pd.DataFrame(obs, [f"c{i}" for i in range(N)]),
        pd.DataFrame(index=[f"g{i}" for i in range(GENES)]),
        layers={"counts": sparse.csr_matrix(COUNTS)},
    )


def test_an_anndata_gives_the_fit_of_its_parts(tmp_path):
    data, options = cells(), {"latent": 2, "hidden": [8]}
    keys = {"layer": "counts", "batch": "donor", "covariates": ["lane", "mito"]}
    approx = fit(10, model=pv.models.count_vae(data, **keys, **options))
    parts = {"batch": data.obs.donor, "covariates": data.obs[["lane", "mito"]]}
    np.testing.assert_array_equal(
        approx.hist, fit(10, model=pv.models.count_vae(COUNTS, **parts, **options)).hist
    )
    assert approx.point_estimates["decoder.0.weight"].shape == (2 + 2 + 3 + 1, 8)
    approx.save(tmp_path / "fit.npz")
    found = pv.load(tmp_path / "fit.npz").encode(data[:5, ::-1])
    xr.testing.assert_allclose(found, approx.encode().isel(cell=slice(5)))
    assert list(found.cell) == list(data.obs_names[:5])


@pytest.mark.parametrize("hold", [sparse.csr_matrix, np.array])
@pytest.mark.slow
def test_a_backed_anndata(hold, tmp_path):
    data = cells()
    data.X = hold(COUNTS)
    data.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    approx = fit(60, model=pv.models.count_vae(backed, 2, batch="donor", hidden=[8]))
    assert approx.hist[-5:].mean() < approx.hist[:5].mean()
    xr.testing.assert_allclose(approx.encode(), approx.encode(data))


def test_a_wrong_key_is_named():
    for options, message in [
        ({"layer": "raw"}, "no layer 'raw'.*'counts'"),
        ({"batch": "patient"}, "'patient', which the AnnData's obs lacks"),
        ({"covariates": ["mito", "age"]}, "'age', which"),
        ({"batch": ["donor", "lane"]}, "one column of obs"),
        ({"batch": ["a", None] * (N // 2)}, "batch is missing in row 1"),
        ({}, "needs whole numbers.*raw counts"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(0, model=pv.models.count_vae(cells(), **options))


@pytest.mark.slow
def test_the_zero_inflated_likelihood():
    approx = fit(
        0, model=pv.models.count_vae(COUNTS[:20] // 9, 1, hidden=[], likelihood="zero_inflated")
    )
    x, found = COUNTS[:20] // 9, approx.point_estimates
    z = np.linspace(-6, 6, 401)
    rates = np.exp(z[:, None] * found["decoder.0.weight"] + found["decoder.0.bias"])
    mu = x.sum(axis=1)[:, None, None] * rates / rates.sum(axis=1, keepdims=True)
    chances = 0.9 * stats.nbinom.pmf(x[:, None], 2, 2 / (2 + mu)) + 0.1 * (x[:, None] == 0)
    exact = np.log(chances.prod(axis=2) @ stats.norm.pdf(z) * 0.03)
    np.testing.assert_allclose(
        approx.log_evidence(n_samples=5000)["log_evidence"], exact, atol=0.15
    )


@pytest.fixture(scope="module")
def approx():
    return fit(model=pv.models.count_vae(cells(), 2, layer="counts", batch="donor"))


@pytest.mark.slow
def test_normalized_expression(approx):
    data = cells()
    own = pv.cells.normalized_expression(approx, total=1)
    assert list(own.index) == list(data.obs_names) and list(own) == list(data.var_names)
    assert np.abs(np.log(own / proportions(KIND, DONOR))).mean().max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("donor", [np.arange(N) // (N // 2), DONOR], ids=["balanced", "not"])
@pytest.mark.parametrize("has_effect", [True, False])
def test_expression_as_in_another_batch(donor, has_effect, rng):
    counts = rng.poisson(500 * proportions(KIND, donor * has_effect))
    approx = fit(model=pv.models.count_vae(counts, 2, batch=donor))
    moved = pv.cells.normalized_expression(approx, total=1, like=donor == 0)
    assert np.abs(np.log(moved / proportions(KIND, 0 * donor))).mean().max() < 0.15


def test_a_change_that_the_decoder_never_learned_is_found():
    untrained = fit(0, model=pv.models.count_vae(cells(), 2, layer="counts", batch="donor"))
    found = pv.cells.differential_expression(untrained, KIND == 1, n_samples=1)
    true = np.log2(proportions(1, DONOR).mean(axis=0) / proportions(0, DONOR).mean(axis=0))
    np.testing.assert_allclose(found.log2_fold_change, true, rtol=0.1, atol=0.15)
    assert (found.probability[:6] > 0.95).all() and (found.probability[6:] < 0.05).all()


@pytest.mark.parametrize("is_paired", [True, False])
def test_donors_are_the_replicates(is_paired, rng):
    """Each donor, and each of its samples, has effects of its own. Ten genes have changed."""
    sample = np.arange(1200) // 100
    is_treated, donor = sample % 2 == 1, sample // 2 if is_paired else sample
    logs = rng.normal(0, 0.5, (12, 200))[donor] + rng.normal(0, 0.2, (12, 200))[sample]
    counts = rng.poisson(3 * np.exp(logs + 1.5 * np.outer(is_treated, np.arange(200) < 10)))
    approx = fit(0, model=pv.models.count_vae(counts, 1, hidden=[]))
    found = pv.cells.differential_expression(approx, is_treated, donor=donor, n_samples=1)
    assert (found.probability[:10] > 0.5).sum() >= 9 and (found.probability[10:] > 0.5).sum() <= 2
    truth = (1.5 * (np.arange(200) < 10) - np.log(0.95 + 0.05 * np.exp(1.5))) / np.log(2)
    assert np.mean(np.abs(found.log2_fold_change - truth) < 2.5 * found.sd) > 0.85
    if not is_paired:
        by_cell = pv.cells.differential_expression(approx, is_treated, n_samples=1)
        assert (by_cell.probability[10:] > 0.5).sum() > 30
    for wrong, why in [(is_treated, "1 and 1 donors"), ("who", "not the fit's"), ([1], "shape")]:
        with pytest.raises(ValueError, match=why):
            pv.cells.differential_expression(approx, is_treated, donor=wrong)


@pytest.mark.slow
def test_differential_expression_finds_the_genes_and_not_the_donors(approx):
    found = pv.cells.differential_expression(approx, KIND == 1)
    true = np.log2(proportions(1, DONOR).mean(axis=0) / proportions(0, DONOR).mean(axis=0))
    np.testing.assert_allclose(found.log2_fold_change, true, rtol=0.1, atol=0.15)
    assert (found.probability[:6] > 0.95).all() and (found.probability[6:] < 0.05).all()
    halves = pv.cells.differential_expression(approx, np.arange(300), cells().obs_names[300:])
    assert halves.probability.max() < 0.05
    with pytest.warns(UserWarning, match="no batch or category in common"):
        pv.cells.differential_expression(approx, DONOR == 1)
    for same in (cells().obs.kind[::-1], cells()[KIND == 1]):
        pd.testing.assert_frame_equal(pv.cells.differential_expression(approx, same), found)
    for wrong, why in [
        (KIND == 2, "chooses none"),
        ([3, 3], "repeats"),
        ([True], "mask of length"),
    ]:
        with pytest.raises(ValueError, match=f"first must choose some of the 600 cells.*{why}"):
            pv.cells.differential_expression(approx, wrong)


@pytest.mark.slow
def test_a_gene_without_counts_has_not_changed():
    approx = fit(300, model=pv.models.count_vae(COUNTS[:150] * (np.arange(GENES) > 0), 2))
    assert pv.cells.differential_expression(approx, np.arange(74)).probability.max() < 0.1


def test_repeated_names_never_pick_other_cells():
    data = cells()[:8].copy()
    data.obs_names = list("abcdcdef")
    with pytest.warns(UserWarning, match="not unique"):
        data = data.copy()
        rows = fit(0, model=pv.models.count_vae(data, 1, layer="counts", hidden=[2]))._fit.rows(
            None
        )
        first_sample = data[:4]
    late = pd.Series(np.arange(8) >= 4, data.obs_names)
    for chosen, expected in [
        (late, [4, 5, 6, 7]),
        (late.reset_index(drop=True), [4, 5, 6, 7]),
        (["f", "a"], [0, 7]),
        (["c", "a", "c"], [0, 2, 4]),
    ]:
        assert chosen_cells("first", chosen, rows).tolist() == expected
    for chosen, why in [
        (first_sample, "'c', 'd', which other cells are called too"),
        (["a", "a"], "repeats 'a'"),
        (late[::-1], "another order, and several cells are called 'c', 'd'"),
        (xr.DataArray(late[::-1]), "another order"),
    ]:
        with pytest.raises(ValueError, match=why):
            chosen_cells("first", chosen, rows)


@pytest.mark.parametrize("backed", [None, "r"])
def test_the_raw_of_an_anndata(backed, tmp_path):
    data = cells()
    data.raw = anndata.AnnData(sparse.csc_matrix(COUNTS), var=data.var)
    data[:, :5].copy().write_h5ad(tmp_path / "cells.h5ad")
    stored = anndata.read_h5ad(tmp_path / "cells.h5ad", backed=backed)
    approx = fit(0, model=pv.models.count_vae(stored.raw, 1, batch="donor", hidden=[2]))
    for given, count in [(None, N), (stored.raw, N), (stored[:7].raw, 7)]:
        dataset = approx._fit.rows(given).dataset
        found = {item.name: x for item, x in dataset.whole().items()}
        np.testing.assert_array_equal(found["x"], COUNTS[:count])
        np.testing.assert_array_equal(found["batch"], DONOR[:count])
        assert list(dataset.index) == list(data.obs_names[:count])
    if backed:
        with pytest.raises(ValueError, match="choice of genes from a backed raw"):
            approx.encode(stored.raw[:, ::-1])
    with pytest.raises(ValueError, match="raw has no layers"):
        pv.models.count_vae(stored.raw, layer="counts")


def test_genes_that_only_lose_their_share_are_not_called(rng):
    is_treated, is_changed = np.arange(400) < 200, np.arange(60) < 10
    counts = rng.poisson(5 * 8.0 ** np.outer(is_treated, is_changed))
    approx = fit(0, model=pv.models.count_vae(counts, 1, hidden=[]))
    found = pv.cells.differential_expression(approx, is_treated, n_samples=1)
    np.testing.assert_array_equal(found.probability > 0.5, is_changed)
    np.testing.assert_allclose(found.log2_relative_change, 3 * is_changed, atol=0.2)
    np.testing.assert_allclose(found.log2_fold_change, 3 * is_changed - np.log2(13 / 6), atol=0.2)

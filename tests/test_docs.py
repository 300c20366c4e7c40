"""The code in the README, the manual and the notebooks runs as it stands."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
from scipy import special, stats

from tests.cases import sampled

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
SERIES = ROOT / "docs" / "series.md"
PAGES = [README, *MANUAL]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
OFFLINE = """
from unittest.mock import Mock, patch
patch("sklearn.datasets.fetch_openml", Mock(side_effect=OSError("offline"))).start()
"""


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def assert_gives_a_fit(page):
    """Returns the names that the page's code defines."""
    names = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    plt.close("all")
    losses = names["approx"].hist
    assert losses[-20:].mean() < losses[:5].mean()
    return names


def posterior_of_patients(counts):
    """The mean and sd of each variable of the README's mixed model, by quadrature."""
    mean, tau = np.meshgrid(np.linspace(0.8, 1.2, 41), np.linspace(0.35, 0.7, 41))
    u = np.linspace(-3, 5, 401)
    prior = stats.norm.pdf(u, mean[..., None], tau[..., None])
    likelihood = stats.poisson.pmf(counts[..., None], np.exp(u)).prod(axis=1)
    evidence = prior @ likelihood.T
    log_prior = stats.norm.logpdf(mean, 0, 2) + stats.halfnorm.logpdf(tau)
    weights = special.softmax(np.log(evidence).sum(axis=-1) + log_prior)
    effects = np.tensordot(weights[..., None] / evidence, prior, ([0, 1], [0, 1])) * likelihood

    def moments(weights, values):
        first = weights @ values
        return first, np.sqrt(weights @ values**2 - first**2)

    return {
        "mean": moments(weights.ravel(), mean.ravel()),
        "tau": moments(weights.ravel(), tau.ravel()),
        "u": moments(effects, u),
    }


@pytest.mark.slow
def test_the_readme_gives_a_fit_and_the_posterior_of_its_patients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = assert_gives_a_fit(README)
    for name, (mean, sd) in posterior_of_patients(names["counts"].reshape(500, 4)).items():
        draws = names["idata"].posterior[name]
        errors = (draws.mean(("chain", "draw")).values - mean) / sd
        np.testing.assert_allclose(errors, 0, atol=0.15, err_msg=name)
        np.testing.assert_allclose(draws.std(("chain", "draw")), sd, rtol=0.12, err_msg=name)


def posterior_of_regimes(signal, is_seen):
    """The means and sds of the manual's hidden Markov model, on a grid."""
    axes = np.linspace(-0.2, 0.2, 17), np.linspace(1.8, 2.2, 17), np.linspace(0.85, 0.95, 17)
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    means, stay = points[:, None, :2], points[:, 2, None, None]
    mass = np.full((len(points), len(signal), 2), 0.5)
    for x, seen in zip(signal.T[..., None], is_seen.T[..., None]):
        mass = mass * np.where(seen, stats.norm.pdf(x - means), 1)
        mass = stay * mass + (1 - stay) * mass[..., ::-1]
    log_prior = stats.norm.logpdf(points[:, :2], 0, 3).sum(1) + stats.beta.logpdf(
        points[:, 2], 2, 2
    )
    weights = special.softmax(np.log(mass.sum(axis=2)).sum(axis=1) + log_prior)
    mean = weights @ points
    return mean, np.sqrt(weights @ (points - mean) ** 2)


@pytest.mark.slow
def test_the_page_on_series_has_the_posterior_of_its_hidden_markov_model():
    names = assert_gives_a_fit(SERIES)
    posterior = names["idata"].posterior
    draws = np.dstack([posterior["means"], posterior["stay"]]).reshape(-1, 3)
    mean, sd = posterior_of_regimes(names["signal"], names["is_seen"])
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.15)
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [x for x in MANUAL if blocks(x) and x != SERIES], ids=lambda page: page.name
)
def test_the_code_of_a_page_gives_a_fit(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_gives_a_fit(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_outputs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in out.get("data", {}) for cell in cells for out in cell.outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    sampled(NOTEBOOKS, [NOTEBOOKS[2], NOTEBOOKS[5], NOTEBOOKS[7]]),
    ids=lambda path: path.stem,
)
def test_a_notebook_runs_on_packaged_data(path, tmp_path, monkeypatch):
    from nbclient import NotebookClient

    monkeypatch.setenv("PM_VAE_QUICK", "1")
    monkeypatch.delenv("PM_VAE_DATA", raising=False)
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(OFFLINE))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [out for cell in notebook.cells for out in cell.get("outputs", [])]
    assert any("image/png" in out.get("data", {}) for out in outputs)

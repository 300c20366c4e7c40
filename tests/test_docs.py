"""The code in the README, the manual and the notebooks runs as it stands."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
OFFLINE = """
from unittest.mock import Mock, patch
patch("sklearn.datasets.fetch_openml", Mock(side_effect=OSError("offline"))).start()
"""


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def each_page_with_code():
    for page in filter(blocks, PAGES):
        yield pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page != PAGES[0]))


@pytest.mark.parametrize("page", list(each_page_with_code()))
def test_the_code_of_a_page_gives_a_fit(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    plt.close("all")
    losses = names["approx"].hist
    assert losses[-20:].mean() < losses[:5].mean()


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
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_on_packaged_data(path, tmp_path, monkeypatch):
    from nbclient import NotebookClient

    monkeypatch.setenv("PM_VAE_QUICK", "1")
    monkeypatch.delenv("PM_VAE_DATA", raising=False)
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(OFFLINE))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [out for cell in notebook.cells for out in cell.get("outputs", [])]
    assert any("image/png" in out.get("data", {}) for out in outputs)

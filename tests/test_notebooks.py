"""Every notebook runs from top to bottom."""

import re
from pathlib import Path

import nbformat
import pytest
from depth import first_of, one_in
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


def test_there_are_notebooks():
    assert NOTEBOOKS


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_saved_notebook_is_clean(path):
    outputs = [
        output for cell in nbformat.read(path, as_version=4).cells for output in cell.get("outputs", ())
    ]
    assert not [output for output in outputs if output.output_type == "error"]
    assert not re.search(r"site-packages|/(home|Users|root|tmp|work)/", path.read_text("utf-8"))


@pytest.mark.parametrize("path", first_of(NOTEBOOKS, 2), ids=lambda path: path.stem)
@one_in(2)
def test_notebook_runs(path, tmp_path, monkeypatch, own_jupyter):
    monkeypatch.setenv("TILERY_QUICK", "1")  # notebooks that train or tune do less of it
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    if "import transformers" in path.read_text("utf-8"):
        pytest.importorskip("transformers")
        monkeypatch.delenv("PYTHONPATH")  # which hides PyTorch
    try:
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    except CellExecutionError as error:
        if error.ename == "FileError" and "from Hugging Face" in error.evalue:
            pytest.skip(error.evalue)
        raise

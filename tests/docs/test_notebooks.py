"""Runs each notebook, with its folded solutions, and checks what is committed of it."""

import json
import re
from pathlib import Path

import pytest
from helpers import run_python

FOLDER = Path(__file__).parents[2] / "notebooks"
every_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


def cells_of(path):
    return [cell | dict(source="".join(cell["source"])) for cell in json.loads(path.read_text("utf-8"))["cells"]]


def code_of(cell):
    solution = re.fullmatch(r"<details>.*```python\n(.*)```.*", cell["source"], re.DOTALL)
    return cell["source"] if cell["cell_type"] == "code" else solution[1] if solution else ""


@every_notebook
@pytest.mark.slow
def test_it_runs_and_only_the_solutions_pass_the_exercises(path):
    """On the GPU, where there is one."""
    code = "\n".join(["import matplotlib; matplotlib.use('agg')", *map(code_of, cells_of(path))])
    result = run_python(code, cwd=FOLDER, timeout=900)
    assert result.returncode == 0, result.stderr
    assert re.findall("^(Not yet|Correct)", result.stdout, re.MULTILINE) in (["Not yet", "Correct"] * n for n in (2, 3))


@every_notebook
def test_it_is_committed_with_small_outputs_and_good_links(path):
    cells = cells_of(path)
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")
    assert any("image/png" in output.get("data", {}) for output in outputs) and path.stat().st_size < 200_000
    assert [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"] == []
    links = [link for cell in cells for link in re.findall(r"\]\(([\w/.-]+\.(?:py|md|ipynb))", cell["source"])]
    assert links and [link for link in links if not (FOLDER / link).exists()] == []


def test_the_course_imports_nothing_private():
    sources = [*FOLDER.glob("*.ipynb"), *FOLDER.glob("course/*.py")]
    assert [path.name for path in sources if "numba_rnn._" in path.read_text("utf-8")] == []

"""Runs each notebook, with its folded solutions, and checks what is committed of it."""

import importlib.util
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from helpers import run_python
from wrong_answers import WRONG_ANSWERS

FOLDER = Path(__file__).parents[2] / "notebooks"
every_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


def cells_of(path):
    return [cell | dict(source="".join(cell["source"])) for cell in json.loads(path.read_text("utf-8"))["cells"]]


def code_of(cell):
    solution = re.fullmatch(r"<details>.*```python\n(.*)```.*", cell["source"], re.DOTALL)
    return cell["source"] if cell["cell_type"] == "code" else solution[1] if solution else ""


def attempts(cell):
    """The cell's code, and how its marking must begin and what it must say. A solution follows its wrong variants."""
    code = code_of(cell)
    marked = re.search(r"exercise\((\w+)\)", code)
    if marked and cell["cell_type"] == "markdown":
        for right, wrong, message in WRONG_ANSWERS[marked[1]]:
            assert right in code
            yield code.replace(right, wrong), ("Not yet", message)
    yield code, marked and ("Correct" if cell["cell_type"] == "markdown" else "Not yet", "")


@every_notebook
@pytest.mark.slow
def test_it_runs_and_only_the_solutions_pass_the_exercises(path, tmp_path):
    """On the GPU, where there is one."""
    tried = [attempt for cell in cells_of(path) for attempt in attempts(cell)]
    if not importlib.util.find_spec("numba_cuda"):
        tried = [(code, verdict) for code, verdict in tried if verdict != ("Not yet", "numba cannot compile")]
    code = "\n".join(["import matplotlib; matplotlib.use('agg')", *(code for code, _ in tried)])
    (tmp_path / "lesson.py").write_text(code, "utf-8")  # a message quotes the student's line
    result = run_python(f"import runpy; runpy.run_path({str(tmp_path / 'lesson.py')!r})", cwd=FOLDER, timeout=900)
    assert result.returncode == 0, result.stderr
    printed = re.findall("^(?:Not yet|Correct).*", result.stdout, re.MULTILINE)
    verdicts = [verdict for _, verdict in tried if verdict]
    assert len(verdicts) >= 6
    pairs = zip(printed, verdicts, strict=True)
    assert [(line, said) for line, (start, said) in pairs if not (line.startswith(start) and said in line)] == []


@pytest.mark.parametrize(("cuda", "driver", "extra"), [("12.8", True, "cu12"), ("12.8", False, "torch")])
def test_a_hosted_notebook_installs_the_extra_of_its_torch(monkeypatch, cuda, driver, extra):
    commands = []
    monkeypatch.setattr("sys.path", sys.path.copy())
    monkeypatch.setattr("shutil.which", lambda name: driver)
    monkeypatch.setattr("subprocess.getoutput", lambda command: cuda)
    monkeypatch.setattr("subprocess.check_call", commands.append)
    runpy.run_path(str(FOLDER / "hosted.py"))
    assert commands[0][-1] == f"{FOLDER.parent.resolve()}[notebooks,{extra}]" and sys.path[0] == str(FOLDER.resolve())


@every_notebook
def test_it_is_committed_with_small_outputs_and_good_links(path):
    cells = cells_of(path)
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")
    assert any("image/png" in output.get("data", {}) for output in outputs) and path.stat().st_size < 200_000
    assert [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"] == []
    marked = [i for i, cell in enumerate(cells) if cell["cell_type"] == "code" and "exercise(" in cell["source"]]
    assert [i for i in marked if "diagrams.task(" not in cells[i - 1]["source"]] == []
    links = [link for cell in cells for link in re.findall(r"\]\(([\w/.-]+\.(?:py|md|ipynb))", cell["source"])]
    assert links and [link for link in links if not (FOLDER / link).exists()] == []


def test_the_course_imports_nothing_private():
    sources = [*FOLDER.glob("*.ipynb"), *FOLDER.glob("course/*.py")]
    assert [path.name for path in sources if "numba_rnn._" in path.read_text("utf-8")] == []

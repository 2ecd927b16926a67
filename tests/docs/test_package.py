"""Importing is cheap, each optional part is optional, and the public names are the intended ones."""

import re
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python

import numba_rnn

ROOT = Path(__file__).parents[2]
OPTIONAL = ["torch", "tqdm", "cupy", "numba_cuda", "greenlet", "ml_dtypes"]
SCAN = """
import numpy as np, numba_rnn as nr
ones = np.ones((1, 3, 1), np.float32)
print(nr.selective_scan(ones, ones, 0 * ones[0, :1], ones, ones, backend={!r})[1].item())
"""


def test_import_loads_nothing_heavy():
    code = f"import numba_rnn; print([name for name in {[*OPTIONAL, 'numba']} if name in sys.modules])"
    assert run_python(code).stdout == "[]\n"


@pytest.mark.parametrize("backend", [None, "reference"])
def test_works_with_numpy_and_numba_alone(backend):
    result = run_python(SCAN.format(backend), without=OPTIONAL)
    assert result.stdout == "3.0\n", result.stderr


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        (SCAN.format("emulator"), "emulator"),
        ("import numba_rnn.nn", "torch"),
        ("import numba_rnn.compat.mamba", "torch"),
        ("import numba_rnn.compat.evnn", "torch"),
        ("import numba_rnn.compat.torch", "torch"),
        ("import numba_rnn.distributed", "torch"),
        ("from numba_rnn._cli.main import main; main(['demo'])", "torch"),
        ("from numba_rnn._cli.main import main; main(['bench'])", "torch"),
    ],
)
def test_a_missing_part_says_what_to_install(code, extra):
    assert run_python(code, without=OPTIONAL).stderr.splitlines()[-1].endswith(f'pip install ".[{extra}]"')


def test_cpu_threads_survive_a_fork():
    code = """
import multiprocessing, numba_rnn as nr
from numba_rnn._bench.table import TABLE
arguments = TABLE["selective_scan"].arguments(4, 200, 128, 16)
def total():
    return nr.selective_scan(**arguments)[0].sum()
expected = total()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(total) == expected)
"""
    assert run_python(code, timeout=120).stdout == "True\n"


@pytest.mark.parametrize("warm", [False, True])
def test_a_cpu_call_works_in_a_thread_that_outlives_the_main_one(warm):
    code = f"""
import threading, numpy as np, numba_rnn as nr
def total():
    from concurrent.futures import ThreadPoolExecutor  # as SciPy 1.18 does, when numba imports it
    return nr.cumsum(np.ones((8, 1000, 64)))[:, -1].sum()
if {warm}:
    total()
threading.Thread(target=lambda: (threading.main_thread().join(), print(total()))).start()
"""
    result = run_python(code, timeout=120)
    assert result.stdout == "512000.0\n", result.stderr


def test_public_names():
    from numba_rnn import cells, distributed, kernel, math, nn, steps
    from numba_rnn.compat import causal_conv1d, evnn, fla, fla_legacy, mamba, torch, transformers, xma

    submodules = {"nn", "compat", "distributed", "kernel", "cells", "math", "steps"}

    def public(module):
        return {name for name in vars(module) if not name.startswith("_")} - submodules

    adapters = transformers, mamba, causal_conv1d, evnn, fla, fla_legacy, torch, xma
    for module in (numba_rnn, cells, math, steps, kernel, nn, distributed, *adapters):
        assert public(module) == set(module.__all__)


@pytest.mark.slow
def test_a_wheel_holds_every_source_file(tmp_path):
    for name in ("numba_rnn", "reference"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=lambda *_: ["__pycache__"])
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/**/*.*")}
    result = run_python("from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    shipped = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    assert files == {name.removeprefix("numba_rnn_") for name in shipped if ".dist-info" not in name}


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))],
    ids=lambda path: path.name,
)
@pytest.mark.slow
def test_documented_code_runs_and_links_resolve(page, capsys):
    content, scope = page.read_text(encoding="utf-8"), {}
    try:
        for code, printed in re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", content, re.DOTALL):
            exec(compile(code, page.name, "exec"), scope)
            assert printed in (capsys.readouterr().out, "")
    finally:  # `compat.install()` must not reach other tests
        for name in [name for name in sys.modules if name.startswith(("mamba_ssm", "causal_conv1d"))]:
            del sys.modules[name]
    assert [link for link in re.findall(r"\]\(([\w/.-]+\.md)", content) if not (page.parent / link).exists()] == []


def test_the_results_page_is_that_of_the_json():
    assert runpy.run_path(str(ROOT / "docs/tables.py"))["page"]() == (ROOT / "docs/results.md").read_text("utf-8")


@pytest.mark.slow
def test_the_worked_example_is_short_public_and_passes_numba_s_type_check():
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.DOTALL)
    assert code.count("\n") < 100 and "._" not in code
    pytest.importorskip("numba_cuda")
    scope, x = {}, np.ones((1, 1, 1), np.float32)
    exec(code.partition("# NumPy arrays")[0], scope)
    scope["peak_forward"].type_check(x, x[0, 0], x)
    scope["peak_backward"].type_check(x, x[0, 0], x, x, x, x[0])

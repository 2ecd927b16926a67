"""The compiler in a new process, in several threads, and in helper processes."""

import pytest
from helpers import SOFTMAX, distinct, needs_compiler, run_python

import numba_rnn as nr


@pytest.mark.slow
@needs_compiler
def test_compiles_where_numpy_has_no_row_stack():
    code = """
import numpy as np
vars(np).pop("row_stack", None)
from numba_rnn._cuda.compiler import ptx as compiler
from numba_rnn._cuda import language

cuda = language.cuda
def triple(x):
    x[cuda.threadIdx.x] *= 3

assert ".entry triple" in compiler.compile_ptx(language.Kernel(triple), (np.ones(3),), (7, 5))
assert not hasattr(np, "row_stack")
"""
    result = run_python(code)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@needs_compiler
def test_several_threads_may_be_the_first_to_compile():
    code = """
import sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from numba_rnn._cuda.compiler import ptx as compiler
from numba_rnn._cuda import language

cuda = language.cuda
def triple(x):
    x[cuda.threadIdx.x] *= 3

sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(8) as pool:
    images = pool.map(lambda _: compiler.compile_image(language.Kernel(triple), (np.ones(3),), (8, 0)), range(8))
    assert all(image.startswith(b"\\x7fELF") for image in images)
"""
    result = run_python(code)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@needs_compiler
def test_the_compiler_s_shortcuts_leave_the_ptx_as_it_is():
    """In new processes, since one keeps the device functions that it has compiled."""
    code = """
import re, numpy as np
from numba_rnn._algorithms.chunked.totals import totals_kernel
from numba_rnn._core.sequences import Sequences
from numba_rnn._cuda.compiler import numba_cuda, ptx
numba_cuda.load()
from numba_rnn._cuda.compiler import shortcuts
{}
rows = np.ones((1, 1, 1, 1), np.float32)
text = ptx.compile_ptx(totals_kernel(("float32", True)), (rows, rows, rows, Sequences(1, 1, None, None, False)), (8, 0))
print(re.sub(r".*NumbaEnv.*", "", text))
"""
    quick, plain = (run_python(code.format(line)).stdout for line in ("", "shortcuts.shortcuts = tuple"))
    assert ".entry sum_of_parts" in quick and quick == plain


@pytest.mark.slow
@needs_compiler
def test_a_call_s_kernels_compile_side_by_side(launches, monkeypatch, tmp_path):
    from numba_rnn._cuda.driver import images

    seen = distinct(launches(SOFTMAX.arguments(5, 72), op=nr.softmax))
    first, last = (images.Job(factory, variant, arguments, (8, 0)) for factory, variant, _, arguments in seen)
    expected, here = last.compile(), []
    monkeypatch.setattr(images, "flatten", lambda *_: None)  # it takes arrays on a GPU
    monkeypatch.setattr(images, "_spare_cores", lambda: 1)
    monkeypatch.setattr(images.Job, "compile", lambda job: here.append(job) or expected)

    def images_of(cache, jobs, later):
        monkeypatch.setenv("NUMBA_RNN_CACHE_DIR", str(tmp_path / cache))
        return {name: image for name, _, image in images.images_of(jobs, lambda: later)}

    found = images_of("one", dict(last=last), dict(first=first))
    assert here == [last] and found["first"].startswith(b"\x7fELF") and found["first"] != found["last"]
    assert images_of("one", dict(first=first, last=last), {}) == found and here == [last]

    monkeypatch.setattr(images.Job, "code", lambda job: (job.factory.__name__, repr(job.variant)))  # as after an edit
    assert set(images_of("two", dict(first=first, last=last), {})) == {"first", "last"} and len(here) == 3

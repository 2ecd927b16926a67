import importlib.util
import os
import shutil
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import run_python

import numba_rnn
from numba_rnn._core import cache
from numba_rnn._core.digests import reach_digest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_RNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    return tmp_path / "cache"


def test_an_entry_is_built_once():
    assert cache.fetch("key", lambda: b"first") == cache.fetch("key", lambda: b"second") == b"first"
    assert cache.fetch("other key", lambda: b"second") == b"second"


@pytest.mark.parametrize("damage", [lambda stored: stored[:-1], lambda stored: b""])
def test_a_damaged_entry_is_built_again(folder, damage):
    cache.fetch("key", lambda: b"first")
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("key", lambda: b"second") == cache.fetch("key", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_warns(folder):
    folder.write_text("a file in the way")
    with pytest.warns(UserWarning, match="NUMBA_RNN_CACHE_DIR"):
        assert cache.fetch("key", lambda: b"built") == b"built"
    assert folder.read_text() == "a file in the way"


def test_processes_share_the_cache(folder):
    code = """
from numba_rnn._core import cache
from numba_rnn._core.digests import reach_digest
for i in range(100):
    assert cache.fetch(str(i), lambda: bytes([i]) * 200_000) == bytes([i]) * 200_000
"""
    with ThreadPoolExecutor(4) as pool:
        assert [result.stderr for result in pool.map(run_python, [code] * 4)] == [""] * 4
    assert len(list(folder.iterdir())) == 100


@pytest.fixture
def in_a_copy(tmp_path):
    """Runs code on a zip archive of the package, after an optional edit to one of its files."""
    source = Path(numba_rnn.__file__).parent
    package = shutil.copytree(source, tmp_path / "copy" / "numba_rnn", ignore=lambda *_: ["__pycache__"])
    archive = tmp_path / "package.zip"

    def run(code, file=None, old="", new=""):
        if file:
            source = (package / file).read_text()
            assert old in source
            (package / file).write_text(source.replace(old, new))
        if file or not archive.exists():
            shutil.make_archive(archive.with_suffix(""), "zip", package.parent)
        code = f"import numba_rnn; assert 'package.zip' in numba_rnn.__file__\n{code}"
        environment = os.environ | {"PYTHONPATH": str(archive), "XDG_CACHE_HOME": str(tmp_path)}
        result = run_python(code, cwd=tmp_path, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    return run


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="no numba-cuda")
@pytest.mark.slow
def test_a_changed_primitive_recompiles_gpu_kernels(in_a_copy):
    code = """
import hashlib, types, numpy as np
from numba_rnn._cuda.driver import images
from numba_rnn._ops.selective_scan import contract
from numba_rnn._ops.selective_scan.cuda import parts, token

def array(ndim):
    return types.SimpleNamespace(dtype=np.dtype("f4"), ndim=ndim, shape=(1,) * ndim, strides=(4,) * ndim,
                                 size=1, itemsize=4, data=types.SimpleNamespace(ptr=0))

variant = parts.Variant(4, "float32", False, False, (False, False), (False,) * 4)
inputs = contract.Inputs(*map(array, (3, 3, 2, 4, 4)), None, None, None, array(3))
job = images.Job(token.token_kernel, variant, (inputs, array(3), array(3)), (8, 0))
[(_, _, cubin)] = images.images_of({"token": job})
print(hashlib.sha256(cubin).hexdigest(), "numba.cuda" in sys.modules)
"""
    first, compiled = in_a_copy(code)
    assert compiled == "True"
    assert in_a_copy(code) == [first, "False"]
    changed, compiled = in_a_copy(code, "_cuda/compiler/emitter.py", "ex2.approx.ftz.f32", "lg2.approx.ftz.f32")
    assert changed != first and compiled == "True"
    assert in_a_copy(code, "_cuda/tiles/lanes.py", "max(value, ", "min(value, ") == [
        changed,
        "False",
    ]  # it is not reached
    assert in_a_copy(code, "_cuda/tiles/lanes.py", "value += ", "value -= ")[0] != changed


@pytest.mark.slow
def test_a_changed_primitive_recompiles_cpu_kernels(in_a_copy):
    code = """
import numpy as np, numba_rnn as nr
from numba_rnn._ops.selective_scan.cpu.kernels import forward_kernel
ones = np.ones((1, 2, 1), np.float32)
y, _ = nr.selective_scan(ones, ones, 0 * ones[0, :1], ones, ones)
print(y[0, 1, 0], len(forward_kernel("float32", False, False).stats.cache_hits))
"""
    assert in_a_copy(code) == ["2.0", "0"]
    assert in_a_copy(code) == ["2.0", "1"]
    assert in_a_copy(code, "_core/numerics.py", "EXP2_SERIES = (1.0,", "EXP2_SERIES = (3.0,") == ["4.0", "0"]


def test_a_digest_follows_calls_into_any_module_and_needs_no_file():
    def digest(factor=2, limit=1, unused=0):
        helpers, scope = types.ModuleType("helpers"), {}
        exec(f"FACTOR, UNUSED = {factor}, {unused}\ndef scaled(x): return FACTOR * x", vars(helpers))
        scope["helpers"] = helpers
        exec("def make(limit):\n def kernel(x): return min(helpers.scaled(x), limit)\n return kernel", scope)
        return reach_digest(scope["make"](limit))

    assert digest() == digest(unused=1)
    assert len({digest(), digest(factor=3), digest(factor=2.0), digest(limit=2)}) == 4


@pytest.mark.parametrize("kind", ["enum.Enum", "enum.IntEnum", "object"])
@pytest.mark.parametrize("reading", ["Size.LARGE", "LARGE"])
def test_a_digest_sees_the_value_of_an_enum_or_of_a_class_s_constant(kind, reading):
    def digest(value):
        scope = dict(__name__="program")
        exec(f"import enum\nclass Size({kind}): LARGE = {value}\nLARGE = Size.LARGE\ndef f(): return {reading}", scope)
        return reach_digest(scope["f"])

    assert digest(2) == digest(2) != digest(3)


SOFTMAX = "import numpy as np, numba_rnn as nr; print(nr.softmax(np.zeros(2)).tolist())"


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.slow
def test_a_truncated_cpu_cache_is_mended(tmp_path, suffix):
    run_python(SOFTMAX)
    damaged = list(tmp_path.glob(f"numba/**/*.{suffix}"))
    for file in damaged:
        os.truncate(file, 30)
    result = run_python(SOFTMAX)
    assert (result.stdout, result.stderr) == ("[0.5, 0.5]\n", "")
    assert damaged and all(file.stat().st_size > 30 for file in damaged)


@pytest.mark.parametrize("error", ["ENOSPC", "EROFS"])
@pytest.mark.slow
def test_a_cpu_cache_that_cannot_be_written_warns(error):
    code = f"""
import errno, os
def refuse(*_): raise OSError(errno.{error}, os.strerror(errno.{error}))
os.replace = refuse
{SOFTMAX}
"""
    result = run_python(code)
    assert result.stdout == "[0.5, 0.5]\n" and "Set NUMBA_CACHE_DIR" in result.stderr


def test_a_kernel_s_key_is_the_same_after_the_emulator_has_run():
    code = """
import numpy as np, numba_rnn as nr
from numba_rnn._cuda.tiles.lanes import sum_over_lanes
from numba_rnn._core.digests import reach_digest
before = reach_digest(sum_over_lanes)
nr.cumsum(np.ones((1, 3)), backend="emulator")
print(before == reach_digest(sum_over_lanes))
"""
    result = run_python(code)
    assert result.stdout == "True\n", result.stderr[-300:]


def test_a_kernel_may_name_an_object_that_refers_to_itself():
    class Settings:
        def __init__(self, size):
            self.size, self.owner = size, self

    first, same, other = (
        reach_digest(lambda settings=settings: settings.size) for settings in map(Settings, (1, 1, 2))
    )
    assert first == same != other

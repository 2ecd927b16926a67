"""What the launcher sends to the driver, with a stand-in for the driver and for CuPy's arrays."""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import LINEAR, SCAN

from numba_rnn._interop import execute
from numba_rnn._interop.op import Call
from numba_rnn._interop.places import GpuPlace, NumPyPlace
from numba_rnn._ops.scans.contract import LINEAR_SCAN, LinearInputs
from numba_rnn._ops.scans.contract import Options as ScanOptions
from numba_rnn._ops.selective_scan.contract import OP, Inputs, Options
from numba_rnn._ops.softmax import contract as softmax

pytest.importorskip("cuda.bindings.driver")
from numba_rnn._cuda import launcher


class View:
    def __init__(self, array, memory):
        self._array, self.data = array, SimpleNamespace(ptr=array.ctypes.data, mem=memory)

    def __getattr__(self, name):
        return getattr(self._array, name)

    def __getitem__(self, index):
        return View(self._array[index], self.data.mem)


class Card(NumPyPlace, GpuPlace):
    """Hands out the same arrays each time that `allocated` is rewound, so that two calls can be compared."""

    device, capturing, upload, version = 0, None, None, None

    def __init__(self):
        self.pool, self.allocated, self.viewed = [], 0, 0

    def empty(self, spec, zeroed=False):
        if self.allocated == len(self.pool):
            self.pool.append(super().empty(spec, zeroed))
        self.allocated += 1
        return self.pool[self.allocated - 1]

    def plain(self, array):
        self.viewed += 1
        return View(array, object())

    def address(self, array):
        return array.ctypes.data

    def stream(self):
        return 77


@pytest.fixture
def sent(monkeypatch):
    launches = []

    def launch(function, blocks, _y, _z, threads, _ty, _tz, shared_bytes, stream, _parameters, extra):
        one, buffer, two, size, end = (ctypes.c_int64 * 5).from_address(extra)
        assert (one, two, end, stream) == (1, 2, 0, 77)
        launches.append((function, blocks, threads, ctypes.string_at(buffer, ctypes.c_int64.from_address(size).value)))
        return (0,)

    def load(factory, variant, arguments):
        loaded.append(factory.__name__)
        return factory.__name__, factory(variant)

    loaded = []
    traits = dict(multiprocessors=4, shared_bytes=2**17, capability=(9, 0))
    card = SimpleNamespace(**traits, kernels={}, current=contextlib.nullcontext, load=load)
    monkeypatch.setattr(launcher, "device", lambda index: card)
    monkeypatch.setattr(launcher.driver, "cuLaunchKernel", launch)
    execute._recent_plan.cache_clear()
    yield SimpleNamespace(launches=launches, loaded=loaded)
    execute._recent_plan.cache_clear()


def step(place, arguments, algorithm):
    call = Call(OP, Inputs(*map(arguments.get, Inputs._fields)), None, None, False, Options(True, algorithm), None)
    outputs, saved = execute.forward(call, place, save=True)
    execute.backward(call, place, saved, outputs)


@pytest.mark.parametrize("algorithm", SCAN.algorithms)
def test_a_replay_sends_what_a_first_call_would(sent, algorithm):
    first, second = (SCAN.arguments(2, 70, 5, 4, gated=True, seed=seed) for seed in range(2))
    step(Card(), first | dict(z=first["u"]), algorithm)
    count, place = len(sent.launches), Card()
    step(place, second, algorithm)
    assert place.viewed == 0

    execute._recent_plan.cache_clear()
    place.allocated = 0
    step(place, second, algorithm)
    assert place.viewed > 0
    assert sent.launches[count : 2 * count] == sent.launches[2 * count :] != sent.launches[:count]


def test_a_replay_follows_views_and_scratch(sent):
    def run(place, seed):
        inputs = LinearInputs(**LINEAR.arguments(2, 300, 3, 8, gate_shape=(3, 1), initial_state=True, seed=seed))
        call = Call(LINEAR_SCAN, inputs, None, None, False, ScanOptions("linear_scan", 1, "", "parallel"), None)
        for _ in range(2):
            place.allocated, first = 0, len(sent.launches)
            outputs, saved = execute.forward(call, place, save=True)
            execute.backward(call, place, saved, outputs)
            yield sent.launches[first:], place.viewed
            execute._recent_plan.cache_clear()

    next(run(Card(), 0))
    (replayed, viewed), (made, _) = run(Card(), 1)
    assert viewed == 0 and len(made) == 7 and replayed == made


def test_another_alignment_is_not_replayed(sent):
    memory, place = np.zeros(2 * 64 + 4, np.float32), Card()
    for offset, loads in [(0, 1), (4, 1), (1, 2)]:
        inputs, place.allocated = softmax.Inputs(memory[offset:][:128].reshape(2, 64)), 0
        execute.forward(Call(softmax.OP, inputs, None, None, False, softmax.Options(-1), None), place, save=False)
        assert len(sent.loaded) == loads


def test_new_sizes_load_no_new_kernels(sent):
    for batch, time in [(1, 2), (3, 50), (7, 9)]:
        step(Card(), SCAN.arguments(batch, time, 5, 4, gated=True), "sequential")
    assert sent.loaded == ["forward_kernel", "backward_kernel", "totals_kernel"]

import collections
import functools
import gc

import pytest

import numba_rnn as nr
from numba_rnn._bench.system import why_no_gpu
from numba_rnn._core.stack import with_deep_stack

pytest.register_assert_rewrite("helpers")
gc.set_threshold(100_000, 20, 100)  # with torch imported, the default spends a tenth of the time collecting
obstacle = functools.cache(why_no_gpu)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="two cases of each test that is not marked slow")
    parser.addoption("--plan-as", choices=["8.0", "8.9", "12.0"], help="plan GPU calls as for that compute capability")


@pytest.fixture(autouse=True, scope="session")
def plans_as_asked(request):
    """The kernels are then those that the other card would get, assembled for the card at hand."""
    with pytest.MonkeyPatch.context() as patch:
        if (asked := request.config.getoption("--plan-as")) and not obstacle():
            from helpers import CARDS

            from numba_rnn._cuda.driver.launcher import Gpu

            capability, start = tuple(map(int, asked.split("."))), Gpu.__init__

            def start_as_asked(gpu, *arguments, **keywords):
                start(gpu, *arguments, **keywords)
                limits = map(min, CARDS[capability], (gpu.multiprocessors, gpu.shared_bytes))
                gpu.capability, gpu.multiprocessors, gpu.shared_bytes = capability, *limits

            patch.setattr(Gpu, "__init__", start_as_asked)
        yield


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        cases = collections.defaultdict(list)
        for item in items:
            if not item.get_closest_marker("slow") and not (item.get_closest_marker("gpu") and obstacle()):
                cases[item.nodeid.partition("[")[0]].append(item)
        items[:] = [item for each in cases.values() for item in dict.fromkeys([each[0], each[-1]])]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and obstacle():
        pytest.skip("no GPU")
    item.runtest = functools.partial(with_deep_stack, item.runtest)  # torch's compiler recurses as numba's does


@pytest.fixture
def card(monkeypatch):
    """Call it to change what the emulator takes itself for."""
    from numba_rnn._cuda.emulator import device as emulator

    original = emulator.Emulator
    return lambda **traits: monkeypatch.setattr(emulator, "Emulator", lambda tf32: original(**dict(tf32=tf32) | traits))


@pytest.fixture
def launches(monkeypatch):
    """Gives the launches of a forward and backward pass on a card, without running them."""
    from helpers import CARDS

    from numba_rnn._cuda.emulator import device as emulator

    def record(arguments, capability=(9, 0), backward=True, op=nr.selective_scan, **options):
        seen = []

        class Recorder(emulator.Emulator):
            def scratch(self, shape, dtype, zeroed=False):
                return super().scratch(shape, dtype, zeroed=True)  # zeros take no memory until they are written

            def launch(self, factory, variant, blocks, warps, *arguments):
                assert factory(variant).shared_bytes(warps) <= self.shared_bytes
                seen.append((factory, variant, warps, arguments))

        with monkeypatch.context() as patch:
            patch.setattr(emulator, "Emulator", lambda tf32: Recorder(*CARDS[capability], capability, tf32))
            if backward:
                result, pullback = nr.vjp(op, **arguments, backend="emulator", **options)
                pullback(result[0] if isinstance(result, tuple) else result)
            else:
                op(**arguments, backend="emulator", **options)
        return seen

    return record


@pytest.fixture
def persistent(monkeypatch):
    """Gives even the smallest and the largest cells to the persistent loop."""
    from numba_rnn._algorithms.persistent import narrow, stepwise

    monkeypatch.setattr(narrow, "MOST_SIZE", 0)
    monkeypatch.setattr(stepwise, "MOST_HEADS", 0)


@pytest.fixture
def no_clusters(monkeypatch, persistent):
    """Makes the persistent loop meet through global memory."""
    from numba_rnn._algorithms.persistent import cluster_plan

    monkeypatch.setattr(cluster_plan, "SIZES", ())


@pytest.fixture
def tf32():
    """Turns torch's TF32 on."""
    import torch

    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A torch device."""
    return request.param


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def launch(request):
    """Runs a kernel on host arrays, and returns them afterwards."""
    from helpers import launched

    return functools.partial(launched, request.param)

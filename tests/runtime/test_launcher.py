"""What the launcher sends to the driver, with a stand-in for the driver and for CuPy's arrays."""

import contextlib
import ctypes
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import (
    CONV,
    CUMSUM,
    DELTA,
    LINEAR,
    RNN,
    SCAN,
    SIZES,
    SLOTS,
    SOFTMAX,
    SSD,
    for_entries,
    to_torch,
    training_step,
)

from numba_rnn import nn
from numba_rnn._core.op import Call
from numba_rnn._ops.linear_attention import contract as delta
from numba_rnn._ops.scans.contract import LINEAR_SCAN, LinearInputs
from numba_rnn._ops.scans.contract import Options as ScanOptions
from numba_rnn._ops.selective_scan.contract import OP, Inputs, Options
from numba_rnn._ops.softmax import contract as softmax
from numba_rnn._runtime import caches, execute
from numba_rnn._runtime.libraries import GpuLibrary, NumPyLibrary
from numba_rnn._runtime.torch import bridge, private
from numba_rnn._runtime.torch import libraries as torch_libraries
from numba_rnn._runtime.torch.tapes import Tape
from numba_rnn.nn import _mixing

pytest.importorskip("cuda.bindings.driver")
from numba_rnn._cuda.driver import launcher, tensor_maps


class Pointer(NamedTuple):
    ptr: int
    mem: object

    def __add__(self, offset):
        return Pointer(self.ptr + offset, self.mem)


class View:
    def __init__(self, array, memory):
        self._array, self.data = array, Pointer(array.ctypes.data, memory)

    def __getattr__(self, name):
        return getattr(self._array, name)

    def __getitem__(self, index):
        return View(self._array[index], self.data.mem)


class Card(NumPyLibrary, GpuLibrary):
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

    def images_of(jobs, foresee):
        every = jobs | (foresee() if record.foresees else {})
        return [(key, job.factory(job.variant), job.factory.__name__) for key, job in every.items()]

    def load_all(images):
        record.loaded.extend(name for _, _, name in images)
        card.kernels.update({key: (name, kernel) for key, kernel, name in images})

    record = SimpleNamespace(launches=launches, loaded=[], foresees=False)
    traits = dict(multiprocessors=4, multiprocessors_of=lambda stream: 4, shared_bytes=227 * 1024, capability=(9, 0))
    card = SimpleNamespace(**traits, kernels={}, current=contextlib.nullcontext, load_all=load_all)
    monkeypatch.setattr(launcher, "images_of", images_of)
    monkeypatch.setattr(launcher, "context_of", lambda index: card)
    monkeypatch.setattr(launcher.driver, "cuLaunchKernel", launch)
    monkeypatch.setattr(launcher.driver, "cuLaunchKernelEx", lambda *_: (0,))
    caches.clear()
    yield record
    caches.clear()


def step(library, arguments, algorithm):
    call = Call(OP, Inputs(*map(arguments.get, Inputs._fields)), None, None, False, Options(True, algorithm), None)
    outputs, saved = execute.forward(call, library, save=True)
    execute.backward(call, library, saved, outputs)


@pytest.mark.parametrize("algorithm", SCAN.algorithms)
def test_a_replay_sends_what_a_first_call_would(sent, algorithm):
    first, second = (SCAN.arguments(2, 70, 5, 4, gated=True, seed=seed) for seed in range(2))
    step(Card(), first | dict(z=first["u"]), algorithm)
    count, library = len(sent.launches), Card()
    step(library, second, algorithm)
    assert library.viewed == 0

    caches.clear()
    library.allocated = 0
    step(library, second, algorithm)
    assert library.viewed > 0
    assert sent.launches[count : 2 * count] == sent.launches[2 * count :] != sent.launches[:count]


def test_a_replay_follows_views_and_scratch(sent):
    def run(library, seed):
        inputs = LinearInputs(**LINEAR.arguments(2, 300, 3, 8, gate_shape=(3, 1), initial_state=True, seed=seed))
        call = Call(LINEAR_SCAN, inputs, None, None, False, ScanOptions("linear_scan", 1, "", "parallel"), None)
        for _ in range(2):
            library.allocated, first = 0, len(sent.launches)
            outputs, saved = execute.forward(call, library, save=True)
            execute.backward(call, library, saved, outputs)
            yield sent.launches[first:], library.viewed
            caches.clear()

    next(run(Card(), 0))
    (replayed, viewed), (made, _) = run(Card(), 1)
    assert viewed == 0 and len(made) == 7 and replayed == made


def test_another_alignment_is_not_replayed(sent):
    memory, library = np.zeros(2 * 64 + 4, np.float32), Card()
    for offset, loads in [(0, 1), (4, 1), (1, 2)]:
        inputs, library.allocated = softmax.Inputs(memory[offset:][:128].reshape(2, 64)), 0
        execute.forward(Call(softmax.OP, inputs, None, None, False, softmax.Options(-1), None), library, save=False)
        assert len(sent.loaded) == loads


def test_new_sizes_load_no_new_kernels(sent):
    for batch, time in [(1, 2), (3, 50), (7, 9)]:
        step(Card(), SCAN.arguments(batch, time, 5, 4, gated=True), "sequential")
    assert sent.loaded == ["forward_kernel", "backward_kernel", "totals_kernel"]


@for_entries(SCAN, SSD, DELTA, SLOTS, CONV, LINEAR, RNN)
def test_forward_foresees_the_kernels_of_backward(torch_card, sent, entry):
    sent.foresees = True
    arguments = to_torch(entry.arguments(2, 70, *SIZES.get(entry.name, (8,))))
    output = entry.function(**arguments)[0]
    loaded, launched = len(sent.loaded), len(sent.launches)
    output.backward(output.detach())
    assert len(sent.loaded) == loaded and len(sent.launches) > launched


def test_a_replay_makes_tensor_maps_of_its_own_arrays(sent, monkeypatch):
    described = []
    monkeypatch.setattr(tensor_maps, "_encoded", lambda *array: described.append(array) or bytes(128))
    for seed in range(2):
        arguments, library = DELTA.arguments(1, 70, 2, 128, dtype="bfloat16", seed=seed), Card()
        inputs = delta.Inputs(*map(arguments.get, delta.Inputs._fields))
        call = Call(delta.DELTA_RULE, inputs, None, None, False, delta.options_of(None, True, "auto"), None)
        (out, _), _ = execute.forward(call, library, save=False)
        assert described[-4:] == [(x.ctypes.data, x.shape, x.strides) for x in (*inputs[:3], out)]
    assert library.viewed == 0


class TorchCard(torch_libraries.TorchGpuLibrary):
    """As `Card`, with CPU tensors. It counts the passes that go the long way."""

    device, stream = 0, Card.stream

    def __init__(self):
        self._device, self.pool, self.allocated, self.planned = torch.device("cpu"), {}, 0, 0

    def allocate(self, shape, strides, dtype):
        self.allocated += 1
        fresh = torch.empty_strided(shape, strides, dtype=dtype).fill_(1)
        return self.pool.setdefault((self.allocated, shape, strides, dtype), fresh).detach()

    def empty(self, spec, zeroed=False):
        tensor = self.allocate(*torch_libraries.strided(spec))
        return tensor.zero_() if zeroed else tensor

    def plain(self, array):
        return View(torch_libraries.TorchLibrary.plain(self, array), object())

    def capturing(self):
        return False

    def on_host(self, array):
        return False

    def tf32(self):
        self.planned += 1
        return super().tf32()


@pytest.fixture
def torch_card(monkeypatch, sent):
    card = TorchCard()
    monkeypatch.setattr(bridge, "library_of", lambda device: card)
    monkeypatch.setattr(private, "empty_on_current_device", card.allocate)
    monkeypatch.setattr(private, "current_device", lambda: 0)

    def traffic(function, *arguments):
        """What `function` launches, and whether all of it took fast paths."""
        card.allocated, card.planned, first = 0, 0, len(sent.launches)
        function(*arguments)
        return sent.launches[first:], not card.planned

    caches.fast_paths.clear()
    yield traffic
    caches.fast_paths.clear()


@for_entries(SCAN, LINEAR, CUMSUM, SOFTMAX, RNN, SLOTS)
def test_a_fast_path_sends_what_the_long_way_would(torch_card, entry):
    shape = {SCAN.name: (2, 70, 5, 4), RNN.name: (2, 9, 3, 4), SLOTS.name: (2, 70, 2, 8, 4)}.get(entry.name, (2, 70, 8))
    first, second = (to_torch(entry.arguments(*shape, seed=seed)) for seed in range(2))
    with torch.no_grad():
        entry.function(**first)
        inferred = torch_card(lambda: entry.function(**first))[0]
        assert torch_card(lambda: entry.function(**first)) == (inferred, True)

    def step(arguments):
        output = entry.function(**arguments)
        output = output[0] if isinstance(output, tuple) else output
        torch.autograd.grad(output, arguments[entry.activations[0]], cotangent)

    cotangent = torch.ones(2, 70, 2, 8) if entry is SLOTS else torch.ones_like(first[entry.activations[0]])
    step(first)
    earlier, _ = torch_card(step, first)
    launches, short = torch_card(step, second)
    caches.fast_paths.clear()
    assert short and launches != earlier and torch_card(step, second) == (launches, False)


CHANGES = dict(
    type=lambda given: dict(D=given["D"].double()),
    strides=lambda given: dict(delta=given["delta"].mT.contiguous().mT),
    shape=lambda given: dict(B=given["B"][:, :, None]),
    alignment=lambda given: dict(D=torch.ones(5, requires_grad=True)[1:]),
    absent=lambda given: dict(D=None, delta_bias=given["D"]),
    option=lambda given: dict(delta_softplus=True),
    direction=lambda given: dict(reverse=True),
    boundaries=lambda given: dict(lengths=torch.tensor([3, 1])),
)


@pytest.mark.parametrize("change", CHANGES)
def test_another_call_takes_no_fast_path(torch_card, change):
    given = to_torch(SCAN.arguments(2, 9, 4, 4))
    torch_card(lambda: [SCAN.function(**given) for _ in range(2)])
    assert not torch_card(lambda: SCAN.function(**given | CHANGES[change](given)))[1]
    assert torch_card(lambda: SCAN.function(**given))[1]


def test_fast_paths_keep_the_checks_and_follow_torch_s_settings(torch_card, request):
    given = to_torch(SCAN.arguments(2, 9, 4, 4))
    torch_card(lambda: [training_step(SCAN, given) for _ in range(2)])
    with pytest.raises(ValueError, match="D has shape"):
        SCAN.function(**given | dict(D=given["D"][1:]))
    with pytest.raises(TypeError, match="D is a NumPy array"):
        SCAN.function(**given | dict(D=np.ones(4, np.float32)))
    (gradient,) = torch.autograd.grad(SCAN.function(**given)[0].sum(), given["u"], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()
    with torch.no_grad():
        assert not SCAN.function(**given)[0].requires_grad
    y, _ = SCAN.function(**{name: value.detach() for name, value in given.items() if torch.is_tensor(value)})
    assert not y.requires_grad
    assert torch_card(training_step, SCAN, given)[1]
    request.getfixturevalue("tf32")
    assert not torch_card(training_step, SCAN, given)[1]


def test_a_packed_call_takes_the_fast_path_and_its_offsets_are_still_checked(torch_card):
    given = to_torch(SCAN.arguments(1, 9, 4, 4, cu_seqlens=[0, 4, 9]))
    torch_card(lambda: [training_step(SCAN, given) for _ in range(2)])
    assert torch_card(training_step, SCAN, given)[1]
    assert not torch_card(training_step, SCAN, given | dict(cu_seqlens=[0, 4, 9]))[1]
    given["cu_seqlens"][1] = 10
    with pytest.raises(ValueError, match="cu_seqlens falls from 10 to 9"):
        SCAN.function(**given)


@pytest.mark.parametrize("kind", [nn.Mamba2, nn.GatedDeltaNet])
def test_a_whole_mixer_repeats_as_one_tape_each_way(torch_card, monkeypatch, kind):
    monkeypatch.setattr(_mixing, "library_of", bridge.library_of)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    tapes, run = [], Tape.run
    monkeypatch.setattr(Tape, "run", lambda tape, addresses: tapes.append(tape) or run(tape, addresses))
    layer, x = kind(64), torch.zeros(2, 70, 64)

    def kernels():
        launches, _ = torch_card(lambda: layer(x)[0].sum().backward())
        return [launch[:3] for launch in launches]

    the_long_way = kernels()
    kernels()
    assert not tapes and len(the_long_way) > 5
    assert kernels() == the_long_way and len(tapes) == 2

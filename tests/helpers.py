import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import numba_rnn as nr
from numba_rnn import nn
from numba_rnn._bench import accuracy
from numba_rnn._bench.table import TABLE
from numba_rnn._cuda.emulator.device import Emulator

SCAN, LINEAR, SOFTMAX = TABLE["selective_scan"], TABLE["linear_scan"], TABLE["softmax"]
CUMSUM, LOGCUMSUMEXP = TABLE["cumsum"], TABLE["logcumsumexp"]
RNN, SLOTS, EGRU = TABLE["rnn"], TABLE["gated_slot_attention"], TABLE["egru"]
CONV, LSTM, SRU = TABLE["causal_conv1d"], TABLE["lstm"], TABLE["sru"]
SSD, GLA, DELTA = TABLE["ssd"], TABLE["gated_linear_attention"], TABLE["gated_delta_rule"]


class SmallDeltaNet(nn.GatedDeltaNet):
    def __init__(self, width, **options):
        super().__init__(width, head_dim=4, num_heads=2, num_v_heads=4, **options)


class SmallKimi(nn.KimiDeltaAttention):
    def __init__(self, width, **options):
        super().__init__(width, 2, head_dim=4, num_heads=2, num_v_heads=4, **options)


class SmallMamba3(nn.Mamba3):
    def __init__(self, width, **options):
        super().__init__(width, d_state=8, headdim=4, **options)
        self.out_proj.weight.data /= (
            32  # the tests' losses are sines, which would magnify the rounding of large outputs
        )


LAYERS = [
    getattr(nn, name)
    for name in sorted({*nn.__all__} - {"GraphedStep", "GatedDeltaNet", "KimiDeltaAttention", "Mamba3"})
]
LAYERS += [SmallDeltaNet, SmallKimi, SmallMamba3]
CARDS = {  # multiprocessors, and shared memory for a block
    (7, 5): (40, 64 * 1024),
    (8, 0): (108, 163 * 1024),
    (8, 6): (82, 99 * 1024),
    (8, 9): (128, 99 * 1024),
    (9, 0): (132, 227 * 1024),
    (12, 0): (170, 99 * 1024),
}
KERNEL_BACKENDS = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
# Every way that the shipped code can compute an op: (backend, algorithm).
PATHS = [
    ("cpu", "auto"),
    ("emulator", "sequential"),
    ("emulator", "parallel"),
    pytest.param("cuda", "sequential", marks=pytest.mark.gpu),
    pytest.param("cuda", "parallel", marks=pytest.mark.gpu),
]
every_backend = pytest.mark.parametrize("backend", ["cpu", *KERNEL_BACKENDS])
every_layer = pytest.mark.parametrize("make", LAYERS)
every_path = pytest.mark.parametrize(("backend", "algorithm"), PATHS)


def for_entries(*entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


every_op = for_entries(*TABLE.values())
SIZES = dict(selective_scan=(5, 4), rnn=(3, 4), gated_slot_attention=(3, 5, 4), egru=(3, 5), ssd=(2, 3, 1, 4))
SIZES |= dict(gated_linear_attention=(3, 4), gated_delta_rule=(3, 4))


@nr.recurrence()
def every_function(state, x, r, p):
    m, a, b = nr.math, x[0] + state[0] / 4, x[1]
    size = abs(a) + 0.5
    smooth = m.exp(-size) + m.log(size) + m.log1p(size) + m.expm1(-size) + m.sqrt(size) + m.sin(a) * m.cos(b) + size**b
    bent = m.sigmoid(a) + m.logsigmoid(b) + m.softplus(a) + m.silu(b) + m.relu(a) + m.maximum(a, b) - m.minimum(a, 0.1)
    chosen = m.where(((a > 0) & ~(b >= 1)) | (a == b), a**2, 2**-b) + (a < b) * m.with_gradient_of(a, m.tanh(b))
    return (m.tanh((smooth + bent + chosen) / 8),)


def shaped(batch, time, channels, states, **options):
    """Arguments of any size that take no memory."""
    sizes = {2: batch, 3: time, 5: channels, 7: states}
    small = SCAN.arguments(*sizes, **options)
    arrays = {name: value for name, value in small.items() if isinstance(value, np.ndarray)}
    return small | {name: np.broadcast_to(a.flat[0], [sizes[n] for n in a.shape]) for name, a in arrays.items()}


def small_case(entry, device="cpu", time=20, seed=0):
    return to_torch(entry.arguments(2, time, *SIZES.get(entry.name, (17,)), seed=seed), device)


def outputs_and_gradients_of(entry, arguments, backend, cotangents, **options):
    """On the host, by name, for the given cotangents."""
    result, pullback = nr.vjp(entry.function, **to_backend(arguments, backend), backend=backend, **options)
    gradients = pullback(*to_backend(tuple(cotangents), backend))
    found = accuracy.by_name(result) | accuracy.gradients_by_name(gradients)
    return {name: to_host(value) for name, value in found.items()}


def assert_passes(deviations):
    assert deviations
    assert [str(found) for found in deviations if not found.passes] == []


def assert_close(actual, expected, acc_dtype="float32", operand="float64"):
    """Applies the tolerance rule to two arrays or tensors, or to two dicts of them."""
    if not isinstance(expected, dict):
        actual, expected = {"value": actual}, {"value": expected}
    assert actual.keys() == expected.keys()
    assert_passes(
        [
            accuracy.deviation(name, detached(actual[name]), detached(expected[name]), acc_dtype, operand)
            for name in expected
        ]
    )


def detached(value):
    return value.detach() if hasattr(value, "detach") else value


def to_backend(arguments, backend):
    return accuracy.mapped(accuracy.to_gpu, arguments) if backend == "cuda" else arguments


def to_host(array):
    return array.get() if hasattr(array, "get") else array


def launched(backend, factory, variant, *arguments, blocks=1, warps=1, are_moved=False):
    moved = arguments if are_moved else to_backend(arguments, backend)
    if backend == "cuda":
        from numba_rnn._cuda.driver.launcher import Gpu
    device = Gpu(0, 0, None) if backend == "cuda" else Emulator()
    device.launch(factory, variant, blocks, warps, *moved)
    if backend == "cuda":
        device.run()
    return [to_host(value) for value in moved]


def to_torch(arguments, device="cpu"):
    import torch

    def tensor(array):
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.astype("float32")).to(device, torch.bfloat16).requires_grad_()
        return torch.from_numpy(array.copy(order="K")).to(device).requires_grad_(array.dtype.kind in "fc")

    return accuracy.mapped(tensor, arguments)


def in_doubles(arguments):
    return accuracy.mapped(lambda array: array if array.dtype.kind in "iu" else array.astype(float), arguments)


def training_step(entry, arguments, **options):
    """An op's outputs on tensors, and then its gradients for cotangents equal to those outputs."""
    import torch

    outputs = list(accuracy.by_name(entry.function(**arguments, **options)).values())
    leaves = [value for value in accuracy.flat(arguments).values() if getattr(value, "requires_grad", False)]
    values = [output.detach() for output in outputs]
    return *values, *torch.autograd.grad(outputs, leaves, values)


def same_bits(first, second):
    return all(one.equal(other) for one, other in zip(first, second, strict=True))


def assert_repeats(entry, arguments, fresh):
    """The same bits on a GPU: again, on a side stream, and from a graph captured on `arguments`."""
    import torch

    from numba_rnn._runtime.torch.graphs import capture

    first = entry.activations[0]
    expected = training_step(entry, fresh)
    assert all(same_bits(expected, training_step(entry, fresh)) for _ in range(10))

    late = torch.zeros_like(fresh[first], requires_grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would run now, and see zeros
        late.detach().copy_(fresh[first].detach())
        found = training_step(entry, fresh | {first: late})
    torch.cuda.synchronize()
    assert same_bits(found, expected)

    with capture() as graph:
        found = training_step(entry, arguments)
    for name, value in accuracy.flat(arguments).items():
        if isinstance(value, torch.Tensor):
            value.detach().copy_(accuracy.flat(fresh)[name].detach())
    graph.replay()
    assert same_bits(found, expected)


def run_python(code, without=(), **options):
    """Runs `code` in a new process, in which the modules `without` cannot be imported."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
    return subprocess.run([sys.executable, "-c", hide + code], capture_output=True, text=True, **options)


needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="no numba-cuda")


def distinct(launches):
    """One launch of each variant of each kernel."""
    return {(factory, repr(variant)): (factory, variant, *rest) for factory, variant, *rest in launches}.values()

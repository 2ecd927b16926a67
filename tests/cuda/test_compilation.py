"""The kernels that each kind of call launches, compiled with no GPU."""

import importlib.metadata
import importlib.util
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from helpers import (
    CARDS,
    CONV,
    CUMSUM,
    DELTA,
    EGRU,
    GLA,
    LINEAR,
    LOGCUMSUMEXP,
    LSTM,
    RNN,
    SCAN,
    SLOTS,
    SOFTMAX,
    SRU,
    SSD,
    distinct,
    every_function,
    needs_compiler,
    shaped,
)

import numba_rnn as nr
from numba_rnn._core import cache
from numba_rnn._core.digests import reach_digest, source_digest
from numba_rnn._core.op import Call
from numba_rnn._cuda.compiler import ptx as compiler
from numba_rnn._cuda.compiler.assembler import assemble
from numba_rnn._ops.add_norm import contract as add_norm
from numba_rnn._ops.mamba_step import contract as step
from numba_rnn._runtime import execute
from numba_rnn._runtime.libraries import NumPyLibrary

both_generations = pytest.mark.parametrize("capability", [(7, 5), (8, 0)])


def nvjitlink_version():
    from cuda.bindings import nvjitlink

    return nvjitlink.version()


def expect_more_spills_from_cuda_13_0(request):
    """With that release, two kernels exceed their limits by 16 bytes. The rest of the test may then fail."""
    if nvjitlink_version() == (13, 0):
        request.applymarker(pytest.mark.xfail(reason="CUDA 13.0 spills more", raises=AssertionError))


def computes_in_doubles(ptx):
    """Beyond taking a setting as one, and rounding it."""
    return ".f64" in re.sub(r"(param ?|reg |cvt\.rn\.f32)\.f64", "", ptx)


def spilled_bytes(binary):
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", binary.report)))


def compiled(launch, capability, halves=True):
    """Assembles for later cards too, where the primitives emit the same: from 8.0 on, or with no half types."""
    factory, variant, _, arguments = launch
    kernel = factory(variant)
    later = [card for card in CARDS if card > capability and (capability >= (8, 0) or not halves)]

    def build():
        ptx = compiler.compile_ptx(kernel, arguments, capability)
        for card in later:
            assert "sm_90a" in ptx or assemble(ptx, card).cubin.startswith(b"\x7fELF")
        return pickle.dumps((ptx, assemble(ptx, capability)))

    versions = [importlib.metadata.version(name) for name in ("numba", "numba-cuda")], nvjitlink_version()
    code = reach_digest(kernel), source_digest(compiler.__name__), str(list(compiler._numba_type(arguments)))
    return pickle.loads(cache.fetch(repr(("test", code, versions, capability, later)), build))


@pytest.mark.slow
@needs_compiler
@both_generations
@pytest.mark.parametrize(
    "options",
    [
        dict(dtype="bfloat16", gated=True, initial_state=True, cu_seqlens=[0, 9, 70]),
        dict(dtype="float16", time_last=True, groups=("constant", 2), lengths=[5]),
    ],
    ids=["packed", "padded"],
)
def test_single_precision_kernels_hold_no_doubles_and_no_local_arrays(launches, capability, options):
    token = SCAN.arguments(1, 1, 4, 16, dtype=options["dtype"], gated=True)
    every = launches(
        SCAN.arguments(1, 70, 4, 16 if "gated" in options else 4, **options), capability, algorithm="parallel"
    )
    every += launches(token, capability, backward=False)
    assert len({factory for factory, *_ in every}) == 7
    for launch in every:
        ptx, binary = compiled(launch, capability)
        assert ".f64" not in ptx and ".local" not in ptx, launch[0].__name__
        assert binary.cubin.startswith(b"\x7fELF")


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("states", "options"),
    [(1024, dict(dtype="float64")), (3, dict(complex_A=True, gated=True))],
    ids=["wide", "complex"],
)
def test_other_kernels_compile(launches, states, options):
    for launch in launches(SCAN.arguments(1, 70, 2, states, **options), (7, 5), algorithm="parallel"):
        assert compiled(launch, (7, 5), halves=False)[1].cubin.startswith(b"\x7fELF")


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("entry", "shape", "options"),
    [
        (CUMSUM, (1, 900, 64), dict(dtype="bfloat16", cu_seqlens=[0, 9, 900])),
        (LOGCUMSUMEXP, (2, 2100), dict(dtype="float16")),
        (LINEAR, (1, 300, 17), dict(gate_shape=(17,), initial_state=True, lengths=[5])),
        (LINEAR, (1, 2100), dict(dtype="complex128")),
        (SOFTMAX, (5, 72), dict(dtype="bfloat16")),
        (SOFTMAX, (2100, 17), dict(axis=0)),
    ],
    ids=["cumsum", "logcumsumexp", "linear", "complex", "softmax", "split-softmax"],
)
def test_scans_and_softmax_compile(launches, entry, shape, options):
    forced, halves = dict(algorithm="parallel") if entry.algorithms else {}, "16" in options.get("dtype", "")
    for capability in [(7, 5), (8, 0)] if halves else [(7, 5)]:
        every = launches(entry.arguments(*shape, **options), capability, op=entry.function, **forced)
        assert len(every) >= (2 if shape == (5, 72) else 4)
        for launch in every[:2] if entry is CUMSUM else every:
            ptx, binary = compiled(launch, capability, halves)
            assert binary.cubin.startswith(b"\x7fELF") and ".local" not in ptx
            assert (".f64" in ptx) == (options.get("dtype") == "complex128")


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("capability", "size", "dtype", "instruction"),
    [
        ((7, 5), 48, "float16", "m16n8k8.row.col.f32.f16"),
        ((7, 5), 7, "bfloat16", "fma.rn.f32"),
        ((7, 5), 300, "float16", "m16n8k8.row.col.f32.f16"),
        ((8, 0), 16, "bfloat16", "m16n8k16.row.col.f32.bf16"),
        ((8, 0), 100, "float64", "fma.rn.f64"),
        ((9, 0), 36, "float32", "fma.rn.f32"),
        ((9, 0), 300, "bfloat16", "m16n8k16.row.col.f32.bf16"),
    ],
)
def test_rnn_compiles(launches, capability, size, dtype, instruction):
    arguments = RNN.arguments(1, 3, 2, size, dtype=dtype, initial_state=True, gradient_clipping=1, cu_seqlens=[0, 3])
    for launch in distinct(launches(arguments, capability, op=nr.rnn)):
        ptx, binary = compiled(launch, capability)
        assert binary.cubin.startswith(b"\x7fELF") and not re.search(r"\.local\b", ptx)
        assert instruction in ptx or launch[0].__name__ not in ("narrow_kernel", "loop_kernel", "weight_kernel")
        assert dtype == "float64" or not computes_in_doubles(ptx)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("capability", "time", "options", "kernels"),
    [
        ((7, 5), 9, dict(gated=False), {"attention_sweep", "attention_gates_backward"}),
        ((7, 5), 1, dict(initial_state=True), {"attention_token"}),
        ((8, 0), 9, dict(cu_seqlens=[0, 9]), {"chunk_states", "attention_scores", "chunk_outputs"}),
        ((8, 0), 1, dict(group=2), {"attention_token"}),
        ((8, 0), 2, {}, {"attention_sweep"}),
    ],
)
def test_slot_attention_compiles(launches, capability, time, options, kernels):
    arguments = SLOTS.arguments(1, time, 1, 8, 8, dtype="bfloat16", **options)
    seen = launches(arguments, capability, backward=time > 2, op=nr.gated_slot_attention)
    seen = distinct(each for each in seen if "softmax" not in each[0].__module__)
    assert kernels <= {factory(variant).function.__name__ for factory, variant, *_ in seen}
    for launch in seen:
        ptx, binary = compiled(launch, capability)
        assert binary.cubin.startswith(b"\x7fELF") and not re.search(r"\.local\b", ptx) and not computes_in_doubles(ptx)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("entry", "capability", "sizes", "options", "instruction"),
    [
        (SSD, (7, 5), (8, 1, 8), dict(gated=True), "fma.rn.f32"),
        (DELTA, (7, 5), (8,), dict(gate="key"), "fma.rn.f32"),
        (GLA, (8, 0), (64,), {}, "m16n8k16.row.col.f32.bf16"),
        (SSD, (8, 6), (64, 1, 64), {}, "m16n8k16.row.col.f32.bf16"),
        (DELTA, (9, 0), (64,), {}, "wgmma.mma_async"),
        (DELTA, (9, 0), (128,), {}, "setmaxnreg"),
        (SSD, (8, 0), (64, 1, 64), dict(dtype="float32"), "f32.tf32"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_matrix_of_state_compiles(launches, entry, capability, sizes, options, instruction):
    seen = launches(entry.arguments(1, 9, 1, *sizes, **dict(dtype="bfloat16") | options), capability, op=entry.function)
    texts, binaries = zip(*(compiled(launch, capability) for launch in distinct(seen)), strict=True)
    # Only the driver's assembler heeds `setmaxnreg`.
    spills = [spilled_bytes(each) for ptx, each in zip(texts, binaries, strict=True) if "setmaxnreg" not in ptx]
    assert max(spills) <= (64 if capability == (9, 0) else 448), spills  # without `wgmma`, operands take registers
    assert any(instruction in ptx for ptx in texts) and not any(map(computes_in_doubles, texts))


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("capability", "seqs", "hidden", "dtype", "instruction"),
    [
        ((7, 5), 9, 40, "bfloat16", "fma.rn.f32"),
        ((8, 0), 40, 900, "float16", "m16n8k16.row.col.f32.f16"),
        ((9, 0), 500, 590, "bfloat16", "m16n8k16.row.col.f32.bf16"),
    ],
)
def test_egru_compiles(launches, capability, seqs, hidden, dtype, instruction):
    options = dict(dtype=dtype, masked=True, initial_state=True, settings=dict(max_grad_norm=1))
    seen = launches(EGRU.arguments(seqs, 1, 3, hidden, **options), capability, op=nr.egru)
    for launch in distinct(seen):
        factory = launch[0]
        ptx, binary = compiled(launch, capability)
        assert binary.cubin.startswith(b"\x7fELF") and not re.search(r"\.local\b", ptx)
        assert instruction in ptx or factory.__name__ != "loop_kernel"
        assert factory.__module__.endswith("clipping") or not computes_in_doubles(ptx)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_wide_egru_spills_nothing_on_turing(launches, request, dtype):
    seen = launches(EGRU.arguments(64, 1, 3, 1350, dtype=dtype), (7, 5), op=nr.egru)
    loops = [launch for launch in seen if launch[0].__name__ == "loop_kernel"]
    assert len(loops) == 2
    forward, backward = loops
    for launch in (backward, forward):
        if launch is forward and dtype == "float32":
            expect_more_spills_from_cuda_13_0(request)
        assert re.findall(r"(\d+) bytes spill stores", compiled(launch, (7, 5))[1].report) == ["0"]


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("entry", "capability", "seqs", "hidden", "dtype", "instruction"),
    [
        (LSTM, (7, 5), 9, 72, "float16", "m16n8k8.row.col.f32.f16"),
        (LSTM, (8, 0), 32, 256, "bfloat16", "red.release.gpu"),
        (LSTM, (9, 0), 32, 256, "bfloat16", "st.async"),
        (SRU, (7, 5), 2, 40, "bfloat16", "ld.global"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_cells_compile(launches, entry, capability, seqs, hidden, dtype, instruction):
    seen = launches(entry.arguments(seqs, 1, hidden, dtype=dtype, initial_state=True), capability, op=entry.function)
    loops = [launch for launch in seen if launch[0].__name__ in ("loop_kernel", "unweighted_kernel")]
    assert len(loops) == 2
    for launch in loops:
        ptx, binary = compiled(launch, capability)
        assert instruction in ptx and not re.search(r"\.local\b", ptx) and not computes_in_doubles(ptx)
        assert re.findall(r"(\d+) bytes spill stores", binary.report) == ["0"]


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(("capability", "size"), [((7, 5), 48), ((9, 0), 256)])
def test_a_general_loop_and_its_maps_compile(launches, capability, size):
    def step(h, x, weight):
        z = h @ weight + x
        h = np.tanh(z - z.mean(1, keepdims=True))[:, :size]
        return np.exp(h), h

    def both_ways(backend):
        (y, _), pullback = nr.vjp(nr.scan, step, h, x, parameters=dict(weight=weight), backend=backend)
        pullback(y)

    h, x, weight = (np.zeros(shape, np.float16) for shape in ((1, size), (1, 2, 4 * size), (size, 4 * size)))
    texts = {}
    for launch in distinct(launches({}, capability, backward=False, op=both_ways)):
        ptx, binary = compiled(launch, capability)
        texts[launch[0](launch[1]).function.__name__] = ptx
        assert spilled_bytes(binary) == 0 and not computes_in_doubles(ptx)
    assert "mma.sync" in texts["general_loop"] and "general_map" in texts
    assert ("st.async" in texts["general_loop"]) == (capability == (9, 0))


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function_of_a_step_compiles(launches, dtype):
    for launch in launches(dict(x=np.zeros((1, 1, 2, 3), dtype)), (7, 5), op=every_function):
        assert compiled(launch, (7, 5), halves=False)[1].cubin.startswith(b"\x7fELF")


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("capability", "time", "options"),
    [
        ((7, 5), 40, dict(initial_state=True, lengths=[3])),
        ((8, 0), 40, dict(time_last=True)),
        ((7, 5), 41, dict(time_last=True, width=16)),
        ((8, 0), 1, dict(initial_state=True)),
    ],
)
def test_the_convolution_compiles(launches, capability, time, options):
    for launch in launches(CONV.arguments(1, time, 8, dtype="bfloat16", **options), capability, op=nr.causal_conv1d):
        ptx, binary = compiled(launch, capability)
        assert binary.cubin.startswith(b"\x7fELF") and ".local" not in ptx and ".f64" not in ptx


@pytest.mark.slow
@needs_compiler
@both_generations
def test_the_kernels_of_generation_compile(launches, capability):
    def generate(backend):
        shapes = (1, 1, 8), (4, 4), (4,), (80, 4), (4, 48), (4,), (4, 16), (4,), (1, 4, 4), (1, 4, 16)
        inputs = step.Inputs(*(np.zeros(shape, ml_dtypes.bfloat16) for shape in shapes))
        normed = add_norm.Inputs(inputs.xz, inputs.xz, inputs.xz[0, 0])
        for op, arrays, options in [
            (step.OP, inputs, step.Options()),
            (add_norm.OP, normed, add_norm.Options(0.1, "float32")),
        ]:
            execute.forward(Call(op, arrays, None, None, False, options, backend), NumPyLibrary(), save=False)

    every = launches({}, capability, backward=False, op=generate)
    assert len(every) == 3
    for launch in every:
        ptx, binary = compiled(launch, capability)
        assert binary.cubin.startswith(b"\x7fELF") and ".local" not in ptx and not computes_in_doubles(ptx)


@pytest.mark.slow
@needs_compiler
def test_headline_kernels_barely_spill(launches, request):
    small, large = (launches(shaped(batch, 70, 1024, 16, dtype="bfloat16")) for batch in (1, 32))
    assert len({launch[0] for launch in small + large}) == 5
    for launch in large + small[:2]:
        if launch[0].__name__ == "split_backward_kernel":  # the last
            expect_more_spills_from_cuda_13_0(request)
        spilled = re.findall(r"(\d+) bytes spill stores", compiled(launch, (9, 0))[1].report)
        assert spilled and int(spilled[0]) <= 64, launch[0].__name__

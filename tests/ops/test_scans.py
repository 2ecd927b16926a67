"""cumsum, logcumsumexp and the linear scan, on every back end and algorithm, against the reference.

The edges are: 8 or 16 steps a thread; 64 a checkpoint; tiles of 32 to 2,048; 32 columns a warp, and vectors of them;
2, 8 or 32 lanes along a contiguous axis, changing after 32 and 256 steps; on the CPU, 16 to 1,024 columns a task.
"""

from itertools import pairwise

import numpy as np
import pytest
from helpers import (
    CUMSUM,
    KERNEL_BACKENDS,
    LINEAR,
    LOGCUMSUMEXP,
    assert_close,
    assert_passes,
    every_path,
    for_entries,
    outputs_and_gradients_of,
    to_backend,
    to_host,
)

import numba_rnn as nr
from numba_rnn._algorithms.scan import tiling
from numba_rnn._bench.accuracy import compare, results
from numba_rnn._core.dtypes import numpy_dtype

every_scan = for_entries(CUMSUM, LOGCUMSUMEXP, LINEAR)
every_backend = pytest.mark.parametrize("backend", ["cpu", *KERNEL_BACKENDS])
CASES = {
    **{f"time-{time}": ((1, time, 17), {}) for time in (1, 2, 15, 16, 17, 63, 64, 65, 129)},
    **{f"columns-{count}": ((1, 70, count), {}) for count in (31, 32, 33, 36, 72, 132)},
    **{f"contiguous-{time}": ((2, time), {}) for time in (3, 32, 33, 128, 256, 257, 513, 2100)},
    **{f"empty-{shape}": (shape, {}) for shape in [(0, 3, 17), (2, 0, 17), (2, 3, 0)]},
    **{dtype: ((1, 140, 36), dict(dtype=dtype)) for dtype in ("float16", "bfloat16")},
    "float64": ((1, 140, 17), dict(dtype="float64", reverse=True)),
    "padded-rows": ((3, 40, 12), {}),
    "few-columns": ((1, 1100, 3), dict(reverse=True)),
    "many-columns": ((1, 3, 257), {}),
    "more-columns": ((1, 2, 1028), {}),
    "time-last": ((2, 130, 9), dict(time_last=True, reverse=True)),
    "packed": ((1, 330, 17), dict(cu_seqlens=[0, 0, 1, 200, 200, 265, 330, 330])),
    "packed-reversed": ((1, 330, 17), dict(cu_seqlens=[0, 65, 130, 330], reverse=True)),
    "packed-contiguous": ((1, 700, 2), dict(cu_seqlens=np.int32([*range(12), 700]), time_last=True, reverse=True)),
    "packed-none": ((1, 0, 17), dict(cu_seqlens=[0])),
}


@every_path
@every_scan
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_the_reference(case, entry, backend, algorithm):
    shape, options = CASES[case]
    options = options | dict(initial_state=True) if entry is LINEAR else options
    assert_passes(compare(entry, entry.arguments(*shape, **options), backend, algorithm=algorithm))


LINEAR_CASES = {
    "no-state": ((1, 70, 17), dict(initial_state=False)),
    "padded": ((4, 140, 17), dict(lengths=[140, 0, 1, 65])),
    "padded-reversed": ((2, 140, 17), dict(lengths=[70, 140], reverse=True)),
    "complex": ((1, 140, 17), dict(dtype="complex64")),
    "complex-double": ((2, 300), dict(dtype="complex128", gate_shape=(2, 1))),
    "scalar-gate": ((2, 70, 17), dict(gate_shape=())),
    "steady-gate": ((2, 140, 17), dict(gate_shape=(17,), lengths=[140, 9])),
    "steady-gate-packed": ((1, 200, 17), dict(gate_shape=(1, 1, 17), cu_seqlens=[0, 0, 150, 200])),
    "steady-gate-empty": ((0, 5, 17), dict(gate_shape=(17,))),
    "gate-of-each-head": ((2, 70, 3, 6), dict(gate_shape=(2, 70, 3, 1), lengths=[70, 9])),
    "gate-of-each-step": ((2, 70, 17), dict(gate_shape=(70, 1))),
    "gate-without-batch": ((1, 70, 17), dict(gate_shape=(70, 17))),
}


@every_path
@pytest.mark.parametrize("case", LINEAR_CASES)
def test_linear_scan_agrees_with_the_reference(case, backend, algorithm):
    shape, options = LINEAR_CASES[case]
    arguments = LINEAR.arguments(*shape, **dict(initial_state=True) | options)
    assert_passes(compare(LINEAR, arguments, backend, algorithm=algorithm))


@every_backend
def test_a_gate_shared_by_a_long_axis(monkeypatch, backend):
    """The sum of its gradient is split: on a GPU because it is long, and in the emulator by force."""
    if backend == "emulator":
        monkeypatch.setattr(tiling, "SPLIT_ABOVE_TILES", 0)
        monkeypatch.setattr(tiling, "SPLIT_BELOW_FILL", 1)
    channels = 600 if backend == "emulator" else 10**6
    assert_passes(compare(LINEAR, LINEAR.arguments(1, 2, channels, gate_shape=(2, 1)), backend))


@pytest.mark.parametrize("backend", ["reference", "cpu", *KERNEL_BACKENDS])
@pytest.mark.parametrize(
    ("types", "output", "state"),
    [
        (("float32", "bfloat16", "float16"), "bfloat16", "float32"),
        (("complex64", "float16", "float64"), "complex64", "complex128"),
        (("bfloat16", "complex64", "float32"), "complex64", "complex64"),
    ],
)
def test_linear_scan_mixes_types(backend, types, output, state):
    arguments = LINEAR.arguments(1, 70, 17, dtype="complex64", initial_state=True)
    for name, dtype in zip(("a", "x", "initial_state"), types, strict=True):
        arguments[name] = (arguments[name] if "complex" in dtype else arguments[name].real).astype(numpy_dtype(dtype))
    assert_passes(compare(LINEAR, arguments, backend))
    found, _ = results(LINEAR, arguments, backend)
    assert [value.dtype.name for value in found.values()] == [output, state, *types]


@pytest.mark.parametrize("backend", ["reference", "cpu", *KERNEL_BACKENDS])
@for_entries(CUMSUM, LOGCUMSUMEXP)
@pytest.mark.parametrize(("given", "wanted"), [("bfloat16", np.float32), ("float32", "float16")])
def test_dtype_sets_the_output_and_leaves_the_gradient(entry, backend, given, wanted):
    arguments = entry.arguments(1, 70, 36, dtype=given)
    assert_passes(compare(entry, arguments, backend, dtype=wanted))
    found, _ = results(entry, arguments, backend, dtype=wanted)
    assert (found["output"].dtype, found["d_x"].dtype.name) == (wanted, given)


@every_backend
@for_entries(CUMSUM, LOGCUMSUMEXP)
@pytest.mark.parametrize("axis", [0, 2, -1])
def test_any_axis_and_memory_order(entry, backend, axis):
    x = entry.arguments(5, 3, 4, 5)["x"].transpose(2, 1, 3, 0)
    arguments = dict(x=x, axis=axis, cu_seqlens=np.array([0, 1, x.shape[axis]]))
    assert_passes(compare(entry, arguments, backend))
    assert results(entry, arguments, backend)[0]["output"].strides == x.strides


@every_backend
def test_strides_that_do_not_merge(backend):
    def awkward(arguments):
        return dict(a=arguments["a"][::-1, :, :2, :2, ::2, :2], x=arguments["x"][:, ::-1, 1:, ::-2, :2, 1:])

    arguments = LINEAR.arguments(2, 5, 3, 3, 3, 3)
    found = nr.linear_scan(**awkward(to_backend(arguments, backend)), backend=backend)
    for actual, expected in zip(found, LINEAR.reference.forward(**awkward(arguments)), strict=True):
        assert_close(to_host(actual), expected)


@every_backend
def test_the_same_layout_at_any_alignment(backend):
    memory = CUMSUM.arguments(40 * 36 + 4, dtype="bfloat16")
    moved = to_backend(memory, backend)["x"]
    for offset in (0, 1, 4, 0):
        x, expected = (array[offset:][: 40 * 36].reshape(1, 40, 36) for array in (moved, memory["x"]))
        assert_close(to_host(nr.cumsum(x, backend=backend)), CUMSUM.reference.forward(expected))


@pytest.mark.parametrize("backend", ["reference", "cpu", *KERNEL_BACKENDS])
@every_scan
def test_a_missing_cotangent_is_zeros(entry, backend):
    arguments = entry.arguments(1, 20, 17)
    found = outputs_and_gradients_of(entry, arguments, backend, [None])
    assert found["d_x"].shape == (1, 20, 17) and not found["d_x"].any()


@every_path
@every_scan
@pytest.mark.parametrize("seed", range(2))
def test_packed_equals_separate_and_reversed_equals_flipped(entry, backend, algorithm, seed):
    rng = np.random.default_rng(seed)
    edges, arguments = np.array([0, *sorted(rng.integers(0, 200, 2)), 200]), entry.arguments(1, 200, 17, seed=seed)
    d_y = rng.standard_normal((1, 200, 17), np.float32)

    def run(steps, **options):
        cut = {
            name: value[:, steps].copy() if name in entry.activations else value for name, value in arguments.items()
        }
        found = outputs_and_gradients_of(entry, cut, backend, [d_y[:, steps].copy()], algorithm=algorithm, **options)
        return {name: value for name, value in found.items() if name != "state"}

    flipped = [run(np.arange(start, end)[::-1]) for start, end in pairwise(edges)]
    expected = {name: np.concatenate([each[name][:, ::-1] for each in flipped], axis=1) for name in flipped[0]}
    assert_close(run(slice(None), cu_seqlens=edges.tolist(), reverse=True), expected)


@every_path
@pytest.mark.parametrize("seed", range(2))
def test_pieces_equal_the_whole(backend, algorithm, seed):
    arguments, rng = LINEAR.arguments(1, 150, 17, initial_state=True, seed=seed), np.random.default_rng(seed)
    cut, options = rng.integers(1, 150), dict(backend=backend, algorithm=algorithm)
    expected, cotangents = results(LINEAR, arguments, **options)
    a, x, start, d_h, d_state = to_backend(arguments | dict(enumerate(cotangents)), backend).values()

    (h0, middle), back0 = nr.vjp(nr.linear_scan, a[:, :cut], x[:, :cut], initial_state=start, **options)
    (h1, state), back1 = nr.vjp(nr.linear_scan, a[:, cut:], x[:, cut:], initial_state=middle, **options)
    late = back1(d_h[:, cut:], d_state)
    early = back0(d_h[:, :cut], late["initial_state"])
    halves = dict(output=(h0, h1), d_a=(early["a"], late["a"]), d_x=(early["x"], late["x"]))
    found = {name: np.concatenate([to_host(half) for half in pair], axis=1) for name, pair in halves.items()}
    assert_close(found | dict(state=to_host(state), d_initial_state=to_host(early["initial_state"])), expected)


@every_path
@pytest.mark.parametrize("gate_shape", [None, (17,)])
def test_padding_affects_nothing(backend, algorithm, gate_shape):
    clean = LINEAR.arguments(2, 100, 17, initial_state=True, lengths=[70, 0], gate_shape=gate_shape)
    expected, (d_h, d_state) = results(LINEAR, clean, backend, algorithm=algorithm)
    for array in (clean["x"], d_h, *([] if gate_shape else [clean["a"]])):
        array[0, 70:] = array[1] = np.nan
    found = outputs_and_gradients_of(LINEAR, clean, backend, [d_h, d_state], algorithm=algorithm)
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
    assert not found["output"][0, 70:].any() and not found["d_x"][1].any()

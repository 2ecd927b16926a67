"""`numba_rnn.kernel`: each of these runs on the GPU if there is one, and otherwise in the emulator."""

import importlib.util
import math
from math import sqrt
from pathlib import Path

import ml_dtypes
import numba
import numpy as np
import pytest
import torch
from helpers import assert_close, run_python

import numba_rnn as nr
from numba_rnn import kernel
from numba_rnn.kernel import KernelError, Spec, cuda

HAS_COMPILER = bool(importlib.util.find_spec("numba_cuda"))
only_emulated = pytest.mark.skipif("cuda.is_available()", reason="a GPU makes no such check")
ALL = 0xFFFFFFFF


def run(function, blocks, threads, *arguments, dynamic_bytes=0):
    if HAS_COMPILER and not cuda.is_available():
        function.type_check(*arguments)
    function[blocks, threads, 0, dynamic_bytes](*arguments)


def test_a_grid_of_three_axes_and_odd_sizes():
    @cuda.jit
    def locate(where, sizes):
        x, y, z = cuda.grid(3)
        if x < len(where):
            where[x, y, z] = 100 * x + 10 * y + z + 1000 * cuda.laneid
        if x + y + z == 0:
            sizes[0], sizes[1], sizes[2] = cuda.gridsize(3)

    where, sizes = np.zeros((9, 6, 6), np.int32), np.zeros(3, np.int64)
    run(locate, (2, 2, 2), (5, 3, 3), where, sizes)
    x, y, z = np.indices(where.shape)
    assert (where == 100 * x + 10 * y + z + 1000 * ((x % 5 + 5 * (y % 3) + 15 * (z % 3)) % 32)).all()
    assert sizes.tolist() == [10, 6, 6]


def test_a_tiled_product_as_numba_s_users_write_it():
    @cuda.jit("float32(float32, float32)", device=True, inline=True)
    def times(a, b):
        return a * b

    @cuda.jit(fastmath=True)
    def product(a, b, c):
        left, right = cuda.shared.array((4, 4), numba.float32), cuda.shared.array(shape=(4, 4), dtype=numba.float32)
        (column, row), x, y, total = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y, numba.float32(0)
        for first in range(0, a.shape[1], 4):
            left[y, x], right[y, x] = a[row, first + x], b[first + y, column]
            cuda.syncthreads()
            for k in range(4):
                total += times(left[y, k], right[k, x])
            cuda.syncthreads()
        c[row, column] = total

    a, b = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)
    c = cuda.device_array_like(a)
    run(product, (2, 2), (4, 4), cuda.to_device(a), b, c)
    cuda.synchronize()
    assert_close(c.copy_to_host(), a @ b)


def test_shuffles_and_votes():
    @cuda.jit
    def exchange(out):
        lane = cuda.laneid
        out[0, lane] = cuda.shfl_sync(ALL, lane, 37)
        out[1, lane] = cuda.shfl_up_sync(ALL, lane, 3)
        out[2, lane] = cuda.shfl_down_sync(ALL, lane, 3)
        out[3, lane] = cuda.shfl_xor_sync(ALL, lane, 6)
        odd = cuda.ballot_sync(ALL, lane % 2 == 1)
        out[4, lane] = cuda.popc(odd & cuda.lanemask_lt())
        out[5, lane] = (
            cuda.any_sync(ALL, lane == 9) + 2 * cuda.all_sync(ALL, lane < 31) + 4 * cuda.eq_sync(ALL, lane < 0)
        )
        out[6, lane] = cuda.syncthreads_count(np.int32(lane < 7))
        if lane >= 20:
            return
        if lane < 4:
            out[7, lane] = cuda.shfl_xor_sync(0xF, lane, 1)
        out[8, lane] = cuda.ballot_sync(0xFFFFF, lane > 15)

    out, lane = np.zeros((9, 32), np.int64), np.arange(32)
    run(exchange, 1, 32, out)
    up, down = np.where(lane < 3, lane, lane - 3), np.where(lane > 28, lane, lane + 3)
    rows = 5, up, down, lane ^ 6, lane // 2, 5, 7, (lane ^ 1) * (lane < 4), 0xF0000 * (lane < 20)
    np.testing.assert_array_equal(out, np.broadcast_arrays(*rows))


def test_atomics_and_dynamic_shared_memory():
    @cuda.jit
    def histogram(values, counts, extremes, tickets):
        own, thread, i = cuda.shared.array(0, np.int32), cuda.threadIdx.x, cuda.grid(1)
        if thread < len(counts):
            own[thread] = 0
        cuda.syncthreads()
        cuda.atomic.add(own, values[i] % len(counts), 1)
        cuda.atomic.max(extremes, (0, 0), values[i])
        cuda.atomic.min(extremes, (0, 1), values[i])
        tickets[i] = cuda.atomic.add(extremes, (0, 2), 1)
        cuda.syncthreads()
        if thread < len(counts):
            cuda.atomic.add(counts, thread, own[thread])

    values = np.random.default_rng(0).integers(5, 99, 150, np.int32)
    counts, extremes, tickets = np.zeros(7, np.int32), np.array([[0, 999, 0]], np.int32), 0 * values
    run(histogram, 3, 50, values, counts, extremes, tickets, dynamic_bytes=28)
    assert counts.tolist() == np.bincount(values % 7).tolist() and sorted(tickets) == list(range(150))
    assert extremes.tolist() == [[values.max(), values.min(), 150]]


def test_math_raises_nothing_and_scalars_keep_their_types():
    @cuda.jit
    def compute(x, out, small, flag, pair, z):
        out[0], out[1], out[2], out[3] = math.exp(x[0]), sqrt(-x[0]), math.log(x[1]), 1 / x[1]
        out[4], out[5] = math.floor(small + pair[1]) * flag, z.imag + math.erf(x[1])
        out[-1] = x[-1] + len(x[1:])

    out = np.zeros(7)
    run(compute, 1, 1, np.float32([100, 0, 5]), out, np.float32(1.5), True, (np.int8(1), -4), 2 + 3j)
    np.testing.assert_array_equal(out, [np.inf, np.nan, -np.inf, np.inf, -3, 3, 7])


@only_emulated
def test_a_race_a_stray_index_and_a_missing_name_are_reported():
    @cuda.jit
    def rotate(x):
        row = cuda.shared.array(64, np.float32)
        row[cuda.threadIdx.x] = x[cuda.threadIdx.x]
        x[cuda.threadIdx.x] = row[63 - cuda.threadIdx.x]

    with pytest.raises(KernelError, match=r"rotate has a race.*no barrier between them"):
        rotate[1, 64](np.ones(64, np.float32))
    assert len(list(rotate.trace[1, 64](np.ones(64, np.float32)).races())) == 64
    with pytest.raises(KernelError, match=r"thread 0: index \(-1,\) is out of bounds"):
        cuda.jit(lambda x: x[cuda.grid(1) - 1]).forall(3)(np.ones(300))
    with pytest.raises(NotImplementedError, match=r"cuda\.activemask is not emulated"):
        cuda.jit(lambda: cuda.activemask())[1, 1]()
    with pytest.raises(KernelError, match="not all threads reach a barrier"):
        cuda.jit(lambda: cuda.shfl_sync(ALL, 1, 0) if cuda.laneid else cuda.syncthreads())[1, 2]()


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        (lambda k: k[1, 1025](np.ones(1)), ValueError, "threads is 1025"),
        (lambda k: k[1, (32, 33)](np.ones(1)), ValueError, "at most 1024"),
        (lambda k: k[0, 1](np.ones(1)), ValueError, "blocks is 0"),
        (lambda k: k[1.5, 1](np.ones(1)), TypeError, "blocks is 1.5"),
        (lambda k: k[1](np.ones(1)), TypeError, r"expected \[blocks, threads\]"),
        (lambda k: k(np.ones(1)), TypeError, "expected a launch"),
        (lambda k: k[1, 1](), TypeError, "missing a required argument: 'x'"),
        (lambda k: k[1, 1]([1]), TypeError, "x is of type list"),
    ],
)
def test_a_bad_launch(launch, error, message):
    with pytest.raises(error, match=message):
        launch(cuda.jit(lambda x: None))


@pytest.mark.skipif(not HAS_COMPILER, reason="no numba-cuda")
def test_type_check_refuses_what_only_python_accepts():
    @cuda.jit
    def looks_up(x):
        x[0] = {"a": 1}["a"] + len(str(x[0]).split())

    x = np.zeros(1)
    looks_up.trace[1, 1](x)
    assert x[0] == 2
    with pytest.raises(numba.TypingError, match="No implementation of function"):
        looks_up.type_check(x)


@pytest.mark.parametrize(("operand", "aligned"), [("bfloat16", True), ("float32", False)])
def test_tiles(operand, aligned):
    tile, shared = kernel.tiles(operand, aligned), kernel.SharedMemory(per_warp=False)
    left, right = shared.array((2, *tile.shape), tile.dtype).parts()
    fragment = tile.fragment

    @cuda.jit(shared=shared)
    def scores(q, k, down, across, out, reduced):
        tile.load(left(), tile.at(q, 0, 0, 0, 0))
        tile.load(right(), tile.at(k, 0, 0, 0, 0))
        tile.wait()
        total = cuda.local.array(fragment, np.float32)
        tile.zero(total)
        tile.mma(total, left(), right(), transpose_right=True)
        tile.scale_rows(total, tile.load_row_factors(down, 0, True))
        tile.scale_columns(total, across)
        tile.causal_mask(total, 0)
        tile.store_accumulator(tile.at(out, 0, 0, 0, 0), total)
        sums, maxima = tile.row_sums(total), tile.row_maxima(total)
        for i in range(2):
            row = cuda.threadIdx.x // 32 * 16 + cuda.laneid // 4 + 8 * i
            reduced[0, row], reduced[1, row] = sums[i], maxima[i]

    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 1, 50, 1, 24)).astype(ml_dtypes.bfloat16 if aligned else np.float32)
    down, across = rng.normal(size=(2, 64)).astype(np.float32)
    out, reduced = np.zeros((1, 50, 1, 50), np.float32), np.zeros((2, 64), np.float32)
    run(scores, 1, 128, q, k, down, across, out, reduced)
    expected = np.tril(down[:50, None] * (q[0, :, 0].astype(float) @ k[0, :, 0].astype(float).T) * across[:50])
    assert_close(out[0, :, 0], expected)
    assert_close(reduced[:, :50], np.stack([expected.sum(1), expected.max(1, initial=0)]))


@cuda.jit
def pick(x, index, shift, y, scale):
    i = cuda.grid(1)
    if i < len(y):
        y[i] = scale * x[index[i]] + kernel.load(shift, (i,), True)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_COMPILER, reason="no numba-cuda")
def test_a_primitive_reached_through_the_module_compiles_in_a_new_process():
    code = f"sys.path += ['.', '..']; from {__name__} import np, pick\n"
    code += "x = np.ones(3); pick.type_check(x, np.arange(3), x, x, 2.0)"
    result = run_python(code, cwd=Path(__file__).parent)
    assert result.returncode == 0, result.stderr


def declared():
    def forward(inputs, outputs, scale):
        pick.forall(len(outputs.y))(*inputs, outputs.y, scale)
        outputs.total[...] = outputs.y.sum()

    def backward(inputs, outputs, cotangents, gradients, scale):
        d_y = cotangents.y + cotangents.total
        gradients.x[inputs.index] = scale * d_y
        if inputs.shift is not None:
            gradients.shift[...] = d_y

    @kernel.op(forward=forward, backward=backward, outputs=("y", "total"))
    def permute(x, index, shift=None, *, scale=1.0):
        if index.shape != x.shape:
            raise ValueError("index has another shape than x")
        return x, Spec((), x.dtype)

    return permute


@pytest.mark.parametrize("way", ["eager", "compiled", "torch.func"])
def test_an_op_declared_after_the_first_call_of_torch(device, way):
    nr.cumsum(torch.ones(1, 3))
    permute, x = declared(), torch.tensor([1.0, 2, 3], device=device, requires_grad=True)
    index = torch.tensor([2, 0, 1], device=device)

    def loss(x):
        y, total = permute(x, index, shift=x, scale=2)
        return y[0] * 10 + total

    function = torch.compile(loss, fullgraph=True, backend="aot_eager") if way == "compiled" else loss
    gradient = torch.func.grad(loss)(x) if way == "torch.func" else torch.autograd.grad(function(x), x)[0]
    assert function(x).item() == 88 and gradient.tolist() == [13, 3, 23]


def test_a_declared_op_has_a_vjp_and_checks_its_arguments():
    permute, x, index = declared(), np.array([1.0, 2, 3]), np.array([2, 0, 1])
    (y, total), pullback = nr.vjp(permute, x, index, scale=2.0)
    assert (y.tolist(), total) == ([6, 2, 4], 12)
    assert {name: value.tolist() for name, value in pullback(x).items()} == {"x": [4, 6, 2]}
    with pytest.raises(ValueError, match="another shape"):
        permute(x, index[:2])
    with pytest.raises(TypeError, match="scale is 'big'"):
        permute(x, index, scale="big")
    with pytest.raises(TypeError, match="was given size"):
        permute(x, index, size=1)
    with pytest.raises(TypeError, match="has the parameter rate=1"):
        kernel.op(forward=print, backward=print)(lambda x, rate=1: x)


def test_a_signature_converts_scalars_and_checks_arrays():
    @cuda.jit("int32(float32)", device=True)
    def whole(x):
        return x * 2

    @cuda.jit(["void(float32[:], float32)", "void(float64[:], int32)"])
    def store(out, x):
        out[0], out[1] = x, whole(1.75)

    for dtype, expected in (np.float32, [2.5, 3]), (np.float64, [2, 3]):
        run(store, 1, 1, out := np.zeros(2, dtype), 2.5)
        assert out.tolist() == expected
    with pytest.raises(TypeError, match="int64 of 1 axes"):
        store[1, 1](np.zeros(2, np.int64), 1)


def test_the_fields_of_a_record_are_attributes():
    @cuda.jit
    def grow(cells):
        cell = cells[cuda.grid(1)]
        cell.size *= cell["rate"]
        cell.history[1] = cells.rate[0]

    kind = np.dtype([("size", "f4"), ("rate", "f4"), ("history", "f4", 2)], align=True)
    run(grow, 1, 2, cells := np.array([(8, 0.5, (0, 0)), (4, 3, (0, 0))], kind))
    assert cells["size"].tolist() == [4, 12] and cells["history"].tolist() == [[0, 0.5]] * 2


def test_a_helper_under_njit_takes_arrays():
    @numba.njit
    def add_first(row, j):
        row[j] += row[0]

    @cuda.jit
    def add(x):
        add_first(x[cuda.grid(1)], 1)

    run(add, 1, 2, x := np.array([[1.0, 2], [3, 4]]))
    assert x.tolist() == [[1, 3], [3, 7]]


def test_a_division_by_zero_goes_on():
    @cuda.jit
    def divide(out):
        for i in range(2):
            mean = 0.0
            mean /= i
            out[i, 0], out[i, 1] = -1 / i, mean

    run(divide, 1, 1, out := np.zeros((2, 2)))
    np.testing.assert_equal(out, [[-math.inf, math.nan], [-1, 0]])

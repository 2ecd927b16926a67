"""The primitives of tensor cores, patches and block groups, in the emulator and on the GPU."""

import numba
import numpy as np
import pytest
from helpers import launched

from numba_rnn._core.dtypes import REAL, numpy_dtype
from numba_rnn._cpu import primitives as cpu
from numba_rnn._cpu.products import add_product, padded
from numba_rnn._cuda.language import Kernel, SharedMemory, cuda, unrolled
from numba_rnn._cuda.language.matrix import KINDS, ldmatrix, mma, multiply_add, pack, per_word, read_rows, to_tf32
from numba_rnn._cuda.language.primitives import (
    clear,
    cp_async,
    cp_async_commit,
    cp_async_wait,
    load,
    load_fresh,
    load_patch,
    rough_tanh,
    signal,
    store,
    store_patch,
    tanh,
    unpack,
    wait_for,
)


def product_kernel(operand):
    kind, per = KINDS[operand], per_word(operand)
    tall_count, wide_count = 8 * per, 6 * per

    def product(left, right, result, rounded):
        """32 rows by 24 columns, in the layout that `matrix` describes."""
        quad, place = cuda.threadIdx.x // 4, cuda.threadIdx.x % 4
        tall, wide = cuda.local.array((2, 4, per), np.float32), cuda.local.array((3, 2, per), np.float32)
        tall_words, wide_words = cuda.local.array(8, np.uint32), cuda.local.array(6, np.uint32)
        sums = cuda.local.array((2, 3, 4), np.float32)
        for i in unrolled(per):
            for word in range(8):
                row = word // 4 * 16 + word % 2 * 8 + quad
                tall[word // 4, word % 4, i] = load(left, (row, (place + word // 2 % 2 * 4) * per + i), True)
            for word in range(6):
                wide[word // 2, word % 2, i] = load(
                    right, ((place + word % 2 * 4) * per + i, word // 2 * 8 + quad), True
                )
        pack(kind, tall_words, tall, tall_count)
        pack(kind, wide_words, wide, wide_count)
        clear(sums, 24)
        for _ in range(2):
            mma(kind, sums, tall_words, wide_words, rows=2, columns=3)
        for i in range(24):
            index = i // 12 * 16 + i // 2 % 2 * 8 + quad, i // 4 % 3 * 8 + 2 * place + i % 2
            store(result, index, sums[i // 12, i // 4 % 3, i % 4], True)
        for word in range(8):
            store(rounded, (cuda.threadIdx.x, word), tall_words[word], True)

    return Kernel(product)


def operands(operand):
    rng, depth = np.random.default_rng(0), 8 * per_word(operand)
    left, right = rng.standard_normal((32, depth), np.float32), rng.standard_normal((depth, 24), np.float32)
    left[0, :4] = 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11  # ties
    return left, right, np.zeros((32, 24), np.float32), np.zeros((32, 8), np.uint32)


@pytest.mark.parametrize("operand", KINDS)
def test_mma_multiplies_rounded_operands(launch, operand):
    left, right, result, _ = launch(product_kernel, operand, *operands(operand))
    left, right = (
        (to_tf32(m) if operand == "tf32" else m.astype(numpy_dtype(operand))).astype(float) for m in (left, right)
    )
    np.testing.assert_allclose(result, 2 * left @ right, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("operand", KINDS)
def test_twin_and_instruction_agree(operand):
    twin, real = (launched(backend, product_kernel, operand, *operands(operand)) for backend in ("emulator", "cuda"))
    assert np.array_equal(twin[3], real[3])
    np.testing.assert_allclose(real[2], twin[2], atol=1e-5)


def patch_kernel(vector):
    def patches(source, loaded, stored):
        lane, values = cuda.threadIdx.x, cuda.local.array((3, 8), np.float64)
        unpack(
            values,
            load_patch(
                source,
                (lane, 2, 0),
                direction=-1,
                rows=lane % 5 - 1,
                columns=lane % 3 * 4,
                height=3,
                width=8,
                vector=vector,
            ),
        )
        store_patch(loaded, (lane, 2, 0), values, direction=-1, rows=3, columns=8, height=3, width=8)
        store_patch(
            stored,
            (lane, 2, 0),
            values,
            direction=-1,
            rows=lane % 5 - 1,
            columns=lane % 3 * 4,
            height=3,
            width=8,
            vector=vector,
        )

    return Kernel(patches)


@pytest.mark.parametrize("vector", [1, 4])
@pytest.mark.parametrize("dtype", REAL)
def test_patches_stop_at_their_edges(launch, dtype, vector):
    source = np.random.default_rng(0).normal(size=(32, 3, 8)).astype(numpy_dtype(dtype))
    _, loaded, stored = launch(patch_kernel, vector, source, np.ones(source.shape), np.ones_like(source))
    lane, row, column = np.indices(source.shape)
    within = (2 - row < lane % 5 - 1) & (column < lane % 3 * 4)
    assert np.array_equal(loaded, np.where(within, source.astype(float), 0))
    assert np.array_equal(stored.astype(float), np.where(within, source.astype(float), 1))


def copying_kernel(transposed):
    shared = SharedMemory(per_warp=False)
    rows = shared.array((32, 4), np.uint32)

    def copying(halves, found):
        lane, words = cuda.threadIdx.x, cuda.local.array(4, np.uint32)
        cp_async(
            halves,
            (0, lane, 0),
            direction=1,
            rows=30 - lane,
            columns=8,
            height=1,
            width=8,
            shared=rows(),
            row=lane,
            column=0,
            rows_apart=1,
        )
        cp_async_commit()
        cp_async_wait(0)
        cuda.syncwarp()
        ldmatrix(words, rows(), (lane, 0), transposed)
        for i in range(4):
            store(found, (i, lane), words[i], True)

    return Kernel(copying, shared)


@pytest.mark.parametrize("transposed", [0, 1])
def test_copied_rows_come_back_as_matrices(launch, transposed):
    halves = np.arange(1, 257, dtype=np.float16).reshape(1, 32, 8)
    _, found = launch(copying_kernel, transposed, halves, np.zeros((4, 32), np.uint32))
    expected = np.where(np.arange(32)[:, None] < 30, halves[0], 0).reshape(4, 8, 8)
    assert np.array_equal(found.view(np.float16).reshape(4, 8, 8), expected.mT if transposed else expected)


def plain_product_kernel(_):
    shared = SharedMemory(per_warp=False)
    square = shared.array((8, 8), np.float32)

    def plain_product(matrix, result):
        left, right = cuda.local.array((2, 4), np.float32), cuda.local.array((3, 4), np.float32)
        sums = cuda.local.array((2, 3), np.float32)
        for i in range(cuda.threadIdx.x, 64, 32):
            square()[i // 8, i % 8] = load(matrix, (i // 8, i % 8), True)
        cuda.syncwarp()
        read_rows(left, square(), first=1, apart=4, depth=4, rows=2, count=4, transposed=0)
        read_rows(right, square(), first=0, apart=2, depth=0, rows=3, count=4, transposed=1)
        clear(sums, 6)
        multiply_add(sums, left, right, rows=2, columns=3, depth=4)
        for i in range(6):
            store(result, (i // 3, i % 3), sums[i // 3, i % 3], cuda.threadIdx.x == 0)

    return Kernel(plain_product, shared)


def test_a_product_within_one_thread(launch):
    matrix = np.arange(64, dtype=np.float32).reshape(8, 8)
    _, result = launch(plain_product_kernel, None, matrix, np.zeros((2, 3), np.float32))
    assert np.array_equal(result, matrix[1::4, 4:] @ matrix[:4, :6:2])


def relay_kernel(_):
    def relay(buffer, counter):
        """The two blocks take turns to add 1, the second block first."""
        values = cuda.local.array(4, np.float32)
        if cuda.threadIdx.x == 0:
            for turn in range(1 - cuda.blockIdx.x, 50, 2):
                wait_for(counter, (0,), turn)
                load_fresh(values, buffer, (0,))
                store(buffer, (0,), values[0] + np.float32(1), True)
                signal(counter, (0,))

    return Kernel(relay, cooperative=True)


def test_blocks_see_what_came_before_a_signal(launch):
    buffer, counter = launch(relay_kernel, None, np.zeros(4, np.float32), np.zeros(1, np.int64), blocks=2)
    assert (buffer[0], counter[0]) == (50, 50)


ANGLES = np.float32([0, np.inf, np.nan, 1e-30, *np.geomspace(1e-4, 100, 124)]) * np.float32([1, -1] * 64)


def tanh_kernel(_):
    def both(x, exact, rough, scale):
        i = cuda.threadIdx.x
        store(exact, (i,), tanh(load(x, (i,), True) * np.float32(scale)), True)
        store(rough, (i,), rough_tanh(load(x, (i,), True)), True)

    return Kernel(both)


def test_tanh_and_a_float_argument(launch):
    _, exact, rough, _ = launch(tanh_kernel, None, ANGLES, 0 * ANGLES[[0] * 128], 0 * ANGLES[[0] * 128], 0.5, warps=4)
    np.testing.assert_allclose(exact, np.tanh(ANGLES.astype(float) / 2), rtol=2 * 2**-23)
    np.testing.assert_allclose(rough, np.tanh(ANGLES.astype(float)), rtol=2**-11)


def test_cpu_tanh():
    found = numba.njit(lambda x: [cpu.tanh(each) for each in x])(ANGLES)
    np.testing.assert_allclose(found, np.tanh(ANGLES.astype(float)), rtol=4 * 2**-23)


@numba.njit
def add_transposed_product(target, left, right, columns):
    add_product(target, left.T, right, 6, columns, 5)


@pytest.mark.parametrize("columns", [19, 63, 64, 65, 147])
def test_cpu_product(columns):
    rng, width = np.random.default_rng(0), padded(columns, "float32")
    target, left, right = (rng.standard_normal(shape, np.float32) for shape in [(7, width), (5, 7), (5, width)])
    expected = target + np.vstack([left.T[:6] @ right, np.zeros(width)])
    add_transposed_product(target, left, right, columns)
    np.testing.assert_allclose(target, expected, atol=1e-5)

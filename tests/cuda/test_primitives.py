"""Each primitive alone, in the emulator and on the GPU against the same expectation, and the CPU's."""

import numba
import numpy as np
import pytest

from numba_rnn._algorithms.sums import groups_kernel
from numba_rnn._bench.accuracy import random_like
from numba_rnn._core.dtypes import COMPLEX, REAL, numpy_dtype
from numba_rnn._core.sequences import Sequences
from numba_rnn._cpu import primitives as cpu
from numba_rnn._cuda.emulator.device import Emulator, KernelError
from numba_rnn._cuda.language import Kernel, SharedMemory, activations, cuda, primitives
from numba_rnn._cuda.language.primitives import (
    ldexp,
    load,
    load_run,
    prefetch,
    read_vector,
    shuffle,
    split,
    store,
    store_run,
    unpack,
    write_vector,
)
from numba_rnn._cuda.tiles.chunks import Chunk, chunk_by_id
from numba_rnn._cuda.tiles.lanes import max_over_lanes, sum_over_lanes
from numba_rnn._cuda.tiles.strips import SWAP_SHAPE, TILE, Strip, fetch_tile, prefetch_tile, unpack_tile, write_tile

WORKING = ("float32", "float64", *COMPLEX)


def random(shape, dtype):
    return random_like(np.empty(shape, numpy_dtype(dtype)), np.random.default_rng(0))


def copy_kernel(_):
    def copy(source, target, readable, writable):
        i = cuda.threadIdx.x
        prefetch(source, (i,), i < readable)
        store(target, (i,), load(source, (i,), i < readable), i < writable)

    return Kernel(copy)


@pytest.mark.parametrize("dtype", REAL + COMPLEX)
def test_load_widens_and_skips(launch, dtype):
    source = random(20, dtype)
    _, target, *_ = launch(copy_kernel, None, source, np.full(32, 7, np.complex128), 20, 30)
    assert target.tolist() == [*source.astype(np.complex128), *[0] * 10, 7, 7]


@pytest.mark.parametrize("dtype", REAL)
def test_store_rounds_to_nearest_even_and_takes_the_real_part(launch, dtype):
    source = random(32, "complex64")
    source[:8] = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, np.inf, np.nan, 3.4e38, 1e-7]
    _, target, *_ = launch(copy_kernel, None, source, np.zeros(32, numpy_dtype(dtype)), 32, 32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(target.astype(float), source.real.astype(target.dtype).astype(float))


def test_none_reads_as_zero_and_ignores_writes(launch):
    assert not launch(copy_kernel, None, None, np.ones(32, np.float32), 32, 32)[1].any()
    assert launch(copy_kernel, None, np.ones(32, np.float32), None, 32, 32)[0].all()


def run_kernel(scalar):
    scalar = np.dtype(scalar).type

    def runs(source, loaded, stored, direction):
        lane, values = cuda.threadIdx.x, cuda.local.array(4, scalar)
        start = 0 if direction == 1 else 3
        unpack(values, load_run(source, (start, lane), axis=0, direction=direction, count=lane % 7 - 1, size=4))
        store_run(loaded, (lane, 0), values, axis=1, count=4, size=4)
        store_run(stored, (start, lane), values, axis=0, direction=direction, count=lane % 7 - 1, size=4)

    return Kernel(runs)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("dtype", REAL + COMPLEX)
def test_runs_stop_at_their_count(launch, dtype, direction):
    source, scalar = random((4, 32), dtype), dtype if dtype in WORKING else "float32"
    _, loaded, stored, _ = launch(run_kernel, scalar, source, np.ones((32, 4), scalar), np.ones_like(source), direction)
    within = np.arange(4)[:, None] < np.arange(32) % 7 - 1
    assert np.array_equal(loaded.T, np.where(within, source[::direction].astype(scalar), 0))
    assert np.array_equal(stored.astype(scalar), np.where(within[::direction], source.astype(scalar), 1))


def wide_kernel(width):
    held = 3 * width

    def vectors(source, loaded, stored):
        lane, values = cuda.threadIdx.x, cuda.local.array(held, np.float32)
        unpack(values, load_run(source, (4, lane * width), axis=0, direction=-2, count=lane % 5, size=3, width=width))
        store_run(loaded, (lane, 0), values, axis=1, count=held, size=held)
        store_run(stored, (4, lane * width), values, axis=0, direction=-2, count=lane % 5, size=3, width=width)

    return Kernel(vectors)


@pytest.mark.parametrize(
    ("dtype", "width"), [("float16", 2), ("float16", 8), ("bfloat16", 4), ("float32", 4), ("float64", 2)]
)
def test_vectors_in_global_memory(launch, dtype, width):
    source = random((5, 32 * width), "float32").astype(numpy_dtype(dtype))
    _, loaded, stored = launch(wide_kernel, width, source, np.ones((32, 3 * width)), np.ones_like(source))
    within = np.arange(3)[:, None] < np.arange(32).repeat(width) % 5
    expected = np.where(within, source[::-2].astype(float), 0)
    assert np.array_equal(loaded.reshape(32, 3, width).swapaxes(0, 1).reshape(3, -1), expected)
    assert np.array_equal(stored[::-2].astype(float), np.where(within, expected, 1)) and (stored[1::2] == 1).all()


def test_the_emulator_refuses_a_misaligned_vector():
    source = random((5, 129), "float32")
    with pytest.raises(KernelError, match="not adjacent and aligned"):
        Emulator().launch(wide_kernel, 4, 1, 1, source, np.ones((32, 12)), source.copy())


def exponent_kernel(_):
    def take_apart(source, shifts, mantissas, exponents, shifted):
        i = (cuda.threadIdx.x,)
        mantissa, exponent = split(load(source, i, True))
        store(mantissas, i, mantissa, True)
        store(exponents, i, exponent, True)
        store(shifted, i, ldexp(load(source, i, True), load(shifts, i, True)), True)

    return Kernel(take_apart)


@pytest.mark.parametrize("dtype", WORKING)
def test_split_and_ldexp(launch, dtype):
    source, limits = random(32, dtype), np.finfo(dtype)
    source[:8] = [0, 0, np.inf, np.inf, np.nan, limits.max, limits.smallest_subnormal, limits.tiny]
    shifts = np.array(
        [1e20, -5, -1e20, 3, 1, 2 - 2 * limits.maxexp, 2 * limits.maxexp, 1e9, *range(-96, 96, 8)], limits.dtype
    )
    *_, mantissas, exponents, shifted = launch(
        exponent_kernel, None, source, shifts, np.zeros_like(source), 0 * shifts, np.zeros_like(source)
    )
    sizes = np.maximum(abs(mantissas.real), abs(mantissas.imag))[7:]
    assert ((sizes >= 1) & (sizes < 2)).all()
    with np.errstate(over="ignore"):
        for part in (np.real, np.imag):
            np.testing.assert_array_equal(np.ldexp(part(mantissas), exponents.astype(int)), part(source))
            np.testing.assert_array_equal(part(shifted), np.ldexp(part(source), shifts.clip(-9999, 9999).astype(int)))


def vector_kernel(scalar):
    scalar, shared = np.dtype(scalar).type, SharedMemory()
    shared.array((3,), np.float32)  # so that the next one needs aligning
    rows = shared.array((32, 12), scalar)

    def swap_with_other_warp(source, target):
        thread, values = cuda.threadIdx.x, cuda.local.array(8, scalar)
        unpack(values, load_run(source, (thread, 0), axis=1, count=8, size=8))
        write_vector(rows(thread >> 5), (thread & 31, 4), 8, values)
        cuda.syncthreads()
        read_vector(values, rows(1 - (thread >> 5)), (thread & 31, 4), 8)
        store_run(target, (thread, 0), values, axis=1, count=8, size=8)

    return Kernel(swap_with_other_warp, shared, max_warps=2)


@pytest.mark.parametrize("dtype", WORKING)
def test_vectors_through_shared_memory(launch, dtype):
    source = random((64, 8), dtype)
    assert np.array_equal(launch(vector_kernel, dtype, source, 0 * source, warps=2)[1], np.roll(source, 32, 0))


def shuffle_kernel(_):
    def rotate(source, target):
        thread = cuda.threadIdx.x
        store(target, (thread,), shuffle(load(source, (thread,), True), thread + 5), True)

    return Kernel(rotate)


@pytest.mark.parametrize("dtype", WORKING)
def test_shuffle_wraps_within_each_warp(launch, dtype):
    source = random(64, dtype)
    _, target = launch(shuffle_kernel, None, source, 0 * source, warps=2)
    assert np.array_equal(target.reshape(2, 32), np.roll(source.reshape(2, 32), -5, 1))


def lanes_kernel(levels):
    def reduce(source, sums, maxima):
        value = source[cuda.threadIdx.x]
        sums[cuda.threadIdx.x], maxima[cuda.threadIdx.x] = sum_over_lanes(value, levels), max_over_lanes(value, levels)

    return Kernel(reduce)


@pytest.mark.parametrize("levels", [0, 2, 5])
def test_every_lane_gets_its_group_s_sum_and_maximum(launch, levels):
    source = np.random.default_rng(0).integers(-99, 99, 64).astype(np.float32)
    _, sums, maxima = launch(lanes_kernel, levels, source, 0 * source, 0 * source, warps=2)
    groups = source.reshape(-1, 2**levels)
    assert np.array_equal(sums, groups.sum(1).repeat(2**levels))
    assert np.array_equal(maxima, groups.max(1).repeat(2**levels))


def test_a_sum_of_many_like_terms_keeps_its_digits(launch):
    parts = np.broadcast_to(np.linspace(1, 2, 32, dtype=np.float32)[:, None], (1, 1, 1, 32, 4229)).copy()
    totals, _ = launch(groups_kernel, "float32", 0 * parts[..., 0], parts)
    np.testing.assert_allclose(totals, parts.sum(-1, float), rtol=3e-6)  # in a row, they are off by 6e-5


def map_kernel(name):
    function = getattr(primitives, name, None) or getattr(activations, name)

    def apply(source, target):
        i = cuda.blockIdx.x * 32 + cuda.threadIdx.x
        store(target, (i,), function(load(source, (i,), True)), True)

    return Kernel(apply)


WIDE = np.linspace(-20, 20, 1024)
# Name: inputs, the exact function, and the relative error allowed in epsilons. Scaling x costs |x| of them.
FUNCTIONS = {
    "exp2": (WIDE * 6, np.exp2, 2),
    "exp": (WIDE, np.exp, 22),
    "log1p_unit": (np.concatenate([np.linspace(0, 1, 960), np.logspace(-30, 0, 64)]), np.log1p, 2),
    "log": (np.logspace(1, 100, 1024, base=2), np.log, 3),
    "reciprocal": (WIDE, np.reciprocal, 1),
    "sigmoid": (WIDE, lambda x: 1 / (1 + np.exp(-x)), 24),
    "softplus": (WIDE, lambda x: np.logaddexp(x, 0), 24),
    "conjugate": (WIDE, np.conj, 0),
}


def assert_accurate(name, inputs, outputs, epsilons=None):
    _, exact, allowed = FUNCTIONS[name]
    expected = exact(inputs.astype(np.result_type(inputs, np.float64)))
    np.testing.assert_allclose(outputs, expected, rtol=(epsilons or allowed) * np.finfo(inputs.dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_real_function(launch, name, dtype):
    source = FUNCTIONS[name][0].astype(dtype)
    assert_accurate(name, *launch(map_kernel, name, source, 0 * source, blocks=32))


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("name", ["exp2", "conjugate"])
def test_complex_function(launch, name, dtype):
    source = random(1024, dtype)
    assert_accurate(name, *launch(map_kernel, name, source, 0 * source, blocks=32), epsilons=8)


def on_cpu(name, source):
    function, target = getattr(cpu, name), np.empty_like(source)

    @numba.njit
    def apply(source, target):
        for i in range(len(source)):
            target[i] = function(source[i])

    apply(source, target)
    return target


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp2", "log1p_unit", "sigmoid", "softplus"])
def test_cpu_function(name, dtype):
    source = FUNCTIONS[name][0].astype(dtype)
    assert_accurate(name, source, on_cpu(name, source))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cpu_log1p(dtype):
    source = np.array([0, np.nan, *np.logspace(-30, 12, 999), *np.linspace(0, 9, 999)], dtype)
    np.testing.assert_allclose(on_cpu("log1p", source), np.log1p(source.astype(float)), rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("exp2", [0, 0, 1, np.inf, np.inf]), ("sigmoid", [0, 0, 0.5, 1, 1]), ("softplus", [0, 0, np.log(2), 300, np.inf])],
)
def test_functions_at_their_limits(launch, name, expected):
    source = np.resize(np.float32([-np.inf, -300, 0, 300, np.inf, np.nan]), 32)
    for target in (launch(map_kernel, name, source, np.zeros_like(source))[1], on_cpu(name, source)):
        np.testing.assert_allclose(target[:6], [*expected, np.nan], rtol=2e-7)


def tile_kernel(time_last):
    shared = SharedMemory()
    swap = shared.array(SWAP_SHAPE, np.float32)

    def move(source, seen, target, origin, direction):
        lane, values = cuda.threadIdx.x, cuda.local.array(TILE, np.float32)
        strip = Strip(Chunk(0, 0, 21, 1, origin, direction), 2 + lane, 21)
        for step in range(0, 32, TILE):
            prefetch_tile(source, strip, step - TILE, time_last)
            unpack_tile(values, fetch_tile(source, strip, step, time_last), time_last, swap(0))
            store_run(seen, (step, lane), values, axis=0, count=TILE, size=TILE)
            write_tile(target, strip, step, values, time_last, swap(0))

    return Kernel(move, shared, max_warps=1)


@pytest.mark.parametrize("time_last", [False, True])
@pytest.mark.parametrize(("origin", "direction"), [(3, 1), (23, -1)])
def test_tiles_cover_their_strip_and_no_more(launch, time_last, origin, direction):
    source = random((2, 25, 22), "float32")
    _, seen, target, *_ = launch(
        tile_kernel, time_last, source, np.ones((32, 32), np.float32), 0 * source, origin, direction
    )
    assert np.array_equal(seen, np.pad(source[1, 3:24, 2:21][::direction], ((0, 11), (0, 13))))
    assert np.array_equal(target, np.pad(source[1:, 3:24, 2:21], ((1, 0), (3, 1), (2, 1))))


def chunk_kernel(_):
    def list_chunks(seqs, time, cu_seqlens, lengths, reverse, found):
        chunk = chunk_by_id(Sequences(seqs, time, cu_seqlens, lengths, reverse), cuda.blockIdx.x, 4)
        for i in range(chunk.steps):
            index = (chunk.row, chunk.origin + chunk.direction * i)
            store(found, index, 100 * chunk.sequence + chunk.first_step + i, cuda.threadIdx.x == 0)

    return Kernel(list_chunks)


@pytest.mark.parametrize(
    ("sequences", "expected"),
    [
        (Sequences(2, 5, None, None), [[0, 1, 2, 3, 4], [100, 101, 102, 103, 104]]),
        (Sequences(2, 5, None, np.int32([0, 3]), True), [[-1] * 5, [102, 101, 100, -1, -1]]),
        (Sequences(4, 9, np.int64([0, 3, 3, 8, 9]), None), [[0, 1, 2, 200, 201, 202, 203, 204, 300]]),
        (Sequences(2, 6, np.int32([0, 5, 6]), None, True), [[4, 3, 2, 1, 0, 100]]),
    ],
)
def test_slots_hold_every_step(launch, sequences, expected):
    found = np.full(np.shape(expected), -1, np.float32)
    assert launch(chunk_kernel, None, *sequences, found, blocks=sequences.chunks(4))[-1].tolist() == expected

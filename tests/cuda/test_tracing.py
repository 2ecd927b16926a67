"""The emulator's tracing mode."""

import numpy as np
import pytest
from helpers import RNN, SCAN, SLOTS, assert_passes

from numba_rnn._bench.accuracy import compare
from numba_rnn._cuda.emulator.device import Emulator
from numba_rnn._cuda.emulator.tracing import SHARED, Trace
from numba_rnn._cuda.language import Kernel, cuda


def traced(function, *arguments, warps=1):
    trace = Trace()
    Emulator(trace=trace).launch(lambda _: Kernel(function), None, 1, warps, *arguments)
    return trace


@pytest.mark.parametrize(("stride", "start", "sectors"), [(0, 0, 1), (1, 0, 4), (1, 1, 5), (2, 0, 8), (8, 0, 32)])
def test_transactions(stride, start, sectors):
    def gather(x, y):
        for row in range(3):
            y[row, cuda.grid(1)] = x[row][start + stride * cuda.grid(1)]

    trace = traced(gather, np.zeros((3, 256), np.float32), np.zeros((3, 32), np.float32))
    assert (trace.transactions("x"), trace.transactions()) == (3 * sectors, 3 * sectors + 12)
    assert [(a.offset, a.writes) for a in trace.accesses if a.thread == 2][:2] == [
        (4 * (start + 2 * stride), False),
        (8, True),
    ]


@pytest.mark.parametrize(
    ("stride", "dtype", "extra"), [(1, "f4", 0), (2, "f4", 1), (32, "f4", 31), (33, "f4", 0), (1, "f8", 0)]
)
def test_bank_conflicts(stride, dtype, extra):
    def scatter():
        cuda.shared.array(33 * 32, dtype)[stride * cuda.threadIdx.x] = 1

    assert traced(scatter).bank_conflicts() == extra


@pytest.mark.parametrize(
    ("barrier", "reader", "races"),
    [(None, 40, True), (None, 5, True), ("syncwarp", 40, True), ("syncwarp", 5, False), ("syncthreads", 40, False)],
)
def test_a_race_names_its_two_threads(barrier, reader, races):
    def hand_over():
        unused, box = cuda.shared.array(4, np.float32), cuda.shared.array(4, np.float32)
        if cuda.threadIdx.x == 3:
            box[1] = 1
        if barrier:
            getattr(cuda, barrier)()
        if cuda.threadIdx.x == reader:
            unused[1] = box[1]

    first = hand_over.__code__.co_firstlineno
    both = f"thread 3 writes it in line {first + 3}, and thread {reader} reads it in line {first + 7}"
    message = f"Byte 20 of block 0's shared memory: {both}, with no barrier between them"
    assert list(map(str, traced(hand_over, warps=2).races())) == [message] * races


def test_numba_s_own_shuffles(launch):
    def shuffles(y):
        lane = cuda.threadIdx.x
        y[0, lane], y[1, lane] = cuda.shfl_up_sync(0xFFFFFFFF, lane, 3), cuda.shfl_xor_sync(0xFFFFFFFF, lane, 5)
        y[2, lane] = cuda.shfl_sync(0xFFFFFFFF, lane, 7)

    [y], lanes = launch(lambda _: Kernel(shuffles), None, np.zeros((3, 32), np.int32)), np.arange(32)
    assert np.array_equal(y, [np.where(lanes < 3, lanes, lanes - 3), lanes ^ 5, [7] * 32])


@pytest.mark.parametrize(("entry", "shape"), [(SCAN, (1, 9, 3, 4)), (RNN, (1, 3, 1, 33)), (SLOTS, (1, 1, 1, 8, 8))])
def test_shipped_kernels_trace_without_races(card, entry, shape):
    trace = Trace()
    card(trace=trace)
    assert_passes(compare(entry, entry.arguments(*shape), "emulator"))
    assert trace.requests(SHARED) and trace.transactions() and list(map(str, trace.races())) == []

"""The emulator reports what a GPU would get wrong silently."""

import numpy as np
import pytest

from numba_rnn._cuda.emulator.device import Emulator
from numba_rnn._cuda.language import Kernel, SharedMemory, cuda, device_function
from numba_rnn._cuda.language.emulated import KernelError
from numba_rnn._cuda.language.primitives import load, read_vector, shuffle, store, wait_for
from numba_rnn._cuda.language.warpgroups import barrier_arrive, barrier_sync

SHARED = SharedMemory()
ROW = SHARED.array((32,), np.float32)


def launch(function, *arguments, blocks=1, warps=2, device=None):
    (device or Emulator()).launch(lambda _: Kernel(function, SHARED), None, blocks, warps, *arguments)


@pytest.mark.parametrize(("shift", "message"), [(1, r"thread 63: index \(64,\)"), (-1, r"thread 0: index \(-1,\)")])
def test_index_out_of_bounds(shift, message):
    def stray(x):
        load(x, (cuda.threadIdx.x + shift,), True)

    with pytest.raises(KernelError, match=rf"stray, block 0, {message} is out of bounds for shape \(64,\)"):
        launch(stray, np.zeros(64))


@pytest.mark.parametrize(
    ("access", "message"),
    [
        (lambda: ROW(0)[cuda.threadIdx.x], r"thread 32: index \(32,\) is out of bounds"),
        (lambda: ROW(2), "warp 2 is out of bounds"),
        (lambda: cuda.local.array(4, np.float32)[4], "out of bounds"),
        (lambda: read_vector(np.empty(4), ROW(0), (2,), 4), "not aligned to 16 bytes"),
        (lambda: read_vector(np.empty(8), ROW(0), (28,), 8), "out of bounds"),
    ],
)
def test_bad_access_on_chip(access, message):
    with pytest.raises(KernelError, match=message):
        launch(access)


def test_barrier_that_some_threads_skip():
    def early_exit():
        if cuda.threadIdx.x < 32:
            cuda.syncthreads()

    with pytest.raises(KernelError, match=r"thread 0 waits at syncthreads in early_exit .* thread 32 has returned"):
        launch(early_exit)


def test_threads_at_different_barriers():
    @device_function
    def wait():
        cuda.syncthreads()

    def split():
        if cuda.threadIdx.x % 2:
            wait()
        else:
            wait()

    with pytest.raises(KernelError, match=r"not all threads reach a barrier: thread 0 waits .* thread 1 waits"):
        launch(split)


def test_shuffle_that_some_lanes_skip():
    def partial():
        if cuda.threadIdx.x != 37:
            shuffle(np.float32(1), 0)

    with pytest.raises(KernelError, match=r"thread 32 waits at shuffle .* thread 37 has returned"):
        launch(partial)


@pytest.mark.parametrize("synchronised", [True, False])
@pytest.mark.parametrize("writer", [0, 1])
def test_missing_barrier_shows_as_nan(synchronised, writer):
    def pass_on(y):
        warp, lane = cuda.threadIdx.x >> 5, cuda.threadIdx.x & 31
        if warp == writer:
            ROW(0)[lane] = 1
        if synchronised:
            cuda.syncthreads()
        store(y, (cuda.blockIdx.x, lane), ROW(0)[lane], warp != writer)

    y = np.zeros((2, 32), np.float32)
    launch(pass_on, y, blocks=2)
    assert (y == 1).all() if synchronised else np.isnan(y).any()


@pytest.mark.parametrize(
    ("cooperative", "blocks", "message"),
    [(True, 2, "block 0 waits for ever"), (False, 2, "not a cooperative kernel"), (True, 3, "needs 3 blocks resident")],
)
def test_blocks_that_would_hang(cooperative, blocks, message):
    kernel = Kernel(lambda counter: wait_for(counter, (0,), 1), cooperative=cooperative)
    with pytest.raises(KernelError, match=message):
        Emulator().launch(lambda _: kernel, None, blocks, 1, np.zeros(1, np.int64))


def test_launch_beyond_the_card():
    with pytest.raises(KernelError, match="takes 1 to 8 warps a block, not 9"):
        launch(lambda: None, warps=9)
    with pytest.raises(KernelError, match="needs 256 bytes of shared memory, but the card has 200"):
        launch(lambda: None, device=Emulator(shared_bytes=200))


def relay(x, says_ready, waits_until_done):
    """The first warp hands the second three values, one at a time, through one place."""
    for turn in range(3):
        if cuda.threadIdx.x < 32:
            if turn and waits_until_done:
                barrier_sync(2, 64)
            ROW(0)[cuda.threadIdx.x] = turn
            if says_ready:
                barrier_arrive(1, 64)
        else:
            barrier_sync(1, 64)
            x[cuda.blockIdx.x, turn] = ROW(0)[0]
            if turn < 2 and waits_until_done:
                barrier_arrive(2, 64)


def test_warps_with_roles_meet_at_named_barriers():
    launch(relay, x := np.zeros((2, 3)), True, True, blocks=2)
    assert x.tolist() == [[0, 1, 2]] * 2
    with pytest.raises(KernelError, match="comes to barrier 1 again"):
        launch(relay, x, True, False)
    with pytest.raises(KernelError, match="never open"):
        launch(relay, x, False, True)

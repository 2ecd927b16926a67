"""Hopper's product by a *warpgroup* of four warps, on compute capability 9.0 alone. See `warpgroup_lowering`.

It reads its operands straight from shared memory. A tile there is 64 rows of 64 halves, aligned to `TILE_ALIGNMENT`,
and *swizzled* against bank conflicts: the 16 bytes that belong at place p of row r lie at place `p ^ r % 8`.
The accumulator, and a left operand in registers, are laid out as for `mma`, with 16 rows in each warp.
"""

import numpy as np

from . import WARP, Array, Constant, Index, emulation, primitive
from .matrix import QUAD, QUADS, numbers_in

SIDE = 64
TILE_ALIGNMENT = 1024
MOST_WIDTH = 4  # tiles of one product
_ROWS = np.arange(SIDE)[:, None]
_SWIZZLED = _ROWS, np.arange(SIDE // 2) ^ _ROWS % 8 * 4


@primitive
def wgmma(
    kind: Constant, accumulator: Array, left: Array, right: Array,
    transpose_left: Constant = 0, transpose_right: Constant = 0, adds: Constant = 1, width: Constant = 1,
) -> None:  # fmt: skip
    """Starts adding the product of two tiles to `accumulator`, or to 0 unless it `adds`. A whole warpgroup calls it.

    Until `wgmma_wait`, the tiles must stay as they are, and only more products may use the accumulator.

    `left` is a tile, or a local array of 16 words: this lane's four fragments. `right` is a tile. A *wide* product
    takes `width` adjacent tiles from that one on, and has an accumulator for each.
    """
    thread = emulation.thread
    offers = thread.meet("wgmma", left.copy() if left.ndim == 1 else None)
    if len(offers) == WARP:  # the first lane to go on computes for all
        if left.ndim == 1:
            fragments = numbers_in(kind, np.array(offers)).reshape(QUADS, QUAD, QUADS, 2, 2)
            rows = fragments.transpose(3, 0, 2, 1, 4).reshape(16, SIDE)
        else:
            rows = _matrix(kind, tile_values(left), transpose_left)[thread.index // WARP % 4 * 16 :][:16]
        products = np.array([rows @ _matrix(kind, tile_values(right, i), transpose_right) for i in range(width)])
        by_lane = products.reshape(width, 2, QUADS, QUADS, QUAD, 2).transpose(2, 4, 0, 3, 1, 5)
        offers.append(by_lane.reshape(WARP, width, QUADS, 4))
    thread.started += 1
    for sums, product in zip(accumulator.reshape(width, QUADS, 4), offers[WARP][thread.lane], strict=True):
        before = thread.products.get(sums.ctypes.data, (sums,))[0] if adds else 0
        thread.products[sums.ctypes.data] = before + product, thread.started
        sums[...] = np.nan


@primitive
def wgmma_wait(accumulator: Array, pending: Constant = 0) -> None:
    """Waits for all products but the last `pending` that were started. Each accumulator needs a call of its own."""
    thread = emulation.thread
    if accumulator.ctypes.data in thread.products:
        accumulator[...], number = thread.products.pop(accumulator.ctypes.data)
        if number > thread.started - pending:
            raise IndexError("it uses an accumulator whose product it has not waited for")


@primitive
def barrier_arrive(barrier: int, threads: int) -> None:
    """Counts this warp at a *named barrier*, 1 to 15, which opens when that many `threads` have come. It goes on."""
    emulation.thread.arrive(barrier, threads)


@primitive
def barrier_sync(barrier: int, threads: int) -> None:
    """As `barrier_arrive`, but it waits until the barrier opens, and then sees what the others wrote before it."""
    emulation.thread.meet("wait", emulation.thread.arrive(barrier, threads))


@primitive
def set_registers(count: Constant, more: Constant) -> None:
    """Gives each thread of this warpgroup `count` registers: `more` than at the launch, or fewer."""


@primitive
def stmatrix(shared: Array, index: Index, words: Array, transposed: Constant = 0) -> None:
    """The reverse of `ldmatrix`, which Hopper has too."""
    lane = emulation.thread.lane
    offers = emulation.thread.meet("stmatrix", words[:4].copy())
    if len(offers) == WARP:
        halves = np.array(offers).T.copy().view(np.uint16).reshape(4, 8, 8)
        offers.append((halves.mT if transposed else halves).copy().view(np.uint32).reshape(WARP, 4))
    shared.vector(index, 4, True)[:] = offers[WARP][lane]


@primitive
def wgmma_fence() -> None:
    """Comes between a thread's writes to a tile and the barrier after which `wgmma` or TMA uses it."""


def tile_values(tile: Array, later: int = 0) -> np.ndarray:
    """The memory of a tile, or of the one so many tiles after it."""
    block, values = emulation.thread.block, tile.values
    offset = block.offset_of(values) + later * values.nbytes
    if offset % TILE_ALIGNMENT:
        raise IndexError(f"a tile of wgmma is not aligned to {TILE_ALIGNMENT} bytes")
    return block.like_at(values, offset)


def swizzled_words(words: np.ndarray) -> np.ndarray:
    """Doing it twice undoes it."""
    return words[_SWIZZLED]


def _matrix(kind: int, tile: np.ndarray, transposed: int) -> np.ndarray:
    matrix = numbers_in(kind, swizzled_words(tile))
    return matrix.T if transposed else matrix

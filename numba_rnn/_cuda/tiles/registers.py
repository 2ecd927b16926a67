"""Moves between accumulators and tiles in shared memory, and products whose left operand is an accumulator.

`staging` is a tile of which a warp uses only its own 16 rows, so that it needs no barrier.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32, uint32

from ..language import Array, cuda, device_function, unrolled
from ..language.matrix import KINDS, QUAD, QUADS, ldmatrix, movmatrix, pack, per_word, widen
from ..language.primitives import cp_async_commit, cp_async_wait, read_vector, store_patch, store_words, write_vector
from ..language.tma import tma_store, tma_wait
from ..language.warpgroups import MOST_WIDTH, stmatrix, wgmma, wgmma_fence, wgmma_wait
from .accumulators import (
    FRAGMENT,
    TILE,
    WARP_ROWS,
    GlobalTile,
    columns_from,
    fragment_column,
    fragment_row,
    index_in,
    zero,
)
from .group import is_leader, sync_block, sync_own_group, warp_in_group
from .indices import lane_id
from .operands import VECTOR, TileType, add_rest_of_tf32, quarters, slice_multiplier, tiles_of, word_at

WORDS = 16  # that hold a fragment of halves


class Wide(NamedTuple):
    """One product with several adjacent tiles, each with its own accumulator. Both run until `finish_mma`."""

    start: Callable[..., None]  # (accumulators, left accumulator, first tile)
    refine: Callable[..., None]  # (accumulators, left accumulator, first tile, staging)


class Registers(NamedTuple):
    read: Callable[..., None]  # (accumulator, tile, transposed=False)
    write: Callable[..., None]  # (tile, accumulator, transposed=False)
    write_piece: Callable[..., None]  # (tile, row, column, 8 values): a thread's own, and no accumulator
    read_piece: Callable[..., None]  # (8 values, tile, row, column)
    mma: Callable[..., None]  # (accumulator, left accumulator, right tile, staging, transpose_right=False)
    start_mma: Callable[..., None]  # the same, which Hopper runs beside the code up to `finish_mma`
    start_first_mma: Callable[..., None]  # the same, which takes the accumulator for 0
    finish_mma: Callable[..., None]  # (accumulator)
    finishing: Callable[[int], Callable[..., None]]  # gives a `finish_mma` that lets so many later products run on
    widening: Callable[[int], Wide | None]  # for so many tiles, where the card has such products
    refine: Callable[..., None]  # as `mma`, but it adds what that loses by rounding; not for true float32
    rest_of: Callable[..., None]  # (rest, accumulator): what rounding to a half loses
    save: Callable[..., None]  # (global tile, tile), of which each warp copies its own rows
    store: Callable[..., None]  # (global tile, accumulator, staging, transposed=False)
    send: Callable[..., None]  # as `save`, after `barrier`. The copy may run on beside the code.
    send_to_add: Callable[..., None]  # by TMA alone, to what the group sent there two or more sends before
    finish_sending: Callable[[], None]  # after it the group may fetch into those tiles, and after `sync` write to them
    finishing_sends: Callable[[int], Callable[[], None]]  # gives one that lets so many later copies run on
    sync: Callable[[], None]  # a barrier of the group
    barrier: Callable[[], None]  # after which products may read what was written before it
    wait: Callable[[], None]  # that barrier, after all of the group's copies have arrived


@functools.cache
def registers_of(tile_type: TileType) -> Registers:
    halves = per_word(tile_type.operand) == 2
    read, write, write_piece, read_piece, start_mma = (_of_halves if halves else _of_singles)(tile_type)
    vector, tile_product = tile_type.vector, tiles_of(tile_type).mma
    sync = sync_own_group if tile_type.roles else sync_block
    warpgroup, kind = tile_type.warpgroup, KINDS.get(tile_type.operand, 0)

    @functools.cache
    def finishing(pending: int) -> Callable[..., None]:
        @device_function
        def finish_mma(accumulator: Array) -> None:
            if warpgroup:
                wgmma_wait(accumulator, pending)

        return finish_mma

    finish_mma = finishing(0)

    @functools.cache
    def widening(width: int) -> Wide | None:
        @device_function
        def start(accumulators: Array, left: Array, first_tile: Array) -> None:
            words = cuda.local.array(WORDS, uint32)
            pack(kind, words, left, 32)
            wgmma(kind, accumulators, words, first_tile, width=width)

        @device_function
        def start_refining(accumulators: Array, left: Array, first_tile: Array, staging: Array) -> None:
            stage_rest(staging, left)
            wgmma(kind, accumulators, staging, first_tile, width=width)

        return Wide(start, start_refining) if warpgroup and width <= MOST_WIDTH else None

    @device_function
    def product(accumulator: Array, left: Array, right: Array, staging: Array, transpose_right: bool = False) -> None:
        start_mma(accumulator, left, right, staging, transpose_right)
        finish_mma(accumulator)

    @device_function
    def start_from_zero(accumulator: Array, left: Array, right: Array, staging: Array, transpose_right: bool) -> None:
        zero(accumulator)
        start_mma(accumulator, left, right, staging, transpose_right)

    @device_function
    def start_anew(accumulator: Array, left: Array, right: Array, _: Array, transpose_right: bool) -> None:
        """The assembler copies one accumulator's zeros from another's, and then waits for that one's product."""
        words = cuda.local.array(WORDS, uint32)
        pack(kind, words, left, 32)
        if transpose_right:
            wgmma(kind, accumulator, words, right, transpose_right=1, adds=0)
        else:
            wgmma(kind, accumulator, words, right, adds=0)

    @device_function
    def rest_of_halves(rest: Array, accumulator: Array) -> None:
        words = cuda.local.array(WORDS, uint32)
        pack(kind, words, accumulator, 32)
        widen(kind, rest, words, 32)
        for i in unrolled(FRAGMENT[0]):
            for j in unrolled(4):
                rest[i, j] = accumulator[i, j] - rest[i, j]

    @device_function
    def stage_rest(staging: Array, left: Array) -> None:
        """Hopper takes it from shared memory, since registers are scarce there."""
        rest = cuda.local.array(FRAGMENT, float32)
        rest_of_halves(rest, left)
        write(staging, rest, False)
        barrier()

    @device_function
    def refine_halves(accumulator: Array, left: Array, right: Array, staging: Array, transpose_right: bool) -> None:
        if warpgroup:
            stage_rest(staging, left)
            tile_product(accumulator, staging, right, False, transpose_right)
        else:
            rest = cuda.local.array(FRAGMENT, float32)
            rest_of_halves(rest, left)
            product(accumulator, rest, right, staging, transpose_right)

    @device_function
    def refine_tf32(accumulator: Array, left: Array, right: Array, staging: Array, transpose_right: bool) -> None:
        write(staging, left)
        cuda.syncwarp()
        add_rest_of_tf32(accumulator, staging, right, transpose_right)
        cuda.syncwarp()

    @device_function
    def barrier() -> None:
        if warpgroup:
            wgmma_fence()
        sync()

    @device_function
    def wait() -> None:
        cp_async_commit()
        cp_async_wait(0)
        barrier()

    @device_function
    def save_converted(target: GlobalTile, staging: Array, row: int, column: int, down: int, rows: int) -> None:
        values = cuda.local.array((4, VECTOR), float32)
        for i in unrolled(4):
            read_piece(values[i], staging, row + 4 * i, column)
        index, columns = index_in(target, row, column), columns_from(target, column)
        store_patch(target.array, index, values, down, rows, columns, height=4, width=VECTOR, vector=vector)

    @device_function
    def save_words(target: GlobalTile, staging: Array, row: int, column: int, down: int, rows: int) -> None:
        words = cuda.local.array((4, 4), uint32)
        for i in unrolled(4):
            read_vector(words[i], staging, (row + 4 * i, word_at(row + 4 * i, column // 2, warpgroup)), 4)
        store_words(
            target.array, index_in(target, row, column), down, rows, columns_from(target, column), 4, VECTOR, words
        )

    save_rows = save_words if halves and tile_type.aligned else save_converted

    @device_function
    def save(target: GlobalTile, tile: Array) -> None:
        cuda.syncwarp()
        row = warp_in_group() * WARP_ROWS + lane_id() // 8
        rows: Any = int32(target.rows.steps - row + 3) >> 2
        save_rows(target, tile, row, lane_id() % 8 * VECTOR, 4 * target.rows.direction, rows)
        cuda.syncwarp()

    @device_function
    def store(target: GlobalTile, accumulator: Array, staging: Array, transposed: bool = False) -> None:
        """Writes whole rows at a time, in the operands' precision. If `transposed`, all threads must make the call."""
        if transposed:
            sync()
        write(staging, accumulator, transposed)
        if transposed:
            sync()
        save(target, staging)

    @device_function
    def send_by_tma(target: GlobalTile, tile: Array) -> None:
        if is_leader() and target.rows.steps > 0:
            tma_store(target.array, index_in(target, 0, 0), target.rows.steps, tile)

    @device_function
    def send_to_add(target: GlobalTile, tile: Array) -> None:
        if is_leader() and target.rows.steps > 0:
            tma_store(target.array, index_in(target, 0, 0), target.rows.steps, tile, adds=1)

    @functools.cache
    def finishing_sends(pending: int) -> Callable[[], None]:
        @device_function
        def wait_for_tma() -> None:
            tma_wait(pending)

        return wait_for_tma if tile_type.tma else sync

    sending = send_by_tma if tile_type.tma else save, send_to_add, finishing_sends(0), finishing_sends
    start_first = start_anew if warpgroup else start_from_zero
    refine = refine_halves if halves else refine_tf32
    products = product, start_mma, start_first, finish_mma, finishing, widening, refine, rest_of_halves
    return Registers(read, write, write_piece, read_piece, *products, save, store, *sending, sync, barrier, wait)


def _of_halves(tile_type: TileType) -> tuple[Callable[..., None], ...]:
    kind = KINDS[tile_type.operand]
    swizzled, multiply_slice = tile_type.warpgroup, slice_multiplier(kind)

    @device_function
    def read(accumulator: Array, tile: Array, transposed: bool = False) -> None:
        words = cuda.local.array((4, 4), uint32)
        top = warp_in_group() * WARP_ROWS
        for i in unrolled(4):
            if transposed:
                ldmatrix(words[i], tile, quarters(16 * i, top, False, swizzled), transposed=1)
            else:
                ldmatrix(words[i], tile, quarters(top, 16 * i, True, swizzled))
        widen(kind, accumulator, words, 32)

    @device_function
    def write_matrices(tile: Array, accumulator: Array, transposed: bool = False) -> None:
        words = cuda.local.array((4, 4), uint32)
        top = warp_in_group() * WARP_ROWS
        pack(kind, words, accumulator, 32)
        for i in unrolled(4):
            if transposed:
                stmatrix(tile, quarters(16 * i, top, False, swizzled), words[i], transposed=1)
            else:
                stmatrix(tile, quarters(top, 16 * i, True, swizzled), words[i])

    @device_function
    def write_words(tile: Array, accumulator: Array, transposed: bool = False) -> None:
        words = cuda.local.array(WORDS, uint32)
        pack(kind, words, accumulator, 32)
        if transposed:
            movmatrix(words, WORDS)
        quad, place = lane_id() // QUAD, lane_id() % QUAD
        top = warp_in_group() * WARP_ROWS
        for i in unrolled(WORDS):
            down, across = top + i % 2 * QUADS, i // 2 * QUADS
            row, column = (across, down) if transposed else (down, across)
            tile[row + quad, column // 2 + place] = words[i]

    @device_function
    def write_piece(tile: Array, row: int, column: int, values: Array) -> None:
        words = cuda.local.array(4, uint32)
        pack(kind, words, values, VECTOR)
        write_vector(tile, (row, word_at(row, column // 2, swizzled)), 4, words)

    @device_function
    def read_piece(values: Array, tile: Array, row: int, column: int) -> None:
        words = cuda.local.array(4, uint32)
        read_vector(words, tile, (row, word_at(row, column // 2, swizzled)), 4)
        widen(kind, values, words, VECTOR)

    @device_function
    def by_warpgroup(accumulator: Array, left: Array, right: Array, _: Array, transpose_right: bool = False) -> None:
        words = cuda.local.array(WORDS, uint32)
        pack(kind, words, left, 32)
        if transpose_right:
            wgmma(kind, accumulator, words, right, transpose_right=1)
        else:
            wgmma(kind, accumulator, words, right)

    @device_function
    def by_warp(accumulator: Array, left: Array, right: Array, _: Array, transpose_right: bool = False) -> None:
        words = cuda.local.array((4, 4), uint32)
        pack(kind, words, left, 32)
        for depth in unrolled(0, TILE, 16):
            multiply_slice(accumulator, words[depth // 16], right, depth, transpose_right)

    write, product = (write_matrices, by_warpgroup) if tile_type.warpgroup else (write_words, by_warp)
    return read, write, write_piece, read_piece, product


def _of_singles(tile_type: TileType) -> tuple[Callable[..., None], ...]:
    tiles = tiles_of(tile_type)

    @device_function
    def read(accumulator: Array, tile: Array, transposed: bool = False) -> None:
        top, left = fragment_row(0), fragment_column(0, 0)
        for i in unrolled(FRAGMENT[0]):
            for j in unrolled(4):
                row, column = top + j // 2 * QUADS, left + i * QUADS + j % 2
                accumulator[i, j] = tile[column, row] if transposed else tile[row, column]

    @device_function
    def write(tile: Array, accumulator: Array, transposed: bool = False) -> None:
        top, left = fragment_row(0), fragment_column(0, 0)
        for i in unrolled(FRAGMENT[0]):
            for j in unrolled(4):
                row, column = top + j // 2 * QUADS, left + i * QUADS + j % 2
                tile[(column, row) if transposed else (row, column)] = accumulator[i, j]

    @device_function
    def write_piece(tile: Array, row: int, column: int, values: Array) -> None:
        write_vector(tile, (row, column), VECTOR, values)

    @device_function
    def read_piece(values: Array, tile: Array, row: int, column: int) -> None:
        read_vector(values, tile, (row, column), VECTOR)

    @device_function
    def product(accumulator: Array, left: Array, right: Array, staging: Array, transpose_right: bool = False) -> None:
        write(staging, left)
        cuda.syncwarp()
        tiles.mma(accumulator, staging, right, False, transpose_right)
        cuda.syncwarp()

    return read, write, write_piece, read_piece, product

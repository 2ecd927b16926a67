"""Tiles in shared memory, as the operands of products: on tensor cores, where their type allows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import float32, int32, uint32

from ..._core.dtypes import name_of
from ..language import (
    VECTOR_BYTES,
    Array,
    Constant,
    Device,
    SharedArray,
    SharedMemory,
    cuda,
    device_function,
    unrolled,
)
from ..language.matrix import (
    KINDS,
    QUAD,
    QUADS,
    TF32,
    ldmatrix,
    mma,
    multiply_add,
    operand_type,
    pack,
    per_word,
    read_rows,
    split_tf32,
    stored_type,
    to_tf32,
)
from ..language.primitives import cp_async, load_patch, unpack, write_vector
from ..language.views import in_vectors
from ..language.warpgroups import TILE_ALIGNMENT, wgmma, wgmma_wait
from .accumulators import (
    FRAGMENT,
    PITCH,
    TILE,
    WARP_ROWS,
    GlobalTile,
    add_scaled_rows,
    columns_from,
    fragment_column,
    fragment_row,
    index_in,
    zero,
)
from .group import THREADS, thread_in_group, warp_in_group
from .indices import lane_id

VECTOR = 8  # arrays count as aligned if they divide into pieces of this many values


class TileType(NamedTuple):
    operand: str  # see `matrix.operand_type`; not float64
    aligned: bool  # whether every array is, and has the operands' type
    warpgroup: bool = False  # whether products are Hopper's, on swizzled tiles of halves
    far: bool = False  # whether an aligned array's rows may lie 2 GiB apart, which makes their addresses dearer
    roles: bool = False  # whether the block has several groups
    splits: bool = False  # whether products in float32 are three in TF32, of split operands
    vectors: bool = False  # whether arrays of another type than the operands' are aligned
    tma: bool = False  # whether the pipeline and `Registers.send` copy by TMA, which needs steps that run forward
    slices: int = 1  # that a split product takes at once, so that one's loads run beside another's products

    @classmethod
    def of(cls, device: Device, dtype: str, arrays: Sequence[Array], warpgroup: bool = False) -> "TileType":
        """For an op whose output has that type, and the arrays that tiles are read from or written to."""
        operand = operand_type(dtype, "float32", device)
        alike = all(name_of(array.dtype) == stored_type(operand) for array in arrays)
        near = all(abs(array.strides[1]) < 2**31 for array in arrays)  # see `cp_async`
        aligned = alike and near and in_vectors(device, VECTOR, *arrays)
        return cls(operand, aligned, warpgroup and device.capability == (9, 0) and per_word(operand) == 2)

    @classmethod
    def of_states(cls, device: Device, dtype: str, arrays: Sequence[Array], warpgroup: bool = False) -> "TileType":
        """As `of`, where a state is an operand. It may pass float16's range, and TF32 has as many digits."""
        if dtype == "float16":
            return cls("tf32", False, vectors=in_vectors(device, VECTOR, *arrays))
        found = cls.of(device, dtype, arrays, warpgroup)
        # Only the cards for data centres are much faster in TF32 than in float32.
        splits = found.operand == "float32" and device.capability in ((8, 0), (9, 0), (10, 0))
        # On Ampere, a second slice makes the gradients' kernels spill more.
        return found._replace(splits=splits, slices=2 if splits and device.capability == (9, 0) else 1)

    @property
    def vector(self) -> int:
        return VECTOR if self.aligned or self.vectors else 1

    def stages(self, float_pairs: int) -> int:
        """How many pairs of tiles fit the room of this many pairs in float32."""
        return float_pairs * per_word(self.operand)


class Tiles(NamedTuple):
    """The device functions for one type of tile, and the shape and type of its array in shared memory."""

    shape: tuple[int, int]
    dtype: type
    load: Callable[..., None]
    mma: Callable[..., None]
    alignment: int

    def array(self, shared: SharedMemory, *counts: int, over: SharedArray | None = None) -> SharedArray:
        """Room for one tile, or for an array of them."""
        return shared.array((*counts, *self.shape), self.dtype, over, self.alignment)


@functools.cache
def tiles_of(tile_type: TileType) -> Tiles:
    per = per_word(tile_type.operand)
    product = _in_halves if per == 2 else _in_tf32 if tile_type.operand == "tf32" else _in_singles
    product = functools.partial(_in_split_tf32, tile_type.slices) if tile_type.splits else product
    return Tiles(
        shape=(TILE, (TILE if tile_type.warpgroup else PITCH) // per),
        dtype=uint32 if per == 2 else float32,
        load=_loader(tile_type),
        mma=(_by_warpgroup if tile_type.warpgroup else product)(KINDS.get(tile_type.operand, 0)),
        alignment=TILE_ALIGNMENT if tile_type.warpgroup else VECTOR_BYTES,
    )


@device_function
def word_at(row: int, word: int, swizzled: bool) -> int:
    """Where a word of a row of a tile lies."""
    return word ^ (row & 7) << 2 if swizzled else word


@device_function
def quarters(top: int, left: int, down_first: bool, swizzled: bool) -> tuple[int, int]:
    """`ldmatrix` reads the quarters of a square; each lane points at one row of one of them."""
    lane = lane_id()
    row = top + (lane % 16 if down_first else lane // 16 * 8 + lane % 8)
    word = left // 2 + (lane // 16 if down_first else lane // 8 % 2) * 4
    return row, word_at(lane, word, swizzled)


def _loader(tile_type: TileType) -> Callable[..., None]:
    aligned, swizzled, far = tile_type.aligned, tile_type.warpgroup, int(tile_type.far)
    kind = KINDS.get(tile_type.operand, 0)
    per = per_word(tile_type.operand)
    width = 4 * per
    lanes = TILE // width  # that copy one row
    rows_apart = THREADS // lanes
    levels = rows_apart.bit_length() - 1
    height = TILE // rows_apart
    vector = min(tile_type.vector, width)

    @device_function
    def load(target: Array, source: GlobalTile) -> None:
        """Starts a copy to shared memory. It ends with `cp_async_commit`, `cp_async_wait` and a barrier."""
        row = thread_in_group() // lanes
        column = thread_in_group() % lanes * width
        index = index_in(source, row, column)
        down = rows_apart * source.rows.direction
        rows: Any = int32(source.rows.steps - row + rows_apart - 1) >> levels
        columns = columns_from(source, column)
        word = word_at(row, column // per, swizzled)
        if aligned:
            cp_async(source.array, index, down, rows, columns, height, width, target, row, word, rows_apart, far)
        else:
            values = cuda.local.array((height, width), float32)
            words = cuda.local.array(4, uint32)
            patch = load_patch(source.array, index, down, rows, columns, height=height, width=width, vector=vector)
            unpack(values, patch)
            for i in unrolled(height):
                if per == 2:
                    pack(kind, words, values[i], width)
                    write_vector(target, (row + i * rows_apart, word), 4, words)
                else:
                    write_vector(target, (row + i * rows_apart, column), 4, values[i])

    return load


# Each of these gives `accumulator += left @ right`, where either operand may be transposed first.


def _by_warpgroup(kind: Constant) -> Callable[..., None]:
    @device_function
    def product(
        accumulator: Array, left: Array, right: Array, transpose_left: bool = False, transpose_right: bool = False
    ) -> None:
        if transpose_left and transpose_right:
            wgmma(kind, accumulator, left, right, transpose_left=1, transpose_right=1)
        elif transpose_left:
            wgmma(kind, accumulator, left, right, transpose_left=1)
        elif transpose_right:
            wgmma(kind, accumulator, left, right, transpose_right=1)
        else:
            wgmma(kind, accumulator, left, right)
        wgmma_wait(accumulator)

    return product


@functools.cache
def slice_multiplier(kind: Constant) -> Callable[..., None]:
    @device_function
    def multiply_slice(accumulator: Array, left: Array, right: Array, depth: int, transpose_right: bool) -> None:
        """A warp adds the product over 16 of the depth. `left` is a square of halves in its registers."""
        right_fragments = cuda.local.array((4, 4), uint32)
        for i in unrolled(4):
            if transpose_right:
                ldmatrix(right_fragments[i], right, quarters(16 * i, depth, False, False))
            else:
                ldmatrix(right_fragments[i], right, quarters(depth, 16 * i, True, False), transposed=1)
        mma(kind, accumulator, left, right_fragments, columns=8)

    return multiply_slice


def _in_halves(kind: Constant) -> Callable[..., None]:
    multiply_slice = slice_multiplier(kind)

    @device_function
    def product(
        accumulator: Array, left: Array, right: Array, transpose_left: bool = False, transpose_right: bool = False
    ) -> None:
        square = cuda.local.array(4, uint32)
        top = warp_in_group() * WARP_ROWS
        for depth in unrolled(0, TILE, 16):
            if transpose_left:
                ldmatrix(square, left, quarters(depth, top, False, False), transposed=1)
            else:
                ldmatrix(square, left, quarters(top, depth, True, False))
            multiply_slice(accumulator, square, right, depth, transpose_right)

    return product


@device_function
def _read_singles(
    values: Array, left: Array, right: Array, first: int, transpose_left: bool, transpose_right: bool
) -> None:
    """The left fragment, and then eight right ones, for eight of the depth."""
    for i in unrolled(4):
        row = fragment_row(i % 2 * 2)
        depth = first + fragment_column(0, i // 2)
        values[i] = left[depth, row] if transpose_left else left[row, depth]
    for i in unrolled(16):
        column = i // 2 * QUADS + lane_id() // QUAD
        depth = first + fragment_column(0, i)
        values[4 + i] = right[column, depth] if transpose_right else right[depth, column]


def _in_tf32(kind: Constant) -> Callable[..., None]:
    @device_function
    def product(
        accumulator: Array, left: Array, right: Array, transpose_left: bool = False, transpose_right: bool = False
    ) -> None:
        values = cuda.local.array(20, float32)
        words = cuda.local.array(20, uint32)
        for first in range(0, TILE, 8):
            _read_singles(values, left, right, first, transpose_left, transpose_right)
            pack(kind, words, values, 20)
            mma(kind, accumulator, words, words[4:], columns=8)

    return product


@device_function
def add_rest_of_tf32(accumulator: Array, left: Array, right: Array, transpose_right: bool) -> None:
    """Adds what the product in TF32 loses by rounding its operands."""
    values = cuda.local.array(20, float32)
    high = cuda.local.array(20, uint32)
    low = cuda.local.array(20, uint32)
    for first in range(0, TILE, 8):
        _read_singles(values, left, right, first, False, transpose_right)
        pack(TF32, high, values, 20)
        for i in unrolled(20):
            values[i] -= to_tf32(values[i])
        pack(TF32, low, values, 20)
        mma(TF32, accumulator, low, high[4:], columns=8)
        mma(TF32, accumulator, high, low[4:], columns=8)


def _in_split_tf32(slices: int, _: Constant) -> Callable[..., None]:
    """After Ootomo and Yokota, "Recovering Single Precision Accuracy from Tensor Cores" (2022)."""
    depth = 8 * slices

    @device_function
    def product(
        accumulator: Array, left: Array, right: Array, transpose_left: bool = False, transpose_right: bool = False
    ) -> None:
        values = cuda.local.array(20, float32)
        high = cuda.local.array(20, uint32)
        low = cuda.local.array(20, uint32)
        sums = cuda.local.array(FRAGMENT, float32)  # tensor cores round towards 0, which would wear a state down
        zero(sums)
        for first in range(0, TILE, depth):
            for i in unrolled(slices):
                _read_singles(values, left, right, first + 8 * i, transpose_left, transpose_right)
                split_tf32(high, low, values, 20)
                mma(TF32, sums, low, high[4:], columns=8)
                mma(TF32, sums, high, low[4:], columns=8)
                mma(TF32, sums, high, high[4:], columns=8)
        add_scaled_rows(accumulator, sums, (float32(1), float32(1)))

    return product


def _in_singles(_: Constant) -> Callable[..., None]:
    @device_function
    def product(
        accumulator: Array, left: Array, right: Array, transpose_left: bool = False, transpose_right: bool = False
    ) -> None:
        rows = cuda.local.array((2, 4), float32)
        columns = cuda.local.array((2, 8, 4), float32)
        sums = cuda.local.array((2, 16), float32)
        zero(sums)
        for depth in range(0, TILE, 4):
            if transpose_left:
                read_rows(rows, left, fragment_row(0), QUADS, depth, rows=2, count=4, transposed=1)
            else:
                read_rows(rows, left, fragment_row(0), QUADS, depth, rows=2, count=4, transposed=0)
            for j in range(2):
                if transpose_right:
                    read_rows(columns[j], right, fragment_column(0, j), QUADS, depth, rows=8, count=4, transposed=0)
                else:
                    read_rows(columns[j], right, fragment_column(0, j), QUADS, depth, rows=8, count=4, transposed=1)
            multiply_add(sums, rows, columns, rows=2, columns=16, depth=4)
        for i in unrolled(32):
            accumulator[i % 8, i // 8] += sums[i // 16, i % 16]

    return product

"""Small matrix products inside a kernel. LLVM's vectoriser does not keep a block of sums in registers by itself."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from .jit import OPTIONS
from .memory import CACHE_LINE, aligned

# A block of sums must fill enough registers to keep the multipliers busy. With AVX-512, a cache line fills just one.
ROWS = 4
_WIDEST_BYTES = CACHE_LINE * (4 if "+avx512f" in (config.CPU_FEATURES or get_host_cpu_features()) else 1)


def padded(columns: int, dtype: Any) -> int:
    """The next count of columns that `add_product` takes."""
    return _round_up(columns, CACHE_LINE // np.dtype(dtype).itemsize)


def panel_width(columns: int, dtype: Any) -> int:
    widest = _WIDEST_BYTES // np.dtype(dtype).itemsize
    return widest if columns > widest // 2 else padded(1, dtype)


def in_panels(matrices: np.ndarray, dtype: Any) -> np.ndarray:
    """(..., rows, columns) as contiguous (..., panels, rows, a panel's columns), padded with zeros."""
    *leading, columns = matrices.shape
    width = panel_width(columns, dtype)
    wider = np.zeros((*leading, _round_up(columns, width)), dtype)
    wider[..., :columns] = matrices
    turned = wider.reshape(*leading, wider.shape[-1] // width, width).swapaxes(-3, -2)
    panels = aligned(turned.shape, dtype)
    panels[...] = turned
    return panels


def _round_up(amount: int, size: int) -> int:
    return -(-amount // size) * size


@intrinsic(prefer_literal=True)
def _add_block(
    typing: Any, target: Any, left: Any, right: Any, row: Any, column: Any, depth: Any, rows: Any, row_bytes: Any
) -> Any:
    if not (isinstance(rows, types.IntegerLiteral) and isinstance(row_bytes, types.IntegerLiteral)):
        return None

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first_row, first_column, count = arguments[3:6]
        scalar = context.get_value_type(target.dtype)
        lanes = 8 * row_bytes.literal_value // target.dtype.bitwidth
        vector = ir.VectorType(scalar, lanes)
        alignment = target.dtype.bitwidth // 8

        def pointer(position: int, index: list[Any], kind: ir.Type) -> Any:
            array = context.make_array(signature.args[position])(context, builder, arguments[position])
            element = cgutils.get_item_pointer(context, builder, signature.args[position], array, index)
            return builder.bitcast(element, kind.as_pointer())

        block = [builder.add(first_row, first_row.type(i)) for i in range(rows.literal_value)]
        sums = [cgutils.alloca_once_value(builder, vector([0.0] * lanes)) for _ in block]
        with cgutils.for_range(builder, count) as loop:
            panel = builder.load(pointer(2, [loop.index, first_column], vector), align=alignment)
            for i, total in zip(block, sums, strict=True):
                one = builder.insert_element(
                    vector(ir.Undefined), builder.load(pointer(1, [i, loop.index], scalar)), cgutils.int32_t(0)
                )
                spread = builder.shuffle_vector(one, one, ir.VectorType(cgutils.int32_t, lanes)([0] * lanes))
                product = builder.fmul(spread, panel, flags=("contract",))
                builder.store(builder.fadd(builder.load(total), product, flags=("contract",)), total)
        for i, total in zip(block, sums, strict=True):
            place = pointer(0, [i, first_column], vector)
            builder.store(
                builder.fadd(builder.load(place, align=alignment), builder.load(total)), place, align=alignment
            )

    return types.void(target, left, right, types.int64, types.int64, types.int64, rows, row_bytes), codegen


add_block: Any = _add_block


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, **OPTIONS)
def add_product(target: Any, left: Any, right: Any, rows: int, columns: int, depth: int) -> None:
    """`target[:rows, :columns] += left[:rows, :depth] @ right[:depth, :columns]`, all of one type.

    `left` may have any strides. The rows of the other two must be contiguous, and as long as `padded(columns)`.
    """
    whole = rows - rows % ROWS
    widest = _WIDEST_BYTES // target.itemsize
    wide = columns - columns % widest
    for column in range(0, wide, widest):
        for row in range(0, whole, ROWS):
            add_block(target, left, right, row, column, depth, ROWS, _WIDEST_BYTES)
        for row in range(whole, rows):
            add_block(target, left, right, row, column, depth, 1, _WIDEST_BYTES)
    for column in range(wide, columns, CACHE_LINE // target.itemsize):
        for row in range(0, whole, ROWS):
            add_block(target, left, right, row, column, depth, ROWS, CACHE_LINE)
        for row in range(whole, rows):
            add_block(target, left, right, row, column, depth, 1, CACHE_LINE)

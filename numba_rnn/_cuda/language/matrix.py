"""The primitives of matrix products. The bodies here run in the emulator; `matrix_lowering` has the instructions.

Operands are 32-bit *words*, each two halves or one TF32 value. One `mma` multiplies 16 rows by 8 columns, over a depth
of 8 words. With `quad = lane // 4` and `i = lane % 4`, a lane's *fragment* is

    of the left operand    words `i` and `i + 4` of rows `quad` and `quad + 8`, the rows alternating;
    of the right operand   the same two words of column `quad`;
    of the accumulator     columns `2 * i` and the next, of row `quad` and then of row `quad + 8`.

Any order of the depth gives the same product, if both operands use it. Kernels pick the one that suits their loads.
"""

import numpy as np

from . import WARP, Array, Constant, Device, Index, Scalar, emulation, primitive

BFLOAT16 = 0
FLOAT16 = 1
TF32 = 2
KINDS = {"bfloat16": BFLOAT16, "float16": FLOAT16, "tf32": TF32}
QUADS, QUAD = 8, 4
_TF32_BITS, _HALF_A_PLACE = np.array(0xFFFFE000, np.uint32), np.array(0x1000, np.uint32)  # arrays are the quickest


def operand_type(dtype: str, acc_dtype: str, device: Device) -> str:
    """What the operands of a product are rounded to: a key of `KINDS`, or the working type where no `mma` serves."""
    if acc_dtype == "float64" or (device.capability < (8, 0) and dtype != "float16"):
        return acc_dtype
    return dtype if dtype in KINDS else "tf32" if device.tf32 else acc_dtype


def stored_type(operand: str) -> str:
    return "float32" if operand == "tf32" else operand


def per_word(operand: str) -> int:
    return 2 if operand in ("bfloat16", "float16") else 1


@primitive
def to_tf32(x: Scalar) -> Scalar:
    """Rounds to nearest, ties away from zero. Left alone, a float32 operand would be cut short, which biases sums."""
    return np.where(np.isnan(x), x, ((x.view(np.uint32) + 0x1000) & _TF32_BITS).view(np.float32))[()]


@primitive
def pack(kind: Constant, words: Array, values: Array, count: Constant) -> None:
    """Rounds `count` float32 values to nearest, into words. Both are local arrays."""
    singles = values.reshape(-1)[:count]
    bits = singles.view(np.uint32)
    if kind == FLOAT16:
        packed = singles.astype(np.float16).view(np.uint32)
    elif kind == BFLOAT16:
        halves = np.where(np.isnan(singles), 0x7FFF, (bits + (0x7FFF + (bits >> 16 & 1))) >> 16)
        packed = halves.astype(np.uint16).view(np.uint32)
    else:
        packed = to_tf32(singles).view(np.uint32)
    words.reshape(-1)[: len(packed)] = packed


@primitive
def split_tf32(high: Array, low: Array, values: Array, count: Constant) -> None:
    """Splits `count` float32 values into words: the nearest TF32, and the rest."""
    singles = values[:count]
    rounded = np.bitwise_and(singles.view(np.uint32) + _HALF_A_PLACE, _TF32_BITS, high[:count])
    np.subtract(singles, rounded.view(np.float32), low[:count].view(np.float32))


@primitive
def widen(kind: Constant, values: Array, words: Array, count: Constant) -> None:
    """The reverse of `pack`, for the two kinds of halves."""
    values.reshape(-1)[:count] = numbers_in(kind, words.reshape(-1)[: count // 2])


@primitive
def movmatrix(words: Array, count: Constant) -> None:
    """Transposes `count` matrices of 8 by 8 halves, each a word in every lane. All lanes must make the call."""
    offers = emulation.thread.meet("movmatrix", words.reshape(-1)[:count].copy())
    if len(offers) == WARP:
        halves = np.array(offers).T.copy().view(np.uint16).reshape(count, 8, 8)
        offers.append(halves.mT.copy().view(np.uint32).reshape(count, WARP).T)
    words.reshape(-1)[:count] = offers[WARP][emulation.thread.lane]


@primitive
def ldmatrix(words: Array, shared: Array, index: Index, transposed: Constant = 0) -> None:
    """Reads four matrices of 8 by 8 halves from shared memory. All lanes of the warp must make the call.

    Each lane points at a row: lanes 0 to 7 at those of the first matrix, and so on. It gets word `i` of row `quad`
    of each matrix, or of its transpose.
    """
    offers = emulation.thread.meet("ldmatrix", shared.vector(index, 4).copy())
    if len(offers) == WARP:
        halves = np.array(offers).view(np.uint16).reshape(4, 8, 8)
        offers.append((halves.mT if transposed else halves).copy().view(np.uint32).reshape(4, WARP).T)
    words[:4] = offers[WARP][emulation.thread.lane]


@primitive
def mma(
    kind: Constant, accumulator: Array, left: Array, right: Array, rows: Constant = 1, columns: Constant = 1
) -> None:
    """Adds a product of `rows` by `columns` tiles to `accumulator`. All lanes of the warp must make the call.

    The local arrays hold (rows, columns, 4) float32 values, (rows, 4) words and (columns, 2) words.
    """
    offers = emulation.thread.meet("mma", (left, right, accumulator))
    if len(offers) == WARP:  # the first lane to go on computes for all
        lefts, rights, accumulators = zip(*offers, strict=True)
        tall = numbers_in(kind, np.array(lefts).reshape(WARP, -1)[:, : 4 * rows]).reshape(QUADS, QUAD, rows, 2, 2, -1)
        wide = numbers_in(kind, np.array(rights).reshape(WARP, -1)[:, : 2 * columns]).reshape(
            QUADS, QUAD, columns, 2, -1
        )
        tall = tall.transpose(0, 2, 4, 1, 3, 5).reshape(16 * rows, -1)
        wide = wide.transpose(1, 3, 4, 0, 2).reshape(-1, 8 * columns)
        product = (tall @ wide).reshape(QUADS, rows, 2, QUAD, 2, columns)
        sums = np.array(accumulators)
        sums.reshape(WARP, -1)[:, : 4 * rows * columns] += product.transpose(0, 3, 1, 5, 2, 4).reshape(WARP, -1)
        offers.append(sums)
    accumulator[...] = offers[WARP][emulation.thread.lane]


@primitive
def read_rows(
    values: Array,
    shared: Array,
    first: int,
    apart: Constant,
    depth: int,
    rows: Constant,
    count: Constant,
    transposed: Constant,
) -> None:
    """`values[i, j] = shared[first + i * apart, depth + j]`, `rows` by `count` times, or the same of its transpose."""
    last = first + (rows - 1) * apart, depth + count - 1
    shared[last[::-1] if transposed else last]  # for its check
    values[...] = (shared.values.T if transposed else shared.values)[first : last[0] + 1 : apart, depth : depth + count]


@primitive
def multiply_add(
    accumulator: Array, left: Array, right: Array, rows: Constant, columns: Constant, depth: Constant
) -> None:
    """`accumulator += left @ right.T` within one thread's local arrays, with no rounding of the operands."""
    accumulator += left.reshape(rows, depth) @ right.reshape(columns, depth).T


def numbers_in(kind: int, words: np.ndarray) -> np.ndarray:
    words = np.ascontiguousarray(words)
    if kind == FLOAT16:
        return words.view(np.float16).astype(np.float64)
    bits = words.view(np.uint16).astype(np.uint32) << 16 if kind == BFLOAT16 else words & _TF32_BITS
    return bits.view(np.float32).astype(np.float64)

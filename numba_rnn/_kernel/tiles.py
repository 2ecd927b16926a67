"""The tile layer, as one namespace."""

import collections
from typing import Any

from .._core.checks import as_flag, check_choice
from .._cuda.language import cuda, device_function
from .._cuda.language.primitives import cp_async_commit, cp_async_wait
from .._cuda.tiles import accumulators
from .._cuda.tiles.operands import TileType, tiles_of

_ON_ACCUMULATORS = (
    "zero", "load_accumulator", "store_accumulator", "load_row_factors", "scale_rows", "scale_columns", "causal_mask",
    "row_sums", "row_maxima",
)  # fmt: skip


@device_function
def _wait() -> None:
    cp_async_commit()
    cp_async_wait(0)
    cuda.syncthreads()


def tiles(operand: str, aligned: bool = False) -> Any:
    """Device functions on tiles of 64 by 64 values, for blocks of 128 threads on compute capability 8.0 or later.

    Operands are rounded to `operand`: "bfloat16", "float16", "tf32" or "float32". With `aligned`, tiles are copied
    asynchronously; each array must then have that type, and rows that are contiguous multiples of 8 aligned values.
    """
    check_choice("operand", operand, ("bfloat16", "float16", "tf32", "float32"))
    typed = tiles_of(TileType(operand, as_flag("aligned", aligned), far=True))
    members = dict(shape=typed.shape, dtype=typed.dtype, load=typed.load, mma=typed.mma, wait=_wait)
    members |= dict(fragment=accumulators.FRAGMENT, at=accumulators.tile_at)
    members |= {name: getattr(accumulators, name) for name in _ON_ACCUMULATORS}
    return collections.namedtuple("Tiles", members)(**members)

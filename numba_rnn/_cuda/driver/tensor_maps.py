"""The *tensor maps* by which TMA knows a launch's arrays. They hold addresses, so a replay makes them again.

TMA clips a tile at the ends of an axis, but a chunk ends wherever its sequence does. So time becomes two axes of the
same stride, as in Triton's ragged descriptors. The inner one has 64 places and starts 64 rows early. A tile of n rows
from step t lies at t + n on the outer axis and at 64 - n on the inner, which clips all but its first n rows.
"""

import array
import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..language import VECTOR_BYTES, Array, Index, Kernel
from ..language.tma import MAP_BYTES
from ..language.warpgroups import SIDE
from .arguments import SPARE_WORD
from .bindings import checked, driver


class TensorMaps(NamedTuple):
    arrays: list[tuple[int, Index, Index]]  # the word that holds each one's address, its shape and its strides
    unused: bytes

    @classmethod
    def of(cls, kernel: Kernel, arguments: tuple[Any, ...], arrays: dict[int, Array], words: list[int]) -> "TensorMaps":
        """`arrays` and `words` are those of `flatten`. Each array's spare word gets the offset of its map."""
        mapped = {id(each): each for each in kernel.mapped_arrays(arguments)}
        offsets = {key: i * MAP_BYTES for i, key in enumerate(mapped)}
        address_words = {}
        for word, each in arrays.items():
            if id(each) in mapped:
                words[word + SPARE_WORD] = offsets[id(each)]
                address_words[id(each)] = word
        described = [(address_words[key], each.shape, each.strides) for key, each in mapped.items()]
        return cls(described, bytes(MAP_BYTES * (len(kernel.mapped) - len(mapped))))

    def encoded(self, words: Sequence[int]) -> "array.array[int]":
        maps = [_encoded(words[word], shape, strides) for word, shape, strides in self.arrays]
        return array.array("B", b"".join(maps) + self.unused)


@functools.lru_cache(maxsize=4096)  # an allocator hands out the same addresses at each step of training
def _encoded(address: int, shape: Index, strides: Index) -> bytes:
    batch, time, heads, columns = shape
    by_row, by_step, by_head = (
        stride if size > 1 else VECTOR_BYTES for size, stride in zip(shape[:3], strides[:3], strict=True)
    )
    found = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        5,
        address - SIDE * by_step,
        [*map(driver.cuuint64_t, (columns, SIDE, time + 1, heads, batch))],
        [*map(driver.cuuint64_t, (by_step, by_step, by_head, by_row))],
        [*map(driver.cuuint32_t, (SIDE, SIDE, 1, 1, 1))],
        [driver.cuuint32_t(1)] * 5,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(found).getPtr(), MAP_BYTES)

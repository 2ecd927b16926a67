"""The *tensor maps* by which TMA knows a launch's arrays. They hold addresses, so a replay makes them again.

TMA clips a tile at the ends of an axis, but a chunk ends wherever its sequence does. So time takes three axes, as in
Triton's ragged descriptors. A tile of n rows from step t starts n places before the end of the first, which clips the
rest. The second has the same stride, and adds t + n. The third takes the first's length away again: its stride is
such that the sum wraps around. That leaves one axis for the batch and the heads, which counts in units of 16 bytes.
"""

import array
import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..language import VECTOR_BYTES, Array, Index, Kernel
from ..language.tma import CLIPPED, MAP_BYTES, MOST_OFFSET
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
    _, time, _, columns = shape
    by_step = strides[1] if time > 1 else VECTOR_BYTES
    found = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        5,
        address,
        [*map(driver.cuuint64_t, (columns, CLIPPED, time + 1, CLIPPED + 1, MOST_OFFSET // VECTOR_BYTES))],
        [*map(driver.cuuint64_t, (by_step, by_step, 2**64 // CLIPPED - by_step, VECTOR_BYTES))],
        [*map(driver.cuuint32_t, (SIDE, SIDE, 1, 1, 1))],
        [driver.cuuint32_t(1)] * 5,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(found).getPtr(), MAP_BYTES)

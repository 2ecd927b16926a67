"""A kernel's arguments in numba's calling convention."""

import struct
from typing import Any

import numpy as np

from ..language import Array

SPARE_WORD = -4  # from an array's address. On the host numba counts its references there, and on a GPU it has no use.


def flatten(arguments: tuple[Any, ...], words: list[int], kinds: list[Any], arrays: dict[int, Array]) -> None:
    """Appends the arguments to `words` as a numba kernel takes them, and to `kinds` what decides their types.

    `arrays` receives each array, under the position of its pointer in `words`.
    """
    for value in arguments:
        if value is None:
            words.append(0)
            kinds.append(None)
        elif isinstance(value, int):
            words.append(value)
            kinds.append(int)
        elif isinstance(value, tuple):
            flatten(value, words, kinds, arrays)
        elif not isinstance(value, (np.generic, float)):
            shape = value.shape
            arrays[len(words) + 4] = value
            words += (0, 0, value.size, value.itemsize, value.data.ptr, *shape, *value.strides)
            kinds += (value.dtype, len(shape))
        elif isinstance(value, np.generic):
            parts = (value.real, value.imag) if value.dtype.kind == "c" else (value,)
            words += [struct.unpack("q", part.tobytes().ljust(8, b"\0"))[0] for part in parts]
            kinds.append(value.dtype)
        else:
            words += struct.unpack("q", struct.pack("d", value))
            kinds.append(float)

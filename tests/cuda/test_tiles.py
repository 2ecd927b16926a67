"""Products of tiles and of accumulators, in each type of operand, in the emulator and on the GPU."""

import numpy as np
import pytest
import torch
from helpers import assert_close

from numba_rnn._core.dtypes import numpy_dtype
from numba_rnn._cuda.language import Kernel, SharedMemory, cuda
from numba_rnn._cuda.tiles.accumulators import FRAGMENT, store_accumulator, tile_at, zero
from numba_rnn._cuda.tiles.group import WARPS
from numba_rnn._cuda.tiles.operands import TileType, tiles_of
from numba_rnn._cuda.tiles.registers import registers_of


def products_kernel(tile_type):
    tiles, registers = tiles_of(tile_type), registers_of(tile_type)
    shared = SharedMemory(per_warp=False)
    first, second, staging = tiles.array(shared, 3).parts()

    def products(x, exact, rounded):
        left = cuda.local.array(FRAGMENT, np.float32)
        total = cuda.local.array(FRAGMENT, np.float32)
        tiles.load(first(), tile_at(x, 0, 0, 0, 0))
        tiles.load(second(), tile_at(x, 1, 0, 0, 0))
        registers.wait()
        zero(total)
        tiles.mma(total, first(), second(), transpose_left=True)
        registers.read(left, second(), True)
        registers.start_mma(total, left, first(), staging(), True)
        registers.store(tile_at(rounded, 0, 0, 0, 0), left, staging(), False)
        registers.finish_mma(total)
        store_accumulator(tile_at(exact, 0, 0, 0, 0), total)
        registers.store(tile_at(rounded, 1, 0, 0, 0), left, staging(), True)

    return Kernel(products, shared, WARPS)


@pytest.mark.parametrize(
    "tile_type",
    [
        TileType("bfloat16", aligned=True, warpgroup=True),
        TileType("float16", aligned=False, warpgroup=True),
        TileType("bfloat16", aligned=True),
        TileType("float32", aligned=True),
    ],
    ids=str,
)
def test_products_and_transposes(launch, tile_type):
    if launch.args == ("cuda",) and tile_type.warpgroup and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    x = np.random.default_rng(0).standard_normal((2, 56, 1, 56)).astype(numpy_dtype(tile_type.operand))
    given = x, np.zeros((1, 56, 1, 56), np.float32), np.zeros_like(x)
    _, exact, rounded = (each[:, :, 0] for each in launch(products_kernel, tile_type, *given, warps=WARPS))
    first, second = x[:, :, 0].astype(float)
    assert_close(exact[0], first.T @ second + second.T @ first.T)
    assert np.array_equal(rounded, [second.T, second])

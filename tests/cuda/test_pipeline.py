"""One group loads tiles and another stores them, by TMA and by `cp_async`. The emulator finds a missing wait."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import launched, to_backend, to_host

from numba_rnn._cuda.emulator.device import Emulator
from numba_rnn._cuda.language import Kernel, SharedMemory, cuda, device_function
from numba_rnn._cuda.language.emulated import KernelError
from numba_rnn._cuda.language.tma import is_mappable
from numba_rnn._cuda.tiles.accumulators import TILE, GlobalTile
from numba_rnn._cuda.tiles.chunks import Chunk, nth_chunk
from numba_rnn._cuda.tiles.group import WARPS, group_id
from numba_rnn._cuda.tiles.operands import TileType
from numba_rnn._cuda.tiles.pipeline import Pipeline, Source
from numba_rnn._cuda.tiles.registers import registers_of
from numba_rnn._cuda.tiles.ring import ring_of

FIRST, STEPS, CHUNKS, STAGES = 3, 200, 4, 2


class Arrays(NamedTuple):
    source: Any
    target: Any


@device_function
def chunk_of(array, step):
    return GlobalTile(array, nth_chunk(Chunk(0, 0, STEPS, 1, FIRST, 1), step, TILE), 2, TILE)


@device_function
def find_source(arrays, step, _):
    return chunk_of(arrays.source, step)


def relay_kernel(variant):
    tma, omitted = variant
    tile_type = TileType("bfloat16", aligned=True, warpgroup=True, roles=True, tma=tma)
    shared, registers = SharedMemory(per_warp=False), registers_of(tile_type)
    pipeline, sent = Pipeline(tile_type, shared, [Source(find_source)], most=STAGES), ring_of(shared, STAGES, WARPS)
    open_pipeline, fetch, acquire, [tile] = pipeline.open, pipeline.fetch, pipeline.acquire, pipeline.readers
    claims, acquires, finishes = (omitted != name for name in ("claim", "acquire", "finish"))

    def relay(arrays):
        open_pipeline()
        sent.open()
        cuda.syncthreads()
        for step in range(CHUNKS):
            if group_id() == 0:
                if claims and step >= STAGES:
                    sent.wait(step - STAGES)
                fetch(arrays, step)
            else:
                if acquires or step != 1:
                    acquire(step)
                registers.send(chunk_of(arrays.target, step), tile(arrays, step, 0))
                if finishes:
                    registers.finish_sending()
                sent.arrive(step)

    return Kernel(relay, shared, 2 * WARPS, mapped=Arrays._fields * tma)


def relayed(backend, tma, omitted=None):
    """Whether just the chunks were copied, of which the last and all their columns are clipped."""
    source = np.random.default_rng(0).standard_normal((2, 210, 3, 104)).astype(ml_dtypes.bfloat16)
    expected = np.zeros_like(source)
    arrays = Arrays(*to_backend((source, expected.copy()), backend))
    launched(backend, relay_kernel, (tma, omitted), arrays, warps=2 * WARPS, are_moved=True)
    expected[1, FIRST : FIRST + STEPS, 2, TILE:] = source[1, FIRST : FIRST + STEPS, 2, TILE:]
    return np.array_equal(to_host(arrays.target), expected)


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tma", [False, True])
def test_tiles_pass_from_one_group_to_another(backend, tma):
    if backend == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper")
    assert relayed(backend, tma)


def test_the_emulator_finds_a_missing_wait():
    assert not relayed("emulator", True, "acquire")
    with pytest.raises(KernelError, match="mbarriers never open"):
        relayed("emulator", True, "claim")
    with pytest.raises(KernelError, match="ends before TMA has read"):
        relayed("emulator", True, "finish")


def test_tma_needs_a_map_and_rows_that_it_can_copy():
    x = np.zeros((2, 210, 3, 128), ml_dtypes.bfloat16)
    views = x, np.broadcast_to(x[:1, :, :1], x.shape), x[:, ::-1], x[..., ::2], np.broadcast_to(x[:, :1], x.shape)
    assert [is_mappable(view, 0) for view in views] == [True, True, False, False, False] and not is_mappable(x, 8)
    unmapped = relay_kernel((True, None))._replace(mapped=("source",))
    with pytest.raises(KernelError, match="TMA has no map"):
        Emulator().launch(lambda _: unmapped, None, 1, 2 * WARPS, Arrays(x, x.copy()))

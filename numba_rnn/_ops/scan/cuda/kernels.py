"""The general kernel on a GPU, from the source that is written for a variant."""

import functools

import numpy as np

from ...._cuda.language import WARP, Kernel, cuda, unrolled
from ...._cuda.language.clusters import cluster_sync
from ...._cuda.language.primitives import (
    load,
    load_patch,
    prefetch,
    rebased,
    shuffle,
    store,
    store_patch,
    unpack,
    with_last_strides,
)
from ...._cuda.tiles.chunks import chunk_by_id, first_chunk_id, longest_in_warp, whole_sequence
from ...._cuda.tiles.indices import divmod32
from ...._steps import source
from ...._steps.on_gpu import FUNCTIONS
from ...._steps.units import REMEMBERED_STEPS
from .loop_writer import LoopWriter
from .map_writer import MapWriter
from .team_writer import Variant

_NAMES = dict(cuda=cuda, unrolled=unrolled, uint32=np.uint32, int32=np.int32) | {
    function.__name__: function
    for function in (
        *(load, load_patch, prefetch, rebased, shuffle, store, store_patch, unpack, with_last_strides),
        *(cluster_sync, chunk_by_id, first_chunk_id, longest_in_warp, whole_sequence, divmod32),
    )
}


def _new_writer(variant: Variant) -> LoopWriter | MapWriter:
    return LoopWriter(variant) if variant.loop.states else MapWriter(variant)


writer_of = functools.lru_cache(REMEMBERED_STEPS)(_new_writer)


@functools.lru_cache(REMEMBERED_STEPS)
def general_kernel(variant: Variant) -> Kernel:
    writer = _new_writer(variant)
    names = FUNCTIONS | _NAMES | writer.functions | dict(real=np.dtype(variant.acc_dtype).type)
    function = source.defined(writer.source(), names)[writer.name]
    return Kernel(function, writer.shared, writer.threads * writer.teams // WARP, cluster=variant.members)

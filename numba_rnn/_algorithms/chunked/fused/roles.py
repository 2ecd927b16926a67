"""What the groups of the fused `walk` share: its variant, whose work is whose, and the chunks that they hand on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import int32

from ...._core.sequences import Sequences
from ...._cuda.language import SharedArray, SharedMemory, cuda, device_function
from ...._cuda.tiles.group import WARPS, group_id, uniform
from ...._cuda.tiles.indices import divmod32
from ...._cuda.tiles.operands import tiles_of
from ...._cuda.tiles.pipeline import Pipeline, Source
from ...._cuda.tiles.ring import Ring, ring_of
from ..plan import Variant
from ..segments import Walk, Work, find_work, finders_of
from .ending import NEVER_EARLY, Ending, ending_at_zero

PREPARERS = BANDS = 2
INVERSE, MIXING = 0, 2  # where the parts of each lie among the tiles that are made of a chunk


class FusedVariant(NamedTuple):
    variant: Variant
    back: bool
    reads: bool
    summarises: bool
    normalizes: bool
    carriers: int  # one for each band of a head; or a lone one, where that fills more of the card

    @property
    def keeps_states(self) -> bool:
        """Whether it is one of backward's two walks, which store each chunk's state and run side by side."""
        return (self.back or not self.reads) and not self.summarises

    @property
    def registers(self) -> tuple[int, int, int]:
        """Of a thread of the first preparer, of the second, and of a carrier. Together they are all that there are."""
        return (88, 72, 176) if self.reads else (88, 88, 168)


class Chunks(NamedTuple):
    """What the groups hand each other."""

    rows: Pipeline  # the queries, keys and factors
    made: SharedArray
    normalized: Ring  # the queries
    begun: Ring  # the inverse. The rows have then arrived, and the keys' factors are final.
    prepared: Ring  # all that is `made`
    carried: Ring  # after which a chunk's stages are free
    ending: Ending


@device_function
def own_group() -> Any:
    return uniform(int32(group_id()))


@device_function
def _own_work(walk: Walk, sequences: Sequences, back: bool, carriers: int) -> Work:
    """A preparer's is that of a carrier."""
    return find_work(walk, sequences, carriers * cuda.blockIdx.x + (own_group() & carriers - 1), back)


@device_function
def _own_summary(walk: Walk, sequences: Sequences, back: bool, carriers: int) -> Work:
    """The transitions come last. They may end early, and so fit into the gaps that the states leave on the card."""
    is_transition, item = divmod32(cuda.blockIdx.x, cuda.gridDim.x >> 1)
    return find_work(walk, sequences, BANDS * (2 * item + is_transition) + (own_group() & 1), back)


def work_finder(settings: FusedVariant) -> Callable[..., Work]:
    return _own_summary if settings.summarises and not settings.back else _own_work


def chunks_of(settings: FusedVariant, shared: SharedMemory) -> Chunks:
    """A preparer loads its next chunk when it starts on one, so the rows need that many more stages."""
    variant, back, reads, summarises, _, carriers = settings
    find = finders_of(back)
    made_stages, ahead = (2, 1) if reads else (3, PREPARERS)
    mixing_parts = 1 if back else 2 * reads
    made = tiles_of(variant.tile_type).array(shared, made_stages, MIXING + mixing_parts)
    sources = Source(find.queries, 2 * reads), Source(find.keys, 2)
    vectors = Source(find.factors, variant.step_factors)
    rows = Pipeline(variant.tile_type, shared, sources, vectors, most=made_stages + ahead)
    normalized, begun = ring_of(shared, rows.count, WARPS), ring_of(shared, made_stages, WARPS)
    prepared = ring_of(shared, made_stages, WARPS * (PREPARERS if reads else 1))
    carried = ring_of(shared, made_stages, WARPS * carriers)
    finds_transitions = summarises and not back
    ending = ending_at_zero(shared, WARPS * carriers, made_stages + 1, ahead) if finds_transitions else NEVER_EARLY
    return Chunks(rows, made, normalized, begun, prepared, carried, ending)

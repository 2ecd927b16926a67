"""What is found before the walk proper. Forward keeps it for backward, unless making it again is quicker."""

from typing import Any, NamedTuple

from ..._core.checks import Spec
from ..._core.sequences import Sequences
from ..._cuda.language.matrix import per_word
from ..._cuda.tiles.accumulators import TILE
from ..._cuda.tiles.indices import ceil_div
from . import transitions
from .plan import step_factors

# What forward keeps must follow from shapes alone. So it has room for the segments of a card of this size.
MOST_MULTIPROCESSORS = 144


class Prepared(NamedTuple):
    """In memory, the first four have their heads before their rows. What a rule does not need is empty."""

    factors: Any  # (chunks, vectors, heads, 64)
    scores: Any  # (batch, time, key heads or heads, 64): each step's row of its chunk's tile
    mixings: Any  # under the delta rule, this and the next have such a row for each part
    inverses: Any
    queries: Any  # this and the next two are `key_scores.Decayed`
    keys: Any
    erase_keys: Any
    carried: Any  # this and the next are flat room for those of `segments.Walk`, where the delta rule splits time
    transitions: Any


class Shape(NamedTuple):
    batch: int
    time: int
    key_heads: int
    keys: int
    heads: int
    values: int
    delta: bool
    per_key: bool

    def suits_fused_kernels(self, dtype: str) -> bool:
        two_tiles = ceil_div(self.keys, TILE) == ceil_div(self.values, TILE) == 2
        return self.delta and not self.per_key and two_tiles and dtype == "bfloat16"

    @property
    def bands(self) -> int:
        """Of 64 values, in all heads."""
        return self.heads * ceil_div(self.values, TILE)


def chunked_operand(dtype: str, acc_dtype: str, algorithm: str) -> str | None:
    """The type that holds the products' operands, given the output's; None for a call that cannot run in chunks."""
    if acc_dtype == "float64" or algorithm == "recurrent":
        return None
    return "float32" if dtype == "float16" else dtype  # see `TileType.of_states`


def prepared_specs(shape: Shape, sequences: Sequences, dtype: str | None) -> Prepared:
    """`dtype` is that of `chunked_operand`."""
    batch, time, key_heads, keys, heads, values, delta, per_key = shape
    nothing = Spec((0, 0, 0, 0), dtype or "float32")
    if dtype is None:
        return Prepared(*[nothing] * len(Prepared._fields))
    key_tiles, parts = ceil_div(keys, TILE), per_word(dtype)
    vectors = step_factors(delta) + (key_tiles if per_key else 0)
    tiles = Spec((batch, heads, time, TILE), dtype)
    in_parts = Spec((batch, heads, time, parts * TILE), dtype)
    rows = Spec((batch, time, heads, keys), dtype)
    segments = transitions.most_segments(MOST_MULTIPROCESSORS, sequences, batch, shape.bands) if delta else 0
    columns = segments * heads * key_tiles * TILE
    return Prepared(
        factors=Spec((sequences.chunks(TILE), heads, vectors, TILE), "float32"),
        scores=(tiles if delta else nothing) if per_key else Spec((batch, key_heads, time, TILE), dtype),
        mixings=in_parts if delta else tiles if per_key else nothing,
        inverses=in_parts if delta else nothing,
        queries=rows if per_key else nothing,
        keys=rows if per_key else nothing,
        erase_keys=rows if per_key and delta else nothing,
        # With two to spare, a tracer need not ask whether a size is 0 or 1.
        carried=Spec((values * columns + 2,), "float32"),
        transitions=Spec((keys * parts * columns + 2,), dtype),
    )


def kept_specs(shape: Shape, sequences: Sequences, dtype: str | None) -> Prepared:
    """The fused kernels make each chunk's tiles again."""
    specs = prepared_specs(shape, sequences, dtype)
    if dtype is None or not shape.suits_fused_kernels(dtype):
        return specs
    nothing = Spec((0, 0, 0, 0), dtype)
    return specs._replace(scores=nothing, mixings=nothing, inverses=nothing)

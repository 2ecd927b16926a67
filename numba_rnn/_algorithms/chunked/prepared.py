"""What is found of each chunk before any state is known. Forward keeps it for backward."""

from typing import Any, NamedTuple

from ..._core.checks import Spec
from ..._core.sequences import Sequences
from ..._cuda.tiles.accumulators import TILE
from ..._cuda.tiles.indices import ceil_div
from .plan import step_factors


class Prepared(NamedTuple):
    """In memory, the first four have their heads before their rows. What a rule does not need is empty."""

    factors: Any  # (chunks, vectors, heads, 64)
    scores: Any  # (batch, time, key heads or heads, 64): each step's row of its chunk's tile
    mixings: Any
    inverses: Any
    queries: Any  # this and the next two are `key_scores.Decayed`
    keys: Any
    predictors: Any


def chunked_operand(dtype: str, acc_dtype: str, algorithm: str) -> str | None:
    """The type of the products' operands, given the output's; None for a call that cannot run in chunks."""
    return None if acc_dtype == "float64" or algorithm == "recurrent" else dtype


def prepared_specs(
    q_shape: tuple[int, ...], heads: int, delta: bool, per_key: bool, sequences: Sequences, dtype: str | None
) -> Prepared:
    """`dtype` is that of `chunked_operand`."""
    batch, time, key_heads, keys = q_shape
    nothing = Spec((0, 0, 0, 0), dtype or "float32")
    if dtype is None:
        return Prepared(*[nothing] * len(Prepared._fields))
    vectors = step_factors(delta) + (ceil_div(keys, TILE) if per_key else 0)
    tiles = Spec((batch, heads, time, TILE), dtype)
    rows = Spec((batch, time, heads, keys), dtype)
    return Prepared(
        factors=Spec((sequences.chunks(TILE), heads, vectors, TILE), "float32"),
        scores=(tiles if delta else nothing) if per_key else Spec((batch, key_heads, time, TILE), dtype),
        mixings=tiles if delta or per_key else nothing,
        inverses=tiles if delta else nothing,
        queries=rows if per_key else nothing,
        keys=rows if per_key else nothing,
        predictors=rows if per_key and delta else nothing,
    )

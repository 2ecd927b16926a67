"""The host's side of a chunked pass: its scratch arrays and its launches.

The softmax stands between two recurrences on a matrix of state, so each runs as two kernels, `states` and `outputs`.
They call the keys *weights*, and the values *channels*.
"""

from collections.abc import Sequence

from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Device
from ...._cuda.language.matrix import stored_type
from ...._cuda.tiles.accumulators import TILE
from ...._cuda.tiles.group import WARPS
from ...._cuda.tiles.indices import ceil_div
from ...._cuda.tiles.operands import VECTOR, TileType
from . import weights
from .outputs import Terms, outputs_kernel
from .states import Walk, states_kernel


class Chunks:
    """One call's chunks. The `given` weights and the log decay `g` are (batch, time, heads, rows of the state).

    `operands` are the caller's arrays that tiles are read from or written to. The first sets their type.
    """

    def __init__(self, device: Device, sequences: Sequences, given: Array, g: Array, operands: Sequence[Array]) -> None:
        self.device, self.sequences = device, sequences
        self.batch, _, self.heads, self.rows = given.shape
        self.count = sequences.chunks(TILE)
        self.down = ceil_div(self.rows, TILE)

        self.tile_type = TileType.of_states(device, name_of(operands[0].dtype), operands)
        self.stored = stored_type(self.tile_type.operand)

        self.weights = self.for_each_step(self.heads, self.rows, self.stored)
        self.decays = device.scratch((self.count, self.heads, self.rows), "float32")
        blocks = self.count * self.heads * self.down
        arrays = given, g, self.weights, self.decays
        device.launch(weights.weights_kernel, None, blocks, weights.WARPS, *arrays, sequences)

    def for_each_step(self, heads: int, size: int, dtype: str) -> Array:
        return self.device.scratch((self.batch, self.sequences.time, heads, _padded(size)), dtype)

    def walk(self, weights: Array, channels: Array, start: Array, finish: Array) -> Walk:
        """`start` and `finish` are (seqs, rows, heads, columns), or None."""
        nothing = self.device.scratch((0, 0, 0, 0), "float32")
        states = self.device.scratch((self.count, self.rows, self.heads, _padded(channels.shape[3])), self.stored)
        start, finish = (nothing if end is None else end for end in (start, finish))
        return Walk(weights, channels, start, states, finish)

    def states(self, one: Walk, other: Walk, back: bool = False) -> tuple[Array, Array]:
        """Two states before each chunk, or their gradients after each."""
        bands = self.sequences.seqs * self.heads * self.down
        split, rest = (bands * ceil_div(walk.states.shape[3], TILE) for walk in (one, other))
        arguments = one, other, self.decays, self.sequences, split, back
        self.device.launch(states_kernel, self.tile_type, split + rest, WARPS, *arguments)
        return one.states, other.states

    def outputs(self, out: Array, terms: Terms, back: bool = False) -> None:
        blocks = self.count * out.shape[2] * ceil_div(out.shape[3], TILE)
        self.device.launch(outputs_kernel, self.tile_type, blocks, WARPS, terms, out, self.sequences, back)


def _padded(size: int) -> int:
    return ceil_div(size, VECTOR) * VECTOR

"""The chunked form: launches its kernels. Only the scores are kept for backward, which makes the states again."""

from typing import Any

from ...._core.dtypes import name_of
from ...._core.sequences import Sequences
from ...._cuda.language import Array, Machine
from ...._cuda.language.matrix import operand_type, stored_type
from ...._cuda.language.views import in_vectors, permuted
from ...._cuda.tiles.squares import SIDE, VECTOR, WARPS, Squares
from ..contract import Inputs, Sweep
from .gates import Side, gates_kernel
from .scores import Operands, Scoring, scores_kernel
from .states import GATE_WARPS, Walk, outputs_kernel, states_kernel, weights_kernel

SHARED_BYTES = 90 * 1024  # of the largest kernel


def obstacle(machine: Machine, number: str) -> str | None:
    if number == "float64":
        return "an input is float64"
    if machine.capability < (8, 0) or machine.shared_bytes < SHARED_BYTES:
        return "it needs a card of compute capability 8.0 or later"
    return None


class Chunks:
    """The launches of one call, which all start from each chunk's decayed weights."""

    def __init__(self, machine: Machine, inputs: Inputs, sequences: Sequences, *others: Array) -> None:
        self.machine, self.inputs, self.sequences = machine, inputs, sequences
        operand, arrays = operand_type(name_of(inputs.q.dtype), "float32", machine), (*inputs[:3], *others)
        self.stored, (_, _, self.heads, self.slots) = stored_type(operand), inputs.s.shape
        alike = all(name_of(array.dtype) == self.stored for array in arrays)
        self.squares = Squares(operand, alike and in_vectors(machine, VECTOR, *arrays))
        self.count, self.down = sequences.slots(SIDE), _squares(self.slots)

        self.weights = self.for_each_step(self.heads, self.slots, self.stored)
        self.decays = machine.scratch((self.count, self.heads, self.slots), "float32")
        blocks = self.count * self.heads * self.down
        machine.launch(
            weights_kernel, None, blocks, GATE_WARPS, inputs.s, inputs.g, self.weights, self.decays, sequences
        )

    def for_each_step(self, heads: int, size: int, dtype: str) -> Array:
        return self.machine.scratch((*self.inputs.q.shape[:2], heads, _padded(size)), dtype)

    def operands(self, plain: bool) -> Operands:
        heads = self.inputs.q.shape[2]
        weights, mixing = (self.for_each_step(heads, size, self.stored) for size in (self.slots, self.down * SIDE))
        return Operands(weights, mixing, self.for_each_step(heads, self.slots, "float32") if plain else None)

    def states(self, keys: Sweep, values: Sweep, back: bool = False) -> tuple[Array, Array]:
        """hk and hv before each chunk, or their gradients after each."""
        machine, nothing = self.machine, self.machine.scratch((0, 0, 0, 0), "float32")

        def walk(sweep: Sweep, *axes: int) -> Walk:
            start, finish = (nothing if end is None else permuted(machine, end, *axes) for end in sweep[3:])
            shape = self.count, self.slots, self.heads, _padded(sweep.channels.shape[3])
            return Walk(sweep.weights, sweep.channels, start, machine.scratch(shape, self.stored), finish)

        walks = walk(keys, 0, 3, 1, 2), walk(values, 0, 2, 1, 3)
        split, rest = (self.sequences.seqs * self.heads * self.down * _squares(each.states.shape[3]) for each in walks)
        machine.launch(
            states_kernel, self.squares, split + rest, WARPS, *walks, self.decays, self.sequences, split, back
        )
        return walks[0].states, walks[1].states

    def score(self, readers: Array, channels: Array, states: Array, found: Array, *rest: Any, scale: float) -> None:
        heads, variant = readers.shape[2], Scoring(self.squares, rest[0] is not None, self.down > 1)
        if found is None and variant.several:
            found = self.for_each_step(heads, self.slots, "float32")
        arrays = readers, channels, states, self.inputs.s, self.inputs.g, found, *rest
        self.machine.launch(scores_kernel, variant, self.count * heads, WARPS, *arrays, self.sequences, scale)

    def combine(
        self, weights: Array, states: Array, mixing: Array, channels: Array, out: Array, back: bool = False
    ) -> None:
        blocks, arrays = self.count * out.shape[2] * _squares(out.shape[3]), (weights, states, mixing, channels, out)
        self.machine.launch(outputs_kernel, self.squares, blocks, WARPS, *arrays, self.sequences, back)


def _squares(size: int) -> int:
    return -(-size // SIDE)


def _padded(size: int) -> int:
    return -(-size // VECTOR) * VECTOR


def forward(
    machine: Machine, inputs: Inputs, sequences: Sequences, scale: float, outputs: Any, scores: Array, number: str
) -> None:
    (q, k, v, _, g, initial_hk, initial_hv), (o, final_hk, final_hv) = inputs, outputs
    chunks = Chunks(machine, inputs, sequences, o)
    weights, probabilities = chunks.weights, chunks.operands(plain=False)
    hk, hv = chunks.states(Sweep(k, weights, g, initial_hk, final_hk), Sweep(v, weights, g, initial_hv, final_hv))
    chunks.score(q, k, hk, scores, None, probabilities, None, None, scale=scale)
    chunks.combine(probabilities.weights, hv, probabilities.mixing, v, o)


def backward(
    machine: Machine,
    inputs: Inputs,
    sequences: Sequences,
    scale: float,
    scores: Array,
    cotangents: Any,
    gradients: Inputs,
    number: str,
) -> None:
    (q, k, v, s, g, initial_hk, initial_hv), (d_o, d_final_hk, d_final_hv) = inputs, cotangents
    chunks = Chunks(machine, inputs, sequences, d_o, *gradients[:3])
    probabilities, d_scores = chunks.operands(plain=True), chunks.operands(plain=True)
    taken = chunks.for_each_step(q.shape[2], chunks.slots, "float32")
    hk, hv = chunks.states(Sweep(k, chunks.weights, g, initial_hk, None), Sweep(v, chunks.weights, g, initial_hv, None))
    chunks.score(d_o, v, hv, None, scores, probabilities, d_scores, taken, scale=scale)
    chunks.combine(d_scores.weights, hk, d_scores.mixing, k, gradients.q)

    keys = Sweep(q, d_scores.weights, g, d_final_hk, gradients.initial_hk)
    d_hk, d_hv = chunks.states(keys, Sweep(d_o, probabilities.weights, g, d_final_hv, gradients.initial_hv), back=True)
    chunks.combine(chunks.weights, d_hk, d_scores.mixing, q, gradients.k, back=True)
    chunks.combine(chunks.weights, d_hv, probabilities.mixing, d_o, gradients.v, back=True)

    sides = Side(k, q, d_scores.plain, hk, d_hk), Side(v, d_o, probabilities.plain, hv, d_hv)
    arrays = *sides, s, g, taken, gradients.s, gradients.g
    machine.launch(gates_kernel, chunks.squares, chunks.count * chunks.heads * chunks.down, WARPS, *arrays, sequences)

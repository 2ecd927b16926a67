"""How a warp holds a strip of a state: all its keys, for a few values. A thread has a *patch* of it.

A patch is up to four squares of 4 keys by 4 values. The lanes that differ in their keys take the squares in turn, and
the lanes lie along whichever axis is contiguous in the state, so that a warp moves whole lines of memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._cuda.language import WARP, Array, Device, Scalar, cuda, device_function, unrolled
from ..._cuda.language.primitives import clear, exp, load_patch, rsqrt, shuffle, store_patch, unpack
from ..._cuda.language.views import in_vectors, permuted
from ..._cuda.tiles.chunks import Chunk
from ..._cuda.tiles.indices import ceil_div, divmod32, lane_id, power_above, warp_id
from ..chunked.problem import NORM_EPSILON, Problem, Rule

WARPS = 4
SIDE = 4
MOST_SQUARES = 4


class Layout(NamedTuple):
    rule: Rule
    acc_dtype: str
    squares: int
    key_lanes: int
    keys_last: bool  # in the states' memory
    aligned: bool  # whether every array divides into vectors of `SIDE`
    per_key: bool

    @classmethod
    def of(
        cls, device: Device, rule: Rule, problem: Problem, acc_dtype: str, ends: Sequence[Array], *others: Array
    ) -> "Layout":
        """`ends` are the other states that the kernel moves, or None. `others` have the values last."""
        squares = max(ceil_div(problem.k.shape[3], SIDE), 1)
        key_lanes = power_above(ceil_div(squares, MOST_SQUARES))
        states = [each for each in (*ends, problem.start) if each is not None]
        keys_last = bool(states) and states[0].strides[2] < states[0].strides[3]
        layout = cls(
            rule, acc_dtype, ceil_div(squares, key_lanes), key_lanes, keys_last, False, problem.key_gates is not None
        )
        rows = *problem[:3], problem.key_gates, problem.z, *others, *(layout.view(device, each) for each in states)
        return layout._replace(aligned=in_vectors(device, SIDE, *rows))

    def view(self, device: Device, state: Array) -> Array:
        """With the rows of its memory on axis 1, and the heads on axis 2."""
        return None if state is None else permuted(device, state, *((0, 3, 1, 2) if self.keys_last else (0, 2, 1, 3)))

    @property
    def strip(self) -> int:
        """The values of a warp."""
        return WARP // self.key_lanes * SIDE

    @property
    def keys(self) -> int:
        """Of a thread."""
        return self.squares * SIDE


class Steps(NamedTuple):
    """What the kernels read of a `Problem`."""

    q: Array
    k: Array
    v: Array
    gates: Any
    key_gates: Array
    skip: Array
    scale: float

    @classmethod
    def of(cls, problem: Problem) -> "Steps":
        return cls(*(getattr(problem, name) for name in cls._fields))


class Place(NamedTuple):
    """A thread's."""

    whole: Chunk
    head: int
    key_head: int
    strip: int
    key_lane: int
    value: int  # its first


class Patches(NamedTuple):
    own: Callable[..., tuple[int, ...]]
    over_keys: Callable[..., Scalar]
    over_values: Callable[..., Scalar]
    load_state: Callable[..., None]
    store_state: Callable[..., None]
    load_keys: Callable[..., Scalar]
    store_keys: Callable[..., None]
    load_values: Callable[..., None]
    store_values: Callable[..., None]
    load_gates: Callable[..., Scalar]
    predict: Callable[..., None]
    write: Callable[..., None]


@device_function
def index_at(place: Place, step: int, head: int) -> tuple[int, int, int]:
    return place.whole.row, place.whole.origin + place.whole.direction * step, head


@functools.cache
def patches_of(layout: Layout) -> Patches:
    rule, acc_dtype, squares, key_lanes, keys_last, aligned, per_key = layout
    real = np.dtype(acc_dtype).type
    gate = rule.gate(acc_dtype)
    delta, normalize = rule.delta, rule.normalize
    keys, strip_values = layout.keys, layout.strip
    patch_size = keys * SIDE
    vector = SIDE if aligned else 1
    value_lanes = WARP // key_lanes
    key_bit, value_bit = (1, key_lanes) if keys_last else (value_lanes, 1)

    @device_function
    def own(heads: int, size: int) -> tuple[int, ...]:
        """This thread's sequence, head, strip, lane along the keys, and first value."""
        item, strip = divmod32(cuda.blockIdx.x * WARPS + warp_id(), ceil_div(size, strip_values))
        sequence, head = divmod32(item, heads)
        lane = lane_id()
        return (
            sequence,
            head,
            strip,
            lane // key_bit % key_lanes,
            strip * strip_values + lane // value_bit % value_lanes * SIDE,
        )

    def summer(lowest_bit: int, lanes: int) -> Callable[..., Scalar]:
        levels = lanes.bit_length() - 1

        @device_function
        def total(value: Scalar) -> Scalar:
            for level in unrolled(levels):
                value += shuffle(value, lane_id() ^ lowest_bit << level)
            return value

        return total

    over_keys, over_values = summer(key_bit, key_lanes), summer(value_bit, value_lanes)

    @device_function
    def first_key(place: Place, square: int) -> int:
        return (square * key_lanes + place.key_lane) * SIDE

    @device_function
    def corner(state: Array, place: Place, square: int) -> tuple[tuple[int, ...], int, int]:
        key = first_key(place, square)
        row, column = (place.value, key) if keys_last else (key, place.value)
        return (place.whole.sequence, row, place.head, column), state.shape[1] - row, state.shape[3] - column

    @device_function
    def load_state(h: Array, state: Array, place: Place) -> None:
        if state is None:
            clear(h, patch_size)
        else:
            values = cuda.local.array((SIDE, SIDE), real)
            for square in unrolled(squares):
                index, rows, columns = corner(state, place, square)
                unpack(values, load_patch(state, index, 1, rows, columns, SIDE, SIDE, vector))
                for i in unrolled(SIDE):
                    for j in unrolled(SIDE):
                        h[square * SIDE + i, j] = values[j, i] if keys_last else values[i, j]

    @device_function
    def store_state(state: Array, place: Place, h: Array) -> None:
        if state is not None:
            values = cuda.local.array((SIDE, SIDE), real)
            for square in unrolled(squares):
                for i in unrolled(SIDE):
                    for j in unrolled(SIDE):
                        values[i, j] = h[square * SIDE + j, i] if keys_last else h[square * SIDE + i, j]
                index, rows, columns = corner(state, place, square)
                store_patch(state, index, values, 1, rows, columns, SIDE, SIDE, vector)

    @device_function
    def load_four(values: Array, array: Array, index: tuple[int, int, int], column: int) -> None:
        columns = 0 if array is None else array.shape[3] - column
        unpack(values, load_patch(array, (index[0], index[1], index[2], column), 1, 1, columns, 1, SIDE, vector))

    @device_function
    def load_keys(values: Array, array: Array, place: Place, step: int) -> Scalar:
        """A query or a key. Returns what it was multiplied by to normalise it."""
        square_sum = real(0)
        for square in unrolled(squares):
            load_four(values[square * SIDE :], array, index_at(place, step, place.key_head), first_key(place, square))
        if not normalize:
            return real(1)
        for i in unrolled(keys):
            square_sum += values[i] * values[i]
        factor = rsqrt(over_keys(square_sum) + real(NORM_EPSILON))
        for i in unrolled(keys):
            values[i] *= factor
        return factor

    @device_function
    def store_keys(parts: Array, place: Place, step: int, part: int, values: Array) -> None:
        """The sums over this strip's values."""
        for i in unrolled(keys):
            values[i] = over_values(values[i])
        row, time, _ = index_at(place, step, 0)
        for square in unrolled(squares):
            key = first_key(place, square)
            columns = parts.shape[3] - key if place.value % strip_values == 0 else 0
            store_patch(parts, (row, time, part, key), values[square * SIDE :], columns=columns, width=SIDE)

    @device_function
    def load_values(values: Array, array: Array, place: Place, step: int) -> None:
        load_four(values, array, index_at(place, step, place.head), place.value)

    @device_function
    def store_values(array: Array, place: Place, step: int, values: Array) -> None:
        row, time, head = index_at(place, step, place.head)
        columns = array.shape[3] - place.value if place.key_lane == 0 else 0
        store_patch(array, (row, time, head, place.value), values, columns=columns, width=SIDE, vector=vector)

    @device_function
    def load_gates(decays: Array, steps: Steps, place: Place, step: int) -> Scalar:
        """Returns the strength."""
        index = index_at(place, step, place.head)
        g, strength = gate(steps.gates, index, True)
        if per_key:
            for square in unrolled(squares):
                load_four(decays[square * SIDE :], steps.key_gates, index, first_key(place, square))
        for i in unrolled(keys):
            decays[i] = exp(decays[i] if per_key else g)
        return strength

    @device_function
    def predict(errors: Array, h: Array, decays: Array, k: Array) -> None:
        """Decays the state, and turns the values in `errors` into what is written."""
        for j in unrolled(SIDE):
            predicted = real(0)
            for i in unrolled(keys):
                h[i, j] *= decays[i]
                predicted += k[i] * h[i, j]
            if delta:
                errors[j] -= over_keys(predicted)

    @device_function
    def write(h: Array, k: Array, errors: Array, strength: Scalar) -> None:
        for j in unrolled(SIDE):
            written = strength * errors[j]
            for i in unrolled(keys):
                h[i, j] += k[i] * written

    moves = load_state, store_state, load_keys, store_keys, load_values, store_values, load_gates
    return Patches(own, over_keys, over_values, *moves, predict, write)

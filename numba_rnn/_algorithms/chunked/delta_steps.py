"""One chunk of the delta rule, forward and back, for a group that holds 64 values of the state in registers.

Every accumulator has the values down. So the state, the values and the output are always a product's left operand, and
go from one product to the next without leaving the registers. With a capital for a vector of factors, forward is

    new   = (values - (state @ erase_keys.T) * ERASE) @ inverse
    out   = (state @ queries.T) * READ + new @ mixing.T
    state = decay * state + (new * WRITE) @ keys

and the way back is its transpose:

    d_values = ((d_state @ keys.T) * WRITE + d_out @ mixing) @ inverse.T
    d_state  = decay * d_state + (d_out * READ) @ queries - (d_values * ERASE) @ erase_keys

Products run while the group goes on, so each is started as early and awaited as late as it can be.

Where keys are alike, as in a run of one token, large terms cancel and their rounding errors do not. Such a chunk
*refines* its products: it adds what rounding the left operand loses, and the *rest* of each tile that was itself
rounded. That is a second copy of the step, since branches within one would cost the quick case its registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32

from ..._cuda.language import Array, cuda, device_function, unrolled
from ..._cuda.tiles.accumulators import FRAGMENT, add_scaled_rows, copy, scale_columns_by_shared, scale_rows, zero
from ..._cuda.tiles.group import uniform
from ..._cuda.tiles.registers import Wide, registers_of
from .factors import state_decayer
from .plan import ALIKE, ERASE, READ, WRITE, Variant

_MINUS = float32(-1), float32(-1)


class Rests(NamedTuple):
    """Each fills a tile with the rest of an operand, from `(target, operand, work, step, i)`.

    None means that the rows are exact, or that the mixing matrix has its rest beside it, as the inverse has.
    """

    queries: Callable[..., None] | None = None
    keys: Callable[..., None] | None = None
    erase_keys: Callable[..., None] | None = None
    mixing: Callable[..., None] | None = None


class Operands(NamedTuple):
    """The first six give a tile in shared memory, from `(work, step, i)`."""

    queries: Callable[..., Array]
    keys: Callable[..., Array]
    erase_keys: Callable[..., Array]
    values: Callable[..., Array]
    mixing: Callable[..., Array]
    inverse: Callable[..., Array]
    staging: Callable[..., Array]
    store: Callable[..., None]  # (work, step, accumulator), for the step's result
    rests: Rests
    on_demand: bool  # whether a tile gives way to the next one at once, so that its product must end first


class _Products(NamedTuple):
    """Each starts a product, and takes `(result, left operand, work, step)`. Those from the state take a tile's too."""

    reading: Callable[..., None]  # of the state, by the queries, or on the way back by the keys
    writing: Callable[..., None]  # to the state, by the others
    erasing: Callable[..., None]
    mixing: Callable[..., None]
    solving: Callable[..., None]


@device_function
def _add_zero(accumulator: Array) -> None:
    """The assembler then rounds it again for its next product, and does not hold the last rounded copy until then."""
    for i in unrolled(FRAGMENT[0]):
        for j in unrolled(4):
            accumulator[i, j] += float32(0)


def _wide_of(variant: Variant, operands: Operands) -> Wide | None:
    """The assembler cannot keep a state in place for both wide and narrow products, so both steps use the same."""
    is_by_tile = operands.on_demand or operands.rests.keys
    return None if is_by_tile else registers_of(variant.tile_type).widening(variant.key_tiles)


def _products(variant: Variant, operands: Operands, back: bool, refines: bool) -> _Products:
    registers, staging = registers_of(variant.tile_type), operands.staging
    blocks = operands.on_demand or refines
    start, start_first = registers.mma if blocks else registers.start_mma, registers.start_first_mma
    finish, refine, key_tiles, parts = registers.finish_mma, registers.refine, variant.key_tiles, variant.parts
    wide: Any = _wide_of(variant, operands)

    def multiplier(transposed: bool, is_first: bool = False, matters: bool = True) -> Callable[..., None]:
        """It adds to the result, unless it `is_first`. It is refined only if its rounding `matters`."""

        @device_function
        def refined(result: Array, left: Array, tile: Array) -> None:
            if is_first:
                zero(result)
            refine(result, left, tile, staging(), transposed)
            start(result, left, tile, staging(), transposed)

        @device_function
        def first(result: Array, left: Array, tile: Array) -> None:
            start_first(result, left, tile, staging(), transposed)
            if blocks:
                finish(result)

        @device_function
        def later(result: Array, left: Array, tile: Array) -> None:
            start(result, left, tile, staging(), transposed)

        return refined if refines and matters else first if is_first else later

    def by_tile(multiply: Any, tile_of: Any, transposed: bool, fill_rest: Any) -> Callable[..., None]:
        @device_function
        def plainly(result: Array, left: Array, work: Any, step: int, i: int) -> None:
            multiply(result, left, tile_of(work, step, i))

        @device_function
        def with_rest(result: Array, left: Array, work: Any, step: int, i: int) -> None:
            tile = tile_of(work, step, i)
            multiply(result, left, tile)
            registers.sync()
            fill_rest(staging(), tile, work, step, i)
            registers.barrier()
            registers.mma(result, left, staging(), staging(), transposed)
            registers.sync()

        return with_rest if refines and fill_rest else plainly

    def reader(tile_of: Callable[..., Array], fill_rest: Any, matters: bool = True) -> Callable[..., None]:
        multiply_first = by_tile(multiplier(True, True, matters), tile_of, True, fill_rest)
        multiply = by_tile(multiplier(True, False, matters), tile_of, True, fill_rest)

        @device_function
        def read(found: Array, state: Array, work: Any, step: int, i: int) -> None:
            if i == 0:
                multiply_first(found, state[i], work, step, i)
            else:
                multiply(found, state[i], work, step, i)

        return read

    def writer(tile_of: Callable[..., Array], fill_rest: Any) -> Callable[..., None]:
        multiply = by_tile(multiplier(False, matters=not back), tile_of, False, fill_rest)

        @device_function
        def by_tiles(state: Array, values: Array, work: Any, step: int) -> None:
            for i in unrolled(key_tiles):
                multiply(state[i], values, work, step, i)

        @device_function
        def at_once(state: Array, values: Array, work: Any, step: int) -> None:
            if refines and not back:
                wide.refine(state, values, tile_of(work, step, 0), staging())
            wide.start(state, values, tile_of(work, step, 0))
            if refines:
                for i in unrolled(key_tiles):
                    finish(state[i])

        return at_once if wide else by_tiles

    queries, keys, erase_keys, _, mixing, inverse = operands[:6]
    rests = operands.rests
    by_mixing = by_tile(multiplier(not back, matters=not back), mixing, not back, None if back else rests.mixing)
    mixing_parts = parts if refines and not (back or rests.mixing) else 1
    by_rest_of_mixing = multiplier(True, matters=False)
    by_inverse, by_its_rest = multiplier(back, is_first=True), multiplier(back, matters=False)

    @device_function
    def mix(mixed: Array, values: Array, work: Any, step: int) -> None:
        by_mixing(mixed, values, work, step, 0)
        for part in unrolled(1, mixing_parts):
            by_rest_of_mixing(mixed, values, mixing(work, step, part))

    @device_function
    def solve(solved: Array, given: Array, work: Any, step: int) -> None:
        by_inverse(solved, given, inverse(work, step, 0))
        for part in unrolled(1, parts):
            by_its_rest(solved, given, inverse(work, step, part))

    if back:
        by_keys = reader(keys, rests.keys, matters=False)
        return _Products(by_keys, writer(queries, None), writer(erase_keys, rests.erase_keys), mix, solve)
    erasing = reader(erase_keys, rests.erase_keys, matters=False)
    return _Products(reader(queries, rests.queries), writer(keys, rests.keys), erasing, mix, solve)


def _step(variant: Variant, operands: Operands, back: bool, reads: bool, refines: bool) -> Callable[..., None]:
    products = _products(variant, operands, back, refines)
    start_reading, start_writing, start_erasing, start_mixing, start_solving = products
    registers, key_tiles = registers_of(variant.tile_type), variant.key_tiles
    values_at, store = operands.values, operands.store
    finish = registers.finish_mma
    finish_before_state = registers.finishing(1 if _wide_of(variant, operands) else key_tiles)
    decay = state_decayer(variant)
    is_crowded = variant.tile_type.roles  # so that registers hold the rounded copy of just one tile of the state

    @device_function
    def finish_state(state: Array) -> None:
        for i in unrolled(key_tiles):
            finish(state[i])

    @device_function
    def start_new_values(new: Array, held: Array, work: Any, step: int, factors: Array) -> None:
        """new = (values - held * ERASE) @ inverse"""
        values = cuda.local.array(FRAGMENT, float32)
        registers.read(values, values_at(work, step, 0), True)
        scale_columns_by_shared(held, factors[ERASE])
        add_scaled_rows(values, held, _MINUS)
        start_solving(new, values, work, step)

    @device_function
    def end_forward(state: Array, out: Array, new: Array, work: Any, step: int, factors: Array) -> None:
        if reads:
            start_mixing(out, new, work, step)  # out += new @ mixing.T
        else:
            copy(out, new)
        scale_columns_by_shared(new, factors[WRITE])
        start_writing(state, new, work, step)  # state += new @ keys
        if reads:
            finish_before_state(out)
        store(work, step, out)
        finish_state(state)

    @device_function
    def step_forward(state: Array, work: Any, step: int, factors: Array) -> None:
        held = cuda.local.array(FRAGMENT, float32)
        new = cuda.local.array(FRAGMENT, float32)
        out = cuda.local.array(FRAGMENT, float32)

        finish_state(state)  # it has ended, but the assembler cannot see that from within the loop
        for i in unrolled(key_tiles):
            start_erasing(held, state, work, step, i)  # held = state @ erase_keys.T
            if reads:
                start_reading(out, state, work, step, i)  # out = state @ queries.T
            decay(state[i], factors, i)
            if i == key_tiles - 1 or (reads and is_crowded):
                finish(held)
                if reads:
                    finish(out)
        start_new_values(new, held, work, step, factors)
        if reads:
            scale_columns_by_shared(out, factors[READ])
        finish(new)
        end_forward(state, out, new, work, step, factors)

    @device_function
    def refined_step_forward(state: Array, work: Any, step: int, factors: Array) -> None:
        """Its products end at once. It reads the state late, so that it holds no more registers than the other."""
        held = cuda.local.array(FRAGMENT, float32)
        new = cuda.local.array(FRAGMENT, float32)
        out = cuda.local.array(FRAGMENT, float32)

        finish_state(state)
        for i in unrolled(key_tiles):
            start_erasing(held, state, work, step, i)
        start_new_values(new, held, work, step, factors)
        for i in unrolled(key_tiles):
            if reads:
                _add_zero(state[i])
                start_reading(out, state, work, step, i)
            decay(state[i], factors, i)
        if reads:
            scale_columns_by_shared(out, factors[READ])
        end_forward(state, out, new, work, step, factors)

    @device_function
    def step_back(d_state: Array, work: Any, step: int, factors: Array) -> None:
        d_out = cuda.local.array(FRAGMENT, float32)
        d_new = cuda.local.array(FRAGMENT, float32)
        d_values = cuda.local.array(FRAGMENT, float32)
        erased = cuda.local.array(FRAGMENT, float32)

        finish_state(d_state)
        for i in unrolled(key_tiles):
            start_reading(d_new, d_state, work, step, i)  # d_new = d_state @ keys.T
            decay(d_state[i], factors, i)
        finish(d_new)
        scale_columns_by_shared(d_new, factors[WRITE])
        registers.read(d_out, values_at(work, step, 0), True)

        start_mixing(d_new, d_out, work, step)  # d_new += d_out @ mixing
        scale_columns_by_shared(d_out, factors[READ])
        start_writing(d_state, d_out, work, step)  # d_state += d_out @ queries
        finish_before_state(d_new)

        start_solving(d_values, d_new, work, step)  # d_values = d_new @ inverse.T
        finish(d_values)
        finish_state(d_state)
        copy(erased, d_values)
        scale_rows(erased, _MINUS)
        scale_columns_by_shared(erased, factors[ERASE])

        start_erasing(d_state, erased, work, step)  # d_state -= d_values @ erase_keys
        store(work, step, d_values)
        finish_state(d_state)

    return step_back if back else refined_step_forward if refines else step_forward


def delta_step(variant: Variant, operands: Operands, back: bool, reads: bool) -> Callable[..., None]:
    """`step(state, work, step, factors)`. One forward that never `reads` the state has the new values as its result."""
    quick_step = _step(variant, operands, back, reads, refines=False)
    if variant.tile_type.operand == "float32":
        return quick_step
    refined_step = _step(variant, operands, back, reads, refines=True)

    @device_function
    def take_step(state: Array, work: Any, step: int, factors: Array) -> None:
        if uniform(factors[ALIKE, 0]) > 0:
            refined_step(state, work, step, factors)
        else:
            quick_step(state, work, step, factors)

    return take_step

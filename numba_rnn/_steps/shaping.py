"""What moves, joins and reduces the axes of traced arrays. Each keeps track of the batch axis."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import Shape, known_when_compiling
from .traced import BOOLEAN, FLOATING, INTEGER, StepError, Traced, are_whole, is_array, mixes_sequences, tracer_of


def axis_of(x: Any, axis: int, more: int = 0) -> int:
    rank = max(x.ndim + more, 1)
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for an array of shape {tuple(x.shape)}")
    return operator.index(axis) % rank


def axes_of(x: Traced, axes: Any) -> list[int]:
    """None means all."""
    listed = range(x.ndim) if axes is None else axes if isinstance(axes, (list, tuple)) else [axes]
    return [axis_of(x, axis) for axis in listed] if x.ndim else []


def listed(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """Sizes or axes, given one by one or in one tuple."""
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)) else tuple(sizes)


def _within_sequence(x: Traced, axis: int, verb: str) -> None:
    if axis == x.axis:
        raise mixes_sequences(f"it {verb} the batch axis")


def reshape(x: Traced, shape: Sequence[int]) -> Traced:
    total, known = math.prod(x.shape), math.prod([size for size in shape if size != -1])
    sizes = [total // max(known, 1) if size == -1 else size for size in shape]
    if math.prod(sizes) != total:
        raise ValueError(f"an array of shape {x.shape} cannot take the shape {tuple(shape)}")
    axis = None
    if x.axis is not None:
        before, batch = math.prod(x.shape[: x.axis]), x.tracer.batch
        fitting = [i for i, size in enumerate(sizes) if math.prod(sizes[:i]) == before and size != 1]
        if not fitting or sizes[fitting[0]] % batch:
            raise mixes_sequences(f"no axis of the shape {tuple(sizes)} has the batch of {x.shape} outermost")
        axis = fitting[0]
        sizes[axis] //= batch
    return x.view_as_symbol(x.symbol.reshape(tuple([operator.index(size) for size in sizes])), axis)


def unsqueeze(x: Traced, axis: int) -> Traced:
    axis, shape = axis_of(x, axis, more=1), x.symbol.shape
    batch_axis = x.axis + 1 if x.axis is not None and x.axis >= axis else x.axis
    return x.view_as_symbol(x.symbol.reshape((*shape[:axis], 1, *shape[axis:])), batch_axis)


def squeeze(x: Traced, axes: Any = None) -> Traced:
    dropped = [axis for axis in axes_of(x, axes) if axis != x.axis and x.symbol.shape[axis] == 1]
    shape = tuple([size for axis, size in enumerate(x.symbol.shape) if axis not in dropped])
    batch_axis = None if x.axis is None else x.axis - len([axis for axis in dropped if axis < x.axis])
    return x.view_as_symbol(x.symbol.reshape(shape), batch_axis)


def permute(x: Traced, axes: Sequence[int]) -> Traced:
    order = tuple(axes_of(x, list(axes)))
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"the axes {tuple(axes)} are not those of an array of shape {x.shape}")
    return x.view_as_symbol(x.symbol.transpose(order), None if x.axis is None else order.index(x.axis))


def swapaxes(x: Traced, one: int, other: int) -> Traced:
    one, other = axis_of(x, one), axis_of(x, other)
    return permute(x, [other if axis == one else one if axis == other else axis for axis in range(x.ndim)])


def moveaxis(x: Traced, source: int, destination: int) -> Traced:
    axes = [axis for axis in range(x.ndim) if axis != axis_of(x, source)]
    axes.insert(axis_of(x, destination), source)
    return permute(x, axes)


def expand(x: Traced, shape: Sequence[int]) -> Traced:
    added = len(shape) - x.ndim
    sizes = [x.shape[i - added] if size == -1 else size for i, size in enumerate(shape)]
    axis = None if x.axis is None else x.axis + added
    if axis is not None:
        if sizes[axis] != x.shape[axis - added]:
            raise ValueError(f"an array of shape {x.shape} does not broadcast to {tuple(shape)}")
        sizes[axis] = x.symbol.shape[axis - added]
    return x.view_as_symbol(x.symbol.broadcast(tuple([operator.index(size) for size in sizes])), axis)


def repeat(x: Traced, axis: int, times: int, each_entry: bool) -> Traced:
    """Either each entry along the axis, or the whole of it."""
    if times == 1:
        return x
    if not each_entry:
        _within_sequence(x, axis, "repeats")
    place = axis + int(each_entry)
    copies = expand(unsqueeze(x, place), (*x.shape[:place], times, *x.shape[place:]))
    return reshape(copies, (*x.shape[:axis], times * x.shape[axis], *x.shape[axis + 1 :]))


def narrow(x: Traced, axis: int, start: int, stop: int) -> Traced:
    if start == 0 and stop == x.shape[axis]:
        return x
    _within_sequence(x, axis, "takes part of")
    return x.view_as_symbol(x.symbol.slice(axis, operator.index(start), operator.index(max(stop, start))), x.axis)


def flip(x: Traced, axes: Any = None) -> Traced:
    for axis in axes_of(x, axes):
        _within_sequence(x, axis, "reverses")
        x = x.view_as_symbol(x.symbol.flip(axis), x.axis)
    return x


def roll(x: Traced, shifts: Any, axes: Any = None) -> Traced:
    if axes is None:
        return reshape(roll(reshape(x, (-1,)), shifts, 0), x.shape)
    for shift, axis in zip(listed([shifts]), axes_of(x, axes), strict=True):
        size = x.shape[axis]
        cut = size - shift % size
        x = concat([narrow(x, axis, cut, size), narrow(x, axis, 0, cut)], axis)
    return x


def split(x: Traced, axis: int, sizes: Sequence[int]) -> tuple[Traced, ...]:
    axis = axis_of(x, axis)
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"the sizes {list(sizes)} do not add up to axis {axis} of an array of shape {x.shape}")
    return tuple([narrow(x, axis, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))])


def select(x: Traced, axis: int, index: int) -> Traced:
    axis = axis_of(x, axis)
    size = x.shape[axis]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for axis {axis} of an array of shape {x.shape}")
    return squeeze(narrow(x, axis, index % size, index % size + 1), axis)


def _take(x: Traced, axis: int, indices: Sequence[int]) -> Traced:
    return concat([unsqueeze(select(x, axis, index), axis) for index in indices], axis)


@known_when_compiling
def _bounds(start: Any, stop: Any, step: Any, size: Any) -> tuple[int, int, int]:
    return slice(start, stop, step).indices(size)


def _every_nth(x: Traced, axis: int, cut: slice) -> Traced:
    if cut.start is None and cut.stop is None and cut.step is None:
        return x
    start, stop, step = _bounds(
        *[each if each is None else operator.index(each) for each in (cut.start, cut.stop, cut.step, x.shape[axis])]
    )
    count, size = len(range(start, stop, step)), x.shape[axis]
    if step == 1 or not count:
        return narrow(x, axis, max(start, 0), max(start, 0) + count)
    if step < 0:
        return _every_nth(flip(x, axis), axis, slice(size - 1 - start, size - 1 - stop, -step))
    first = min(start, size - count * step)
    if first < 0:
        return _take(x, axis, range(start, stop, step))
    whole = narrow(x, axis, first, first + count * step)
    return select(reshape(whole, (*x.shape[:axis], count, step, *x.shape[axis + 1 :])), axis + 1, start - first)


def index(x: Traced, key: Any) -> Traced:
    keys = list(key) if isinstance(key, tuple) else [key]
    if not isinstance(x, Traced) or tracer_of(keys) is not None:
        raise StepError("it indexes by a value. Look it up before the scan and pass it as an input, or use where")
    keys = [each.tolist() if is_array(each) else each for each in keys]
    lists = [each for each in keys if isinstance(each, (list, range))]
    is_mixed = lists and (lists[1:] or any([isinstance(each, (int, np.integer)) for each in keys]))
    is_mask = any([isinstance(entry, (bool, list)) for each in lists for entry in each])
    if is_mixed or is_mask or any([isinstance(each, bool) for each in keys]):
        raise StepError("it indexes by a mask or by several arrays. Use where, or one list of constants")
    axis = 0
    for each in keys:
        if each is Ellipsis:
            axis += x.ndim - axis - len([later for later in keys[keys.index(Ellipsis) + 1 :] if later is not None])
        elif each is None:
            x, axis = unsqueeze(x, axis), axis + 1
        elif isinstance(each, (slice, list, range)):
            x = _every_nth(x, axis_of(x, axis), each) if isinstance(each, slice) else _take(x, axis, each)
            axis += 1
        else:
            x = select(x, axis, operator.index(each))
    return x


def concat(parts: Sequence[Any], axis: int) -> Traced:
    tracer = tracer_of(parts)
    axis = axis_of(parts[0], axis)
    batched = [each for each in parts if isinstance(each, Traced) and each.axis is not None]
    batch_axis = batched[0].axis if batched else None
    lifted = [tracer.lifted(each, batch_axis) for each in parts]
    if batch_axis == axis or any([each.axis != batch_axis for each in lifted]):
        raise mixes_sequences("it joins arrays along the batch axis, or their batch axes differ")
    symbol = tracer.graph.concat([each.symbol for each in lifted], axis)
    symbol = symbol != 0 if all([each.kind == BOOLEAN for each in lifted]) else symbol
    return Traced(tracer, symbol, batch_axis, any([each.varies for each in lifted]), is_integer=are_whole(lifted))


def stack(parts: Sequence[Any], axis: int) -> Traced:
    lifted, _ = tracer_of(parts).aligned(parts)
    return concat([unsqueeze(each, axis) for each in lifted], axis)


def reduce(operation: str, x: Traced, axes: Any, keeps_axes: bool) -> Traced:
    reduced = axes_of(x, axes)
    for axis in reduced:
        _within_sequence(x, axis, "reduces over")
    x.check_usable()
    symbol = x.symbol.reduce(operation, reduced)
    symbol = symbol != 0 if operation == "max" and x.kind == BOOLEAN else symbol
    result = Traced(x.tracer, symbol, x.axis, x.varies, is_integer=x.kind != FLOATING)
    return result if keeps_axes else squeeze(result, reduced)


def positions(x: Traced, axis: int) -> Traced:
    """Each entry's index along that axis."""
    _within_sequence(x, axis, "counts along")
    return Traced(x.tracer, x.tracer.graph.positions(x.symbol.shape, axis), None, False)


def filled(x: Traced, shape: Shape, value: Any) -> Traced:
    """A new array. If its first axis is as long as the batch, that is the batch axis."""
    tracer = x.tracer
    axis = (
        x.axis if tuple(shape) == x.shape else 0 if tracer.batch != 1 and shape and shape[0] == tracer.batch else None
    )
    own = tuple([operator.index(size // tracer.batch if i == axis else size) for i, size in enumerate(shape)])
    entry = tracer.lifted(value)
    return Traced(tracer, entry.symbol.broadcast(own), axis, axis is not None, is_integer=entry.kind == INTEGER)

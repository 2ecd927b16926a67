"""The instructions behind arrays in shared memory, and the `primitives` that move their vectors."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import types

from ..language import VECTOR_BYTES, SharedArray
from .emitter import BYTE, I32, I64, Emitter, Lowered, Type, Value, constants, lowered


def read_vector(typing: Any, values: Type, shared: Type, index: Type, size: Type) -> Lowered:
    if not constants(size) or values.dtype != shared.dtype:
        return None

    def emit(code: Emitter) -> None:
        for source, targets in code.vectors(1, 0, size.literal_value):
            vector = code.builder.load(source, align=min(VECTOR_BYTES, size.literal_value * values.dtype.bitwidth // 8))
            for j, target in enumerate(targets):
                code.builder.store(code.builder.extract_element(vector, I32(j)), target)

    return lowered(types.none(values, shared, index, size), emit)


def write_vector(typing: Any, shared: Type, index: Type, size: Type, values: Type) -> Lowered:
    if not constants(size) or values.dtype != shared.dtype:
        return None

    def emit(code: Emitter) -> None:
        for target, sources in code.vectors(0, 3, size.literal_value):
            vector = target.type.pointee(ir.Undefined)
            for j, source in enumerate(sources):
                vector = code.builder.insert_element(vector, code.builder.load(source), I32(j))
            code.builder.store(vector, target, align=min(VECTOR_BYTES, size.literal_value * values.dtype.bitwidth // 8))

    return lowered(types.none(shared, index, size, values), emit)


def shared_array(array: SharedArray, dtype: Type) -> Callable[..., Lowered]:
    """The intrinsic that gives `array`, or a warp's copy of it: a window on the block's dynamic shared memory."""
    result = types.Array(dtype, len(array.shape), "C")

    def emit(code: Emitter) -> Value:
        builder, name = code.builder, "numba_rnn_shared"
        memory = builder.module.globals.get(name)
        if memory is None:
            memory = ir.GlobalVariable(builder.module, ir.ArrayType(BYTE, 0), name, addrspace=3)
            memory.linkage, memory.align = "external", array.memory.alignment
        warp = code.argument(0, types.int32) if array.memory.per_warp else I32(0)
        offset = builder.add(builder.mul(warp, I32(array.memory.bytes)), I32(array.offset))
        start = builder.gep(builder.addrspacecast(memory, BYTE.as_pointer()), [offset], inbounds=True)
        view = code.context.make_array(result)(code.context, builder)
        itemsize = array.dtype.itemsize
        code.context.populate_array(
            view,
            data=builder.bitcast(start, view.data.type),
            shape=[I64(extent) for extent in array.shape],
            strides=[I64(itemsize * math.prod(array.shape[axis + 1 :])) for axis in range(result.ndim)],
            itemsize=I64(itemsize),
            meminfo=None,
        )
        return view._getvalue()

    if array.memory.per_warp:
        return lambda typing, warp: lowered(result(warp), emit)
    return lambda typing: lowered(result(), emit)

"""What `range` and `unrolled` mean in a kernel: a 32-bit counter and one comparison.

numba's own keeps two 64-bit counters behind a branch, which costs a dozen instructions a round, and hides from
LLVM that an index is never negative.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, models, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cudaimpl import lower
from numba.cuda.extending import intrinsic, register_model


class Counter(types.SimpleIteratorType):
    def __init__(self, unrolls: bool) -> None:
        self.unrolls = unrolls
        super().__init__(f"numba_rnn_counter_{unrolls}", types.int32)


@register_model(Counter)
class _CounterModel(models.StructModel):
    def __init__(self, manager: Any, kind: Counter) -> None:
        members = [("position", types.EphemeralPointer(types.int32)), ("stop", types.int32), ("step", types.int32)]
        super().__init__(manager, kind, members)


def _counting(kind: Counter) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
        values = [context.cast(builder, value, source, types.int32) for value, source in given]
        zero, one = (context.get_constant(types.int32, value) for value in (0, 1))
        counter = context.make_helper(builder, kind)
        start, counter.stop, counter.step = (zero, *values, one) if len(values) == 1 else (*values, one)[:3]
        counter.position = cgutils.alloca_once_value(builder, start)
        return counter._getvalue()

    return intrinsic(lambda typing, *bounds: (kind(types.StarArgTuple.from_types(bounds)), codegen))


counted_range = _counting(Counter(unrolls=False))
unrolled_range = _counting(Counter(unrolls=True))


def _ask_to_unroll(builder: Any) -> None:
    """LLVM reads the request from the branches back to the loop's head, which numba has yet to write."""
    head = builder.block
    module = builder.module
    terminate = builder._set_terminator
    request = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.full")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, request

    def tagging(branch: Any) -> Any:
        if any(operand is head for operand in branch.operands):
            branch.set_metadata("llvm.loop", loop)
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], True)  # or it is merged away, with the request
        return terminate(branch)

    builder._set_terminator = tagging


@lower("iternext", Counter)
@iternext_impl(RefType.BORROWED)
def _advance(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    if signature.args[0].unrolls:
        _ask_to_unroll(builder)
    counter = context.make_helper(builder, signature.args[0], arguments[0])
    position = builder.load(counter.position)
    stop = counter.stop
    step = counter.step
    rising = builder.icmp_signed(">", step, step.type(0))
    below = builder.icmp_signed("<", position, stop)
    above = builder.icmp_signed(">", position, stop)
    result.set_valid(builder.select(rising, below, above))
    result.yield_(position)
    builder.store(builder.add(position, step, flags=["nsw"]), counter.position)

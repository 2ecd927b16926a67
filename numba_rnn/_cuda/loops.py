"""What `range` means in a kernel: a 32-bit counter and one comparison.

numba's own keeps two 64-bit counters behind a branch, which costs a dozen instructions a round, and hides from
LLVM that an index is never negative.
"""

from typing import Any

from numba.cuda import cgutils, models, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cudaimpl import lower
from numba.cuda.extending import intrinsic, register_model


class Counter(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("numba_rnn_counter", types.int32)


@register_model(Counter)
class _CounterModel(models.StructModel):
    def __init__(self, manager: Any, kind: Counter) -> None:
        members = [("position", types.EphemeralPointer(types.int32)), ("stop", types.int32), ("step", types.int32)]
        super().__init__(manager, kind, members)


@intrinsic
def counted_range(typing: Any, *bounds: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
        values = [context.cast(builder, value, kind, types.int32) for value, kind in given]
        zero, one = (context.get_constant(types.int32, value) for value in (0, 1))
        counter = context.make_helper(builder, Counter())
        start, counter.stop, counter.step = (zero, *values, one) if len(values) == 1 else (*values, one)[:3]
        counter.position = cgutils.alloca_once_value(builder, start)
        return counter._getvalue()

    return Counter()(types.StarArgTuple.from_types(bounds)), codegen


@lower("iternext", Counter)
@iternext_impl(RefType.BORROWED)
def _advance(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    counter = context.make_helper(builder, Counter(), arguments[0])
    position, stop, step = builder.load(counter.position), counter.stop, counter.step
    rising = builder.icmp_signed(">", step, step.type(0))
    below, above = builder.icmp_signed("<", position, stop), builder.icmp_signed(">", position, stop)
    result.set_valid(builder.select(rising, below, above))
    result.yield_(position)
    builder.store(builder.add(position, step, flags=["nsw"]), counter.position)

"""Lets torch.compile follow a step's operators.

Its tracer, Dynamo, has no `~` or `@` for an object that is no tensor. And where a tensor stands on the right of such an
object, it may swap the two. So an operator with a traced array on its left goes straight to that array's method.
"""

import functools
import operator
from typing import Any

from .graph import known_when_compiling
from .traced import Traced

_NAMES = "add sub mul truediv floordiv mod pow matmul and or xor lt le gt ge eq ne invert"
_METHODS = {getattr(operator, f"__{name}__"): f"__{name}__" for name in f"{_NAMES} iadd isub imul itruediv".split()}


@known_when_compiling
def prepare() -> None:
    _route_operators()


@functools.cache
def _route_operators() -> None:
    from torch._dynamo.symbolic_convert import compare_op_handlers
    from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

    original = BuiltinVariable.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_ours = args and type(args[0]) is UserDefinedObjectVariable and args[0].value_type is Traced
        if is_ours and self.fn in _METHODS:
            return args[0].call_method(tx, _METHODS[self.fn], list(args[1:]), {})
        return original(self, tx, args, kwargs)

    BuiltinVariable.call_function = call_function  # type: ignore[method-assign]
    for symbol, handler in compare_op_handlers.items():  # these were bound when Dynamo was imported
        if getattr(handler, "__func__", None) is original:
            compare_op_handlers[symbol] = handler.__self__.call_function

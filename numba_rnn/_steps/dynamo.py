"""Lets torch.compile follow a step's operators, and its questions about types.

Its tracer, Dynamo, has no `~` or `@` for an object that is no tensor. And where a tensor stands on the right of such an
object, it may swap the two. So an operator with a traced array on its left goes straight to that array's method.
Nor does it ask an object for its class, so it is told that a traced array counts as a tensor.
"""

import functools
import operator
from typing import Any

from .callers import is_ours
from .graph import known_when_compiling
from .traced import WITH_IN_PLACE_FORMS, Traced

_NAMES = (
    *WITH_IN_PLACE_FORMS,
    *[f"i{name}" for name in WITH_IN_PLACE_FORMS],
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "invert",
)
_METHODS = {getattr(operator, f"__{name}__"): f"__{name}__" for name in _NAMES}


@known_when_compiling
def prepare() -> None:
    _route_operators()


@functools.cache
def _route_operators() -> None:
    import torch
    from torch._dynamo.symbolic_convert import compare_op_handlers
    from torch._dynamo.variables import BuiltinVariable, TorchInGraphFunctionVariable, UserDefinedObjectVariable

    original = BuiltinVariable.call_function
    handlers = TorchInGraphFunctionVariable._get_handlers()
    is_tensor = handlers[torch.is_tensor]

    def is_traced(variable: Any) -> bool:
        return type(variable) is UserDefinedObjectVariable and variable.value_type is Traced

    def as_tensor(tx: Any, variable: Any) -> Any:
        return variable.call_method(tx, "_like", [], {}) if is_traced(variable) else variable

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if args and is_traced(args[0]) and self.fn in _METHODS:
            return args[0].call_method(tx, _METHODS[self.fn], list(args[1:]), {})
        result = original(self, tx, args, kwargs)
        if self.fn is isinstance and is_traced(args[0]) and not is_ours(tx.f_code) and not result.as_python_constant():
            return original(self, tx, [as_tensor(tx, args[0]), args[1]], kwargs)
        return result

    handlers[torch.is_tensor] = lambda self, tx, variable: is_tensor(self, tx, as_tensor(tx, variable))
    BuiltinVariable.call_function = call_function  # type: ignore[method-assign]
    for symbol, handler in compare_op_handlers.items():  # these were bound when Dynamo was imported
        if getattr(handler, "__func__", None) is original:
            compare_op_handlers[symbol] = handler.__self__.call_function

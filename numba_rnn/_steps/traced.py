"""The arrays that a step sees while it is traced. They answer torch's and NumPy's dispatch protocols.

The graph describes one sequence. So a traced array remembers which of its axes has the batch as its outer factor, and
its symbol has that axis without it. Whatever would move values from one sequence to another is refused.
"""

import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from .callers import is_in_isinstance
from .graph import Graph, Node, Shape, Symbol, is_compiling, known_when_compiling

Function = Callable[..., Any]
# What each name means: in torch, in NumPy, and in `numba_rnn.math` and as an operator. `spellings` fills them.
TORCH: dict[str, Function] = {}
NUMPY: dict[str, Function] = {}
OWN: dict[str, Function] = {}
REMEDIES: dict[str, str] = {}
_NOT_ARRAYS = int, float, slice, list, tuple, range, numbers.Number, np.generic
# The keywords by which the libraries take operands, in the order that they have wherever they meet.
_OPERANDS = (
    "condition", "input", "tensors", "tensor", "a", "b", "x1", "x2", "mat1", "batch1", "tensor1", "mat2", "batch2",
    "tensor2", "other", "exponent",
)  # fmt: skip
_TORCH_S_ALIASES = dict(axis="dim", keepdims="keepdim")
CUSTOM_GRADIENT = (
    "it turns gradients off, or calls a torch.autograd.Function, whose backward cannot be traced. Use detach, or "
    "numba_rnn.math.with_gradient_of for a surrogate gradient"
)


class StepError(TypeError):
    """A step did something that cannot be traced. The message has the remedy."""


def mixes_sequences(how: str) -> StepError:
    return StepError(f"it mixes sequences: {how}. Each sequence must be independent of the others in the batch")


def is_array(value: Any) -> bool:
    if value is None or value is Ellipsis or isinstance(value, (*_NOT_ARRAYS, Traced)):
        return False  # torch.compile cannot ask some of these for their attributes
    return isinstance(value, np.ndarray) or (hasattr(value, "ndim") and hasattr(value, "device"))


def _is_grad_enabled() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.is_grad_enabled()


def is_boolean(array: Any) -> bool:
    return str(array.dtype) in ("bool", "torch.bool")


class Tracer:
    """One call of a step. `like` is one of the caller's arrays, or None for a step of single units."""

    def __init__(self, graph: Graph, batch: int = 1, like: Any = None) -> None:
        self.graph = graph
        self.batch = batch
        self.like = like
        self.names = NUMPY if like is not None and not hasattr(like, "requires_grad") else TORCH
        self.differentiates = _is_grad_enabled()
        self.closed_over: list[Any] = []
        self.never_negative: list[Any] = []  # tensors that the step has made from those
        self.identities: list[Any] = []  # and those that it has made as identity matrices
        self.for_each_sequence: list[Any] = []  # those that have a batch axis, which is here their first

    def given(self, kind: str, index: int, array: Any, shape: Sequence[int], axis: int | None) -> "Traced":
        symbol = self.graph.add(Node(kind, (), index, tuple([operator.index(size) for size in shape])))
        symbol = symbol != 0 if is_boolean(array) else symbol
        symbol = abs(symbol) if any([array is each for each in self.never_negative]) else symbol
        if any([array is each for each in self.identities]) and tuple(shape[-2:]) == tuple(array.shape[-2:]):
            rows, columns = [self.graph.positions(symbol.shape[-2:], axis) for axis in (0, 1)]
            symbol = self.graph.real(rows == columns).broadcast(symbol.shape)
        return Traced(self, symbol, None if self.batch == 1 else axis, kind != "parameter")

    def lifted(self, value: Any, axis: int | None = None) -> "Traced":
        """Any operand. `axis` is the one of an array that the operation takes for the batch's."""
        if isinstance(value, Traced):
            if value.tracer is not self:
                raise StepError("a value from another call of a step was used; keep what must last in the state")
            value.check_usable()
            return value
        if not is_array(value):
            is_flag = isinstance(value, (bool, np.bool_))
            return Traced(self, self.graph.condition(value, "") if is_flag else self.graph.real(value), None, False)
        if self.like is None:
            raise StepError(
                f"a value of type {type(value).__name__} was used; expected a Python number, or a value made from the "
                "step's arguments. Arrays go in x or parameters"
            )
        if axis is not None and axis >= 0 and value.shape[axis] != 1 and value.shape[axis] % self.batch == 0:
            shape = *value.shape[:axis], value.shape[axis] // self.batch, *value.shape[axis + 1 :]
            by_sequence = value.reshape((*shape[:axis], self.batch, *shape[axis:]))
            for inner in range(axis, 0, -1):
                by_sequence = by_sequence.swapaxes(inner, inner - 1)
            self.for_each_sequence.append(by_sequence)
            return self.given("fixed", len(self.for_each_sequence) - 1, value, shape, axis)
        known = [i for i, each in enumerate(self.closed_over) if each is value]
        if not known:
            self.closed_over.append(value)
        return self.given("parameter", known[0] if known else len(self.closed_over) - 1, value, value.shape, None)

    def aligned(self, operands: Sequence[Any]) -> tuple[list["Traced"], int | None]:
        """Operands that broadcast together, and their batch axis, counted from the end."""
        place = None
        for each in operands:
            if isinstance(each, Traced) and each.axis is not None:
                own = each.axis - each.ndim, each.symbol.shape[each.axis]
                if place is not None and own != place:
                    raise mixes_sequences("one operand's batch axis meets another axis of the other")
                place = own
        if place is None:
            return [self.lifted(each) for each in operands], None
        lifted = [self.lifted(each, each.ndim + place[0] if is_array(each) else None) for each in operands]
        for each in lifted:
            if each.axis is None and each.ndim + place[0] >= 0 and each.shape[place[0]] != 1:
                raise ValueError(f"an array of shape {each.shape} does not broadcast with a batch of {self.batch}")
        return lifted, place[0]


def tracer_of(values: Any) -> Any:
    """That of the first traced array in any nest of lists and tuples, or None."""
    for value in values:
        found = (
            tracer_of(value)
            if isinstance(value, (list, tuple))
            else value.tracer
            if isinstance(value, Traced)
            else None
        )
        if found is not None:
            return found
    return None


def elementwise(function: Function, *operands: Any) -> "Traced":
    """`function` takes symbols."""
    tracer = tracer_of(operands)
    lifted, axis = tracer.aligned(operands)
    symbol = function(*[each.symbol for each in lifted])
    varies = any([each.varies for each in lifted])
    return Traced(tracer, symbol, None if axis is None else axis + len(symbol.shape), varies)


@known_when_compiling
def name_of(function: Any) -> str:
    return getattr(function, "__name__", "")


def called(names: dict[str, Function], name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if keywords:
        arguments = [*arguments, *[keywords[each] for each in _OPERANDS if each in keywords]]
        aliases = _TORCH_S_ALIASES if names is TORCH else {}
        keywords = {aliases.get(each, each): value for each, value in keywords.items() if each not in _OPERANDS}
    if name in names:
        return names[name](*arguments, **keywords)
    in_place = name[:-1] if name.endswith("_") and not name.endswith("__") else ""
    if in_place in names and isinstance(arguments[0], Traced):
        return arguments[0].become(names[in_place](*arguments, **keywords))
    if in_place in names or name.startswith("__i"):
        raise StepError("it changes an array that it closes over; keep what must last in the state")
    remedy = REMEDIES.get(in_place or name, "Write it from the operations that the manual's page on scan lists")
    raise StepError(f"`{name}` cannot be traced. {remedy}")


def _operator(name: str, swapped: bool = False) -> Function:
    def method(*operands: Any) -> "Traced":
        return OWN[name](*(operands[::-1] if swapped else operands))

    return method


def _in_place(name: str) -> Function:
    def method(self: "Traced", other: Any) -> "Traced":
        result = OWN[name](self, other)
        return result if self.tracer.like is None else self.become(result)  # a unit's value is a number

    return method


class Traced:
    """Stands for an array while a step is traced. It `varies` unless it follows from parameters alone."""

    def __init__(
        self, tracer: Tracer, symbol: Symbol, axis: int | None, varies: bool, base: "Traced | None" = None
    ) -> None:
        self.tracer = tracer
        self.symbol = symbol
        self.axis = axis
        self.varies = varies
        self.ndim = len(symbol.shape)
        self.changes: list[int] = [0] if base is None else base.changes  # in place, of the memory that views share
        self.seen = self.changes[0]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._like()) if is_in_isinstance(sys._getframe(1)) else Traced

    def _like(self) -> Any:
        """What it stands for, when a step asks for its type."""
        return self if self.tracer.like is None else self.tracer.like

    @property
    def shape(self) -> Shape:
        return tuple([size * self.tracer.batch if i == self.axis else size for i, size in enumerate(self.symbol.shape)])

    @property
    def dtype(self) -> Any:
        if not self.symbol.node.is_condition:
            return self.tracer.like.dtype
        return (self.tracer.like.reshape(-1)[:0] != 0).dtype

    @property
    def device(self) -> Any:
        return self.tracer.like.device

    @property
    def is_cuda(self) -> bool:
        return self.tracer.like.is_cuda

    @property
    def size(self) -> Any:
        """A method in torch, and a number in NumPy."""
        return self._size if self.tracer.names is TORCH else int(np.prod(self.shape))

    def _size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    T = property(lambda self: OWN["reversed_axes"](self))
    mT = mH = property(lambda self: TORCH["swapaxes"](self, -1, -2))
    real = property(lambda self: self)
    data = property(lambda self: TORCH["detach"](self))

    def view_as_symbol(self, symbol: Symbol, axis: int | None) -> "Traced":
        self.check_usable()
        return Traced(self.tracer, symbol, axis, self.varies, base=self)

    def become(self, result: "Traced") -> "Traced":
        """An operation in place."""
        if result.symbol.shape != self.symbol.shape:
            raise ValueError(f"an operation in place changes the shape from {self.shape} to {result.shape}")
        self.symbol, self.axis, self.varies = result.symbol, result.axis, result.varies
        self.changes[0] += 1
        self.seen = self.changes[0]
        return self

    def check_usable(self) -> None:
        if self.seen != self.changes[0]:
            raise StepError("it uses an array after changing a view of it in place. Write `a = a + b` for `a += b`")
        if self.tracer.differentiates and not _is_grad_enabled():
            raise StepError(CUSTOM_GRADIENT)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return called(TORCH, name_of(function), arguments, keywords or {})

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return called(NUMPY, name, arguments, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return called(NUMPY, function.__name__, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("tracer", "requires_grad"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: called(self.tracer.names, name, (self, *arguments), keywords)

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", swapped=True), _in_place("add")
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("sub", swapped=True), _in_place("sub")
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul", swapped=True), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("div"), _operator("div", swapped=True), _in_place("div")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", swapped=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", swapped=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", swapped=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", swapped=True)
    __xor__, __rxor__ = _operator("logical_xor"), _operator("logical_xor", swapped=True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, ("lt", "le", "gt", "ge", "eq", "ne"))
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __getitem__ = _operator("__getitem__")
    __hash__ = object.__hash__

    def __pos__(self) -> "Traced":
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return iter(TORCH["unbind"](self))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise StepError("it assigns to part of an array. Build the new array with cat, stack or where")

    def __bool__(self) -> NoReturn:
        raise StepError(
            "it branches on a value, as `if`, `and`, `or`, `not`, `min` and `max` do. Use where(condition, a, b), "
            "`&`, `|`, `~`, minimum or maximum"
        )

    def __float__(self) -> NoReturn:
        raise StepError("it needs a value as a Python number. Use the functions of numba_rnn.math, torch or NumPy")

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise StepError("it makes a NumPy array of a traced one. Use stack or concatenate")

    def __repr__(self) -> str:
        return "<a traced array>" if is_compiling() else self.tracer.graph.describe(self.symbol)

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
WITH_IN_PLACE_FORMS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"
_TORCH_S_ALIASES = dict(axis="dim", keepdims="keepdim")
BOOLEAN, INTEGER, FLOATING = KINDS = "boolean", "integer", "floating"  # each can hold the values of those before it
_KEEPING_INTEGERS = "+", "-", "*", "where", "maximum", "minimum", "abs", "negative", "relu", "floor", "with_gradient_of"
_ALIKE_IN_ALL = "is_cuda", "is_cpu", "is_meta", "is_mps", "is_nested", "is_quantized", "is_sparse", "layout"
_LISTED = "Write it from the operations that the manual's page on scan lists"
_CHANGES_ANOTHER = (
    "it changes in place an array that is not this step's own. Write `a = a + b` for `a += b`, and keep what must last "
    "in the state"
)
CUSTOM_GRADIENT = (
    "it turns gradients off, or calls a torch.autograd.Function, whose backward cannot be traced. Use detach, or "
    "numba_rnn.math.with_gradient_of for a surrogate gradient"
)


class StepError(TypeError):
    """A step did something that cannot be traced. The message has the remedy."""


def mixes_sequences(how: str) -> StepError:
    return StepError(f"it mixes sequences: {how}. Each sequence must be independent of the others in the batch")


def is_array(value: Any) -> bool:
    if value is None or value is Ellipsis or isinstance(value, (Traced, *_NOT_ARRAYS)):
        return False  # torch.compile cannot ask some of these for their attributes
    return isinstance(value, np.ndarray) or (hasattr(value, "ndim") and hasattr(value, "device"))


def _is_grad_enabled() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.is_grad_enabled()


def kind_of(value: Any) -> str:
    """Of any operand."""
    if isinstance(value, Traced):
        return value.kind
    if is_array(value):
        name = str(value.dtype)
        return FLOATING if "float" in name else BOOLEAN if "bool" in name else INTEGER
    is_flag = isinstance(value, (bool, np.bool_))
    return BOOLEAN if is_flag else INTEGER if isinstance(value, (int, np.integer)) else FLOATING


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
        self.changed: list[Any] = []  # tensors that the step has changed in place
        self.copies: list[tuple[Any, Any]] | None = None  # if asked for, each array that it has used, as it was then

    def given(
        self, role: str, index: int, array: Any, shape: Sequence[int], axis: int | None, kind: str | None = None
    ) -> "Traced":
        kind = kind or kind_of(array)
        symbol = self.graph.add(Node(role, (), index, tuple([operator.index(size) for size in shape])))
        symbol = symbol != 0 if kind == BOOLEAN else symbol
        symbol = abs(symbol) if any([array is each for each in self.never_negative]) else symbol
        if any([array is each for each in self.identities]) and tuple(shape[-2:]) == tuple(array.shape[-2:]):
            rows, columns = [self.graph.positions(symbol.shape[-2:], axis) for axis in (0, 1)]
            symbol = self.graph.real(rows == columns).broadcast(symbol.shape)
        return Traced(self, symbol, None if self.batch == 1 else axis, role != "parameter", is_integer=kind == INTEGER)

    def lifted(self, value: Any, axis: int | None = None) -> "Traced":
        """Any operand. `axis` is the one of an array that the operation takes for the batch's."""
        if isinstance(value, Traced):
            if value.tracer is not self:
                raise StepError("a value from another call of a step was used; keep what must last in the state")
            value.check_usable()
            return value
        if not is_array(value):
            kind = kind_of(value)
            symbol = self.graph.condition(value, "") if kind == BOOLEAN else self.graph.real(value)
            return Traced(self, symbol, None, False, is_integer=kind == INTEGER)
        if self.like is None:
            raise StepError(
                f"a value of type {type(value).__name__} was used; expected a Python number, or a value made from the "
                "step's arguments. Arrays go in x or parameters"
            )
        if self.copies is not None:
            self.copies.append((value, value.copy()))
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
        if isinstance(value, Traced):  # asked first, since any other question about its class is slow
            return value.tracer
        found = tracer_of(value) if isinstance(value, (list, tuple)) else None
        if found is not None:
            return found
    return None


def elementwise(function: Function, *operands: Any) -> "Traced":
    """`function` takes symbols."""
    tracer = tracer_of(operands)
    lifted, axis = tracer.aligned(operands)
    symbol = function(*[each.symbol for each in lifted])
    varies = any([each.varies for each in lifted])
    is_integer = symbol.node.operation in _KEEPING_INTEGERS and are_whole(lifted)
    return Traced(tracer, symbol, None if axis is None else axis + len(symbol.shape), varies, is_integer=is_integer)


def are_whole(operands: Sequence[Any]) -> bool:
    return all([kind_of(each) != FLOATING for each in operands])


@known_when_compiling
def name_of(function: Any) -> str:
    return getattr(function, "__name__", "")


def called(names: dict[str, Function], name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if keywords:
        if keywords.get("out") is not None:
            raise StepError(f"`{name}` cannot be traced with `out`. Use what it returns, as in `a = a + b`")
        arguments = [*arguments, *[keywords[each] for each in _OPERANDS if each in keywords]]
        aliases = _TORCH_S_ALIASES if names is TORCH else {}
        keywords = {aliases.get(each, each): value for each, value in keywords.items() if each not in _OPERANDS}
    if name in names:
        result = names[name](*arguments, **keywords)
        # Where a formula hands its argument back, the library may have copied it. A view is safe either way.
        is_argument = isinstance(result, Traced) and any([result is each for each in arguments])
        return result.view_of(result) if is_argument and not keywords.get("inplace") else result
    in_place = name[:-1] if name.endswith("_") and not name.endswith("__") else ""
    if in_place in names and isinstance(arguments[0], Traced):
        return arguments[0].become(names[in_place](*arguments, **keywords))
    if in_place in names or name.startswith("__i"):
        raise StepError(_CHANGES_ANOTHER)
    remedy = REMEDIES.get(in_place or name, _LISTED)
    raise StepError(f"`{name}` cannot be traced. {remedy}")


def _operator(name: str, swapped: bool = False) -> Function:
    def method(*operands: Any) -> "Traced":
        return OWN[name](*(operands[::-1] if swapped else operands))

    return method


def _operators(name: str) -> tuple[Function, Function, Function]:
    """As in `x + 1`, `1 + x` and `x += 1`."""

    def in_place(self: "Traced", other: Any) -> "Traced":
        result = OWN[name](self, other)
        return result if self.tracer.like is None else self.become(result)  # a unit's value is a number

    return _operator(name), _operator(name, swapped=True), in_place


class _Memory:
    """What an array shares with its views."""

    def __init__(self) -> None:
        self.changes = 0  # in place
        self.outlasts_step = False


class Traced:
    """Stands for an array while a step is traced. It `varies` unless it follows from parameters alone."""

    def __init__(
        self, tracer: Tracer, symbol: Symbol, axis: int | None, varies: bool,
        memory: _Memory | None = None, is_integer: bool = False,
    ) -> None:  # fmt: skip
        self.tracer = tracer
        self.symbol = symbol
        self.axis = axis
        self.varies = varies
        self.ndim = len(symbol.shape)
        self.kind = BOOLEAN if symbol.node.is_condition else INTEGER if is_integer else FLOATING
        self.memory = _Memory() if memory is None else memory
        self.seen = self.memory.changes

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
        like = self.tracer.like
        if self.kind == FLOATING == kind_of(like):
            return like.dtype
        name = {BOOLEAN: "bool", INTEGER: "int64", FLOATING: "float32"}[self.kind]
        return np.dtype(name) if self.tracer.names is NUMPY else getattr(sys.modules["torch"], name)

    @property
    def device(self) -> Any:
        return self.tracer.like.device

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
        return Traced(self.tracer, symbol, axis, self.varies, self.memory, self.kind == INTEGER)

    def view_of(self, result: "Traced") -> "Traced":
        """A result computed from this array, which the library gives as a view of it."""
        return self.view_as_symbol(result.symbol, result.axis)

    def copied(self) -> "Traced":
        self.check_usable()
        return Traced(self.tracer, self.symbol, self.axis, self.varies, is_integer=self.kind == INTEGER)

    def as_integer(self) -> "Traced":
        """For values that are whole already."""
        return Traced(self.tracer, self.symbol, self.axis, self.varies, is_integer=True)

    def become(self, result: "Traced") -> "Traced":
        """An operation in place, which keeps the array's type."""
        if self.memory.outlasts_step:
            raise StepError(_CHANGES_ANOTHER)
        if result.symbol.shape != self.symbol.shape:
            raise ValueError(f"an operation in place changes the shape from {self.shape} to {result.shape}")
        symbol = result.symbol
        if result.kind != self.kind:
            symbol = symbol != 0 if self.kind == BOOLEAN else symbol.graph.real(symbol)
        self.symbol, self.axis, self.varies = symbol, result.axis, result.varies
        self.memory.changes += 1
        self.seen = self.memory.changes
        return self

    def check_usable(self) -> None:
        if self.seen != self.memory.changes:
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
        if name.startswith("_") or name == "tracer" or (name == "requires_grad" and self.tracer.like is None):
            raise AttributeError(f"a traced array has no `{name}`")
        like, names = self.tracer.like, self.tracer.names
        if like is not None and name not in names:
            if name in _ALIKE_IN_ALL:
                return getattr(like, name)
            if not callable(getattr(type(like), name)):  # which raises if a real array lacks it too
                raise StepError(f"`{name}` cannot be traced. {_LISTED}")
        return lambda *arguments, **keywords: called(names, name, (self, *arguments), keywords)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, ("lt", "le", "gt", "ge", "eq", "ne"))
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __hash__ = object.__hash__

    def __pos__(self) -> "Traced":
        return self.view_of(self)

    def __getitem__(self, key: Any) -> "Traced":
        return self.view_of(OWN["__getitem__"](self, key))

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

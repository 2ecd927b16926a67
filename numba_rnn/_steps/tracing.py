"""Calls a user's step on symbols, and says where it went wrong if it did."""

import dis
import inspect
import json
import linecache
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from .graph import Graph, Node, is_compiling

_ARRAYS = dict(state="`states`", x="axis 2 of x", r="axis 0 of weight", p="axis 0 of parameters")
_ALLOWED = "A step may use arithmetic, comparisons, Python numbers and the functions of numba_rnn.math"


class Counts(NamedTuple):
    """The lengths of the step's four arguments."""

    state: int
    x: int
    r: int
    p: int


class _Argument(tuple[Any, ...]):
    name: str

    @classmethod
    def named(cls, name: str, symbols: tuple[Any, ...]) -> tuple[Any, ...]:
        argument = cls(symbols)
        argument.name = name
        return argument

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise IndexError(
                f"it reads {self.name}[{index}], but {self.name} has length {len(self)}, from {_ARRAYS[self.name]}. "
                "Give the op a larger one, or change the index"
            )
        return super().__getitem__(index)


def trace(step: Callable[..., Any], counts: Counts) -> str:
    """The step as text for `load`. Unlike a function, that can be an argument of a registered op, and a cache's key."""
    graph = Graph()
    arguments = []
    for name, count in zip(Counts._fields, counts, strict=True):
        symbols = tuple([graph.add(Node(name, (), j)) for j in range(count)])
        arguments.append(symbols if is_compiling() else _Argument.named(name, symbols))
    try:
        result = step(*arguments)
    except (TypeError, AttributeError, IndexError, ValueError, RuntimeError) as error:
        raise _explained(error, step, counts) from error

    is_tuple = isinstance(result, (tuple, list))
    if not is_tuple or len(result) != counts.state:
        found = f"{len(result)} parts" if is_tuple else "None" if result is None else "no tuple"
        raise ValueError(
            f"{_return_line(step)}: it returns {found}; expected the new state, a tuple of {counts.state}. Change "
            "`states`, or what it returns. One part is written `return (h,)`"
        )
    try:
        outputs = [graph.real(part).id for part in result]
    except TypeError as error:
        raise TypeError(f"{_return_line(step)}: {error}") from None
    return _text(tuple(counts), tuple([tuple(node) for node in graph.nodes]), tuple(outputs))


def _text(*parts: tuple[Any, ...]) -> str:
    return json.dumps(parts, separators=(",", ":"))


# What `torch.compiler.assume_constant_result` does, with no import of torch: its compiler calls this as it is.
vars(_text)["_dynamo_marked_constant"] = True


def may_read_parameters(step: Callable[..., Any]) -> bool:
    """False only where the step's code never names its last argument."""
    code = getattr(step, "__code__", None)
    if code is None or code.co_argcount != 4 + inspect.ismethod(step):
        return True
    name = code.co_varnames[code.co_argcount - 1]
    used = [each.argval for each in dis.get_instructions(code)]
    return any(name in (each if isinstance(each, tuple) else (each,)) for each in used)


def load(text: str) -> tuple[Counts, Graph, tuple[int, ...]]:
    """With the nodes of the new state."""
    counts, nodes, outputs = json.loads(text)
    graph = Graph(Node(operation, tuple(operands), value) for operation, operands, value in nodes)
    return Counts(*counts), graph, tuple(outputs)


def _explained(error: Exception, step: Callable[..., Any], counts: Counts) -> Exception:
    """The error, at the innermost line that lies in the step's own file."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if not frames:
        return TypeError(f"the step cannot be called as step(state, x, r, p): {error}")
    frame = [each for each in frames if each.filename == frames[0].filename][-1]
    place = _place(frame.name, frame.filename, frame.lineno or 0)
    if frames[-1].filename in (__file__, Graph.add.__code__.co_filename):
        return (ValueError if isinstance(error, IndexError) else TypeError)(f"{place}: {error}")
    if isinstance(error, IndexError | ValueError):
        lengths = "; ".join(f"{name} has {count}, from {_ARRAYS[name]}" for name, count in counts._asdict().items())
        return ValueError(f"{place}: {error}. The arrays' shapes set the lengths: {lengths}")
    return TypeError(f"{place}: {str(error).splitlines()[0]}. {_ALLOWED}")


def _return_line(step: Callable[..., Any]) -> str:
    if not hasattr(step, "__code__"):
        return f"The step {step!r}"
    code = step.__code__
    returns = [each.positions for each in dis.get_instructions(code) if each.opname.startswith("RETURN_")]
    return _place(code.co_name, code.co_filename, (returns[-1] and returns[-1].lineno) or code.co_firstlineno)


def _place(function: str, file: str, line: int) -> str:
    source = linecache.getline(file, line).strip()
    return f"In {function}, line {line} of {file}" + (f", `{source}`" if source else "")

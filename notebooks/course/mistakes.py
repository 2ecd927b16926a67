"""Turns an exception in a student's answer into a short message about their own line."""

import ast
import linecache
import traceback
from types import FrameType
from typing import Any

from numba_rnn.kernel import KernelError


def _own_frame(error: BaseException | None, answer: Any) -> tuple[FrameType, int] | None:
    """The innermost that runs the answer. The emulator keeps a thread's frames in its error's cause."""
    while error is not None:
        own = [each for each in traceback.walk_tb(error.__traceback__) if each[0].f_code.co_name == answer.__name__]
        if own:
            return own[-1]
        error = error.__cause__
    return None


def _subscripts(line: str) -> list[ast.Subscript]:
    try:
        tree = ast.parse(f"{line} pass" if line.endswith(":") else line)
    except SyntaxError:  # a part of a longer statement
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)]


def _indexed(frame: FrameType, number: int) -> tuple[str, list[tuple[ast.Subscript, tuple[int, ...]]]]:
    """A line's text, and each subscript of an array in it, with that array's shape."""
    line = linecache.getline(frame.f_code.co_filename, number).partition("  #")[0].strip()
    arrays = ((node, frame.f_locals.get(ast.unparse(node.value))) for node in _subscripts(line))
    return line, [(node, tuple(shape)) for node, array in arrays if (shape := getattr(array, "shape", None))]


def _message(reason: str, line: str, indexed: list[tuple[ast.Subscript, tuple[int, ...]]]) -> str:
    shapes = dict.fromkeys(f"{ast.unparse(node.value)} has shape {shape}" for node, shape in indexed)
    return f"{reason}. Your line is `{line}`" + (f", where {' and '.join(shapes)}." if shapes else ".")


def described(error: Exception, answer: Any) -> str:
    reason = str(error).partition("\n")[0].rstrip(".")
    found = _own_frame(error, answer)
    if found is None:
        return f"{reason}."
    frame, last = found
    # A row that is taken for a value may pass through several lines before one of them fails.
    may_be_a_row = hasattr(answer, "trace") and not isinstance(error, KernelError)
    for number in range(last, frame.f_code.co_firstlineno, -1) if may_be_a_row else ():
        line, indexed = _indexed(frame, number)
        for node, shape in indexed:
            if len(getattr(node.slice, "elts", [0])) < len(shape):
                return _message(f"`{ast.unparse(node)}` is not one value, but a row", line, [(node, shape)])
    return _message(reason, *_indexed(frame, last))

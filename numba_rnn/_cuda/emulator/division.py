"""Lets a user's kernel divide by zero as a GPU does. NumPy's scalars do so already, but Python's numbers raise."""

import ast
import functools
import linecache
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

HELPER = "_zero_as_numpy_s"


def zero_as_numpy_s(value: Any) -> Any:
    return np.asarray(value)[()] if type(value) in (int, float, bool) and value == 0 else value


class _Guard(ast.NodeTransformer):
    """Passes each divisor, and each base of a power, through the helper."""

    def _guarded(self, operand: ast.expr) -> ast.expr:
        return ast.copy_location(ast.Call(ast.Name(HELPER, ast.Load()), [operand], []), operand)

    def visit_BinOp(self, node: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod):
            node.right = self._guarded(node.right)
        elif isinstance(node.op, ast.Pow) and not isinstance(node.right, ast.Constant):
            node.left = self._guarded(node.left)
        return node

    def visit_AugAssign(self, node: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod):
            node.value = self._guarded(node.value)
        return node


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=16)
def _guarded_codes(source: str, file: str) -> dict[types.CodeType, types.CodeType]:
    """Each function of a file, with its guarded form. The file is compiled whole, so that closures stay the same."""
    try:
        trees = ast.parse(source), ast.fix_missing_locations(_Guard().visit(ast.parse(source)))
        plain, guarded = (_codes(compile(tree, file, "exec", dont_inherit=True)) for tree in trees)
    except SyntaxError:
        return {}
    return dict(zip(plain, guarded, strict=True))


def guarded(code: types.CodeType) -> types.CodeType:
    """With no source, or with one that was edited since, the code stays as it is, and such a division is an error."""
    source = "".join(linecache.getlines(code.co_filename))
    return _guarded_codes(source, code.co_filename).get(code, code)

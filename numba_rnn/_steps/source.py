"""Writes a step's graph as Python. The same lines serve the reader, NumPy, the CPU and the GPU."""

import ast
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .graph import COMPARISONS, Graph, Node
from .units import Step

_LONGEST = 48  # characters of a value that is used once, before it gets a line of its own
_PREFIXES = {"negative": "-", "~": "~"}
_INFIXES = "+", "-", "*", "/", "&", "|", *COMPARISONS
_FUNCTIONS = (
    *("exp", "log", "log1p", "expm1", "sqrt", "sin", "cos", "tanh", "sigmoid", "logsigmoid", "softplus", "silu"),
    *("relu", "maximum", "minimum", "where", "abs", "power", "rsqrt", "atan", "erf", "floor"),
)


def lines_for(
    graph: Graph, outputs: Sequence[int], known: Mapping[int, str], number: str = "{}"
) -> tuple[list[str], list[str]]:
    """The assignments that compute the outputs from the `known` nodes, and an expression for each output."""
    graph, renumbered = _values_alone(graph, known)
    texts = {renumbered[i]: text for i, text in known.items()}
    wanted = [renumbered[i] for i in outputs]
    needed = [i for i in graph.reached(wanted, texts) if i not in texts]
    uses = Counter(operand for i in needed for operand in graph.nodes[i].operands)
    lines: list[str] = []
    for i in needed:
        node = graph.nodes[i]
        texts[i] = expression(node, [texts[operand] for operand in node.operands], number)
        if node.operands and (uses[i] > 1 or i in wanted or len(texts[i]) > _LONGEST):
            lines.append(f"v{len(lines)} = {texts[i]}")
            texts[i] = f"v{len(lines) - 1}"
    return lines, [texts[i] for i in wanted]


def _values_alone(graph: Graph, known: Mapping[int, str]) -> tuple[Graph, list[int]]:
    """A copy in which `with_gradient_of` is just its value, unless it is known; and where each node went."""
    copy = Graph()
    renumbered: list[int] = []
    for i, node in enumerate(graph.nodes):
        operands = tuple(renumbered[operand] for operand in node.operands)
        dropped = node.operation == "with_gradient_of" and i not in known
        renumbered.append(operands[0] if dropped else copy.add(node._replace(operands=operands)).id)
    return copy, renumbered


def expression(node: Node, operands: list[str], number: str) -> str:
    if node.operation == "number":
        return number.format(repr(float(node.value)))
    if node.operation in _INFIXES:
        text = f"({operands[0]}) {node.operation} ({operands[1]})"
    elif node.operation in _PREFIXES:
        text = f"{_PREFIXES[node.operation]}({operands[0]})"
    elif node.operation in _FUNCTIONS:
        text = f"{node.operation}({', '.join(operands)})"
    else:
        raise ValueError(f"a step holds the unknown operation {node.operation!r}; expected one of this release's")
    return ast.unparse(ast.parse(text))  # which drops the brackets that are not needed


def _leaves(step: Step, name: str, place: Callable[[int], str]) -> dict[int, str]:
    return {i: place(node.value) for i, node in enumerate(step.graph.nodes) if node.operation == name}


def _function(header: str, lines: Sequence[str]) -> str:
    return "\n    ".join([f"def {header}:", *lines]) + "\n"


def readable(step: Step, number: str = "{}") -> str:
    """Two functions on tuples."""

    def arguments(*names: str) -> dict[int, str]:
        return {i: text for name in names for i, text in _leaves(step, name, f"{name}[{{}}]".format).items()}

    def function(header: str, known: dict[int, str], **results: tuple[int, ...]) -> str:
        lines, texts = lines_for(step.graph, [i for part in results.values() for i in part], known, number)
        remaining = iter(texts)
        for name, part in results.items():
            lines.append(f"{name} = ({', '.join(next(remaining) for _ in part)}{',' * (len(part) == 1)})")
        return _function(header, [*lines, f"return {', '.join(results)}"])

    saved = {i: f"saved[{j}]" for j, i in enumerate(step.saved)}
    gradients = dict(d_old_state=step.d_state, d_x=step.d_x, d_r=step.d_r, d_p=step.d_p)
    forward = function(
        "forward(state, x, r, p)", arguments("state", "x", "r", "p"), new_state=step.state, saved=step.saved
    )
    backward = function("backward(d_state, saved, x, p)", arguments("d_state", "x", "p") | saved, **gradients)
    return f"{forward}\n\n{backward}"


def cell_lines(step: Step, backward: bool, place: Callable[[str, int], str], writes_d_r: bool, shown: int) -> list[str]:
    """The body of a `persistent.Cell`'s step. `place` names an entry of one of its arrays.

    Forward, it is given x, and its results are y, the saved values, and the `shown` parts of the state after the first.
    Backward, it is given x, the saved values and the cotangents of y and of those parts. Its results are then the
    gradients of x, of r if asked, and of p.
    """
    inputs = step.counts.x
    known = _leaves(step, "x", lambda j: place("given", j)) | _leaves(step, "p", lambda j: place("constants", j))
    known |= _leaves(step, "d_state" if backward else "state", lambda j: f"s{j}")
    lines = [f"s{j} = {place('state', j)}" for j in range(step.counts.state)]
    if backward:
        for j in range(1 + shown):
            lines[j] += f" + {place('given', inputs + len(step.saved) + j)}"
        known |= {i: place("given", inputs + j) for j, i in enumerate(step.saved)}
        targets = dict(state=step.d_state, gates=step.d_r, results=step.d_x + step.d_r * writes_d_r + step.d_p)
    else:
        known |= _leaves(step, "r", lambda j: place("gates", j))
        targets = dict(state=step.state, results=step.state[:1] + step.saved + step.state[1 : 1 + shown])
    computing, texts = lines_for(step.graph, [i for part in targets.values() for i in part], known, "real({})")
    places = [place(name, j) for name, part in targets.items() for j in range(len(part))]
    return lines + computing + [f"{target} = {text}" for target, text in zip(places, texts, strict=True)]


def defined(source: str, functions: Mapping[str, Any], file: str = "<derived step>") -> dict[str, Any]:
    """Runs source that this module wrote, with a meaning for each function that it may call."""
    scope = {"__name__": __name__, "inf": math.inf, "nan": math.nan, **functions}
    exec(compile(source, file, "exec"), scope)
    return scope


def defined_step(header: str, lines: Sequence[str], functions: Mapping[str, Any]) -> Any:
    return defined(_function(f"step({header})", lines), functions)["step"]

"""Puts a program into words."""

from collections import Counter

from ..._steps.graph import REDUCTIONS
from .planning import program_of
from .program import STEPS, Options


def _counted(count: int, noun: str) -> list[str]:
    return [f"{count} {noun}{'s' * (count > 1)}"] * (count > 0)


def explanation(options: Options) -> str:
    program = program_of(options)
    graph = program.graph
    timed = [graph.nodes[i] for i in graph.reached(program.results) if graph.domain(i) == STEPS]
    kinds = Counter("work" if node.is_elementwise or node.operation in REDUCTIONS else node.operation for node in timed)
    outside = _counted(kinds["product"], "matrix product") + _counted(kinds["work"], "operation")
    listed = f"{' and '.join(outside)}, on all steps at once" if outside else "nothing"
    return "\n".join([f"Algorithm: {program.algorithm}.", *program.notes, f"Outside the loop: {listed}."])

"""A scan as plain NumPy loops in double precision, over the step's own graph and its derivative. It plans nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numba_rnn_reference import scan

from ..._core.sequences import Sequences
from ..._steps.derivatives import Derivation
from ..._steps.graph import Graph, Node
from ..._steps.on_arrays import value_of
from ..._steps.tracing import load
from .program import Options


@np.errstate(all="ignore")
def _evaluated(graph: Graph, wanted: Sequence[int], given: dict[str, Sequence[np.ndarray]]) -> list[np.ndarray]:
    values: dict[int, np.ndarray] = {}
    for i in graph.reached(wanted):
        node = graph.nodes[i]
        if node.operation in given:
            values[i] = given[node.operation][node.value].reshape(1, 1, *node.shape)
        else:
            values[i] = value_of(node, [values[each] for each in node.operands], np.float64)
    return [values[i][0, 0] for i in wanted]


class _Steps:
    """Both directions, as `numba_rnn_reference.scan` takes them."""

    def __init__(self, text: str) -> None:
        self.step = step = load(text)
        self.graph = graph = Graph(step.graph.nodes)
        kinds = "state", "input", "parameter"
        given = sorted(
            (kinds.index(node.operation), node.value, i)
            for i, node in enumerate(graph.nodes)
            if node.operation in kinds
        )
        derivation = Derivation(graph, (i for *_, i in given))
        for j, i in enumerate((*step.outputs, *step.updates)):
            cotangent = graph.add(Node("cotangent", (), j, graph.nodes[i].shape))
            derivation.seed(i, cotangent, cotangent != 0)
        derivation.run()
        self.gradients = [
            (derivation.gradient_of(i) or graph.real(0).broadcast(graph.nodes[i].shape)).id for *_, i in given
        ]

    def forward(self, state: Any, x: Any, parameters: Any) -> tuple[Any, Any]:
        found = _evaluated(
            self.graph, (*self.step.outputs, *self.step.updates), dict(state=state, input=x, parameter=parameters)
        )
        return found[: len(self.step.outputs)], found[len(self.step.outputs) :]

    def backward(self, d_outputs: Any, d_state: Any, state: Any, x: Any, parameters: Any) -> tuple[Any, Any, Any]:
        given = dict(state=state, input=x, parameter=parameters, cotangent=[*d_outputs, *d_state])
        found = _evaluated(self.graph, self.gradients, given)
        return found[: len(state)], found[len(state) : len(state) + len(x)], found[len(state) + len(x) :]

    def arguments(self, inputs: Any, sequences: Sequences) -> dict[str, Any]:
        step, nodes = self.step, self.graph.nodes
        parts, batch = len(step.states), sequences.seqs if sequences.cu_seqlens is None else 1
        starts = zip(inputs, step.initial_shapes, step.states, strict=False)
        return dict(
            state=[np.broadcast_to(x.reshape(len(x), *own), (sequences.seqs, *nodes[i].shape)) for x, own, i in starts],
            inputs=[
                np.broadcast_to(x, (batch, sequences.time, *x.shape[2:])) for x in inputs[parts : parts + step.inputs]
            ],
            parameters=inputs[parts + step.inputs :],
            output_shapes=[nodes[i].shape for i in step.outputs],
            **sequences.keywords(),
        )


def forward(
    inputs: Any, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Any
) -> None:
    steps = _Steps(options.step)
    timed, state = scan.forward(steps.forward, **steps.arguments(inputs, sequences))
    for target, value in zip(outputs, (*timed, *state), strict=True):
        target[...] = value.reshape(target.shape)


def backward(
    inputs: Any, sequences: Sequences, options: Options, saved: Any, cotangents: Any, gradients: Any, acc_dtype: str,
    device: Any,
) -> None:  # fmt: skip
    steps = _Steps(options.step)
    count = len(steps.step.outputs)
    arguments = steps.arguments(inputs, sequences)
    d_state, d_inputs, d_parameters = scan.backward(
        steps.forward, steps.backward, cotangents[:count], cotangents[count:], **arguments
    )
    shapes = [(len(x), *own) for x, own in zip(inputs, steps.step.initial_shapes, strict=False)]
    shapes += [x.shape for x in inputs[len(shapes) :]]
    for target, value, shape in zip(gradients, (*d_state, *d_inputs, *d_parameters), shapes, strict=True):
        if target is not None:
            broadcast = tuple(axis for axis, size in enumerate(shape) if size == 1)
            target[...] = value.sum(broadcast).reshape(target.shape)

"""The loop that defines a scan, in the arrays' own library."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core.checks import Spec
from ..._core.sequences import Sequences, check_values, describe
from ..._steps.tracing import Given, leaves, with_leaves


def _library(like: Any) -> Any:
    if not hasattr(like, "requires_grad"):
        return np  # whose functions hand CuPy's arrays to CuPy
    import torch

    return torch


def _sequences(batch: int, time: int, cu_seqlens: Any, lengths: Any, reverse: bool) -> Sequences:
    edges, ends = (
        None if x is None else np.array(x.tolist() if hasattr(x, "tolist") else x) for x in (cu_seqlens, lengths)
    )
    seqs = describe(batch, time, *(None if x is None else Spec(x.shape, x.dtype.name) for x in (edges, ends))).seqs
    for name, values in dict(cu_seqlens=edges, lengths=ends).items():
        if values is not None:
            check_values(name, values, time)
    return Sequences(seqs, time, edges, ends, reverse)


def run(
    step: Callable[..., Any], given: Given, batch: int, time: int, cu_seqlens: Any, lengths: Any, reverse: bool
) -> Any:
    library, inputs = _library(given.like), leaves(given.inputs)
    state = with_leaves(given.state, (library.broadcast_to(x, (given.seqs, *x.shape[1:])) for x in leaves(given.state)))
    inputs = [library.broadcast_to(x, (batch, time, *x.shape[2:])) for x in inputs]
    outputs = []
    if cu_seqlens is None and lengths is None:
        for t in reversed(range(time)) if reverse else range(time):
            output, state = step(state, *with_leaves(given.inputs, (x[:, t] for x in inputs)), **given.parameters)
            outputs.append(leaves(output))
        return with_leaves(
            output, (library.stack(each[:: -1 if reverse else 1], 1) for each in zip(*outputs, strict=True))
        ), state

    # All sequences step together. One that has ended is fed another's step, so that no padding is read.
    rows, origins, steps, _ = _sequences(batch, time, cu_seqlens, lengths, reverse).spans(1).T
    longest, each = steps.argmax(), np.arange(given.seqs)
    sources = np.full((batch, time), -1)  # of each position, among the steps' outputs and then a row of zeros
    for n in range(max(steps[longest], 1)):
        is_running = n < steps
        fed = np.where(is_running, each, longest)
        places = rows[fed], (origins[fed] + (-n if reverse else n)).clip(0)
        output, new_state = step(state, *with_leaves(given.inputs, (x[places] for x in inputs)), **given.parameters)
        pairs = zip(leaves(new_state), leaves(state), strict=True)
        joined = (library.concatenate([new, library.broadcast_to(old, new.shape)]) for new, old in pairs)
        state = with_leaves(new_state, (both[each + given.seqs * ~is_running] for both in joined))
        outputs.append(leaves(output))
        sources[places[0][is_running], places[1][is_running]] = n * given.seqs + each[is_running]
    columns = (library.concatenate([*parts, library.zeros_like(parts[0][:1])]) for parts in zip(*outputs, strict=True))
    return with_leaves(output, (column[sources] for column in columns)), state

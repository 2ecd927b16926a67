"""The rows of the shipped cells in the table of ops: random arguments, checks, workloads and peers."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from numba_rnn_reference import recurrence as reference

from .. import cells, recurrence
from .._core import samples
from .._core.cases import Arguments, Entry, Peer, Workload
from .._core.dtypes import numpy_dtype, working_type
from .._ops.recurrence.reference import steps_of
from .._steps.units import Counts, trace
from ..math import sigmoid


@recurrence()
def sru(state: Any, x: Any, r: Any, p: Any) -> Any:
    """A cell with no weight: the light recurrence of the simple recurrent unit (Lei et al., 2018)."""
    f = sigmoid(x[1] + p[0] * state[0])
    return (f * state[0] + (1 - f) * x[0],)


def arguments(
    counts: Counts,
    batch: int,
    time: int,
    hidden: int,
    *,
    dtype: str = "float32",
    seed: int = 0,
    heads: int = 1,
    initial_state: bool = False,
    **layout: Any,
) -> Arguments:
    """Random arguments. `layout` is any of `cu_seqlens`, `lengths` and `reverse`."""
    rng = np.random.default_rng(seed)
    size = hidden // heads
    made: Arguments = dict(x=samples.normal(rng, (batch, time, counts.x, hidden), dtype))
    if counts.r:
        weight = samples.normal(rng, (counts.r, heads, size, size), "float32") / math.sqrt(2 * size or 1)
        made["weight"] = weight.astype(numpy_dtype(dtype))
    if counts.p:
        made["parameters"] = rng.uniform(0.5, 1, (counts.p, hidden)).astype(numpy_dtype(dtype))
    if initial_state:
        shape = counts.state, samples.seqs_of(batch, layout), hidden
        made["initial_state"] = tuple(rng.uniform(0.25, 1, shape).astype(working_type([dtype])))
    return made | samples.sequence_layout(layout)


def entry_for(
    cell: Any, counts: Counts, workloads: tuple[Workload, ...] = (), peers: tuple[Peer, ...] = (), oracle: Any = None
) -> Entry:
    def steps() -> tuple[Callable[..., Any], Callable[..., Any]]:
        return steps_of(trace(cell.step, counts))

    zeros = dict(initial_state=(None,) * counts.state)
    loops = SimpleNamespace(
        forward=lambda **given: reference.forward(steps()[0], **zeros | given),
        backward=lambda *cotangents, **given: reference.backward(*steps(), *cotangents, **zeros | given),
    )
    return Entry(
        function=cell,
        reference=loops,
        algorithms=(),
        arguments=functools.partial(arguments, counts),
        activations=("x",),
        checks=(
            ((2, 4, 10), dict(initial_state=True, lengths=[4, 2])),
            ((1, 5, 16), dict(dtype="float16", heads=2, cu_seqlens=[0, 3, 3, 5], reverse=True)),
        ),
        workloads=workloads,
        peers=peers,
        exponentials=lambda workload: math.prod(workload.shape),
        rounds_operands=counts.r > 0,
        bound_by_latency=counts.r > 0,
        oracle=oracle,
    )


def _sru_in_torch(x: Any, parameters: Any) -> Any:
    import torch

    state = (x.new_zeros(len(x), x.shape[3]),)
    outputs = []
    for x_t in x.unbind(1):
        state = sru.step.__wrapped__(state, x_t.unbind(1), (), parameters)
        outputs.append(state[0])
    return torch.stack(outputs, 1), state


ENTRIES = (
    entry_for(
        cells.lstm,
        Counts(state=2, x=4, r=4, p=0),
        (Workload("cuda", (32, 1024, 256), "bfloat16"), Workload("cpu", (16, 256, 128), "float32")),
    ),
    entry_for(
        sru,
        Counts(state=1, x=2, r=0, p=1),
        (Workload("cuda", (32, 2048, 2048), "bfloat16"), Workload("cpu", (8, 512, 512), "float32")),
        (Peer("torch loop", "torch", ("cpu",), lambda given: (_sru_in_torch, given)),),
        _sru_in_torch,
    ),
)

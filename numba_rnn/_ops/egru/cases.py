"""The event-based GRU's row of the table of ops: random arguments, checks, workloads and peers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn_reference import egru as reference

from ..._core import samples
from ..._core.cases import Arguments, Entry, Peer, Workload
from ..._core.dtypes import numpy_dtype, working_type
from . import egru


def arguments(
    batch: int,
    time: int,
    inputs: int,
    hidden: int,
    *,
    dtype: str = "float32",
    seed: int = 0,
    activity: float | None = None,
    masked: bool = False,
    initial_state: bool = False,
    settings: Arguments | None = None,
    **layout: Any,
) -> Arguments:
    """Random arguments. `activity` is the share of units to fire; `layout` is as for the other ops."""
    rng = np.random.default_rng(seed)
    seqs = samples.seqs_of(batch, layout)
    made: Arguments = dict(x=samples.normal(rng, (batch, time, inputs), dtype))
    for name, rows in (("kernel", inputs), ("recurrent_kernel", hidden)):
        made[name] = samples.normal(rng, (rows, 3 * hidden), "float32") / math.sqrt(rows or 1)
    made |= {name: samples.normal(rng, (3 * hidden,), "float32") / 8 for name in ("bias", "recurrent_bias")}
    made["thr"] = rng.beta(9 / 7, 3, hidden) if activity is None else _thresholds(made, activity)
    if masked:
        made["zoneout_mask"] = rng.random((batch, time, hidden)) < 0.7
    made = {name: array if array.dtype == bool else array.astype(numpy_dtype(dtype)) for name, array in made.items()}
    if initial_state:
        made["initial_state"] = tuple(samples.normal(rng, (seqs, hidden), working_type([dtype])) / 2 for _ in range(3))
    return made | (settings or {}) | samples.sequence_layout(layout)


def _thresholds(made: Arguments, activity: float) -> np.ndarray:
    """One value for all units, found by bisection over the first steps."""
    low = -1.0
    high = 1.0
    start = made | dict(x=made["x"][:1, :24])
    for _ in range(9):
        thr = np.full(len(made["recurrent_kernel"]), (low + high) / 2)
        (_, _, fired, _), _ = reference.forward(**start, thr=thr)
        low, high = (thr[0], high) if fired[:, fired.shape[1] // 4 :].mean() > activity else (low, thr[0])
    return thr


def by_autograd(
    x: Any, kernel: Any, recurrent_kernel: Any, bias: Any, recurrent_bias: Any, thr: Any, *,
    dampening_factor: float = 0.7, pseudo_derivative_support: float = 1.0, zoneout_mask: Any = None,
    initial_state: Any = None, ties: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The op as a torch loop. The gate is a step going forward, and has the triangle's slope going back."""
    import torch

    y, h, trace = initial_state or [x.new_zeros(len(x), len(thr))] * 3
    steps = []
    for t, x_t in enumerate(x.unbind(1)):
        pz, pr, pg = (x_t @ kernel + bias).chunk(3, 1)
        qz, qr, qg = (y @ recurrent_kernel + recurrent_bias).chunk(3, 1)
        change = (-pz - qz).sigmoid() * ((pg + (pr + qr).sigmoid() * qg).tanh() - h)
        c = h + (change if zoneout_mask is None else zoneout_mask[:, t] * change)
        excess = c - thr
        fired = excess > 0 if ties is None else torch.where(excess.abs() < ties[1], ties[0][:, t] != 0, excess > 0)
        slope = dampening_factor * (1 - pseudo_derivative_support * excess.detach().abs()).clamp(min=0)
        o = fired + slope * (excess - excess.detach())
        y = o * c
        h = c - o * thr
        trace = 0.9 * trace + 0.1 * y
        steps.append((y, h, o, trace))
    return tuple(torch.stack(values, 1) for values in zip(*steps, strict=True)), (y, h, trace)


def _gru(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    import torch

    x = given["x"]
    layer = torch.nn.GRU(x.shape[2], len(given["thr"]), batch_first=True, device=x.device, dtype=x.dtype)
    return lambda x, **_: layer(x), dict(x=x, **dict(layer.named_parameters()))


def _evnn(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    from evnn_pytorch import EGRU

    x = given["x"].detach().transpose(0, 1).contiguous().requires_grad_()
    layer = EGRU(x.shape[2], len(given["thr"])).to(x.device)
    return lambda x, **_: layer(x), dict(x=x) | {name: getattr(layer, name) for name in list(given)[1:6]}


def _on_gpu(shape: tuple[int, ...]) -> Workload:
    return Workload("cuda", shape, "float32", tf32=True)


ENTRIES = (
    Entry(
        function=egru,
        reference=reference,
        algorithms=(),
        arguments=arguments,
        activations=("x", "zoneout_mask"),
        checks=(
            ((2, 4, 3, 10), dict(masked=True, initial_state=True, lengths=[4, 2], settings=dict(max_grad_norm=1.0))),
            ((1, 5, 8, 8), dict(dtype="float16", cu_seqlens=[0, 3, 3, 5], reverse=True, settings=dict(zoneout=0.2))),
        ),
        workloads=(
            _on_gpu((32, 1024, 256, 256)),
            _on_gpu((64, 70, 788, 1350)),
            _on_gpu((500, 784, 1, 590)),
            *(
                Workload("cpu", (1, 256, 400, 1350), "float32", dict(activity=share))
                for share in (0.05, 0.1, 0.25, 0.5)
            ),
        ),
        peers=(Peer("torch GRU", "torch", ("cpu", "cuda"), _gru), Peer("EvNN", "evnn_pytorch", ("cpu", "cuda"), _evnn)),
        exponentials=lambda workload: 3 * math.prod(workload.shape[:2]) * workload.shape[3],
        channel_axis=3,
        rounds_operands=True,
        bound_by_latency=True,
        events="output.2",
        oracle=by_autograd,
    ),
)

"""The selective scan's row of the table of ops: random arguments, checks, workloads and peers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn_reference import selective_scan as reference

from ..._core import samples
from ..._core.cases import Arguments, Entry, Peer, Workload
from ..._core.dtypes import numpy_dtype, working_type
from . import selective_scan

ACTIVATIONS = ("u", "delta", "B", "C", "z")
LONGEST_LOOP = 8192  # a torch loop over more steps would hold the benchmark up for minutes


def arguments(
    batch: int,
    time: int,
    channels: int,
    states: int,
    *,
    dtype: str = "float32",
    seed: int = 0,
    gated: bool = False,
    groups: tuple[int | str | None, int | str | None] = (None, None),
    complex_A: bool = False,
    initial_state: bool = False,
    time_last: bool = False,
    **layout: Any,
) -> Arguments:
    """Random arguments, with step sizes and decays like those of a fresh Mamba layer.

    `gated` adds z, delta_bias and softplus. `groups` has, for B and for C, None, a count or "constant".
    `layout` is any of `cu_seqlens`, `lengths` and `reverse`.
    """
    rng = np.random.default_rng(seed)
    real = working_type([dtype])
    acc_dtype = working_type([dtype, "complex64"]) if complex_A else real
    seqs = samples.seqs_of(batch, layout)

    normal = functools.partial(samples.normal, rng)

    def matrix(form: int | str | None) -> np.ndarray:
        varying = (batch, time, form, states) if isinstance(form, int) else (batch, time, states)
        return (
            normal((channels, states), acc_dtype)
            if form == "constant"
            else normal(varying, acc_dtype if complex_A else dtype)
        )

    shape = (batch, time, channels)
    step_sizes = np.exp(rng.uniform(math.log(1e-3), math.log(1e-1), channels))
    delta = normal(shape, dtype) if gated else rng.random(shape, np.float32) * (2 * step_sizes).astype(np.float32)
    A = -rng.uniform(1, 16, (channels, states)) + (4j * rng.normal(size=(channels, states)) if complex_A else 0)
    made = dict(u=normal(shape, dtype), delta=delta.astype(numpy_dtype(dtype), copy=False), A=A.astype(acc_dtype))
    made |= dict(B=matrix(groups[0]), C=matrix(groups[1]), D=normal((channels,), real))
    if gated:
        made |= dict(z=normal(shape, dtype), delta_bias=np.log(np.expm1(step_sizes)).astype(real))
    if initial_state:
        made["initial_state"] = normal((seqs, channels, states), acc_dtype)
    if time_last:
        varying = {name: made[name] for name in ACTIVATIONS if name in made and made[name].ndim > 2}
        made |= {name: samples.with_axis_last(array, 1) for name, array in varying.items()}
    return made | samples.sequence_layout(layout) | dict(delta_softplus=gated)


def _torch_lean(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    """A loop over time whose tensors all stay as small as one state."""
    import torch

    def loop(u: Any, delta: Any, A: Any, B: Any, C: Any, D: Any, delta_softplus: bool, **gate: Any) -> Any:
        dt = _step_sizes(delta, delta_softplus, gate)
        h = A.new_zeros(len(u), *A.shape)
        outputs = []
        for dt_t, drive_t, B_t, C_t in zip(*(x.float().unbind(1) for x in (dt, dt * u, B, C)), strict=True):
            h = torch.exp(dt_t[:, :, None] * A) * h + drive_t[:, :, None] * B_t[:, None]
            outputs.append((h * C_t[:, None]).sum(2))
        return _finished(torch.stack(outputs, 1), u, D, gate)

    return loop, given


def _torch_textbook(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    """The usual way to write it, which first expands the decays and inputs of all steps, and is far slower for that."""
    import torch

    def loop(u: Any, delta: Any, A: Any, B: Any, C: Any, D: Any, delta_softplus: bool, **gate: Any) -> Any:
        dt = _step_sizes(delta, delta_softplus, gate)
        decays = torch.exp(dt[..., None] * A)
        drives = (dt * u)[..., None] * B[:, :, None]
        h = A.new_zeros(len(u), *A.shape)
        outputs = []
        for decay, drive, C_t in zip(decays.unbind(1), drives.unbind(1), C.unbind(1), strict=True):
            h = decay * h + drive
            outputs.append((h * C_t[:, None]).sum(2))
        return _finished(torch.stack(outputs, 1), u, D, gate)

    return loop, given


def _step_sizes(delta: Any, softplus: bool, gate: Arguments) -> Any:
    from torch.nn import functional

    return functional.softplus(delta + gate["delta_bias"]) if softplus else delta.float()


def _finished(sums: Any, u: Any, D: Any, gate: Arguments) -> Any:
    from torch.nn import functional

    y = sums + D * u
    return (y * functional.silu(gate["z"]) if gate else y).to(u.dtype)


def _mamba_ssm(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    time_last = {name: given[name].detach().mT.contiguous().requires_grad_() for name in ACTIVATIONS if name in given}
    return selective_scan_fn, given | time_last


def _on_gpu(shape: tuple[int, ...], dtype: str, gated: bool) -> Workload:
    return Workload("cuda", shape, dtype, dict(gated=gated), also_time_last=True)


ENTRIES = (
    Entry(
        function=selective_scan,
        reference=reference,
        algorithms=("sequential", "parallel"),
        arguments=arguments,
        activations=ACTIVATIONS,
        checks=(
            ((2, 37, 34, 16), dict(gated=True, initial_state=True, lengths=[37, 9])),
            ((1, 45, 6, 3), dict(groups=(2, None), time_last=True, cu_seqlens=[0, 40, 40, 45], reverse=True)),
        ),
        workloads=(
            _on_gpu((32, 2048, 1024, 16), "bfloat16", False),
            _on_gpu((8, 2048, 4096, 16), "bfloat16", True),
            Workload("cuda", (8, 2048, 1536, 16), "bfloat16", dict(gated=True)),
            _on_gpu((1, 65536, 1536, 16), "bfloat16", True),
            _on_gpu((64, 196, 768, 16), "bfloat16", True),
            _on_gpu((8, 2048, 1536, 64), "float32", True),
            _on_gpu((2, 256, 256, 16), "float32", True),
            Workload("cpu", (4, 512, 512, 16), "float32"),
        ),
        peers=(
            Peer("torch loop", "torch", ("cpu",), _torch_textbook),
            Peer(
                "torch, lean", "torch", ("cpu", "cuda"), _torch_lean, serves=lambda work: work.shape[1] <= LONGEST_LOOP
            ),
            Peer("mamba-ssm", "mamba_ssm", ("cuda",), _mamba_ssm),
        ),
        # Softplus and silu each count as two: an exponential, and a logarithm or a division.
        exponentials=lambda work: math.prod(work.shape[:3]) * (work.shape[3] + 4 * work.options.get("gated", False)),
    ),
)

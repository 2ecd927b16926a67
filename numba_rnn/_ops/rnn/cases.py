"""The RNN's row of the table of ops: random arguments, checks, workloads and peers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn_reference import rnn as reference

from ..._core import samples
from ..._core.cases import Arguments, Entry, Peer, Workload
from ..._core.dtypes import numpy_dtype, working_type
from . import rnn

GAIN = 0.8  # the weight's spectral radius. Above 1 the recurrence can be chaotic, and no two precisions agree.


def arguments(
    batch: int,
    time: int,
    heads: int,
    size: int,
    *,
    dtype: str = "float32",
    seed: int = 0,
    input_heads: int | None = None,
    weight_heads: int | None = None,
    gradient_clipping: float | None = None,
    initial_state: bool = False,
    **layout: Any,
) -> Arguments:
    """Random arguments. `layout` is any of `cu_seqlens`, `lengths` and `reverse`."""
    rng = np.random.default_rng(seed)
    seqs = samples.seqs_of(batch, layout)
    weight = samples.normal(rng, (weight_heads or heads, size, size), "float32") * (GAIN / math.sqrt(size or 1))
    made: Arguments = dict(x=samples.normal(rng, (batch, time, input_heads or heads, size), dtype))
    made["weight"] = weight.astype(numpy_dtype(dtype))
    if initial_state:
        made["initial_state"] = np.tanh(samples.normal(rng, (seqs, heads, size), working_type([dtype])))
    if gradient_clipping is not None:
        made["gradient_clipping"] = gradient_clipping
    return made | samples.sequence_layout(layout)


def _torch_loop(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    import torch

    def loop(x: Any, weight: Any) -> Any:
        h = x.new_zeros(x.shape[2], len(x), x.shape[3])
        outputs = []
        for x_t in x.permute(1, 2, 0, 3).unbind():
            h = torch.baddbmm(x_t, h, weight).tanh()
            outputs.append(h.transpose(0, 1))
        return torch.stack(outputs, 1)

    return loop, given


def _cudnn(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    """`torch.nn.RNN`, whose input projection cannot be left out, and is the identity here."""
    import torch

    x, size = given["x"], given["x"].shape[3]
    layer: Any = torch.nn.RNN(size, size, bias=False, batch_first=True, device=x.device, dtype=x.dtype)
    with torch.no_grad():
        layer.weight_ih_l0.copy_(torch.eye(size))
        layer.weight_hh_l0.copy_(given["weight"][0].T)
    return lambda x, weight: layer(x[:, :, 0])[0][:, :, None], dict(x=x, weight=layer.weight_hh_l0)


def _xma(given: Arguments) -> tuple[Callable[..., Any], Arguments]:
    from xma.layers.rnn import rnn as theirs

    return lambda x, weight: theirs(x, weight), given


def _on_gpu(shape: tuple[int, ...], dtype: str) -> Workload:
    return Workload("cuda", shape, dtype)


ENTRIES = (
    Entry(
        function=rnn,
        reference=reference,
        algorithms=(),
        arguments=arguments,
        activations=("x",),
        checks=(
            ((2, 19, 2, 12), dict(input_heads=1, initial_state=True, lengths=[19, 4], gradient_clipping=1.0)),
            ((1, 11, 2, 40), dict(dtype="float16", weight_heads=1, cu_seqlens=[0, 9, 9, 11], reverse=True)),
        ),
        workloads=(
            _on_gpu((16, 4096, 64, 16), "bfloat16"),
            _on_gpu((32, 2048, 16, 64), "bfloat16"),
            _on_gpu((16, 1024, 8, 128), "bfloat16"),
            _on_gpu((16, 4096, 64, 16), "float32"),
            Workload("cuda", (16, 1024, 1, 768), "float16"),
            Workload("cpu", (8, 512, 8, 32), "float32"),
        ),
        peers=(
            Peer("torch loop", "torch", ("cpu",), _torch_loop),
            Peer("cuDNN", "torch", ("cuda",), _cudnn, serves=lambda workload: workload.shape[2] == 1),
            Peer("xma", "xma", ("cuda",), _xma),
        ),
        exponentials=lambda workload: math.prod(workload.shape),
        channel_axis=3,
        rounds_operands=True,
        bound_by_latency=True,
    ),
)

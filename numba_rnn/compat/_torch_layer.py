"""One layer of `torch.nn.LSTM`, `GRU` or `RNN`, on numba_rnn's kernels or on torch's.

Both functions take the input, then the weights in torch's order, then any parts of the initial state. They return the
output and the parts of the final state.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import cells, math
from .._core.op import Call
from .._ops.projection import contract as projection
from .._ops.recurrence import recurrence
from .._runtime.dispatch import call


@recurrence()
def _tanh_cell(state: Any, x: Any, r: Any, p: Any) -> Any:
    return (math.tanh(x[0] + r[0]),)


@recurrence()
def _relu_cell(state: Any, x: Any, r: Any, p: Any) -> Any:
    return (math.relu(x[0] + r[0]),)


_CELLS = dict(LSTM=cells.lstm, GRU=cells.gru, RNN_TANH=_tanh_cell, RNN_RELU=_relu_cell)


class Packing(NamedTuple):
    """torch packs step by step, and the ops sequence by sequence."""

    batch_sizes: Tensor
    cu_seqlens: Tensor
    to_steps: Tensor

    @classmethod
    def of(cls, batch_sizes: Tensor, device: torch.device) -> "Packing":
        running = torch.arange(int(batch_sizes[0]), device="cpu")[:, None] < batch_sizes  # (seqs, time)
        edges = functional.pad(running.sum(1).cumsum(0), (1, 0))
        steps, sequences = running.T.nonzero().T
        return cls(batch_sizes, edges, (edges[sequences] + steps).to(device))

    def by_sequence(self, x: Tensor) -> Tensor:
        return x[self.to_steps.argsort()][None]

    def by_step(self, x: Tensor) -> Tensor:
        return x[0, self.to_steps]


class Settings(NamedTuple):
    mode: str
    directions: int
    bias: bool
    batch_first: bool
    packing: Packing | None

    def split(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The weights, and the initial state."""
        count = self.directions * (4 if self.bias else 2)
        return tensors[:count], tensors[count:]


def on_kernels(settings: Settings, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Both directions run at once, as two heads whose units lie side by side."""
    weights, state = settings.split(tensors)
    tf32 = x.is_cuda and torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]
    options = dict(bidirectional=settings.directions == 2, precision="tf32" if tf32 else "ieee")
    projecting, bias, weight, parameters = _rearranged(settings, weights)
    projected = _linear(x, projecting, bias, tf32).unflatten(2, (len(weight), -1))
    projected = projected if settings.batch_first else projected.transpose(0, 1)
    start = [torch.cat(part.unbind(), 1) for part in state] or None
    layout = settings.packing.cu_seqlens if settings.packing else None, None, False
    y, final = _CELLS[settings.mode]._run(projected, weight, parameters, start, layout, None, **options)
    final = [part.unflatten(1, (settings.directions, -1)).transpose(0, 1) for part in final]
    return y if settings.batch_first else y.transpose(0, 1), *final


def on_torch(settings: Settings, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    weights, state = settings.split(tensors)
    packing = settings.packing
    x, *state = (each.to(weights[0].dtype) for each in (x, *state))  # they differ under autocast
    if not state:
        seqs = len(packing.cu_seqlens) - 1 if packing else x.shape[0 if settings.batch_first else 1]
        state = [x.new_zeros(settings.directions, seqs, weights[1].shape[1])] * 2
    hx = state if settings.mode == "LSTM" else state[0]
    layer = getattr(torch, settings.mode.lower())
    options = dict(has_biases=settings.bias, num_layers=1, dropout=0.0, train=True)
    options["bidirectional"] = settings.directions == 2
    if packing is None:
        return layer(x, hx, weights, **options, batch_first=settings.batch_first)
    y, *final = layer(packing.by_step(x), packing.batch_sizes, hx, weights, **options)
    return packing.by_sequence(y), *final


def _rearranged(settings: Settings, weights: Sequence[Tensor]) -> tuple[Tensor, Any, Tensor, Any]:
    """The projection's weight and bias, and the cell's weight and parameters."""
    hidden = weights[1].shape[1]
    kinds = len(weights) // settings.directions
    # Each is (gates, directions, hidden, ...).
    weight_ih, weight_hh, *biases = (
        joined([part.unflatten(0, (-1, 1, hidden)) for part in weights[kind::kinds]], 1) for kind in range(kinds)
    )
    bias = parameters = None
    if biases:
        bias_ih, bias_hh = (each.flatten(1) for each in biases)
        if settings.mode == "GRU":  # the candidate's lies behind the reset gate
            summed, parameters = bias_hh.split(2)
            bias_hh = functional.pad(summed, (0, 0, 0, 1))
        # A sum hands one tensor to both of its terms. The product gives each gradient its own memory.
        bias = (bias_ih + 1 * bias_hh).flatten()
    return weight_ih.flatten(0, 2), bias, weight_hh.mT, parameters


def joined(parts: Any, axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _linear(x: Tensor, weight: Tensor, bias: Any, tf32: bool) -> Tensor:
    """cuDNN's setting holds for a layer's projection too."""
    single = x.is_cuda and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled()
    if not (single and x.numel()) or tf32 == (torch.backends.cuda.matmul.fp32_precision == "tf32"):
        return functional.linear(x, weight, bias)
    inputs = projection.Inputs(x.flatten(0, 1).contiguous(), weight.contiguous())
    [y] = call(Call(projection.OP, inputs, None, None, False, projection.Options(tf32), None))
    return (y if bias is None else y + bias).unflatten(0, x.shape[:2])

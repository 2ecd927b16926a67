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
from ..nn._layer import precise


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
    proj_size: int

    def split(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The weights, and the initial state."""
        count = self.directions * (2 + 2 * self.bias + (self.proj_size > 0))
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


def with_projection(settings: Settings, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """An LSTM whose output is `m @ weight_hr.T`. The state's product is then one of `m`, by the two weights' product.

    The initial `h` need not be the projection of any `m`, so its product joins the first step's input.
    """
    weights, state = settings.split(tensors)
    count, edges = len(weights) // settings.directions, settings.packing and settings.packing.cu_seqlens
    x = x if settings.batch_first else x.transpose(0, 1)
    results = []
    for direction in range(settings.directions):
        weight_ih, weight_hh, *biases, weight_hr = weights[direction * count :][:count]
        projected = functional.linear(x, weight_ih, biases[0] + 1 * biases[1] if biases else None)
        if state:
            fed = functional.linear(state[0][direction], weight_hh).to(projected.dtype)
            if edges is None:
                projected[:, -direction] += fed
            else:
                projected[0].index_add_(0, (edges[1:] - 1 if direction else edges[:-1]).to(x.device), fed)
        with torch.autocast(x.device.type, enabled=False):
            weight = (precise(weight_hh) @ precise(weight_hr)).unflatten(0, (4, 1, -1)).mT
        start = None, state[1][direction] if state else None
        layout = dict(cu_seqlens=edges, reverse=direction == 1)
        m, (last, c) = cells.lstm(projected.unflatten(2, (4, -1)), weight, initial_state=start, **layout)
        y = functional.linear(m if settings.batch_first else m.transpose(0, 1), weight_hr)
        results.append([y, functional.linear(last.to(m.dtype), weight_hr)[None], c[None]])
    outputs, *final = zip(*results, strict=True)
    return joined(outputs, 2), *[joined(parts, 0) for parts in final]


def on_torch(settings: Settings, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    weights, state = settings.split(tensors)
    packing = settings.packing
    x, *state = (each.to(weights[0].dtype) for each in (x, *state))  # they differ under autocast
    if not state:
        seqs = len(packing.cu_seqlens) - 1 if packing else x.shape[0 if settings.batch_first else 1]
        sizes = weights[1].shape[1], len(weights[1]) // 4
        state = [x.new_zeros(settings.directions, seqs, size) for size in sizes]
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

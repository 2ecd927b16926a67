"""`torch.nn.LSTM`, `GRU` and `RNN` on `numba_rnn.recurrence`. Their base classes keep the parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from .. import cells, math
from .._core.op import Call
from .._ops.projection import contract as projection
from .._ops.recurrence import recurrence
from .._runtime.dispatch import call
from ..nn._checks import check_tensor


@recurrence()
def _tanh_cell(state: Any, x: Any, r: Any, p: Any) -> Any:
    return (math.tanh(x[0] + r[0]),)


@recurrence()
def _relu_cell(state: Any, x: Any, r: Any, p: Any) -> Any:
    return (math.relu(x[0] + r[0]),)


_CELLS = dict(LSTM=cells.lstm, GRU=cells.gru, RNN_TANH=_tanh_cell, RNN_RELU=_relu_cell)


class _Recurrent(nn.RNNBase):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.proj_size:
            raise ValueError(f"proj_size is {self.proj_size}; expected 0, since numba_rnn's LSTM has no projection")

    def flatten_parameters(self) -> None:
        """Does nothing. Only cuDNN needs the weights in one piece of memory."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """Returns `(output, h_n)`, or `(output, (h_n, c_n))`, for a tensor or a `PackedSequence`."""
        given = None if hx is None else tuple(hx) if self.mode == "LSTM" else (hx,)
        output: Any
        if isinstance(input, PackedSequence):
            output, state = self._on_packed(input, given)
        else:
            output, state = self._on_tensor(input, given)
        return output, state if self.mode == "LSTM" else state[0]

    def _on_tensor(self, x: Tensor, state: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        check_tensor("input", x)
        if x.ndim not in (2, 3):
            raise ValueError(f"input has shape {tuple(x.shape)}; expected 3 axes, or 2 with no batch")
        batch_axis = 0 if self.batch_first else 1
        if x.ndim == 3:
            self.check_input(x, None)
            return self._layers(x, self._checked(state, x.shape[batch_axis]), None, self.batch_first)
        y, state = self._on_tensor(x.unsqueeze(batch_axis), state and [part[:, None] for part in self._checked(state)])
        return y.squeeze(batch_axis), tuple(part[:, 0] for part in state)

    def _on_packed(self, packed: PackedSequence, state: Any) -> tuple[PackedSequence, tuple[Tensor, ...]]:
        """torch packs step by step, and the ops sequence by sequence."""
        x, batch_sizes, sorted_indices, unsorted_indices = packed
        self.check_input(x, batch_sizes)
        seqs = int(batch_sizes[0])
        running = torch.arange(seqs, device="cpu")[:, None] < batch_sizes  # (seqs, time)
        edges = functional.pad(running.sum(1).cumsum(0), (1, 0))
        steps, sequences = running.T.nonzero().T
        to_steps = (edges[sequences] + steps).to(x.device)

        state = self._checked(state, seqs)
        if state and sorted_indices is not None:
            state = [part[:, sorted_indices] for part in state]
        y, state = self._layers(x[to_steps.argsort()][None], state, edges, batch_first=True)
        if unsorted_indices is not None:
            state = tuple(part[:, unsorted_indices] for part in state)
        return PackedSequence(y[0, to_steps], batch_sizes, sorted_indices, unsorted_indices), state

    def _checked(self, state: Any, *batch: int) -> Any:
        if state is not None and len(state) != 1 + (self.mode == "LSTM"):
            raise ValueError(f"hx has length {len(state)}; expected (h_0, c_0)")
        expected = self.num_layers * (1 + self.bidirectional), *batch, self.hidden_size
        for part in state or ():
            check_tensor("hx", part)
            if part.shape != expected:
                raise RuntimeError(f"hx has shape {tuple(part.shape)}; expected {expected}")  # torch's type of error
        return state

    def _layers(self, x: Tensor, state: Any, cu_seqlens: Any, batch_first: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Both directions run at once, as two heads whose units lie side by side."""
        directions = 1 + self.bidirectional
        tf32 = x.is_cuda and torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]
        options = dict(bidirectional=bool(self.bidirectional), precision="tf32" if tf32 else "ieee")
        swap: Callable[[Tensor], Tensor] = (lambda each: each) if batch_first else lambda each: each.transpose(0, 1)
        finals = []
        for layer in range(self.num_layers):
            x = functional.dropout(x, self.dropout, self.training) if layer else x
            projecting, bias, weight, parameters = self._weights(layer)
            projected = swap(_linear(x, projecting, bias, tf32).unflatten(2, (len(weight), -1)))
            start = state and [torch.cat(part[layer * directions :][:directions].unbind(), 1) for part in state]
            layout = cu_seqlens, None, False
            y, final = _CELLS[self.mode]._run(projected, weight, parameters, start, layout, None, **options)
            x = swap(y)
            finals.append([part.unflatten(1, (directions, -1)).transpose(0, 1) for part in final])
        return x, tuple(_joined(parts, 0).to(x.dtype).contiguous() for parts in zip(*finals, strict=True))

    def _weights(self, layer: int) -> tuple[Tensor, Any, Tensor, Any]:
        """The projection's weight and bias, and the cell's weight and parameters."""

        def by_gate(name: str) -> Tensor:
            """(gates, directions, hidden, ...)"""
            suffixes = ("", "_reverse")[: 1 + self.bidirectional]
            parts = [getattr(self, f"{name}_l{layer}{suffix}") for suffix in suffixes]
            return _joined([part.unflatten(0, (-1, 1, self.hidden_size)) for part in parts], 1)

        bias = parameters = None
        if self.bias:
            recurrent = by_gate("bias_hh").flatten(1)
            if self.mode == "GRU":  # the candidate's lies behind the reset gate
                summed, parameters = recurrent.split(2)
                recurrent = functional.pad(summed, (0, 0, 0, 1))
            bias = by_gate("bias_ih").flatten() + recurrent.flatten()
        return by_gate("weight_ih").flatten(0, 2), bias, by_gate("weight_hh").mT, parameters


def _joined(parts: Any, axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _linear(x: Tensor, weight: Tensor, bias: Any, tf32: bool) -> Tensor:
    """cuDNN's setting holds for a layer's projection too."""
    single = x.is_cuda and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled()
    if not (single and x.numel()) or tf32 == (torch.backends.cuda.matmul.fp32_precision == "tf32"):
        return functional.linear(x, weight, bias)
    inputs = projection.Inputs(x.flatten(0, 1).contiguous(), weight.contiguous())
    [y] = call(Call(projection.OP, inputs, None, None, False, projection.Options(tf32), None))
    return (y if bias is None else y + bias).unflatten(0, x.shape[:2])


class LSTM(_Recurrent, nn.LSTM):
    """Stands in for `torch.nn.LSTM`, with any constructor argument but `proj_size`."""


class GRU(_Recurrent, nn.GRU):
    """Stands in for `torch.nn.GRU`."""


class RNN(_Recurrent, nn.RNN):
    """Stands in for `torch.nn.RNN`, with either nonlinearity."""

"""`torch.nn.LSTM`, `GRU` and `RNN` on `numba_rnn.recurrence`. Their base classes keep the parameters."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from .._runtime.torch.tensors import is_traced
from ..nn._checks import check_tensor
from ..nn._states import without_view
from . import _torch_fallback as fallback
from ._torch_layer import Packing, Settings, joined, on_kernels, on_torch, with_projection

_Model = TypeVar("_Model", bound=nn.Module)


class _StandIn(type):
    """Makes a class equal to the one that it replaces, for tools such as `quantize_dynamic` that look a layer up."""

    def _key(cls) -> int:
        return id(cls.__bases__[-1] if cls.__module__ == __name__ else cls)

    def __eq__(cls, other: object) -> bool:
        return cls is other or cls._key() == id(other)

    def __hash__(cls) -> int:
        return type.__hash__(cls.__bases__[-1] if cls.__module__ == __name__ else cls)


class _Recurrent(nn.RNNBase):
    @property
    def _flat_weights(self) -> list[Any]:
        """torch keeps this list, which goes stale when a weight is replaced, and may hold what cannot be copied."""
        return [getattr(self, name, None) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        pass

    def flatten_parameters(self) -> None:
        """Only cuDNN needs the weights in one piece of memory."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        x = arguments[0] if arguments else keywords.get("input")
        if isinstance(x, torch.fx.Proxy):  # torch.fx keeps its own layers whole, and so this one too
            tracer: Any = x.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), arguments, keywords)
        return super().__call__(*arguments, **keywords)

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """Returns `(output, h_n)`, or `(output, (h_n, c_n))`, for a tensor or a `PackedSequence`."""
        if is_traced() and torch.onnx.is_in_onnx_export():
            return super().forward(input, hx)
        given = None if hx is None else tuple(hx) if self.mode == "LSTM" else (hx,)
        output: Any
        if isinstance(input, PackedSequence):
            output, state = self._on_packed(input, given)
        else:
            output, state = self._on_tensor(input, given)
            output = without_view(output, is_saved=True)
        state = tuple(without_view(part) for part in state)
        return output, state if self.mode == "LSTM" else state[0]

    def _on_tensor(self, x: Tensor, state: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        check_tensor("input", x)
        if x.ndim not in (2, 3):
            raise ValueError(f"input has shape {tuple(x.shape)}; expected 3 axes, or 2 with no batch")
        batch_axis = 0 if self.batch_first else 1
        if x.ndim == 3:
            self.check_input(x, None)
            return self._layers(x, self._checked(state, x.shape[batch_axis]), None)
        y, state = self._on_tensor(x.unsqueeze(batch_axis), state and [part[:, None] for part in self._checked(state)])
        return y.squeeze(batch_axis), tuple(part[:, 0] for part in state)

    def _on_packed(self, packed: PackedSequence, state: Any) -> tuple[PackedSequence, tuple[Tensor, ...]]:
        x, batch_sizes, sorted_indices, unsorted_indices = packed
        self.check_input(x, batch_sizes)
        packing = Packing.of(batch_sizes, x.device)
        state = self._checked(state, int(batch_sizes[0]))
        if state and sorted_indices is not None:
            state = [part[:, sorted_indices] for part in state]
        y, state = self._layers(packing.by_sequence(x), state, packing)
        if unsorted_indices is not None:
            state = tuple(part[:, unsorted_indices] for part in state)
        return PackedSequence(packing.by_step(y), batch_sizes, sorted_indices, unsorted_indices), state

    def _checked(self, state: Any, *batch: int) -> Any:
        if state is not None and len(state) != 1 + (self.mode == "LSTM"):
            raise ValueError(f"hx has length {len(state)}; expected (h_0, c_0)")
        for part, size in zip(state or (), (self.proj_size or self.hidden_size, self.hidden_size), strict=False):
            expected = self.num_layers * (1 + self.bidirectional), *batch, size
            check_tensor("hx", part)
            if part.shape != expected:
                raise RuntimeError(f"hx has shape {tuple(part.shape)}; expected {expected}")  # torch's type of error
        return state

    def _layers(self, x: Tensor, state: Any, packing: Packing | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        directions = 1 + self.bidirectional
        settings = Settings(
            self.mode, directions, self.bias, self.batch_first or packing is not None, packing, self.proj_size
        )
        kernels = with_projection if self.proj_size else on_kernels
        ours, theirs = (functools.partial(run, settings) for run in (kernels, on_torch))
        weights = self._flat_weights
        count = len(weights) // self.num_layers
        finals = []
        for layer in range(self.num_layers):
            x = functional.dropout(x, self.dropout, self.training) if layer else x
            start = [part[layer * directions :][:directions] for part in state or ()]
            x, *final = fallback.call(ours, theirs, x, *weights[layer * count :][:count], *start)
            finals.append(final)
        return x, tuple(joined(parts, 0).to(x.dtype).contiguous() for parts in zip(*finals, strict=True))


class LSTM(_Recurrent, nn.LSTM, metaclass=_StandIn):
    """Stands in for `torch.nn.LSTM`."""


class GRU(_Recurrent, nn.GRU, metaclass=_StandIn):
    """Stands in for `torch.nn.GRU`."""


class RNN(_Recurrent, nn.RNN, metaclass=_StandIn):
    """Stands in for `torch.nn.RNN`, with either nonlinearity."""


def convert(model: _Model) -> _Model:
    """Turns every `torch.nn.LSTM`, `GRU` and `RNN` in a model into numba_rnn's, in place, and returns the model.

    Each layer stays the same object, so its parameters, its hooks and an optimiser carry on. A subclass of your own is
    left as it is.

    >>> model = convert(torch.nn.Sequential(torch.nn.GRU(4, 8)))
    >>> isinstance(model[0], GRU)
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected a torch.nn.Module")
    replacements: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}
    for layer in model.modules():
        if ours := replacements.get(parametrize.type_before_parametrizations(layer)):
            if parametrize.is_parametrized(layer):  # such a layer has a class of its own, which holds the properties
                ours = type(type(layer).__name__, (ours,), dict(vars(type(layer))))
            layer.__class__ = ours
            vars(layer).pop("_flat_weights", None)
    return model

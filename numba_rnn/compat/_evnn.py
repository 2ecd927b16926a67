"""EvNN's `EGRU` module, over `numba_rnn.egru`."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import Spec, as_number, check_shape
from .._runtime.torch.private import version
from ..nn._egru import EventCell

_SETTINGS = "dampening_factor", "pseudo_derivative_support", "_max_norm"
_WEIGHTS = "kernel", "recurrent_kernel", "bias", "recurrent_bias"


class EGRU(EventCell):
    """One layer of the event-based GRU, with EvNN's constructor, `state_dict` and results.

    `dropout` is DropConnect on the recurrent weight. `return_state_sequence` and `use_custom_cuda` are not needed.

    >>> y, (h, output_gate, trace) = EGRU(3, 8)(torch.randn(20, 2, 3))
    >>> y.shape
    torch.Size([20, 2, 8])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        batch_first: bool = False,
        dropout: float = 0.0,
        zoneout: float = 0.0,
        dampening_factor: float = 0.7,
        pseudo_derivative_support: float = 1.0,
        thr_mean: float = 0.3,
        weight_initialization_gain: float = 1.0,
        return_state_sequence: bool = False,
        grad_clip: float | None = None,
        use_custom_cuda: bool = True,
    ) -> None:
        super().__init__(input_size, hidden_size, dropout, zoneout, thr_mean, weight_initialization_gain)
        self.batch_first, self.return_state_sequence = batch_first, return_state_sequence
        self.use_custom_cuda = use_custom_cuda
        limit = -1.0 if grad_clip is None else as_number("grad_clip", grad_clip)
        self._values = [*map(as_number, _SETTINGS[:2], (dampening_factor, pseudo_derivative_support)), limit]
        for name, value in zip(_SETTINGS, self._values, strict=True):
            self.register_parameter(name, nn.Parameter(torch.tensor([value]), requires_grad=False))
        self._stamp = self._current_stamp()
        self.register_load_state_dict_post_hook(_after_loading)
        self.reset_parameters()
        self._reset_thresholds()

    def reset_parameters(self) -> None:
        """Draws the weights again, and leaves the thresholds alone."""
        self._reset_weights()

    def grad_clip_norm(self, enable: bool = True, norm: float = 2.0) -> None:
        """Turns the clipping of the gradients' joint norm on or off."""
        self.get_parameter("_max_norm").data.fill_(as_number("norm", norm) if enable else -1.0)
        self._read_settings()

    def to_native_weights(self) -> tuple[nn.Parameter, ...]:
        """Copies of `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0` and `bias_hh_l0` for `torch.nn.GRU`, and of `thr`."""
        native = [_swapped(getattr(self, name).detach().t()) for name in _WEIGHTS]
        return tuple(nn.Parameter(tensor) for tensor in (*native, self.thr.detach().clone()))

    @torch.no_grad()
    def from_native_weights(
        self, weight_ih_l0: Tensor, weight_hh_l0: Tensor, bias_ih_l0: Tensor, bias_hh_l0: Tensor, thr: Tensor
    ) -> None:
        """The reverse of `to_native_weights`. Nothing changes unless all five fit."""
        given = dict(weight_ih_l0=weight_ih_l0, weight_hh_l0=weight_hh_l0, bias_ih_l0=bias_ih_l0, bias_hh_l0=bias_hh_l0)
        own = [getattr(self, name) for name in (*_WEIGHTS, "thr")]
        for (name, tensor), parameter in zip((given | dict(thr=thr)).items(), own, strict=True):
            if tensor.shape != parameter.t().shape:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(parameter.t().shape)}")
        for parameter, tensor in zip(own, (*map(_swapped, given.values()), thr), strict=True):
            parameter.copy_(tensor.t())

    def forward(
        self, input: Tensor, state: Tensor | None = None, lengths: Any = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Returns `y, (h, output_gate, trace)`, laid out as `input` is. `state` is the first y, (1, batch, hidden).

        Beyond a sequence's entry of `lengths`, the input is ignored and the results are 0.
        """
        if input.ndim != 3 or input.shape[2] != self.input_size:
            axes = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(f"input has shape {tuple(input.shape)}; expected ({axes}, input_size = {self.input_size})")
        x = input if self.batch_first else input.transpose(0, 1)
        if state is not None:
            if not isinstance(state, Tensor):
                raise TypeError(f"state is of type {type(state).__name__}; expected a tensor, or None")
            check_shape("state", Spec(tuple(state.shape), ""), layers=1, batch=len(x), hidden_size=self.hidden_size)
        if not torch.compiler.is_compiling() and self._stamp != self._current_stamp():
            self._read_settings()
        settings = dict(zip((*_SETTINGS[:2], "max_grad_norm"), self._values, strict=True))
        start = None if state is None else state[0], None, None
        outputs, _ = self._run(x, initial_state=start, lengths=lengths, **settings)
        y, h, output_gate, trace = (each if self.batch_first else each.transpose(0, 1).contiguous() for each in outputs)
        return y, (h, output_gate, trace)

    def _current_stamp(self) -> list[tuple[int, Any]]:
        """The settings are tensors, as in EvNN. Reading one waits for the GPU, so that happens only after a change."""
        tensors = (getattr(self, name) for name in _SETTINGS)
        return [(id(tensor), version(tensor)) for tensor in tensors]

    def _read_settings(self) -> None:
        self._values = [getattr(self, name).item() for name in _SETTINGS]
        self._stamp = self._current_stamp()


def _after_loading(module: EGRU, _: Any) -> None:
    module._read_settings()


def _swapped(tensor: Tensor) -> Tensor:
    """The first axis holds the gates as z, r, g here, and as r, z, g in torch."""
    first, second, third = tensor.chunk(3)
    return torch.cat([second, first, third])

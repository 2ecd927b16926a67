"""Generation from a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch.graphs import ModulesRead, capture
from .._runtime.torch.memory import shares_memory
from ._checks import check_tensor
from ._states import copy_tensors, map_tensors, parts_of, tensors_of, with_own_memory


class GraphedStep:
    """Runs `function(*inputs, state) -> (y, state)` again and again without gradients, on a GPU as one CUDA graph.

    Each input, and `y`, is a tensor or a nest of them. `step(*inputs)` returns `y`, and leaves the new state in the
    tensors of `step.state`. Those are the tensors of `state`, or copies where its parts share memory. The first call
    captures the graph, so later ones must have the same shapes, and the function must not read a tensor's values on the
    host. It is captured again if the state or a module's weights are replaced. It is fastest if it calls its layers
    with `inplace=True`. On a CPU the function is simply called.

    >>> from numba_rnn.nn import Mamba
    >>> layer, x = Mamba(8), torch.randn(1, 5, 8)
    >>> step = GraphedStep(layer, layer(x[:, :4])[1])
    >>> torch.allclose(step(x[:, 4:]), layer(x)[0][:, 4:], atol=1e-6)
    True
    """

    def __init__(self, function: Callable[..., tuple[Any, Any]], state: Any) -> None:
        self.state = _usable(state)
        self._function = function
        self._x: Any = None
        self._y: Any = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._modules = ModulesRead()
        self._parts: dict[str, Any] = {}

    @torch.no_grad()
    def __call__(self, x: Any, *more: Any) -> Any:
        inputs = x, *more
        given = _named(inputs)
        for name, each in given.items():
            check_tensor(name, each)
        if self._has_other_state() or self._modules.have_changed():
            return self._first_step(inputs)
        own = _named(self._x)
        if given.keys() != own.keys():
            raise ValueError(f"the inputs are {list(given)}; expected {list(own)}, as in the first call")
        for name, x in given.items():
            if (x.shape, x.dtype, x.device) != (own[name].shape, own[name].dtype, own[name].device):
                found, expected = (f"{tuple(each.shape)} of {each.dtype} on {each.device}" for each in (x, own[name]))
                raise ValueError(f"{name} is {found}; expected {expected}, as in the first call")
        if self._graph is None:
            return self._step(inputs)
        for name, x in given.items():
            own[name].copy_(x)
        self._graph.replay()
        return map_tensors(Tensor.clone, self._y)

    def _has_other_state(self) -> bool:
        parts = parts_of(self.state)
        return parts.keys() != self._parts.keys() or any([part is not self._parts[key] for key, part in parts.items()])

    def _first_step(self, x: Any) -> Any:
        self._parts, self._graph, self._y = {}, None, None
        self.state = _usable(self.state)
        self._x = map_tensors(Tensor.clone, x)
        if not tensors_of(x)[0].is_cuda:
            y = self._step(x)
        else:
            before = map_tensors(Tensor.clone, self.state)
            y = self._step(x)  # this also compiles the kernels, which a capture could not
            try:
                self._capture()
            except BaseException:
                copy_tensors(self.state, before)
                raise
        self._parts = parts_of(self.state)
        return y

    def _capture(self) -> None:
        device = tensors_of(self._x)[0].device
        for path, part in (parts_of(self.state) | _named(self._x)).items():
            if isinstance(part, Tensor) and part.device != device:
                raise ValueError(f"{path} is on {part.device}; expected {device}, which the graph runs on")
        with torch.cuda.device(device), capture() as graph, self._modules.noting(self._function):
            torch.clear_autocast_cache()  # the graph must not rest on casts that autocast will free
            try:
                self._y = self._step(self._x)
            finally:
                torch.clear_autocast_cache()
        self._graph = graph

    def _step(self, inputs: Any) -> Any:
        # The function gets containers of its own, so that it may assign to them.
        y, new_state = self._function(*inputs, map_tensors(lambda part: part, self.state))
        for name, part in parts_of(y, "the function's first result").items():
            check_tensor(name, part)
        y = map_tensors(lambda part: part.clone() if shares_memory(part, tensors_of(self.state)) else part, y)
        copy_tensors(self.state, new_state)
        return y


def _named(inputs: tuple[Any, ...]) -> dict[str, Any]:
    return parts_of(inputs, "inputs") if inputs[1:] else parts_of(inputs[0], "x")


def _usable(state: Any) -> Any:
    if not tensors_of(state):
        raise ValueError("state holds no tensor; expected the state that a call on the prompt returned")
    return with_own_memory(state)

"""Checks a call's tensors, and says whether their memory can be used as it is."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..._core.checks import Spec, as_integers
from ..._core.op import Call, Op
from ..._core.sequences import describe
from .. import boundaries
from ..libraries import refuse_stranger, whereabouts
from . import private
from .libraries import library_of

ORDINARY = (torch.Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or private.is_jit_tracing()


def is_plain_eager() -> bool:
    """Whether nothing wants to see each op: no tracer, dispatch mode, torch.func transform or forward mode."""
    return not (is_traced() or private.dispatch_modes() or private.under_transform() or private.may_have_tangents())


def is_being_captured(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether Python may look at its values now."""
    return is_plain_eager() and not is_being_captured(tensor) and _is_ordinary(tensor)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides ops from the caller's dispatch modes and hooks for saved tensors."""
    with private.without_dispatch_modes(), contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # where hooks are disabled, as in torch.func, the caller has none
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        yield


def require(holds: torch.Tensor, message: str) -> None:
    """Reading a GPU's tensor would make the host wait, and a tracer's has no value. torch then asserts it later."""
    if is_plain_eager() and holds.device.type == "cpu":
        private.assert_now(holds, message)
    elif torch.compiler.is_compiling() or "Vmap" not in private.transforms():  # which has no rule for it
        private.assert_later(holds, message)


def are_ordinary(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether their memory holds their values. Otherwise torch's dispatcher must unwrap, resolve or fill them."""
    return all([tensor is None or _is_ordinary(tensor) for tensor in tensors])


def _is_ordinary(tensor: torch.Tensor) -> bool:
    if type(tensor) not in ORDINARY or tensor.is_conj() or tensor.is_neg() or tensor.is_meta:
        return False
    return has_memory(tensor)


def has_memory(tensor: torch.Tensor) -> bool:
    """Some of autograd's zeros have none, nor has a parameter whose storage was freed."""
    return tensor.untyped_storage().nbytes() > 0 and tensor.data_ptr() != 0 if tensor.numel() else True


def is_writable(state: torch.Tensor) -> bool:
    """Whether each entry has its own memory, as in a slice of a larger tensor, but not in an expanded one."""
    reach = 1
    for stride, size in sorted(zip(state.stride(), state.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    return True


def checked(call: Call) -> Call:
    """The call, with tensors alone in it."""
    names = call.inputs._fields
    first = call.inputs[0]
    if not isinstance(first, torch.Tensor):
        raise TypeError(f"{names[0]} is {whereabouts(first)}; expected a torch tensor")
    device = first.device
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{names[0]} is on {device}; expected a tensor on the CPU or on a CUDA device")

    for name, tensor in zip(names, call.inputs, strict=True):
        if tensor is None and name in call.op.optional:
            continue
        if not isinstance(tensor, torch.Tensor) or tensor.device != device:
            refuse_stranger(name, tensor, names[0], first)
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor that is not nested")

    if call.cu_seqlens is None and call.lengths is None:
        return call
    cu_seqlens = _as_tensor("cu_seqlens", call.cu_seqlens, names[0], first)
    lengths = _as_tensor("lengths", call.lengths, names[0], first)
    return Call(call.op, call.inputs, cu_seqlens, lengths, call.reverse, call.options, call.backend)


def wants_gradient(tensors: Iterable[torch.Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any([tensor is not None and tensor.requires_grad for tensor in tensors])


def no_forward_mode(op: Op) -> NotImplementedError:
    return NotImplementedError(
        f"numba_rnn.{op.public_name or op.name} has no forward-mode derivative, which jvp, jacfwd and hessian need; "
        "use reverse mode: backward, grad, vjp or jacrev"
    )


def refuse_tangents(call: Call) -> None:
    """A registered op would drop them without a word."""
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in call.inputs):
        raise no_forward_mode(call.op)


def boundaries_as_tensors(x: torch.Tensor, cu_seqlens: Any, lengths: Any) -> tuple[Any, Any]:
    return _as_tensor("cu_seqlens", cu_seqlens, "x", x), _as_tensor("lengths", lengths, "x", x)


def boundaries_beside(x: torch.Tensor, cu_seqlens: Any, lengths: Any) -> tuple[Any, Any]:
    """The two arguments as tensors on the device of `x`, (batch, time, ...), after the checks that an op makes.

    A tracer sees no values, and leaves those to the op.
    """
    if cu_seqlens is None and lengths is None:
        return None, None
    given = boundaries_as_tensors(x, cu_seqlens, lengths)
    specs = [
        None if each is None else Spec(tuple(each.shape), str(each.dtype).removeprefix("torch.")) for each in given
    ]
    describe(x.shape[0], x.shape[1], *specs)
    if is_plain_eager() and not x.is_meta:
        return boundaries.on_device(*given, library_of(x.device), x.shape[1], check=True)
    edges, ends = (None if each is None else each.to(x.device) for each in given)
    return edges, ends


def _as_tensor(name: str, value: Any, first_name: str, first: torch.Tensor) -> torch.Tensor | None:
    if isinstance(value, (list, tuple)):
        return torch.tensor(as_integers(name, value), dtype=torch.int64, device="cpu")
    if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        if not torch.compiler.is_compiling() and value.dtype.kind not in "iu":
            raise TypeError(f"{name} has type {value.dtype}; expected int32 or int64")
        return torch.from_numpy(value.copy())
    if value is not None and not (isinstance(value, torch.Tensor) and (value.is_cpu or value.device == first.device)):
        refuse_stranger(name, value, first_name, first)
    return value

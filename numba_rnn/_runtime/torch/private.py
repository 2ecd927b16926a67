"""Every private name of torch that numba_rnn uses. Each has a public fallback, so that a rename costs only speed."""

import contextlib
import functools
from typing import Any

import torch
from torch.autograd import forward_ad


def _found(path: str, fallback: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return fallback


def _empty_strided(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def assert_now(holds: torch.Tensor, message: str) -> None:
    if not holds:
        raise ValueError(message)


def _has_null_pointer(tensor: torch.Tensor) -> bool:
    try:
        return tensor.data_ptr() == 0
    except RuntimeError:  # the wrappers of the other transforms have none at all
        return False


# What torch.compile's own code allocates with. It skips argument parsing and dispatch, most of `torch.empty`'s time.
empty_on_current_device = _found("_C._dynamo.guards._empty_strided_cuda", _empty_strided)
# Its check, in one call, of classes, dispatch keys, types, devices, shapes, strides and `requires_grad`.
TensorGuards = _found("_C._dynamo.guards.TensorGuards", None)

current_device = _found("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _found("_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)
_precision = _found("_C._get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision)
matmul_precision = functools.partial(_precision, "cuda", "matmul")  # it reflects every way to set the precision
without_dispatch_modes = _found("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)
_mode_stack = _found("utils._python_dispatch._get_current_dispatch_mode_stack", list)
assert_later = _found("_assert_async", assert_now)

# Where torch does not say, these assume the worst, and the call takes the general way.
dispatch_modes = _found("_C._len_torch_dispatch_stack", lambda: 1)
under_transform = _found("_C._are_functorch_transforms_active", lambda: True)
is_jit_tracing = _found("_C._is_tracing", torch.jit.is_tracing)
is_functional = _found("_is_functional_tensor", _has_null_pointer)
# Those of `jacobian(vectorize=True)` and `is_grads_batched`, which are older than torch.func.
is_batched_by_autograd = _found("_C._functorch.is_legacy_batchedtensor", lambda tensor: True)
_interpreters = _found("_C._functorch.get_interpreter_stack", lambda: None)
_backward_pass = _found("_C._current_graph_task_id", lambda: 0)


def is_in_backward() -> bool:
    return _backward_pass() != -1


def transforms() -> list[str]:
    """Those of torch.func that are running, such as "Grad" and "Vmap"."""
    return [interpreter.key().name for interpreter in _interpreters() or ()]


def flop_counters() -> list[Any]:
    """Each `FlopCounterMode` that is running."""
    counters = [getattr(mode, "counter", None) for mode in _mode_stack()]
    return [counter for counter in counters if hasattr(counter, "flop_registry")]


def abandon_pool(device: int, pool: Any) -> None:
    """Stops the allocator from serving a capture that failed, and frees what it took."""
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        _found(f"_C.{name}", lambda *_: None)(device, pool)


def may_have_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def version(tensor: torch.Tensor) -> Any:
    """A value that changes when the tensor does."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", object())


def bare_apply(function: Any) -> Any:
    """An autograd function's `apply`, less the Python wrapper that only serves torch.func."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def may_have_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those of all modules."""
    everyone = torch.nn.modules.module
    return any([getattr(module, name, True) or getattr(everyone, f"_global{name}", True) for name in _HOOKS])

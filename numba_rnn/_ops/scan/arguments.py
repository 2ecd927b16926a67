"""Checks a scan's arguments, traces its step, and settles what its plan depends on. torch.compile follows this."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._core.checks import as_flag, check_choice
from ..._core.dtypes import REAL
from ..._runtime.dispatch import BACKENDS
from ..._runtime.libraries import whereabouts
from ..._steps.graph import is_compiling, known_when_compiling
from ..._steps.traced import INTEGER, is_array
from ..._steps.tracing import Given, Trace, leaves, trace
from .dtypes import dtype_name, output_dtype, real_arrays
from .planning import ALGORITHMS
from .program import Options
from .rehearsal import rehearse_if_new

# On a GPU, so many sequences leave the card idle with fewer units than this. A linear step then splits time.
_FEW_UNITS = (4, 4096), (32, 512), (256, 64)
_SHORTEST_PARALLEL = 256


class Layout(NamedTuple):
    cu_seqlens: Any
    lengths: Any
    reverse: bool


class Checked(NamedTuple):
    given: Given
    batch: int
    time: int
    layout: Layout


def _common(sizes: list[tuple[str, int]], axis: str) -> int:
    name, size = next(iter([pair for pair in sizes if pair[1] != 1]), ("", 1))
    for other, own in sizes:
        if own != 1 and own != size:
            raise ValueError(f"{other} has a {axis} axis of {own}; expected 1, or {size} as in {name}")
    return size


def checked(
    step: Any, state: Any, inputs: Any, parameters: Any, layout: Layout, algorithm: str, backend: Any
) -> Checked:
    if not callable(step):
        raise TypeError(f"step is {step!r}; expected a function of (state, *inputs) that returns (output, state)")
    check_choice("algorithm", algorithm, ALGORITHMS)
    check_choice("backend", backend, (*BACKENDS, "loop"))
    states = [(f"part {j} of the state", x) for j, x in enumerate(leaves(state))]
    timed = [(f"input {j}", x) for j, x in enumerate(leaves(inputs))]
    named = [(f"parameters[{name!r}]", x) for name, x in (parameters or {}).items()]
    if not timed:
        raise ValueError("no input was given; expected at least one of (batch, time, ...)")
    for group, axes, expected in ((states, 1, "(seqs, ...)"), (timed, 2, "(batch, time, ...)"), (named, 0, "")):
        for name, x in group:
            if not is_array(x):
                raise TypeError(f"{name} is {whereabouts(x)}; expected a NumPy array, a CuPy array or a torch tensor")
            if x.ndim < axes:
                raise ValueError(f"{name} has shape {tuple(x.shape)}; expected {expected}")
            if "complex" in dtype_name(x):
                raise TypeError(f"{name} has type {dtype_name(x)}; expected a real one. linear_scan takes complex ones")

    is_packed = layout.cu_seqlens is not None
    rows = [(name, x.shape[0]) for name, x in timed + ([] if is_packed else states)]
    batch, time = _common(rows, "batch"), _common([(name, x.shape[1]) for name, x in timed], "time")
    seqs = batch
    if is_packed:
        seqs = len(layout.cu_seqlens) - 1
        for name, x in states:
            if x.shape[0] != 1 and x.shape[0] != seqs:
                raise ValueError(f"{name} has shape {tuple(x.shape)}; expected a first axis of 1 or seqs = {seqs}")
    floating = [x for _, x in timed + states if dtype_name(x) in REAL]
    given = Given(state, tuple(inputs), dict(parameters or {}), seqs, is_packed, (floating or [timed[0][1]])[0])
    return Checked(given, batch, time, Layout(layout.cu_seqlens, layout.lengths, as_flag("reverse", layout.reverse)))


@known_when_compiling
def _gpu_target(index: int) -> str:
    from ..._cuda.driver.launcher import context_of

    return "gpu" if context_of(index).capability >= (8, 0) else "old gpu"


def _target(like: Any, backend: Any) -> str:
    if hasattr(like, "requires_grad"):
        index = like.device.index if like.is_cuda else None
    else:
        index = getattr(like.device, "id", None)
    return _gpu_target(index) if index is not None else "gpu" if backend == "emulator" else "cpu"


def _autocast_dtype(like: Any) -> str:
    if not hasattr(like, "requires_grad") or not like.is_cuda:
        return ""
    import torch

    return str(torch.get_autocast_dtype("cuda")).removeprefix("torch.") if torch.is_autocast_enabled("cuda") else ""


@known_when_compiling
def _compile_whole_or_not_at_all() -> None:
    """Where Dynamo cannot follow `traced`, it would go on to compile its parts, and fail on their traced arrays."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(traced.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def traced(step: Callable[..., Any], call: Checked, algorithm: str, backend: Any) -> tuple[Trace, list[Any], Options]:
    """With the op's arrays, which are all of floating types."""
    given = call.given
    if is_compiling():
        _compile_whole_or_not_at_all()
    found = trace(step, given)
    if not is_compiling():
        rehearse_if_new(step, given, found)
    arrays, acc_dtype = real_arrays(found)
    if hasattr(given.like, "requires_grad"):  # torch lets a number on the host join a GPU's tensors
        arrays = [x.to(given.like.device) if hasattr(x, "requires_grad") and x.ndim == 0 else x for x in arrays]

    target = _target(given.like, backend)
    dtype = output_dtype(given, acc_dtype)
    operand = _autocast_dtype(given.like) or dtype
    if INTEGER in leaves(found.output):  # which a half type would round
        dtype = acc_dtype
    if target == "cpu" or acc_dtype == "float64" or (target == "old gpu" and operand == "bfloat16"):
        operand = acc_dtype
    is_long = target != "cpu" and call.batch * call.time >= _SHORTEST_PARALLEL * given.seqs
    few_units = next(iter([units for seqs, units in _FEW_UNITS if is_long and given.seqs <= seqs]), 0)
    is_token = True if target != "cpu" and call.time == 1 else False  # noqa: SIM210 (torch.compile would keep a symbol)
    options = Options(
        found.text, algorithm, target, dtype, operand, acc_dtype, call.layout.reverse, given.packed, is_token, few_units
    )
    return found, arrays, options

"""What an op supplies for its row of the table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Arguments = dict[str, Any]


class Times(NamedTuple):
    """Milliseconds, or ratios of them."""

    forward: float
    with_backward: Any  # a float; None for a peer that has no backward pass


@dataclass(frozen=True)
class Workload:
    device: str  # "cuda" or "cpu"
    shape: tuple[int, ...]  # batch, time, channels or their like, and so on
    dtype: str
    options: Mapping[str, Any] = field(default_factory=dict)
    also_time_last: bool = False
    tf32: bool = False

    def __str__(self) -> str:
        shown = dict(self.options)
        shown |= dict(sequences=len(shown.pop("cu_seqlens")) - 1) if "cu_seqlens" in self.options else {}
        options = [name if value is True else f"{name}={value}" for name, value in shown.items()]
        return " ".join([str(self.shape), *options, self.dtype, *["with TF32"] * self.tf32])


class Peer(NamedTuple):
    """Another implementation. `prepare` gives a function, and the tensors to call it on in its own layout."""

    name: str
    module: str  # it is timed if this can be imported
    devices: tuple[str, ...]
    prepare: Callable[[Arguments], tuple[Callable[..., Any], Arguments]]
    differentiable: bool = True
    serves: Callable[[Workload], bool] = lambda workload: True


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Any]
    reference: Any  # the module of `numba_rnn_reference`
    algorithms: tuple[str, ...]  # none if the op has no such argument
    arguments: Callable[..., Arguments]  # (*shape, dtype=, seed=, **options): random NumPy arguments
    activations: tuple[str, ...]  # the arguments that have a time axis
    checks: tuple[tuple[tuple[int, ...], Mapping[str, Any]], ...]  # shapes and options, small enough for the emulator
    workloads: tuple[Workload, ...]
    peers: tuple[Peer, ...]
    exponentials: Callable[[Workload], int]  # that the forward pass cannot avoid
    gpu_checks: tuple[tuple[tuple[int, ...], Mapping[str, Any]], ...] = ()  # for the kernels that `checks` do not reach
    time_axis: int = 1  # of a workload's shape
    channel_axis: int = 2
    rounds_operands: bool = False  # to the first argument's type, which then limits the accuracy of every result
    bound_by_latency: bool = False  # so that the time of one step tells more than the floor
    events: str | None = None  # the output that says which units passed a threshold; see `accuracy.ties`
    oracle: Callable[..., Any] | None = None  # the op in plain torch, where no back end can follow its events

    @property
    def name(self) -> str:
        return self.function.__name__

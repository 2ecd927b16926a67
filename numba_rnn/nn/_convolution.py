"""A layer's causal convolution and SiLU: by the op, or by calling a module that may do more than convolve."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.op import Call
from .._ops.causal_conv1d import causal_conv1d
from .._ops.causal_conv1d.contract import MOST_WIDTH, OP, WITH_SPARE_INPUT, Inputs, Options
from .._runtime.dispatch import call
from .._runtime.torch.bridge import call_in_place, runs_in_place
from ._layer import SequenceLayout, is_plain


def is_plain_convolution(conv: nn.Conv1d) -> bool:
    return is_plain(conv, nn.Conv1d) and conv.kernel_size[0] <= MOST_WIDTH


def convolve(
    conv: nn.Conv1d, u: Tensor, state: Tensor | None, width: int, layout: SequenceLayout
) -> tuple[Tensor, Tensor]:
    """`u` is (batch, time, channels). The state is each sequence's last inputs, (seqs, channels, width - 1)."""
    if is_plain_convolution(conv):
        return causal_conv1d(
            u, conv.weight[:, 0], conv.bias, activation="silu", initial_state=state, **layout.keywords()
        )
    _, time, channels = u.shape
    earlier = u.new_zeros(layout.seqs, width - 1, channels) if state is None else state.mT.to(u.dtype)
    if not layout.seqs or not time:
        return u, earlier.mT.clone()
    out, last = (_by_row if layout.cu_seqlens is None else _packed)(conv, u, earlier, layout)
    return functional.silu(out), last.mT.clone(memory_format=torch.contiguous_format)


def convolve_in_place(conv: nn.Conv1d, u: Tensor, state: Tensor, width: int, layout: SequenceLayout) -> Tensor:
    """As `convolve`, but changes the state. That may hold one input more than it needs, as mamba-ssm's does."""
    if is_plain_convolution(conv):
        return advance(Call(OP, inputs_of(conv, state)._replace(x=u), *layout[1:], Options(silu=True), None))
    spare = state.shape[2] - (width - 1)
    out, last = convolve(conv, u, state[..., spare:].clone(), width, layout)
    state.copy_(last_inputs(state, u, layout.cu_seqlens) if spare else last)
    return out


def inputs_of(conv: nn.Conv1d, state: Tensor | None) -> Inputs:
    """The op's, without x."""
    return Inputs(None, conv.weight.squeeze(1), conv.bias, state)


def spare_inputs(inputs: Inputs) -> int:
    """How many more the state holds than it needs."""
    return inputs.initial_state.shape[2] - (inputs.weight.shape[1] - 1)


def with_its_state(request: Call) -> Call:
    """For a token on a GPU, whose state has no more than one spare input."""
    return request._replace(op=WITH_SPARE_INPUT) if spare_inputs(request.inputs) else request


def advance(request: Call) -> Tensor:
    """The same for a call of the op."""
    (u, _, _, state), spare = request.inputs, spare_inputs(request.inputs)
    if not spare or (spare == 1 and u.is_cuda and runs_in_place(request)):
        return call_in_place(with_its_state(request))[0]
    out, _ = call(request.on(*request.inputs[:3], state[..., spare:].clone()))
    state.copy_(last_inputs(state, u, request.cu_seqlens))
    return out


def last_inputs(state: Tensor, u: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """A state of any width, after the steps `u` of dense or packed sequences that run forward."""
    size = state.shape[2]
    if cu_seqlens is None:
        return torch.cat([state, u[:, -size:].mT], dim=2)[..., -size:]
    edges = cu_seqlens.long()
    places = edges.diff()[:, None] + torch.arange(size, device=u.device)  # in the state and the steps together
    new = u[0, (edges[:-1, None] + places - size).clamp(0, u.shape[1] - 1)].mT
    old = state.gather(2, places.clamp(max=size - 1)[:, None].expand(state.shape))
    return new.where(places[:, None] >= size, old)


def _by_row(conv: nn.Conv1d, u: Tensor, earlier: Tensor, layout: SequenceLayout) -> tuple[Tensor, Tensor]:
    batch, time, _ = u.shape
    memory = earlier.shape[1]
    rows = torch.arange(batch, device=u.device)[:, None]
    ends = torch.full_like(rows, time) if layout.lengths is None else layout.lengths.clamp(0, time)[:, None]
    steps = torch.arange(time, device=u.device)
    mirrored = (ends - 1 - steps).where(steps < ends, steps)

    window = torch.cat([earlier, u[rows, mirrored] if layout.reverse else u], dim=1)
    out = _slide(conv, window, time)
    return out[rows, mirrored] if layout.reverse else out, window[rows, ends + torch.arange(memory, device=u.device)]


def _packed(conv: nn.Conv1d, u: Tensor, earlier: Tensor, layout: SequenceLayout) -> tuple[Tensor, Tensor]:
    """Lays the sequences out in one row with each one's state before it, so that one convolution serves them all."""
    assert layout.cu_seqlens is not None
    seqs, memory, channels = earlier.shape
    time = u.shape[1]
    edges = layout.cu_seqlens.long().clamp(0, time)
    steps = torch.arange(time, device=u.device)
    owners = torch.searchsorted(edges[1:], steps, right=True).clamp(max=seqs - 1)
    shifts = torch.arange(seqs * memory, device=u.device).view(seqs, memory)
    order = edges[owners] + edges[owners + 1] - 1 - steps if layout.reverse else steps
    starts = order + owners * memory  # of each step's window

    places = torch.cat([(edges[:-1, None] + shifts).flatten(), starts + memory])
    row = u.new_zeros(time + seqs * memory, channels).index_copy(0, places, torch.cat([earlier.flatten(0, 1), u[0]]))
    last = row.index_select(0, (edges[1:, None] + shifts).flatten()).view(seqs, memory, channels)
    return _slide(conv, row[None], len(row) - memory).index_select(1, starts), last


def _slide(conv: nn.Conv1d, window: Tensor, count: int) -> Tensor:
    """The `count` outputs that the module's own padding, if it has any, does not reach."""
    out = conv(window.mT).mT
    padding = (out.shape[1] - count) // 2
    return out[:, padding : padding + count].contiguous()

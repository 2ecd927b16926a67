"""A short causal convolution of each channel, that carries its state and keeps sequences apart."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._layer import SequenceLayout


def causal_convolution(
    conv: nn.Conv1d, u: Tensor, state: Tensor | None, layout: SequenceLayout
) -> tuple[Tensor, Tensor]:
    """`u` is (batch, time, channels). The state is each sequence's last inputs, (seqs, channels, width - 1)."""
    _, time, channels = u.shape
    memory = conv.kernel_size[0] - 1
    earlier = u.new_zeros(layout.seqs, memory, channels) if state is None else state.mT.to(u.dtype)
    if layout.cu_seqlens is not None and layout.seqs:
        out, last = _packed(conv, u, earlier, layout.cu_seqlens)
    elif layout.cu_seqlens is not None:
        out, last = u, earlier
    else:
        window = torch.cat([earlier, u], dim=1)
        out = _slide(conv, window) if time else u
        last = window[:, time:]
        if layout.lengths is not None:
            places = layout.lengths.clamp(0, time)[:, None] + torch.arange(memory, device=u.device)
            last = window.gather(1, places[..., None].expand(-1, -1, channels))
    return out, last.mT.clone(memory_format=torch.contiguous_format)


def _packed(conv: nn.Conv1d, u: Tensor, earlier: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """Lays the sequences out in one row with each one's state before it, so that one convolution serves them all."""
    seqs, memory, channels = earlier.shape
    time = u.shape[1]
    edges = edges.long().clamp(0, time)
    steps = torch.arange(time, device=u.device)
    owners = torch.searchsorted(edges[1:], steps, right=True).clamp(max=seqs - 1)
    shifts = torch.arange(seqs * memory, device=u.device).view(seqs, memory)
    starts = steps + owners * memory  # of each step's window

    places = torch.cat([(edges[:-1, None] + shifts).flatten(), starts + memory])
    row = u.new_zeros(time + seqs * memory, channels).index_copy(0, places, torch.cat([earlier.flatten(0, 1), u[0]]))
    last = row.index_select(0, (edges[1:, None] + shifts).flatten()).view(seqs, memory, channels)
    return _slide(conv, row[None]).index_select(1, starts) if time else u, last


def _slide(conv: nn.Conv1d, window: Tensor) -> Tensor:
    """As an image of height 1, the input keeps its channels last, with no transposes."""
    image = window.unsqueeze(1).permute(0, 3, 1, 2)
    weight = conv.weight.unsqueeze(2)
    return functional.conv2d(image, weight, conv.bias, groups=conv.groups).squeeze(2).mT

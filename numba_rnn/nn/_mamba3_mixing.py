"""Mamba-3's recurrence from the outputs of its projection, with mamba-ssm's layout of the state."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import steps
from .._ops.scan import scan
from ._layer import SequenceLayout, precise


class Operands(NamedTuple):
    x: Tensor  # (batch, time, heads, size)
    z: Tensor | None
    C: Tensor  # (batch, time, rank, groups, states)
    B: Tensor
    g: Tensor  # (batch, time, heads), as the next two
    dt: Tensor
    trap: Tensor
    angles: Tensor  # (batch, time, heads or 1, angles)


class Weights(NamedTuple):
    C_bias: Tensor  # (heads, rank, states)
    B_bias: Tensor
    D: Tensor | None
    x_scales: Tensor | None = None  # (heads, rank, size)
    pairs_adjacent: bool = True  # whether an angle turns adjacent entries, or those that are half of the states apart


def _in_halves(x: Tensor, count: int, pairs_adjacent: bool, undo: bool = False) -> Tensor:
    """The last axis in the order that `steps.rotate` takes."""
    if pairs_adjacent:
        turned = x[..., : 2 * count].unflatten(-1, (2, count) if undo else (count, 2))
        return torch.cat([turned.mT.flatten(-2), x[..., 2 * count :]], -1)
    half = x.shape[-1] // 2
    middle = (count, half - count) if undo else (half - count, count)
    first, one, other, last = x.split([count, *middle, x.shape[-1] - half - count], -1)
    return torch.cat([first, other, one, last], -1)


def _has_steps(x: Tensor, layout: SequenceLayout) -> Tensor:
    """(seqs, 1, 1, 1)."""
    lengths = layout.lengths if layout.cu_seqlens is None else layout.cu_seqlens.diff()
    return (x.new_full((layout.seqs,), min(x.shape[1], 1)) if lengths is None else lengths).view(-1, 1, 1, 1) > 0


def mix(
    given: Operands, weights: Weights, state: Any, layout: SequenceLayout, output: Callable[[Any, Any], Any]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`output(y, z)` is part of the step, where `y` is (batch, heads, rank, size)."""
    heads, rank, states = weights.B_bias.shape
    count, size = given.angles.shape[3], given.x.shape[3]

    def ordered(x: Tensor, undo: bool = False) -> Tensor:
        return _in_halves(x, count, weights.pairs_adjacent, undo)

    def by_head(vectors: Any, bias: Tensor) -> Any:
        return vectors.transpose(1, 2).repeat_interleave(heads // vectors.shape[2], 1) + bias

    def by_rank(x: Any) -> Any:
        return x[:, :, None] if weights.x_scales is None else x[:, :, None] * weights.x_scales

    def looking_ahead(later: Any, dt: Any, trap: Any) -> Any:
        return later, dt * (-trap).sigmoid()

    def step(state: Any, x: Any, z: Any, C: Any, B: Any, g: Any, dt: Any, trap: Any, angles: Any, later: Any) -> Any:
        turn = math.pi * angles.tanh() * dt[..., None]
        vectors = by_head(C, C_bias), by_head(B, B_bias), by_rank(x)
        y, (total, h) = steps.mamba3(state[:2], *vectors, g, turn, dt * trap.sigmoid(), later)
        return output(y if weights.D is None else y + weights.D[:, None, None] * vectors[2], z), (total, h, B, x)

    C_bias, B_bias = ordered(weights.C_bias), ordered(weights.B_bias)
    given = given._replace(C=ordered(given.C), B=ordered(given.B))
    zeros = precise(given.dt.new_zeros(()))
    backwards = layout._replace(reverse=not layout.reverse).keywords()
    later, first = scan(looking_ahead, zeros.expand(1, heads), given.dt, given.trap, **backwards)

    total, h, k, v = state or (None,) * 4
    total = zeros.expand(1, heads, count) if total is None else total
    h = zeros.expand(1, heads, states, size) if h is None else ordered(h).mT
    if k is not None and v is not None:  # the last write of an earlier call is still owed its later weight
        h = h + first[..., None, None] * steps.outer(ordered(k).transpose(1, 2), by_rank(precise(v))).sum(2)
    k = zeros.expand(1, rank, heads, states) if k is None else k
    v = zeros.expand(1, heads, size) if v is None else v
    start = total, h, zeros.expand(1, *given.B.shape[2:]), v
    y, (total, h, B, v) = scan(step, start, *given, later, **layout.keywords())

    last_key = ordered(steps.rotate(by_head(B, B_bias), total[:, :, None]), undo=True).transpose(1, 2)
    k = last_key.where(_has_steps(given.x, layout), k).contiguous()
    return y, (total.remainder(2 * math.pi), ordered(h.mT, undo=True), k, v)

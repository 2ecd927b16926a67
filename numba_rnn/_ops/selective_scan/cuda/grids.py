"""Chooses how the scan's work is dealt out: whole sequences or chunks of time, and a block's states whole or split.

The choice depends on shapes alone, so results do not change under graph capture. Durations are counted in the time
that a busy scheduler spends on one step of one warp that holds all its states.
"""

import math

from ...._core.sequences import Sequences
from ...._cuda.language import WARP, Device
from ...._cuda.tiles.indices import ceil_div
from ..contract import CHECKPOINT_STEPS, Inputs
from .parts import Grid, Variant

LARGEST_AXIS = 2**30  # kernels count steps and channels in 32 bits; addresses have 64
SCHEDULERS = 4  # in a multiprocessor; each runs its own warps
WARPS_TO_FILL = 16  # a multiprocessor, when time is cut into chunks
FORWARD_PARALLEL_COST, BACKWARD_PARALLEL_COST = 1.8, 1.2  # the parallel algorithm's work over the sequential one's
CHUNK_OVERHEAD = 16  # starting and ending a chunk costs about this many steps
PARALLEL_THRESHOLD = 16384  # steps times states below which the extra launches cost more than they save
LONE_WARP = 1.4  # a scheduler with one warp waits for much of the time
SPLIT_BLOCK, LONE_SPLIT_BLOCK = 0.28, 0.6  # of a block whose states are split: on a busy multiprocessor, and alone


def choose_grid(
    inputs: Inputs,
    variant: Variant,
    sequences: Sequences,
    algorithm: str,
    device: Device,
    parallel_cost: float,
    may_split: bool,
) -> tuple[Grid, bool]:
    """The grid for blocks of 32 channels, and whether to split their states over four warps."""
    batch, time, channels = inputs.u.shape
    if max(time, channels) > LARGEST_AXIS:
        raise ValueError(f"u has shape {inputs.u.shape}; expected at most {LARGEST_AXIS} steps and channels on a GPU")
    groups_B = 1 if variant.constant[0] else inputs.B.shape[2]
    groups_C = 1 if variant.constant[1] else inputs.C.shape[2]
    spans = math.lcm(groups_B, groups_C)
    blocks_per_span = ceil_div(channels // spans, WARP) or 1
    whole = Grid(sequences, _whole_checkpoints(time + 1), channels // spans, blocks_per_span, spans * blocks_per_span)
    if not sequences.seqs * time:
        return whole, False

    # Packed sequences may be even or be mostly one; take the geometric mean of the two for the longest.
    longest = time if sequences.cu_seqlens is None else time / math.sqrt(sequences.seqs)
    average = batch * time / sequences.seqs
    blocks = sequences.seqs * whole.channel_blocks
    sequential = max(longest, turns(device, blocks) * average)
    with_split_states = max(
        LONE_SPLIT_BLOCK * longest, SPLIT_BLOCK * ceil_div(blocks, device.multiprocessors) * average
    )
    split = may_split and with_split_states < max(LONE_WARP * longest, sequential)
    if algorithm == "sequential" or (algorithm == "auto" and longest * variant.states <= PARALLEL_THRESHOLD):
        return whole, split

    def duration(steps: int) -> int:
        return turns(device, sequences.chunks(steps) * whole.channel_blocks) * (steps + CHUNK_OVERHEAD)

    # The scan over chunks is serial, so they must stay few. Of the counts near the best, some leave less idle.
    most = max(min(WARPS_TO_FILL * device.multiprocessors // (batch * whole.channel_blocks), math.isqrt(time)), 2)
    steps = min(
        [_whole_checkpoints(ceil_div(time, max(most * share // 8, 2))) for share in range(8, 3, -1)], key=duration
    )
    if split and sequences.cu_seqlens is None:  # packed, one long sequence would make that a bad bet
        sequential = with_split_states
    if algorithm == "auto" and sequential <= parallel_cost * duration(steps):
        return whole, split
    return whole._replace(chunk_steps=steps), False


def turns(device: Device, warps: int) -> int:
    """How many of them the busiest scheduler runs."""
    return ceil_div(warps, SCHEDULERS * device.multiprocessors)


def _whole_checkpoints(steps: int) -> int:
    return ceil_div(steps, CHECKPOINT_STEPS) * CHECKPOINT_STEPS


def with_warps(grid: Grid, warps: int) -> Grid:
    blocks_per_span = ceil_div(grid.blocks_per_span, warps)
    spans = grid.channel_blocks // grid.blocks_per_span
    return Grid(grid.sequences, grid.chunk_steps, grid.span, blocks_per_span, spans * blocks_per_span)


def backward_warps(device: Device, grid: Grid, chunks: int, shared_bytes_per_warp: int) -> int:
    """The widest block that costs the busiest scheduler little more: wide blocks leave fewer partial sums."""
    load = {}
    for warps in (4, 2, 1):
        if warps * shared_bytes_per_warp <= device.shared_bytes and warps < 2 * grid.blocks_per_span:
            blocks_each = ceil_div(chunks * with_warps(grid, warps).channel_blocks, device.multiprocessors)
            load[warps] = ceil_div(blocks_each * warps, SCHEDULERS)
    return max(warps for warps, count in load.items() if count <= 1.15 * min(load.values()))

"""Which kernels a call chooses on each card, and how few of them new sizes need."""

import numpy as np
import pytest
from helpers import (
    CARDS,
    LSTM,
    SCAN,
    assert_passes,
    every_op,
    shaped,
)

import numba_rnn as nr
from numba_rnn._bench.accuracy import compare
from numba_rnn._core import samples
from numba_rnn._core.dtypes import numpy_dtype
from numba_rnn._cuda.emulator import device as emulator


def names(seen):
    return [factory.__name__.removesuffix("_kernel") for factory, *_ in seen]


def distinct_kernels(seen):
    def kinds(value):
        return tuple(map(kinds, value)) if isinstance(value, tuple) else getattr(value, "dtype", type(value))

    return {(factory, variant, kinds(arguments)) for each in seen for factory, variant, _, arguments in each}


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@every_op
def test_every_workload_fits_each_card_s_shared_memory(launches, entry, dtype, capability, monkeypatch):
    monkeypatch.setattr(samples, "normal", lambda _, shape, dtype: np.zeros(shape, numpy_dtype(dtype)))  # nothing runs
    for workload in (each for each in entry.workloads if each.device == "cuda"):
        shape = [min(size, {0: 2, entry.time_axis: 70}.get(axis, 1400)) for axis, size in enumerate(workload.shape)]
        options = dict(workload.options)
        if "cu_seqlens" in options:
            options["cu_seqlens"] = [0, 17, shape[entry.time_axis]]
        assert launches(entry.arguments(*shape, dtype=dtype, **options), capability, op=entry.function)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((32, 2048, 1024, 16), ["forward"]),
        ((2, 256, 256, 16), ["split_forward"]),
        ((8, 2048, 1536, 16), ["split_forward"]),
        ((2, 256, 256, 64), ["forward"]),
        ((1, 65536, 256, 16), ["state_summary", "carry", "forward"]),
        ((8, 1, 64, 16), ["token"]),
    ],
)
def test_automatic_choice(launches, shape, expected):
    assert names(launches(shaped(*shape), backward=False)) == expected


@pytest.mark.parametrize(
    ("shape", "count"),
    [((128, 8192, 64), 1), ((4, 100, 64), 1), ((4, 262144, 64), 2), ((1, 10**7), 2), ((9999, 999), 1)],
)
def test_a_scan_splits_a_long_axis_that_leaves_the_card_empty(launches, shape, count):
    assert len(launches(dict(x=np.broadcast_to(np.float32(0), shape)), backward=False, op=nr.cumsum)) == count


def test_new_sizes_of_a_scan_need_a_handful_of_kernels(launches):
    sizes = [(batch, time, 96) for batch in (1, 3, 250) for time in (1, 2, 100, 1001, 5000)]
    seen = [launches(dict(x=np.zeros(shape, np.float32)), op=nr.logcumsumexp) for shape in sizes]
    assert len(distinct_kernels(seen)) <= 6


def test_new_batch_sizes_and_lengths_need_a_handful_of_kernels(launches):
    seen = [launches(shaped(batch, time, 96, 16)) for batch in (1, 3, 32, 250) for time in (1, 2, 100, 1001, 5000)]
    assert len(distinct_kernels(seen)) <= 9


@pytest.mark.parametrize("layout", [{}, dict(cu_seqlens=[0, 17, 17, 300], reverse=True)], ids=["dense", "packed"])
@pytest.mark.parametrize("initial_state", [False, True])
def test_chunks_summarised_in_halves(monkeypatch, layout, initial_state):
    used = []

    class Card(emulator.Emulator):
        def launch(self, factory, variant, blocks, warps, *arguments):
            used.extend(arguments[1:2] if factory.__name__ == "carry_kernel" else [])
            super().launch(factory, variant, blocks, warps, *arguments)

    monkeypatch.setattr(emulator, "Emulator", lambda tf32: Card(multiprocessors=132))
    arguments = SCAN.arguments(1, 300, 2, 4, initial_state=initial_state, **layout)
    arguments["delta"] /= 50  # so that a state outlasts several chunks
    assert_passes(compare(SCAN, arguments, "emulator", algorithm="parallel"))
    assert used == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "warps"), [(32, 1), (64, 2), (100, 4), (130, 1)])
def test_backward_block_widths(monkeypatch, channels, warps):
    used = {}

    class Card(emulator.Emulator):
        def launch(self, factory, variant, blocks, warps, *arguments):
            used[factory.__name__] = warps
            super().launch(factory, variant, blocks, warps, *arguments)

    monkeypatch.setattr(emulator, "Emulator", lambda tf32: Card(multiprocessors=4, shared_bytes=227 * 1024))
    assert_passes(compare(SCAN, SCAN.arguments(3, 3, channels, 17), "emulator"))
    assert used["backward_kernel"] == warps


def test_new_batch_sizes_of_a_cell_need_a_handful_of_kernels(launches):
    sizes = (1, 2, 5, 16, 33, 100, 500, 3000)
    seen = [
        launches(LSTM.arguments(batch, 1, 256, dtype="bfloat16"), backward=False, op=LSTM.function) for batch in sizes
    ]
    assert len(distinct_kernels(seen)) <= 7

"""What only a real GPU can show of the scans and softmax."""

import numpy as np
import pytest
import torch
from helpers import (
    CUMSUM,
    LINEAR,
    LOGCUMSUMEXP,
    SOFTMAX,
    assert_close,
    assert_passes,
    assert_repeats,
    for_entries,
    to_torch,
    training_step,
)

import numba_rnn as nr
from numba_rnn._bench.accuracy import compare

pytestmark = pytest.mark.gpu
every_op = for_entries(CUMSUM, LOGCUMSUMEXP, SOFTMAX, LINEAR)
SHORT, LONG = (2, 100, 64), (1, 20_000, 64)  # one launch, and two


def arguments_of(entry, shape, **options):
    return entry.arguments(*shape, **options, **({} if entry is LINEAR else dict(axis=1)))


@every_op
@pytest.mark.parametrize("shape", [LONG, (8, 1000, 520), (3, 40_001), (70_000, 3, 2), (70_000, 40)])
def test_many_blocks_chunks_and_sequences(entry, shape):
    arguments = arguments_of(entry, shape)
    if entry is LINEAR and shape[0] > 65_535:  # its reference takes the sequences one by one
        expected = training_step(entry, to_torch(arguments))
        found = [tensor.cpu() for tensor in training_step(entry, to_torch(arguments, "cuda"))]
        assert_close(dict(enumerate(found)), dict(enumerate(expected)))
    else:
        assert_passes(compare(entry, arguments, "cuda"))


@for_entries(CUMSUM, LOGCUMSUMEXP, LINEAR)
def test_more_than_65535_packed_sequences(entry):
    edges = np.cumsum([0, *np.arange(70_000) % 4])
    arguments = arguments_of(entry, (1, edges[-1], 17), cu_seqlens=edges)
    found, expected = (training_step(entry, to_torch(arguments, device)) for device in ("cuda", "cpu"))
    assert_close({i: tensor.cpu() for i, tensor in enumerate(found)}, dict(enumerate(expected)))


@every_op
def test_more_than_two_billion_elements(entry):
    """Copies of a small problem along the batch, so that the last copy lies beyond 2 ** 31 elements."""
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB of free GPU memory")
    small = to_torch(arguments_of(entry, (1, 260, 1024)), "cuda")
    small |= {name: small[name].detach().bfloat16().requires_grad_() for name in entry.activations}
    large = small | {name: small[name].detach().repeat(8192, 1, 1).requires_grad_() for name in entry.activations}
    assert large["x"].numel() > 2**31
    found = [tensor[-1:].clone() for tensor in training_step(entry, large)]
    del large
    torch.cuda.empty_cache()
    assert_close(dict(enumerate(found)), {i: tensor.double() for i, tensor in enumerate(training_step(entry, small))})


def test_an_axis_of_more_than_two_billion_steps():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    x = torch.zeros(1, 2**31 + 2**20, dtype=torch.bfloat16, device="cuda")
    x[0, [5, 2**30 + 1, 2**31 + 7]] = 64
    places = [4, 5, 2**30 + 1, 2**31 + 6, 2**31 + 7, -1]
    assert nr.cumsum(x)[0, places].tolist() == [0, 64, 128, 128, 192, 192]
    assert nr.cumsum(x, reverse=True)[0, places].tolist() == [192, 192, 128, 64, 64, 0]
    assert nr.softmax(x)[0, places].tolist() == pytest.approx([0, 1 / 3, 1 / 3, 0, 1 / 3, 0], abs=2**-9)
    del x
    torch.cuda.empty_cache()


@every_op
@pytest.mark.parametrize("shape", [SHORT, LONG])
def test_repeats_side_stream_and_graph_replay(entry, shape):
    assert_repeats(entry, *(to_torch(arguments_of(entry, shape, seed=seed), "cuda") for seed in range(2)))

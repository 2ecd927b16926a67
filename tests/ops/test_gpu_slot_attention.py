"""What only a real GPU can show of gated slot attention."""

import dataclasses
import functools

import pytest
import torch
from helpers import (
    SLOTS,
    assert_close,
    assert_passes,
    assert_repeats,
    in_doubles,
    outputs_and_gradients_of,
    to_torch,
    training_step,
)

from numba_rnn._bench.accuracy import compare, results

pytestmark = pytest.mark.gpu
both_forms = pytest.mark.parametrize("algorithm", SLOTS.algorithms)


@both_forms
@pytest.mark.parametrize("shape", [(70_000, 2, 1, 8, 8), (1, 2, 70_000, 8, 8), (70_000, 1, 1, 8, 8)])
def test_many_sequences_and_heads(shape, algorithm):
    arguments = SLOTS.arguments(*shape, dtype="float16", initial_state=True)
    found, cotangents = results(SLOTS, arguments, "cuda", algorithm=algorithm if shape[1] > 1 else "auto")
    assert_close(found, outputs_and_gradients_of(SLOTS, in_doubles(arguments), "cpu", cotangents), operand="float16")


def test_error_in_bfloat16():
    assert_passes(compare(SLOTS, SLOTS.arguments(1, 512, 1, 512, 64, dtype="bfloat16"), "cuda"))


@both_forms
def test_more_than_two_billion_elements(algorithm):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    small = to_torch(SLOTS.arguments(1, 520, 1, 512, 8, values=8, dtype="bfloat16"), "cuda")
    large = {name: tensor.detach().repeat(8192, 1, 1, 1).requires_grad_() for name, tensor in small.items()}
    assert large["q"].numel() > 2**31
    found = [tensor[-1:].clone() for tensor in training_step(SLOTS, large, algorithm=algorithm)]
    del large
    torch.cuda.empty_cache()
    assert all(map(torch.equal, found, training_step(SLOTS, small, algorithm=algorithm)))


@pytest.mark.parametrize(("time", "algorithm"), [(150, "recurrent"), (150, "chunked"), (1, "auto")])
def test_repeats_side_stream_and_graph_replay(time, algorithm):
    entry = dataclasses.replace(SLOTS, function=functools.partial(SLOTS.function, algorithm=algorithm))
    options = dict(dtype="bfloat16", initial_state=True)
    assert_repeats(
        entry, *(to_torch(SLOTS.arguments(3, time, 2, 128, 64, seed=seed, **options), "cuda") for seed in (0, 1))
    )

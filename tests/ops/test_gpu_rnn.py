"""What only a real GPU can show of the RNN."""

import pytest
import torch
from helpers import RNN, assert_close, assert_repeats, in_doubles, outputs_and_gradients_of, to_torch, training_step

from numba_rnn._bench.accuracy import results

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((70_000, 3, 1, 4), dict(dtype="float16")),
        ((1, 3, 70_000, 4), dict(weight_heads=2)),
        ((1, 3, 70_000, 4), dict(input_heads=2)),
        ((1, 9000, 3, 64), dict(dtype="float16", cu_seqlens=[0, *range(1, 500, 3), 8000, 9000], initial_state=True)),
        ((20, 300, 2, 520), dict(dtype="float16", reverse=True)),
    ],
)
def test_many_sequences_heads_and_steps(shape, options):
    arguments = RNN.arguments(*shape, **options)
    found, cotangents = results(RNN, arguments, "cuda")
    expected = outputs_and_gradients_of(RNN, in_doubles(arguments), "cpu", cotangents)
    assert_close(found, expected, operand=options.get("dtype", "float32"))


@pytest.mark.parametrize("size", [64, 512])
def test_more_than_two_billion_elements(size):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    small = to_torch(RNN.arguments(1, 260, 1024 // size, size, dtype="float16"), "cuda")
    small["weight"] = small["weight"].detach().float().requires_grad_()
    large = small | dict(x=small["x"].detach().repeat(8192, 1, 1, 1).requires_grad_())
    assert large["x"].numel() > 2**31
    *timed, d_weight = training_step(RNN, large)
    found = [*(tensor[-1:].clone() for tensor in timed), d_weight / 8192]
    del large, timed
    torch.cuda.empty_cache()
    expected = {i: tensor.double() for i, tensor in enumerate(training_step(RNN, small))}
    assert_close(dict(enumerate(found)), expected, operand="float16")


@pytest.mark.parametrize("shape", [(9, 50, 3, 16), (9, 50, 3, 100), (20, 50, 1, 400)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_repeats_side_stream_and_graph_replay(shape, dtype):
    assert_repeats(RNN, *(to_torch(RNN.arguments(*shape, dtype=dtype, seed=seed), "cuda") for seed in range(2)))

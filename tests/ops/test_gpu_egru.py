"""What only a real GPU can show of the event-based GRU."""

import dataclasses
import functools
import gc

import pytest
import torch
from helpers import EGRU, assert_close, assert_repeats, to_torch, training_step

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("copies", "time", "hidden"), [(70_000, 3, 8), (8192, 520, 128)], ids=["many", "two-billion"])
def test_copies_of_one_sequence(copies, time, hidden):
    """The second case has over 2 ** 31 saved gates, and as many gradients of them."""
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    small = to_torch(EGRU.arguments(1, time, 8, hidden), "cuda")
    outputs, _ = EGRU.function(**small)
    assert (outputs.y + outputs.h * (1 - outputs.output_gate) - small["thr"]).abs().min() > 1e-6  # no near tie

    found = training_step(EGRU, small | dict(x=small["x"].detach().repeat(copies, 1, 1).requires_grad_()))
    found = [tensor[-1:].clone() for tensor in found[:8]] + [tensor / copies for tensor in found[8:]]
    torch.cuda.empty_cache()
    assert_close(dict(enumerate(found)), {i: tensor.double() for i, tensor in enumerate(training_step(EGRU, small))})


@pytest.mark.parametrize(("shape", "dtype"), [((70, 20, 16, 256), "bfloat16"), ((9, 20, 3, 50), "float32")])
def test_repeats_side_stream_and_graph_replay(shape, dtype):
    entry = dataclasses.replace(EGRU, function=functools.partial(EGRU.function, max_grad_norm=1.0))
    options = dict(dtype=dtype, initial_state=True)
    assert_repeats(entry, *(to_torch(EGRU.arguments(*shape, seed=seed, **options), "cuda") for seed in range(2)))


def test_nothing_is_kept_without_gradients():
    arguments = to_torch(EGRU.arguments(8, 64, 16, 256), "cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        outputs, state = EGRU.function(**arguments)
    assert torch.cuda.memory_allocated() - before == sum(tensor.nbytes for tensor in (*outputs, *state))

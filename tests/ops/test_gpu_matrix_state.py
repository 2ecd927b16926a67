"""What only a real GPU can show of Mamba-2's scan, gated linear attention and the gated delta rule."""

import dataclasses
import functools

import pytest
import torch
from helpers import (
    DELTA,
    GLA,
    SSD,
    assert_close,
    assert_passes,
    assert_repeats,
    in_doubles,
    outputs_and_gradients_of,
    to_torch,
)

from numba_rnn._bench.accuracy import compare, results

pytestmark = pytest.mark.gpu
HALF = dict(dtype="bfloat16", initial_state=True)
both_forms = pytest.mark.parametrize("algorithm", SSD.algorithms)
every_rule = pytest.mark.parametrize(
    ("entry", "sizes", "options"),
    [(SSD, (64, 1, 128), {}), (GLA, (128,), {}), (DELTA, (128,), {}), (DELTA, (128,), dict(gate="key"))],
    ids=["ssd", "gla", "delta", "kimi"],
)


@both_forms
@pytest.mark.parametrize(
    ("entry", "sizes"), [(SSD, (8, 1, 8)), (GLA, (8,)), (DELTA, (8,))], ids=["ssd", "gla", "delta"]
)
def test_many_sequences_and_heads(entry, sizes, algorithm):
    for shape in (70_000, 2, 1), (1, 2, 70_000):
        arguments = entry.arguments(*shape, *sizes, **HALF)
        found, cotangents = results(entry, arguments, "cuda", algorithm=algorithm)
        expected = outputs_and_gradients_of(entry, in_doubles(arguments), "cpu", cotangents)
        assert_close(found, expected, operand="bfloat16")


@every_rule
def test_error_in_bfloat16(entry, sizes, options):
    assert_passes(compare(entry, entry.arguments(1, 1100, 2, *sizes, **HALF, **options), "cuda"))


@both_forms
@pytest.mark.parametrize(
    ("entry", "sizes", "options"),
    [(SSD, (8, 1, 128), {}), (GLA, (128,), dict(values=8)), (DELTA, (128,), dict(values=8))],
    ids=["ssd", "gla", "delta"],
)
def test_more_than_two_billion_elements(entry, sizes, options, algorithm):
    """Copies of one sequence, of which the last lies beyond 2 ** 31 elements."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 55 * 2**30:
        pytest.skip("needs 55 GiB of free GPU memory")
    small = to_torch(entry.arguments(1, 520, 1, *sizes, **HALF, **options), "cuda")
    own = [name for name in (*entry.activations, "initial_state") if name in small]
    large = {name: small[name].detach().repeat(32_300, *[1] * (small[name].ndim - 1)) for name in own}
    assert large["B" if entry is SSD else "q"].numel() > 2**31

    def last_results(arguments):
        leaves = [arguments[name].requires_grad_() for name in own]
        outputs = entry.function(**arguments, algorithm=algorithm)
        gradients = torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs])
        return dict(enumerate(each.detach()[-1:].double() for each in (*outputs, *gradients)))

    found = last_results(small | large)
    large.clear()
    torch.cuda.empty_cache()
    assert_close(found, last_results(small), operand="bfloat16")


@every_rule
@pytest.mark.parametrize(("time", "algorithm"), [(1100, "chunked"), (20, "recurrent"), (1, "auto")])
def test_repeats_side_stream_and_graph_replay(entry, sizes, options, time, algorithm):
    forced = dataclasses.replace(entry, function=functools.partial(entry.function, algorithm=algorithm))
    made = (entry.arguments(3, time, 2, *sizes, seed=seed, **HALF, **options) for seed in (0, 1))
    assert_repeats(forced, *(to_torch(each, "cuda") for each in made))


def test_heads_that_share_keys_add_up_their_gradients_in_one_order():
    """There are enough chunks for a block to take a whole group."""
    made = (DELTA.arguments(3, 1100, 8, 128, group=4, seed=seed, **HALF) for seed in (0, 1))
    assert_repeats(DELTA, *(to_torch(each, "cuda") for each in made))


@pytest.mark.parametrize(("gate", "group"), [("head", 1), ("head", 2), ("key", 1)])
@pytest.mark.parametrize(
    ("time", "repeats"),
    [(17, (66_000, 1, 1)), (17, (1, 1, 66_000)), (512, (32_800, 1, 1)), (512, (1, 32_800, 1))],
    ids=["many_sequences", "many_heads", "two_billion", "two_billion_in_split_time"],
)
def test_copies_of_one_full_head_of_the_delta_rule(time, repeats, gate, group):
    """Heads of 128 have kernels of their own. Each copy starts by forgetting all, so one may follow another in time."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 100 * 2**30:
        pytest.skip("needs 100 GiB of free GPU memory")
    small = to_torch(DELTA.arguments(1, time, 1, 128, dtype="bfloat16", gate=gate, group=group), "cuda")
    small["g"].data[:, 0] = -100

    def last_results(repeats):
        timed = {name: small[name].detach() for name in DELTA.activations}
        leaves = {name: x.repeat(*repeats, *[1] * (x.ndim - 3)) for name, x in timed.items()}
        y, _ = DELTA.function(**small | {name: x.requires_grad_() for name, x in leaves.items()}, algorithm="chunked")
        found = y.detach(), *torch.autograd.grad(y, list(leaves.values()), y.detach())
        return dict(enumerate(each[-1, -time:, -1].double() for each in found))

    found = last_results(repeats)
    torch.cuda.empty_cache()
    assert_close(found, last_results((1, 1, 1)), operand="bfloat16")

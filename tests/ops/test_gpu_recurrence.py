"""What only a real GPU can show of a user's cell."""

import pytest
import torch
from helpers import LSTM, SRU, assert_close, assert_repeats, for_entries, to_torch, training_step

pytestmark = pytest.mark.gpu


@for_entries(LSTM, SRU)
@pytest.mark.parametrize(("copies", "time", "hidden"), [(70_000, 3, 8), (8192, 520, 256)], ids=["many", "two-billion"])
def test_copies_of_one_sequence(entry, copies, time, hidden):
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB of free GPU memory")
    small = to_torch(entry.arguments(1, time, hidden if entry is SRU else hidden // 2, dtype="float16"), "cuda")
    small = {name: value if name == "x" else value.detach().float().requires_grad_() for name, value in small.items()}
    large = small | dict(x=small["x"].detach().repeat(copies, 1, 1, 1).requires_grad_())
    assert large["x"].numel() > 2**31 or copies > 65_535
    *each, summed = training_step(entry, large)
    found = [*(tensor[-1:].clone() for tensor in each), summed / copies]
    del large, each
    torch.cuda.empty_cache()
    expected = {i: tensor.double() for i, tensor in enumerate(training_step(entry, small))}
    assert_close(dict(enumerate(found)), expected, operand="float16")


def test_more_than_65535_heads():
    arguments = LSTM.arguments(1, 3, 140_000, heads=70_000, dtype="float16")
    found, expected = (training_step(LSTM, to_torch(arguments, device)) for device in ("cuda", "cpu"))
    doubles = {i: tensor.double() for i, tensor in enumerate(expected)}
    assert_close({i: tensor.cpu() for i, tensor in enumerate(found)}, doubles, operand="float16")


@pytest.mark.parametrize(
    ("entry", "shape", "dtype"),
    [(LSTM, (33, 50, 256), "bfloat16"), (LSTM, (9, 20, 50), "float32"), (SRU, (9, 50, 70), "float32")],
    ids=["cluster", "block-group", "no-weight"],
)
def test_repeats_side_stream_and_graph_replay(entry, shape, dtype):
    cases = (entry.arguments(*shape, dtype=dtype, seed=seed, initial_state=True) for seed in range(2))
    assert_repeats(entry, *(to_torch(case, "cuda") for case in cases))

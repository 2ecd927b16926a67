"""The multi-head RNN against its reference and torch's, on both sides of each choice of kernel."""

import numpy as np
import pytest
import torch
from helpers import (
    KERNEL_BACKENDS,
    RNN,
    assert_close,
    assert_passes,
    every_backend,
    outputs_and_gradients_of,
    same_bits,
    to_torch,
    training_step,
)

import numba_rnn as nr
from numba_rnn._bench.accuracy import compare, results
from numba_rnn._ops.rnn.cuda import narrow
from numba_rnn.compat import xma

UNEVEN = [0, 1, 1, 19, 21, 22, 22, 25, 26, 28, 31]
CASES = {
    "one-unit": ((9, 5, 2, 1), dict(initial_state=True)),
    "warp": ((3, 17, 2, 16), dict(initial_state=True, gradient_clipping=0.5)),
    "odd-shared-input": ((2, 10, 4, 7), dict(input_heads=2, lengths=[10, 3], reverse=True)),
    "packed-shared-weight": ((1, 31, 2, 20), dict(weight_heads=1, cu_seqlens=UNEVEN, initial_state=True)),
    "two-chunks": ((1, 66, 1, 16), dict(reverse=True, initial_state=True)),
    "block": ((2, 9, 1, 33), dict(initial_state=True, lengths=[0, 9])),
}


@every_backend
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("shape", "options"), CASES.values(), ids=CASES)
def test_matches_the_reference(backend, dtype, shape, options):
    assert_passes(compare(RNN, RNN.arguments(*shape, dtype=dtype, **options), backend))


@every_backend
@pytest.mark.parametrize(("dtype", "size"), [("float16", 32), ("float16", 48), ("float64", 5), ("float64", 36)])
def test_other_types(backend, dtype, size):
    assert_passes(compare(RNN, RNN.arguments(2, 5, 1, size, dtype=dtype, initial_state=True), backend))


@every_backend
@pytest.mark.parametrize("types", [("bfloat16", "float32"), ("float32", "float16"), ("float16", "float64")])
def test_mixed_types(backend, types):
    x, weight = (
        RNN.arguments(2, 5, 2, 8, dtype=dtype)[name] for name, dtype in zip(["x", "weight"], types, strict=True)
    )
    assert_passes(compare(RNN, dict(x=x, weight=weight), backend))
    found, _ = results(RNN, dict(x=x, weight=weight), backend)
    assert [found[name].dtype.name for name in ("output", "d_x", "d_weight")] == [types[0], *types]
    assert found["state"].dtype == ("float64" if "float64" in types else "float32")


@pytest.mark.parametrize("backend", ["reference", "cpu", *KERNEL_BACKENDS])
@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (2, 0, 2, 4), (2, 3, 0, 4), (2, 3, 2, 0)])
def test_empty_axes(backend, shape):
    assert_passes(compare(RNN, RNN.arguments(*shape, initial_state=True), backend))


@every_backend
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_any_strides(backend, dtype):
    arguments = RNN.arguments(2, 6, 2, 8, dtype=dtype, initial_state=True)
    assert_passes(compare(RNN, {name: np.asfortranarray(value) for name, value in arguments.items()}, backend))


GROUP_CASES = {
    "one-block group": (
        "bfloat16",
        (3, 3, 1, 40),
        dict(initial_state=True, gradient_clipping=1.0),
        dict(multiprocessors=3),
    ),
    "two-block groups-in-turn": (
        "float16",
        (1, 5, 3, 19),
        dict(cu_seqlens=[0, 2, 2, 5], reverse=True),
        dict(multiprocessors=2),
    ),
    "many-sequences": ("float16", (33, 2, 1, 36), dict(lengths=[2, 1, 0] * 11), dict(multiprocessors=2)),
    "several-shards-each": ("float16", (2, 2, 1, 68), dict(initial_state=True), dict(multiprocessors=2)),
    "float32": ("float32", (9, 2, 2, 20), dict(weight_heads=1, initial_state=True), dict(multiprocessors=2)),
    "part-resident": ("float64", (1, 2, 1, 65), dict(initial_state=True), dict(multiprocessors=5, shared_bytes=20_000)),
}


@pytest.mark.parametrize(("dtype", "shape", "options", "traits"), GROUP_CASES.values(), ids=GROUP_CASES)
def test_block_groups_in_the_emulator(monkeypatch, card, no_clusters, dtype, shape, options, traits):
    monkeypatch.setitem(narrow.LARGEST, dtype, 0)  # a head that is really too wide would take minutes
    card(**traits)
    assert_passes(compare(RNN, RNN.arguments(*shape, dtype=dtype, **options), "emulator"))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "seqs", "heads", "size"),
    [
        ("bfloat16", 9, 2, 128),
        ("bfloat16", 9, 2, 256),
        ("bfloat16", 9, 2, 257),
        ("float16", 16, 1, 768),
        ("float16", 70, 3, 768),
        ("bfloat16", 5, 1, 2048),
        ("bfloat16", 2, 1, 4300),
        ("float32", 3, 2, 160),
        ("float32", 3, 2, 161),
        ("float32", 20, 1, 2048),
        ("float64", 3, 2, 80),
        ("float64", 3, 2, 81),
    ],
)
def test_wide_heads(backend, dtype, seqs, heads, size):
    if backend == "cpu" and seqs * heads * size**2 > 2**24:
        pytest.skip("the CPU has one kernel for all sizes")
    lengths = 3 - np.arange(seqs) % 4
    assert_passes(
        compare(RNN, RNN.arguments(seqs, 3, heads, size, dtype=dtype, initial_state=True, lengths=lengths), backend)
    )


def test_a_card_without_bfloat16_products(card):
    card(capability=(7, 5))
    assert_passes(compare(RNN, RNN.arguments(2, 5, 2, 12, dtype="bfloat16"), "emulator"))


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
@pytest.mark.parametrize("size", [16, 36, "wide"])
def test_tf32_only_when_turned_on(request, monkeypatch, backend, size):
    if size == "wide":
        monkeypatch.setitem(narrow.LARGEST, "tf32", 0)
        request.getfixturevalue("persistent")
    arguments = RNN.arguments(2, 3, 1, 28 if size == "wide" else size, initial_state=True)
    tensors = to_torch(arguments, "cuda" if backend == "cuda" else "cpu")
    expected = dict(enumerate(training_step(RNN, to_torch(arguments), backend="reference")))

    def found():
        return {i: tensor.cpu() for i, tensor in enumerate(training_step(RNN, tensors, backend=backend))}

    assert_close(found(), expected)
    request.getfixturevalue("tf32")
    rounded = found()
    assert_close(rounded, expected, operand="float16")  # which has as many digits
    assert (rounded[0] - expected[0]).abs().max() > 1e-5


@pytest.mark.parametrize(
    ("backend", "size"), [("cpu", 40), ("emulator", 6), pytest.param("cuda", 200, marks=pytest.mark.gpu)]
)
def test_one_head_equals_torch_rnn(backend, size):
    torch.manual_seed(0)
    device = "cuda" if backend == "cuda" else "cpu"
    layer = torch.nn.RNN(5, size, batch_first=True, device=device, dtype=torch.float64)
    x, start = (
        torch.randn(*shape, device=device, dtype=torch.float64, requires_grad=True) for shape in [(3, 9, 5), (3, size)]
    )
    projected = x @ layer.weight_ih_l0.T + layer.bias_ih_l0 + layer.bias_hh_l0
    y, state = nr.rnn(projected[:, :, None], layer.weight_hh_l0.T[None], initial_state=start[:, None], backend=backend)

    def with_gradients(y, state):
        loss = y.sin().sum() + state.cos().sum()
        return dict(enumerate([y, state, *torch.autograd.grad(loss, [x, start, *layer.parameters()])]))

    theirs, their_state = layer(x, start[None])
    assert_close(with_gradients(y[:, :, 0], state[:, 0]), with_gradients(theirs, their_state[0]), "float64")


@every_backend
def test_clipping_by_hand(backend):
    """With x = 0 the state stays 0, so that the gradient is d[t] = clamp(1 + 3 * d[t + 1])."""
    arguments = dict(x=np.zeros((1, 4, 1, 1), np.float32), weight=np.full((1, 1, 1), 3, np.float32))
    cotangents = np.ones((1, 4, 1, 1), np.float32), np.full((1, 1, 1), -2.5, np.float32)
    for limit, expected in [(None, [-27.5, -9.5, -3.5, -1.5]), (-4, [-4, -4, -3.5, -1.5]), (0, [0] * 4)]:
        found = outputs_and_gradients_of(RNN, arguments, backend, cotangents, gradient_clipping=limit)
        assert found["d_x"].ravel().tolist() == expected
    cotangents[0][0, 1] = np.nan
    found = outputs_and_gradients_of(RNN, arguments, backend, cotangents, gradient_clipping=1)
    assert np.isnan(found["d_x"].ravel()).tolist() == [True, True, False, False]


@every_backend
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_bad_sequence_leaves_the_others_alone(backend, dtype):
    arguments = RNN.arguments(3, 4, 2, 12, dtype=dtype)
    clean, cotangents = results(RNN, arguments, backend)
    arguments["x"][1, 0, 0] = np.nan
    dirty = outputs_and_gradients_of(RNN, arguments, backend, cotangents)
    assert all(np.array_equal(dirty[name][::2], clean[name][::2]) for name in ("output", "state", "d_x"))
    assert np.array_equal(dirty["d_weight"][1], clean["d_weight"][1]) and np.isnan(dirty["state"][1, 0]).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            dict(weight=np.ones((3, 4, 4))),
            ValueError,
            "x has 2 heads and weight has 3; expected the smaller count to divide",
        ),
        (dict(weight=np.ones((0, 4, 4))), ValueError, "x has 2 heads and weight has 0"),
        (dict(weight=np.ones((2, 4, 5))), ValueError, r"weight has shape \(2, 4, 5\); expected a square matrix"),
        (dict(weight=np.ones((2, 5, 5))), ValueError, r"\(weight_heads, 4, 4\)"),
        (dict(weight=np.ones((4, 4))), ValueError, r"weight has shape \(4, 4\); expected \(weight_heads, size, size\)"),
        (
            dict(x=np.ones((1, 3, 8))),
            ValueError,
            r"x has shape \(1, 3, 8\); expected \(batch, time, input_heads, size\)",
        ),
        (
            dict(initial_state=np.ones((1, 8))),
            ValueError,
            r"initial_state .* expected \(seqs, heads, size\) = \(1, 2, 4\)",
        ),
        (dict(x=np.ones((1, 3, 2, 4), int)), TypeError, "x has type int64"),
        (dict(x=[1.0]), TypeError, "x is of type list"),
        (dict(gradient_clipping="1"), TypeError, "gradient_clipping is '1'; expected a number"),
        (dict(gradient_clipping=np.nan), ValueError, "gradient_clipping is NaN"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        nr.rnn(**RNN.arguments(1, 3, 2, 4) | change)


def test_backward_keeps_the_output_and_not_the_input(device):
    arguments = to_torch(RNN.arguments(2, 5, 4, 3, input_heads=2), device)
    y, _ = nr.rnn(**arguments)
    kept = {tensor.data_ptr() for tensor in y.grad_fn.saved_tensors if tensor is not None}
    assert kept == {y.data_ptr(), arguments["weight"].data_ptr()}


def test_gradcheck_opcheck_and_compile(device):
    arguments = to_torch(RNN.arguments(2, 5, 4, 3, dtype="float64", input_heads=2, initial_state=True), device)

    def run(x, weight, initial_state):
        return nr.rnn(x, weight, initial_state=initial_state, gradient_clipping=100.0, reverse=True)

    assert torch.autograd.gradcheck(run, tuple(arguments.values()), fast_mode=True)
    torch.library.opcheck(torch.ops.numba_rnn.rnn, (*arguments.values(), None, None, False, 1.0, 2, None, True))
    compiled = RNN.__class__(
        **vars(RNN) | dict(function=torch.compile(run, fullgraph=True, backend="aot_eager", dynamic=True))
    )
    assert same_bits(
        training_step(compiled, arguments), training_step(RNN, arguments, gradient_clipping=100.0, reverse=True)
    )


@pytest.mark.parametrize("packed", [False, True])
def test_xma_adapter(device, packed):
    arguments = to_torch(RNN.arguments(1, 9, 4, 8, dtype="float16", input_heads=2), device)
    edges = torch.tensor([0, 4, 9], dtype=torch.int32, device=device) if packed else None
    x, weight, start = *arguments.values(), torch.rand(1 + packed, 4, 8, device=device).half()
    y, state = xma.rnn(x[0] if packed else x, weight, start, 0.1, edges, 5, kernel_backend="triton")
    expected, expected_state = nr.rnn(x, weight, initial_state=start, cu_seqlens=edges, gradient_clipping=0.1)
    assert same_bits([y, state], [expected[0] if packed else expected, expected_state.half()])
    assert same_bits(*(torch.autograd.grad(each.sum(), [x, weight]) for each in (y, expected)))
    with pytest.raises(ValueError, match=r"input has shape .* expected \(tokens, input_heads, size\)"):
        xma.rnn(x, weight, cu_seqlens=[0, 9])


@pytest.mark.parametrize("peer", RNN.peers[:2], ids=lambda peer: peer.name)
def test_baselines_compute_the_same_function(peer):
    arguments = RNN.arguments(2, 9, 1, 4)
    function, tensors = peer.prepare(to_torch(arguments))
    assert_close(function(**tensors).detach().numpy(), RNN.reference.forward(**arguments)[0])

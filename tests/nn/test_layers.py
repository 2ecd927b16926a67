"""What holds for every layer."""

import copy
import gc
from itertools import pairwise, product

import pytest
import torch
from helpers import LAYERS, assert_close, every_layer, same_bits
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from numba_rnn import nn
from numba_rnn._runtime.torch.graphs import capture

WIDTH = 8


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        yield


def with_gradients(layer, x, y, state):
    loss = y.float().sin().sum() + sum(part.float().sin().sum() for part in tree_leaves(state))
    return dict(enumerate([y, *tree_leaves(state), *torch.autograd.grad(loss, [x, *layer.parameters()])]))


def inputs(batch, time, device="cpu"):
    """Large enough to set fresh slots apart; otherwise the gradient of their queries is nearly 0."""
    return (4 * torch.randn(batch, time, WIDTH, device=device)).requires_grad_()


def one_by_one(layer, sequences, start):
    results = [layer(x, tree_map(lambda part, i=i: part[i : i + 1], start)) for i, x in enumerate(sequences)]
    return [y for y, _ in results], tree_map(lambda *parts: torch.cat(parts), *(state for _, state in results))


@every_layer
@pytest.mark.parametrize("sizes", [[1] * 11, [2, 0, 8, 1]], ids=["tokens", "pieces"])
def test_pieces_equal_the_whole(device, make, sizes):
    layer, x = make(WIDTH, device=device), inputs(2, 11, device)
    state, pieces = None, []
    for piece in x.split(sizes, 1):
        y, state = layer(piece, state)
        pieces.append(y)
    assert_close(with_gradients(layer, x, torch.cat(pieces, 1), state), with_gradients(layer, x, *layer(x)))


@every_layer
@pytest.mark.parametrize("as_tensor", [False, True])
def test_packed_sequences_stay_apart(device, make, as_tensor):
    layer, x, edges = make(WIDTH, device=device), inputs(1, 14, device), [0, 0, 2, 11, 12, 14, 14]
    with torch.no_grad():
        _, start = layer(inputs(6, 5, device))
    ys, state = one_by_one(layer, [x[:, a:b] for a, b in pairwise(edges)], start)
    found = layer(x, start, cu_seqlens=torch.tensor(edges, dtype=torch.int32, device=device) if as_tensor else edges)
    assert_close(with_gradients(layer, x, *found), with_gradients(layer, x, torch.cat(ys, 1), state))


@every_layer
def test_padding_affects_nothing(device, make):
    layer, x, lengths = make(WIDTH, device=device), inputs(3, 9, device), [9, 0, 2]
    with torch.no_grad():
        _, start = layer(inputs(3, 5, device))
        x[1], x[2, 2:] = torch.nan, torch.inf
    ys, state = one_by_one(layer, [x[i : i + 1, :length] for i, length in enumerate(lengths)], start)
    y = torch.cat([functional.pad(each, (0, 0, 0, 9 - each.shape[1])) for each in ys])
    assert_close(with_gradients(layer, x, *layer(x, start, lengths=lengths)), with_gradients(layer, x, y, state))


@every_layer
def test_built_on_the_meta_device_then_reset(make):
    layer = make(WIDTH, device="meta", dtype=torch.float64)
    y, state = layer(torch.empty(1, 5, WIDTH, device="meta", dtype=torch.float64), cu_seqlens=[0, 2, 5])
    assert y.shape == (1, 5, WIDTH) and all(part.is_meta and len(part) == 2 for part in tree_leaves(state))
    for parameter in layer.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    layer.reset_parameters()
    assert all(parameter.isfinite().all() and parameter.dtype == torch.float64 for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("layout", "make"),
    [*(("cu_seqlens", make) for make in LAYERS), *product(["dense", "lengths"], [nn.Mamba, nn.Mamba2, nn.LSTM])],
)
@pytest.mark.slow
def test_compiles_once_for_all_lengths(make, layout):
    torch.compiler.reset()
    layer = make(WIDTH)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for time in (130, 333):
            x = inputs(1 if layout == "cu_seqlens" else 2, time)
            keywords = dict(cu_seqlens=torch.tensor([0, 5, time]), lengths=torch.tensor([time, 5]))
            keywords = {name: value for name, value in keywords.items() if name == layout}
            assert_close(*(with_gradients(layer, x, *each(x, **keywords)) for each in (compiled, layer)))


@every_layer
def test_autocast_narrows_the_activations_alone(device, make):
    layer, x = make(WIDTH, device=device), inputs(2, 9, device)
    if isinstance(layer, nn.EGRU):
        layer.thr.data.fill_(1)  # so that no unit fires in one precision alone
    with torch.autocast(device, torch.bfloat16):
        y, state = layer(x)
    expected = tree_leaves(layer(x)[1])[-2:]
    assert y.dtype == torch.bfloat16 and tree_leaves(state)[-1].dtype == torch.float32
    assert all(
        (ours - exact).norm() <= 2**-5 * exact.norm()
        for ours, exact in zip(tree_leaves(state)[-2:], expected, strict=True)
    )
    assert all(value.isfinite().all() for value in with_gradients(layer, x, y, state).values())


@every_layer
def test_checkpointing_and_inference_mode(device, make):
    layer, x = make(WIDTH, device=device), inputs(2, 9, device)
    expected = with_gradients(layer, x, *layer(x, lengths=[9, 4]))
    found = with_gradients(layer, x, *checkpoint(layer, x, lengths=[9, 4], use_reentrant=False))
    assert same_bits(found.values(), expected.values())
    with torch.inference_mode():
        assert layer(x, lengths=torch.tensor([9, 4], device=device))[0].equal(expected[0])


@every_layer
def test_a_second_derivative_raises(make):
    x = inputs(1, 5)
    (gradient,) = torch.autograd.grad(make(WIDTH)(x)[0].sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.square().sum().backward()


@pytest.mark.gpu
@every_layer
def test_training_steps_in_a_cuda_graph(make):
    layer, x, edges = (
        make(WIDTH, device="cuda"),
        inputs(1, 14, "cuda").detach(),
        torch.tensor([0, 3, 14], device="cuda"),
    )
    twin = copy.deepcopy(layer)

    def trainer(layer):
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            (layer(x, cu_seqlens=edges)[0] - x).square().mean().backward()
            optimizer.step()

        step()
        return step

    step, eager_step = trainer(layer), trainer(twin)
    gc.collect()  # a node left from the first step would tie the capture to that step's stream
    with capture() as graph:
        step()
    for middle in (3, 9):
        x.normal_()
        edges[1] = middle
        graph.replay()
        eager_step()
    assert_close(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU, nn.SLSTM])
def test_a_reset_starts_an_episode_from_zeros(device, make):
    layer, x = make(WIDTH, num_heads=2, device=device), inputs(2, 9, device)
    resets = torch.zeros(2, 9, dtype=torch.bool, device=device)
    resets[0, 4] = resets[1, 0] = True
    with torch.no_grad():
        _, start = layer(inputs(2, 3, device))
    head, _ = layer(x[:1, :4], tree_map(lambda part: part[:1], start))
    (tail, one), (whole, other) = layer(x[:1, 4:]), layer(x[1:])
    expected = torch.cat([torch.cat([head, tail], 1), whole]), tree_map(lambda *parts: torch.cat(parts), one, other)
    assert_close(with_gradients(layer, x, *layer(x, start, resets=resets)), with_gradients(layer, x, *expected))
    with pytest.raises(ValueError, match=r"resets has shape \(9, 2\)"):
        layer(x, resets=resets.T)


def test_min_gru_by_the_paper():
    layer, x, h, ys = nn.MinGRU(WIDTH, 1.5), inputs(2, 9), 0, []
    for x_t in x.unbind(1):
        z, candidate = layer.in_proj(x_t).chunk(2, 1)
        h = (1 - z.sigmoid()) * h + z.sigmoid() * candidate
        ys.append(layer.out_proj(h))
    assert_close(with_gradients(layer, x, *layer(x)), with_gradients(layer, x, torch.stack(ys, 1), h))


def test_slot_attention_by_the_paper():
    layer, x = nn.GatedSlotAttention(WIDTH, 2, 3, num_kv_heads=1), inputs(1, 9)
    keys, values, ys = 0, 0, []
    for x_t in x[0]:
        q, k, v = (functional.silu(each(x_t)) for each in (layer.q_proj, layer.k_proj, layer.v_proj))
        alpha = layer.f_proj(x_t).sigmoid()[:, None] ** (1 / 8)
        keys, values = alpha * keys + (1 - alpha) * k, alpha * values + (1 - alpha) * v
        o = (q.view(2, 4) @ keys.T).softmax(1) @ values
        ys.append(layer.o_proj(layer.g_norm(functional.silu(o.flatten()))))
    assert_close(layer(x)[0][0], torch.stack(ys))


def test_one_head_is_torch_rnn():
    layer, theirs, x = nn.MultiHeadRNN(WIDTH, 1), torch.nn.RNN(WIDTH, WIDTH, batch_first=True), inputs(2, 9)
    weights = layer.in_proj.weight, layer.weight[0].T, layer.in_proj.bias, torch.zeros(WIDTH)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), weights, strict=True)))
    assert_close(layer(x)[0], layer.out_proj(theirs(x)[0]))


def test_the_names_in_each_state_dict():
    with_others_names = nn.Mamba, nn.Mamba2, nn.Mamba3, nn.GatedDeltaNet, nn.KimiDeltaAttention, nn.RWKV7
    ours = [make for make in LAYERS if not issubclass(make, with_others_names)]
    assert {make.__name__: " ".join(sorted(make(WIDTH).state_dict())) for make in ours} == dict(
        EGRU="bias kernel recurrent_bias recurrent_kernel thr",
        GatedSlotAttention="f_proj.weight g_norm.weight k_proj.weight o_proj.weight q_proj.weight v_proj.weight",
        GRU="candidate_bias in_proj.bias in_proj.weight weight",
        LSTM="in_proj.bias in_proj.weight weight",
        SLSTM="in_proj.bias in_proj.weight weight",
        MinGRU="in_proj.bias in_proj.weight",
        MultiHeadRNN="in_proj.bias in_proj.weight out_proj.bias out_proj.weight weight",
    )


@every_layer
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(x=torch.ones(1, 5, 7)), ValueError, r"x has shape \(1, 5, 7\); expected \(batch, time, \w+ = 8\)"),
        (dict(x=[1.0]), TypeError, "x is of type list"),
        (dict(cu_seqlens=[0, 9]), ValueError, "cu_seqlens ends at 9; expected time = 5"),
        (dict(lengths=[6]), ValueError, r"lengths\[0\] is 6"),
        (dict(lengths=[2.0]), TypeError, r"lengths\[0\] is 2.0; expected an integer"),
        (dict(lengths=[2], cu_seqlens=[0, 5]), ValueError, "both given"),
    ],
)
def test_bad_call(make, arguments, error, message):
    with pytest.raises(error, match=message):
        make(WIDTH)(**dict(x=torch.ones(1, 5, WIDTH)) | arguments)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.MultiHeadRNN(8, 3), "num_heads is 3; expected it to divide d_model = 8"),
        (lambda: nn.GatedSlotAttention(8, 4, num_kv_heads=3), "num_kv_heads is 3; expected it to divide num_heads = 4"),
        (lambda: nn.GatedSlotAttention(8, gate_normalizer=0), "gate_normalizer is 0"),
        (lambda: nn.MinGRU(8, 0), r"expand is 0"),
        (lambda: nn.EGRU(8, zoneout=2), "zoneout is 2"),
    ],
)
def test_bad_constructor(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()

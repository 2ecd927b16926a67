"""The layers as ordinary modules: wrappers and hooks, sharding, `reverse`, `inplace`, and a step in a graph."""

import copy
import gc

import numpy as np
import peft
import pytest
import torch
import torch.distributed.fsdp
from helpers import LAYERS, assert_close, every_layer
from torch.nn.utils import parametrize, prune

from numba_rnn import nn
from numba_rnn.nn._states import map_tensors, tensors_of

with_children = pytest.mark.parametrize("make", [make for make in LAYERS if make is not nn.EGRU])
LAYOUTS = dict(dense={}, padded=dict(lengths=[9, 2]), packed=dict(cu_seqlens=[0, 2, 2, 9]))


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def everything(layer, x, state, **options):
    """The results and all gradients."""
    y, new_state = layer(x, state, **options)
    results = [y, *tensors_of(new_state)]
    leaves = [x, *tensors_of(state), *layer.parameters()]
    gradients = torch.autograd.grad(sum(each.sin().sum() for each in results), leaves)
    return dict(enumerate([*results, *gradients]))


@with_children
def test_every_lora_adapter_trains_and_merges(device, make):
    layer, x = make(8, device=device), torch.randn(2, 6, 8, device=device)
    linears = [name for name, child in layer.named_children() if isinstance(child, torch.nn.Linear)]
    adapted = peft.get_peft_model(layer, peft.LoraConfig(r=2, target_modules=linears, init_lora_weights=False))
    y, _ = adapted(x)
    y.square().sum().backward()
    assert all(each.grad.any() for each in adapted.parameters() if each.requires_grad)
    assert_close(adapted.merge_and_unload()(x)[0], y)


@with_children
@pytest.mark.parametrize("way", ["hook", "global hook", "replaced forward", "parametrization", "pruning"])
def test_whatever_is_done_to_a_child_takes_effect(device, make, way):
    x = torch.randn(2, 6, 8, device=device)
    original = make(8, device=device)
    for name in [name for name, each in original.named_modules() if name and hasattr(each, "weight")]:
        layer, expected = copy.deepcopy(original), copy.deepcopy(original)
        child, handle = layer.get_submodule(name), None
        for each in expected.get_submodule(name).parameters() if "hook" in way or "forward" in way else ():
            each.data *= 2
        if way == "hook":
            child.register_forward_hook(lambda module, given, result: 2 * result)
        elif way == "global hook":
            hook = lambda module, given, result, child=child: 2 * result if module is child else None  # noqa: E731
            handle = torch.nn.modules.module.register_module_forward_hook(hook)
        elif way == "replaced forward":
            child.forward = lambda *given, forward=child.forward: 2 * forward(*given)
        elif way == "parametrization":
            parametrize.register_parametrization(child, "weight", torch.nn.Tanh())
            expected.get_submodule(name).weight.data.tanh_()
        else:
            prune.l1_unstructured(child, "weight", 0.5).weight_orig.data *= 3
            expected.get_submodule(name).weight.data *= 3 * child.weight_mask
        try:
            y, state = layer(x[:, :5])
            with torch.no_grad():
                last, _ = layer(x[:, 5:], map_tensors(torch.clone, state), inplace=True)
        finally:
            if handle:
                handle.remove()
        assert_close(torch.cat([y, last], 1), expected(x)[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("reverse", [False, True])
def test_mamba_s_fused_path_equals_calling_its_children(device, layout, reverse):
    layer, options = nn.Mamba(8, device=device), dict(LAYOUTS[layout], reverse=reverse)
    x = torch.randn(1 if layout == "packed" else 2, 9, 8, device=device, requires_grad=True)
    state = map_tensors(lambda part: torch.randn_like(part).requires_grad_(), layer(x, **options)[1])
    fused = [everything(layer, x, state, **options) for _ in range(2)]
    for child in layer.children():
        child.register_forward_hook(lambda *_: None)
    for found in fused:
        assert_close(found, everything(layer, x, state, **options))


def test_mamba_keeps_neither_its_convolution_nor_delta(device):
    layer, x, kept = nn.Mamba(16, device=device), torch.randn(2, 256, 16, device=device), {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        layer(x)
    assert sorted(each.shape[-1] for each in kept.values() if each.numel() >= 2 * 256 * 32) == [32, 33, 64]


def test_mamba_s_fused_path_has_no_second_derivative_and_takes_a_cotangent_with_no_memory():
    layer, x = nn.Mamba(4), torch.randn(1, 3, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
    assert_close(gradient, torch.autograd.grad(layer(x)[0].sum(), x)[0])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.square().sum().backward()
    assert not torch.autograd.grad(layer(x)[1][1].sgn().sum(), x)[0].any()


def test_a_wide_convolution_and_children_that_hide_their_weights():
    layer, x = nn.Mamba(32, d_conv=40), torch.randn(2, 50, 32)
    expected, _ = layer(x)
    head, state = layer(x[:, :7])
    assert_close(torch.cat([head, layer(x[:, 7:], state)[0]], 1), expected)
    for name in ("x_proj", "dt_proj"):  # as a quantising library does
        child = layer.get_submodule(name)
        setattr(layer, name, torch.nn.Sequential(child))
    assert_close(layer(x)[0], expected)


@every_layer
def test_reverse_equals_flipping(device, make):
    layer, x = make(8, device=device), torch.randn(2, 9, 8, device=device)
    y, state = layer(x, reverse=True)
    expected, expected_state = layer(x.flip(1))
    assert_close(
        dict(enumerate([y, *tensors_of(state)])), dict(enumerate([expected.flip(1), *tensors_of(expected_state)]))
    )


@every_layer
@pytest.mark.parametrize("way", ["inplace", "graph", "graph of inplace"])
@pytest.mark.parametrize("batch", [1, 700])
@torch.no_grad()
def test_token_by_token_in_place_equals_the_whole(device, make, way, batch):
    layer, x = make(8, device=device), torch.randn(batch if device == "cuda" else 2, 8, 8, device=device)
    expected, expected_state = layer(x)
    _, state = layer(x[:, :3])

    def in_place(token, state):
        return layer(token, state, inplace=True)

    step = nn.GraphedStep(layer if way == "graph" else in_place, state)
    ys = [in_place(token, state)[0] if way == "inplace" else step(token) for token in x[:, 3:].split(1, 1)]
    found = [torch.cat(ys, 1), *tensors_of(state)]
    assert_close(dict(enumerate(found)), dict(enumerate([expected[:, 3:], *tensors_of(expected_state)])))


@pytest.mark.gpu
def test_an_older_graph_may_become_garbage_during_a_capture():
    x = torch.ones(1, device="cuda")
    older = [nn.GraphedStep(lambda x, total: (x, total + x), x.clone())]
    older[0].itself = older[0]  # only the garbage collector can free a cycle
    older[0](x)

    def add(x, total):
        if torch.cuda.is_current_stream_capturing():
            older.clear()
            if gc.isenabled():  # as it may at any time
                gc.collect()
        return x, total + x

    step = nn.GraphedStep(add, torch.zeros_like(x))
    for _ in range(3):
        step(x)
    assert step.state.item() == 3 and gc.isenabled()


def test_bad_states_and_steps():
    layer, x = nn.Mamba(4), torch.randn(1, 1, 4)
    _, state = layer(x)
    with pytest.raises(TypeError, match="with inplace=True, a part of state is None"):
        layer(x, (state[0], None), inplace=True)
    with pytest.raises(TypeError, match=r"state\[0\] is of type list"):
        layer(x, ([1], None))
    with pytest.raises(ValueError, match="state holds no tensor"):
        nn.GraphedStep(layer, None)
    step = nn.GraphedStep(layer, state)
    step(x)
    with pytest.raises(ValueError, match=r"x is \(1, 2, 4\) .* as in the first call"):
        step(torch.randn(1, 2, 4))


@pytest.fixture
def mesh(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@every_layer
def test_built_on_meta_sharded_and_initialised(make, mesh):
    layer = torch.distributed.fsdp.fully_shard(make(8, device="meta"), mesh=mesh).to_empty(device="cpu")
    for each in layer.parameters():
        each.detach().fill_(torch.nan)
    layer.reset_parameters()
    assert all(each.full_tensor().isfinite().all() for each in layer.parameters())
    layer(torch.randn(2, 6, 8))[0].sum().backward()
    assert all(each.grad is not None for each in layer.parameters())


@pytest.mark.parametrize("make", [each for each in LAYERS if hasattr(each, "_marks")])
def test_built_in_bfloat16_and_sharded(make, mesh):
    layer, x = make(8, dtype=torch.bfloat16), torch.randn(2, 6, 8, dtype=torch.bfloat16)
    expected = copy.deepcopy(layer).bfloat16()
    expected(x)[0].sum().backward()
    torch.distributed.fsdp.fully_shard(layer, mesh=mesh)(x)[0].sum().backward()
    assert all(
        a.grad.full_tensor().equal(b.grad) for a, b in zip(layer.parameters(), expected.parameters(), strict=True)
    )


def test_mixed_precision_leaves_the_sharded_parameters_wide(mesh):
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16)
    layer = torch.distributed.fsdp.fully_shard(nn.Mamba(8), mesh=mesh, mp_policy=policy)
    layer(torch.randn(2, 6, 8))[0].sum().backward()
    assert {each.dtype for each in layer.parameters()} == {torch.float32}


@every_layer
def test_an_empty_state_is_where_a_sequence_starts(device, make):
    layer, x = make(8, device=device), torch.randn(2, 3, 8, device=device)
    with torch.no_grad():
        assert_close(layer(x, layer.empty_state(2), inplace=True)[0], layer(x)[0])


def test_a_graphed_step_of_several_tensors(device):
    layer, x = nn.LSTM(8, device=device), torch.randn(2, 4, 8, device=device)
    resets = torch.tensor([[0, 0, 1, 0], [0, 1, 0, 0]], device=device)

    def policy(observed, done, state):
        y, state = layer(observed["x"], state, resets=done)
        return (y, y.sum(2)), state

    step = nn.GraphedStep(policy, layer.empty_state(2))
    found = [step(dict(x=x[:, t, None]), resets[:, t, None])[0] for t in range(4)]
    assert_close(torch.cat(found, 1), layer(x, resets=resets)[0])


def test_the_egru_s_thresholds_follow_their_beta_distribution():
    thresholds = nn.EGRU(1, 2000, thr_mean=0.4).thr
    assert abs(thresholds.mean() - 0.4) < 0.015 and abs(thresholds.std() - 0.2) < 0.015  # Beta(2, 3)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda layer: layer.to("meta").to_empty(device="cpu"),
        lambda layer: (layer.load_state_dict(nn.Mamba(8).state_dict(), assign=True), layer)[1],
    ],
)
def test_mamba_keeps_its_marks(change):
    layer = change(nn.Mamba(8))
    assert layer.A_log._no_weight_decay and layer.D._no_weight_decay and layer.dt_proj.bias._no_reinit


@every_layer
def test_numpy_integers_are_sizes_and_strings_are_not(make):
    assert make(np.int8(100))(torch.ones(1, 2, 100))[0].shape == (1, 2, 100)
    with pytest.raises(ValueError, match="is '8'; expected a positive integer"):
        make("8")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.MinGRU(4, expand="2"), "expand is '2'"),
        (lambda: nn.Mamba(4, expand="2"), "expand is '2'"),
        (lambda: nn.Mamba(4, dt_min="0.1"), "dt_min is '0.1'"),
        (lambda: nn.GatedSlotAttention(8, num_slots=257), "num_slots is 257; expected at most 256"),
        (lambda: nn.GatedSlotAttention(1025, device="meta"), "d_model / num_heads is 1025; expected at most 1024"),
    ],
)
def test_limits_are_checked_when_a_layer_is_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()

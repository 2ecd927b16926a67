"""`compat.torch` against `torch.nn`, whose classes it stands in for."""

import copy
import functools
import io

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_passes
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils._pytree import tree_leaves

from numba_rnn import cells
from numba_rnn._bench.accuracy import deviation
from numba_rnn._core.op import Call
from numba_rnn._ops.projection import contract as projection
from numba_rnn._runtime.dispatch import call
from numba_rnn.compat import torch as ours

every_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])


def pair(kind, *sizes, **options):
    torch.manual_seed(0)
    theirs, layer = (getattr(module, kind)(*sizes, **options) for module in (torch.nn, ours))
    layer.load_state_dict(theirs.state_dict())
    return layer, theirs


def results(layer, x, state=None):
    y, final_state = layer(x, state)
    x, y = (each.data if isinstance(each, PackedSequence) else each for each in (x, y))
    outputs = [y, *tree_leaves(final_state)]
    leaves = [x, *([] if state is None else tree_leaves(state)), *layer.parameters()]
    return *outputs, *torch.autograd.grad(sum(each.sin().sum() for each in outputs), leaves)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "LSTM with a projection"])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ((6, 3), {}),
        ((3, 6), dict(batch_first=True, num_layers=2, bidirectional=True)),
        ((6, 3), dict(bias=False, bidirectional=True)),
        ((6,), dict(num_layers=2, batch_first=True)),
        ("packed", dict(num_layers=2, bidirectional=True, batch_first=True)),
    ],
)
def test_equals_torch(device, kind, form, options):
    options = options | (dict(nonlinearity="relu") if kind == "RNN" and "bias" in options else {})
    kind, options = ("LSTM", options | dict(proj_size=2)) if "projection" in kind else (kind, options)
    draw = functools.partial(torch.randn, dtype=torch.float64, device=device, requires_grad=True)
    layer, theirs = pair(kind, 4, 5, dtype=torch.float64, device=device, **options)
    x = pack_sequence([draw(n, 4) for n in (2, 6, 2)], enforce_sorted=False) if form == "packed" else draw(*form, 4)
    shape = layer.num_layers * (1 + layer.bidirectional), *[3] * (form != (6,)), 5
    for state in (None, (draw(*shape[:-1], layer.proj_size or 5), draw(shape)) if kind == "LSTM" else draw(shape)):
        found = results(layer, x, state)
        torch.testing.assert_close(found, results(theirs, x, state))
        assert found[0].is_contiguous() and found[1].is_contiguous()


@pytest.mark.parametrize("backend", ["reference", "emulator"])
def test_both_directions_in_one_call(backend):
    rng = np.random.default_rng(0)
    x, weight = (torch.tensor(rng.normal(size=shape), requires_grad=True) for shape in ((2, 3, 4, 6), (4, 2, 3, 3)))
    both, _ = cells.lstm._run(x, weight, None, None, (None, [3, 2], False), backend, bidirectional=True)
    halves = zip(x.chunk(2, 3), weight.chunk(2, 1), (False, True), strict=True)
    apart = torch.cat([cells.lstm(x, weight, lengths=[3, 2], reverse=reverse)[0] for x, weight, reverse in halves], 2)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sin().sum(), (x, weight))) for y in (both, apart)))


def test_dropout_lies_between_layers_and_only_in_training():
    layer, theirs = pair("GRU", 4, 5, num_layers=2, dropout=1.0)
    x = torch.randn(6, 3, 4, requires_grad=True)
    for training in (True, False):
        torch.testing.assert_close(results(layer.train(training), x), results(theirs.train(training), x))


@every_kind
def test_autocast(device, kind):
    layer, theirs = pair(kind, 8, 16, device=device)
    x = torch.randn(6, 3, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        y, state = layer(x)
    assert {each.dtype for each in tree_leaves((y, state))} == {torch.bfloat16}
    assert_close(y, theirs.double()(x.double())[0])
    y.sum().backward()
    assert all(each.grad.dtype == torch.float32 for each in layer.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("products", ["highest", "high"])
def test_float32_follows_cudnn_s_setting(tf32, cudnn, products):
    torch.set_float32_matmul_precision(products)
    layer, theirs = pair("LSTM", 64, 128, bidirectional=True, device="cuda")  # a narrower one never rounds its state
    x = torch.randn(20, 8, 64, device="cuda", requires_grad=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=cudnn):
        found = results(layer, x)
    expected = results(theirs.double(), x.double())
    deviations = [
        deviation("", *each, "float32", "tf32" if cudnn else "float32") for each in zip(found, expected, strict=True)
    ]
    assert_passes(deviations)
    assert (deviations[0].error > 1e-5) == cudnn


@pytest.mark.parametrize("tf32", [False, True])
def test_the_projection_takes_its_own_precision(tf32):
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((9, 5), (7, 5)))
    [y] = call(
        Call(projection.OP, projection.Inputs(x, weight), None, None, False, projection.Options(tf32), "emulator")
    )
    found, expected = ((each, *torch.autograd.grad(each, (x, weight), y.detach())) for each in (y, x @ weight.T))
    assert_close(dict(enumerate(found)), dict(enumerate(expected)), operand="tf32" if tf32 else "float32")
    assert ((y - expected[0]).abs().max() > 1e-5) == tf32


def test_it_is_an_ordinary_layer_of_torch_s():
    layer, theirs = pair("LSTM", 4, 5)
    x = torch.randn(6, 3, 4)
    theirs.load_state_dict(copy.deepcopy(layer).state_dict())
    for each in (layer, theirs):
        torch.nn.utils.parametrizations.weight_norm(each, "weight_hh_l0")
        each.parametrizations.weight_hh_l0.original0.data *= 2
    assert isinstance(layer, torch.nn.LSTM)
    torch.testing.assert_close(layer(x), theirs(x))


def detached(layer, x):
    with torch.no_grad():
        quiet = tree_leaves(layer(x))
    return [each.detach_() for each in (*quiet, *tree_leaves(layer(x)), *tree_leaves(layer(x[:, 0])))]


def changed_in_place(layer, x):
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN keeps its output, and refuses this
        return torch.autograd.grad(layer(x)[0].relu_().sum(), list(layer.parameters()))


def in_another_type(layer, x):
    return torch.func.functional_call(layer, {name: each.float() for name, each in layer.named_parameters()}, x.float())


def copied_with_a_norm(layer, x):
    torch.nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0")
    with torch.no_grad():
        layer(x)
    return copy.deepcopy(layer)(x)


def traced_by_fx(layer, x):
    layer.register_forward_hook(lambda module, inputs, output: 2 * output[0])
    return torch.fx.symbolic_trace(torch.nn.Sequential(layer))(x)


def jacobian_at_once(layer, x):
    with torch.backends.cudnn.flags(enabled=False):
        return torch.autograd.functional.jacobian(lambda x: layer(x)[0], x, vectorize=True)


def with_a_gradient_penalty(layer, x):
    x.requires_grad_()
    with torch.backends.cudnn.flags(enabled=False):
        y, state = layer(x)
        y, _ = layer(pack_sequence([x[:, 0], x[:2, 1], x[:4, 2]], enforce_sorted=False), state)
    slopes = torch.autograd.grad(y.data.sin().sum(), [x, *layer.parameters()], create_graph=True)
    return torch.autograd.grad(y.data.sum() + sum(each.square().sum() for each in slopes), list(layer.parameters()))


def learning_to_learn(layer, x):
    def loss(weights):
        return torch.func.functional_call(layer, weights, x)[0].square().sum()

    weights = dict(layer.named_parameters())
    with torch.backends.cudnn.flags(enabled=False):
        slopes = torch.func.grad(loss)(weights)
        adapted = loss({name: each - 0.1 * slopes[name] for name, each in weights.items()})
    return torch.autograd.grad(adapted, list(weights.values()))


def in_forward_mode(layer, x):
    if x.is_cuda and layer.mode != "RNN_TANH":
        pytest.skip("torch's own cells have no forward mode on a GPU")
    with torch.backends.cudnn.flags(enabled=False):
        return torch.func.jvp(lambda x: layer(x)[0], (x,), (x.cos(),))


@every_kind
@pytest.mark.parametrize(
    "use",
    [
        detached,
        changed_in_place,
        in_another_type,
        copied_with_a_norm,
        traced_by_fx,
        jacobian_at_once,
        with_a_gradient_penalty,
        learning_to_learn,
        in_forward_mode,
    ],
)
@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
def test_only_the_import_changes(device, kind, use):
    layer, theirs = pair(kind, 4, 5, num_layers=2, bidirectional=True, dtype=torch.float64, device=device)
    x = torch.randn(6, 3, 4, dtype=torch.float64, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = use(layer, x.clone())
        if use is detached:  # some of torch's own results are views
            expected = [*tree_leaves(theirs(x))] * 2 + tree_leaves(theirs(x[:, 0]))
        else:
            expected = use(theirs, x.clone())
    torch.testing.assert_close(found, expected)


@every_kind
@pytest.mark.filterwarnings("ignore")
def test_onnx_gets_its_own_layer(kind):
    onnx = pytest.importorskip("onnx")
    graphs = []
    for layer in pair(kind, 4, 5):
        torch.onnx.export(layer, (torch.ones(6, 1, 4),), file := io.BytesIO(), dynamo=False)
        graphs.append(onnx.load_from_string(file.getvalue()).graph)
    assert kind in [node.op_type for node in graphs[0].node]
    assert [each.raw_data for each in graphs[0].initializer] == [each.raw_data for each in graphs[1].initializer]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.filterwarnings("ignore")
def test_quantize_dynamic(kind):
    found, expected = (torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(each)) for each in pair(kind, 4, 5))
    x = torch.randn(6, 3, 4)
    assert not list(found.parameters())
    torch.testing.assert_close(found(x), expected(x), rtol=0, atol=0)


def test_convert_keeps_each_layer_and_its_parameters(device):
    class Own(torch.nn.GRU):
        pass

    model = torch.nn.ModuleList(kind(4, 5) for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN, Own))
    torch.nn.utils.parametrizations.weight_norm(model[1], "weight_hh_l0")
    model.to(device, torch.float64)
    x = torch.randn(6, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    expected, parameters = [results(layer, x) for layer in model], list(map(id, model.parameters()))

    assert ours.convert(ours.convert(model)) is model and list(map(id, model.parameters())) == parameters
    assert [isinstance(layer, (ours.LSTM, ours.GRU, ours.RNN)) for layer in model] == [True, True, True, False]
    torch.testing.assert_close([results(layer, x) for layer in model], expected)
    torch.testing.assert_close(copy.deepcopy(model[1])(x), model[1](x))


def test_mistakes():
    with pytest.raises(TypeError, match="model is dict"):
        ours.convert({})
    with pytest.raises(RuntimeError, match="input_size"):
        ours.GRU(4, 5)(torch.ones(6, 3, 2))
    with pytest.raises(ValueError, match="expected 3 axes, or 2"):
        ours.GRU(4, 5)(torch.ones(4))
    with pytest.raises(RuntimeError, match=r"hx has shape \(1, 2, 5\); expected \(1, 3, 5\)"):
        ours.GRU(4, 5)(torch.ones(6, 3, 4), torch.ones(1, 2, 5))

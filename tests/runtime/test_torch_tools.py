"""torch.func, export, the JIT tracer and the flop counter, on every op and layer."""

import functools
import importlib
import io
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import CUMSUM, SCAN, assert_close, every_layer, every_op, run_python, same_bits, small_case, training_step
from torch.utils.flop_counter import FlopCounterMode

import numba_rnn as nr
from numba_rnn._bench.accuracy import by_name
from numba_rnn._ops.scan import rehearsal
from numba_rnn._runtime.torch import private


def of_its_tensors(entry, device="cpu"):
    """The op's first output as a function of a dict of tensors, and such a dict."""
    arguments = small_case(entry, device, time=5)
    tensors = {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}
    return lambda given: next(iter(by_name(entry.function(**arguments | given)).values())), tensors


def gradients_of(loss, tensors):
    return dict(zip(tensors, torch.autograd.grad(loss, list(tensors.values())), strict=True))


@every_op
def test_grad_vjp_and_jacrev(device, entry):
    output, tensors = of_its_tensors(entry, device)
    expected = gradients_of(output(tensors).sin().sum(), tensors)
    torch.testing.assert_close(torch.func.grad(lambda given: output(given).sin().sum())(tensors), expected)
    y, pullback = torch.func.vjp(output, tensors)
    torch.testing.assert_close(pullback(y.cos())[0], expected)
    rows = torch.func.jacrev(lambda given: output(given).sin().flatten(1).sum(1))(tensors)
    torch.testing.assert_close({name: each.sum(0) for name, each in rows.items()}, expected)


@every_op
def test_vmap_and_its_gradient(device, entry):
    output, tensors = of_its_tensors(entry, device)
    name = entry.activations[0]
    stacked = torch.stack([tensors[name], 2 * tensors[name]], dim=1)
    found = torch.vmap(lambda x: output({name: x}), in_dims=1)(stacked)
    expected = torch.stack([output({name: x}) for x in stacked.unbind(1)])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), stacked) for y in (found, expected)))


@every_op
def test_functionalize_and_forward_mode(entry):
    output, tensors = of_its_tensors(entry)
    with torch.no_grad():
        assert torch.func.functionalize(output)(tensors).equal(output(tensors))
    name = "recurrence" if hasattr(entry.function, "step") else entry.name
    with pytest.raises(NotImplementedError, match=f"numba_rnn.{name} has no forward-mode derivative"):
        torch.func.jvp(output, (tensors,), (tensors,))


def test_a_second_derivative_under_torch_func_is_refused():
    output, tensors = of_its_tensors(SCAN)
    slope = torch.func.grad(lambda u: output(dict(u=u)).square().sum())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda u: slope(u).sum())(tensors["u"])


@every_layer
def test_per_sample_gradients(device, make):
    layer, x = make(8).to(device), torch.randn(3, 1, 6, 8, device=device)
    weights = dict(layer.named_parameters())
    gradient = torch.func.grad(lambda given, x: torch.func.functional_call(layer, given, x)[0].square().sum())
    each = torch.vmap(gradient, (None, 0))(weights, x)
    expected = gradients_of(layer(x[2])[0].square().sum(), weights)
    torch.testing.assert_close({name: value[2] for name, value in each.items()}, expected)


@every_layer
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("tool", ["export", "trace"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_a_saved_program_takes_other_lengths_and_is_differentiable(make, gradients, tool, monkeypatch):
    monkeypatch.setattr(rehearsal, "_rehearsed", {})  # as in a program's first call
    layer, example, file = make(8).eval(), (torch.randn(2, 6, 8),), io.BytesIO()
    with torch.set_grad_enabled(gradients):
        if tool == "export":
            sizes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
            torch.export.save(torch.export.export(layer, example, dynamic_shapes=sizes), file)
        else:
            torch.jit.save(torch.jit.trace(layer, example), file)
    file.seek(0)
    loaded = torch.export.load(file).module() if tool == "export" else torch.jit.load(file)
    x = torch.randn(3, 150, 8, requires_grad=True)
    found, expected = loaded(x)[0], layer(x)[0]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (found, expected)))


@pytest.mark.slow
def test_a_saved_program_loads_in_a_new_process(tmp_path):
    class Sum(torch.nn.Module):
        def forward(self, x):
            return nr.cumsum(x)

    torch.export.save(torch.export.export(Sum(), (torch.ones(1, 3),)), tmp_path / "sum.pt2")
    code = "import torch, numba_rnn; print(torch.export.load('sum.pt2').module()(torch.ones(1, 3)).tolist())"
    result = run_python(code, cwd=tmp_path)
    assert result.stdout == "[[1.0, 2.0, 3.0]]\n", result.stderr


@every_op
def test_the_flop_counter_counts_both_passes(entry):
    def counted(step, time):
        with FlopCounterMode(display=False) as counter:
            step(small_case(entry, time=time))
        return counter.get_total_flops()

    forward = counted(lambda arguments: entry.function(**arguments), 10)
    assert forward > 0 and counted(lambda arguments: entry.function(**arguments), 30) == 3 * forward
    assert counted(lambda arguments: training_step(entry, arguments), 10) == forward * (2 if entry is CUMSUM else 3)
    assert entry is not SCAN or forward == 4 * 2 * 10 * 5 * 4


@every_op
def test_a_cotangent_with_no_memory_is_zeros(device, entry):
    output, tensors = of_its_tensors(entry, device)
    for _ in range(3):  # so that there is a fast path to go wrong on
        gradients_of(output(tensors).square().sum(), tensors)
    assert not any(each.any() for each in gradients_of(output(tensors).sgn().sum(), tensors).values())


def test_a_tensor_whose_storage_was_freed_is_refused(device):
    x = torch.ones(2, 8, device=device)
    for _ in range(3):
        nr.softmax(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"x has shape \(2, 8\) but no memory"):
        nr.softmax(x)


@pytest.mark.parametrize("name", ["x", "a", "lengths"])
def test_a_masked_array_is_refused(name):
    arguments = dict(a=np.ones((1, 3)), x=np.ones((1, 3)), lengths=np.array([2]))
    with pytest.raises(TypeError, match=f"{name} is a masked array"):
        nr.linear_scan(**arguments | {name: np.ma.masked_array(arguments[name])})


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
@pytest.mark.parametrize("entry", [None, "2", 2.5, [2], 2**70])
def test_a_bad_offset_is_named(ones, entry):
    with pytest.raises((TypeError, ValueError), match=r"cu_seqlens\[1\] is"):
        nr.cumsum(ones((1, 5)), cu_seqlens=[0, entry, 5])


def without_private_names():
    """Imports the fallbacks, as if torch had renamed everything."""
    arguments = small_case(SCAN, "cuda" if torch.cuda.is_available() else "cpu")
    expected = training_step(SCAN, arguments)
    with mock.patch.object(functools, "reduce", side_effect=AttributeError):
        importlib.reload(private)
    assert private.TensorGuards is None
    assert torch.func.functionalize(nr.cumsum)(torch.ones(1, 3)).tolist() == [[1, 2, 3]]
    print([same_bits(training_step(SCAN, arguments), expected) for _ in range(3)])


@pytest.mark.slow
def test_torch_s_private_names_are_not_needed(request):
    code = f"sys.path.append('..'); import {__name__}; {__name__}.without_private_names()"
    result = run_python(code, cwd=request.path.parent)
    assert result.stdout == "[True, True, True]\n", result.stderr

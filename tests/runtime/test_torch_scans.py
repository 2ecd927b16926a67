"""The scans and softmax in torch: against torch's own ops, under gradcheck and torch.compile, and what they keep."""

import weakref

import pytest
import torch
from helpers import CUMSUM, LINEAR, LOGCUMSUMEXP, SOFTMAX, assert_close, for_entries, to_torch

import numba_rnn as nr
from numba_rnn._bench.accuracy import by_name
from numba_rnn.compat import fla_legacy

every_op = for_entries(CUMSUM, LOGCUMSUMEXP, SOFTMAX, LINEAR)
KEYWORDS = {
    "cumsum": dict(cu_seqlens=[0, 2, 70], reverse=True),
    "logcumsumexp": dict(cu_seqlens=[0, 2, 70], time_last=True),
    "softmax": dict(axis=1),
    "linear_scan": dict(cu_seqlens=[0, 2, 70], gate_shape=(70, 1), initial_state=True),
}


def outputs_and_gradients(function, arguments):
    leaves = {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}
    outputs = by_name(function(**arguments))
    cotangents = [
        torch.arange(each.numel(), device=each.device).view(each.shape) % 11 - 5.0 for each in outputs.values()
    ]
    gradients = torch.autograd.grad(list(outputs.values()), list(leaves.values()), cotangents)
    return outputs | dict(zip(leaves, gradients, strict=True))


@for_entries(CUMSUM, LOGCUMSUMEXP, SOFTMAX)
@pytest.mark.parametrize("axis", [1, -1])
def test_agrees_with_torch(device, entry, axis):
    arguments = to_torch(entry.arguments(2, 70, 72, axis=axis), device)
    theirs = outputs_and_gradients(lambda x, axis: getattr(torch, entry.name)(x.double(), axis), arguments)
    assert_close(outputs_and_gradients(entry.function, arguments), theirs)


@every_op
def test_gradcheck(device, entry):
    dtype = "complex128" if entry is LINEAR else "float64"
    arguments = to_torch(entry.arguments(1, 70, 2, dtype=dtype, **KEYWORDS[entry.name]), device)
    leaves = {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}
    assert torch.autograd.gradcheck(
        lambda *values: entry.function(**arguments | dict(zip(leaves, values, strict=True))),
        list(leaves.values()),
        fast_mode=True,
    )


def test_cumsum_has_a_second_derivative():
    x = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: nr.cumsum(x, cu_seqlens=[0, 2, 5]).square(), x)


@every_op
def test_compile_with_no_graph_break(device, entry):
    torch.compiler.reset()
    arguments = to_torch(entry.arguments(1, 70, 17, **KEYWORDS[entry.name]), device)
    compiled = torch.compile(entry.function, fullgraph=True, backend="aot_eager")
    assert_close(outputs_and_gradients(compiled, arguments), outputs_and_gradients(entry.function, arguments))


@pytest.mark.slow
def test_inductor_compiles_them_together_for_all_lengths():
    def block(x):
        gates = nr.softmax(nr.cumsum(x.half().mT, -1, dtype=torch.float32).mT, 1)
        return nr.linear_scan(gates, nr.logcumsumexp(x, reverse=True))

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, time in [(2, 200), (3, 333)]:
            arguments = dict(x=torch.randn(batch, time, 5, requires_grad=True))
            assert_close(outputs_and_gradients(compiled, arguments), outputs_and_gradients(block, arguments))


@pytest.mark.parametrize("name", ["cumsum", "logcumsumexp", "softmax", "linear_scan"])
def test_registered_op_passes_opcheck(name):
    x = torch.rand(2, 140, 3, requires_grad=True)
    inputs = (torch.rand(3, requires_grad=True), x, None) if name == "linear_scan" else (x,)
    options = (1,) if name == "softmax" else (name, 1, "", "auto")
    flat = (*inputs, None, None, False, *options, None, True)
    assert set(torch.library.opcheck(getattr(torch.ops.numba_rnn, name), flat).values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", [nr.cumsum, nr.softmax])
def test_the_input_is_not_kept(op):
    leaf = torch.randn(2, 5, requires_grad=True)
    x = leaf + 1
    y, memory = op(x), weakref.ref(x.untyped_storage())
    del x
    assert memory() is None
    assert torch.autograd.grad(y[:, 0].sum(), leaf)[0][:, 0].all()


def test_a_changed_softmax_output_is_noticed():
    y = nr.softmax(torch.randn(2, 5, requires_grad=True))
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_fla_legacy_sums_along_the_third_axis(device):
    s = torch.randn(2, 3, 70, 8, device=device).bfloat16().requires_grad_()
    forward, backward = fla_legacy.cumsum(s), fla_legacy.reversed_cumsum(s, torch.float32)
    assert (forward.dtype, backward.dtype) == (torch.bfloat16, torch.float32)
    assert_close(forward, s.double().cumsum(2))
    assert_close(backward, s.double().flip(2).cumsum(2).flip(2))
    assert torch.autograd.grad(backward.sum(), s)[0][0, 0, :, 0].tolist() == list(range(1, 71))
    with pytest.raises(ValueError, match=r"s has shape \(70, 8\); expected \(batch, heads, time, ...\)"):
        fla_legacy.cumsum(s[0, 0])
    with pytest.raises(TypeError, match="s is of type list"):
        fla_legacy.reversed_cumsum([1.0])

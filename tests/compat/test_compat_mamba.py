import pytest
import torch
from helpers import SCAN, assert_close, to_torch

import numba_rnn as nr
from numba_rnn.compat.mamba import selective_scan_fn, selective_state_update


def time_last(arguments):
    moved = {name: arguments[name].movedim(1, -1) for name in SCAN.activations if arguments[name].ndim > 2}
    return arguments | {name: tensor.contiguous() for name, tensor in moved.items()}


@pytest.mark.parametrize("complex_A", [False, True])
@pytest.mark.parametrize("groups", [(None, None), (2, "constant")])
def test_scan_with_time_last(device, groups, complex_A):
    ours = to_torch(SCAN.arguments(2, 35, 6, 4, gated=True, groups=groups, complex_A=complex_A), device)
    theirs, leaves = time_last(ours), [value for value in ours.values() if isinstance(value, torch.Tensor)]
    if complex_A:
        theirs |= {name: torch.view_as_real(theirs[name]).flatten(-2) for name in "BC" if theirs[name].ndim > 2}
    out, last_state = selective_scan_fn(**theirs, return_last_state=True)
    y, state = nr.selective_scan(**ours)
    assert out.is_contiguous() and torch.equal(selective_scan_fn(**theirs), out)
    assert_close(dict(y=out.mT, state=last_state), dict(y=y, state=state))
    found, expected = (dict(enumerate(torch.autograd.grad(result.square().sum(), leaves))) for result in (out, y))
    assert_close(found, expected)


def step(function, arguments, state, t):
    u, delta, B, C, z = (arguments[name][:, t] for name in SCAN.activations)
    return function(state, u, delta, arguments["A"], B, C, arguments["D"], z, arguments["delta_bias"], True)


@pytest.mark.parametrize("mode", ["no_grad", "inference", "grad", "strided", "compiled"])
def test_token_by_token_equals_the_whole(device, mode):
    arguments = to_torch(SCAN.arguments(2, 5, 6, 4, gated=True, groups=(None, 2)), device)
    y, final_state = nr.selective_scan(**arguments)
    torch.compiler.reset()
    update = selective_state_update
    update = torch.compile(update, fullgraph=True, backend="aot_eager") if mode == "compiled" else update
    with {"inference": torch.inference_mode, "grad": torch.enable_grad}.get(mode, torch.no_grad)():
        state = (
            torch.zeros(2, 6, 8, device=device)[..., ::2] if mode == "strided" else torch.zeros(2, 6, 4, device=device)
        )
        outputs = torch.stack([step(update, arguments, state, t) for t in range(5)], 1)
    assert_close(dict(y=outputs, state=state), dict(y=y, state=final_state))
    if mode == "grad":
        assert_close(*(torch.autograd.grad(result.sum(), arguments["delta"])[0] for result in (outputs, y)))


@torch.no_grad()
def test_half_state_is_updated_in_its_own_type(device):
    arguments = to_torch(SCAN.arguments(2, 1, 6, 4, gated=True, initial_state=True), device)
    state = arguments["initial_state"].bfloat16()
    _, expected = nr.selective_scan(**arguments | dict(initial_state=state))
    version = state._version
    step(selective_state_update, arguments, state, 0)
    assert state.dtype == torch.bfloat16 and state._version > version
    assert_close(state, expected)


@torch.no_grad()
def test_errors_speak_of_the_upstream_layout_and_leave_the_state_alone():
    ours = to_torch(SCAN.arguments(2, 5, 6, 4, gated=True))
    with pytest.raises(ValueError, match=r"B has shape \(2, 5, 4\); expected \(batch, states, time\) = \(2, 4, 5\)"):
        selective_scan_fn(**time_last(ours) | dict(B=ours["B"]))
    with pytest.raises(ValueError, match=r"z has shape \(2, 5, 6\); expected that of u, \(2, 6, 5\)"):
        selective_scan_fn(**time_last(ours) | dict(z=ours["z"]))
    with pytest.raises(ValueError, match=r"x has shape \(2, 6\); expected \(batch, heads, size\)"):
        step(selective_state_update, ours, torch.ones(2, 3, 2, 4), 0)
    state = torch.ones(2, 6, 3)
    with pytest.raises(ValueError, match=r"state has shape \(2, 6, 3\)"):
        step(selective_state_update, ours, state, 0)
    assert (state == 1).all()

"""Gated slot attention under the signatures of flash-linear-attention."""

import pytest
import torch
from helpers import SLOTS, assert_close, same_bits, to_torch

import numba_rnn as nr
from numba_rnn.compat import fla, fla_legacy

EDGES = [0, 4, 20]


@pytest.fixture
def case(device):
    *arrays, state, _ = to_torch(SLOTS.arguments(1, 20, 2, 8, 8, initial_state=True, cu_seqlens=EDGES), device).values()
    return arrays, list(state), torch.tensor(EDGES, device=device)


@pytest.mark.parametrize("function", [fla.chunk_gsa, fla.fused_recurrent_gsa])
def test_current_signatures(case, function):
    arrays, start, edges = case
    o, state = function(*arrays, 0.5, start, True, cu_seqlens=edges)
    expected, expected_state = nr.gated_slot_attention(*arrays, scale=0.5, initial_state=start, cu_seqlens=edges)
    assert isinstance(state, list) and same_bits([o, *state], [expected, *expected_state])
    assert function(*arrays, None, start, cu_seqlens=edges)[1] == [None, None]


@pytest.mark.parametrize("function", [fla.chunk_gsa, fla.fused_recurrent_gsa])
def test_states_with_their_values_first_and_a_chunk_size(function):
    *arrays, start = to_torch(SLOTS.arguments(1, 20, 2, 8, 5, initial_state=True)).values()
    tuning = dict(chunk_size=32) if function is fla.chunk_gsa else {}
    o, state = function(*arrays, None, [part.mT for part in start], True, state_v_first=True, **tuning)
    expected, expected_state = function(*arrays, None, start, True)
    assert_close(dict(enumerate([o, *(part.mT for part in state)])), dict(enumerate([expected, *expected_state])))


@pytest.mark.parametrize("head_first", [True, False])
def test_the_signature_of_2024(case, head_first):
    arrays, start, edges = case
    given = [x.transpose(1, 2).contiguous() for x in arrays] if head_first else arrays
    o, state = fla_legacy.fused_recurrent_gsa(*given, None, start, True, True, edges, head_first)
    expected, expected_state = nr.gated_slot_attention(*arrays, initial_state=start, reverse=True, cu_seqlens=edges)

    def with_gradients(o, state):
        return dict(enumerate([o, *state, *torch.autograd.grad(o.sin().sum(), [*arrays, *start])]))

    assert_close(
        with_gradients(o.transpose(1, 2) if head_first else o, state), with_gradients(expected, expected_state)
    )


def test_a_state_without_gates(case):
    (q, k, v, s, _), start, _ = case
    start, totals = [part[:1] for part in start], s.logcumsumexp(1)
    gates = torch.cat([totals[:, :1], totals[:, :-1]], 1) - totals
    found, _ = fla.chunk_gsa(q, k, v, s, initial_state=start)
    expected, _ = nr.gated_slot_attention(q, k, v, (s - totals).exp(), gates, initial_state=start)
    assert_close(*(dict(enumerate([o, *torch.autograd.grad(o.sin().sum(), [s, *start])])) for o in (found, expected)))


def test_bad_arguments():
    q, k, v, s, _ = SLOTS.arguments(1, 3, 1, 2, 2).values()
    with pytest.raises(ValueError, match="checkpoint_level is 3; expected 0, 1 or 2"):
        fla.chunk_gsa(q, k, v, s, checkpoint_level=3)
    with pytest.raises(TypeError, match="v is None; expected a torch tensor"):
        fla_legacy.fused_recurrent_gsa(q, k, None, s)

"""The ops under the signatures of flash-linear-attention."""

import pytest
import torch
from helpers import DELTA, GLA, SLOTS, assert_close, same_bits, to_torch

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


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize(
    ("name", "entry", "gate"),
    [
        ("gla", GLA, "key"),
        ("simple_gla", GLA, "head"),
        ("gated_delta_rule", DELTA, "head"),
        ("delta_rule", DELTA, None),
        ("kda", DELTA, "key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_linear_attention_and_the_delta_rules(device, form, name, entry, gate):
    given = to_torch(entry.arguments(1, 20, 2, 4, values=3, gate=gate, initial_state=True, cu_seqlens=EDGES), device)
    expected = entry.function(**given, scale=0.5)
    renamed = dict(
        normalize_qk="use_qk_l2norm_in_kernel", g="gk" if (form, name) == ("fused_recurrent", "gla") else "g"
    )
    keywords = {renamed.get(key, key): value for key, value in given.items() if value is not None}
    keywords |= dict(scale=0.5, **(dict(chunk_size=32) if form == "chunk" else {}))
    function = getattr(fla, f"{form}_{name}")
    assert same_bits(function(**keywords, output_final_state=True), expected)
    assert function(**keywords)[1] is None
    if name != "delta_rule":
        keywords |= dict(initial_state=given["initial_state"].mT.contiguous(), state_v_first=True)
        assert_close(function(**keywords, output_final_state=True)[1].mT, expected[1])
        with pytest.raises(NotImplementedError, match="head_first was given"):
            function(**keywords, head_first=True)


def test_a_constant_decay_and_a_given_output():
    q, k, v, _ = to_torch(GLA.arguments(2, 9, 2, 4)).values()
    rates, out = torch.tensor([-0.1, -1.0]), torch.empty_like(v)
    assert fla.fused_recurrent_simple_gla(q, k, v, g_gamma=rates, reverse=True, out=out)[0] is out
    assert out.equal(nr.gated_linear_attention(q, k, v, rates.repeat(2, 9, 1), reverse=True)[0])
    with pytest.raises(NotImplementedError, match="gv was given"):
        fla.fused_recurrent_gla(q, k, v, gv=v)


@pytest.mark.parametrize(
    ("function", "gate", "lower_bound"),
    [(fla.chunk_gated_delta_rule, "head", None), (fla.fused_recurrent_kda, "key", None), (fla.chunk_kda, "key", -5)],
)
def test_gates_made_in_the_kernel(function, gate, lower_bound):
    q, k, v, raw, logits, _ = to_torch(DELTA.arguments(2, 9, 2, 4, gate=gate)).values()
    A_log, bias = torch.tensor([0.3, -1.0]), torch.randn(raw.shape[2:])
    rate = A_log.exp()[:, None] if gate == "key" else A_log.exp()
    g = lower_bound * (rate * (raw + bias)).sigmoid() if lower_bound else -rate * (raw + bias).exp().log1p()
    options = dict(use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True, use_qk_l2norm_in_kernel=True)
    options |= dict(A_log=A_log, dt_bias=bias.flatten(), lower_bound=lower_bound, allow_neg_eigval=True)
    expected, _ = nr.gated_delta_rule(q, k, v, g, 2 * logits.sigmoid(), normalize_qk=True)
    assert_close(function(q, k, v, raw, logits, **options)[0], expected)
    with pytest.raises(ValueError, match="allow_neg_eigval is True; expected use_beta_sigmoid_in_kernel"):
        function(q, k, v, g, logits, allow_neg_eigval=True)


@pytest.mark.parametrize("keyword", ["ssm_state_indices", "initial_states", "use_qk_l2norm"])
@pytest.mark.parametrize("name", ["chunk_gla", "chunk_gated_delta_rule", "fused_recurrent_kda"])
def test_an_unknown_keyword_is_refused_unless_it_asks_for_nothing(name, keyword):
    q = torch.rand(1, 2, 1, 4)
    arguments = dict(q=q, k=q, v=q, g=-q) | ({} if name == "chunk_gla" else dict(beta=q[..., 0]))
    function = getattr(fla, name)
    assert function(**arguments, **{keyword: None}, chunk_size=16)[0].equal(function(**arguments)[0])
    with pytest.raises(NotImplementedError, match=f"{keyword} was given"):
        function(**arguments, **{keyword: True})


def test_a_bool_in_the_place_of_checkpoint_level_is_refused():
    q = torch.rand(1, 2, 1, 4)
    with pytest.raises(TypeError, match="Give state_v_first by name"):
        fla.chunk_gsa(q, q, q, q, -q, None, None, True, True)

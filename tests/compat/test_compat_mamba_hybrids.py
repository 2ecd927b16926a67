"""mamba-ssm's attention layers, its simple Mamba-2, its helpers, and boundaries that end early."""

import pickle

import pytest
import torch
from torch.nn import functional as F

from numba_rnn import ssd
from numba_rnn.compat import causal_conv1d, fla, mamba


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_attention_by_its_formula(interleaved):
    layer = mamba.MHA(8, 2, 1, 6, mlp_dim=1, causal=True, rotary_emb_dim=4, rotary_emb_interleaved=interleaved).double()
    x = torch.randn(1, 5, 8, dtype=torch.float64)
    q0, q1, k, v, up, gate = layer.in_proj(x)[0].split([6, 6, 6, 6, 128, 128], 1)
    turns = torch.exp(1j * torch.arange(5.0).double()[:, None] * torch.tensor([1, 0.01], dtype=torch.float64))
    first, second = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])

    def head(q):
        a, b = (torch.complex(each[:, first], each[:, second]) * turns for each in (q, k))
        scores = ((a @ b.conj().T).real + q[:, 4:] @ k[:, 4:].T) / 6**0.5
        return scores.masked_fill(torch.ones(5, 5).triu(1) > 0, -torch.inf).softmax(1) @ v

    torch.testing.assert_close(layer(x)[0], layer.out_proj(torch.cat([head(q0), head(q1), up * F.silu(gate)], 1)))


@pytest.mark.parametrize("cg", [False, True])
def test_a_hybrid_generates_what_it_predicts(device, cg):
    attention = dict(num_heads=4, num_heads_kv=2, causal=True, d_conv=3, rotary_emb_dim=2)
    config = mamba.MambaConfig(16, 16, 3, 40, dict(layer="Mamba2", headdim=8, d_state=4), [1], attention)
    model = mamba.MambaLMHeadModel(config, dict(initializer_range=0.5), device=device)
    found = mamba.decode(torch.randint(40, (2, 5), device=device), model, 11, cg=cg, output_scores=True)
    expected = model(found["sequences"]).logits[:, 4:-1]
    torch.testing.assert_close(torch.stack(found.scores, 1), expected, rtol=1e-3, atol=1e-3)


def test_the_simple_layer_learns_its_initial_state():
    layer = mamba.Mamba2Simple(8, 4, headdim=4, learnable_init_states=True)
    plain, x = mamba.Mamba2(8, 4, headdim=4), torch.randn(2, 6, 8)
    plain.load_state_dict(layer.state_dict(), strict=False)
    torch.testing.assert_close(layer(x), plain(x))
    torch.nn.init.normal_(layer.init_states)
    expected = torch.cat([layer(x[:, :2]), plain(x[:, 2:])], 1)
    found = layer(x, seq_idx=torch.tensor([0, 0, 1, 1, 1, 1]).expand(2, -1))
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), layer.init_states)) for y in (found, expected)))


def test_the_minimal_scan():
    (x, B, C), dt, A, start = torch.randn(3, 2, 8, 2, 4), torch.rand(2, 8, 2), -torch.rand(2), torch.randn(2, 2, 4, 4)
    found = mamba.ssd_minimal_discrete(x * dt[..., None], A * dt, B, C, 4, start[:, None])
    torch.testing.assert_close(found, ssd(x, dt, A, B, C, initial_state=start))


def test_boundaries_that_end_early(device):
    x = torch.randn(1, 7, 2, 4, device=device)
    x[:, 5:] = torch.nan
    layer, edges = mamba.Mamba2(8, 4, headdim=4, device=device), torch.tensor([0, 2, 5], device=device)
    A = -torch.ones(2, device=device)
    for run in (
        lambda x: mamba.mamba_chunk_scan_combined(x, x[..., 0].abs(), A, x, x, 4, cu_seqlens=edges),
        lambda x: layer(x.flatten(2), cu_seqlens=edges),
        lambda x: fla.chunk_gla(x, x, x, -x.abs(), cu_seqlens=edges)[0],
        lambda x: fla.chunk_gsa(x, x, x, x, -x.abs(), cu_seqlens=edges)[0],
    ):
        found = run(x)
        assert found.shape[1] == 7 and not found[:, 5:].any()
        torch.testing.assert_close(found[:, :5], run(x[:, :5]))


def test_the_convolution_s_packed_states():
    x, weight, start = torch.randn(2, 3, 6), torch.randn(3, 4), torch.randn(2, 3, 3)
    seq_idx = torch.tensor([0, 0, 0, 0, 1, 1]).expand(2, -1)
    found = causal_conv1d.causal_conv1d_fn(x, weight, None, seq_idx, start, True)
    head = causal_conv1d.causal_conv1d_ref(x[..., :4], weight, None, start)
    tail, last = causal_conv1d.causal_conv1d_ref(x[..., 4:], weight, return_final_states=True)
    torch.testing.assert_close(found, (torch.cat([head, tail], 2), last))
    states = causal_conv1d.causal_conv1d_varlen_states(x[0].T, torch.tensor([0, 4, 6]), 3)
    assert states.equal(torch.stack([x[0, :, 1:4], last[0]]))


def test_a_model_that_was_pickled_before_its_classes_moved():
    model, tokens = mamba.MambaLMHeadModel(mamba.MambaConfig(8, 0, 1, 16)), torch.randint(16, (1, 4))
    stored = pickle.dumps(model, protocol=2).replace(b"compat.mamba._", b"compat._mamba_")
    assert b"compat._mamba_modules" in stored and pickle.loads(stored)(tokens).logits.equal(model(tokens).logits)

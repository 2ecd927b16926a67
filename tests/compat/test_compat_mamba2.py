"""mamba-ssm's names for Mamba-2."""

from itertools import pairwise

import pytest
import torch
import transformers
from helpers import SSD, assert_close, to_torch

import numba_rnn as nr
from numba_rnn import nn
from numba_rnn._runtime import execute
from numba_rnn.compat import mamba

SEQ_IDX = [[0, 0, 0, 1, 1, 1, 1, 2, 2], [0] * 9]
SPANS = [(0, 0, 3), (0, 3, 7), (0, 7, 9), (1, 0, 9)]  # row, start, end


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def combined(given, **keywords):
    arrays = (given[name] for name in ("u", "delta", "A", "B", "C"))
    keywords |= dict(D=given["D"], z=given["z"], dt_bias=given["delta_bias"], dt_softplus=True)
    return mamba.mamba_chunk_scan_combined(*arrays, 256, **keywords)


def part_of(given, row, start, end):
    return given | {name: given[name][row : row + 1, start:end] for name in SSD.activations}


def test_seq_idx_keeps_sequences_apart_and_each_row_has_one_state(device):
    given = to_torch(SSD.arguments(2, 9, 4, 3, 2, 5, gated=True, initial_state=True), device)
    starts = given.pop("initial_state")
    seq_idx = torch.tensor(SEQ_IDX, device=device)
    y, final = combined(given, initial_states=starts, seq_idx=seq_idx, return_final_states=True)
    for row, start, end in SPANS:
        expected = nr.ssd(**part_of(given, row, start, end), initial_state=None if start else starts[row, None])
        assert_close(y[row, start:end], expected[0][0])
        if end == 9:
            assert_close(final[row], expected[1][0])
    assert_close(combined(given), nr.ssd(**given)[0])


def test_the_state_of_each_sequence(device):
    given, edges = to_torch(SSD.arguments(1, 9, 4, 3, 2, 5, gated=True), device), [0, 3, 7, 9]
    layout = dict(seq_idx=torch.tensor(SEQ_IDX[:1], device=device), cu_seqlens=torch.tensor(edges, device=device))
    _, final, each = combined(given, **layout, return_final_states=True, return_varlen_states=True)
    assert_close(each, torch.cat([nr.ssd(**part_of(given, 0, *span))[1] for span in pairwise(edges)]))
    assert final.equal(each[-1:])
    assert combined(given, return_final_states=True, state_dtype=torch.float16)[1].dtype == torch.float16
    with pytest.raises(ValueError, match="return_varlen_states is True, but cu_seqlens is None"):
        combined(given, return_varlen_states=True)


@pytest.mark.parametrize("options", [{}, dict(d_ssm=8, D_has_hdim=True), dict(rmsnorm=False)])
def test_the_layer_and_the_fused_function_with_seq_idx(device, options):
    native = nn.Mamba2(8, d_state=4, headdim=4, ngroups=2, **options, device=device)
    layer = mamba.Mamba2(8, d_state=4, headdim=4, ngroups=2, **options, device=device)
    layer.load_state_dict(native.state_dict())
    x, seq_idx = torch.randn(2, 9, 8, device=device), torch.tensor(SEQ_IDX, device=device)
    pieces = [native(x[row : row + 1, start:end]) for row, start, end in SPANS]
    expected = torch.cat([y for y, _ in pieces], 1).view(2, 9, 8)
    fused, final = mamba.mamba_split_conv1d_scan_combined(
        layer.in_proj(x), layer.conv1d.weight[:, 0], layer.conv1d.bias, layer.dt_bias, -layer.A_log.exp(),
        layer.D.view(-1, 4) if layer.D_has_hdim else layer.D, 256, seq_idx=seq_idx, return_final_states=True,
        rmsnorm_weight=layer.norm.weight if layer.rmsnorm else None, rmsnorm_eps=1e-5,
        outproj_weight=layer.out_proj.weight, headdim=4, ngroups=2, norm_before_gate=False,
    )  # fmt: skip
    flat = layer(x.flatten(0, 1), 9, seq_idx).view(2, 9, 8)
    found = dict(layer=layer(x, seq_idx=seq_idx), flat=flat, fused=fused)
    assert_close(found, dict.fromkeys(found, expected))
    assert_close(final, torch.cat([state[1] for _, state in pieces[2:]]))


@torch.no_grad()
def test_packed_prompts_fill_a_cache_with_a_row_for_each(device):
    layer = mamba.Mamba2(8, d_state=4, headdim=4, layer_idx=0, device=device)
    x, tokens = torch.randn(1, 9, 8, device=device), torch.randn(3, 1, 8, device=device)
    edges, cache = [0, 2, 7, 9], mamba.InferenceParams(10, 3)
    layer(x, cu_seqlens=torch.tensor(edges, device=device), inference_params=cache)
    cache.seqlen_offset = 5
    expected = [layer(torch.cat([x[:, a:b], tokens[i, None]], 1))[:, -1:] for i, (a, b) in enumerate(pairwise(edges))]
    assert_close(layer(tokens, inference_params=cache), torch.cat(expected))
    assert [state.shape for state in cache.key_value_memory_dict[0]] == [(3, 24, 4), (3, 4, 4, 4)]


@pytest.mark.parametrize("cg", [False, True])
def test_logits_and_greedy_text_are_those_of_transformers(device, cg):
    sizes = dict(vocab_size=48, hidden_size=16, num_hidden_layers=2, num_heads=4, head_dim=8, state_size=4, n_groups=1)
    config = transformers.Mamba2Config(**sizes, chunk_size=8, initializer_range=0.5, tie_word_embeddings=False)
    theirs = transformers.Mamba2ForCausalLM(config).to(device).eval()
    ssm_cfg = dict(layer="Mamba2", d_state=4, headdim=8)
    ours = mamba.MambaLMHeadModel(mamba.MambaConfig(16, 0, 2, 48, ssm_cfg, tie_embeddings=False), device=device)
    ours.load_state_dict({name.replace("embeddings", "embedding"): each for name, each in theirs.state_dict().items()})
    tokens = torch.randint(48, (2, 9), device=device)
    assert_close(ours(tokens).logits, theirs(tokens).logits)
    text = theirs.generate(tokens, attention_mask=torch.ones_like(tokens), max_length=20, eos_token_id=None)
    assert ours.generate(tokens, 20, cg=cg).equal(text) and len(text[:, 9:].unique()) > 3


@torch.no_grad()
def test_a_token_with_expanded_decays_takes_mamba_2_s_kernel(device, monkeypatch):
    given = to_torch(SSD.arguments(2, 1, 4, 3, 2, 5, gated=True, initial_state=True), device)
    expected, ops, run = nr.ssd(**given), [], execute.forward
    monkeypatch.setattr(
        execute, "forward", lambda call, *rest, **kw: ops.append(call.op.name) or run(call, *rest, **kw)
    )
    x, dt, B, C, z = (given[name][:, 0] for name in SSD.activations)
    D, bias = (given[name][:, None].expand(4, 3) for name in ("D", "delta_bias"))
    for A in given["A"][:, None, None].expand(4, 3, 5), given["A"][:, None, None].repeat(1, 3, 5):
        state = given["initial_state"].clone()
        y = mamba.selective_state_update(state, x, dt[..., None].expand(x.shape), A, B, C, D, z, bias, True)
        assert_close(dict(enumerate([y[:, None], state])), dict(enumerate(expected)))
    assert ops == ["ssd", "selective_scan"]

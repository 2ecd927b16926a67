"""`numba_rnn.steps` and what is built on them, against loops that follow each paper's own equations."""

import functools

import pytest
import torch
from helpers import KERNEL_BACKENDS, assert_close
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import numba_rnn as nr
from numba_rnn import nn, steps
from numba_rnn.compat import fla, mamba

BATCH, HEADS, KEYS, VALUES = 2, 2, 6, 5
EYE = torch.eye(KEYS, dtype=torch.float64)


def column(x):
    return x[..., None]


def row(x):
    return x[..., None, :]


def rwkv7(S, r, w, k, v, a, b):
    """The paper's state has its keys across."""
    S = (S.mT @ (torch.diag_embed(w.exp()) + column(a) @ row(b)) + column(v) @ row(k)).mT
    return (S.mT @ column(r))[..., 0], S


def gated_deltanet2(S, q, k, v, g, b, w):
    S = (EYE - column(k) @ row(b * k)) @ torch.diag_embed(g.exp()) @ S + column(k) @ row(w * v)
    return (S.mT @ column(q))[..., 0], S


def delta_product(S, q, k, v, beta, g):
    A, B = g.exp()[..., None, None] * EYE, 0 * S
    for key, value, rate in zip(k.unbind(1), v.unbind(1), beta[..., None, None].unbind(1), strict=True):
        reflection = EYE - rate * column(key) @ row(key)
        A, B = reflection @ A, reflection @ B + rate * column(key) @ row(value)
    S = A @ S + B
    return (row(q) @ S)[..., 0, :], S


def mlstm(state, q, k, v, i, f):
    """With no stabiliser, which changes no output."""
    C, n = (f.sigmoid()[..., None, None] * x + i.exp()[..., None, None] * column(k) @ row(y) for x, y in
            zip(state, (v, torch.ones_like(v[..., :1])), strict=True))  # fmt: skip
    return ((row(q) @ C) / (row(q) @ n).abs().clamp(min=1))[..., 0, :], (C, n)


def m2rnn(H, q, k, v, f, weight):
    H = torch.lerp(torch.tanh(torch.einsum("bhkv,hvw->bhkw", H, weight) + column(k) @ row(v)), H, f[..., None, None])
    return (H.mT @ column(q))[..., 0], H


def looped(step, state, *inputs):
    outputs = []
    for xs in zip(*(x.unbind(1) for x in inputs), strict=True):
        y, state = step(state, *xs)
        outputs.append(y)
    return torch.stack(outputs, 1), state


def inputs_of(name, time):
    torch.manual_seed(0)
    size = BATCH, time, HEADS
    q, k, other = F.normalize(torch.randn(3, *size, KEYS), dim=-1)
    v, g, gate = torch.randn(*size, VALUES), -torch.rand(*size, KEYS), torch.rand(*size, KEYS)
    writes = torch.stack([k, other], 2), torch.stack([v, v.flip(1)], 2), 2 * gate[..., :2].mT
    return dict(
        rwkv7=(q, g, k, v, -other, other * gate),
        gated_deltanet2=(q, k, v, g, 2 * gate, gate[..., 1:]),
        delta_product=(q, *writes, g[..., 0]),
        mlstm=(q, k, v, 3 * other[..., 0], 3 * other[..., 1]),
        m2rnn=(q, k, v, gate[..., 0]),
    )[name]


def with_gradients(y, leaves, state=()):
    loss = sum(x.sin().sum() for x in (y, *state))
    return {i: x.cpu() for i, x in enumerate([y, *state, *torch.autograd.grad(loss, leaves)])}


@pytest.mark.parametrize("backend", ["cpu", *KERNEL_BACKENDS])
@pytest.mark.parametrize("paper", [rwkv7, gated_deltanet2, delta_product, mlstm, m2rnn])
def test_a_step_follows_its_paper(paper, backend):
    arrays = *inputs_of(paper.__name__, 7), torch.randn(BATCH, HEADS, KEYS, VALUES), torch.randn(HEADS, VALUES, VALUES)

    def results(run, step, **placed):
        *inputs, h, weight = leaves = [x.to(**placed).requires_grad_() for x in arrays]
        step = functools.partial(step, weight=weight) if paper is m2rnn else step
        if paper is mlstm:
            y, _ = run(step, (h, h[..., :1]) if run is looped else (h, h[..., 0], 0 * h[..., 0, 0]), *inputs)
            return with_gradients(y, leaves[:-1])
        y, h = run(step, h, *inputs)
        return with_gradients(y, leaves if paper is m2rnn else leaves[:-1], [h])

    ours = functools.partial(nr.scan, backend=backend), getattr(steps, paper.__name__)
    found = results(*ours, device="cuda" if backend == "cuda" else "cpu", copy=True)
    assert_close(found, results(looped, paper, dtype=torch.float64))


@pytest.mark.gpu
@pytest.mark.parametrize("decay", [0.01, 30])
@pytest.mark.parametrize("name", ["rwkv7", "gated_deltanet2", "delta_product"])
def test_a_repeated_token_and_strong_decay_in_bfloat16(name, decay):
    inputs = [x[:, :1].expand(-1, 200, *x.shape[2:]).bfloat16().cuda() for x in inputs_of(name, 1)]
    gate = dict(rwkv7=1, gated_deltanet2=3, delta_product=4)[name]
    inputs[gate] = decay * inputs[gate].float()
    step, h = getattr(steps, name), torch.zeros(1, HEADS, KEYS, VALUES, device="cuda")
    exact = nr.scan(step, h.double(), *(x.double() for x in inputs), backend="loop")
    assert_close(*(dict(enumerate(each)) for each in (nr.scan(step, h, *inputs), exact)), operand="bfloat16")


@pytest.mark.parametrize(
    ("paper", "function"),
    [
        (rwkv7, fla.chunk_rwkv7),
        (gated_deltanet2, fla.fused_recurrent_gdn2),
        (delta_product, lambda q, *x, **keywords: fla.chunk_gated_delta_product(
            q, x[0].flatten(1, 2), x[1].flatten(1, 2), x[3], x[2].flatten(1, 2), 2, **keywords)),
    ],
)  # fmt: skip
def test_the_functions_of_fla(device, paper, function):
    inputs = inputs_of(paper.__name__, 5)
    y, h = looped(paper, torch.zeros(BATCH, HEADS, KEYS, VALUES).double(), *(x.double() for x in inputs))
    packed = [x.flatten(0, 1)[None].to(device) for x in inputs]
    o, state = function(*packed, scale=0.5, output_final_state=True, cu_seqlens=torch.tensor([0, 5, 10]))
    assert_close(dict(o=o.cpu(), h=state.cpu()), dict(o=0.5 * y.flatten(0, 1)[None], h=h))


def mamba3_by_the_paper(layer, u):
    """The trapezoid rule with its two writes, and complex numbers for the turns."""
    z, x, B, C, dt, A, trap, angles = layer.in_proj(u).split(layer._widths, 2)
    z, x = (each.unflatten(2, (layer.nheads, 1, -1)) for each in (z, x))
    x, z = (x * layer.mimo_x, z * layer.mimo_z) if layer.is_mimo else (x, z)
    dt = F.softplus(dt + layer.dt_bias)
    decay, share = (-F.softplus(A).clamp(min=layer.A_floor) * dt).exp(), trap.sigmoid()
    total = (torch.pi * angles.tanh()[:, :, None] * dt[..., None]).cumsum(1)[..., None, :]
    turns = torch.exp(1j * F.pad(total, (0, layer.d_state // 2 - total.shape[-1])))

    def turned(vectors, norm, bias):
        vectors = F.rms_norm(
            vectors.unflatten(2, (layer.mimo_rank, -1, layer.d_state)), norm.weight.shape, norm.weight, 1e-5
        )
        vectors = vectors.transpose(2, 3).repeat_interleave(layer.nheads // layer.num_bc_heads, 2) + bias
        return turns * torch.complex(
            *(vectors.chunk(2, -1) if layer.is_mimo else (vectors[..., ::2], vectors[..., 1::2]))
        )

    def step(state, q, k, v, decay, now, late):
        write = k.mT @ v.to(k.dtype)
        h = decay * (state[0] + late * state[1]) + now * write
        return (q.conj() @ h).real, (h, write)

    q, k = turned(C, layer.C_norm, layer.C_bias), turned(B, layer.B_norm, layer.B_bias)
    y, _ = looped(step, (0, 0), q, k, x, *(each[..., None, None] for each in (decay, share * dt, (1 - share) * dt)))
    y = y + layer.D[:, None, None] * x
    if layer.is_outproj_norm:
        y = F.rms_norm(y, y.shape[-1:], eps=1e-5) * layer.norm.weight.view(layer.nheads, 1, -1)
    return layer.out_proj((y * F.silu(z) * (layer.mimo_o if layer.is_mimo else 1)).sum(3).flatten(2))


@pytest.mark.parametrize(
    "options", [dict(ngroups=2), dict(is_mimo=True, mimo_rank=2, is_outproj_norm=True)], ids=["siso", "mimo"]
)
def test_mamba3_follows_its_paper_and_decodes(device, options):
    torch.manual_seed(0)
    layer = mamba.Mamba3(6, 16, headdim=3, layer_idx=0, **options, device=device, dtype=torch.float64)
    for parameter in layer.parameters():
        parameter.data.normal_(0.3, 0.3)
    u = torch.randn(2, 6, 6, device=device, dtype=torch.float64, requires_grad=True)
    leaves, expected = [u, *layer.parameters()], mamba3_by_the_paper(layer, u)
    torch.testing.assert_close(with_gradients(layer(u), leaves), with_gradients(expected, leaves))
    cache = mamba.InferenceParams(6, 2)
    with torch.no_grad():
        head = layer(u[:, :3], inference_params=cache)
        cache.seqlen_offset = 3
        torch.testing.assert_close(torch.cat([head, layer(u[:, 3:], inference_params=cache)], 1), expected)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("rwkv7", "erase keys of its own, with a decay for each key. It runs in chunks, as 2 sub-steps"),
        ("gated_deltanet2", "erase keys of its own, with a decay for each key. It runs in chunks."),
        ("delta_product", "the delta rule, with a decay for each head. It runs in chunks, as 2 sub-steps"),
    ],
)
def test_the_kernels_that_a_step_gets(name, phrase):
    h = torch.zeros(1, HEADS, KEYS, VALUES)
    assert phrase in nr.explain(getattr(steps, name), h, *inputs_of(name, 3), backend="emulator")


def test_mamba3_has_the_state_dict_of_mamba_ssm():
    layer = nn.Mamba3(32, 16, headdim=8, is_mimo=True, is_outproj_norm=True)
    assert {name: tuple(x.shape) for name, x in layer.state_dict().items()} == {
        **dict.fromkeys(("dt_bias", "D"), (8,)),
        **dict.fromkeys(("B_bias", "C_bias"), (8, 4, 16)),
        **dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), (8, 4, 8)),
        **dict.fromkeys(("B_norm.weight", "C_norm.weight"), (16,)),
        "in_proj.weight": (2 * 64 + 2 * 64 + 3 * 8 + 4, 32),
        "norm.weight": (64,),
        "out_proj.weight": (32, 64),
    }


def test_the_siso_function_continues_from_its_states(device):
    torch.manual_seed(0)
    draw = functools.partial(torch.randn, device=device, dtype=torch.float64)
    Q, K, V, angles, gates = draw(2, 6, 1, 8), draw(2, 6, 1, 8), draw(2, 6, 2, 3), draw(2, 6, 2, 2), draw(3, 2, 2, 6)
    biases = draw(2, 2, 8)

    def run(part, states=None):
        ADT, DT, trap = gates[..., part]
        arrays = Q[:, part], K[:, part], V[:, part], -ADT.abs(), DT.abs(), trap, *biases, angles[:, part]
        return mamba.mamba3_siso_combined(*arrays, Input_States=states, return_final_states=True)

    (whole, *final), (head, *states) = run(slice(6)), run(slice(2))
    tail, *states = run(slice(2, 6), states)
    torch.testing.assert_close((torch.cat([head, tail], 1), states), (whole, final))
    assert [x.shape[1:] for x in tree_leaves(final)] == [(2, 2), (2, 3, 8), (2, 8), (2, 3)]


def test_a_normaliser_is_one_more_column_of_its_matrix():
    h = torch.zeros(1, HEADS, KEYS, VALUES)
    answer = nr.explain(steps.mlstm, (h, h[..., 0], h[..., 0, 0]), *inputs_of("mlstm", 3), backend="emulator")
    assert f"({HEADS} x {KEYS} x {VALUES + 1}) follow, as one matrix, linear attention" in answer

"""`scan` equals the loop that defines it, for the loop bodies that people write and for random ones."""

import itertools

import pytest
import torch
from helpers import assert_close
from scan_bodies import BODIES, LAYOUTS, TIME, Arrays, on_a_matrix, random_body
from torch.nn import functional as F
from torch.utils._pytree import tree_map

import numba_rnn as nr
from numba_rnn._ops.scan.cuda import weights
from numba_rnn.steps import outer, read

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        *(("reference", layout) for layout in LAYOUTS),
        ("emulator", "padded"),
        ("emulator", "packed"),
        *(pytest.param("cuda", layout, marks=pytest.mark.gpu) for layout in ("dense", "padded", "packed_in_reverse")),
    ],
)
def test_a_body_equals_its_loop(name, backend, layout):
    new = Arrays(backend, layout)
    new.check(*BODIES[name][0](new), backend=backend)


@pytest.mark.parametrize(
    "name", ["lstm_with_resets", "layer_norm_gru", "kalman_filter", "mamba2", "fast_weights_with_momentum"]
)
def test_on_the_cpu(name):
    for layout in LAYOUTS:
        new = Arrays("cpu", layout)
        new.check(*BODIES[name][0](new), backend="cpu")


@pytest.mark.parametrize("name", BODIES)
def test_explain_names_the_algorithm(name):
    make, phrase = BODIES[name]
    assert phrase in nr.explain(*make(Arrays("cpu", dtype=torch.float32)), backend="emulator")


@pytest.mark.parametrize("backend", ["emulator", CUDA])
@pytest.mark.parametrize("name", ["delta_rule_as_a_transition", "layer_norm_gru", "lstm_with_resets", "mamba2"])
def test_one_token(backend, name):
    new = Arrays(backend, time=1)
    new.check(*BODIES[name][0](new), backend=backend)


@pytest.mark.parametrize("backend", ["emulator", CUDA])
def test_a_matrix_is_made_again_from_its_checkpoints(backend):
    new = Arrays(backend, time=67)
    new.layout = dict(lengths=[67, 32, 33])

    def step(h, k, v):
        h = torch.tanh(h + outer(k, v))
        return read(k, h), h

    new.check(step, new.state(3, 4), new.steps(3), new.steps(4), backend=backend)


@pytest.mark.parametrize("backend", ["emulator", CUDA])
def test_erases_that_read_one_matrix_after_its_decay(backend):
    new = Arrays(backend, dtype=torch.float32)

    def step(h, q, k, v, g, a, b):
        h = g.sigmoid()[..., None] * h
        h = a.sigmoid()[..., None] * h - 0.1 * outer(k, read(a, h)) - 0.1 * outer(b, read(q, h)) + outer(k, v)
        return read(q, h), h

    body = on_a_matrix(new, step, (5,), (5,), (5,))
    assert "Algorithm: chunked" in nr.explain(*body, backend=backend)
    new.check(*body, backend=backend, tolerance=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "emulator", CUDA])
@pytest.mark.parametrize("layout", ["padded", "packed_in_reverse"])
def test_a_linear_step_in_parallel(backend, layout):
    new = Arrays(backend, layout)

    def step(h, x, gate, done):
        new_h = torch.where(done[:, None], 0, h) * gate.sigmoid() + x
        return new_h * h, new_h

    new.check(step, new.state(3), new.steps(3), new.steps(1), new.mask(), backend=backend, algorithm="parallel")


@pytest.mark.parametrize("backend", ["emulator", CUDA])
@pytest.mark.parametrize(
    ("operand", "members", "in_registers"), [("bfloat16", 3, 9), ("float16", 1, 0), ("tf32", 2, 1), ("float32", 3, 0)]
)
def test_a_weight_stays_on_the_chip(backend, operand, members, in_registers, monkeypatch, request):
    monkeypatch.setattr(weights, "placements", lambda *given, placements=weights.placements: (
        each for each in placements(*given) if each[0].members == members
    ))  # fmt: skip
    monkeypatch.setattr(weights, "REGISTER_TILES", in_registers)
    if operand == "tf32":
        request.getfixturevalue("tf32")
    new = Arrays(backend, dtype=getattr(torch, operand, torch.float32), time=3)
    weight, start, x = new.weight(45, 90, scale=0.1), new.state(45), new.steps(90)

    def results(weight, start, x, backend):
        def step(h, x):
            h = F.glu(F.layer_norm(x + h @ weight, (90,)))
            return h, h

        y, _ = nr.scan(step, start, x, backend=backend)
        return dict(enumerate([y, *torch.autograd.grad(y, (weight, start, x), x.detach()[..., :45].to(y.dtype))]))

    exact = results(*tree_map(lambda each: each.double(), (weight, start, x)), "loop")
    assert_close(results(weight, start, x, backend), exact, operand=operand)


@pytest.mark.parametrize("backend", ["emulator", CUDA])
def test_several_strips_of_a_weight_are_multiplied_together(backend, monkeypatch):
    monkeypatch.setattr(weights, "MOST_MEMBERS", 1)
    new = Arrays(backend, dtype=torch.bfloat16, time=2)
    weight, start, x = new.weight(8, 760).detach(), new.state(8).detach(), new.steps(8).detach()

    def outputs(weight, start, x, backend):
        def step(h, x):
            wide = h @ weight
            return wide, x + wide.mean(1, keepdim=True)

        return dict(y=nr.scan(step, start[:1], x[:1], backend=backend)[0])

    exact = outputs(weight.double(), start.double(), x.double(), "loop")
    assert_close(outputs(weight, start, x, backend), exact, operand="bfloat16")


IN_MEMORY = dict(
    sliced=lambda x: torch.cat([x, x], -1)[..., 1::2],
    time_last=lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    heads_first=lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    repeated=lambda x: x[:, :, :1].expand(x.shape),
)


def normalised_step(h, x):
    h = torch.tanh(h + x).softmax(-1)
    return h * x, h


@pytest.mark.parametrize("backend", ["emulator", CUDA])
@pytest.mark.parametrize("order", IN_MEMORY)
def test_an_input_may_lie_in_any_order(backend, order):
    new = Arrays(backend)
    start, x = new.state(3, 4), IN_MEMORY[order](new.steps(3, 4)).detach().requires_grad_()
    new.leaves = [start, x]
    new.check(normalised_step, start, x, backend=backend)


@pytest.mark.parametrize("order", IN_MEMORY)
def test_no_stride_that_follows_the_length_is_built_into_a_kernel(launches, order):
    def variants(batch, time):
        def run(backend):
            nr.scan(
                normalised_step, torch.zeros(1, 3, 4), IN_MEMORY[order](torch.ones(batch, time, 3, 4)), backend=backend
            )

        return [variant for _, variant, *_ in launches({}, backward=False, op=run)]

    assert variants(2, 5) == variants(3, 9) != []


def test_a_cell_s_bias_is_added_in_its_loop(launches):
    cell, x = torch.nn.GRUCell(3, 4), torch.ones(2, 7, 3)

    def run(backend):
        nr.scan(lambda h, x: (cell(x, h),) * 2, torch.zeros(2, 4), x, backend=backend)

    seen = launches({}, backward=False, op=run)
    mapped = [each.size for factory, *_, given in seen if factory.__name__ == "general_kernel" for each in given[4:]]
    assert 0 < max(mapped) < 2 * 7 * 12  # which is the size of all steps' gates


def test_sequences_of_any_lengths_share_a_weight_on_a_cpu():
    new = Arrays("cpu")
    into, back = new.weight(37, 90, scale=0.1), new.weight(45, 47, scale=0.1)

    def step(h, x):
        h = (F.glu(F.layer_norm(x + h @ into, (90,))) @ back)[:, 10:].tanh()
        return h, h

    start, rows, row = new.weight(11, 37), new.weight(11, 6, 90), new.weight(1, 22, 90)
    lengths = [3, 0, 6, 1, 0, 6, 0, 2, 0, 4, 0]
    ends = [0, *itertools.accumulate(lengths)]
    for x, new.layout in (rows, {}), (rows, dict(lengths=lengths, reverse=True)), (row, dict(cu_seqlens=ends)):
        new.check(step, start, x, backend="cpu")


@pytest.mark.parametrize("batch", [16, 37])
def test_narrow_sequences_run_side_by_side_on_a_cpu(batch):
    torch.manual_seed(0)
    shapes = (3, 2), (batch, 2, 3), (batch, 5, 3), (1, 5, 1)
    given = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def step(h, x, gate):
        h = (h.mT.flip(1) * given[0]).mT.tanh() + (x * gate).softmax(1)[:, None] * h.amax((1, 2), keepdim=True)
        return h.cumsum(2), h

    def results(backend):
        y, h = nr.scan(step, *given[1:], reverse=True, backend=backend)
        return y, h, torch.autograd.grad(y.sin().sum() + h.square().sum(), given)

    torch.testing.assert_close(results("cpu"), results("loop"))


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        *(("reference", seed) for seed in range(20)),
        *(("emulator", seed) for seed in range(12)),
        *(("cpu", seed) for seed in range(2)),
        *(pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(6)),
    ],
)
def test_a_random_body_equals_its_loop(backend, seed):
    new = Arrays(backend, list(LAYOUTS)[seed % 4], time=TIME)
    new.check(*random_body(seed, new), backend=backend, tolerance=1e-7)

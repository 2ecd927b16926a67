"""Cells on each back end against the reference, on both sides of each choice of kernel."""

import dataclasses
import functools
import pickle
import weakref

import numpy as np
import pytest
import torch
from helpers import (
    KERNEL_BACKENDS,
    LSTM,
    SRU,
    assert_close,
    assert_passes,
    every_backend,
    every_function,
    for_entries,
    run_python,
    same_bits,
    to_torch,
    training_step,
)

import numba_rnn as nr
from numba_rnn._algorithms.persistent import cluster_plan, cpu_weight_gradient, loop, narrow, stepwise
from numba_rnn._bench.accuracy import compare, mapped, results
from numba_rnn._bench.cells import entry_for
from numba_rnn._steps.units import Counts

GRU = entry_for(nr.cells.gru, Counts(1, 3, 3, 1))
SLSTM = entry_for(nr.cells.slstm, Counts(4, 4, 4, 0))
LIF = entry_for(nr.cells.lif, Counts(2, 1, 1, 2))
CASES = {
    "one-unit": ((9, 3, 1), dict(initial_state=True)),
    "padded-heads": ((3, 3, 18), dict(heads=2, initial_state=True, lengths=[3, 0, 2], reverse=True)),
    "packed-small-heads": ((1, 6, 15), dict(heads=3, cu_seqlens=[0, 1, 1, 6], initial_state=True)),
}


@every_backend
@pytest.mark.parametrize(("entry", "dtype"), [(LSTM, "bfloat16"), (GRU, "float32")], ids=["lstm", "gru"])
@pytest.mark.parametrize(("shape", "options"), CASES.values(), ids=CASES)
def test_matches_the_reference(backend, entry, dtype, shape, options):
    assert_passes(compare(entry, entry.arguments(*shape, dtype=dtype, **options), backend))


@every_backend
@for_entries(SLSTM, LIF)
def test_the_other_shipped_cells(backend, entry):
    assert_passes(compare(entry, entry.arguments(2, 4, 7, dtype="float64", initial_state=True), backend))


@every_backend
@pytest.mark.parametrize(("time", "hidden"), [(1, 1), (7, 31), (8, 33), (16, 128), (17, 129), (35, 520)])
def test_a_cell_with_no_weight(backend, time, hidden):
    arguments = SRU.arguments(2, time, hidden, dtype="float16", initial_state=True, lengths=[time, time // 2])
    assert_passes(compare(SRU, arguments, backend))


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function(backend, dtype):
    entry = entry_for(every_function, Counts(1, 2, 0, 0))
    assert_passes(compare(entry, entry.arguments(2, 5, 40, dtype=dtype), backend))


@every_backend
@pytest.mark.parametrize("types", [("float16", "float32"), ("float32", "bfloat16"), ("float16", "float64")])
def test_mixed_types_and_any_strides(backend, types):
    first, rest = (LSTM.arguments(2, 3, 6, dtype=dtype, initial_state=True) for dtype in types)
    arguments = mapped(np.asfortranarray, rest | dict(x=first["x"], initial_state=(None, rest["initial_state"][1])))
    found, _ = results(LSTM, arguments, backend)
    assert [found[name].dtype.name for name in ("output", "d_x", "d_weight")] == [types[0], *types]
    zeros = np.zeros_like(arguments["initial_state"][1])
    assert_passes(compare(LSTM, arguments | dict(initial_state=(zeros, arguments["initial_state"][1])), backend))


@pytest.mark.parametrize("backend", ["reference", "cpu", *KERNEL_BACKENDS])
@pytest.mark.parametrize("shape", [(0, 2, 2), (2, 0, 2), (2, 2, 0), (1, 1, 2)])
@for_entries(GRU, SRU)
def test_empty_axes(backend, shape, entry):
    assert_passes(compare(entry, entry.arguments(*shape, initial_state=True), backend))


@every_backend
def test_a_cell_with_no_inputs_and_a_state_that_it_only_moves(backend):
    entry = entry_for(
        nr.recurrence(states=3)(lambda state, x, r, p: (state[1] + r[0], state[0], 1)), Counts(3, 0, 1, 0)
    )
    assert_passes(compare(entry, entry.arguments(2, 3, 5, initial_state=True), backend))


@every_backend
def test_units_that_do_not_exist_leak_no_nan(backend):
    cell = nr.recurrence()(lambda state, x, r, p: (nr.math.tanh(x[0] + r[0] * p[0]) / p[0],))
    entry = entry_for(cell, Counts(1, 1, 1, 1))
    assert_passes(compare(entry, entry.arguments(2, 3, 5, dtype="float16", lengths=[3, 1]), backend))


@for_entries(LSTM, GRU)
def test_the_cpu_shares_out_the_weight_gradient_by_gate_head_and_steps(entry, monkeypatch):
    monkeypatch.setattr(cpu_weight_gradient, "SHARE_STEPS", 8)
    arguments = entry.arguments(3, 9, 10, heads=2, initial_state=True, lengths=[4, 9, 7])
    assert_passes(compare(entry, arguments, "cpu"))


CLUSTER_CASES = {  # the cell and its sizes; then the members, the rows, the registers, and the multiprocessors
    "pair-with-jobs-in-turn": (LSTM, (5, 2, 16), dict(dtype="bfloat16", lengths=[2, 0, 1, 2, 2]), (2, 2, 184, 2)),
    "three-with-sixteen-rows": (GRU, (11, 2, 21), dict(dtype="float16", reverse=True), (4, 16, 184, 3)),
    "tiles-in-shared-memory": (GRU, (3, 2, 80), dict(dtype="bfloat16", heads=2), (2, 4, 0, 4)),
    "several-cells-a-thread": (LSTM, (9, 1, 40), dict(dtype="float16"), (1, 16, 184, 1)),
    "tf32": (LSTM, (2, 2, 20), dict(dtype="float32"), (2, 8, 184, 2)),
}


@pytest.mark.parametrize(("entry", "shape", "options", "plan"), CLUSTER_CASES.values(), ids=CLUSTER_CASES)
def test_clusters_in_the_emulator(monkeypatch, card, persistent, entry, shape, options, plan):
    members, rows, registers, multiprocessors = plan
    for name, value in dict(SIZES=(members,), ROWS=(rows,), REGISTERS=registers).items():
        monkeypatch.setattr(cluster_plan, name, value)
    monkeypatch.setattr(loop.block_group_plan, "plans", lambda *_: [])
    card(capability=(9, 0), multiprocessors=multiprocessors, tf32=True)
    arguments = entry.arguments(*shape, initial_state=True, **options)
    found, _ = results(entry, arguments, "emulator")
    expected, _ = results(entry, arguments, "reference")
    assert_close(found, mapped(np.float64, expected), operand=options["dtype"].replace("float32", "tf32"))


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
@pytest.mark.parametrize("algorithm", [narrow, stepwise], ids=["narrow", "stepwise"])
@pytest.mark.parametrize(
    ("entry", "shape", "options"),
    [
        (LSTM, (3, 6, 16), dict(dtype="bfloat16", heads=2, lengths=[6, 0, 4], reverse=True)),
        (GRU, (2, 4, 35), dict(dtype="float32")),
    ],
    ids=["lstm", "gru"],
)
def test_the_algorithms_for_the_smallest_and_largest_cells(monkeypatch, backend, algorithm, entry, shape, options):
    monkeypatch.setattr(narrow, "suits", lambda *_: algorithm is narrow)
    monkeypatch.setattr(stepwise, "cost", lambda *_: 0)
    assert_passes(compare(entry, entry.arguments(*shape, initial_state=True, **options), backend))


@pytest.mark.parametrize("multiprocessors", [1, 3])
def test_block_groups_in_the_emulator(card, no_clusters, multiprocessors):
    card(multiprocessors=multiprocessors)
    assert_passes(compare(GRU, GRU.arguments(9, 2, 42, dtype="float16", heads=2, initial_state=True), "emulator"))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "seqs", "heads", "size"),
    [
        ("bfloat16", 300, 1, 128),
        ("bfloat16", 33, 1, 264),
        ("float16", 70, 3, 512),
        ("bfloat16", 16, 1, 768),
        ("float16", 40, 1, 1030),
        ("bfloat16", 2, 1, 2200),
        ("float32", 37, 2, 130),
        ("float64", 20, 1, 330),
    ],
)
def test_large_sizes(backend, dtype, seqs, heads, size):
    if backend == "cpu" and seqs * heads * size**2 > 2**22:
        pytest.skip("the CPU has one kernel for all sizes")
    options = dict(dtype=dtype, heads=heads, initial_state=True, lengths=3 - np.arange(seqs) % 4)
    assert_passes(compare(GRU, GRU.arguments(seqs, 3, heads * size, **options), backend))


@for_entries(LSTM, GRU, SLSTM, SRU)
def test_the_reference_agrees_with_finite_differences(entry):
    arguments = to_torch(entry.arguments(2, 3, 4, dtype="float64", initial_state=True))
    state = arguments.pop("initial_state")

    def flattened(*arrays):
        named = dict(zip(arguments, arrays, strict=False), initial_state=arrays[len(arguments) :])
        y, final_state = entry.function(**named, lengths=[3, 2], backend="reference")
        return y, *final_state

    assert torch.autograd.gradcheck(flattened, (*arguments.values(), *state))


def test_slstm_is_its_plain_formula_and_outlasts_huge_gates():
    x, weight = SLSTM.arguments(1, 6, 3, dtype="float64").values()
    h = c = n = np.zeros(3)
    for x_t in x[0]:
        i, f, z, o = x_t + h @ weight[:, 0]
        c, n = (kept / (1 + np.exp(-f)) + np.exp(i) * new for kept, new in ((c, np.tanh(z)), (n, 1)))
        h = c / n / (1 + np.exp(-o))
    assert_close(nr.cells.slstm(x, weight)[0][0, -1], h, "float64")
    found, _ = results(SLSTM, dict(x=np.float32(100) * np.sign(x, dtype="float32"), weight=np.float32(weight)), "cpu")
    assert all(np.isfinite(value).all() for value in found.values())


def test_time_major_input_gives_time_major_output():
    x = torch.randn(5, 2, 2, 3).transpose(0, 1)
    assert SRU.function(x, None, torch.ones(1, 3))[0].transpose(0, 1).is_contiguous()


@pytest.mark.parametrize("compiled", [False, True])
def test_an_x_that_backward_does_not_read_is_not_kept(device, compiled):
    given = to_torch(LSTM.arguments(5, 2, 6), device)
    leaf, weight = given["x"], given["weight"]
    cell = torch.compile(nr.cells.lstm, fullgraph=True, backend="aot_eager") if compiled else nr.cells.lstm
    x = leaf.clone().transpose(0, 1)
    [expected] = torch.autograd.grad(nr.cells.lstm(x.cpu(), weight.cpu(), backend="reference")[0].sum(), leaf)

    for _ in range(3):  # the last call takes a GPU's fast path
        x = leaf.clone().transpose(0, 1)
        y, memory = cell(x, weight)[0], weakref.ref(x.untyped_storage())
        del x
        assert memory() is None
        [found] = torch.autograd.grad(y.sum(), leaf)
        torch.testing.assert_close(found, expected)
        assert found.is_contiguous()


def test_an_output_that_stands_in_for_x_is_freed_with_no_backward_pass():
    y = nr.cells.lstm(**to_torch(LSTM.arguments(2, 5, 6), "cpu"))[0]
    memory = weakref.ref(y.untyped_storage())
    del y
    assert memory() is None


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("cell", "counts"), [(nr.cells.gru, Counts(1, 3, 3, 1)), (nr.cells.lstm, Counts(2, 4, 4, 0))], ids=["gru", "lstm"]
)
def test_torch_compile_takes_a_cell_that_was_never_called(device, dynamic, cell, counts):
    entry = entry_for(nr.recurrence(states=counts.state)(cell.step), counts)
    compiled = torch.compile(entry.function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for time in (4, 7):
        arguments = to_torch(entry.arguments(2, time, 6, initial_state=True), device)
        found = training_step(dataclasses.replace(entry, function=compiled), arguments)
        assert same_bits(found, training_step(entry, arguments))


def test_a_cell_is_pickled_by_name_and_taken_by_vjp_in_a_partial():
    assert pickle.loads(pickle.dumps(nr.cells.lstm)) is nr.cells.lstm
    (y, (h,)), pullback = nr.vjp(functools.partial(SRU.function, parameters=np.zeros((1, 1))), np.ones((1, 1, 2, 1)))
    assert pullback(None, (np.ones_like(h),))["x"].any()
    with pytest.raises(TypeError, match="d_state is of type ndarray"):
        pullback(y, h)


@pytest.mark.slow
def test_a_cell_with_no_source_file_is_cached_on_disk_by_what_it_computes(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    code = """
import numba_rnn as nr, numpy as np
print(nr.recurrence()(lambda state, x, r, p: (state[0] * {} + x[0],))(np.ones((1, 2, 1, 1)))[0].ravel()[1])
"""
    found = []
    for factor in (2, 2, 3):
        result = run_python(code.format(factor))
        found.append((result.stdout, {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}))
    assert [text for text, _ in found] == ["3.0\n", "3.0\n", "4.0\n"]
    assert found[0][1] == found[1][1] and len(found[2][1]) == 2 * len(found[0][1]) > 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(x=np.ones((2, 3, 4))), ValueError, r"x has shape \(2, 3, 4\); expected \(batch, time, inputs, hidden\)"),
        (dict(x=None), TypeError, "x is None"),
        (dict(weight=np.ones((3, 4, 4))), ValueError, r"expected \(gates, heads, size, size\)"),
        (dict(weight=np.ones((3, 1, 2, 2))), ValueError, r"heads \* size = x's hidden = 4"),
        (dict(weight=[1.0]), TypeError, "weight is of type list"),
        (dict(parameters=np.ones((1, 5))), ValueError, r"parameters has shape \(1, 5\)"),
        (dict(initial_state=np.ones((2, 4))), TypeError, r"initial_state is of type ndarray; expected \(state\[0\]\)"),
        (dict(initial_state=(np.ones((1, 4)),)), ValueError, r"initial_state\[0\] has shape \(1, 4\)"),
        (dict(x=np.ones((2, 3, 3, 4), int)), TypeError, "x has type int64"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        GRU.function(**GRU.arguments(2, 3, 4) | change)


def test_too_many_gates_for_a_gpu():
    cell = nr.recurrence()(lambda state, x, r, p: (sum(r),))
    with pytest.raises(ValueError, match="weight has 13 gates; expected at most 12"):
        cell(np.ones((1, 1, 1, 2)), np.ones((13, 1, 2, 2)), backend="emulator")

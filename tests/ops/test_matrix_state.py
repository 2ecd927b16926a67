"""Mamba-2's scan, gated linear attention and the gated delta rule against their references."""

import itertools

import numpy as np
import pytest
from helpers import (
    CARDS,
    DELTA,
    GLA,
    SIZES,
    SSD,
    assert_close,
    assert_passes,
    for_entries,
    to_backend,
    to_host,
    to_torch,
    training_step,
)

import numba_rnn as nr
from numba_rnn._algorithms.chunked import backward_pass, rounds, transitions
from numba_rnn._algorithms.chunked.fused import ending
from numba_rnn._algorithms.chunked.prepared import MOST_MULTIPROCESSORS
from numba_rnn._algorithms.chunked.problem import MOST_KEYS, MOST_VALUES
from numba_rnn._bench.accuracy import compare, results
from numba_rnn._core.sequences import Sequences
from numba_rnn._runtime import caches

three_ops = for_entries(SSD, GLA, DELTA)
HOPPER = dict(capability=(9, 0), shared_bytes=CARDS[9, 0][1])
HALF = dict(dtype="bfloat16", initial_state=True)


def cases(*rows):
    """Each row runs on the CPU and in both forms on a GPU. Its last entry names the forms that the emulator runs."""
    ways = [("cpu", "auto"), ("cuda", "recurrent"), ("cuda", "chunked")]
    return pytest.mark.parametrize(
        ("entry", "shape", "options", "backend", "algorithm"),
        [
            pytest.param(
                entry, shape, options, backend, algorithm,
                id=f"{i}-{entry.name}-{backend}-{algorithm}", marks=[pytest.mark.gpu] * (backend == "cuda"),
            )
            for i, (entry, shape, options, emulated) in enumerate(rows)
            for backend, algorithm in ways + [("emulator", form) for form in emulated.split()]
            if algorithm != "chunked" or options.get("dtype") != "float64"
        ],
    )  # fmt: skip


def agrees(entry, arguments, backend, algorithm):
    assert_passes(compare(entry, arguments, backend, algorithm=algorithm))


@cases(
    (SSD, (1, 65, 2, 8, 1, 8), dict(gated=True, wide_D=True, delta_limit=(0.004, 0.05)), "recurrent chunked"),
    (SSD, (2, 65, 32, 8, 1, 8), dict(HALF, gated=True), ""),
    (SSD, (2, 63, 4, 65, 2, 67), dict(initial_state=True, lengths=[63, 9], reverse=True), ""),
    (SSD, (1, 9, 1, 67, 1, 5), {}, "recurrent chunked"),
    (SSD, (1, 200, 6, 64, 1, 128), dict(HALF, cu_seqlens=[0, 1, 1, 65, 129, 200]), ""),
    (SSD, (2, 5, 2, 3, 2, 17), dict(dtype="float64", gated=True), "recurrent"),
    (GLA, (1, 70, 1, 8), dict(HALF, cu_seqlens=[0, 3, 3, 70], reverse=True), "chunked"),
    (GLA, (1, 9, 1, 65), dict(dtype="float16", values=3, group=2, gate="head"), "recurrent chunked"),
    (GLA, (2, 129, 2, 128), dict(HALF, lengths=[128, 64]), ""),
    (GLA, (2, 64, 1, 33), dict(dtype="float16", gate=None, values=130), ""),
    (DELTA, (1, 65, 1, 8), dict(HALF, gate="key", reverse=True), "chunked"),
    (DELTA, (1, 9, 1, 72), dict(HALF, values=8), "recurrent chunked"),
    (DELTA, (1, 9, 1, 72), dict(gate="key", values=8), "chunked"),
    (DELTA, (2, 129, 2, 136), dict(HALF, gate="key", lengths=[129, 64]), ""),
    (DELTA, (1, 9, 1, 5), dict(group=2, gate=None, normalize_qk=False), "recurrent chunked"),
    (DELTA, (1, 200, 2, 128), dict(HALF, cu_seqlens=[0, 1, 1, 65, 129, 200]), ""),
    (DELTA, (3, 700, 2, 104), dict(HALF, group=2, lengths=[700, 0, 64], reverse=True, normalize_qk=False), ""),
    (DELTA, (1, 5000, 1, 128), dict(HALF, gate=None, cu_seqlens=[0, 3000, 3000, 3100, 5000]), ""),
    (DELTA, (2, 1100, 1, 72), dict(HALF, gate="key", values=136, reverse=True), ""),
    (DELTA, (1, 1100, 1, 40), dict(initial_state=True, gate=None), ""),
    (DELTA, (2, 129, 2, 128), dict(HALF, gate="key", group=2, lengths=[129, 64]), ""),
    (DELTA, (2, 5, 1, 17), dict(dtype="float64", gate="key", group=2), "recurrent"),
)
def test_agrees_with_the_reference(entry, shape, options, backend, algorithm):
    agrees(entry, entry.arguments(*shape, **options), backend, algorithm)


@pytest.mark.parametrize("time", [1, 31, 32, 33, 64, 97])
def test_the_edges_of_the_cpu_s_chunks(time):
    agrees(SSD, SSD.arguments(2, time, 4, 17, 2, 15, initial_state=True, reverse=time == 33), "cpu", "auto")


@cases(
    (GLA, (1, 70, 1, 256), dict(HALF, values=512), ""),
    (DELTA, (1, 70, 1, 256), dict(HALF, values=256), ""),
    (SSD, (1, 70, 1, 256, 1, MOST_KEYS), HALF, ""),
)
def test_wide_heads(entry, shape, options, backend, algorithm):
    agrees(entry, entry.arguments(*shape, **options), backend, algorithm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "shape", "options"),
    [
        (SSD, (1, 70, 2, 8, 1, 72), {}),
        (SSD, (1, 70, 1, 8, 1, 8), dict(dtype="float32")),
        (GLA, (1, 20, 1, 72), dict(values=8)),
        (DELTA, (1, 70, 1, 72), dict(values=8)),
        (DELTA, (1, 70, 1, 8), dict(gate="key")),
        (DELTA, (1, 200, 1, 72), {}),
        (DELTA, (1, 70, 1, 72), dict(group=2, cu_seqlens=[0, 3, 3, 70], reverse=True, normalize_qk=False)),
    ],
    ids=["ssd", "float32", "gla", "delta", "kimi", "fused", "fused-packed"],
)
def test_hopper_s_kernels_in_the_emulator(card, entry, shape, options):
    card(**HOPPER)
    agrees(entry, entry.arguments(*shape, **HALF | options), "emulator", "chunked")


@pytest.mark.slow
def test_tiles_are_loaded_one_at_a_time_where_a_step_does_not_fit():
    agrees(DELTA, DELTA.arguments(1, 9, 1, 130, values=2), "emulator", "chunked")


def test_tf32(device, tf32):
    arguments = DELTA.arguments(1, 20, 1, 8)
    backend = "cuda" if device == "cuda" else "emulator"
    found = training_step(DELTA, to_torch(arguments, device), backend=backend)
    expected = training_step(DELTA, to_torch(arguments), backend="reference")
    assert_close(dict(enumerate(each.cpu() for each in found)), dict(enumerate(expected)), operand="tf32")
    assert (found[0].cpu() - expected[0]).norm() > 1e-5 * expected[0].norm()


@cases(
    (SSD, (1, 70, 1, 8, 1, 8), {}, "chunked"),
    (GLA, (1, 70, 1, 8), {}, "chunked"),
    (GLA, (1, 70, 1, 8), dict(gate="head"), ""),
    (DELTA, (1, 70, 1, 8), {}, "chunked"),
    (DELTA, (1, 70, 1, 8), dict(gate="key"), ""),
)
def test_a_gentle_decay_after_harsh_ones(entry, shape, options, backend, algorithm):
    arguments = entry.arguments(*shape, initial_state=True, **options)
    logs = np.full(70, -0.001, np.float32)
    logs[3:23], logs[40:43], logs[66] = -100, 0, -100
    if entry is SSD:
        arguments |= dict(delta=-logs.reshape(1, 70, 1), A=-np.ones(1, np.float32), delta_softplus=False)
        del arguments["delta_bias"]
    else:
        arguments["g"].T[...] = logs[:, None]
    agrees(entry, arguments, backend, algorithm)


@cases(
    (GLA, (1, 70, 1, 72), dict(HALF, values=8), ""),
    (DELTA, (1, 20, 1, 72), dict(HALF, gate="key", values=8), "chunked"),
    (DELTA, (2, 300, 2, 128), dict(HALF, gate="key"), ""),
)
def test_harsh_gates_for_some_keys_beside_mild_ones(entry, shape, options, backend, algorithm):
    arguments = entry.arguments(*shape, **options)
    arguments["g"][:, :100, :, 3] *= 100
    agrees(entry, arguments, backend, algorithm)


@cases(
    (DELTA, (1, 70, 1, 8), dict(gate=None), "chunked"),
    (DELTA, (1, 300, 1, 8), dict(gate=None), ""),
)
@pytest.mark.parametrize("beta", [1, 1.9])
def test_one_key_throughout(entry, shape, options, backend, algorithm, beta):
    """A power series for the chunk's inverse would overflow. Only the last step's value is then remembered."""
    arguments = entry.arguments(*shape, **options)
    arguments["k"][...] = arguments["k"][:, :1]
    arguments["beta"][...] = beta
    for found in compare(entry, arguments, backend, algorithm=algorithm):
        assert found.passes, found


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("backend", "time", "size", "options"),
    [
        ("emulator", 70, 32, {}),
        ("emulator", 70, 32, dict(gate="key")),
        on_gpu(2000, 128, {}),
        on_gpu(500, 64, {}),
        on_gpu(500, 128, dict(gate="key")),
        on_gpu(500, 128, dict(dtype="float16")),
    ],
)
@pytest.mark.parametrize(
    ("repeated", "beta", "run", "gate"), [("qkv", 1.9, 9999, -0.03), ("qkv", 1.9, 8, -1e-3), ("k", 1, 24, -1e-3)]
)
def test_runs_of_one_token(backend, time, size, options, repeated, beta, run, gate):
    """A chunk's writes then cancel, and their roundings do not. Padding and whitespace are such runs."""
    arguments = DELTA.arguments(1, time, 1, size, **dict(dtype="bfloat16") | options)
    for name in repeated:
        arguments[name][...] = arguments[name][:, np.arange(time) // run * run]
    arguments["beta"][...], arguments["g"][...] = beta, gate
    found = {each.tensor: each for each in compare(DELTA, arguments, backend, algorithm="chunked")}
    assert_passes([found["output"], found["state"]])
    assert [found[name] for name in ("d_q", "d_k", "d_v") if not found[name].error <= 3 * found[name].limit] == []


@cases((SSD, (1, 70, 1, 8, 1, 8), {}, "chunked"), (GLA, (1, 70, 1, 8), {}, ""), (DELTA, (1, 70, 1, 8), {}, "chunked"))
def test_a_state_beyond_float16_s_range(entry, shape, options, backend, algorithm):
    arguments = entry.arguments(*shape, dtype="float16", initial_state=True)
    arguments["initial_state"] *= 1e5
    arguments["C" if entry is SSD else "q"] *= 2**-8
    arguments |= dict(scale=2**-8) if entry is DELTA else {}
    found, expected = (
        to_host(entry.function(**to_backend(arguments, name), backend=name, **chosen)[0])
        for name, chosen in ((backend, dict(algorithm=algorithm)), ("reference", {}))
    )
    assert np.isfinite(expected).all()
    assert_close(found, expected.astype(float), operand="float16")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("entry", "shape", "options"),
    [
        (SSD, (1, 200, 1, 8, 1, 8), {}),
        (GLA, (1, 130, 1, 8), dict(reverse=True)),
        (DELTA, (1, 210, 1, 8), dict(gate=None, cu_seqlens=[0, 5, 5, 210])),
        (DELTA, (1, 130, 1, 72), dict(gate=None, reverse=True)),
    ],
    ids=["ssd", "gla", "delta", "fused"],
)
def test_time_is_split_where_the_card_would_be_empty(monkeypatch, card, entry, shape, options, backend):
    card(**HOPPER, multiprocessors=8)
    monkeypatch.setattr(transitions, "FEWEST", 2)
    monkeypatch.setattr(transitions, "SHORTEST", 1)
    spans, span_of = [], transitions.span_of
    monkeypatch.setattr(transitions, "span_of", lambda *given: spans.append(span_of(*given)) or spans[-1])
    caches.clear()
    agrees(entry, entry.arguments(*shape, **HALF, **options), backend, "chunked")
    caches.clear()
    assert spans == [64] * 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_transition_s_walk_ends_once_it_is_zero(monkeypatch, card, backend):
    """Of the middle one of three segments. The groups must all stop at the same chunk, or some wait for ever."""
    card(**HOPPER)
    monkeypatch.setattr(transitions, "_segments_of_a_row", lambda *_: 3)
    monkeypatch.setattr(ending, "PERIOD", 1)
    caches.clear()
    arguments = DELTA.arguments(1, 19 * 64 + 3, 1, 72, **HALF)
    arguments["g"][...] /= 64
    arguments["g"][:, 7 * 64 : 7 * 64 + 2] = -100
    found, expected = (
        to_host(DELTA.function(**to_backend(arguments, each), backend=each)[1]) for each in (backend, "cpu")
    )
    caches.clear()
    assert_close(found, expected.astype(float), operand="bfloat16")


@pytest.mark.parametrize("multiprocessors", [1, 20, 108, 132, 144])
def test_what_forward_keeps_has_room_for_any_card_s_segments(multiprocessors):
    for batch, time, bands, seqs in itertools.product((1, 3), (1, 1024, 5000, 2**20), (1, 16, 64), (0, 1, 12)):
        sequences = Sequences(seqs or batch, time, seqs or None, None, False)
        rows = 1 if seqs else batch
        if span := transitions.span_of(multiprocessors, sequences, rows, bands):
            assert sequences.chunks(span) <= transitions.most_segments(MOST_MULTIPROCESSORS, sequences, rows, bands)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("entry", "shape", "options"),
    [(SSD, (1, 9, 3, 8, 1, 8), {}), (DELTA, (1, 9, 2, 8), {})],
    ids=["part-of-a-group", "whole-groups"],
)
def test_backward_takes_a_few_heads_at_a_time(monkeypatch, card, entry, shape, options, backend):
    card(**HOPPER)
    monkeypatch.setattr(rounds, "SMALL_BYTES", 400)
    monkeypatch.setattr(rounds, "STATES_BUDGET", 0)
    seen, each = [], backward_pass._chunks
    monkeypatch.setattr(backward_pass, "_chunks", lambda *given: seen.append(each(*given)))
    agrees(entry, entry.arguments(*shape, **HALF, **options), backend, "chunked")
    assert len(seen) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "shape", "options", "together"),
    [
        ("emulator", (1, 70, 1, 72), dict(group=3, normalize_qk=False), 3),
        pytest.param("cuda", (1, 700, 2, 128), dict(group=2, cu_seqlens=[0, 3, 3, 700]), 2, marks=pytest.mark.gpu),
        pytest.param("cuda", (2, 300, 1, 104), dict(group=8, normalize_qk=False), 4, marks=pytest.mark.gpu),
    ],
)
def test_a_block_adds_up_the_gradients_of_heads_that_share_keys(monkeypatch, card, backend, shape, options, together):
    card(**HOPPER)
    monkeypatch.setattr(rounds, "BLOCKS_A_MULTIPROCESSOR", 0)
    seen, each = [], backward_pass._chunks
    monkeypatch.setattr(backward_pass, "_chunks", lambda *given: seen.append(given[:2]) or each(*given))
    caches.clear()
    agrees(DELTA, DELTA.arguments(*shape, **HALF, **options), backend, "chunked")
    caches.clear()
    [(call, which)] = seen
    assert len(which.heads) == len(which.shares) * (together if call.device.capability == (9, 0) else 1)


@three_ops
@pytest.mark.parametrize("backend", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nothing_to_do(entry, backend):
    sizes = (2, 3, *SIZES[entry.name])
    for axis in (0, 1, 3, len(sizes) - 1):
        arguments = entry.arguments(*sizes[:axis], 0, *sizes[axis + 1 :], initial_state=True)
        assert_close(results(entry, arguments, backend)[0], results(entry, arguments, "reference")[0])


@pytest.mark.parametrize(
    ("capability", "time", "dtype", "chunked"),
    [((9, 0), 8, "float32", True), ((9, 0), 7, "float32", False), ((9, 0), 99, "float64", False),
     ((7, 5), 99, "float16", False), ((8, 6), 99, "float16", True)],
)  # fmt: skip
def test_the_choice_of_form(launches, capability, time, dtype, chunked):
    seen = launches(DELTA.arguments(2, time, 1, 8, dtype=dtype), capability, op=nr.gated_delta_rule)
    assert any(factory.__name__ == "walk_kernel" for factory, *_ in seen) == chunked


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_width_fits_the_card_s_shared_memory(launches, capability, dtype):
    for keys in (64, 128, 256, MOST_KEYS):
        assert launches(SSD.arguments(1, 9, 1, 8, 1, keys, dtype=dtype, gated=True), capability, op=nr.ssd)
        for entry, gate in ((GLA, "key"), (DELTA, "head"), (DELTA, "key")):
            arguments = entry.arguments(1, 9, 1, keys, dtype=dtype, values=8, gate=gate)
            assert launches(arguments, capability, op=entry.function)


@pytest.mark.parametrize(
    ("entry", "shape", "change", "message"),
    [
        (GLA, (1, 2, 1, MOST_KEYS + 1), {}, f"q .*{MOST_KEYS}"),
        (SSD, (1, 2, 1, MOST_VALUES + 1, 1, 2), {}, f"u .*{MOST_VALUES}"),
        (SSD, (1, 2, 3, 2, 2, 2), {}, "u .*3.* B .*2"),
        (SSD, (1, 2, 2, 2, 1, 2), dict(delta_limit=(1, 0)), "delta_limit is"),
        (SSD, (1, 2, 2, 2, 1, 2), dict(D=np.ones(3)), r"D has shape \(3,\)"),
        (GLA, (1, 2, 2, 4), dict(g=np.ones((1, 2, 2, 3))), "g has shape"),
        (DELTA, (1, 2, 2, 4), dict(beta=np.ones((1, 2, 2, 4))), "beta has shape"),
        (DELTA, (1, 2, 2, 4), dict(g=np.ones((1, 2, 2)), algorithm="chunked", backend="emulator"), "float64"),
    ],
)
def test_bad_argument(entry, shape, change, message):
    with pytest.raises(ValueError, match=message):
        entry.function(**entry.arguments(*shape) | change)

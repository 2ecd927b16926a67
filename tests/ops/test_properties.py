"""What holds for any input, on seeded random sizes."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import (
    CONV,
    CUMSUM,
    DELTA,
    EGRU,
    GLA,
    LINEAR,
    LOGCUMSUMEXP,
    LSTM,
    RNN,
    SCAN,
    SLOTS,
    SOFTMAX,
    SRU,
    SSD,
    assert_close,
    for_entries,
    to_backend,
    to_host,
)

import numba_rnn as nr
from numba_rnn._bench.accuracy import flat, mapped, random_like, results
from numba_rnn._cpu.threads import Threads

RECURRENCES = SCAN, RNN, SLOTS, EGRU, CONV, LSTM, SRU, SSD, GLA, DELTA
SLOW_TO_EMULATE = SLOTS, EGRU, LSTM, SSD, GLA, DELTA
seeds = pytest.mark.parametrize("seed", range(3))
every_recurrence = pytest.mark.parametrize(
    ("entry", "backend", "algorithm"),
    [
        pytest.param(
            entry,
            backend,
            algorithm,
            id=f"{entry.name}-{backend}-{algorithm}",
            marks=[pytest.mark.gpu] * (backend == "cuda"),
        )
        for entry in RECURRENCES
        for backend in ("cpu", "emulator", "cuda")
        for algorithm in (entry.algorithms if entry.algorithms and backend != "cpu" else [None])
    ],
)
TIMED = {"output", *(prefix + name for entry in RECURRENCES for name in entry.activations for prefix in ("", "d_"))}
PER_SEQUENCE = {"state", "initial_state", "d_initial_state"}


def random_case(entry, seed, backend="cpu", algorithm=None, batch=1, **layout):
    if backend == "emulator" and entry in SLOW_TO_EMULATE and seed:
        pytest.skip("one seed is as much as the emulator has time for")
    rng = np.random.default_rng(seed)
    time, channels = rng.integers(34, 70), rng.integers(2, 9)
    time = time // 4 if entry in (EGRU, LSTM) else time  # they have no tiles of time, and fewer cells mean no near ties
    if backend == "emulator" and entry in (SSD, GLA, DELTA):  # a step at a time is slow, and a chunk has 64 steps
        time = 66 + time % 8 if algorithm == "chunked" else time // 4
    layout = {name: make(rng, time) for name, make in layout.items()}
    sizes, options = {
        SCAN.name: ((channels, 4), dict(gated=True)),
        CONV.name: ((channels,), {}),
        LSTM.name: ((channels,), {}),
        SRU.name: ((channels,), {}),
        RNN.name: ((1, channels), {}),
        SLOTS.name: ((1, channels, 3), {}),
        SSD.name: ((1, channels, 1, 5), dict(gated=True)),
        GLA.name: ((1, channels), dict(values=3)),
        DELTA.name: ((1, channels), dict(values=3)),
        EGRU.name: ((3, channels), dict(masked=True)),
    }[entry.name]
    return rng, time, entry.arguments(batch, time, *sizes, seed=seed, initial_state=True, **options, **layout)


def differentiate(entry, arguments, backend, algorithm, **options):
    """The output and the state, and a pullback, all on the host."""
    options |= dict(algorithm=algorithm) if algorithm else {}
    result, pullback = nr.vjp(entry.function, **to_backend(arguments, backend), backend=backend, **options)

    def gradients(*cotangents):
        found = mapped(to_host, pullback(*to_backend(cotangents, backend)))
        return {f"d_{name}": value for name, value in found.items()}

    return dict(zip(("output", "state"), mapped(to_host, result), strict=True)), gradients


def with_cotangents(entry, arguments, backend, algorithm, **options):
    outputs, gradients = differentiate(entry, arguments, backend, algorithm, **options)
    rng = np.random.default_rng(1)
    cotangents = mapped(lambda output: random_like(output, rng), outputs).values()
    return outputs | gradients(*cotangents), cotangents


def during(positions, value):
    return mapped(lambda array: array[:, positions], value)


def of_sequence(i, value):
    return mapped(lambda array: array[i : i + 1], value)


def cut(arrays, positions):
    return {name: during(positions, value) if name in TIMED else value for name, value in arrays.items()}


def joined(parts):
    def join(name, values):
        if isinstance(values[0], tuple):
            return tuple(join(name, each) for each in zip(*values, strict=True))
        return np.concatenate(values, int(name in TIMED)) if name in TIMED | PER_SEQUENCE else sum(values)

    return {name: join(name, [part[name] for part in parts]) for name in parts[0]}


@every_recurrence
@seeds
def test_pieces_equal_the_whole(entry, seed, backend, algorithm):
    rng, time, arguments = random_case(entry, seed, backend, algorithm)
    whole, (d_y, d_state) = with_cotangents(entry, arguments, backend, algorithm)
    middle = rng.integers(1, time)
    head, head_gradients = differentiate(entry, cut(arguments, slice(middle)), backend, algorithm)
    rest = cut(arguments, slice(middle, None)) | dict(initial_state=head["state"])
    tail, tail_gradients = differentiate(entry, rest, backend, algorithm)
    tail |= tail_gradients(during(slice(middle, None), d_y), d_state)
    head |= head_gradients(during(slice(middle), d_y), tail["d_initial_state"])
    found = joined([head, tail]) | dict(state=tail["state"], d_initial_state=head["d_initial_state"])
    assert_close(flat(found), flat(whole))


@every_recurrence
@seeds
def test_packed_equals_separate(entry, seed, backend, algorithm):
    _, _, arguments = random_case(
        entry, seed, backend, algorithm, cu_seqlens=lambda rng, time: [0, *sorted(rng.integers(0, time, 2)), time]
    )
    packed, (d_y, d_state) = with_cotangents(entry, arguments, backend, algorithm)
    parts = []
    for i, (start, end) in enumerate(pairwise(arguments.pop("cu_seqlens"))):
        alone = cut(arguments, slice(start, end)) | dict(initial_state=of_sequence(i, arguments["initial_state"]))
        outputs, gradients = differentiate(entry, alone, backend, algorithm)
        parts.append(outputs | gradients(during(slice(start, end), d_y), of_sequence(i, d_state)))
    assert_close(flat(joined(parts)), flat(packed))


@every_recurrence
@seeds
def test_reversed_equals_flipped(entry, seed, backend, algorithm):
    _, _, arguments = random_case(entry, seed, backend, algorithm)
    backwards, (d_y, d_state) = with_cotangents(entry, arguments, backend, algorithm, reverse=True)
    flip = slice(None, None, -1)
    outputs, gradients = differentiate(entry, cut(arguments, flip), backend, algorithm)
    assert_close(flat(cut(outputs | gradients(during(flip, d_y), d_state), flip)), flat(backwards))


@every_recurrence
@pytest.mark.parametrize("reverse", [False, True])
def test_padding_affects_nothing(entry, backend, algorithm, reverse):
    if backend == "emulator" and entry in SLOW_TO_EMULATE and not reverse:
        pytest.skip("the emulator takes the harder direction alone")
    _, time, arguments = random_case(
        entry, 0, backend, algorithm, batch=2, lengths=lambda rng, time: [time - 1, 7], reverse=lambda *_: reverse
    )
    padding = np.arange(time) >= arguments["lengths"][:, None]
    clean, (d_y, d_state) = with_cotangents(entry, arguments, backend, algorithm)
    for array in flat(dict(output=d_y) | {name: arguments[name] for name in entry.activations}).values():
        array[padding] = np.nan  # in a boolean mask, True
    dirty, gradients = differentiate(entry, arguments, backend, algorithm)
    for name, value in flat(dirty | gradients(d_y, d_state)).items():
        assert np.array_equal(value, flat(clean)[name]), name
        assert name.partition(".")[0] not in TIMED or not value[padding].any(), name


@for_entries(*RECURRENCES)
def test_on_the_cpu_nan_stays_in_its_own_sequence(entry):
    """A thread keeps its scratch from one sequence to the next."""
    _, _, arguments = random_case(entry, 0, batch=3)
    clean, (d_y, d_state) = with_cotangents(entry, arguments, "cpu", None)
    for array in flat(dict(output=d_y) | {name: arguments[name] for name in entry.activations}).values():
        array[1] = np.nan
    dirty, gradients = differentiate(entry, arguments, "cpu", None)
    for name, value in flat(dirty | gradients(d_y, d_state)).items():
        if name.partition(".")[0] in TIMED | PER_SEQUENCE:
            assert np.array_equal(value[::2], flat(clean)[name][::2]), name


@pytest.mark.parametrize("backend", ["reference", "cpu", "emulator"])
@for_entries(*RECURRENCES)
def test_inputs_are_never_written(entry, backend):
    _, _, arguments = random_case(entry, 0)
    arguments = cut(arguments, slice(5))
    expected, _ = results(entry, arguments, backend)
    mapped(lambda array: array.setflags(write=False), arguments)
    assert_close(results(entry, arguments, backend)[0], expected)


@pytest.mark.parametrize(
    ("entry", "shape", "options"),
    [
        (SCAN, (3, 200, 200, 16), dict(gated=True)),
        (RNN, (9, 300, 5, 40), {}),
        (SLOTS, (3, 200, 2, 40, 16), {}),
        (EGRU, (9, 50, 5, 400), {}),
        (LSTM, (17, 150, 140), {}),
        (SRU, (5, 100, 700), {}),
        (SSD, (3, 100, 4, 20, 2, 24), {}),
        (DELTA, (3, 100, 3, 40), {}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_cpu_results_do_not_depend_on_the_threads(monkeypatch, entry, shape, options):
    arguments, runs = entry.arguments(*shape, **options), []
    for count in (1, 2, 5):
        monkeypatch.setattr(Threads, "__init__", lambda self, _, count=count: setattr(self, "count", count))
        runs.append(results(entry, arguments, "cpu")[0])
    assert all(np.array_equal(run[name], runs[0][name]) for run in runs for name in run)


@for_entries(CUMSUM, LOGCUMSUMEXP, LINEAR, SOFTMAX)
def test_other_ops_read_only_and_repeat_on_any_number_of_threads(monkeypatch, entry):
    arguments, found = entry.arguments(3, 300, 530), []
    for name in entry.activations:
        arguments[name].flags.writeable = False
    for count in (1, 3):
        monkeypatch.setattr(Threads, "__init__", lambda self, _, count=count: setattr(self, "count", count))
        found.append(results(entry, arguments, "cpu")[0])
    assert all(np.array_equal(found[0][name], found[1][name]) for name in found[0])

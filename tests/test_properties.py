"""What holds for any input, on seeded random sizes."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import (
    CUMSUM,
    LINEAR,
    LOGCUMSUMEXP,
    RNN,
    SCAN,
    SOFTMAX,
    assert_close,
    for_entries,
    to_backend,
    to_host,
)

import numba_rnn as nr
from numba_rnn._cpu.threads import Threads
from numba_rnn._trials.accuracy import random_like, results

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
        for entry in (SCAN, RNN)
        for backend in ("cpu", "emulator", "cuda")
        for algorithm in (entry.algorithms if entry.algorithms and backend != "cpu" else [None])
    ],
)
TIMED = {"output", *(prefix + name for entry in (SCAN, RNN) for name in entry.activations for prefix in ("", "d_"))}
PER_SEQUENCE = {"state", "initial_state", "d_initial_state"}


def random_case(entry, seed, batch=1, **division):
    rng = np.random.default_rng(seed)
    time, channels = rng.integers(34, 70), rng.integers(2, 9)
    division = {name: make(rng, time) for name, make in division.items()}
    sizes, options = ((channels, 4), dict(gated=True)) if entry is SCAN else ((1, channels), {})
    return rng, time, entry.arguments(batch, time, *sizes, seed=seed, initial_state=True, **options, **division)


def forcing(algorithm):
    return dict(algorithm=algorithm) if algorithm else {}


def differentiate(entry, arguments, backend, algorithm):
    """The outputs by name, and a pullback, both on the host."""
    outputs, pullback = nr.vjp(entry.function, **to_backend(arguments, backend), backend=backend, **forcing(algorithm))

    def gradients(d_y, d_state):
        found = pullback(**to_backend(dict(d_output=d_y, d_state=d_state), backend))
        return {f"d_{name}": to_host(value) for name, value in found.items()}

    return dict(output=to_host(outputs[0]), state=to_host(outputs[1])), gradients


def cut(arrays, positions):
    return {name: value[:, positions] if name in TIMED else value for name, value in arrays.items()}


def joined(parts):
    def join(name):
        values = [part[name] for part in parts]
        return np.concatenate(values, int(name in TIMED)) if name in TIMED | PER_SEQUENCE else sum(values)

    return {name: join(name) for name in parts[0]}


@every_recurrence
@seeds
def test_pieces_equal_the_whole(entry, seed, backend, algorithm):
    rng, time, arguments = random_case(entry, seed)
    whole, (d_y, d_state) = results(entry, arguments, backend, **forcing(algorithm))
    middle = rng.integers(1, time)
    head, head_gradients = differentiate(entry, cut(arguments, slice(middle)), backend, algorithm)
    rest = cut(arguments, slice(middle, None)) | dict(initial_state=head["state"])
    tail, tail_gradients = differentiate(entry, rest, backend, algorithm)
    tail |= tail_gradients(d_y[:, middle:], d_state)
    head |= head_gradients(d_y[:, :middle], tail["d_initial_state"])
    assert_close(joined([head, tail]) | dict(state=tail["state"], d_initial_state=head["d_initial_state"]), whole)


@every_recurrence
@seeds
def test_packed_equals_separate(entry, seed, backend, algorithm):
    _, _, arguments = random_case(
        entry, seed, cu_seqlens=lambda rng, time: [0, *sorted(rng.integers(0, time, 2)), time]
    )
    packed, (d_y, d_state) = results(entry, arguments, backend, **forcing(algorithm))
    parts = []
    for i, (start, end) in enumerate(pairwise(arguments.pop("cu_seqlens"))):
        alone = cut(arguments, slice(start, end)) | dict(initial_state=arguments["initial_state"][i : i + 1])
        outputs, gradients = differentiate(entry, alone, backend, algorithm)
        parts.append(outputs | gradients(d_y[:, start:end], d_state[i : i + 1]))
    assert_close(joined(parts), packed)


@every_recurrence
@seeds
def test_reversed_equals_flipped(entry, seed, backend, algorithm):
    _, _, arguments = random_case(entry, seed)
    backwards, (d_y, d_state) = results(entry, arguments, backend, reverse=True, **forcing(algorithm))
    flip = slice(None, None, -1)
    outputs, gradients = differentiate(entry, cut(arguments, flip), backend, algorithm)
    assert_close(cut(outputs | gradients(d_y[:, flip], d_state), flip), backwards)


@every_recurrence
@pytest.mark.parametrize("reverse", [False, True])
def test_padding_affects_nothing(entry, backend, algorithm, reverse):
    rng, time, arguments = random_case(
        entry, 0, batch=2, lengths=lambda rng, time: [time - 1, 7], reverse=lambda *_: reverse
    )
    padding = np.arange(time) >= arguments["lengths"][:, None]
    d_y, d_state = random_like(arguments[entry.activations[0]], rng), random_like(arguments["initial_state"], rng)
    clean, gradients = differentiate(entry, arguments, backend, algorithm)
    clean |= gradients(d_y, d_state)
    for array in (d_y, *(arguments[name] for name in entry.activations)):
        array[padding] = np.nan
    dirty, gradients = differentiate(entry, arguments, backend, algorithm)
    for name, value in (dirty | gradients(d_y, d_state)).items():
        assert np.array_equal(value, clean[name]), name
        assert name not in TIMED or not value[padding].any(), name


@pytest.mark.parametrize("backend", ["reference", "cpu", "emulator"])
@for_entries(SCAN, RNN)
def test_inputs_are_never_written(entry, backend):
    _, _, arguments = random_case(entry, 0)
    expected, _ = results(entry, arguments, backend)
    for value in arguments.values():
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    assert_close(results(entry, arguments, backend)[0], expected)


@for_entries(SCAN, RNN)
def test_cpu_results_do_not_depend_on_the_threads(monkeypatch, entry):
    arguments, runs = (
        SCAN.arguments(3, 200, 200, 16, gated=True) if entry is SCAN else entry.arguments(9, 300, 5, 40),
        [],
    )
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

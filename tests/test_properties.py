"""What holds for any input, on seeded random sizes."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import (
    CUMSUM,
    LINEAR,
    LOGCUMSUMEXP,
    SCAN,
    SOFTMAX,
    assert_close,
    every_path,
    for_entries,
    to_backend,
    to_host,
)

import numba_rnn as nr
from numba_rnn._cpu.threads import Threads
from numba_rnn._trials.accuracy import random_like, results

seeds = pytest.mark.parametrize("seed", range(3))
TIMED = {"output", *SCAN.activations, *(f"d_{name}" for name in SCAN.activations)}
PER_SEQUENCE = {"state", "initial_state", "d_initial_state"}


def random_case(seed, batch=1, **division):
    rng = np.random.default_rng(seed)
    time, channels = rng.integers(34, 70), rng.integers(2, 9)
    division = {name: make(rng, time) for name, make in division.items()}
    return rng, time, SCAN.arguments(batch, time, channels, 4, seed=seed, gated=True, initial_state=True, **division)


def differentiate(arguments, backend, algorithm):
    """The outputs by name, and a pullback, both on the host."""
    outputs, pullback = nr.vjp(
        nr.selective_scan, **to_backend(arguments, backend), backend=backend, algorithm=algorithm
    )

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


@every_path
@seeds
def test_pieces_equal_the_whole(seed, backend, algorithm):
    rng, time, arguments = random_case(seed)
    whole, (d_y, d_state) = results(SCAN, arguments, backend, algorithm=algorithm)
    middle = rng.integers(1, time)
    head, head_gradients = differentiate(cut(arguments, slice(middle)), backend, algorithm)
    rest = cut(arguments, slice(middle, None)) | dict(initial_state=head["state"])
    tail, tail_gradients = differentiate(rest, backend, algorithm)
    tail |= tail_gradients(d_y[:, middle:], d_state)
    head |= head_gradients(d_y[:, :middle], tail["d_initial_state"])
    assert_close(joined([head, tail]) | dict(state=tail["state"], d_initial_state=head["d_initial_state"]), whole)


@every_path
@seeds
def test_packed_equals_separate(seed, backend, algorithm):
    _, _, arguments = random_case(seed, cu_seqlens=lambda rng, time: [0, *sorted(rng.integers(0, time, 2)), time])
    packed, (d_y, d_state) = results(SCAN, arguments, backend, algorithm=algorithm)
    parts = []
    for i, (start, end) in enumerate(pairwise(arguments.pop("cu_seqlens"))):
        alone = cut(arguments, slice(start, end)) | dict(initial_state=arguments["initial_state"][i : i + 1])
        outputs, gradients = differentiate(alone, backend, algorithm)
        parts.append(outputs | gradients(d_y[:, start:end], d_state[i : i + 1]))
    assert_close(joined(parts), packed)


@every_path
@seeds
def test_reversed_equals_flipped(seed, backend, algorithm):
    _, _, arguments = random_case(seed)
    backwards, (d_y, d_state) = results(SCAN, arguments, backend, algorithm=algorithm, reverse=True)
    flip = slice(None, None, -1)
    outputs, gradients = differentiate(cut(arguments, flip), backend, algorithm)
    assert_close(cut(outputs | gradients(d_y[:, flip], d_state), flip), backwards)


@every_path
@pytest.mark.parametrize("reverse", [False, True])
def test_padding_affects_nothing(backend, algorithm, reverse):
    rng, time, arguments = random_case(0, batch=2, lengths=lambda rng, time: [time - 1, 7], reverse=lambda *_: reverse)
    padding = np.arange(time) >= arguments["lengths"][:, None]
    d_y, d_state = random_like(arguments["u"], rng), random_like(arguments["initial_state"], rng)
    clean, gradients = differentiate(arguments, backend, algorithm)
    clean |= gradients(d_y, d_state)
    for array in (d_y, *(arguments[name] for name in SCAN.activations)):
        array[padding] = np.nan
    dirty, gradients = differentiate(arguments, backend, algorithm)
    for name, value in (dirty | gradients(d_y, d_state)).items():
        assert np.array_equal(value, clean[name]), name
        assert name not in TIMED or not value[padding].any(), name


@pytest.mark.parametrize("backend", ["reference", "cpu", "emulator"])
def test_inputs_are_never_written(backend):
    _, _, arguments = random_case(0)
    expected, _ = results(SCAN, arguments, backend)
    for value in arguments.values():
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    assert_close(results(SCAN, arguments, backend)[0], expected)


def test_cpu_results_do_not_depend_on_the_threads(monkeypatch):
    arguments, runs = SCAN.arguments(3, 200, 200, 16, gated=True), []
    for count in (1, 2, 5):
        monkeypatch.setattr(Threads, "__init__", lambda self, _, count=count: setattr(self, "count", count))
        runs.append(results(SCAN, arguments, "cpu")[0])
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

"""The references' hand-derived gradients against finite differences."""

import numpy as np
import pytest
from helpers import CONV, CUMSUM, DELTA, GLA, LINEAR, LOGCUMSUMEXP, RNN, SCAN, SLOTS, SOFTMAX, SSD, run_python

from numba_rnn._bench.accuracy import by_name, flat, mapped, random_like, replaced


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 5, 4, 3), {}),
        ((2, 5, 4, 3), dict(gated=True, groups=(2, 4), lengths=[3, 0])),
        ((1, 6, 4, 2), dict(gated=True, groups=("constant", None), cu_seqlens=[0, 2, 2, 6], reverse=True)),
        ((2, 4, 2, 3), dict(gated=True, complex_A=True, groups=(None, "constant"))),
    ],
)
def test_selective_scan_backward_matches_finite_differences(shape, options):
    assert_matches_finite_differences(SCAN, SCAN.arguments(*shape, dtype="float64", initial_state=True, **options))


@pytest.mark.parametrize(
    ("entry", "shape", "options"),
    [
        (CONV, (1, 6, 2), dict(initial_state=True, cu_seqlens=[0, 2, 2, 6], reverse=True)),
        (CONV, (2, 4, 2), dict(width=2, activation=None, lengths=[4, 1])),
        (CUMSUM, (2, 5, 3), {}),
        (CUMSUM, (2, 3, 6), dict(axis=-1, cu_seqlens=[0, 2, 2, 6], reverse=True)),
        (LOGCUMSUMEXP, (2, 5, 3), {}),
        (LOGCUMSUMEXP, (6, 2), dict(axis=0, cu_seqlens=[0, 2, 2, 6], reverse=True)),
        (SOFTMAX, (2, 5, 3), dict(axis=1)),
        (LINEAR, (2, 5, 3), dict(initial_state=True, lengths=[3, 0])),
        (LINEAR, (1, 6, 2, 3), dict(gate_shape=(6, 2, 1), cu_seqlens=[0, 2, 2, 6], reverse=True)),
        (LINEAR, (2, 5, 3), dict(dtype="complex128", gate_shape=(3,), initial_state=True)),
        (RNN, (2, 5, 4, 3), dict(input_heads=2, initial_state=True, lengths=[3, 0])),
        (RNN, (1, 6, 4, 3), dict(weight_heads=2, initial_state=True, cu_seqlens=[0, 2, 2, 6], reverse=True)),
        (SLOTS, (2, 5, 2, 3, 4), dict(values=2, group=2, initial_state=True, lengths=[3, 0])),
        (SLOTS, (1, 6, 1, 3, 2), dict(gated=False, cu_seqlens=[0, 2, 2, 6], reverse=True)),
        (SSD, (2, 5, 4, 3, 2, 2), dict(gated=True, wide_D=True, initial_state=True, lengths=[3, 0])),
        (SSD, (1, 6, 2, 3, 1, 2), dict(delta_limit=(0.004, 0.05), cu_seqlens=[0, 2, 2, 6], reverse=True)),
        (GLA, (2, 5, 2, 3), dict(values=2, group=2, initial_state=True, lengths=[3, 0])),
        (GLA, (1, 6, 1, 3), dict(gate="head", cu_seqlens=[0, 2, 2, 6], reverse=True)),
        (DELTA, (2, 5, 2, 3), dict(values=2, group=2, gate="key", initial_state=True, lengths=[3, 0])),
        (DELTA, (1, 6, 1, 3), dict(cu_seqlens=[0, 2, 2, 6], reverse=True)),
        (DELTA, (1, 4, 1, 3), dict(gate=None, normalize_qk=False)),
    ],
)
def test_backward_matches_finite_differences(entry, shape, options):
    assert_matches_finite_differences(entry, entry.arguments(*shape, **dict(dtype="float64") | options))


def assert_matches_finite_differences(entry, arguments):
    def loss(name, nudge):
        result = entry.reference.forward(**replaced(arguments, {name: given[name] + nudge}))
        return sum(np.vdot(by_name(cotangents)[key], value).real for key, value in by_name(result).items())

    rng, given = np.random.default_rng(0), flat(arguments)
    cotangents = mapped(lambda output: random_like(output, rng), entry.reference.forward(**arguments))
    gradients = flat(
        entry.reference.backward(*(cotangents if isinstance(cotangents, tuple) else [cotangents]), **arguments)
    )
    assert gradients.keys() == {name for name, value in given.items() if np.ndim(value) and value.dtype.kind in "fc"}
    for name, gradient in gradients.items():
        for _ in range(3):
            nudge = 1e-6 * random_like(gradient, rng)
            slope = (loss(name, nudge) - loss(name, -nudge)) / 2
            assert slope == pytest.approx(np.vdot(gradient, nudge).real, rel=1e-6, abs=1e-14), name


def test_selective_scan_by_hand():
    u, ones = np.array([1.0, 2, 3]).reshape(1, 3, 1), np.ones((1, 3, 1))
    y, state = SCAN.reference.forward(u, 2 * ones, np.log([[0.5]]), 3 * ones, -ones, np.array([10.0]))
    assert y.ravel() == pytest.approx([10 - 6, 20 - 13.5, 30 - 21.375])
    assert state.item() == pytest.approx(21.375)


def test_references_need_numpy_alone():
    assert run_python("import numba_rnn_reference", without=["numba", "numba_rnn", "torch"]).stderr == ""

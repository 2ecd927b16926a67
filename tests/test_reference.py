"""The references' hand-derived gradients against finite differences."""

import numpy as np
import pytest
from helpers import SCAN, run_python

from numba_rnn._trials.accuracy import random_like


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
    arguments, rng = SCAN.arguments(*shape, dtype="float64", initial_state=True, **options), np.random.default_rng(0)
    cotangents = [random_like(output, rng) for output in SCAN.reference.forward(**arguments)]

    def loss(**changed):
        return sum(
            np.vdot(*pair).real for pair in zip(cotangents, SCAN.reference.forward(**arguments | changed), strict=True)
        )

    gradients = SCAN.reference.backward(*cotangents, **arguments)
    assert gradients.keys() == {name for name, value in arguments.items() if np.asarray(value).dtype.kind in "fc"}
    for name, gradient in gradients.items():
        for _ in range(3):
            nudge = 1e-6 * random_like(gradient, rng)
            slope = (loss(**{name: arguments[name] + nudge}) - loss(**{name: arguments[name] - nudge})) / 2
            assert slope == pytest.approx(np.vdot(gradient, nudge).real, rel=1e-6, abs=1e-14), name


def test_selective_scan_by_hand():
    u, ones = np.array([1.0, 2, 3]).reshape(1, 3, 1), np.ones((1, 3, 1))
    y, state = SCAN.reference.forward(u, 2 * ones, np.log([[0.5]]), 3 * ones, -ones, np.array([10.0]))
    assert y.ravel() == pytest.approx([10 - 6, 20 - 13.5, 30 - 21.375])
    assert state.item() == pytest.approx(21.375)


def test_references_need_numpy_alone():
    assert run_python("import numba_rnn_reference", without=["numba", "numba_rnn", "torch"]).stderr == ""

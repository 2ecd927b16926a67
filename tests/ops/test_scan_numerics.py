"""The scans where a careless order of operations loses digits, overflows, or makes a NaN of its own."""

import numpy as np
import pytest
from helpers import CUMSUM, LINEAR, LOGCUMSUMEXP, every_path, for_entries, outputs_and_gradients_of

from numba_rnn._bench.accuracy import by_name

INF, NAN, TIME = np.inf, np.nan, 600
pytestmark = [every_path, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def columns(*lines):
    """(1, time, columns) in float32. A line is an array, or `{first step: value}` for a staircase."""
    table = np.zeros((1, TIME, len(lines)), np.float32)
    for column, line in enumerate(lines):
        for step, value in line.items() if isinstance(line, dict) else [(0, line)]:
            table[0, step:, column] = value
    return table


def assert_each_value_agrees(entry, arguments, backend, algorithm, d_y=None, rtol=3e-5):
    """Value by value, so that small ones count; infinities and NaN must be in the same places."""
    cotangents = [np.ones_like(arguments["x"]) if d_y is None else d_y] + [None] * (entry is LINEAR)
    expected = by_name(entry.reference.forward(**arguments))
    expected |= {f"d_{name}": value for name, value in entry.reference.backward(*cotangents, **arguments).items()}
    found = outputs_and_gradients_of(entry, arguments, backend, cotangents, algorithm=algorithm)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value.astype(np.float32), rtol=rtol, atol=1e-35, err_msg=name)


def test_a_reversed_sum_keeps_a_small_tail(backend, algorithm):
    x = columns({0: 2.0**40, 300: 1}, {0: 1e30, 590: 1e-30}, {0: INF, 5: 1})
    assert_each_value_agrees(CUMSUM, dict(x=x, reverse=True), backend, algorithm)


def test_half_precision_sums_in_float32(backend, algorithm):
    ones = np.ones((1, 4096), np.float16)
    found = outputs_and_gradients_of(CUMSUM, dict(x=ones), backend, [ones], algorithm=algorithm)
    assert found["output"][0, -1] == found["d_x"][0, 0] == 4096


@for_entries(CUMSUM, LOGCUMSUMEXP, LINEAR)
def test_nan_and_infinity_spread_as_in_the_formula(entry, backend, algorithm):
    x = columns({0: 1, 333: NAN, 334: 1}, {0: 1, 100: INF, 101: 1}, {0: 1, 100: INF, 101: 1, 400: -INF, 401: 1}, {0: 1})
    gates = dict(a=np.full_like(x, 0.5)) if entry is LINEAR else {}
    assert_each_value_agrees(entry, dict(x=x) | gates, backend, algorithm)
    d_y = np.where(np.isnan(x), x, 1)
    assert_each_value_agrees(entry, dict(x=np.ones_like(x)) | gates, backend, algorithm, d_y)


def test_logcumsumexp_of_infinities(backend, algorithm):
    x = columns({0: -INF}, {0: -INF, 270: 0, 280: -INF}, {0: 0, 70: INF, 71: 5, 500: INF, 502: -INF}, {0: INF})
    assert_each_value_agrees(LOGCUMSUMEXP, dict(x=x), backend, algorithm)


def test_logcumsumexp_of_values_hundreds_apart(backend, algorithm):
    steps = np.arange(TIME)
    x = columns(300.0 * steps + 7, -300.0 * steps - 7, {0: -900, 200: 900, 400: -900}, {0: 0, 1: -20})
    assert_each_value_agrees(LOGCUMSUMEXP, dict(x=x), backend, algorithm)


def test_logcumsumexp_of_a_slow_rise_does_not_drift(backend, algorithm):
    x = np.arange(9000, dtype=np.float32)[None] * np.float32(2**-13) + 1
    assert_each_value_agrees(LOGCUMSUMEXP, dict(x=x), backend, algorithm, rtol=1e-5)


def test_gates_that_are_zero_negative_or_above_one(backend, algorithm):
    a = columns({0: 1, 250: 0, 251: 1}, {0: -1}, {0: 1.01}, {0: 0})
    assert_each_value_agrees(LINEAR, dict(a=a, x=np.ones_like(a)), backend, algorithm)


def test_a_product_of_gates_may_leave_the_range_of_its_type(backend, algorithm):
    """Every state and gradient here is finite: zero under huge gates, or tiny before them, or huge before tiny ones."""
    a = columns({0: 2.0**20}, {0: 1, 100: 2, 300: 1}, {0: 1, 100: 0.5, 300: 2, 500: 1}, {0: 2.0**100, 2: 0, 3: 1})
    start = np.float32([[0, 2.0**-100, 2.0**100, 0]])
    d_h = columns({0: 0}, {0: 0, 599: 2.0**-100}, {0: 0, 599: 2.0**-100}, {0: 0, 5: 1})
    assert_each_value_agrees(LINEAR, dict(a=a, x=0 * a, initial_state=start), backend, algorithm, d_h)

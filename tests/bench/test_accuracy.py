"""The tolerance rule itself."""

import numpy as np
import pytest
import torch

from numba_rnn._bench import steps
from numba_rnn._bench.accuracy import deviation
from numba_rnn._core.cases import Workload
from numba_rnn._core.dtypes import numpy_dtype


def test_a_few_wrong_steps_fail_though_the_norm_passes():
    expected = np.random.default_rng(0).normal(size=(16, 4096, 16, 16))
    actual = expected.astype(numpy_dtype("bfloat16"))
    assert deviation("y", actual, expected, "float32").passes
    actual[:3, -1] = 0
    found = deviation("y", actual, expected, "float32")
    assert found.error < found.limit and not found.passes and "one value" in str(found)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_a_value_is_judged_by_its_row(convert):
    expected = np.ones((4096, 8))
    expected[0, 1:] = 1000
    actual = expected.astype(np.float32)
    actual[0, 0] += 0.05
    assert deviation("y", convert(actual), convert(expected), "float32").passes
    actual[1, 0] += 0.05
    assert not deviation("y", convert(actual), convert(expected), "float32").passes


@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_what_is_not_finite_fails(wrong):
    assert not deviation("y", np.array([1, wrong]), np.ones(2), "float32").passes


def test_a_voltage_within_rounding_of_the_threshold_is_no_mismatch(monkeypatch):
    currents = torch.tensor([2**-25, 1, 0.25]).view(1, 3, 1)  # the second voltage is 1 + 2 ** -26
    monkeypatch.setattr(torch, "randn", lambda shape: currents)
    _, checked, expected, _ = steps.cases(steps.spiking_layer, Workload("cpu", (1, 3, 1), "bfloat16"))
    assert expected["output"].flatten().tolist() == [0, 0, 0]
    assert checked.accuracy(expected, "bfloat16").passes

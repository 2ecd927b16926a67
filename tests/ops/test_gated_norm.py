"""The internal op behind the layers' gated norm, against torch."""

import numpy as np
import pytest
import torch
from helpers import assert_close, to_torch

from numba_rnn._core.samples import normal
from numba_rnn._runtime.dispatch import call
from numba_rnn.nn._gated_norm import Norm


@pytest.mark.parametrize(
    ("rows", "groups", "width", "dtype", "norm_before_gate"),
    [
        (9, 3, 16, "bfloat16", True),
        (5, 2, 5, "float32", False),
        (11, 1, 520, "float32", True),
        (1, 1, 1, "float64", False),
    ],
)
@pytest.mark.parametrize("sigmoid", [False, True])
def test_agrees_with_torch(device, rows, groups, width, dtype, norm_before_gate, sigmoid):
    rng, shape = np.random.default_rng(0), (2, rows, groups * width)
    given = dict(x=normal(rng, shape, dtype), z=normal(rng, shape, dtype), weight=normal(rng, shape[2:], dtype))
    ours = to_torch(given, device)
    exact = {name: value.detach().cpu().double().requires_grad_() for name, value in ours.items()}
    norm = Norm(0.1, width, norm_before_gate, sigmoid)
    request = norm.call(**ours)._replace(backend="cuda" if device == "cuda" else "emulator")
    y, expected = call(request)[0].flatten(2), norm.apply(**exact)
    cotangent = torch.randn(shape).to(y)
    found = y, *torch.autograd.grad(y, list(ours.values()), cotangent)
    wanted = expected, *torch.autograd.grad(expected, list(exact.values()), cotangent.cpu().double())
    assert_close({i: each.cpu() for i, each in enumerate(found)}, dict(enumerate(wanted)))

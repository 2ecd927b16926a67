"""The two internal ops that serve one token, against the references."""

import numpy as np
import pytest
from helpers import KERNEL_BACKENDS, assert_close, to_backend, to_host

from numba_rnn._core.op import Call
from numba_rnn._core.samples import normal
from numba_rnn._ops.add_norm import contract as add_norm
from numba_rnn._ops.mamba_step import contract as step
from numba_rnn._runtime import execute
from numba_rnn._runtime.libraries import CuPyLibrary, NumPyLibrary
from numba_rnn_reference import causal_conv1d, selective_scan

kernel_backends = pytest.mark.parametrize("backend", KERNEL_BACKENDS)


def run(backend, op, inputs, options, *in_place):
    inputs = op.inputs(*to_backend(tuple(inputs), backend))
    library = CuPyLibrary(0) if backend == "cuda" else NumPyLibrary()
    into = {name: getattr(inputs, name) for name in in_place}
    outputs, _ = execute.forward(Call(op, inputs, None, None, False, options, backend), library, False, into)
    return dict(enumerate(map(to_host, outputs)))


def step_inputs(batch, channels, width, kept, rank, states, dtype):
    rng = np.random.default_rng(0)
    shapes = (batch, 1, 2 * channels), (channels, width), (channels,), (rank + 2 * states, channels), (channels, rank)
    shapes += (channels,), (channels, states), (channels,), (batch, channels, kept)
    arrays = [(normal(rng, shape, "float64") / 4).astype(normal(rng, (), dtype).dtype) for shape in shapes]
    return step.Inputs(*arrays, normal(rng, (batch, channels, states), "float64" if dtype == "float64" else "float32"))


@kernel_backends
@pytest.mark.parametrize(
    "sizes",
    [
        (132, 4, 4, 48, 16, "bfloat16"),
        (65, 3, 2, 1, 5, "float32"),
        (8, 1, 3, 130, 64, "float64"),
        (4, 1, 0, 4, 4, "float32"),
    ],
)
@pytest.mark.parametrize("rows", ["one", "several"])
def test_mamba_step(backend, sizes, rows):
    batch = 1 if rows == "one" else 7 if backend == "emulator" else 999
    _, width, kept, rank, states, _ = sizes
    inputs = step_inputs(batch, *sizes)
    given = step.Inputs(*(array.astype(float) for array in inputs))
    x, z = np.split(given.xz, 2, axis=2)
    recent = given.conv_state[..., kept - width + 1 :]
    u, _ = causal_conv1d.forward(x, given.conv_weight, given.conv_bias, activation="silu", initial_state=recent)
    dt, B, C = np.split(u @ given.x_proj.T, [rank, rank + states], axis=2)
    options = dict(z=z, delta_bias=given.dt_bias, delta_softplus=True, initial_state=given.ssm_state)
    y, ssm = selective_scan.forward(u, dt @ given.dt_proj.T, -np.exp(given.A_log), B, C, given.D, **options)
    conv = np.concatenate([given.conv_state, x.mT], axis=2)[..., 1:]
    assert_close(
        run(backend, step.OP, inputs, step.Options(), "conv_state", "ssm_state"), dict(enumerate([y, conv, ssm]))
    )


@kernel_backends
@pytest.mark.parametrize(("width", "dtype"), [(1, "float64"), (256, "float32"), (770, "bfloat16")])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(backend, width, dtype, adds):
    rng = np.random.default_rng(0)
    x, residual, weight = (
        normal(rng, (2, 1, width), dtype),
        normal(rng, (2, 1, width), "float32"),
        normal(rng, (width,), dtype),
    )
    total = x.astype(float) + adds * residual
    residual = residual if adds else None
    expected = total / np.sqrt((total**2).mean(2, keepdims=True) + 0.25) * weight.astype(float)
    assert_close(
        run(backend, add_norm.OP, (x, residual, weight), add_norm.Options(0.25, "float32")), {0: expected, 1: total}
    )

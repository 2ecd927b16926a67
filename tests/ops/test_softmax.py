"""Softmax on every back end against the reference.

The edges are: 16 or 32 values a thread, in vectors or not; 32 lanes a row; 16 warps a block, beyond which the axis is
split; and on the CPU, rows of 32 and tasks of 256 columns.
"""

import numpy as np
import pytest
from helpers import KERNEL_BACKENDS, SOFTMAX, assert_close, assert_passes, outputs_and_gradients_of, to_backend, to_host

import numba_rnn as nr
from numba_rnn._bench.accuracy import compare, results
from numba_rnn._core.dtypes import numpy_dtype

every_backend = pytest.mark.parametrize("backend", ["cpu", *KERNEL_BACKENDS])
CASES = {
    **{f"width-{width}": ((5, width), {}) for width in (1, 2, 16, 17, 31, 32, 33, 64, 72, 512, 513, 1024, 1025)},
    **{f"width-{width}": ((1, width), {}) for width in (8192, 8193, 16384, 16388)},
    **{f"strided-{length}": ((length, 17), dict(axis=0)) for length in (1, 17, 256, 257, 513, 1025)},
    **{f"columns-{count}": ((2, 5, count), dict(axis=1)) for count in (3, 33, 257)},
    **{f"empty-{shape}": (shape, {}) for shape in [(0, 3), (3, 0)]},
    **{dtype: ((2, 40, 72), dict(dtype=dtype)) for dtype in ("float16", "bfloat16", "float64")},
    "odd-half": ((3, 77), dict(dtype="bfloat16")),
    "wide-double": ((2, 4100), dict(dtype="float64")),
    "one-axis": ((40,), {}),
}


@every_backend
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_the_reference(case, backend):
    shape, options = CASES[case]
    assert_passes(compare(SOFTMAX, SOFTMAX.arguments(*shape, **options), backend))


@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("shape", "axis"), [((3, 10**6), 1), ((1, 10**6 - 1), 1), ((10**6, 3), 0)])
def test_a_million_wide(backend, shape, axis):
    arguments = SOFTMAX.arguments(*shape, axis=axis)
    arguments["x"][..., 0] = 0.1
    assert_passes(compare(SOFTMAX, arguments, backend))


@every_backend
@pytest.mark.parametrize("axis", [0, 2, -1])
def test_any_axis_and_strides(backend, axis):
    def awkward(x):
        return x.transpose(2, 1, 3, 0)[::-1, :2, ::2]

    x = SOFTMAX.arguments(5, 3, 4, 5)["x"]
    y = nr.softmax(awkward(to_backend(dict(x=x), backend)["x"]), axis, backend=backend)
    assert_close(to_host(y), SOFTMAX.reference.forward(awkward(x), axis))


@every_backend
@pytest.mark.parametrize(("width", "axis"), [(72, 1), (72, 0), (1100, 0)])
def test_masks_extremes_and_nan(backend, width, axis):
    x = np.zeros((17, width), np.float32)
    x[0, :-2], x[1], x[2, 5], x[3, 9], x[4] = -np.inf, -np.inf, np.nan, np.inf, np.finfo(np.float32).min
    x[5, ::2], x[5, 1], x[6] = -3e38, 3e38, np.arange(width) * 500
    x, d_y = (np.moveaxis(array, 1, axis).copy() for array in (x, np.arange(x.size, dtype="f").reshape(x.shape) % 2))
    found = outputs_and_gradients_of(SOFTMAX, dict(x=x, axis=axis), backend, [d_y])
    np.testing.assert_allclose(found["output"], SOFTMAX.reference.forward(x, axis).astype(x.dtype), rtol=1e-6)
    np.testing.assert_allclose(found["d_x"], SOFTMAX.reference.backward(d_y, x, axis)["x"].astype(x.dtype), rtol=1e-5)
    assert np.isnan(found["output"]).all(axis).nonzero()[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("backend", ["reference", "cpu", *KERNEL_BACKENDS])
def test_the_gradient_of_a_confident_half_precision_row(backend):
    """Its largest output rounds to 1, and the plain formula would then lose that entry's gradient."""
    x = np.zeros((8, 72), numpy_dtype("bfloat16"))
    x[:, 3] = 11
    assert results(SOFTMAX, dict(x=x), backend)[0]["output"][0, 3] == 1
    assert_passes(compare(SOFTMAX, dict(x=x), backend))


@pytest.mark.parametrize("backend", ["reference", "cpu", *KERNEL_BACKENDS])
def test_a_missing_cotangent_is_zeros(backend):
    found = outputs_and_gradients_of(SOFTMAX, SOFTMAX.arguments(5, 64), backend, [None])
    assert found["d_x"].shape == (5, 64) and not found["d_x"].any()

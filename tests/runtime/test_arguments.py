"""Bad input gets an error that names the argument, what it was and what was expected."""

import functools

import numpy as np
import pytest
import torch
from helpers import LINEAR, SCAN, assert_close, to_torch

import numba_rnn as nr
from numba_rnn._runtime import boundaries
from numba_rnn._runtime.libraries import NumPyLibrary

GOOD = SCAN.arguments(1, 6, 4, 3, gated=True, initial_state=True)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


BAD = [
    (dict(u=zeros(6, 4)), ValueError, r"u has shape \(6, 4\); expected \(batch, time, channels\)"),
    (dict(delta=zeros(1, 4, 6)), ValueError, r"delta has shape \(1, 4, 6\); expected .* = \(1, 6, 4\)"),
    (dict(z=zeros(1, 6, 1)), ValueError, r"z has shape \(1, 6, 1\)"),
    (dict(A=zeros(4)), ValueError, r"A has shape \(4,\); expected \(channels, states\)"),
    (dict(A=zeros(5, 3)), ValueError, r"A has shape \(5, 3\); expected .* = \(4, 3\)"),
    (dict(B=zeros(1, 6, 2)), ValueError, r"B has shape \(1, 6, 2\); expected \(batch, time, states\) = \(1, 6, 3\)"),
    (dict(B=zeros(3)), ValueError, r"B has shape \(3,\); expected .* or \(channels, states\)"),
    (dict(C=zeros(6, 3)), ValueError, r"C has shape \(6, 3\); expected \(channels, states\)"),
    (dict(C=zeros(1, 6, 3, 3)), ValueError, "C has 3 groups; expected a number that divides channels = 4"),
    (dict(C=zeros(1, 6, 0, 3)), ValueError, "C has 0 groups"),
    (dict(D=zeros(4, 1)), ValueError, r"D has shape \(4, 1\); expected \(channels\)"),
    (dict(delta_bias=zeros(3)), ValueError, "delta_bias has shape"),
    (dict(initial_state=zeros(1, 3, 4)), ValueError, r"initial_state has shape .* \(seqs, channels, states\)"),
    (dict(cu_seqlens=[0, 2, 6]), ValueError, r"initial_state has shape \(1, 4, 3\); expected .* = \(2, 4, 3\)"),
    (
        dict(u=zeros(1, 6, 4, dtype=np.int64)),
        TypeError,
        "u has type int64; expected float16, bfloat16, float32 or float64",
    ),
    (dict(delta=zeros(1, 6, 4, dtype=np.complex64)), TypeError, "delta has type complex64"),
    (dict(B=zeros(1, 6, 3, dtype=np.complex64)), TypeError, "B has type complex64; .*since A is real"),
    (dict(u=[[[1.0]]]), TypeError, "u is of type list; expected a NumPy array, a CuPy array or a torch tensor"),
    (dict(A=None), TypeError, "A is None; expected a"),
    (dict(D=1.0), TypeError, "D is of type float; expected a"),
    (dict(cu_seqlens=[1, 6]), ValueError, "cu_seqlens starts at 1; expected 0"),
    (dict(cu_seqlens=[0, 5]), ValueError, "cu_seqlens ends at 5; expected time = 6"),
    (dict(cu_seqlens=[0, 4, 2, 6], initial_state=None), ValueError, "cu_seqlens falls from 4 to 2 at index 2"),
    (dict(cu_seqlens=[0.0, 6.0]), TypeError, r"cu_seqlens\[0\] is 0.0; expected an integer"),
    (dict(cu_seqlens=[]), ValueError, r"cu_seqlens has shape \(0,\); expected \(seqs \+ 1,\)"),
    (dict(cu_seqlens=6), TypeError, "cu_seqlens is of type int"),
    (dict(cu_seqlens=[0, 6], lengths=[6]), ValueError, "cu_seqlens and lengths were both given"),
    (dict(cu_seqlens=[0, 6], u=zeros(2, 6, 4)), ValueError, "cu_seqlens was given with a batch of 2"),
    (dict(lengths=[7]), ValueError, r"lengths\[0\] is 7; expected 0 to time = 6"),
    (dict(lengths=[-1]), ValueError, r"lengths\[0\] is -1"),
    (dict(lengths=[1, 2]), ValueError, r"lengths has shape \(2,\); expected \(batch\) = \(1,\)"),
    (dict(reverse="yes"), TypeError, "reverse is 'yes'; expected True or False"),
    (dict(delta_softplus=None), TypeError, "delta_softplus is None"),
    (dict(algorithm="fast"), ValueError, "algorithm is 'fast'; expected 'auto', 'sequential' or 'parallel'"),
    (dict(backend="gpu"), ValueError, "backend is 'gpu'; expected None, 'cuda', 'cpu', 'reference' or 'emulator'"),
    (dict(backend="cuda"), ValueError, "backend is 'cuda', but the arrays are on the CPU; .* cu12 or cu13 extra"),
]


@pytest.mark.parametrize("convert", [dict, to_torch])
@pytest.mark.parametrize(("changes", "error", "message"), BAD)
def test_bad_argument(convert, changes, error, message):
    with pytest.raises(error, match=message):
        nr.selective_scan(**convert(GOOD | changes))


PREFIX, ALONG = [nr.cumsum, nr.logcumsumexp], [nr.cumsum, nr.logcumsumexp, nr.softmax]
BAD_ELSEWHERE = [
    (ALONG, dict(axis=3), ValueError, r"axis is 3, but x has shape \(1, 6, 4\); expected -3 to 2"),
    (ALONG, dict(axis=-4), ValueError, "axis is -4"),
    (ALONG, dict(axis=1.0), TypeError, r"axis is 1\.0; expected an integer"),
    (ALONG, dict(axis=True), TypeError, "axis is True"),
    (ALONG, dict(x=zeros()), ValueError, "expected x to have at least one axis"),
    ([*ALONG, nr.linear_scan], dict(x=zeros(1, 6, dtype=np.int64)), TypeError, "x has type int64; expected float16"),
    (ALONG, dict(x=zeros(1, 6, dtype=np.complex64)), TypeError, "x has type complex64"),
    ([*ALONG, nr.linear_scan], dict(x=[[1.0]]), TypeError, "x is of type list"),
    (PREFIX, dict(dtype=np.int32), TypeError, "dtype is .*int32.*; expected float16, bfloat16, float32, float64 or"),
    (PREFIX, dict(axis=2, cu_seqlens=[0, 6]), ValueError, "cu_seqlens ends at 6; expected time = 4"),
    (PREFIX, dict(cu_seqlens=[0, 4, 2, 6]), ValueError, "cu_seqlens falls from 4 to 2"),
    (PREFIX, dict(cu_seqlens=[0.0, 6.0]), TypeError, r"cu_seqlens\[0\] is 0.0; expected an integer"),
    ([*PREFIX, nr.linear_scan], dict(algorithm="fast"), ValueError, "algorithm is 'fast'"),
    ([nr.linear_scan], dict(x=zeros(6)), ValueError, r"x has shape \(6,\); expected \(batch, time, ...\)"),
    ([nr.linear_scan], dict(a=zeros(6)), ValueError, r"a has shape \(6,\); expected one that broadcasts to that of x"),
    ([nr.linear_scan], dict(a=zeros(2, 6, 4)), ValueError, r"a has shape \(2, 6, 4\)"),
    ([nr.linear_scan], dict(a=zeros(1, 1, 6, 4)), ValueError, r"a has shape \(1, 1, 6, 4\)"),
    ([nr.linear_scan], dict(a=0.5), TypeError, "a is of type float; expected a NumPy array"),
    ([nr.linear_scan], dict(initial_state=zeros(4)), ValueError, r"initial_state has shape \(4,\); .* = \(1, 4\)"),
]


@pytest.mark.parametrize("convert", [dict, to_torch])
@pytest.mark.parametrize(("ops", "changes", "error", "message"), BAD_ELSEWHERE)
def test_bad_argument_of_a_scan_or_softmax(convert, ops, changes, error, message):
    for op in ops:
        good = dict(x=zeros(1, 6, 4)) | (dict(a=zeros(1)) if op is nr.linear_scan else {})
        with pytest.raises(error, match=message):
            op(**convert(good | changes))


def test_an_op_of_one_result_takes_one_cotangent():
    y, pullback = nr.vjp(nr.cumsum, zeros(1, 6))
    with pytest.raises(TypeError, match="d_state was given, but cumsum has no state"):
        pullback(y, y)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2**31, 1), {}, "2147483648 lines along the axis"),
        ((1, 2**30), dict(algorithm="sequential"), "1073741824 steps"),
    ],
)
def test_sizes_beyond_the_kernels_counters(monkeypatch, shape, options, message):
    monkeypatch.setattr(NumPyLibrary, "empty", lambda self, spec, zeroed: np.broadcast_to(np.float32(0), spec.shape))
    with pytest.raises(ValueError, match=f"x has {message}; expected at most"):
        nr.cumsum(np.broadcast_to(np.float32(0), shape), backend="emulator", **options)


def test_libraries_and_devices_do_not_mix():
    with pytest.raises(TypeError, match="D is a torch tensor on cpu; expected a NumPy array, as u is"):
        nr.selective_scan(**GOOD | dict(D=torch.ones(4)))
    with pytest.raises(TypeError, match="D is a NumPy array; expected a torch tensor on cpu, as u is"):
        nr.selective_scan(**to_torch(GOOD) | dict(D=GOOD["D"]))
    with pytest.raises(ValueError, match="D is a torch tensor on meta; expected a torch tensor on cpu"):
        nr.selective_scan(**to_torch(GOOD) | dict(D=torch.ones(4, device="meta")))
    with pytest.raises(TypeError, match=r"A has layout torch\.sparse_coo"):
        nr.selective_scan(**to_torch(GOOD) | dict(A=torch.ones(4, 3).to_sparse()))


@pytest.mark.parametrize("algorithm", ["sequential", "parallel"])
@pytest.mark.parametrize("layout", [dict(cu_seqlens=[-9, 90, 3, 2**40]), dict(lengths=[2**40]), dict(lengths=[-3])])
@pytest.mark.parametrize(
    ("entry", "shape"), [(SCAN, (1, 40, 2, 4)), (LINEAR, (1, 140, 17))], ids=["selective", "linear"]
)
def test_kernels_clamp_values_that_were_not_checked(monkeypatch, entry, shape, layout, algorithm):
    monkeypatch.setattr(boundaries, "check_values", lambda *_: None)  # as under graph capture
    arguments = entry.arguments(*shape, **layout)
    (y, _), pullback = nr.vjp(entry.function, **arguments, backend="emulator", algorithm=algorithm)
    assert pullback(y)[entry.activations[0]].shape == y.shape  # the emulator raises on any index out of bounds


def test_vjp_takes_an_op_and_numpy_arrays():
    (y, _), pullback = nr.vjp(functools.partial(nr.selective_scan, backend="reference"), **GOOD)
    assert_close(pullback(y), SCAN.reference.backward(y, None, **GOOD))
    with pytest.raises(TypeError, match="expected one of numba_rnn's ops"):
        nr.vjp(np.cumsum, y)
    with pytest.raises(TypeError, match="vjp was given torch tensors"):
        nr.vjp(nr.selective_scan, **to_torch(GOOD))


@pytest.mark.parametrize(
    ("cotangents", "error", "message"),
    [
        ((zeros(1, 6, 3),), ValueError, r"d_output has shape \(1, 6, 3\); expected that of the output, \(1, 6, 4\)"),
        ((None, zeros(1, 4, 3, dtype=np.complex64)), TypeError, "d_state has type complex64"),
        ((1.0,), TypeError, "d_output is of type float; expected a NumPy array"),
    ],
)
def test_bad_cotangent(cotangents, error, message):
    _, pullback = nr.vjp(nr.selective_scan, **GOOD)
    with pytest.raises(error, match=message):
        pullback(*cotangents)

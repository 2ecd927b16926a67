"""Activation functions for kernels, in the type of their argument. None overflows."""

from numpy import float32

from . import Scalar, device_function
from .primitives import exp, log1p_unit, reciprocal


@device_function
def sigmoid(x: Scalar) -> Scalar:
    return reciprocal(float32(1) + exp(-x))


@device_function
def softplus(x: Scalar) -> Scalar:
    return (x if x > float32(0) else float32(0)) + log1p_unit(exp(-abs(x)))


@device_function
def silu_slope(x: Scalar) -> Scalar:
    opening = sigmoid(x)
    return opening * (float32(1) + x * (float32(1) - opening))


@device_function
def softplus_slope(x: Scalar) -> Scalar:
    """`sigmoid`, from the exponential that `softplus` takes."""
    small = exp(-abs(x))
    return (float32(1) if x > float32(0) else small) * reciprocal(float32(1) + small)

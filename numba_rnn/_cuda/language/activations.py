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

"""Activation functions for kernels, in the type of their argument. None overflows."""

from numpy import float32

from . import Number, device_function
from .primitives import exp, log1p_unit, reciprocal


@device_function
def sigmoid(x: Number) -> Number:
    return reciprocal(float32(1) + exp(-x))


@device_function
def softplus(x: Number) -> Number:
    return (x if x > float32(0) else float32(0)) + log1p_unit(exp(-abs(x)))

"""Functions of CUDA's own mathematics library: accurate over their whole range, and slower than the `primitives`."""

import math

import numpy as np

from . import Scalar, primitive


@primitive
def precise_log(x: Scalar) -> Scalar:
    return np.log(x)


@primitive
def log1p(x: Scalar) -> Scalar:
    return np.log1p(x)


@primitive
def expm1(x: Scalar) -> Scalar:
    return np.expm1(x)


@primitive
def sqrt(x: Scalar) -> Scalar:
    return np.sqrt(x)


@primitive
def sin(x: Scalar) -> Scalar:
    return np.sin(x)


@primitive
def cos(x: Scalar) -> Scalar:
    return np.cos(x)


@primitive
def atan(x: Scalar) -> Scalar:
    return np.arctan(x)


@primitive
def erf(x: Scalar) -> Scalar:
    return type(x)(math.erf(x))


@primitive
def floor(x: Scalar) -> Scalar:
    return np.floor(x)


@primitive
def power(x: Scalar, exponent: Scalar) -> Scalar:
    return np.power(x, exponent)

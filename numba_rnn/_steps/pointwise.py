"""The functions of one element that are not operations of the graph, under the names that torch and NumPy give them."""

import math
from collections.abc import Callable
from typing import Any

from . import formulas as f
from .formulas import primitive, where
from .traced import Traced, are_whole

Function = Callable[..., Any]
sin, cos, atan = map(primitive, ("sin", "cos", "atan"))
_LOG_2 = math.log(2)


def _has_sign_bit(x: Traced) -> Traced:
    return (x < 0) | (1 / x < 0)


def _copysign(size: Any, sign: Any) -> Traced:
    size, sign = f.lifted(size, sign)
    return f.as_real(where(_has_sign_bit(sign), -abs(size), abs(size)))


def _atan2(y: Any, x: Any) -> Traced:
    """It divides by the larger of the two, so the gradient is finite on both axes."""
    y, x = f.lifted(y, x)
    side = _copysign(1, y)
    flat = where(y == 0, 0, atan(y / x)) + where(_has_sign_bit(x), math.pi * side, 0)
    flat = where((y == 0) & (x != 0), f.with_gradient_of(flat, y / x), flat)
    return where(abs(y) > abs(x), math.pi / 2 * side - atan(x / y), flat)


def _asinh(x: Traced) -> Traced:
    size = where(x < 0, -x, x)  # `abs` has no slope at 0
    small = f.log1p(size + size * size / (1 + f.sqrt(1 + size * size)))
    found = where(size > 1e9, f.log(size) + _LOG_2, small)
    return where(x < 0, -found, found)


def _fmod(a: Any, b: Any) -> Traced:
    return a - b * divide(a, b, "trunc")


def _ignoring_nan(function: Function) -> Function:
    def chosen(a: Any, b: Any) -> Traced:
        a, b = f.lifted(a, b)
        return where(a != a, b, where(b != b, a, function(a, b)))

    return chosen


def nan_to_num(x: Traced, nan: float | None = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    if are_whole([x]):
        return x.copied()
    largest = next(iter([value for name, value in _LARGEST.items() if name in str(x.dtype)]))
    x = where(x == math.inf, largest if posinf is None else posinf, x)
    x = where(x == -math.inf, -largest if neginf is None else neginf, x)
    return where(x != x, nan or 0, x)


_LARGEST = dict(
    bfloat16=(2 - 2**-7) * 2.0**127, float16=65504.0, float32=(2 - 2**-23) * 2.0**127, float64=(2 - 2**-52) * 2.0**1023
)


def _round(x: Traced, decimals: int = 0) -> Traced:
    return f.round_half_to_even(x * 10**decimals) / 10**decimals if decimals else f.round_half_to_even(x)


def _logit(x: Traced, eps: float | None = None) -> Traced:
    x = x if eps is None else f.clamp(x, eps, 1 - eps)
    return f.log(x) - f.log1p(-x)


def _xlogy(x: Any, y: Any) -> Traced:
    x, y = f.lifted(x, y)
    return where((x == 0) & ~(y > 0) & (y == y), 0, x * f.log(y))


def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Traced:
    quotient = primitive("/")(a, b)
    if rounding_mode is None:
        return quotient
    rounded = dict(floor=f.floor, trunc=f.truncate)[rounding_mode](quotient)
    return rounded.as_integer() if are_whole((a, b)) else rounded


def _prelu(x: Traced, weight: Any) -> Traced:
    slopes = weight.reshape((-1, *[1] * (x.ndim - 2)))
    return where(x > 0, x, x * slopes)


BOTH: dict[str, Function] = dict(
    positive=lambda x: x,
    square=lambda x: x * x,
    reciprocal=lambda x: 1 / x,
    exp2=lambda x: f.exp(x * _LOG_2),
    log2=lambda x: f.log(x) / _LOG_2,
    log10=lambda x: f.log(x) / math.log(10),
    logaddexp2=lambda a, b: f.logaddexp(a * _LOG_2, b * _LOG_2) / _LOG_2,
    logit=_logit,
    xlogy=_xlogy,
    erfc=lambda x: 1 - f.erf(x),
    ndtr=lambda x: (1 + f.erf(x * math.sqrt(0.5))) / 2,
    tan=lambda x: sin(x) / cos(x),
    sinc=lambda x: where(x == 0, 1, sin(math.pi * x) / (math.pi * x)),
    sinh=lambda x: (f.expm1(x) - f.expm1(-x)) / 2,
    cosh=lambda x: (f.exp(x) + f.exp(-x)) / 2,
    asin=lambda x: _atan2(x, f.sqrt((1 - x) * (1 + x))),
    acos=lambda x: _atan2(f.sqrt((1 - x) * (1 + x)), x),
    atan2=_atan2,
    asinh=_asinh,
    acosh=lambda x: f.log1p(x - 1 + f.sqrt(x - 1) * f.sqrt(x + 1)),
    atanh=lambda x: (f.log1p(x) - f.log1p(-x)) / 2,
    deg2rad=lambda x: x * (math.pi / 180),
    rad2deg=lambda x: x * (180 / math.pi),
    hypot=lambda a, b: f.sqrt(a * a + b * b),
    cbrt=lambda x: _copysign(abs(x) ** (1 / 3), x),
    copysign=_copysign,
    signbit=_has_sign_bit,
    ceil=lambda x: -f.floor(-x),
    trunc=f.truncate,
    frac=lambda x: x - f.truncate(x),
    round=_round,
    fmod=_fmod,
    fmax=_ignoring_nan(lambda a, b: where(a >= b, a, b)),
    fmin=_ignoring_nan(lambda a, b: where(a <= b, a, b)),
    heaviside=lambda x, at_zero: f.detach(where(x == 0, at_zero, f.as_real(x > 0))),
    nan_to_num=nan_to_num,
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == math.inf,
    isposinf=lambda x: x == math.inf,
    isneginf=lambda x: x == -math.inf,
    isfinite=lambda x: abs(x) < math.inf,
    logical_and=lambda a, b: f.as_condition(a) & f.as_condition(b),
    logical_or=lambda a, b: f.as_condition(a) | f.as_condition(b),
    logical_not=lambda x: ~f.as_condition(x),
)
# Each of these is torch's alone, and may be asked to work in place.
ACTIVATIONS: dict[str, Function] = dict(
    relu=f.relu,
    silu=primitive("silu"),
    elu=f.elu,
    gelu=f.gelu,
    prelu=_prelu,
    softplus=f.torch_softplus,
    softsign=lambda x: x / (1 + abs(x)),
    hardtanh=f.hardtanh,
    relu6=lambda x: f.hardtanh(x, 0, 6),
    leaky_relu=lambda x, negative_slope=0.01: where(x > 0, x, negative_slope * x),
    selu=lambda x: 1.0507009873554805 * f.elu(x, 1.6732632423543772),
    celu=lambda x, alpha=1.0: where(x > 0, x, alpha * f.expm1(x / alpha)),
    mish=lambda x: x * f.tanh(f.softplus(x)),
    hardsigmoid=lambda x: f.hardtanh(x + 3, 0, 6) / 6,
    hardswish=lambda x: x * f.hardtanh(x + 3, 0, 6) / 6,
    hardshrink=lambda x, lambd=0.5: where(abs(x) <= lambd, 0, x),
    softshrink=lambda x, lambd=0.5: where(abs(x) <= lambd, 0, x - lambd * f.sign(x)),
    tanhshrink=lambda x: x - f.tanh(x),
    **dict.fromkeys(("threshold", "_threshold"), lambda x, threshold, value: where(x <= threshold, value, x)),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "alpha_dropout", "feature_alpha_dropout"), f.dropout),
)

"""The instructions behind the `primitives` that compute, in the manner of `memory_lowering`."""

import math
from collections.abc import Callable
from typing import Any

from numba.cuda import types

from ..._core.numerics import LN_2, LOG1P_SERIES, LOG2_E
from .emitter import F32, F64, I32, I64, Emitter, Lowered, Type, Value, lowered


def exp2(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        real, *imaginary = code.parts(code.arguments[0])
        size = code.exp2(real)
        if not imaginary:
            return size
        half_turns = code.builder.fmul(imaginary[0], real.type(math.log(2) / math.pi))
        return code.joined([code.builder.fmul(size, code.libdevice(name, half_turns)) for name in ("cospi", "sinpi")])

    return lowered(x(x), emit)


def exp(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        [value] = code.arguments
        return code.exp2(code.builder.fmul(value, value.type(LOG2_E)))

    return lowered(x(x), emit)


def log(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        if x == types.float64:
            return code.libdevice("log", *code.arguments)
        return code.builder.fmul(code.ptx("lg2.approx.ftz.f32 $0, $1;", F32, *code.arguments), F32(LN_2))

    return lowered(x(x), emit)


def log1p_unit(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        [value] = code.arguments
        if x == types.float64:
            return code.libdevice("log1p", value)
        total = F32(LOG1P_SERIES[-1])
        for coefficient in reversed(LOG1P_SERIES[:-1]):
            total = code.builder.fadd(code.builder.fmul(total, value), F32(coefficient))
        return code.builder.fmul(total, value)

    return lowered(x(x), emit)


def _from_libdevice(name: str) -> Callable[..., Lowered]:
    return lambda typing, x: lowered(x(x), lambda code: code.libdevice(name, *code.arguments))


precise_log = _from_libdevice("log")
log1p = _from_libdevice("log1p")
expm1 = _from_libdevice("expm1")
sqrt = _from_libdevice("sqrt")
rsqrt = _from_libdevice("rsqrt")
sin = _from_libdevice("sin")
cos = _from_libdevice("cos")
tanh = _from_libdevice("tanh")
atan = _from_libdevice("atan")
erf = _from_libdevice("erf")
floor = _from_libdevice("floor")


def power(typing: Any, x: Type, exponent: Type) -> Lowered:
    return lowered(x(x, x), lambda code: code.libdevice("pow", *code.arguments))


def rough_tanh(typing: Any, x: Type) -> Lowered:
    return lowered(types.float32(x), lambda code: code.ptx("tanh.approx.f32 $0, $1;", F32, *code.arguments))


def reciprocal(typing: Any, x: Type) -> Lowered:
    text, kind = ("rcp.rn.f64 $0, $1;", F64) if x == types.float64 else ("rcp.approx.ftz.f32 $0, $1;", F32)
    return lowered(x(x), lambda code: code.ptx(text, kind, *code.arguments))


def conjugate(typing: Any, x: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        real, *imaginary = code.parts(code.arguments[0])
        return code.joined([real, *(code.builder.fsub(part.type(-0.0), part) for part in imaginary)])

    return lowered(x(x), emit)


def split(typing: Any, x: Type) -> Lowered:
    real = getattr(x, "underlying_float", x)
    word, fraction_bits, bias = (I32, 23, 127) if real == types.float32 else (I64, 52, 1023)
    result = types.BaseTuple.from_types([x, real])

    def emit(code: Emitter) -> Value:
        builder = code.builder
        parts = code.parts(code.arguments[0])
        field = word(1)  # the largest biased exponent, kept where its reciprocal is a normal number too
        for part in parts:
            own = builder.and_(builder.lshr(builder.bitcast(part, word), word(fraction_bits)), word(2 * bias + 1))
            field = builder.select(builder.icmp_signed(">", own, field), own, field)
        field = builder.select(builder.icmp_signed("<", field, word(2 * bias)), field, word(2 * bias - 1))
        factor = builder.bitcast(builder.shl(builder.sub(word(2 * bias), field), word(fraction_bits)), parts[0].type)
        exponent = builder.sitofp(builder.sub(field, word(bias)), parts[0].type)
        return code.context.make_tuple(
            builder, result, [code.joined([builder.fmul(p, factor) for p in parts]), exponent]
        )

    return lowered(result(x), emit)


def ldexp(typing: Any, x: Type, exponent: Type) -> Lowered:
    def emit(code: Emitter) -> Value:
        value, power = code.arguments
        whole = code.ptx(f"cvt.rni.s32.f{exponent.bitwidth} $0, $1;", I32, power)  # saturates
        whole = code.ptx("max.s32 $0, $1, -4096; min.s32 $0, $0, 4096;", I32, whole)
        return code.joined([code.libdevice("ldexp", part, whole) for part in code.parts(value)])

    return lowered(x(x, exponent), emit)

"""The mathematics of each scan, apart from the loops that run it."""

import functools
import math
from collections.abc import Callable

from ...._algorithms.scan.recurrence import Monoid, Recurrence, Summary, Tuning, scalars
from ...._cuda.language import Scalar, device_function
from ...._cuda.language.primitives import conjugate, exp, ldexp, log, log1p_unit, reciprocal, split


@device_function
def _value(state: Summary) -> Scalar:
    return state.value


@functools.cache
def cumsum(name: str) -> Recurrence:
    """Its backward pass is itself, reversed."""
    real, scalar = scalars(name)

    @device_function
    def empty() -> Summary:
        return Summary(scalar(0), real(0), scalar(0))

    @device_function
    def step(total: Summary, a: Scalar, x: Scalar) -> Summary:
        return Summary(total.value + x, real(0), scalar(0))

    @device_function
    def join(earlier: Summary, later: Summary) -> Summary:
        return Summary(earlier.value + later.value, real(0), scalar(0))

    def tuning(backward: bool, vectors: bool) -> Tuning:
        return Tuning(4, 8, 16, 1) if vectors else Tuning(1, 16, 16, 2)

    return Recurrence(Monoid(1, empty, step, join), scalar(0), _value, tuning)


@functools.cache
def linear_scan(name: str) -> Recurrence:
    """A run takes the state h to `scale * 2 ** exponent * h + value`.

    The product of its gates has an exponent of its own, since it may leave the type's range while no state does.
    """
    real, scalar = scalars(name)

    @device_function
    def empty() -> Summary:
        return Summary(scalar(0), real(0), scalar(1))

    @device_function
    def step(run: Summary, a: Scalar, x: Scalar) -> Summary:
        mantissa, exponent = split(run.scale * a)
        return Summary(a * run.value + x, run.exponent + exponent, mantissa)

    @device_function
    def step_back(run: Summary, a: Scalar, d_h: Scalar) -> Summary:
        """The adjoint is the gradient of the state before the step. `mirrored` has seen to the gates' product."""
        return Summary(a * (run.value + d_h), run.exponent, run.scale)

    @device_function
    def mirrored(run: Summary) -> Summary:
        return Summary(scalar(0), run.exponent, conjugate(run.scale))

    @device_function
    def join(earlier: Summary, later: Summary) -> Summary:
        mantissa, exponent = split(earlier.scale * later.scale)
        value = ldexp(earlier.value * later.scale, later.exponent) + later.value
        return Summary(value, earlier.exponent + later.exponent + exponent, mantissa)

    @device_function
    def linearised(before: Summary, after: Summary, a: Scalar, x: Scalar, d_h: Scalar) -> tuple[Scalar, ...]:
        return conjugate(a), d_h, conjugate(before.value)

    @device_function
    def gradients(before: Summary, after: Summary, d_h: Scalar, previous_h: Scalar) -> tuple[Scalar, Scalar]:
        d_x = before.value + d_h
        return d_x * previous_h, d_x

    def tuning(backward: bool, vectors: bool) -> Tuning:
        return Tuning(1, 16, 4, 3 if backward else 4)

    forward = Monoid(3, empty, step, join)
    adjoint = Monoid(3, empty, step_back, join)
    return Recurrence(forward, scalar(0), _value, tuning, adjoint, mirrored, linearised, gradients)


@functools.cache
def logcumsumexp(name: str) -> Recurrence:
    """A run's sum of exp(x) is `(1 + value) * exp(exponent)`, where the exponent is its largest x.

    Keeping the 1 apart saves the small terms: the output is `exponent + log1p(value)`. The adjoint is a sum of the
    same kind, `value * exp(exponent)`, of `d_y * exp(-y)`.
    """
    real, _ = scalars(name)
    lowest = real(-math.inf)

    @device_function
    def ratio(one: Scalar, other: Scalar) -> Scalar:
        """exp(lower) / exp(higher), and 1 for equal infinities."""
        return real(1) if one == other else exp(-abs(one - other))

    def joiner(unit: Scalar) -> Callable[[Summary, Summary], Summary]:
        @device_function
        def join(earlier: Summary, later: Summary) -> Summary:
            high, low = (later, earlier) if later.exponent > earlier.exponent else (earlier, later)
            weight = ratio(high.exponent, low.exponent)
            return Summary(high.value + (unit + low.value) * weight, high.exponent, real(0))

        return join

    join = joiner(real(1))
    join_back = joiner(real(0))

    @device_function
    def empty() -> Summary:
        return Summary(real(0), lowest, real(0))

    @device_function
    def step(total: Summary, a: Scalar, x: Scalar) -> Summary:
        return join(total, Summary(real(0), x, real(0)))

    @device_function
    def step_back(total: Summary, exponent: Scalar, weight: Scalar) -> Summary:
        """Going back, the exponent never falls."""
        return Summary(weight + total.value * ratio(exponent, total.exponent), exponent, real(0))

    @device_function
    def mirrored(run: Summary) -> Summary:
        return empty()

    @device_function
    def output(total: Summary) -> Scalar:
        near = log1p_unit(total.value)
        far = log(real(1) + total.value)
        return total.exponent + (near if total.value < real(1) else far)

    @device_function
    def linearised(before: Summary, after: Summary, a: Scalar, x: Scalar, d_y: Scalar) -> tuple[Scalar, ...]:
        share = real(0) if x == lowest else ratio(x, after.exponent)
        return -after.exponent, d_y * reciprocal(real(1) + after.value), share

    @device_function
    def gradients(before: Summary, after: Summary, d_y: Scalar, share: Scalar) -> tuple[Scalar, Scalar]:
        return real(0), after.value * share

    def tuning(backward: bool, vectors: bool) -> Tuning:
        return Tuning(1, 16, 8, 2 if backward else 3)

    forward = Monoid(2, empty, step, join)
    adjoint = Monoid(2, empty, step_back, join_back)
    return Recurrence(forward, lowest, output, tuning, adjoint, mirrored, linearised, gradients)


RECURRENCES = {make.__name__: make for make in (cumsum, linear_scan, logcumsumexp)}

"""What each of torch's and NumPy's names does to traced arrays. A method means what its function does."""

import math
from collections import namedtuple
from collections.abc import Callable
from typing import Any

from . import conversions, pointwise, shaping
from . import formulas as f
from .contraction import einsum, linear, matmul, tensordot
from .conversions import converted, keeping_kind
from .formulas import primitive, where
from .shaping import axis_of, listed
from .traced import BOOLEAN, FLOATING, INTEGER, NUMPY, OWN, REMEDIES, TORCH, StepError, Traced

Function = Callable[..., Any]
_Extreme = namedtuple("_Extreme", "values indices")

_PRIMITIVES = "exp log log1p expm1 sqrt rsqrt sin cos tanh atan erf floor abs sigmoid logsigmoid softplus silu relu"
OWN.update({name: primitive(name) for name in (*_PRIMITIVES.split(), "with_gradient_of")})
OWN.update(zip(("lt", "le", "gt", "ge", "eq", "ne"), map(primitive, ("<", "<=", ">", ">=", "==", "!=")), strict=True))
OWN.update(
    add=f.arithmetic("+", "|"),
    mul=f.arithmetic("*", "&"),
    maximum=f.arithmetic("maximum", "|"),
    minimum=f.arithmetic("minimum", "&"),
    sub=primitive("-"),
    div=pointwise.divide,
    neg=primitive("negative"),
    pow=f.power,
    floor_divide=lambda a, b: pointwise.divide(a, b, "floor"),
    remainder=lambda a, b: a - b * pointwise.divide(a, b, "floor"),
    matmul=matmul,
    bitwise_and=primitive("&"),
    bitwise_or=primitive("|"),
    bitwise_not=primitive("~"),
    bitwise_xor=lambda a, b: (a | b) & ~(a & b),
    logical_xor=lambda a, b: f.as_condition(a) != f.as_condition(b),
    where=where,
    clamp=f.clamp,
    detach=f.detach,
    sign=f.sign,
    logaddexp=f.logaddexp,
    reversed_axes=lambda x: shaping.permute(x, range(x.ndim)[::-1]),
    __getitem__=shaping.index,
    concatenate=lambda axis, *parts: shaping.concat(parts, axis),
)


def _over_axes(reduction: Function) -> Function:
    def function(
        x: Traced,
        dim: Any = None,
        keepdim: Any = False,
        *,
        axis: Any = None,
        keepdims: bool = False,
        dtype: Any = None,
    ) -> Any:
        if not isinstance(keepdim, int):  # NumPy takes a type in that place
            keepdim, dtype = False, keepdim
        return reduction(conversions.to(x, dtype), axis if dim is None else dim, keepdim or keepdims)

    return function


def _filled_like(value: Any) -> Function:
    def function(x: Traced, dtype: Any = None, *, shape: Any = None, **_: Any) -> Traced:
        return conversions.filled(x, x.shape if shape is None else listed([shape]), value, dtype)

    return function


def _split_evenly(x: Traced, count: Any, axis: int = 0, dim: int = 0) -> Any:
    """Into that many parts, or at those places."""
    size = x.shape[axis + dim]
    if isinstance(count, int):
        return shaping.split(x, axis + dim, [size // count + (i < size % count) for i in range(count)])
    before = (slice(None),) * axis_of(x, axis + dim)
    return tuple([x[(*before, slice(start, end))] for start, end in zip([0, *count], [*count, size], strict=True)])


def _tile(x: Traced, *counts: Any) -> Traced:
    times = listed(counts)
    x = x[(None,) * (len(times) - x.ndim)]
    for axis, count in enumerate(times, x.ndim - len(times)):
        x = shaping.repeat(x, axis, count, each_entry=False)
    return x


_BOTH = {name: function for name, function in OWN.items() if name not in ("with_gradient_of", "reversed_axes")}
_BOTH.update(pointwise.BOTH)
_SYNONYMS = dict(
    absolute="abs", fabs="abs", multiply="mul", subtract="sub", divide="div", true_divide="div", negative="neg",
    power="pow", float_power="pow", less="lt", less_equal="le", greater="gt", greater_equal="ge", not_equal="ne",
    expit="sigmoid", log_expit="logsigmoid", sgn="sign", fix="trunc", around="round", mod="remainder",
    radians="deg2rad", degrees="rad2deg",
) | {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}  # fmt: skip
_BOTH.update({name: _BOTH[own] for name, own in _SYNONYMS.items()})
_BOTH.update(
    sum=_over_axes(f.total),
    mean=_over_axes(f.mean),
    amax=_over_axes(f.largest),
    amin=_over_axes(f.smallest),
    any=_over_axes(lambda x, axes, keeps: f.largest(f.as_condition(x), axes, keeps) != 0),
    all=_over_axes(lambda x, axes, keeps: f.largest(~f.as_condition(x), axes, keeps) == 0),
    argmax=_over_axes(lambda x, axis, keeps: f.first_largest(x, axis, keeps)[1]),
    argmin=_over_axes(lambda x, axis, keeps: f.first_largest(-x, axis, keeps)[1]),
    cumsum=_over_axes(lambda x, axis, _: f.cumulative_sum(x, axis)),
    squeeze=_over_axes(lambda x, axes, _: shaping.squeeze(x, axes)),
    reshape=lambda x, *sizes, shape=None: shaping.reshape(x, shape or listed(sizes)),
    swapaxes=shaping.swapaxes,
    moveaxis=shaping.moveaxis,
    broadcast_to=shaping.expand,
    tile=_tile,
    concatenate=lambda parts, axis=0, dim=0: shaping.concat(parts, axis + dim),
    column_stack=lambda parts: shaping.concat([each[:, None] if each.ndim == 1 else each for each in parts], 1),
    hsplit=lambda x, count: _split_evenly(x, count, min(x.ndim - 1, 1)),
    ravel=lambda x: shaping.reshape(x, (-1,)),
    stack=lambda parts, axis=0, dim=0: shaping.stack(parts, axis + dim),
    hstack=lambda parts: shaping.concat(parts, min(parts[0].ndim - 1, 1)),
    einsum=lambda equation, *operands, optimize=None: einsum(equation, listed(operands)),
    outer=lambda a, b: einsum("i,j->ij", (a, b)),
    tensordot=lambda a, b, dims=2, axes=None, out=None: tensordot(a, b, dims if axes is None else axes),
    tril=lambda x, diagonal=0, k=0: keeping_kind(x, where(f.above_diagonal(x) <= diagonal + k, x, 0)),
    triu=lambda x, diagonal=0, k=0: keeping_kind(x, where(f.above_diagonal(x) >= diagonal + k, x, 0)),
    zeros_like=_filled_like(0),
    ones_like=_filled_like(1),
    full_like=lambda x, fill_value, dtype=None, **keywords: _filled_like(fill_value)(x, dtype, **keywords),
    diagonal=lambda x, offset=0, dim1=0, dim2=1, axis1=0, axis2=1: _diagonal(x, offset, dim1 + axis1, dim2 + axis2 - 1),
)


def _diagonal(x: Traced, offset: int, one: int, other: int) -> Traced:
    if offset:
        raise StepError("a diagonal with an offset cannot be traced. Slice the array first")
    return f.diagonal(x, one, other)


def _variance(default_correction: int, root: bool) -> Function:
    def function(
        x: Traced, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *,
        axis: Any = None, keepdims: bool = False, correction: Any = None, ddof: Any = None,
    ) -> Traced:  # fmt: skip
        given = [each for each in (unbiased, correction, ddof, default_correction) if each is not None]
        found = f.variance(x, axis if dim is None else dim, keepdim or keepdims, given[0])
        return f.sqrt(found) if root else found

    return function


def _norm(x: Traced, ord: Any = None, dim: Any = None, keepdim: bool = False, p: Any = None, **others: Any) -> Traced:
    axes = others.get("axis", dim)
    order = ord if p is None else p
    if order not in (None, "fro") and len(shaping.axes_of(x, axes)) == 2 and "p" not in others:
        raise StepError("a matrix norm cannot be traced. Use vector_norm, or write it from sums")
    return f.norm(x, order, axes, keepdim or others.get("keepdims", False))


def _numpy_dot(a: Any, b: Any) -> Traced:
    if b.ndim > 2:
        raise StepError("`dot` with more than two axes on its right cannot be traced. Use `@` or einsum")
    return matmul(a, b)


def _numpy_nan_to_num(x: Traced, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    result = pointwise.nan_to_num(x, nan, posinf, neginf)
    return result if copy else x.become(result)


NUMPY.update(
    _BOTH,
    nan_to_num=_numpy_nan_to_num,
    equal=OWN["eq"],
    invert=OWN["bitwise_not"],
    reciprocal=lambda x: keeping_kind(x, 1 / x),
    rint=f.round_half_to_even,
    max=_BOTH["amax"],
    min=_BOTH["amin"],
    var=_variance(0, root=False),
    std=_variance(0, root=True),
    norm=_norm,
    vector_norm=lambda x, axis=None, keepdims=False, ord=2: f.norm(x, ord, axis, keepdims),
    where=lambda condition, a, b: where(f.as_condition(condition), a, b),
    clip=lambda x, a_min=None, a_max=None, *, min=None, max=None: f.clamp(f.clamp(x, a_min, a_max), min, max),
    dot=_numpy_dot,
    vecdot=lambda a, b, axis=-1: f.total(a * b, axis, False),
    inv=f.inverse,
    solve=lambda a, b: f.solve(a, b, is_vector=b.ndim == 1),
    transpose=lambda x, *order, axes=None: shaping.permute(x, axes or listed(order) or range(x.ndim)[::-1]),
    matrix_transpose=lambda x: x.mT,
    expand_dims=lambda x, axis: shaping.unsqueeze(x, axis),
    split=_split_evenly,
    array_split=_split_evenly,
    unstack=lambda x, axis=0: TORCH["unbind"](x, axis),
    flip=lambda x, axis=None: shaping.flip(x, axis),
    roll=lambda x, shift, axis=None: shaping.roll(x, shift, axis),
    repeat=lambda x, repeats, axis: shaping.repeat(x, axis_of(x, axis), repeats, each_entry=True),
    astype=lambda x, dtype, copy=True: conversions.to(x.copied() if copy else x, dtype),
    copy=Traced.copied,
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
)
NUMPY["logaddexp.reduce"] = _over_axes(f.logsumexp)


def _extreme(sign: int) -> Function:
    def function(x: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None, axis: Any = None) -> Any:
        second = other if other is not None else dim if dim is not None else axis
        if second is None:
            return (f.largest if sign > 0 else f.smallest)(x, None, False)
        if not isinstance(second, int):
            return (f.maximum if sign > 0 else f.minimum)(x, second)
        values, indices = f.first_largest(x if sign > 0 else -x, second, keepdim)
        return _Extreme(values if sign > 0 else -values, indices)

    return function


def _split(x: Traced, split_size: Any = None, dim: int = 0, split_size_or_sections: Any = None) -> Any:
    size, sizes = x.shape[dim], split_size_or_sections or split_size
    if not isinstance(sizes, (list, tuple)):
        sizes = [min(sizes, size - start) for start in range(0, size, sizes)]
    return shaping.split(x, dim, sizes)


def _flatten(x: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
    start, end = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return shaping.reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


def _pad(x: Traced, pad: Any, mode: str = "constant", value: Any = None) -> Traced:
    if mode != "constant":
        raise StepError(f"padding in mode {mode!r} cannot be traced. Use cat")
    for i in range(len(pad) // 2):
        axis, (before, after) = x.ndim - 1 - i, pad[2 * i : 2 * i + 2]
        x = shaping.narrow(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
        one = shaping.narrow(x, axis, 0, 1) if before > 0 or after > 0 else x
        sides = [[conversions.filled(one, one.shape, value or 0)] * max(count, 0) for count in (before, after)]
        x = shaping.concat([*sides[0], x, *sides[1]], axis) if before > 0 or after > 0 else x
    return x


def _may_be_in_place(function: Function) -> Function:
    def with_option(input: Traced, *arguments: Any, inplace: bool = False, **keywords: Any) -> Traced:
        result = function(input, *arguments, **keywords)
        return input.become(result) if inplace else result

    return with_option


def _scaled(factor: Any, x: Any) -> Any:
    return x if factor == 1 else factor * x


def _product_and_sum(input: Any, left: Any, right: Any, *, beta: Any = 1, alpha: Any = 1) -> Traced:
    return _scaled(beta, input) + _scaled(alpha, left @ right)


def _along_classes(function: Function) -> Function:
    """Given no axis, torch takes the first of one or three, and otherwise the second."""
    return lambda x, dim=None, dtype=None, **_: function(x, int(x.ndim not in (0, 1, 3)) if dim is None else dim)


def _new(value: Any) -> Function:
    return lambda x, *sizes, size=None, dtype=None, **_: conversions.filled(x, size or listed(sizes), value, dtype)


def _narrow(x: Traced, dim: int, start: int, length: int) -> Traced:
    first = start + x.shape[dim] if start < 0 else start
    if not 0 <= first <= first + length <= x.shape[dim]:
        raise ValueError(f"axis {dim} of an array of shape {x.shape} does not have {length} entries from {start} on")
    return shaping.narrow(x, axis_of(x, dim), first, first + length)


TORCH.update(
    _BOTH,
    **{name: _may_be_in_place(function) for name, function in pointwise.ACTIVATIONS.items()},
    **dict.fromkeys(("float", "double", "half", "bfloat16"), lambda x: converted(x, FLOATING)),
    **dict.fromkeys(("long", "int"), lambda x: converted(x, INTEGER)),
    **dict.fromkeys(("to", "type", "type_as"), conversions.to),
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "linalg_matmul"), matmul),
    **dict.fromkeys(("inverse", "linalg_inv"), f.inverse),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _product_and_sum),
    **dict.fromkeys(("cat", "concat"), _BOTH["concatenate"]),
    **dict.fromkeys(("clamp", "clip"), lambda x, min=None, max=None: f.clamp(x, min, max)),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("view_as", "reshape_as"), lambda x, other: shaping.reshape(x, other.shape)),
)
TORCH.update(
    add=lambda a, other, alpha=1: OWN["add"](a, _scaled(alpha, other)),
    sub=lambda a, other, alpha=1: OWN["sub"](a, _scaled(alpha, other)),
    rsub=lambda a, other: OWN["sub"](other, a),
    addcmul=lambda x, a, b, value=1: x + _scaled(value, a * b),
    addcdiv=lambda x, a, b, value=1: x + _scaled(value, a / b),
    lerp=lambda start, end, weight: start + weight * (end - start),
    log_sigmoid=OWN["logsigmoid"],
    glu=lambda x, dim=-1: _split_evenly(x, 2, dim)[0] * f.sigmoid(_split_evenly(x, 2, dim)[1]),
    clamp_min=lambda x, min: f.clamp(x, min),
    clamp_max=lambda x, max: f.clamp(x, None, max),
    where=lambda condition, input, other: _where(condition, input, other),
    masked_fill=lambda x, mask, value: keeping_kind(x, where(mask, value, x)),
    bool=lambda x: converted(x, BOOLEAN),
    max=_extreme(1),
    min=_extreme(-1),
    var=_variance(1, root=False),
    std=_variance(1, root=True),
    logsumexp=_over_axes(f.logsumexp),
    softmax=_along_classes(f.softmax),
    softmin=_along_classes(lambda x, axis: f.softmax(-x, axis)),
    log_softmax=_along_classes(f.log_softmax),
    cosine_similarity=lambda a, b, dim=1, eps=1e-8: f.cosine_similarity(a, b, dim, eps),
    norm=lambda x, p=2, dim=None, keepdim=False, **_: f.norm(x, p, dim, keepdim),
    linalg_norm=_norm,
    linalg_vector_norm=lambda x, ord=2, dim=None, keepdim=False: f.norm(x, ord, dim, keepdim),
    normalize=f.normalize,
    layer_norm=f.layer_norm,
    rms_norm=f.rms_norm,
    group_norm=f.group_norm,
    batch_norm=f.batch_norm,
    linear=linear,
    linalg_solve=lambda a, b: f.solve(a, b, is_vector=b.ndim == 1 or tuple(b.shape) == tuple(a.shape[:-1])),
    linalg_vecdot=lambda a, b, dim=-1: f.total(a * b, dim, False),
    lstm_cell=f.lstm_cell,
    gru_cell=f.gru_cell,
    rnn_tanh_cell=f.rnn_cell(f.tanh),
    rnn_relu_cell=f.rnn_cell(f.relu),
    view=_BOTH["reshape"],
    flatten=_flatten,
    unflatten=lambda x, dim, sizes: shaping.reshape(x, (*x.shape[:dim], *sizes, *x.shape[axis_of(x, dim) + 1 :])),
    unsqueeze=lambda x, dim: shaping.unsqueeze(x, dim),
    transpose=lambda x, dim0, dim1: shaping.swapaxes(x, dim0, dim1),
    swapdims=shaping.swapaxes,
    t=OWN["reversed_axes"],
    permute=lambda x, *axes, dims=None: shaping.permute(x, dims or listed(axes)),
    movedim=shaping.moveaxis,
    expand=lambda x, *sizes: shaping.expand(x, listed(sizes)),
    expand_as=lambda x, other: (
        x + TORCH["zeros_like"](other) if not isinstance(x, Traced) else shaping.expand(x, other.shape)
    ),
    repeat=_tile,
    repeat_interleave=lambda x, repeats, dim: shaping.repeat(x, axis_of(x, dim), repeats, each_entry=True),
    chunk=lambda x, chunks, dim=0: _split(x, -(-x.shape[dim] // chunks), dim),
    tensor_split=_split_evenly,
    unbind=lambda x, dim=0: tuple([shaping.select(x, dim, i) for i in range(x.shape[dim])]),
    select=lambda x, dim, index: shaping.select(x, dim, index),
    index_select=lambda x, dim, index: shaping.index(x, (slice(None),) * axis_of(x, dim) + (index,)),
    narrow=_narrow,
    flip=lambda x, *axes, dims=None: shaping.flip(x, dims or listed(axes)),
    roll=lambda x, shifts, dims=None: shaping.roll(x, shifts, dims),
    pad=_pad,
    diag_embed=f.diag_embed,
    clone=lambda x, **_: x.copied(),
    copy=lambda x, src: keeping_kind(x, src + _filled_like(0)(x)),
    fill=lambda x, value: _filled_like(value)(x),
    zero=_filled_like(0),
    contiguous=lambda x: x,
    dim=lambda x: x.ndim,
    ndimension=lambda x: x.ndim,
    is_floating_point=lambda x: x.kind == FLOATING,
    numel=lambda x: math.prod(x.shape),
    new_zeros=_new(0),
    new_ones=_new(1),
    new_tensor=lambda x, data, **keywords: x.tracer.like.new_tensor(data, **{"dtype": x.dtype, **keywords}),
    new_full=lambda x, size, fill_value, dtype=None, **_: conversions.filled(x, size, fill_value, dtype),
)


def _where(first: Any, second: Any, other: Any) -> Traced:
    """The function has the condition first, and the method has it second."""
    is_function = first.symbol.node.is_condition if isinstance(first, Traced) else "bool" in str(first.dtype)
    return where(first, second, other) if is_function else where(second, first, other)


# A tensor's operators arrive under their own names.
_OPERATORS = dict(
    add="add", sub="sub", mul="mul", truediv="div", div="div", pow="pow", matmul="matmul", floordiv="floor_divide",
    mod="remainder", xor="bitwise_xor", lt="lt", le="le", gt="gt", ge="ge", eq="eq", ne="ne",
) | {"and": "bitwise_and", "or": "bitwise_or"}  # fmt: skip
TORCH.update({f"__{name}__": OWN[own] for name, own in _OPERATORS.items()})
_SPECIAL = "expit erf erfc exp2 expm1 log1p logit logsumexp ndtr round sinc xlogy softmax log_softmax"
TORCH.update({f"special_{name}": TORCH[name] for name in _SPECIAL.split()}, unsafe_chunk=TORCH["chunk"])

RANDOM = (
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "random", "uniform", "normal",
    "log_normal", "bernoulli", "binomial", "multinomial", "poisson", "geometric", "exponential", "cauchy",
    "_standard_gamma", "_sample_dirichlet", "gumbel_softmax", "rrelu",
)  # fmt: skip
DRAWS = "It draws random numbers. Draw them for all steps before the scan, and pass them as an input"
REMEDIES.update(dict.fromkeys(RANDOM, DRAWS))
REMEDIES.update(
    dict.fromkeys(
        ("embedding", "gather", "take", "take_along_axis", "one_hot"),
        "Look the values up for all steps before the scan, and pass them as an input",
    )
)
REMEDIES.update(dict.fromkeys(("item", "tolist", "numpy"), "A step has no values yet. Return what you want to see"))

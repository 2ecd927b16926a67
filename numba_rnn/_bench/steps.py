"""The rows of `scan` in the benchmark. Each step is plain torch, and has a rival that is timed in the same run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import gated_delta_rule, gated_linear_attention, linear_scan, scan, ssd, steps
from .._core.cases import Arguments, Workload
from ..compat import torch as drop_in
from ..compat.mamba import mamba3_siso_combined
from ..math import with_gradient_of
from ..steps import outer, read
from .measure import Case

CHECKED_STEPS = 256  # the defining loop keeps every state, so it checks only the first ones
ROUNDINGS = 3**0.5  # of a recurrence's operands, of its result, and of what follows


class Row(NamedTuple):
    """`run(weights, *inputs, backend=)` is the scan."""

    run: Callable[..., Any]
    inputs: list[Tensor]
    weights: list[Tensor]
    rival: tuple[str, Callable[..., Any], list[Tensor]] | None = None  # its name, its function and its inputs
    loop_dtype: torch.dtype = torch.float64  # of the defining loop that checks it


def _scanning(step: Callable[..., Any], *shapes: tuple[int, ...]) -> Callable[..., Any]:
    """From a state of zeros. `step` takes the weights first."""

    def run(weights: list[Tensor], *inputs: Tensor, backend: Any = None) -> Any:
        dtype = torch.promote_types(inputs[0].dtype, torch.float32)
        state = tuple(inputs[0].new_zeros(1, *shape, dtype=dtype) for shape in shapes)
        return scan(functools.partial(step, weights), state if state[1:] else state[0], *inputs, backend=backend)

    return run


def _op(function: Callable[..., Any], *inputs: Tensor) -> Any:
    return function.__name__, function, list(inputs)


def _weights(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape) / (2 * shape[-1]) ** 0.5 for shape in shapes]


def _cell(step: Callable[..., Any], shape: tuple[int, ...], parts: int, weights: list[Tensor], *more: Tensor) -> Row:
    layer, x = drop_in.LSTM(shape[2], shape[2], batch_first=True), torch.randn(shape)
    names = [name for name, _ in layer.named_parameters()]

    def with_weights(x: Tensor, *weights: Tensor) -> Any:
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)

    rival = "our LSTM", with_weights, [x, *(each.detach() for each in layer.parameters())]
    return Row(_scanning(step, *[shape[2:]] * parts), [x, *more], weights, rival)


def _lstm_weights(hidden: int) -> list[Tensor]:
    return _weights((4 * hidden, hidden), (4 * hidden, hidden), (4 * hidden,), (4 * hidden,))


def lstm(*shape: int) -> Row:
    def step(weights: Any, state: Any, x: Any) -> Any:
        h, c = torch.lstm_cell(x, state, *weights)
        return h, (h, c)

    return _cell(step, shape, 2, _lstm_weights(shape[2]))


def lstm_with_resets(*shape: int) -> Row:
    def step(weights: Any, state: Any, x: Any, done: Any) -> Any:
        h, c = torch.lstm_cell(x, [part * ~done[:, None] for part in state], *weights)
        return h, (h, c)

    return _cell(step, shape, 2, _lstm_weights(shape[2]), torch.rand(shape[:2]) < 0.02)


def gru_that_resets_first(*shape: int) -> Row:
    def step(weights: Any, h: Any, x: Any) -> Any:
        r, z = functional.linear(torch.cat([x, h], 1), weights[0]).sigmoid().chunk(2, 1)
        h = z * h + (1 - z) * functional.linear(torch.cat([x, r * h], 1), weights[1]).tanh()
        return h, h

    return _cell(step, shape, 1, _weights((2 * shape[2], 2 * shape[2]), (shape[2], 2 * shape[2])))


def lstm_with_a_projection(*shape: int) -> Row:
    def step(weights: Any, state: Any, x: Any) -> Any:
        m, c = torch.lstm_cell(x, state, *weights[:4])
        h = functional.linear(m, weights[4])
        return h, (h, c)

    return _cell(step, shape, 2, _lstm_weights(shape[2]) + _weights((shape[2], shape[2])))


def layer_norm_lstm(*shape: int) -> Row:
    def step(weights: Any, state: Any, x: Any) -> Any:
        given, fed = functional.linear(x, weights[0]), functional.linear(state[0], weights[1])
        i, f, g, o = (given + functional.layer_norm(fed, fed.shape[1:], *weights[2:])).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * functional.layer_norm(c, c.shape[1:]).tanh()
        return h, (h, c)

    return _cell(step, shape, 2, _lstm_weights(shape[2]))


def spiking_layer(*shape: int) -> Row:
    """Among millions of voltages, one may be within float32's rounding of the threshold. In float64 it would spike."""

    def step(weights: Any, v: Any, current: Any) -> Any:
        v = 0.5 * v + current
        spike = with_gradient_of(v > 1, torch.atan(v - 1))
        return (spike, v), v - spike.detach()

    return Row(_scanning(step, shape[2:]), [torch.randn(shape)], [], loop_dtype=torch.float32)


def bucket(*shape: int) -> Row:
    def step(weights: Any, stored: Any, rain: Any) -> Any:
        stored = stored + functional.softplus(rain)
        spill = (stored - 5 * weights[0].exp()).clamp(min=0)
        return spill + 0.1 * stored, 0.9 * (stored - spill)

    return Row(_scanning(step, shape[2:]), [torch.randn(shape)], _weights(shape[2:]))


def linear(*shape: int) -> Row:
    def step(weights: Any, h: Any, x: Any, a: Any) -> Any:
        h = a * h + x
        return h, h

    x, a = torch.randn(shape), torch.rand(shape)
    return Row(_scanning(step, shape[2:]), [x, a], [], _op(linear_scan, a, x))


def _on_a_matrix(step: Callable[..., Any], shape: tuple[int, ...], *inputs: Tensor, rival: Any = None) -> Row:
    """`shape` is (batch, time, heads, keys, values)."""
    return Row(_scanning(lambda _, *arguments: step(*arguments), shape[2:]), list(inputs), [], rival)


def _qkv(*shape: int) -> list[Tensor]:
    q, k = functional.normalize(torch.randn(2, *shape[:4]), dim=-1)
    return [q, k, torch.randn(*shape[:3], shape[4])]


def _log_decay(*shape: int) -> Tensor:
    """That it needs a gradient marks it to stay in float32."""
    return (functional.logsigmoid(torch.randn(shape)) / 16).requires_grad_()


def delta_rule(*shape: int) -> Row:
    def step(h: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
        h = g.exp()[..., None, None] * h
        h = h + outer(k, beta[..., None] * (v - read(k, h)))
        return read(q, h), h

    inputs = *_qkv(*shape), _log_decay(*shape[:3]), torch.rand(shape[:3])
    return _on_a_matrix(step, shape, *inputs, rival=_op(gated_delta_rule, *inputs))


def linear_attention(*shape: int) -> Row:
    def step(h: Any, q: Any, k: Any, v: Any, g: Any) -> Any:
        h = g.exp()[..., None] * h + outer(k, v)
        return read(q, h), h

    inputs = *_qkv(*shape), _log_decay(*shape[:4])
    return _on_a_matrix(step, shape, *inputs, rival=_op(gated_linear_attention, *inputs))


def mamba2(*shape: int) -> Row:
    def step(weights: Any, h: Any, x: Any, dt: Any, B: Any, C: Any) -> Any:
        h = (weights[0] * dt).exp()[..., None, None] * h + outer(B, dt[..., None] * x)
        return read(C, h), h

    A, (C, B, _) = -torch.rand(shape[2]), _qkv(*shape[:2], 1, *shape[3:])
    inputs = [torch.randn(*shape[:3], shape[4]), torch.rand(shape[:3]) / 8, B, C]
    return Row(_scanning(step, shape[2:]), inputs, [A], _op(ssd, *inputs[:2], A, B, C))


def rwkv7(*shape: int) -> Row:
    (r, k, v), erased = _qkv(*shape), _qkv(*shape)[0]
    inputs = r, _log_decay(*shape[:4]), k, v, -erased, erased * torch.rand(shape[:4])
    return _on_a_matrix(steps.rwkv7, shape, *inputs)


def gated_deltanet2(*shape: int) -> Row:
    def step(h: Any, q: Any, k: Any, *others: Any) -> Any:
        return steps.gated_deltanet2(h, functional.normalize(q, dim=-1), functional.normalize(k, dim=-1), *others)

    gates = _log_decay(*shape[:4]), torch.rand(shape[:4]), torch.rand(*shape[:3], shape[4])
    return _on_a_matrix(step, shape, *_qkv(*shape), *gates)


def delta_product(*shape: int) -> Row:
    (q, k, v), (_, other_k, other_v) = _qkv(*shape), _qkv(*shape)
    writes = torch.stack([k, other_k], 2), torch.stack([v, other_v], 2), torch.rand(*shape[:2], 2, shape[2])
    g = _log_decay(*shape[:3])
    rival = _op(gated_delta_rule, q, k, v, g, torch.rand(shape[:3]))
    return _on_a_matrix(steps.delta_product, shape, q, *writes, g, rival=rival)


def mlstm(*shape: int) -> Row:
    """It starts as if in mid-sequence, and has positive features. Otherwise rounding would decide some gradients.

    From an empty normaliser, the first output does not depend on its query. And the normaliser has a kink.
    """

    def run(weights: Any, *inputs: Tensor, backend: Any) -> Any:
        zero = inputs[0].new_zeros((), dtype=torch.promote_types(inputs[0].dtype, torch.float32))
        state = zero.expand(1, *shape[2:]), (zero + 1).expand(1, *shape[2:4]), zero.expand(1, shape[2])
        return scan(steps.mlstm, state, *inputs, backend=backend)

    q, k, v = _qkv(*shape)
    inputs = [16 * q.abs(), k.abs(), v, torch.randn(shape[:3]), 3 + torch.randn(shape[:3])]
    return Row(run, inputs, [], _op(gated_linear_attention, *inputs[:3], _log_decay(*shape[:3])))


def m2rnn(*shape: int) -> Row:
    run = _scanning(lambda weights, *arguments: steps.m2rnn(*arguments, weight=weights[0]), shape[2:])
    return Row(run, [*_qkv(*shape), torch.rand(shape[:3])], _weights((shape[2], shape[4], shape[4])))


def mamba3(*shape: int) -> Row:
    """Through mamba-ssm's function. In float64 that runs other kernels, which check these."""

    def run(weights: Any, x: Any, z: Any, C: Any, B: Any, g: Any, dt: Any, trap: Any, angles: Any, backend: Any) -> Any:
        by_head = angles.expand(-1, -1, shape[2], -1)
        C_bias, B_bias, D = weights
        return (mamba3_siso_combined(C, B, x, g.mT, dt.mT, trap.mT, C_bias, B_bias, by_head, D, z),)

    x, z = torch.randn(2, *shape[:3], shape[4])
    C, B, _ = _qkv(*shape[:2], 1, *shape[3:])
    gates = _log_decay(*shape[:3]), -_log_decay(*shape[:3]), torch.randn(shape[:3])
    inputs = [x, z, C, B, *gates, torch.randn(*shape[:2], 1, shape[3] // 4)]
    return Row(run, inputs, _weights(shape[2:4], shape[2:4], shape[2:3]))


def _on_a_gpu(make: Callable[..., Row], *shape: int) -> tuple[Callable[..., Row], Workload]:
    return make, Workload("cuda", shape, "bfloat16")


_CELLS = lstm, lstm_with_resets, gru_that_resets_first, lstm_with_a_projection, layer_norm_lstm
WORKLOADS = (
    *(_on_a_gpu(make, 32, 1024, 256) for make in _CELLS),
    _on_a_gpu(lstm_with_resets, 128, 128, 256),
    _on_a_gpu(spiking_layer, 32, 2048, 2048),
    _on_a_gpu(linear, 1, 2**20, 16),
    *(
        _on_a_gpu(make, 4, 4096, 32, 128, 128)
        for make in (delta_rule, linear_attention, gated_deltanet2, delta_product)
    ),
    *(_on_a_gpu(make, 4, 4096, 32, 128, 64) for make in (mamba2, mamba3)),
    _on_a_gpu(rwkv7, 8, 4096, 40, 64, 64),
    _on_a_gpu(mlstm, 4, 4096, 8, 256, 512),
    _on_a_gpu(m2rnn, 8, 2048, 16, 64, 16),
    (layer_norm_lstm, Workload("cpu", (16, 256, 128), "float32")),
    (bucket, Workload("cpu", (512, 1000, 1), "float32")),
)


class Cases(NamedTuple):
    timed: Case
    checked: Case
    expected: Arguments
    rivals: dict[str, Case]


def _first_output(result: Any) -> Tensor:
    return result[0][0] if isinstance(result[0], tuple) else result[0]


def cases(make: Callable[..., Row], workload: Workload) -> Cases:
    with torch.device(workload.device):
        row = make(*workload.shape)

    def narrowed(x: Tensor) -> Tensor:
        is_kept = x.requires_grad or not x.is_floating_point()
        return x.detach().to(x.dtype if is_kept else getattr(torch, workload.dtype), copy=True)

    def case_of(change: Callable[[Tensor], Tensor], time: Any, backend: Any = None, cotangent: Any = None) -> Case:
        weights, inputs = [*map(change, row.weights)], [change(x[:, :time]) for x in row.inputs]
        leaves = {str(i): x.requires_grad_() for i, x in enumerate([*inputs, *weights]) if x.is_floating_point()}
        return Case(lambda **_: _first_output(row.run(weights, *inputs, backend=backend)), leaves, cotangent)

    def widened(x: Tensor) -> Tensor:
        return narrowed(x).to(row.loop_dtype) if x.is_floating_point() else x

    checked = case_of(narrowed, CHECKED_STEPS)
    expected = case_of(widened, CHECKED_STEPS, "loop", checked.cotangent.to(row.loop_dtype)).results()
    rivals = {}
    if workload.device == "cpu" or make is m2rnn:
        rivals["torch loop"] = case_of(lambda x: narrowed(x).float(), None, "loop")
    elif row.rival:
        name, function, given = row.rival
        leaves = {str(i): narrowed(x).requires_grad_() for i, x in enumerate(given)}
        rivals[name] = Case(lambda **leaves: function(*leaves.values()), leaves)
    return Cases(case_of(narrowed, None), checked, expected, rivals)

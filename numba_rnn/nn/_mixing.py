"""What lies between the projections of Mamba-2 and of the delta rule's layers: a convolution, an op and a gated norm.

On ordinary GPU tensors it is one autograd function. That makes the convolution's output again in backward, and the ops
write their gradients side by side, so that nothing is joined or copied.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.op import Call, Op
from .._ops.causal_conv1d import contract as convolution
from .._runtime import execute
from .._runtime.dispatch import call
from .._runtime.torch.bridge import call_in_place
from .._runtime.torch.libraries import library_of
from .._runtime.torch.tensors import checked
from .._steps.tracing import leaves, with_leaves
from ._convolution import advance
from ._fused import backward_op_by_op, is_plain_backward, is_worth_fusing
from ._gated_norm import Norm, has_kernel
from ._layer import SequenceLayout


class Mixer(NamedTuple):
    op: Op
    options: Any
    vectors: tuple[tuple[str, int, int], ...]  # the op's inputs that are convolved: each one's name, heads and size
    norm: Norm | None
    cuts: tuple[int, ...] = ()  # for Mamba-2's one projection, the widths of z, of what is convolved, and of dt

    def split(self, projected: Sequence[Any]) -> tuple[Sequence[Tensor], Any, dict[str, Tensor]]:
        """What is convolved, the gate, and the op's other inputs."""
        if not self.cuts:
            return projected[:-1], projected[-1], {}
        z, xbc, dt = projected[0].split(self.cuts, 2)
        return [xbc], z, dict(delta=dt)

    def by_name(self, convolved: Sequence[Tensor]) -> dict[str, Tensor]:
        parts = convolved if convolved[1:] else convolved[0].split([heads * size for _, heads, size in self.vectors], 2)
        return {name: x.unflatten(2, shape) for (name, *shape), x in zip(self.vectors, parts, strict=True)}


class Operands(NamedTuple):
    projected: tuple[Any, ...]  # the vectors, in one tensor or in three, and then the gate; or see `Mixer.cuts`
    convolutions: tuple[convolution.Inputs, ...]  # each without its x. There are none if that work is done.
    others: Any  # the op's inputs, without those that are projected
    norm_weight: Tensor | None = None
    mask: Tensor | None = None  # (batch, time, 1), which multiplies the convolutions' outputs


def _convolving(mixer: Mixer, given: Operands, layout: SequenceLayout) -> list[Call]:
    pairs = zip(given.convolutions, mixer.split(given.projected)[0], strict=True) if given.convolutions else ()
    return [Call(convolution.OP, each._replace(x=x), *layout[1:], convolution.Options(True), None) for each, x in pairs]


def _recurring(mixer: Mixer, given: Operands, layout: SequenceLayout, convolved: Sequence[Tensor]) -> Call:
    """With no norm, an op that has a gate of its own applies it."""
    _, z, others = mixer.split(given.projected)
    if mixer.norm is None and z is not None:
        others = others | dict(z=z.unflatten(2, mixer.vectors[0][1:]))
    inputs = given.others._replace(**mixer.by_name(convolved), **others)
    return Call(mixer.op, inputs, *layout[1:], mixer.options, None)


def _masked(given: Operands, convolved: Sequence[Tensor]) -> Sequence[Tensor]:
    return convolved if given.mask is None else [x * given.mask for x in convolved]


def _normed(mixer: Mixer, given: Operands, y: Tensor) -> Tensor:
    y = y.flatten(2)
    return mixer.norm.apply(y, mixer.split(given.projected)[1], given.norm_weight) if mixer.norm else y


def mix(mixer: Mixer, given: Operands, layout: SequenceLayout) -> tuple[Tensor, ...]:
    """The output, (batch, time, channels); each convolution's final state; and the op's."""
    if mixer.norm and given.convolutions and has_kernel(given.projected[0], mixer.norm.group_size):
        tensors = leaves(given)
        if is_worth_fusing(tensors) and mixer.split(given.projected)[1] is not None:
            return _Fused.apply((mixer, with_leaves(given, iter(range(len(tensors)))), layout), *tensors)
    return _op_by_op(mixer, given, layout)


def mix_in_place(mixer: Mixer, given: Operands, layout: SequenceLayout) -> Tensor:
    """Changes the states. A convolution's may hold one input more than it needs."""
    convolved = [advance(each) for each in _convolving(mixer, given, layout)] or mixer.split(given.projected)[0]
    [y] = call_in_place(_recurring(mixer, given, layout, _masked(given, convolved)))
    return _normed(mixer, given, y)


def _op_by_op(mixer: Mixer, given: Operands, layout: SequenceLayout) -> tuple[Tensor, ...]:
    results = [call(each) for each in _convolving(mixer, given, layout)]
    convolved = [x for x, _ in results] or mixer.split(given.projected)[0]
    y, state = call(_recurring(mixer, given, layout, _masked(given, convolved)))
    return _normed(mixer, given, y), *[conv_state for _, conv_state in results], state


def _convolved(calls: Sequence[Call], given: Operands) -> tuple[Sequence[Tensor], list[Tensor]]:
    """Outside autograd: the outputs and the final states."""
    library = library_of(given.projected[0].device)
    results = [execute.forward(checked(each), library, save=False)[0] for each in calls]
    return [x if given.mask is None else x.mul_(given.mask) for x, _ in results], [state for _, state in results]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, way: tuple[Mixer, Operands, SequenceLayout], *tensors: Tensor) -> tuple[Tensor, ...]:
        mixer, places, layout = way
        assert mixer.norm
        given, library = with_leaves(places, iter(tensors)), library_of(tensors[0].device)
        convolved, conv_states = _convolved(_convolving(mixer, given, layout), given)
        (y, state), saved = execute.forward(checked(_recurring(mixer, given, layout, convolved)), library, save=True)
        norming = mixer.norm.call(y.flatten(2), mixer.split(given.projected)[1], given.norm_weight)
        (normed,), _ = execute.forward(checked(norming), library, save=False)

        context.way = mixer, places, layout._replace(cu_seqlens=None, lengths=None), len(tensors)
        context.save_for_backward(*tensors, layout.cu_seqlens, layout.lengths, y, *saved)
        context.set_materialize_grads(False)
        return normed.flatten(2), *conv_states, state

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        (mixer, places, layout, count), everything = context.way, context.saved_tensors
        tensors, (cu_seqlens, lengths, *kept) = everything[:count], everything[count:]
        layout = layout._replace(cu_seqlens=cu_seqlens, lengths=lengths)

        def forward(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return _op_by_op(mixer, with_leaves(places, iter(tensors)), layout)

        if not is_plain_backward(tensors, cotangents):
            return None, *backward_op_by_op(forward, tensors, cotangents)
        found = _backward(mixer, with_leaves(places, iter(tensors)), layout, kept, cotangents)
        return None, *leaves(found), *[None] * (places.mask is not None)


def _backward(mixer: Mixer, given: Operands, layout: SequenceLayout, kept: list[Tensor], cotangents: Any) -> Operands:
    assert mixer.norm and given.norm_weight is not None
    y, *saved = kept
    d_normed, *d_conv_states, d_state = cotangents
    library = library_of(y.device)
    allocate = torch.empty_like if layout.lengths is None else torch.zeros_like
    d_projected = tuple(allocate(x, memory_format=torch.contiguous_format) for x in given.projected)
    d_unconvolved, d_z, d_others = mixer.split(d_projected)

    norming = mixer.norm.call(y.flatten(2), mixer.split(given.projected)[1], given.norm_weight)
    by_group = norming.inputs.x.shape[2:]
    d_normed = None if d_normed is None else d_normed.unflatten(2, by_group)
    of_norm = execute.backward(norming, library, [], (d_normed,), dict(z=d_z.unflatten(2, by_group)))

    calls = _convolving(mixer, given, layout)
    convolved, _ = _convolved(calls, given)
    d_convolved = [*map(allocate, convolved)]
    into = mixer.by_name(d_convolved) | d_others
    of_op = execute.backward(
        _recurring(mixer, given, layout, convolved), library, saved, (of_norm.x.view(y.shape), d_state), into
    )
    of_convolutions = [
        execute.backward(
            each, library, [], (d_x if given.mask is None else d_x.mul_(given.mask), d_last), dict(x=target)
        )
        for each, d_x, d_last, target in zip(calls, d_convolved, d_conv_states, d_unconvolved, strict=True)
    ]
    d_weight = of_norm.weight.flatten() if of_norm.weight.numel() == len(given.norm_weight) else of_norm.weight.sum(0)
    others = of_op._replace(**dict.fromkeys(into))
    return Operands(d_projected, tuple(each._replace(x=None) for each in of_convolutions), others, d_weight)

"""What lies between the projections of Mamba-2 and of the delta rule's layers: a convolution, an op and a gated norm.

On ordinary GPU tensors it is one autograd function. That makes the convolution's output again in backward, and the ops
write their gradients side by side, so that nothing is joined or copied. Each direction, and a token, is one tape.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import Spec
from .._core.dtypes import name_of
from .._core.op import Call, Op
from .._ops.causal_conv1d import contract as convolution
from .._runtime import execute
from .._runtime.dispatch import call
from .._runtime.torch.bridge import call_in_place, forward_in_place
from .._runtime.torch.fast_path import OneWay, fast_paths_for
from .._runtime.torch.libraries import library_of
from .._runtime.torch.tensors import (
    are_ordinary,
    boundaries_beside,
    checked,
    is_plain_eager,
    is_writable,
    wants_gradient,
)
from ._convolution import advance, spare_inputs, with_its_state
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

    def flat(self) -> list[Any]:
        """With its Nones."""
        return [*self.projected, *[x for each in self.convolutions for x in each], *self.others, *self[-2:]]


class _Way(NamedTuple):
    """All of a call but its tensors."""

    mixer: Mixer
    projections: int
    convolutions: int
    seqs: int
    reverse: bool

    @classmethod
    def of(cls, mixer: Mixer, given: Operands, layout: SequenceLayout) -> "_Way":
        return cls(mixer, len(given.projected), len(given.convolutions), layout.seqs, layout.reverse)

    def operands(self, tensors: Sequence[Any]) -> Operands:
        """The reverse of `Operands.flat`."""
        first, size = self.projections, len(convolution.Inputs._fields)
        end = first + self.convolutions * size
        convolutions = tuple([convolution.Inputs(*tensors[i : i + size]) for i in range(first, end, size)])
        return Operands(tuple(tensors[:first]), convolutions, self.mixer.op.inputs(*tensors[end:-2]), *tensors[-2:])

    def layout(self, cu_seqlens: Tensor | None, lengths: Tensor | None) -> SequenceLayout:
        return SequenceLayout(self.seqs, cu_seqlens, lengths, self.reverse)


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


def _has_kernels(mixer: Mixer, given: Operands) -> bool:
    is_whole = given.convolutions and (mixer.cuts or given.projected[-1] is not None)
    return bool(mixer.norm and is_whole and has_kernel(given.projected[0], mixer.norm.group_size))


def mix(mixer: Mixer, given: Operands, layout: SequenceLayout) -> tuple[Tensor, ...]:
    """The output, (batch, time, channels); each convolution's final state; and the op's."""
    if _has_kernels(mixer, given) and is_worth_fusing(tensors := given.flat()):
        edges = boundaries_beside(given.projected[0], layout.cu_seqlens, layout.lengths)
        return _Fused.apply((_Way.of(mixer, given, layout), edges), *tensors)
    return _op_by_op(mixer, given, layout)


def mix_in_place(mixer: Mixer, given: Operands, layout: SequenceLayout) -> Tensor:
    """Changes the states. A convolution's may hold one input more than it needs."""
    is_plain = given.mask is None and layout.cu_seqlens is None and layout.lengths is None
    if is_plain and is_plain_eager() and _has_kernels(mixer, given) and (y := _token(mixer, given, layout)) is not None:
        return y
    convolved = [advance(each) for each in _convolving(mixer, given, layout)] or mixer.split(given.projected)[0]
    [y] = call_in_place(_recurring(mixer, given, layout, _masked(given, convolved)))
    return _normed(mixer, given, y)


def _are_writable(given: Operands, states: Sequence[Tensor]) -> bool:
    return all(map(is_writable, states)) and all([spare_inputs(each) <= 1 for each in given.convolutions])


def _token(mixer: Mixer, given: Operands, layout: SequenceLayout) -> Tensor | None:
    """None unless every op can run in place."""

    def run(library: Any) -> list[Tensor]:
        calls = [with_its_state(checked(each)) for each in _convolving(mixer, given, layout)]
        convolved = [forward_in_place(each, library)[0] for each in calls]
        [y] = forward_in_place(checked(_recurring(mixer, given, layout, convolved)), library)
        return [_normed_by(library, mixer, given, y)]

    x, tensors = given.projected[0], given.flat()
    states = [*[each.initial_state for each in given.convolutions], given.others.initial_state]
    paths = fast_paths_for((_Way.of(mixer, given, layout), x.shape, torch.is_grad_enabled())).in_place
    if found := paths.find(tensors):
        [y] = found[0].tape.run(found[1])
    elif x.shape[1] > 1 or wants_gradient(tensors) or not (are_ordinary(tensors) and _are_writable(given, states)):
        return None
    else:
        [y] = paths.learn(run, tensors, library_of(x.device))
    torch.autograd.graph.increment_version(states)
    return y


def _op_by_op(mixer: Mixer, given: Operands, layout: SequenceLayout) -> tuple[Tensor, ...]:
    results = [call(each) for each in _convolving(mixer, given, layout)]
    convolved = [x for x, _ in results] or mixer.split(given.projected)[0]
    y, state = call(_recurring(mixer, given, layout, _masked(given, convolved)))
    return _normed(mixer, given, y), *[conv_state for _, conv_state in results], state


def _convolved(library: Any, calls: Sequence[Call], given: Operands) -> tuple[Sequence[Tensor], list[Tensor]]:
    """Outside autograd: the outputs and the final states."""
    results = [execute.forward(checked(each), library, save=False)[0] for each in calls]
    return [x if given.mask is None else x.mul_(given.mask) for x, _ in results], [state for _, state in results]


def _normed_by(library: Any, mixer: Mixer, given: Operands, y: Tensor) -> Tensor:
    assert mixer.norm
    norming = mixer.norm.call(y.flatten(2), mixer.split(given.projected)[1], given.norm_weight)
    return execute.forward(checked(norming), library, save=False)[0][0].flatten(2)


def _by_tape(paths: OneWay, passes: Callable[[Any], Any], tensors: Sequence[Any], mask: Tensor | None) -> Sequence[Any]:
    """torch applies a mask, which a tape cannot."""
    library = library_of(tensors[0].device)
    return paths.run(passes, tensors, library) if mask is None else passes(library)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: tuple[_Way, Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        way, edges = settings

        def run(library: Any) -> list[Tensor]:
            mixer, given, layout = way.mixer, way.operands(tensors), way.layout(*edges)
            convolved, conv_states = _convolved(library, _convolving(mixer, given, layout), given)
            recurring = checked(_recurring(mixer, given, layout, convolved))
            (y, state), saved = execute.forward(recurring, library, save=True)
            return [_normed_by(library, mixer, given, y), *conv_states, state, y, *saved]

        context.way, context.paths, context.count = way, fast_paths_for((way, tensors[0].shape)), len(tensors)
        results, outputs = _by_tape(context.paths.forward, run, (*tensors, *edges), tensors[-1]), way.convolutions + 2
        context.save_for_backward(*tensors, *edges, *results[outputs:])
        context.set_materialize_grads(False)
        return tuple(results[:outputs])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        way, everything = context.way, context.saved_tensors
        tensors, (cu_seqlens, lengths, *kept) = everything[: context.count], everything[context.count :]
        layout = way.layout(cu_seqlens, lengths)

        def forward(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return _op_by_op(way.mixer, way.operands(tensors), layout)

        def run(library: Any) -> list[Tensor]:
            return _backward(library, way.mixer, way.operands(tensors), layout, kept, cotangents).flat()

        if not is_plain_backward(tensors, cotangents):
            return None, *backward_op_by_op(forward, tensors, cotangents)
        *found, by_group, _ = _by_tape(context.paths.backward, run, (*everything, *cotangents), tensors[-1])
        return None, *found, by_group.flatten() if by_group.numel() == len(tensors[-2]) else by_group.sum(0), None


def _backward(
    library: Any, mixer: Mixer, given: Operands, layout: SequenceLayout, kept: list[Tensor], cotangents: Any
) -> Operands:
    """The gradient of the norm's weight is that of each group."""
    assert mixer.norm
    y, *saved = kept
    d_normed, *d_conv_states, d_state = cotangents

    def allocate(x: Tensor) -> Tensor:
        return library.empty(Spec(tuple(x.shape), name_of(x.dtype)), layout.lengths is not None)

    d_projected = tuple(map(allocate, given.projected))
    d_unconvolved, d_z, d_others = mixer.split(d_projected)

    norming = mixer.norm.call(y.flatten(2), mixer.split(given.projected)[1], given.norm_weight)
    by_group = norming.inputs.x.shape[2:]
    d_normed = None if d_normed is None else d_normed.unflatten(2, by_group)
    of_norm = execute.backward(norming, library, [], (d_normed,), dict(z=d_z.unflatten(2, by_group)))

    calls = _convolving(mixer, given, layout)
    convolved, _ = _convolved(library, calls, given)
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
    others = of_op._replace(**dict.fromkeys(into))
    return Operands(d_projected, tuple(each._replace(x=None) for each in of_convolutions), others, of_norm.weight)

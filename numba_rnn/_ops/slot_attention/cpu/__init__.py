"""Gated slot attention on the CPU: one kernel makes every pass over time, and NumPy does what lies between."""

from typing import Any

import numpy as np

from ...._core.sequences import Sequences
from ...._cpu.memory import deliver, source, target
from ...._cpu.threads import Threads
from ..contract import Inputs, Options, Sweep
from .kernels import CHUNK_STEPS, gates_kernel, means_kernel, sweep_kernel


class Passes:
    """A call's inputs in the working type, with the gates of `g=None`, and hk as (slots, keys)."""

    def __init__(self, inputs: Inputs, sequences: Sequences, options: Options, acc_dtype: str, device: Threads) -> None:
        self.sequences, self.acc_dtype, self.device = sequences, acc_dtype, device
        self.steps = 1 if options.algorithm == "recurrent" else CHUNK_STEPS
        self.q, self.k, self.v, self.s = (source(array, (), acc_dtype) for array in inputs[:4])
        self.heads = self.k.shape[2]
        self.query_heads = self.q.shape[2]
        self.scale = options.scale(self.q.shape[3])
        self.hk, self.hv = self.states(inputs.initial_hk, inputs.initial_hv)
        if inputs.g is None:
            self.s, self.g = self.s.copy(order="C"), np.zeros(self.s.shape, acc_dtype)
            self.over_slots(means_kernel, False, self.s, self.g, self.s, self.g)
        else:
            self.g = source(inputs.g, (), acc_dtype)

    def states(self, hk: Any, hv: Any) -> tuple[np.ndarray, np.ndarray]:
        outer = (self.sequences.seqs, self.heads)
        slots = self.s.shape[3]
        return source(hk, (*outer, self.k.shape[3], slots), self.acc_dtype).mT, source(
            hv, (*outer, slots, self.v.shape[3]), self.acc_dtype
        )

    def over_slots(self, kernel: Any, *arguments: Any) -> None:
        tasks = self.sequences.seqs * self.heads
        direction = -1 if self.sequences.reverse else 1
        self.device.run(kernel(self.acc_dtype), tasks, self.s.size, self.sequences.spans(1), direction, *arguments)

    def for_each_query(self, size: int, array: Any = None) -> np.ndarray:
        """Where a result goes: `array`, if it has a head for each query head."""
        shape = (*self.q.shape[:3], size)
        return (
            target(array, (), self.acc_dtype)
            if array is not None and array.shape == shape
            else np.zeros(shape, self.acc_dtype)
        )

    def over_groups(self, parts: np.ndarray, axis: int) -> np.ndarray:
        if self.heads == self.query_heads:
            return parts
        grouped = self.heads, self.query_heads // self.heads
        return parts.reshape(*parts.shape[:axis], *grouped, *parts.shape[axis + 1 :]).sum(axis + 1)

    def run(
        self, sweep: Sweep, scale: float, by_slot: Any = None, by_channel: Any = None, back: bool = False
    ) -> np.ndarray:
        """Each reading is a reader and where its results go. Returns the last state of each query head."""
        seqs, _, slots, size = sweep.start.shape
        finish = np.empty((seqs, self.query_heads, slots, size), self.acc_dtype)
        nothing = np.empty((0,) * 4, self.acc_dtype)
        reverse = self.sequences.reverse != back
        spans = self.sequences._replace(reverse=reverse).spans(1)
        settings = spans, -1 if reverse else 1, back, self.steps, finish.dtype.type(scale)
        readings = *(by_slot or (nothing, nothing)), *(by_channel or (nothing, nothing))
        work = self.q[..., :1].size * size * (1 + slots // 8)
        self.device.run(
            sweep_kernel(self.acc_dtype), seqs * self.query_heads, work, *settings, *sweep[:4], finish, *readings
        )
        return finish


def _softmax(scores: np.ndarray) -> np.ndarray:
    values = scores - scores.max(-1, keepdims=True, initial=-np.inf)
    np.exp(values, out=values)
    return np.divide(values, values.sum(-1, keepdims=True), out=values)


@np.errstate(all="ignore")
def forward(
    inputs: Inputs, sequences: Sequences, options: Options, outputs: Any, saved: Any, acc_dtype: str, device: Threads
) -> None:
    call = Passes(inputs, sequences, options, acc_dtype, device)
    scores = call.for_each_query(call.s.shape[3], saved[0])
    o = call.for_each_query(call.v.shape[3], outputs[0])
    hk = call.run(Sweep(call.k, call.s, call.g, call.hk, None), call.scale, by_slot=(call.q, scores))
    hv = call.run(Sweep(call.v, call.s, call.g, call.hv, None), 1, by_channel=(_softmax(scores), o))
    group = max(call.query_heads // max(call.heads, 1), 1)
    for output, value in zip(outputs, (o, hk[:, ::group].mT, hv[:, ::group]), strict=True):
        deliver(output, value)


@np.errstate(all="ignore")
def backward(
    inputs: Inputs,
    sequences: Sequences,
    options: Options,
    saved: Any,
    cotangents: Any,
    gradients: Inputs,
    acc_dtype: str,
    device: Threads,
) -> None:
    call = Passes(inputs, sequences, options, acc_dtype, device)
    (scores,) = saved
    q = call.q
    k = call.k
    v = call.v
    s = call.s
    g = call.g
    probabilities = _softmax(scores)
    d_o = source(cotangents[0], (*q.shape[:3], v.shape[3]), acc_dtype)
    d_hk, d_hv = call.states(*cotangents[1:])
    d_q, d_k, d_v = (call.for_each_query(gradient.shape[3], gradient) for gradient in gradients[:3])
    taken, d_s, more_d_s = (call.for_each_query(s.shape[3]) for _ in range(3))

    call.run(Sweep(v, s, g, call.hv, None), 1, by_slot=(d_o, taken))
    taken *= probabilities
    d_scores = taken - probabilities * taken.sum(-1, keepdims=True)
    taken += d_scores * scores
    call.run(Sweep(k, s, g, call.hk, None), call.scale, by_channel=(d_scores, d_q))
    d_hk = call.over_groups(call.run(Sweep(q, d_scores, g, d_hk, None), call.scale, (k, d_s), (s, d_k), back=True), 1)
    d_hv = call.over_groups(
        call.run(Sweep(d_o, probabilities, g, d_hv, None), 1, (v, more_d_s), (s, d_v), back=True), 1
    )

    # A gate's gradient is the old state times that state's gradient: reading takes from it, and writing adds to it.
    d_s = call.over_groups(np.add(d_s, more_d_s, out=d_s), 2)
    d_g = np.ascontiguousarray(np.multiply(s, d_s, out=np.zeros_like(d_s), where=d_s != 0) - call.over_groups(taken, 2))
    products = (call.hk * d_hk).sum(3, np.float64) + (call.hv * d_hv).sum(3, np.float64)
    call.over_slots(gates_kernel, np.ascontiguousarray(products), d_g)
    if inputs.g is None:
        call.over_slots(means_kernel, True, s, g, d_s, d_g)
    values = d_q, call.over_groups(d_k, 2), call.over_groups(d_v, 2), d_s, d_g, d_hk.mT, d_hv
    for gradient, value in zip(gradients, values, strict=True):
        deliver(gradient, value)

"""The recurrence on the CPU: prepares the arrays, and runs the kernels on several threads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.sequences import Sequences
from ..._cpu.memory import deliver, source, target
from ..._cpu.threads import Threads
from ..chunked.problem import Gradients, Problem, Rule
from .cpu_chunks import chunks_backward_kernel
from .cpu_kernels import backward_kernel, forward_kernel, smallest_kept
from .cpu_norms import normalize_backward, normalized


def unpadded(array: np.ndarray, sequences: Sequences, acc_dtype: str) -> np.ndarray:
    """In the working type, with 0 in place of any padding."""
    values = source(array, array.shape, acc_dtype)
    if sequences.lengths is None:
        return values
    within = np.arange(sequences.time) < sequences.lengths[:, None]
    return np.where(within.reshape(within.shape + (1,) * (array.ndim - 2)), values, 0)


class _Call:
    def __init__(self, threads: Threads, rule: Rule, problem: Problem, sequences: Sequences, acc_dtype: str) -> None:
        self.threads, self.sequences, self.delta, self.acc_dtype = threads, sequences, rule.delta, acc_dtype
        self.q, self.k, self.v = (unpadded(array, sequences, acc_dtype) for array in problem[:3])
        if rule.normalize:
            q, k = normalized(threads, self.q, problem.scale), normalized(threads, self.k, 1)
        else:
            q, k = self.q if problem.scale == 1 else self.q * problem.scale, self.k
        batch, time, heads, values = self.v.shape
        self.per_key = batch, time, heads, k.shape[3]
        self.state_shape = sequences.seqs, heads, k.shape[3], values
        g, strength = problem.gates
        g = problem.key_gates if g is None else g[..., None]
        decays = np.exp(source(g, (), acc_dtype))
        decays = np.where(decays < smallest_kept(acc_dtype), 0, decays)
        strength = np.ones((), acc_dtype) if strength is None else source(strength[..., None], (), acc_dtype)
        self.arrays = (
            q,
            k,
            self.v,
            np.broadcast_to(decays, self.per_key),
            np.broadcast_to(strength, (batch, time, heads, 1)),
            np.broadcast_to(source(problem.skip, (), acc_dtype), (1, 1, heads, values)),
            source(problem.start, self.state_shape, acc_dtype),
        )

    def run(self, kernel: Any, *arrays: np.ndarray) -> None:
        sequences = self.sequences
        if tasks := sequences.seqs * self.v.shape[2]:
            settings = sequences.spans(1), -1 if sequences.reverse else 1, self.delta
            work = self.v.size * self.k.shape[3] // 8
            self.threads.run(kernel(self.acc_dtype), tasks, work, *settings, *self.arrays, *arrays)


@np.errstate(all="ignore")
def forward(
    threads: Threads, rule: Rule, problem: Problem, sequences: Sequences, outputs: Sequence[Any], acc_dtype: str
) -> None:
    out, final_state = outputs
    call = _Call(threads, rule, problem, sequences, acc_dtype)
    found = target(out, out.shape, acc_dtype)
    finish = target(final_state, call.state_shape, acc_dtype)
    call.run(forward_kernel, found, finish)
    if problem.z is not None:
        z = unpadded(problem.z, sequences, acc_dtype)
        found *= z / (1 + np.exp(-z))
    deliver(out, found)
    deliver(final_state, finish)


@np.errstate(all="ignore")
def backward(
    threads: Threads,
    rule: Rule,
    problem: Problem,
    sequences: Sequences,
    cotangents: Sequence[Any],
    gradients: Gradients,
    acc_dtype: str,
) -> None:
    call = _Call(threads, rule, problem, sequences, acc_dtype)
    batch, time, heads, keys = call.per_key
    d_out = source(cotangents[0], call.v.shape, acc_dtype)
    d_finish = source(cotangents[1], call.state_shape, acc_dtype)
    d_q, d_k = np.zeros((2, *call.per_key), acc_dtype)
    d_g = np.zeros((batch, time, heads, 1 if problem.key_gates is None else keys), acc_dtype)
    d_v = target(gradients.v, call.v.shape, acc_dtype)
    d_strength = np.zeros((batch, time, heads, 1), acc_dtype)
    d_start = target(gradients.start, call.state_shape, acc_dtype)
    d_skip = np.zeros((sequences.seqs, 1, *call.v.shape[2:]), acc_dtype)
    arrays = d_out, d_finish, d_q, d_k, d_v, d_g, d_strength, d_start
    if problem.key_gates is None and not rule.delta:
        call.run(chunks_backward_kernel, *arrays, d_skip)
    else:
        call.run(backward_kernel, *arrays)

    key_heads = call.k.shape[2]
    for which, (parts, x, scale) in enumerate(((d_q, call.q, problem.scale), (d_k, call.k, 1))):
        if heads != key_heads:
            parts = np.einsum("btghk->btgk", parts.reshape(batch, time, key_heads, heads // key_heads, keys), order="C")
        if rule.normalize:
            normalize_backward(threads, x, scale, parts)
        elif scale != 1:
            parts *= scale
        deliver(gradients[which], parts)
    if problem.skip is not None:
        deliver(gradients.skip, d_skip.sum((0, 1) if gradients.skip.ndim == 2 else (0, 1, 3), np.float64))
    deliver(gradients.v, d_v)
    deliver(gradients.g, d_g[..., 0] if problem.key_gates is None else d_g)
    deliver(gradients.strength, d_strength[..., 0])
    deliver(gradients.start, d_start)

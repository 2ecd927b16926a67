"""The CPU's backward pass as matrix products over chunks, for a rule with one decay a head and no prediction.

A task is one head of one sequence. States are kept as (values, keys).
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from ..._cpu.jit import OPTIONS, compile_kernel, helper
from ..._cpu.primitives import aligned_rows, copy_row, dot
from ..._cpu.products import add_product, padded
from .cpu_kernels import parameters, smallest_kept

CHUNK = 32
_LINE = padded(1, "float32")


@numba.njit(**OPTIONS)  # not inlined, since it has many callers
def _matrix(rows: int, columns: int, real: Any) -> Any:
    """Zeros, as wide as `add_product` needs."""
    width = -(-columns // _LINE) * _LINE
    matrix = aligned_rows(rows, width, real)
    _clear(matrix)
    return matrix


@helper
def _clear(matrix: Any) -> None:
    for i in range(len(matrix)):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0


@helper
def _gather(matrix: Any, array: Any, row: int, times: Any, head: int) -> None:
    for t, time in enumerate(times):
        copy_row(matrix[t], array[row, time, head])


@helper
def _transpose(target: Any, source: Any, rows: int, columns: int) -> None:
    for i in range(rows):
        for j in range(columns):
            target[j, i] = source[i, j]


@helper
def _scale_rows(target: Any, source: Any, factors: Any, rows: int) -> None:
    for i in range(rows):
        factor = factors[i]
        for j in range(source.shape[1]):
            target[i, j] = factor * source[i, j]


@helper
def _decay(target: Any, source: Any, factor: Any, tiny: Any) -> None:
    for i in range(len(source)):
        for j in range(source.shape[1]):
            value = factor * source[i, j]
            target[i, j] = 0 if abs(value) < tiny else value


@helper
def _decays_between(between: Any, decays: Any, row: int, times: Any, head: int, tiny: Any) -> None:
    """`between[i, j]` is the decay from after step j through step i. Its last column is that from the chunk's start."""
    for i, time in enumerate(times):
        decay = decays[row, time, head, 0]
        for j in range(CHUNK + 1):
            value = decay * (between[i - 1, j] if i else between.dtype.type(j == CHUNK))
            between[i, j] = 0 if value < tiny else value
        between[i, i] = 1


@functools.cache
def chunks_backward_kernel(acc_dtype: str) -> Callable[..., None]:
    real = np.dtype(acc_dtype).type
    tiny = smallest_kept(acc_dtype)

    def matrix_chunks_back(
        first: int, end: int, spans: Any, direction: int, delta: bool,
        q: Any, k: Any, v: Any, decays: Any, strength: Any, skip: Any, start: Any, d_out: Any, d_finish: Any,
        d_q: Any, d_k: Any, d_v: Any, d_g: Any, d_strength: Any, d_start: Any, d_skip: Any,
    ) -> None:  # fmt: skip
        """Each head has its own `d_q` and `d_k`. Names in capitals are one chunk's matrices, with a row for a step."""
        _, heads, keys, size = d_start.shape
        most = 1
        for sequence in range(first // heads, (end - 1) // heads + 1):
            most = max(most, spans[sequence, 2] // CHUNK + 1)
        states = _matrix(most * size, keys, real)
        d_h = _matrix(size, keys, real)
        d_h_turned = _matrix(keys, size, real)
        turned = _matrix(max(keys, size), CHUNK, real)
        between = _matrix(CHUNK, CHUNK + 1, real)
        Q, D_Q = _matrix(CHUNK, keys, real), _matrix(CHUNK, keys, real)
        K, D_K = _matrix(CHUNK, keys, real), _matrix(CHUNK, keys, real)
        W, D_W = _matrix(CHUNK, size, real), _matrix(CHUNK, size, real)
        SCORES, D_SCORES = _matrix(CHUNK, CHUNK, real), _matrix(CHUNK, CHUNK, real)
        V = _matrix(CHUNK, size, real)
        D_O = _matrix(CHUNK, size, real)
        SCALED = _matrix(CHUNK, size, real)
        skips = np.empty(size, real)
        by_skip = np.empty(size, real)
        strengths = np.empty((CHUNK, 1), real)
        by_gate = np.empty(CHUNK, real)

        for task in range(first, end):
            sequence, head = divmod(task, heads)
            key_head = head // (heads // k.shape[2])
            row, origin, length = spans[sequence, 0], spans[sequence, 1], spans[sequence, 2]
            count = -(-length // CHUNK)
            copy_row(skips, skip[0, 0, head])
            by_skip[:] = 0
            _clear(states[:size])  # the task before may have left NaN in the padding
            _clear(d_h)
            _transpose(states, start[sequence, head], keys, size)
            _transpose(d_h, d_finish[sequence, head], keys, size)

            # Out through the chunks, leaving each one's first state, and back again.
            for visit in range(2 * count - 1):
                n = min(visit, 2 * count - 2 - visit)
                steps = min(CHUNK, length - n * CHUNK)
                opening = origin + direction * n * CHUNK
                times = range(opening, opening + direction * steps, direction)
                _gather(K, k, row, times, key_head)
                _gather(V, v, row, times, head)
                _gather(strengths, strength, row, times, head)
                _scale_rows(W, V, strengths[:, 0], steps)
                _decays_between(between, decays, row, times, head, tiny)
                from_start = between[:, CHUNK]
                to_end = between[steps - 1]
                whole = from_start[steps - 1]
                _scale_rows(SCALED, W, to_end, steps)
                h = states[n * size : (n + 1) * size]
                if visit < count - 1:
                    following = states[(n + 1) * size : (n + 2) * size]
                    _decay(following, h, whole, tiny)
                    add_product(following, SCALED.T, K, size, keys, steps)
                    continue
                _gather(Q, q, row, times, key_head)
                _gather(D_O, d_out, row, times, head)
                for found in (D_Q, D_K, D_W, SCORES, D_SCORES):
                    _clear(found)

                # Through the state at the chunk's end. A gate's gradient sums all the paths that cross its step.
                add_product(D_K, SCALED, d_h, steps, keys, size)
                _transpose(d_h_turned, d_h, size, keys)
                add_product(D_W, K, d_h_turned, steps, size, keys)
                _scale_rows(D_W, D_W, to_end, steps)
                crossing = real(0)
                for i in range(size):
                    crossing += whole * dot(h[i], d_h[i])
                for t in range(steps):
                    by_gate[t] = crossing
                    crossing += dot(K[t], D_K[t])

                # Through the state at its start.
                _scale_rows(SCALED, D_O, from_start, steps)
                add_product(D_Q, SCALED, h, steps, keys, size)
                _decay(d_h, d_h, whole, tiny)
                add_product(d_h, SCALED.T, Q, size, keys, steps)

                # Within it.
                _transpose(turned, K, steps, keys)
                add_product(SCORES, Q, turned, steps, steps, keys)
                _transpose(turned, W, steps, size)
                add_product(D_SCORES, D_O, turned, steps, steps, size)
                for i in range(steps):
                    crossing = dot(Q[i], D_Q[i])
                    for j in range(i + 1):
                        by_gate[j] += crossing
                        SCORES[i, j] *= between[i, j]
                        crossing += SCORES[i, j] * D_SCORES[i, j]
                        D_SCORES[i, j] *= between[i, j]
                    for j in range(i + 1, steps):
                        SCORES[i, j] = D_SCORES[i, j] = 0
                add_product(D_Q, D_SCORES, K, steps, keys, steps)
                add_product(D_K, D_SCORES.T, Q, steps, keys, steps)
                add_product(D_W, SCORES.T, D_O, steps, size, steps)

                for t, time in enumerate(times):
                    d_g[row, time, head, 0] = by_gate[t]
                    d_strength[row, time, head, 0] = dot(D_W[t], V[t])
                    step_strength = strengths[t, 0]
                    for j in range(size):
                        by_skip[j] += D_O[t, j] * V[t, j]
                        D_W[t, j] = step_strength * D_W[t, j] + skips[j] * D_O[t, j]
                    copy_row(d_q[row, time, head], D_Q[t, :keys])
                    copy_row(d_k[row, time, head], D_K[t, :keys])
                    copy_row(d_v[row, time, head], D_W[t, :size])
            copy_row(d_skip[sequence, 0, head], by_skip)
            _transpose(d_start[sequence, head], d_h, size, keys)

    return compile_kernel(matrix_chunks_back, acc_dtype, *parameters(acc_dtype, 9, 7), allocates=True)

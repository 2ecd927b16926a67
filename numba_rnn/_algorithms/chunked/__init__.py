"""Recurrences on a matrix of state, in chunks of 64 steps, after Yang et al., "Gated Linear Attention" (2024).

Each step decays the rows of the state H, and adds the outer product of a key and a value. A query q then reads `q @ H`.
With D[t, j] the decay from step j to step t of a chunk, and H the state before the chunk:

    next H = D[end, start] * H + (keys * D[end, :]).T @ values
    out    = (q * D[:, start]) @ H + A @ values,  where A[t, j] = sum of q[t] * D[t, j] * keys[j]

A is the *mixing* matrix. The state's gradient, and from it that of the values, follow the same two lines from the other
end. `passes` keeps the state on the chip, and runs both lines in one kernel, `walk`, for any `problem.Problem`.
"""

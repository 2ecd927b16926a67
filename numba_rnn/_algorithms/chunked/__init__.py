"""Recurrences on a matrix of state, in chunks of 64 steps, after Yang et al., "Gated Linear Attention" (2024).

Each step decays the rows of the state H, and adds the outer product of its `weights` and its `channels`. A reader p
then gets `p @ H`. With D[t, j] the decay of a row from step j to step t of a chunk, and H the state before the chunk:

    next H = D[end, start] * H + (weights * D[end, :]).T @ channels                                      `states`
    out    = (p * D[:, start]) @ H + A @ channels,  where A[t, j] = sum of p[t] * D[t, j] * weights[j]   `outputs`

The state's gradient, and from it that of the channels, follow the same two lines from the other end. An op supplies
the decayed weights and readers, and A, its *mixing* matrix; `decays` helps where each row has a decay of its own.
"""

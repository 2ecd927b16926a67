"""An internal op: the RMS norm of each group of values, with a gate of `silu(z)` before or after it, on a GPU."""

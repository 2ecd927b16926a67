"""All of a Mamba layer between `in_proj` and `out_proj`, for one token, in two launches. It is internal.

It serves generation on a GPU, which is bound by the number of launches. So it has no backward pass and no CPU kernel.
"""

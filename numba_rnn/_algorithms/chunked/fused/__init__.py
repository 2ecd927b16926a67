"""The delta rule on Hopper, for heads of two tiles by two in bfloat16. Each group of a block has a role of its own.

On the way forward, nothing of a chunk passes through memory: one group prepares the next chunk while two carry the
state.
"""

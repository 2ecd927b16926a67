"""From the caller's arrays to an op's back end, and back.

A call takes one path:

1. `dispatch` finds the arrays' library. Tensors go by way of `torch.bridge`, which adds autograd.
2. `plan` checks shapes and types, and says what to allocate. `boundaries` checks `cu_seqlens` and `lengths`.
3. `execute` allocates, and calls the op's back end on NumPy or CuPy views.

What one call learns lets a later one skip steps. `caches` names all of that.
"""

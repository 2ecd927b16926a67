"""A user's step. `tracing` makes it a `graph`, `derivatives` differentiates that, and `source` writes it as Python.

While it is traced, the step handles `traced` arrays. `spellings` says what each of torch's and NumPy's names does to
them, in terms of `shaping`, `contraction`, `formulas`, `pointwise` and `conversions`.
"""

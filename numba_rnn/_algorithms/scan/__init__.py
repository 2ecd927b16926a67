"""Scans with one value a lane, for any `Recurrence`: both algorithms, in both memory orders."""

# Backward recomputes the states from one in this many. The outputs would not do: they may be rounded to half.
CHECKPOINT_STEPS = 64

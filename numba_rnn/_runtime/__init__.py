"""From the caller's arrays to an op's back end and back: array libraries, plans, launches, gradients."""

"""Activations that several references use."""

import numpy as np


def sigmoid(x: np.ndarray) -> np.ndarray:
    """In a form that overflows for no input."""
    return np.exp(-np.logaddexp(0, -x))

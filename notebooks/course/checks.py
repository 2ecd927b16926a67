"""Compares results with a reference, and marks exercises."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn.kernel import KernelError


def check(actual: Any, expected: Any, operand: str = "float32") -> None:
    """Asserts agreement in the 2-norm. `operand` is the type that a product's operands were rounded to."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"the result has shape {actual.shape}, where {expected.shape} is expected"
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    limit = np.finfo(operand).eps + 256 * np.finfo(np.float32).eps
    assert error <= limit, f"the result is off by {error:.1e} of its size, where {limit:.1e} is allowed"


def exercise(test: Callable[[Any], None]) -> Callable[[Any], Any]:
    """A decorator that runs `test` on an answer and says how it went. A wrong one does not stop the notebook."""

    def mark(answer: Any) -> Any:
        try:
            test(answer)
        except (AssertionError, KernelError) as error:
            print(f"Not yet: {error}")
        else:
            print("Correct.")
        return answer

    return mark

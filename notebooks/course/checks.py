"""Compares results with a reference, and marks exercises."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn._bench.accuracy import deviation
from numba_rnn._cuda.emulator.device import KernelError


def check(actual: Any, expected: Any, operand: str = "float64") -> None:
    """Asserts the library's own tolerance rule. `operand` is the type that a product's operands were rounded to."""
    found = deviation("the result", np.asarray(actual), np.asarray(expected), "float32", operand)
    assert found.passes, f"{found.tensor} is off by {found.error:.1e} of its size, where {found.limit:.1e} is allowed"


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

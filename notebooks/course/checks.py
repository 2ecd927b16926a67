"""Compares results with a reference, and marks exercises."""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_rnn.kernel import cuda

from .mistakes import described
from .pictures import trace_map

_traces: list[Any] = []  # of the exercise that is being marked


def check(actual: Any, expected: Any, operand: str = "float32", name: str = "the result") -> None:
    """Asserts that each value agrees. `operand` is the type that a product's operands were rounded to."""
    actual, expected = np.atleast_1d(actual, expected)
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, where {expected.shape} is expected"
    limit = 4 * np.finfo(operand).eps + 256 * np.finfo(np.float32).eps
    typical = np.sqrt(np.mean(np.square(expected, dtype=float)))
    wrong = np.argwhere(~(abs(actual - expected) <= limit * (abs(expected) + typical)))  # so that NaN is wrong
    if len(wrong):
        first = tuple(wrong[0])
        found = f"yours is {actual[first]:.6g}, and {expected[first]:.6g} is expected"
        raise AssertionError(
            f"{name} is first wrong at {wrong[0].tolist()}: {found} ({len(wrong)} of {expected.size} differ)."
        )


def run(kernel: Any, blocks: int, threads: int, *arguments: Any) -> Any:
    """Runs a kernel in the emulator, and returns its trace. It must have no race, and numba must accept it."""
    is_first = not _traces
    trace = kernel.trace[blocks, threads](*arguments)
    _traces[:] = [trace]
    for lane, line in trace.missed_shuffles[:1]:
        raise AssertionError(
            f"lane {lane} does not reach the shuffle in line {line}, though its mask names it. Move the shuffle out of "
            "the `if`, and guard only what you do with its result."
        )
    race = next(trace.races(), None)
    assert not race, f"there is a race. {race}."
    if is_first and _has_compiler():
        _type_check(kernel, arguments)
    return trace


def check_shares(trace: Any, array: str, most: int) -> None:
    """Asserts that the threads share the work: none writes more than `most` values of that array."""
    writes = (each for each in trace.accesses if each.array == array and each.writes)
    for (block, thread), count in collections.Counter((each.block, each.thread) for each in writes).most_common(1):
        assert count <= most, f"thread {thread} of block {block} writes {count} values of {array}; its share is {most}."


@functools.cache
def _has_compiler() -> bool:
    """numba-cuda may be installed without NVIDIA's libraries, so only a kernel that is known to be right can tell."""
    try:
        cuda.jit(lambda x: None).type_check(0)
    except Exception:  # each missing library has an error of its own
        return False
    return True


def _type_check(kernel: Any, arguments: tuple[Any, ...]) -> None:
    from numba.cuda.core.errors import NumbaError, UnsupportedBytecodeError

    try:
        kernel.type_check(*arguments)
    except (NumbaError, UnsupportedBytecodeError) as error:
        lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()
        reason = next(line for line in lines if line.strip() and not line.startswith("Failed in"))
        raise AssertionError(f"numba cannot compile this for a GPU. {reason}") from None


def exercise(test: Callable[[Any], None]) -> Callable[[Any], Any]:
    """A decorator that runs `test` on an answer and says how it went. A wrong one does not stop the notebook."""

    def mark(answer: Any) -> Any:
        _traces.clear()
        try:
            test(answer)
        except Exception as error:  # whatever goes wrong, a student gets one line and not a traceback
            print(f"Not yet: {error if isinstance(error, AssertionError) else described(error, answer)}")
            if _traces and _traces[0].accesses:
                trace_map(_traces[0])
        else:
            print("Correct.")
        _traces.clear()
        return answer

    return mark

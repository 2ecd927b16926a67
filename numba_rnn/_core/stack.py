"""CPython keeps its frames in chunks of 16 KiB, and maps a new chunk for each call that crosses the end of one.

A compiler's deep recursion crosses there hundreds of thousands of times, which can take a third of its time.
"""

from collections.abc import Callable
from typing import Any


def with_deep_stack(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls it from a frame of over 1 MiB. That gets a chunk of 2 MiB, whose other half holds the later frames."""
    return function(*arguments, **keywords)


with_deep_stack.__code__ = with_deep_stack.__code__.replace(co_stacksize=2**17)

"""All that the runtime remembers from call to call. Compiled kernels belong to the driver, and to `_core.cache`."""

from collections.abc import Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")
_MOST = 4096


class Cache(dict[Hashable, Any]):
    """Starts afresh when it is full, which needs no lock. Any entry can be made again."""

    def remember(self, key: Hashable, value: Value) -> Value:
        if len(self) >= _MOST:
            self.clear()
        self[key] = value
        return value


# The op, its options, and the shapes, types and strides of its arrays -> a `Plan`. That skips the checks. On a GPU,
# the plan also holds a `Replay` of each pass's launches, which skips the back end.
plans = Cache()

# The op, its options and its first shape -> `FastPaths`, which take CUDA tensors straight to a tape of
# replays. A mixer has them too, for all its ops together.
fast_paths = Cache()

# The id of `cu_seqlens` or `lengths` on a GPU -> a weak reference, and its version when its values were checked.
checked_boundaries = Cache()


def clear() -> None:
    for cache in (plans, fast_paths, checked_boundaries):
        cache.clear()

"""The CUDA driver's functions."""

from typing import Any

from ..._core.optional import require

driver = require("cuda.bindings.driver", 'backend="cuda"')

_MISMATCHES = {"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "CUDA_ERROR_NO_BINARY_FOR_GPU", "CUDA_ERROR_INVALID_IMAGE"}


def checked(result: tuple[Any, ...]) -> Any:
    """What a call returned, unless it failed."""
    if result[0]:
        is_mismatch = result[0].name in _MISMATCHES
        advice = ". `numba-rnn check` says which of the CUDA packages to change." if is_mismatch else ""
        raise RuntimeError(f"The CUDA driver reported {result[0].name}{advice}")
    return result[-1]

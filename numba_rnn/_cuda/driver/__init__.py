"""Launches kernels and library products on a GPU."""

from ..._core.optional import MissingDependencyError, require


def why_no_gpu() -> str | None:
    """What stands in the way of the cuda back end; None if nothing does."""
    try:
        cupy = require("cupy", "It")
        require("numba_cuda", "It")
    except MissingDependencyError as error:
        return str(error)
    try:
        from . import launcher

        launcher.context_of(cupy.cuda.runtime.getDevice())
    except (RuntimeError, ValueError, ImportError) as error:
        return f"No usable GPU: {error}"
    return None

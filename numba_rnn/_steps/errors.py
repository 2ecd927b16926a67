"""Says where in a user's step something went wrong."""

import dis
import linecache
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .traced import CUSTOM_GRADIENT, StepError

CAUGHT = TypeError, AttributeError, IndexError, ValueError, RuntimeError
_OURS = str(Path(__file__).parent)
_LIBRARIES = "/torch/", "/numpy/", "/cupy/", "/numba_rnn/math.py"
_ALLOWED = "A step may use what the manual's page on scan lists, and the functions of numba_rnn.math"


def explained(error: Exception, signature: str, about_shapes: str = "") -> Exception:
    """The error, at the innermost line that is the user's own."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if not frames:
        return TypeError(f"the step cannot be called as {signature}: {error}")
    own = [each for each in frames if not each.filename.startswith(_OURS) and not _is_in_library(each.filename)]
    frame = (own or frames)[-1]
    place = _place(frame.name, frame.filename, frame.lineno or 0)
    cause = next((each for each in (error, error.__cause__, error.__context__) if isinstance(each, StepError)), None)
    if cause:
        return TypeError(f"{place}: {cause}")
    if any(each.name == "apply" and Path(each.filename).match("torch/autograd/function.py") for each in frames):
        return TypeError(f"{place}: {CUSTOM_GRADIENT}")
    is_ours = frames[-1].filename.startswith(_OURS)
    if isinstance(error, IndexError | ValueError):
        return ValueError(f"{place}: {error}" + ("" if is_ours or not about_shapes else f". {about_shapes}"))
    return TypeError(f"{place}: {str(error).splitlines()[0]}. {_ALLOWED}")


def _is_in_library(file: str) -> bool:
    return any(folder in Path(file).as_posix() for folder in _LIBRARIES)


def return_line(step: Callable[..., Any]) -> str:
    code = getattr(getattr(step, "forward", step), "__code__", None)
    if code is None:
        return f"The step {step!r}"
    returns = [each.positions for each in dis.get_instructions(code) if each.opname.startswith("RETURN_")]
    return _place(code.co_name, code.co_filename, (returns[-1] and returns[-1].lineno) or code.co_firstlineno)


def _place(function: str, file: str, line: int) -> str:
    source = linecache.getline(file, line).strip()
    return f"In {function}, line {line} of {file}" + (f", `{source}`" if source else "")

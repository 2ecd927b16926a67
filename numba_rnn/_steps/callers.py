"""Tells a step's `isinstance` from the other readers of an object's class.

A step may ask whether its argument is a tensor, and must hear that it is. torch's C++ reads the class in the same way,
and must not, since it would then take the object's memory for a tensor's. Nor must torch's trackers of modules, which
would put a hook on it.
"""

import dis
import functools
import os
from pathlib import Path
from types import CodeType, FrameType

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_TRACKERS = "torch.utils.module_tracker", "torch.distributed._tools.mod_tracker"


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def is_in_isinstance(frame: FrameType) -> bool:
    code = frame.f_code
    if "isinstance" not in code.co_names or is_ours(code) or frame.f_globals.get("__name__") in _TRACKERS:
        return False
    return frame.f_lasti in _calls_of_isinstance(code)


@functools.lru_cache
def _calls_of_isinstance(code: CodeType) -> set[int]:
    """The offsets of those instructions whose source begins with that name."""
    placed = [(each, each.positions) for each in dis.get_instructions(code)]
    starts = [(each, (at.lineno, at.col_offset)) for each, at in placed if at and at.col_offset is not None]
    of_name = {start for each, start in starts if each.argval == "isinstance"}
    return {each.offset for each, start in starts if start in of_name}

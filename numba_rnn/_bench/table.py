"""The table of ops: the `ENTRIES` of the module `cases` in each folder of `_ops` that has one, and of `cells`."""

import importlib
import importlib.util
import pkgutil

from .. import _ops
from .._core.cases import Entry
from . import cells

_CASES = [f"{_ops.__name__}.{folder.name}.cases" for folder in pkgutil.iter_modules(_ops.__path__)] + [cells.__name__]
TABLE: dict[str, Entry] = {
    entry.name: entry
    for name in _CASES
    if importlib.util.find_spec(name)
    for entry in importlib.import_module(name).ENTRIES
}

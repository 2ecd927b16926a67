"""The table of ops: the `ENTRIES` of the module `cases` in each folder of `_ops`."""

import importlib
import pkgutil

from .. import _ops
from .._core.cases import Entry

TABLE: dict[str, Entry] = {
    entry.name: entry
    for folder in pkgutil.iter_modules(_ops.__path__)
    for entry in importlib.import_module(f"{_ops.__name__}.{folder.name}.cases").ENTRIES
}

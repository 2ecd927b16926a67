"""The table of ops."""

from .._ops.selective_scan import trials as selective_scan

TABLE = {entry.name: entry for entry in (selective_scan.ENTRY,)}

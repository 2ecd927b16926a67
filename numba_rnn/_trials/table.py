"""The table of ops."""

from .._ops.egru import trials as egru
from .._ops.rnn import trials as rnn
from .._ops.scans import trials as scans
from .._ops.selective_scan import trials as selective_scan
from .._ops.slot_attention import trials as slot_attention
from .._ops.softmax import trials as softmax

TABLE = {
    entry.name: entry
    for entry in (selective_scan.ENTRY, *scans.ENTRIES, softmax.ENTRY, rnn.ENTRY, slot_attention.ENTRY, egru.ENTRY)
}

"""Data that all workers share."""

from .cached import CachedDataset, begin_read, begin_reads, stores_behind, threaded_parts
from .estimate import estimate_cache_bytes
from .reader import Unfinished
from .shared_list import SharedList
from .source import NotRepeatable

__all__ = [
    "CachedDataset",
    "NotRepeatable",
    "SharedList",
    "Unfinished",
    "begin_read",
    "begin_reads",
    "estimate_cache_bytes",
    "stores_behind",
    "threaded_parts",
]

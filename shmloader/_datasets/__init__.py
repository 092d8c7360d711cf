"""Data that all workers share."""

from .cached import CachedDataset, begin_read, begin_reads, stores_behind, threaded_parts
from .checks import NotRepeatable
from .estimate import estimate_cache_bytes
from .reader import Unfinished
from .shared_list import SharedList
from .schedule import begin_epoch

__all__ = [
    "CachedDataset",
    "NotRepeatable",
    "SharedList",
    "Unfinished",
    "begin_epoch",
    "begin_read",
    "begin_reads",
    "estimate_cache_bytes",
    "stores_behind",
    "threaded_parts",
]

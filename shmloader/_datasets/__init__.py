"""Data that all workers share."""

from .cached import CachedDataset, begin_read, begin_reads, stores_behind, threaded_parts
from .checks import NotRepeatable
from .reader import Unfinished
from .schedule import begin_epoch
from .shared_list import SharedList

__all__ = [
    "CachedDataset",
    "NotRepeatable",
    "SharedList",
    "Unfinished",
    "begin_epoch",
    "begin_read",
    "begin_reads",
    "stores_behind",
    "threaded_parts",
]

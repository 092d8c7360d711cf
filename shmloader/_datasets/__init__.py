"""Data that all workers share."""

from .cached import CachedDataset, stores_behind
from .shared_list import SharedList

__all__ = ["CachedDataset", "SharedList", "stores_behind"]

"""Data that all workers share."""

from .shared_list import SharedList

__all__ = ["SharedList"]

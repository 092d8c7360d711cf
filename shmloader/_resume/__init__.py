"""Saves and restores the place in an epoch."""

from . import state_format
from .record import count_delivered, next_epoch_of
from .stateful_loader import StatefulDataLoader, guards

__all__ = [
    "StatefulDataLoader",
    "count_delivered",
    "guards",
    "next_epoch_of",
    "state_format",
]

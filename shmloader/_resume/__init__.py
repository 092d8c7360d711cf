"""Saves and restores the place in an epoch."""

from . import state_format
from .content import Content, count_delivered, next_epoch_of
from .stateful_loader import StatefulDataLoader, guards
from .trainers import Place

__all__ = [
    "Content",
    "Place",
    "StatefulDataLoader",
    "count_delivered",
    "guards",
    "next_epoch_of",
    "state_format",
]

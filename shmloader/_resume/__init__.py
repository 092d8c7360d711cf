"""Saves and restores the place in an epoch."""

from . import state_format
from .record import count_delivered, next_epoch_of
from .sampler_state import Samplers
from .stateful_loader import StatefulDataLoader, guards

__all__ = [
    "Samplers",
    "StatefulDataLoader",
    "count_delivered",
    "guards",
    "next_epoch_of",
    "state_format",
]

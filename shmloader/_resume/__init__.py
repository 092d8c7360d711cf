"""Saves and restores the place in an epoch."""

from .resumable_plan import count_delivered
from .sampler_state import Samplers
from .stateful_loader import StatefulDataLoader

__all__ = ["Samplers", "StatefulDataLoader", "count_delivered"]

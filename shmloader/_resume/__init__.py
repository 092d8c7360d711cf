"""Saves and restores the place in an epoch."""

from .resumable_plan import count_delivered
from .sampler_state import Samplers
from .state_format import unseal
from .stateful_loader import StatefulDataLoader

__all__ = ["Samplers", "StatefulDataLoader", "count_delivered", "unseal"]

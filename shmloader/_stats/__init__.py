"""An epoch's counters, and what is read from them: a snapshot, the verdict and a trace."""

from .facts import Setup
from .meter import BadSample, Meter
from .snapshot import Stats, take_snapshot

__all__ = ["BadSample", "Meter", "Setup", "Stats", "take_snapshot"]

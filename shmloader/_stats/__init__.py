"""An epoch's counters, and what is read from them: a snapshot, the verdict and a trace."""

from .facts import Setup
from .meter import CPU_READING_EVERY_S, BadSample, Meter
from .snapshot import Stats, take_snapshot

__all__ = ["CPU_READING_EVERY_S", "BadSample", "Meter", "Setup", "Stats", "take_snapshot"]

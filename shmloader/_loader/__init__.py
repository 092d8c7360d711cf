"""The public DataLoader: its options, an epoch, the schedule and the statistics."""

from . import known_samplers, options, resources, stats
from .dataloader import DataLoader, when_built
from .epoch_plan import EpochPlan, Planning, epoch_counter, next_epoch, sampler_chain
from .iterator_choice import obstacle_to, open_iterator, warn_once

__all__ = [
    "DataLoader",
    "EpochPlan",
    "Planning",
    "epoch_counter",
    "known_samplers",
    "next_epoch",
    "obstacle_to",
    "open_iterator",
    "options",
    "resources",
    "sampler_chain",
    "stats",
    "warn_once",
    "when_built",
]

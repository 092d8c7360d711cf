"""Tries a cache on a few samples, to see whether it would work and how much room it would need."""

from __future__ import annotations

import math
import random
import statistics
import time
from typing import Any

from shmloader._base import in_a_child

from . import wrappers
from .cached import CachedDataset, stores_behind

_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
_ENOUGH_S = 0.3


def estimate_cache_bytes(dataset: Any) -> int | None:
    """The `max_bytes` that would hold every sample. None if `CachedDataset(dataset, ...)` fails."""
    return in_a_child(_measure, dataset) or None


def _measure(dataset: Any) -> int:
    """Zero, or an error, if a sample is not stored."""
    cached = CachedDataset(dataset, 1 << 40)
    store, sizes, began = stores_behind(cached)[0], [], time.monotonic()
    for index in random.Random(0).sample(range(len(dataset)), min(len(dataset), _MOST_SAMPLES)):
        before = store.counts().bytes
        sample = (
            cached.__getitems__([index])[0] if wrappers.reads_batches(dataset) else cached[index]
        )
        if sample is not None:
            sizes.append(store.counts().bytes - before)
        if len(sizes) >= _FEWEST_SAMPLES and time.monotonic() - began > _ENOUGH_S:
            break
    if not all(sizes):
        return 0
    # Two standard errors, since too little room costs more than too much.
    margin = 2 * statistics.pstdev(sizes) / math.sqrt(len(sizes))
    return math.ceil(1.02 * (statistics.fmean(sizes) + margin) * len(dataset))

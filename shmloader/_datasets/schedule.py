"""Chooses the reads of a cache that are checked by loading the sample again.

A setting that changes between epochs must be found at the next epoch's first hit. Our loader and
torch's say when an epoch begins. In any other loop, an index that comes again shows it.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter
from typing import Any

import numpy as np

from shmloader._base import MAY_PATCH, torch_private

_FIRST_MISSES = 3
_FIRST_HITS = 4
_FIRST_HITS_S = 0.005  # Once an epoch's checks have taken so long, one hit of each part is enough.
_MOST_PARTS = 16  # Of a thousand shards, most reads would be first ones.
_ONE_IN = 251  # A prime, so that a fixed order does not meet the same samples in every epoch.
_SHORTEST_EPOCH = 64  # Sampling with replacement repeats an index sooner, and means nothing by it.

_numbers = itertools.count(1)
_epoch = 0


def begin_epoch() -> None:
    """Tells every cache in this process that a loader begins an epoch."""
    global _epoch
    _epoch = next(_numbers)


@functools.cache
def follow_torchs_epochs() -> None:
    """torch's loader makes a new fetcher for each epoch, in each process that loads samples."""
    if not MAY_PATCH:
        return
    original = torch_private.MapFetcher.__init__

    @functools.wraps(original)
    def begin(*arguments: Any, **keywords: Any) -> None:
        begin_epoch()
        original(*arguments, **keywords)

    torch_private.MapFetcher.__init__ = begin  # type: ignore[method-assign]


class Schedule:
    """For one cache in one process. A part is the number of a dataset in a ConcatDataset.

    A check counts when it has ended, so no thread serves a hit while the first is being checked.
    """

    def __init__(self, slot_count: int) -> None:
        self.pid = os.getpid()
        self._marks = np.zeros(slot_count, np.uint8).data  # The epoch that last read each slot.
        self._mark = 0
        self._shortest_epoch = min(slot_count // 2, _SHORTEST_EPOCH)
        self._hits = self._misses = 0
        self._checked_misses: Counter[int] = Counter()
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._epoch, self._mark = _epoch, self._mark % 255 + 1
        self._slots_read, self._checking_s = 0, 0.0
        self._checked_hits: Counter[int] = Counter()
        self.has_checked_file = False

    def note_read(self, slot: int) -> None:
        comes_again = self._marks[slot] == self._mark and self._slots_read >= self._shortest_epoch
        if comes_again or self._epoch != _epoch:
            self._begin_epoch()
        if self._marks[slot] != self._mark:
            self._marks[slot] = self._mark
            self._slots_read += 1

    def wants_hit_checked(self, part: int) -> bool:
        self._hits += 1
        if self._hits % _ONE_IN == 0:
            return True
        if part not in self._checked_hits:
            return len(self._checked_hits) < _MOST_PARTS
        return self._checked_hits[part] < _FIRST_HITS and self._checking_s < _FIRST_HITS_S

    def count_checked_hit(self, part: int, seconds: float) -> None:
        self._checked_hits[part] += 1
        self._checking_s += seconds

    def wants_miss_checked(self, part: int) -> bool:
        self._misses += 1
        first_misses = _FIRST_MISSES if part < _MOST_PARTS else 1
        if self._checked_misses[part] >= first_misses:
            return self._misses % _ONE_IN == 0
        self._checked_misses[part] += 1
        return True

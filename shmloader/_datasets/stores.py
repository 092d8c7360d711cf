"""What a cache needs of the place that holds its entries, and the one in anonymous memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from shmloader._base import cgroups, native
from shmloader._transport import Descriptor

from .entries import Pieces

_MOST_BYTES = 2**62


class Counts(NamedTuple):
    hits: int  # These two are of one CachedDataset and its workers.
    misses: int
    samples: int
    bytes: int


class Store:
    """Entries by slot, in memory that a process shares with those that it starts.

    It can be pickled only among the arguments of a new process.
    """

    directory: str | None = None
    is_kept = False  # Whether it outlives its users.
    variant: tuple[bytes, ...] = ()  # Marks the entries of a changed dataset, which others ignore.

    def __init__(self, slot_count: int, max_bytes: int) -> None:
        self.slot_count = slot_count
        self._map(-1, slot_count, max_bytes)

    def _map(self, fd: int, slot_count: int, max_bytes: int) -> None:
        native.watch_cgroups(*cgroups.memory_limits())
        self._shared = native.SampleStore(fd, slot_count, min(max_bytes, _MOST_BYTES))
        self.count_read = self._shared.count_read

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shared": Descriptor(self._shared.fileno()), "count_read": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        os.set_inheritable(state["_shared"].fd, False)
        self._map(state["_shared"].fd, 0, 0)

    def needs_evidence(self) -> bool:
        """Whether `open` has yet to be called, by this process or one that shares the store."""
        return False

    def missing_evidence(self, count: int, may_sleep: bool) -> Iterator[int]:
        """The positions below `count` for which the caller must `give_evidence`."""
        return iter(())

    def give_evidence(self, position: int, fingerprint: bytes | None) -> None:
        """Entries from elsewhere must have had the same. None agrees with any."""

    def give_code_evidence(self, fingerprint: bytes, without_installed: bytes) -> None:
        """The evidence at position 0. Version 0.3 left installed packages out of it."""

    def known_slot(self) -> int | None:
        """One whose entry this process, or one that shares the store, has found or added."""
        return None

    def open(self) -> None:
        """Judges the entries from elsewhere by the evidence."""

    def note_variant(self, dataset: Any) -> None:
        """Before the first read, looks whether the dataset still is what the store is named for."""

    def find(self, slot: int) -> memoryview | None:
        """A read-only view is valid while the store lives. A writable one is the caller's own."""
        return self._shared.find(slot)

    def add(self, slot: int, pieces: Pieces, replaces: bool) -> None:
        """Does nothing if there is no room."""
        self._shared.add(slot, pieces, replaces)

    def takes_more(self) -> bool:
        return not self._shared.is_closed()

    def is_full(self) -> bool:
        """Whether it has turned a sample away."""
        return self._shared.is_full()

    def counts(self) -> Counts:
        return Counts(*self._shared.counts())

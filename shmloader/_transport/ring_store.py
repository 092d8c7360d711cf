"""Lends rings to a loader's workers, and bounds the memory that idle loaders keep in them.

Rings outlive epochs, because fresh pages are slow. A loader whose workers have stopped leaves its
rings to whichever loader starts next. Persistent workers keep theirs, but give up the spare pages
once other loaders have run since.
"""

from __future__ import annotations

import functools
import os
import weakref

from shmloader._base import AVAILABLE, native

# All idle loaders together keep at most this many times the memory of the largest.
_IDLE_SHARE = 1.25

# The stores that have run, by id: the one that ran last is last. Threads, finalizers and signal
# handlers all come here, so there is no lock. A ring belongs to whoever pops it from `_idle`.
_stores: dict[int, weakref.ref[RingStore]] = {}


def _latest_first() -> list[RingStore]:
    return [store for each in reversed(list(_stores.values())) if (store := each()) is not None]


class RingStore:
    """One loader's rings. One that is dropped frees itself, all but the spans of batches."""

    def __init__(self) -> None:
        self.tally: native.Tally = native.Tally() if AVAILABLE else None  # type: ignore[assignment]
        # Each ring with its `initial_bytes`.
        self._idle: dict[native.Ring, int] = {}
        self._lent: dict[native.Ring, int] = {}
        self._retired = False
        self._is_resting = False
        self._batches_seen = 0  # At the last review.
        self._last_spare_bytes: int | None = None  # At the end of its last epoch.
        self._bytes_at_rest = 0  # The same for all of its memory. Zero during an epoch.

    def take(self, initial_bytes: int) -> native.Ring:
        for store in (self, *_latest_first()):
            for ring, size in reversed(store._idle.copy().items()):
                if size == initial_bytes and store._idle.pop(ring, None) is not None:
                    self._lent[ring] = size
                    return ring
        self._lent[ring := native.Ring(initial_bytes)] = initial_bytes
        return ring

    def give_back(self, ring: native.Ring, reusable: bool) -> None:
        if self._retired:  # `rest` will find no ring.
            self._bytes_at_rest = self.usage()[0]
        size = self._lent.pop(ring)
        if reusable and not self._retired:
            self._idle[ring] = size
        else:
            ring.close()

    def begin_epoch(self) -> None:
        self._is_resting, self._batches_seen, self._bytes_at_rest = False, -1, 0
        self._review_others(self._last_spare_bytes)

    def rest(self, num_workers: int) -> None:
        """The epoch is over."""
        for ring in list(self._idle)[:-num_workers]:  # Overlapping iterators had these.
            self._close_idle(ring)
        self._is_resting = len(self._lent) <= num_workers
        if self._idle or self._lent:
            self._last_spare_bytes = self._spare_bytes()
            self._bytes_at_rest = self.usage()[0]
            self._review_others(self._last_spare_bytes)

    def _review_others(self, own_bytes: int | None) -> None:
        """Idle loaders keep what fits beside this one. Unless known, it is as large as they."""
        _stores.pop(key := id(self), None)
        idle = {store: store._spare_bytes() for store in _latest_first() if store._has_been_idle()}
        _stores[key] = weakref.ref(self, functools.partial(_stores.pop, key))
        largest = max(idle.values(), default=0)
        own_bytes = largest if own_bytes is None else own_bytes
        room = _IDLE_SHARE * max(largest, own_bytes) - own_bytes
        most_rings = max(len(store._idle) for store in (self, *idle))  # Each holds a descriptor.
        rings_left = most_rings - len(self._idle)
        for store, spare_bytes in idle.items():
            if spare_bytes <= room and len(store._idle) <= rings_left:
                room, rings_left = room - spare_bytes, rings_left - len(store._idle)
                continue
            store.close()
            for ring in list(store._lent):
                if ring.usage()[0]:
                    ring.shrink()

    def _has_been_idle(self) -> bool:
        """A loop may leave persistent workers in mid-epoch. Then their batches just stop."""
        count = sum(ring.usage()[1] for ring in list(self._lent))
        before, self._batches_seen = self._batches_seen, count
        return self._is_resting or count == before

    def _spare_bytes(self) -> int:
        return sum(ring.usage()[0] for ring in [*self._lent, *self._idle])

    def usage(self) -> tuple[int, int]:
        """This loader's shared memory, and the part that is in batches.

        Once an epoch is over, the first is what it ended with, though the rings may have gone to
        another loader since.
        """
        held = self.tally.bytes() if self.tally else 0
        links = sum(ring.link_bytes() for ring in [*self._lent, *self._idle])
        return max(self._spare_bytes() + links + held, self._bytes_at_rest), held

    def retire(self) -> None:
        """No worker will start again, so no ring is worth keeping."""
        self._retired = True
        self.close()

    def close(self) -> None:
        for ring in list(self._idle):
            self._close_idle(ring)

    def _close_idle(self, ring: native.Ring) -> None:
        if self._idle.pop(ring, None) is not None:
            ring.close()


if AVAILABLE:
    os.register_at_fork(after_in_child=_stores.clear)

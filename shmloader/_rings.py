"""A loader's rings. They outlive epochs, and each serves one worker at a time."""

from __future__ import annotations

from ._native import native


class RingStore:
    """A ring that is dropped frees itself, all but the spans that batches still use."""

    def __init__(self) -> None:
        self._idle: list[tuple[int, native.Ring]] = []
        self._lent: dict[native.Ring, int] = {}
        self._retired = False

    def take(self, initial_bytes: int) -> native.Ring:
        while True:
            try:
                size, ring = self._idle.pop()
            except IndexError:
                size, ring = initial_bytes, native.Ring(initial_bytes)
            if size == initial_bytes:
                self._lent[ring] = size
                return ring

    def give_back(self, ring: native.Ring, keep_at_most: int) -> None:
        size = self._lent.pop(ring)
        if len(self._idle) < keep_at_most and not self._retired:
            self._idle.append((size, ring))
        else:
            ring.close()

    def usage(self) -> tuple[int, int]:
        """The bytes in all rings, and how many of those are in batches."""
        each = [ring.usage() for ring in [*self._lent, *(ring for _, ring in self._idle)]]
        return sum(total for total, _ in each), sum(held for _, held in each)

    def retire(self) -> None:
        """No worker will start again, so no ring is worth keeping."""
        self._retired = True
        self.close()

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for _, ring in idle:
            ring.close()

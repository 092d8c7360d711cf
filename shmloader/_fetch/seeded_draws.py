"""Checksums of what an iterable dataset draws from the global generators under `batch_seed`.

Each batch seeds those generators anew, so they have no state to save. But the dataset may hold an
order that it drew in an earlier batch. If a resume makes it draw that again, the checksums differ.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator

from shmloader._base import rng, seeding

BY_ITER, BY_BATCHES = "draws of iter()", "draws of batches"


class SeededDraws:
    """`checksums` is saved among the generators' states. It is empty until the dataset draws."""

    def __init__(self, saved_generators: dict[str, str]) -> None:
        names = saved_generators.keys() & {BY_ITER, BY_BATCHES}
        self.checksums = {name: saved_generators[name] for name in sorted(names)}

    @contextlib.contextmanager
    def counting(self, name: str) -> Iterator[None]:
        """Notes the block's draws. Those of batches add up, and a resume repeats `iter()`."""
        crc = int(self.checksums.get(name, 0)) if name == BY_BATCHES else 0
        before = seeding.global_states()
        try:
            yield
        finally:
            for first, last in zip(before, seeding.global_states(), strict=True):
                if not rng.are_equal(first, last):
                    crc = zlib.crc32(rng.encode(last), crc)
                    self.checksums[name] = str(crc)

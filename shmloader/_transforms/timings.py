"""In a worker, the time of each step since the last batch. It travels with the next batch."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

# The steps' names and sizes; the samples timed; for each step its seconds and its fused calls.
Report = tuple[tuple[str, ...], Hashable, int, list[float], list[int]]


@dataclass(slots=True)
class Tally:
    seconds: list[float]
    fused: list[int]
    samples: int = 0


class Timings:
    """Transforms whose steps have the same names and sizes share a tally."""

    def __init__(self) -> None:
        self.is_on = False
        self._tallies: dict[tuple[tuple[str, ...], Hashable], Tally] = {}

    def tally(self, names: tuple[str, ...], sizes: Hashable) -> Tally:
        found = self._tallies.get((names, sizes))
        if found is None:
            found = Tally([0.0] * len(names), [0] * len(names))
            if self.is_on:
                self._tallies[names, sizes] = found
        return found

    def take(self) -> list[Report] | None:
        if not self._tallies:
            return None
        taken, self._tallies = self._tallies, {}
        return [(*key, t.samples, t.seconds[:], t.fused[:]) for key, t in list(taken.items())]


timings = Timings()

"""In a worker, the time of each step since the last batch. It travels with the next batch."""

from __future__ import annotations

from dataclasses import dataclass

Kind = tuple[tuple[str, ...], bool]  # The steps' sizes, and whether fusing has begun.
# The steps' names; their kind; the samples timed; for each step its seconds and its fused calls.
Report = tuple[tuple[str, ...], Kind, int, list[float], list[int]]


@dataclass(slots=True)
class Tally:
    seconds: list[float]
    fused: list[int]
    samples: int = 0


class Timings:
    """Transforms whose steps have the same names and sizes share a tally."""

    def __init__(self) -> None:
        self.is_on = False
        self._tallies: dict[tuple[tuple[str, ...], Kind], Tally] = {}

    def tally(self, names: tuple[str, ...], kind: Kind) -> Tally:
        found = self._tallies.get((names, kind))
        if found is None:
            found = Tally([0.0] * len(names), [0] * len(names))
            if self.is_on:
                self._tallies[names, kind] = found
        return found

    def take(self) -> list[Report] | None:
        if not self._tallies:
            return None
        taken, self._tallies = self._tallies, {}
        return [(*key, t.samples, t.seconds[:], t.fused[:]) for key, t in list(taken.items())]


timings = Timings()

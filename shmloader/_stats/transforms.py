"""The steps of the transforms that ran in workers, summed over an epoch."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from shmloader._transforms import Report

_MOST_KEPT = 64


@dataclass(frozen=True)
class StepStats:
    name: str
    seconds: float
    """For one sample. Fused steps in a row share one pass, which counts for the last of them."""
    fused: bool


@dataclass(frozen=True)
class TransformStats:
    """A Compose or a preset. Those with the same steps and sizes count as one."""

    samples: int
    """How many were timed."""
    steps: tuple[StepStats, ...]

    def __str__(self) -> str:
        lines = [f"Transform, timed on {self.samples} samples:"]
        width = max(len(step.name) for step in self.steps)
        for step in self.steps:
            manner = "fused" if step.fused else "as it is"
            lines.append(f"  {step.name:{width}} {step.seconds * 1000:8.3f} ms  {manner}")
        return "\n".join(lines)


class TransformTotals:
    def __init__(self) -> None:
        self._totals: dict[tuple[tuple[str, ...], object], Report] = {}

    def add(self, reports: list[Report]) -> None:
        for names, kind, samples, seconds, fused in reports:
            if known := self._totals.get((names, kind)):
                samples += known[2]
                seconds = list(map(operator.add, seconds, known[3]))
                fused = list(map(operator.add, fused, known[4]))
            elif len(self._totals) >= _MOST_KEPT:
                continue
            self._totals[names, kind] = names, kind, samples, seconds, fused

    def snapshot(self) -> tuple[TransformStats, ...]:
        found = []
        for names, (sizes, fuses), samples, seconds, fused in list(self._totals.values()):
            if not fuses and (names, (sizes, True)) in self._totals:
                continue  # These are the samples before fusing began.
            rows = zip(names, seconds, fused, strict=True)
            steps = (StepStats(name, total / max(samples, 1), n > 0) for name, total, n in rows)
            found.append(TransformStats(samples, tuple(steps)))
        return tuple(found)

"""How many workers to run: a pure function of what was measured.

It works out how many the loop needs from what a batch costs, and then judges each change by its
effect, because storage and other programs can set limits that no counter shows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

_NEGLIGIBLE = 0.03  # Of the loop's time.
_HEADROOM = 1.25
_MOST_GROWTH = 8
_READINGS_BEFORE_RETIRING = 3


@dataclass(frozen=True)
class Reading:
    """Seconds for each batch, over a stretch with one number of workers."""

    workers: int
    period_s: float
    starved_s: float  # The part of the period in which the loop had no batch to take.
    loop_cpu_s: float
    cpu_s: float  # A batch's CPU time in its worker.
    blocked_s: float  # The worker's wait for anything other than a core.

    @property
    def work_s(self) -> float:
        return self.cpu_s + self.blocked_s


@dataclass(frozen=True)
class Limits:
    cores: float
    most: int
    reason: str  # Why there can be no more than `most` workers.


@dataclass(frozen=True)
class Bounds:
    """The lesson of a change that did not pay. It lapses after a while, or at another pace."""

    least: int = 1
    most: float = math.inf
    period_s: float = 0.0
    readings_left: int = 0
    patience: int = 8  # Readings per lesson. It grows with each, so that changes die out.


@dataclass(frozen=True)
class Choice:
    workers: int
    reason: str = "it starts small"
    before: Reading | None = None  # The reading before the last change, until that is judged.
    bounds: Bounds = Bounds()
    idle_readings: int = 0


def choose(choice: Choice, seen: Reading, limits: Limits) -> Choice:
    count, bounds = choice.workers, _aged(choice.bounds, seen)
    if count > limits.most:
        return Choice(limits.most, limits.reason, bounds=bounds)
    waits = seen.starved_s > _NEGLIGIBLE * seen.period_s
    if waits and choice.before and (lesson := _judge(choice.before, seen, bounds)):
        return lesson

    step_s, all_cpu_s = seen.period_s - seen.starved_s, seen.cpu_s + seen.loop_cpu_s
    best_period_s = min(max(step_s, all_cpu_s / limits.cores, 1e-9), seen.period_s)
    needed = max(math.ceil(_HEADROOM * seen.work_s / best_period_s), 1)
    fill_the_cores = max(math.ceil(limits.cores * seen.work_s / max(seen.cpu_s, 1e-9) - 0.25), 1)
    reason = "the loop does not wait"
    if waits:
        wanted = min(max(needed, count + math.ceil(count / 4)), count * _MOST_GROWTH)
        target, reason = min(
            (fill_the_cores, "the cores are full"),
            (limits.most, limits.reason),
            (bounds.most, "more did not help"),
            (wanted, "the loop waited for batches"),
            key=lambda limit: limit[0],
        )
        if target > count:
            return Choice(int(target), reason, seen, bounds)
    enough = max(fill_the_cores if waits else min(needed, fill_the_cores), bounds.least)
    idle_readings = choice.idle_readings + 1 if enough <= 0.75 * count else 0
    if idle_readings >= _READINGS_BEFORE_RETIRING:
        return Choice(enough, reason, seen, bounds)
    return Choice(count, reason, None, bounds, idle_readings)


def _aged(bounds: Bounds, seen: Reading) -> Bounds:
    if bounds.readings_left and 0.5 < seen.period_s / bounds.period_s < 2:
        return replace(bounds, readings_left=bounds.readings_left - 1)
    return Bounds(patience=bounds.patience)


def _judge(before: Reading, seen: Reading, bounds: Bounds) -> Choice | None:
    """Corrects a change of count after which the loop still waits. None if the change paid."""
    patience, speedup = 4 * bounds.patience, before.period_s / seen.period_s
    bounds = replace(bounds, period_s=seen.period_s, readings_left=patience, patience=patience)
    if seen.workers < before.workers:
        if speedup > 1 - _NEGLIGIBLE:
            return None
        bounds = replace(bounds, least=before.workers, period_s=before.period_s)
        return Choice(before.workers, "with fewer, the loop waited", bounds=bounds)
    if speedup < 1 + min(seen.workers / before.workers - 1, 0.4) / 4:
        bounds = replace(bounds, most=before.workers, period_s=before.period_s)
        return Choice(before.workers, "more did not help", bounds=bounds)
    # The number of workers that would give this pace if each were as fast as before.
    worth = before.work_s / seen.period_s
    if worth < 0.6 * seen.workers:
        count = max(math.ceil(_HEADROOM * worth), before.workers + 1)
        return Choice(count, "more did not help", bounds=replace(bounds, most=count))
    return None

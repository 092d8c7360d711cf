"""Turns a loader's counters into a snapshot, a table and a verdict."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from shmloader._base import fields

from .facts import CacheStats, Facts
from .measurement import measured_facts
from .meter import BadSample, Meter
from .trace import BatchTimes, chrome_trace
from .transforms import TransformStats
from .verdict import verdict


@dataclass(frozen=True)
class WorkerStats:
    """One worker's share of an epoch. With `num_workers=0`, the caller's own."""

    pid: int | None
    batches: int
    fetch_s: float
    collate_s: float
    handoff_s: float
    idle_s: float
    private_bytes: int | None


@dataclass(frozen=True)
class SlowBatch:
    batch_index: int
    worker: int
    seconds: float
    indices: Any
    """What the sampler gave; None for an iterable dataset."""


@dataclass(frozen=True)
class Stats:
    """The current or last epoch of a loader."""

    epoch: int
    batches: int
    bytes: int
    first_batch_s: float
    elapsed_s: float
    """From the first batch to the latest."""
    wait_s: float
    """How much of `elapsed_s` the loop spent in `next()`."""
    workers: tuple[WorkerStats, ...]
    slowest: tuple[SlowBatch, ...]
    ring_bytes: int
    held_bytes: int
    """The part of `ring_bytes` that is in batches which are still referenced."""
    restarts: int
    bad_samples: tuple[BadSample, ...] = ()
    cache: CacheStats | None = None
    auto_workers: str | None = None
    """With `num_workers="auto"`: the count that it has chosen, and why."""
    batches_begun_early: int = 0
    """With `prefetch_next_epoch`: how many were begun in the epoch before."""
    no_head_start: str | None = None
    """With `prefetch_next_epoch`: why none were."""
    transforms: tuple[TransformStats, ...] = ()
    """Each Compose that ran in the workers."""

    # Each snapshot has its own. They are no fields, so that `asdict` and `repr` leave them out.
    _facts: ClassVar[Facts]
    _recent: ClassVar[tuple[BatchTimes, ...]]

    @functools.cached_property
    def verdict(self) -> str:
        """Where the time went, and what to change."""
        return verdict(self._facts)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the last 1,000 batches as Chrome trace JSON, which Perfetto opens."""
        Path(path).write_text(json.dumps(chrome_trace(self._recent)))

    def __str__(self) -> str:
        lines = [
            f"Epoch {self.epoch}: {self.batches} batches, {fields.size(self.bytes)}, "
            f"{self.restarts} restarts. First batch after {self.first_batch_s:.2f} s; then the "
            f"loop waited {self.wait_s:.2f} s of {self.elapsed_s:.2f} s.",
            f"Rings: {fields.size(self.ring_bytes)}, of which kept batches hold "
            f"{fields.size(self.held_bytes)}.",
            "worker  batches   fetch s  collate s  hand-off s    idle s  private memory",
        ]
        for worker_id, worker in enumerate(self.workers):
            private = "-" if worker.private_bytes is None else fields.size(worker.private_bytes)
            lines.append(
                f"{worker_id:6} {worker.batches:8} {worker.fetch_s:9.2f} {worker.collate_s:10.2f} "
                f"{worker.handoff_s:11.2f} {worker.idle_s:9.2f} {private:>15}"
            )
        for slow in self.slowest[:3]:
            indices = "" if slow.indices is None else f", indices {fields.short(slow.indices)}"
            lines.append(
                f"Slow: batch {slow.batch_index} took {slow.seconds * 1000:.1f} ms in worker "
                f"{slow.worker}{indices}"
            )
        lines += map(str, self.transforms)
        if self.auto_workers:
            lines.append(f'num_workers="auto" chose {self.auto_workers}.')
        if self.batches_begun_early:
            lines.append(f"{self.batches_begun_early} batches were begun in the epoch before.")
        if self.no_head_start:
            lines.append(f"This epoch had no head start, because {self.no_head_start}.")
        if cache := self.cache:
            lines.append(
                f"Cache: {cache.hit_rate:.0%} of {cache.hits + cache.misses} reads were hits. It "
                f"holds {cache.samples} samples in {fields.size(cache.bytes)}"
                + (f", shared through {cache.directory}" if cache.directory else "")
                + (", and is full." if cache.is_full else ".")
            )
        if bad := self.bad_samples:
            lines.append(f"Left out: {len(bad)} bad samples. The first is {bad[0]}")
        return "\n".join([*lines, f"Verdict: {self.verdict}"])


def take_snapshot(
    meter: Meter, ring_bytes: int, held_bytes: int, *, auto_workers: str | None
) -> Stats:
    if refresh := meter.refresh and meter.refresh():
        refresh()
    rows = zip(meter.pids, meter.batches, meter.times, meter.private_bytes, strict=True)
    stats = Stats(
        epoch=meter.epoch,
        batches=sum(meter.batches),
        bytes=meter.nbytes,
        first_batch_s=meter.first_at - meter.began_at,
        elapsed_s=meter.last_at - meter.first_at,
        wait_s=meter.wait_s,
        workers=tuple(
            WorkerStats(pid, n, t.fetch_s, t.collate_s, t.handoff_s, t.idle_s, uss)
            for pid, n, t, uss in rows
        ),
        slowest=tuple(
            SlowBatch(batch_index, worker, seconds, indices)
            for seconds, batch_index, worker, indices in sorted(meter.slowest, reverse=True)
        ),
        ring_bytes=ring_bytes,
        held_bytes=held_bytes,
        restarts=meter.restarts,
        bad_samples=tuple(meter.bad_samples),
        cache=meter.cache(),
        auto_workers=auto_workers,
        batches_begun_early=meter.batches_begun_early,
        no_head_start=meter.no_head_start,
        transforms=meter.transforms.snapshot(),
    )
    recent = tuple(map(BatchTimes._make, meter.recent.copy()))
    facts = measured_facts(meter, recent, stats.cache, stats.transforms)
    vars(stats).update(_facts=facts, _recent=recent)
    return stats

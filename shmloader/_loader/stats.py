"""Turns a loader's counters into a snapshot, a table and a verdict."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmloader._base import fields

from .meter import BadSample, CacheStats
from .resources import Resources

# A loop that waits for less than this share of its time has nothing to gain from the loader.
_NEGLIGIBLE_WAIT = 0.1
# A straggler takes this many times as long for a batch as the median of the other workers.
_STRAGGLER_RATIO = 2.5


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

    @property
    def verdict(self) -> str:
        """What limits the speed, and the next step."""
        if self.batches < 2:
            return "Too few batches to judge. Iterate the loader first."
        if self.wait_s <= _NEGLIGIBLE_WAIT * self.elapsed_s:
            return "The loop is the bottleneck. The loader keeps up, so speed up the training step."
        if max(w.fetch_s + w.collate_s + w.handoff_s for w in self.workers) < self.wait_s / 4:
            return (
                "The sampler, or other work that next() does in this process, is the bottleneck. "
                "Speed up the sampler and batch_param_fn, or use fewer and larger batches."
            )
        if (straggler := self._straggler()) is not None:
            return (
                f"Worker {straggler} is a straggler. Look at the slowest batches' indices; with "
                "batch_seed or in_order=False, the other workers take over its share."
            )
        fetch_s = sum(worker.fetch_s for worker in self.workers)
        collate_s = sum(worker.collate_s for worker in self.workers)
        handoff_s = sum(worker.handoff_s for worker in self.workers)
        if fetch_s >= max(collate_s, handoff_s):
            return (
                "__getitem__ is the bottleneck. If it waits for storage, set or raise "
                "fetch_concurrency. If it computes, raise num_workers while cores are free"
                + ("." if self.cache else ", or keep what it decodes in a CachedDataset.")
            )
        if collate_s >= handoff_s:
            return (
                "Collate is the bottleneck. Raise num_workers if cores are free, or copy less in "
                "collate_fn: smaller dtypes, and one stack for each field."
            )
        return (
            "The hand-off is the bottleneck. Return a few large tensors or arrays instead of "
            "many Python objects."
        )

    def _straggler(self) -> int | None:
        pace = {
            worker_id: (worker.fetch_s + worker.collate_s + worker.handoff_s) / worker.batches
            for worker_id, worker in enumerate(self.workers)
            if worker.batches
        }
        if len(pace) < 2:
            return None
        slowest = max(pace, key=pace.__getitem__)
        seconds = pace.pop(slowest)
        return slowest if seconds > _STRAGGLER_RATIO * np.median([*pace.values()]) else None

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
        if self.auto_workers:
            lines.append(f'num_workers="auto" chose {self.auto_workers}.')
        if self.batches_begun_early:
            lines.append(f"{self.batches_begun_early} batches were begun in the epoch before.")
        if cache := self.cache:
            lines.append(
                f"Cache: {cache.hit_rate:.0%} of {cache.hits + cache.misses} reads were hits. It "
                f"holds {cache.samples} samples in {fields.size(cache.bytes)}."
            )
        if bad := self.bad_samples:
            lines.append(f"Left out: {len(bad)} bad samples. The first is {bad[0]}")
        return "\n".join([*lines, f"Verdict: {self.verdict}"])


def snapshot(owned: Resources) -> Stats:
    meter = owned.meter
    if refresh := meter.refresh and meter.refresh():
        refresh()
    lanes = zip(meter.pids, meter.batches, meter.times, meter.private_bytes, strict=True)
    ring_bytes, held_bytes = owned.rings.usage()
    return Stats(
        epoch=meter.epoch,
        batches=sum(meter.batches),
        bytes=meter.nbytes,
        first_batch_s=meter.first_at - meter.began_at,
        elapsed_s=meter.last_at - meter.first_at,
        wait_s=meter.wait_s,
        workers=tuple(
            WorkerStats(pid, n, t.fetch_s, t.collate_s, t.handoff_s, t.idle_s, uss)
            for pid, n, t, uss in lanes
        ),
        slowest=tuple(
            SlowBatch(batch_index, worker, seconds, _indices(task))
            for seconds, batch_index, worker, task in sorted(meter.slowest, reverse=True)
        ),
        ring_bytes=ring_bytes,
        held_bytes=held_bytes,
        restarts=meter.restarts,
        bad_samples=tuple(meter.bad_samples),
        cache=meter.cache(),
        auto_workers=owned.tuner.summary() if owned.tuner else None,
        batches_begun_early=meter.batches_begun_early,
    )


def _indices(read: Callable[[], Any] | None) -> Any:
    with contextlib.suppress(Exception):
        return read and read()

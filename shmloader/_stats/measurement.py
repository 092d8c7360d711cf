"""Turns an epoch's counters into the `Facts` of its mean batch."""

from __future__ import annotations

import sys

import numpy as np

from shmloader._base import machine
from shmloader._transport import Clocks

from .facts import CacheStats, Facts
from .meter import Meter
from .trace import BatchTimes
from .transforms import TransformStats


def measured_facts(
    meter: Meter,
    recent: tuple[BatchTimes, ...],
    cache: CacheStats | None,
    transforms: tuple[TransformStats, ...],
) -> Facts:
    count = sum(meter.batches)
    if count < 2:
        return Facts(meter.setup, count)
    # `len(loader)` would call the user's sampler or dataset, so earlier epochs give the length.
    length = count if meter.is_complete else meter.longest_before
    is_length_known = length >= count
    period_s, wait_s = (meter.last_at - meter.first_at) / (count - 1), meter.wait_s / (count - 1)
    starved_s = (meter.starved_s - meter.before_first[0]) / (count - 1)
    device_s = (meter.device_s - meter.before_first[1]) / (count - 1)
    cpu_s, seconds = (
        last - first for last, first in zip(meter.cpu_last, meter.cpu_first, strict=True)
    )
    loop_cpu_s = cpu_s / seconds * period_s if seconds > 0 else 0.0
    # Workers run ahead of the loop, so their times are of more batches than it has had.
    total = Clocks(*map(sum, zip(*meter.times, strict=True)))
    made = Clocks(*(seconds / (total.answers or count) for seconds in total))
    work_s = made.fetch_s + made.collate_s + made.handoff_s
    assert meter.first is not None
    first_work_s = BatchTimes._make(meter.first).work_s
    if not meter.setup.workers:
        shares = [part / (meter.sampled[0] or 1) for part in meter.sampled]
        made = made._replace(cpu_s=shares[1] * work_s, blocked_s=shares[2] * work_s)
        starved_s = (work_s * count - first_work_s) / (count - 1)
        loop_cpu_s = max(loop_cpu_s - made.cpu_s, 0.0)
    elif meter.setup.fetch_concurrency:  # The clocks are of the thread that waits for the others.
        made = made._replace(blocked_s=max(work_s - made.cpu_s, 0.0))
    starved_s = min(starved_s, wait_s)
    return Facts(
        meter.setup,
        batches=max(length, count),
        is_length_known=is_length_known,
        start_s=_start_s(meter, first_work_s) if is_length_known else 0.0,
        step_s=period_s - wait_s,
        starved_s=starved_s,
        device_s=device_s,
        own_s=max(wait_s - starved_s - device_s, 0.0),
        loop_cpu_s=loop_cpu_s,
        pin_s=meter.pin_s / count,
        fetch_s=made.fetch_s,
        collate_s=made.collate_s,
        handoff_s=made.handoff_s,
        cpu_s=made.cpu_s,
        blocked_s=made.blocked_s,
        first_work_s=first_work_s,
        paces_s=tuple(sum(each[:3]) / (each.answers or count) for each in meter.times),
        recent_s=tuple(batch.work_s for batch in recent[-count:]),
        cores=machine.cores(),
        local_ranks=machine.local_ranks(),
        batch_bytes=meter.nbytes / count,
        integer_indices=_integer_indices(meter),
        spare_bytes=machine.spare_memory(),
        has_torchvision="torchvision" in sys.modules,
        transforms=transforms,
        cache=cache,
    )


def _integer_indices(meter: Meter) -> int:
    """Counts them in the slowest batches, which are the only ones whose indices are kept."""
    most = 0
    for *_, indices in meter.slowest:
        batch = indices if meter.setup.is_batched else [indices]
        if type(batch) in (list, tuple, np.ndarray):
            most = max(most, sum(issubclass(type(index), (int, np.integer)) for index in batch))
    return most


def _start_s(meter: Meter, first_work_s: float) -> float:
    """A first epoch pays for starting workers that will persist, and has no head start."""
    seconds = meter.first_at - meter.began_at
    if meter.setup.persists and not meter.complete_before:
        return 0.0 if meter.setup.prefetches_next_epoch else min(seconds, first_work_s)
    return seconds

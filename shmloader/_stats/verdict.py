"""Names what limits a loop, the setting that cures it and the gain. A pure function of `Facts`.

A gain is the time of an epoch now, over that which a model of the pipeline gives with the cure.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import replace
from typing import NamedTuple

from shmloader._base import fields

from .facts import Facts

# A loop that waits for less than this share of its time has nothing to gain from the loader.
_NEGLIGIBLE_WAIT = 0.1
_LEAST_GAIN = 1.1
# A straggler takes this many times as long for a batch as the median of the other workers,
_STRAGGLER_RATIO = 2.5
# and a slow batch this many times as long as the median batch.
_OUTLIER_RATIO = 4

# What the model assumes of things that the loader has not done yet.
_FORK_S = 0.03  # Starting a worker.
_HANDOFF_S = 1e-4  # Sending or receiving a batch.
_THREAD_S = 1e-4  # Giving a sample to a thread.
_COPY_BYTES_PER_S = 2e9
_THREADS_THAT_SPEED_A_COPY = 4  # The thread that pins for workers copies alone.
_UNCACHED_SHARE = 1 / 3  # Of `__getitem__`: the random part.


class Advice(NamedTuple):
    cause: str
    setting: str = ""  # As code.
    epoch_s: float = math.inf  # With the setting.
    remark: str = ""


def verdict(facts: Facts) -> str:
    if facts.batches < 2 or facts.period_s <= 0:
        return "Too few batches to judge. Iterate the loader first."
    now_s = _epoch_s(facts)
    if now_s - facts.step_s * (facts.batches - 1) <= _NEGLIGIBLE_WAIT * now_s:
        return "The loop is the bottleneck. The loader keeps up, so speed up the training step."
    found = (advice for look in _CAUSES if (advice := look(facts)))
    advice = next(each for each in found if not each.setting or now_s >= _LEAST_GAIN * each.epoch_s)
    parts = [advice.cause]
    if advice.setting:
        gain = now_s / advice.epoch_s
        figure = f"{gain:.1f}" if gain < 10 else f"{gain:.0f}"
        parts.append(f"Use `{advice.setting}`, for epochs about {figure}x as fast.")
    parts.append(advice.remark)
    if not facts.setup.is_ours and advice.setting.startswith(("fetch_conc", "prefetch_next")):
        parts.append("That option needs `from shmloader import DataLoader`.")
    return " ".join(filter(None, parts))


def _start_s(facts: Facts) -> float:
    """Of the epochs to come. Workers that persist have started once and for all."""
    setup = facts.setup
    if setup.prefetches_next_epoch:
        return 0.0
    return min(facts.first_batch_s, facts.first_work_s) if setup.persists else facts.first_batch_s


def _boot_s(facts: Facts) -> float:
    return max(_start_s(facts) - facts.first_work_s, 0.0)


def _epoch_s(facts: Facts) -> float:
    return _start_s(facts) + facts.period_s * (facts.batches - 1)


def _usable_cores(facts: Facts) -> float:
    """If batches queue for a core, other programs have those that this one does not get."""
    is_crowded = facts.work_s - facts.cpu_s - facts.blocked_s > facts.work_s / 3
    used = (facts.cpu_s + facts.loop_cpu_s) / facts.period_s
    return min(facts.cores, used) if is_crowded and used else facts.cores


def _period_s(facts: Facts, cores: float) -> float:
    """The loop, the workers, the cores or the pinning thread sets the pace."""
    loop_s, workers = facts.step_s + facts.own_s + facts.device_s, facts.setup.workers
    if not workers:
        waits_aside = bool(facts.setup.fetch_concurrency)
        return max(loop_s + facts.cpu_s + facts.blocked_s * (not waits_aside), facts.blocked_s)
    work_s = (facts.cpu_s + facts.blocked_s) / workers
    return max(loop_s, work_s, (facts.cpu_s + facts.loop_cpu_s) / cores, facts.pin_s)


def _predict(facts: Facts, changed: Facts) -> float:
    """The epoch's time with the `changed` set-up and costs."""
    added = max(changed.setup.workers - facts.setup.workers, 0)
    boot_s = _boot_s(facts) + _FORK_S * added * (not facts.setup.persists)
    first_s = (changed.cpu_s + changed.blocked_s) * (not facts.setup.prefetches_next_epoch)
    return boot_s + first_s + _period_s(changed, _usable_cores(facts)) * (facts.batches - 1)


def _with_workers(facts: Facts, count: int) -> Facts:
    changed = replace(facts, setup=replace(facts.setup, workers=count))
    if facts.setup.workers:
        return changed
    # A worker writes each batch once, even one that the dataset has ready.
    write_s = facts.batch_bytes / _COPY_BYTES_PER_S
    return replace(
        changed,
        own_s=facts.own_s + _HANDOFF_S,
        cpu_s=max(facts.cpu_s, write_s) + _HANDOFF_S,
        device_s=0.0,
        pin_s=facts.device_s * min(facts.threads, _THREADS_THAT_SPEED_A_COPY),
    )


def _more_workers(facts: Facts, cause: str) -> Advice | None:
    """The fewest that come within a twentieth of the best. None can help on full cores."""
    setup = facts.setup
    counts = range(setup.workers + 1, max(16, math.ceil(facts.cores)) + 1)
    times = {count: _predict(facts, _with_workers(facts, count)) for count in counts}
    if setup.is_automatic or not times:
        return None
    count = min(count for count, seconds in times.items() if seconds <= 1.05 * min(times.values()))
    # The model leaves out whatever else slows this loop, which must not count as a gain.
    if _predict(facts, facts) < _LEAST_GAIN * times[count]:
        return None
    remark = "The dataset must give each worker a share of its own." * setup.is_iterable
    return Advice(cause, f"num_workers={count}", times[count], remark)


def _cheap_data(facts: Facts) -> Advice | None:
    setup = facts.setup
    work_s = facts.fetch_s + facts.collate_s
    is_cheap = work_s < min(facts.own_s + facts.handoff_s, 5 * _HANDOFF_S) or (
        work_s * facts.batches < min(_boot_s(facts), _FORK_S)
    )
    if not (setup.workers and is_cheap) or setup.is_iterable or facts.own_s > 10 * _HANDOFF_S:
        return None
    return Advice(
        "A batch costs less to make than to get from a worker.",
        "num_workers=0",
        (facts.step_s + work_s + facts.own_s / 2) * facts.batches + facts.device_s + facts.pin_s,
        "Leave out persistent_workers, prefetch_factor, prefetch_next_epoch, timeout and "
        "multiprocessing_context, which need workers.",
    )


def _start_of_epoch(facts: Facts) -> Advice | None:
    setup, start_s, boot_s = facts.setup, _start_s(facts), _boot_s(facts)
    if not setup.workers or start_s < facts.wait_s * (facts.batches - 1):
        return None
    if boot_s > start_s / 2 or not setup.may_load_ahead:
        cause = f"Workers start slowly: {boot_s:.2f} s in every epoch."
        remark = "They then keep their copy of the dataset, and miss later changes to it."
        return Advice(cause, "persistent_workers=True", _epoch_s(facts) - boot_s, remark)
    period_s = max(facts.period_s, _period_s(facts, _usable_cores(facts)))
    cause = f"The loop pauses between epochs, for {start_s:.2f} s until the first batch is made."
    return Advice(cause, "prefetch_next_epoch=True", period_s * (facts.batches - 1))


def _device(facts: Facts) -> Advice | None:
    slowest_other_s = max(facts.work_s / max(facts.setup.workers, 1), facts.period_s / 2)
    if facts.device_s < facts.wait_s / 2 and facts.pin_s < slowest_other_s:
        return None
    cause = "Pinning or the copy to the device is the bottleneck."
    if not facts.setup.workers and (advice := _more_workers(facts, cause)):
        return advice._replace(remark="With workers, it is done while the loop computes.")
    size = fields.size(facts.batch_bytes)
    return Advice(f"{cause} Send less than {size} a batch: uint8, say, and convert it there.")


def _main_process(facts: Facts) -> Advice | None:
    if facts.own_s < facts.wait_s / 2:
        return None
    return Advice(
        "The sampler, or other work that next() does in this process, is the bottleneck. Speed up "
        "the sampler and batch_param_fn, or use fewer and larger batches with fewer Python objects."
    )


def _straggler(facts: Facts) -> Advice | None:
    paces = sorted(filter(None, facts.paces_s))
    if len(paces) < 2 or paces[-1] < _STRAGGLER_RATIO * statistics.median(paces[:-1]):
        return None
    if not facts.setup.in_order:
        return None
    even_s = len(paces) / sum(1 / pace for pace in paces)
    # A worker that is slow in most of its batches will stay so. Slow samples have to be loaded.
    work_s = facts.work_s if _outliers(facts) else even_s
    scale = work_s / facts.work_s
    return Advice(
        f"Worker {facts.paces_s.index(paces[-1])} is a straggler, and the others wait their turn.",
        "in_order=False",
        _predict(
            facts, replace(facts, cpu_s=facts.cpu_s * scale, blocked_s=facts.blocked_s * scale)
        ),
        "Batches then come as they are ready. The slowest batches' indices may show the reason.",
    )


def _outliers(facts: Facts) -> list[float]:
    """Few batches, that took much of the time."""
    recent = facts.recent_s
    usual_s = statistics.median(recent or [0.0])
    slow = [seconds for seconds in recent if seconds > _OUTLIER_RATIO * usual_s]
    is_few = len(slow) < len(recent) / max(2 * facts.setup.workers, 8)
    return slow if is_few and sum(slow) > sum(recent) / 3 else []


def _slow_samples(facts: Facts) -> Advice | None:
    setup, slow = facts.setup, _outliers(facts)
    if not (setup.workers and slow):
        return None
    # Workers take turns, so the one that has the most of the slow samples sets the pace.
    pace_s = max(facts.paces_s) / setup.workers if setup.in_order else 0.0
    period_s = max(_period_s(facts, _usable_cores(facts)), pace_s)
    depth = math.ceil(max(slow) / period_s / setup.workers) + 1
    affordable = facts.spare_bytes / 4 / setup.workers / max(facts.batch_bytes, 1)
    if not setup.prefetch_factor < depth <= min(affordable, 256):
        return None
    return Advice(
        f"A few samples are slow: their batches take up to {max(slow):.2f} s, and the loop runs "
        "out meanwhile.",
        f"prefetch_factor={depth}",
        _start_s(facts) + period_s * (facts.batches - 1),
        "The slowest batches' indices show which.",
    )


def _idle_workers(facts: Facts) -> Advice | None:
    """Then nothing that they do is the limit, and speeding it up would gain nothing."""
    if not facts.setup.workers or facts.work_s / facts.setup.workers > facts.starved_s / 2:
        return None
    return Advice(
        "The workers are mostly idle, yet batches come late. Other threads or programs may be "
        "taking the cores. stats().save_trace(path) shows where each batch waits."
    )


def _handoff(facts: Facts) -> Advice | None:
    if facts.handoff_s < facts.work_s / 2:
        return None
    return Advice(
        "The hand-off is the bottleneck. Return a few large tensors or arrays instead of many "
        "Python objects."
    )


def _storage(facts: Facts) -> Advice | None:
    setup = facts.setup
    if facts.blocked_s < facts.work_s / 2 or facts.fetch_s < facts.collate_s:
        return None
    cause = (
        f"__getitem__ is the bottleneck: for {facts.blocked_s / facts.work_s:.0%} of its time it "
        "waits for storage, the network or a lock."
    )
    if not setup.may_load_ahead:
        return _more_workers(facts, cause)
    now = setup.fetch_concurrency or 1
    threads_s = _THREAD_S * setup.batch_size * (not setup.fetch_concurrency)

    def epoch_s(count: int) -> float:
        changed = replace(facts, setup=replace(setup, fetch_concurrency=count))
        blocked_s = facts.blocked_s * now / count
        return _predict(facts, replace(changed, cpu_s=facts.cpu_s + threads_s, blocked_s=blocked_s))

    counts = [now * factor for factor in (2, 4, 8, 16) if now * factor <= 1024] or [now]
    count = next(count for count in counts if epoch_s(count) <= 1.1 * epoch_s(counts[-1]))
    remark = "That takes a thread-safe __getitem__, and storage that can serve so many at once."
    seconds = max(epoch_s(count), _epoch_s(facts) * now / count)  # It cannot gain more than that.
    return Advice(cause, f"fetch_concurrency={count}", seconds, remark)


def _busy_part(facts: Facts) -> str:
    return f"{'Collate' if facts.collate_s > facts.fetch_s else '__getitem__'} is the bottleneck"


def _free_cores(facts: Facts) -> Advice | None:
    return _more_workers(facts, f"{_busy_part(facts)}, and cores are free.")


def _are_cores_full(facts: Facts) -> bool:
    return (facts.cpu_s + facts.loop_cpu_s) / facts.period_s >= 0.7 * _usable_cores(facts)


def _cache(facts: Facts) -> Advice | None:
    setup, size = facts.setup, 1.5 * facts.dataset_bytes
    if setup.is_iterable or setup.has_cache or not 0 < size <= facts.spare_bytes / 2:
        return None
    if not _are_cores_full(facts) or facts.fetch_s < facts.collate_s:
        return None
    left = 1 - (1 - _UNCACHED_SHARE) * facts.fetch_s / facts.work_s
    cpu_s = facts.cpu_s * left + facts.batch_bytes / _COPY_BYTES_PER_S
    return Advice(
        "__getitem__ is the bottleneck, and the cores are full.",
        f"shmloader.CachedDataset(dataset, max_bytes={math.ceil(size / 2**20)} << 20)",
        _predict(facts, replace(facts, cpu_s=cpu_s, blocked_s=facts.blocked_s * left)),
        "That is from the second epoch on, if two thirds of a sample's time is spent on what "
        "never changes. Move random augmentation into its transform.",
    )


def _no_setting_helps(facts: Facts) -> Advice:
    part = _busy_part(facts)
    cure = (
        "Copy less in collate_fn: smaller dtypes, and one stack for each field."
        if facts.collate_s > facts.fetch_s
        else "Do less for each sample, or store the samples so that they load faster."
    )
    if facts.setup.has_cache and facts.fetch_s >= facts.collate_s:
        cure = "If the cache is still filling, look again after an epoch. Otherwise: " + cure
    is_full = _are_cores_full(facts)
    return Advice(f"{part}, and {'the cores are full' if is_full else 'no setting helps'}. {cure}")


# The first that applies, and whose cure is worth it, is the verdict.
_CAUSES = (
    _cheap_data,
    _start_of_epoch,
    _device,
    _main_process,
    _straggler,
    _slow_samples,
    _idle_workers,
    _handoff,
    _storage,
    _free_cores,
    _cache,
    _no_setting_helps,
)

"""Says where an epoch's time went and what to change, from its counters alone.

Every figure is measured or is a ratio of measured ones, apart from the cost of a cache hit.
"""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from shmloader._base import AVAILABLE, fields

from .facts import Facts

# A loop that waits for less than this share of its time has nothing to gain from the loader.
_NEGLIGIBLE = 0.1
# A straggler takes this many times as long for a batch as the median of the other workers,
_STRAGGLER_RATIO = 2.5
# and a slow batch this many times as long as the median batch.
_OUTLIER_RATIO = 4
_FULL_CORES = 0.7
_CHEAP_S = 0.0005  # For a batch. Beyond it, a slow sampler or hand-off is the better explanation.
_MOST_GROWTH = 32  # Of fetch_concurrency in one step, since storage has limits that nothing shows.
_LOOSEST_BOUND = 3  # Of a gain. A larger one is seldom reached, and would read as a forecast.
# A cache hit costs a fixed time and a copy of the sample. docs/cache.md has the measurements.
_HIT_S = 25e-6
_HIT_BYTES_PER_S = 3e9
_LEAST_LOAD_IN_HITS = 5  # For a cache to be worth its memory and its slower first epoch.
_KEPT_COPY = "Persistent workers keep their copy of the dataset, and miss later changes to it."
_OUR_OPTIONS = ("fetch_concurrency", "prefetch_next_epoch")


class Advice(NamedTuple):
    cause: str
    setting: str = ""  # As code.
    at_stake_s: float = 0.0  # The part of an epoch that the setting could save.
    remark: str = ""


def verdict(facts: Facts) -> str:
    if facts.batches < 2 or facts.period_s <= 0:
        return "Too few batches to judge. Iterate the loader first."
    advice = _advice(facts)
    sentences = [advice.cause, _shares(facts), _setting(advice, facts), advice.remark]
    return " ".join(filter(None, [*sentences, _directory(facts)]))


def _advice(facts: Facts) -> Advice:
    """For the first cause that applies."""
    if facts.epoch_wait_s <= _NEGLIGIBLE * facts.epoch_s:
        return Advice("The loop is the bottleneck. The loader keeps up, so speed up the step.")
    return (
        _cheap_data(facts)
        or _start_of_epoch(facts)
        or _device(facts)
        or _main_process(facts)
        or _straggler(facts)
        or _slow_samples(facts)
        or _idle_workers(facts)
        or _handoff(facts)
        or _storage(facts)
        or _computing(facts)
    )


def _shares(facts: Facts) -> str:
    later = facts.batches - 1
    parts = {
        "the loop's own work": facts.step_s * later,
        "waiting for the first batch": facts.start_s,
        "waiting for later ones": facts.starved_s * later,
        "pinning and copying": facts.device_s * later,
        "the sampler and the rest of next()": facts.own_s * later,
    }
    shares = {name: seconds / facts.epoch_s for name, seconds in parts.items()}
    listed = [f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.01]
    whole = "an epoch's time" if facts.is_length_known else "the time since the first batch"
    return f"Of {whole}: {', '.join(listed)}."


def _setting(advice: Advice, facts: Facts) -> str:
    if not advice.setting:
        return ""
    text = f"Use `{advice.setting}`"
    if not facts.setup.is_ours and advice.setting.startswith(_OUR_OPTIONS):
        text = (
            f"Use `python -m shmloader run --set {advice.setting}`, or "
            f"`shmloader.install({advice.setting})`"
        )
    rest = 1 - advice.at_stake_s / facts.epoch_s
    if rest < 1 / _LOOSEST_BOUND:
        return f"{text}."
    return f"{text}. With the same step, that gains at most {math.ceil(10 / rest) / 10:.1f}x."


def _directory(facts: Facts) -> str:
    cache = facts.cache
    if cache is None or cache.directory:
        return ""
    if facts.local_ranks > 1:
        return (
            f"Each of this machine's {facts.local_ranks} ranks fills a cache of its own. Give "
            "CachedDataset a `directory`, and they share one."
        )
    if cache.is_full and cache.samples:  # With max_bytes=0, it is meant to hold none.
        return "The cache is full. Raise max_bytes, or give it a `directory` on a local disk."
    return ""


def _cheap_data(facts: Facts) -> Advice | None:
    making_s = facts.fetch_s + facts.collate_s
    if not facts.setup.workers or facts.setup.is_iterable or facts.own_s > 2 * _CHEAP_S:
        return None
    if making_s > min(facts.own_s + facts.handoff_s + facts.start_s / facts.batches, _CHEAP_S):
        return None
    return Advice(
        "A batch costs less to make than to get from a worker.",
        "num_workers=0",
        facts.epoch_wait_s,
        "Leave out persistent_workers, prefetch_factor, prefetch_next_epoch, timeout and "
        "multiprocessing_context, which need workers.",
    )


def _start_of_epoch(facts: Facts) -> Advice | None:
    setup, start_s = facts.setup, facts.start_s
    if not setup.workers or start_s < facts.epoch_wait_s / 2:
        return None
    boot_s = max(start_s - facts.first_work_s, 0.0)
    if boot_s > start_s / 2 and not setup.persists:
        remark = _KEPT_COPY
        if setup.start_method != "fork":
            remark += (
                f" Under {setup.start_method} each new worker imports your script, which "
                'multiprocessing_context="fork" avoids.'
            )
        cause = f"Workers start slowly: {boot_s:.2f} s in every epoch."
        return Advice(cause, "persistent_workers=True", boot_s, remark)
    cause = f"The loop pauses between epochs, for {start_s:.2f} s until the first batch is made."
    if setup.prefetches_next_epoch and setup.persists:
        return Advice(cause, remark="stats().no_head_start says why nothing was ready.")
    # Workers that are busy for the whole epoch have no time to begin the next one.
    idle_s = facts.epoch_s - facts.work_s * facts.batches / setup.workers
    if not setup.may_load_ahead or idle_s < start_s / 2:
        return None
    setting = "prefetch_next_epoch=True"
    if setup.persists:
        return Advice(cause, setting, start_s)
    if setup.is_ours:
        return Advice(cause, f"persistent_workers=True, {setting}", start_s, _KEPT_COPY)
    remark = f"The loader must also be built with persistent_workers=True. {_KEPT_COPY}"
    return Advice(cause, setting, start_s, remark)


def _device(facts: Facts) -> Advice | None:
    slowest_other_s = max(facts.work_s / max(facts.setup.workers, 1), facts.period_s / 2)
    if facts.device_s < facts.wait_s / 2 and facts.pin_s < slowest_other_s:
        return None
    cause = "Pinning or the copy to the device is the bottleneck."
    if not facts.setup.workers and (advice := _more_workers(facts, cause)):
        return advice._replace(remark="With workers, it is done while the loop computes.")
    size = fields.size(facts.batch_bytes)
    return Advice(cause, remark=f"Send less than {size} a batch: uint8, say, and convert it there.")


def _main_process(facts: Facts) -> Advice | None:
    if facts.own_s < facts.wait_s / 2:
        return None
    return Advice(
        "The sampler, or other work that next() does in this process, is the bottleneck.",
        remark="Speed up the sampler and batch_param_fn, or use fewer and larger batches with "
        "fewer Python objects.",
    )


def _straggler(facts: Facts) -> Advice | None:
    paces = sorted(filter(None, facts.paces_s))
    if not facts.setup.in_order or len(paces) < 2:
        return None
    if paces[-1] < _STRAGGLER_RATIO * statistics.median(paces[:-1]):
        return None
    return Advice(
        f"Worker {facts.paces_s.index(paces[-1])} is a straggler, and the others wait their turn.",
        "in_order=False",
        facts.starved_s * (facts.batches - 1),
        "Batches then come as they are ready. The slowest batches' indices may show the reason.",
    )


def _slow_samples(facts: Facts) -> Advice | None:
    setup, recent = facts.setup, facts.recent_s
    usual_s = statistics.median(recent or [0.0])
    # The loop never waits for a batch that is made before its worker's turn comes again.
    turn_s = facts.busy_s * setup.workers
    slow = [seconds for seconds in recent if seconds > max(_OUTLIER_RATIO * usual_s, turn_s)]
    is_few = len(slow) < len(recent) / max(2 * setup.workers, 8)
    if not (setup.workers and is_few and sum(slow) > sum(recent) / 3):
        return None
    # Enough batches to last the loop while a slow one is made.
    round_s = max(turn_s, max(facts.paces_s))
    depth = math.ceil(max(slow) / round_s) + 1
    affordable = facts.spare_bytes / 4 / setup.workers / max(facts.batch_bytes, 1)
    if not setup.prefetch_factor < depth <= min(affordable, 256):
        return None
    return Advice(
        f"A few samples are slow: their batches take up to {max(slow):.2f} s, and the loop runs "
        "out meanwhile.",
        f"prefetch_factor={depth}",
        facts.starved_s * (facts.batches - 1),
        "The slowest batches' indices show which.",
    )


def _idle_workers(facts: Facts) -> Advice | None:
    """Then nothing that they do is the limit, and speeding it up would gain nothing."""
    if not facts.setup.workers or facts.work_s / facts.setup.workers > facts.starved_s / 2:
        return None
    return Advice(
        "The workers are mostly idle, yet batches come late.",
        remark="stats().save_trace(path) shows where each batch waits.",
    )


def _handoff(facts: Facts) -> Advice | None:
    if facts.handoff_s < facts.work_s / 2:
        return None
    return Advice(
        f"The hand-off is the bottleneck: {facts.handoff_s / facts.work_s:.0%} of a worker's time.",
        remark="That is the time to pickle a batch and write it to shared memory. A few large "
        "tensors or arrays are the quickest to send.",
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
        return _more_workers(facts, cause) or Advice(cause)
    # As many at once as would hide the wait behind the step, or behind the samples' computing.
    pace_s = max(facts.busy_s * max(setup.workers, 1), facts.cpu_s)
    growth = min(max(facts.blocked_s / pace_s, 2), _MOST_GROWTH)
    count = (setup.fetch_concurrency or 1) * 2 ** math.ceil(math.log2(growth))
    remark = (
        "That takes storage that can serve so many at once, and a thread-safe __getitem__ that "
        "seeds no shared generator. With any other __getitem__, use more workers."
    )
    return Advice(cause, f"fetch_concurrency={count}", facts.epoch_wait_s, remark)


def _computing(facts: Facts) -> Advice:
    if facts.collate_s > facts.fetch_s:
        part, seconds = "Collate", facts.collate_s
        cure = "Profile it on one batch's samples to see why."
    else:
        part, seconds = "__getitem__", facts.fetch_s
        cure = (
            " ".join(filter(None, [_slowest_step(facts), _cache(facts), _fuse(facts)]))
            or "Profile it on a few samples to see why."
        )
    cause = f"{part} is the bottleneck, with {seconds / facts.work_s:.0%} of a batch's work"
    if advice := _more_workers(facts, f"{cause}, and cores are free."):
        return advice._replace(remark=f"{advice.remark} {cure}".strip())
    cause += ", and the cores are full." if _are_cores_full(facts) else "."
    return Advice(cause, remark=cure)


def _cache(facts: Facts) -> str:
    if cache := facts.cache:
        if cache.misses > cache.hits / 10 and not cache.is_full:
            return f"{cache.misses} reads missed the cache, so look again once it has filled."
        return ""
    if not (AVAILABLE and facts.integer_indices):
        return ""
    # Time in the queue for a core is no cost of the load.
    unqueued = min((facts.cpu_s + facts.blocked_s) / facts.work_s, 1.0)
    load_s = facts.fetch_s * unqueued / facts.integer_indices
    hit_s = _HIT_S + facts.batch_bytes / facts.integer_indices / _HIT_BYTES_PER_S
    if load_s < _LEAST_LOAD_IN_HITS * hit_s:
        return ""
    return (
        f"A sample takes {load_s * 1000:.2f} ms to load, several times the cost of a cache hit. "
        "For the epochs after the first, cache the fixed part of that work with "
        "`shmloader.CachedDataset(dataset, max_bytes, transform=...)`, and do any random part in "
        "`transform`."
    )


def _slowest_step(facts: Facts) -> str:
    steps = [step for transform in facts.transforms for step in transform.steps]
    if not steps:
        return ""
    step = max(steps, key=lambda each: each.seconds)
    cost = f"{step.seconds * 1000:.2f} ms a sample"
    manner = "with the fused steps before it" if step.fused else "and runs as it is"
    return f"Of the transforms, {step.name} is the slowest: it takes {cost}, {manner}."


def _fuse(facts: Facts) -> str:
    if facts.setup.workers or not (AVAILABLE and facts.has_torchvision):
        return ""
    return (
        "If the dataset has torchvision transforms that are not fused yet, put "
        "`shmloader.fuse(...)` around them."
    )


def _are_cores_full(facts: Facts) -> bool:
    """If batches queue for a core, other programs have those that this one does not get."""
    is_crowded = facts.work_s - facts.cpu_s - facts.blocked_s > facts.work_s / 3
    used = (facts.cpu_s + facts.loop_cpu_s) / facts.period_s
    return is_crowded or used >= _FULL_CORES * facts.cores


def _more_workers(facts: Facts, cause: str) -> Advice | None:
    """As many as would keep up with the loop, or else fill the cores."""
    setup = facts.setup
    if setup.is_automatic or _are_cores_full(facts):
        return None
    pace_s = max(facts.step_s + facts.own_s, (facts.cpu_s + facts.loop_cpu_s) / facts.cores, 1e-6)
    count = min(
        math.ceil((facts.cpu_s + facts.blocked_s) / pace_s - 0.1), 16 * math.ceil(facts.cores)
    )
    if max(count, 1) <= setup.workers:
        return None
    remark = "The dataset must give each worker a share of its own." if setup.is_iterable else ""
    return Advice(cause, f"num_workers={max(count, 1)}", facts.epoch_wait_s, remark)

"""What a verdict is based on: how a loader is set up, and what a batch of its epoch has cost."""

from __future__ import annotations

from dataclasses import dataclass

from .transforms import TransformStats


@dataclass(frozen=True)
class Setup:
    workers: int = 0
    is_batched: bool = True  # Whether the sampler gives a batch's indices, or a single index.
    prefetch_factor: int = 2
    fetch_concurrency: int = 0
    is_ours: bool = True  # Otherwise `install()` serves it, and it gets our options from that.
    is_automatic: bool = False
    is_iterable: bool = False
    may_load_ahead: bool = True  # Whether fetch_concurrency and prefetch_next_epoch are allowed.
    persists: bool = False
    prefetches_next_epoch: bool = False
    in_order: bool = True
    start_method: str = "fork"


@dataclass(frozen=True)
class CacheStats:
    """Of all the CachedDatasets behind a loader. Hits and misses are this epoch's."""

    hits: int
    misses: int
    samples: int
    bytes: int
    is_full: bool
    directory: str | None
    """If each cache has one, the first's. Then `samples` and `bytes` are of all who share it."""

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)


@dataclass(frozen=True)
class Facts:
    """Times are means for one batch, unless they say otherwise."""

    setup: Setup
    batches: int  # In a whole epoch, as far as that is known.
    is_length_known: bool = True  # Otherwise the start cannot be weighed, and `start_s` is 0.
    start_s: float = 0.0  # From `iter()` to the first batch, in the epochs to come.

    # In the loop's process.
    step_s: float = 0.0  # Outside `next()`.
    starved_s: float = 0.0  # In `next()`, while the batch was being made.
    device_s: float = 0.0  # In `next()`, pinning and copying.
    own_s: float = 0.0  # In `next()` for all else: the sampler, and opening the batch.
    loop_cpu_s: float = 0.0  # On all of its threads, but for making batches.
    pin_s: float = 0.0  # On the thread that pins for workers.

    # Making a batch.
    fetch_s: float = 0.0
    collate_s: float = 0.0
    handoff_s: float = 0.0
    cpu_s: float = 0.0  # The part of those three on a core,
    blocked_s: float = 0.0  # and the part that needed none. The rest was spent waiting for one.
    first_work_s: float = 0.0  # The three together, for the first batch.
    paces_s: tuple[float, ...] = ()  # The same for each worker, or 0 if it made no batch.
    recent_s: tuple[float, ...] = ()  # The same for each recent batch.

    cores: float = 1.0
    local_ranks: int = 1
    batch_bytes: float = 0.0
    integer_indices: int = 0  # How many a batch has. A cache stores no sample of another index.
    spare_bytes: float = 0.0
    has_torchvision: bool = False  # Whether the program has imported it.
    transforms: tuple[TransformStats, ...] = ()
    cache: CacheStats | None = None

    @property
    def work_s(self) -> float:
        return self.fetch_s + self.collate_s + self.handoff_s

    @property
    def wait_s(self) -> float:
        return self.starved_s + self.device_s + self.own_s

    @property
    def period_s(self) -> float:
        return self.step_s + self.wait_s

    @property
    def busy_s(self) -> float:
        """The period of a loop whose batches are always ready."""
        return max(self.period_s - self.starved_s, 1e-6)

    @property
    def epoch_wait_s(self) -> float:
        return self.start_s + self.wait_s * (self.batches - 1)

    @property
    def epoch_s(self) -> float:
        return self.start_s + self.period_s * (self.batches - 1)

"""What a loader with `num_workers="auto"` knows of its workers, from one epoch to the next."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import operator
import weakref
from time import perf_counter, process_time
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from shmloader._base import machine
from shmloader._fetch import dataset_state, runs_no_user_code
from shmloader._stats import Meter

from .options import AutomaticCount, Options
from .pool_interface import Pool
from .worker_policy import Choice, Limits, Reading, choose

_LEAST_READING_S = 0.25
_LEAST_STRETCH_S = 0.02
_HANDOFF_S = 50e-6  # What a small batch from a worker costs the loop.
_MOST_SHARDS = 8


class Counters(NamedTuple):
    seconds: float = 0.0
    starved_s: float = 0.0
    loop_cpu_s: float = 0.0
    batches: float = 0.0
    cpu_s: float = 0.0
    blocked_s: float = 0.0
    answers: float = 0.0


class Tuner:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = weakref.ref(loader)
        self.choice = Choice(int(loader.num_workers))
        self.is_elastic = not has_a_share_for_each_worker(loader.dataset)
        self.in_process_reason = ""  # Why this epoch has no workers, if it has none.
        self._cores = machine.cores()
        self.ceiling = max(32, 2 * math.ceil(self._cores), self.choice.workers)
        self._limit = self.ceiling, "that is the most that it runs"
        self._batch_count = self.ceiling
        self._sum = Counters()
        self._worker_bytes = 0
        self._cost_of_workers_s = 0.0  # What workers cost the loop for each batch.
        self._is_new = True

    def summary(self) -> str:
        count = 0 if self.in_process_reason else self.choice.workers
        workers = "1 worker" if count == 1 else f"{count} workers"
        return f"{workers}: {self.in_process_reason or self.choice.reason}"

    def epoch_begins(self, loader: DataLoader[Any], last: Meter) -> None:
        """Chooses what cannot change within an epoch."""
        self.in_process_reason = self._why_no_workers(loader, last)
        if not self.is_elastic:
            count: Any = loader.num_workers
            shards = getattr(loader.dataset, "n_shards", None)  # Hugging Face's.
            most = min(shards, _MOST_SHARDS) if isinstance(shards, int) else _MOST_SHARDS
            count = count if count.is_final else max(min(int(self._cores), most), 1)
            self._adopt(Choice(int(count), "each has a share of the dataset, so it chose once"))
        elif self._is_new and self._cores < 2:
            self._adopt(Choice(1))
        self._is_new = False
        with contextlib.suppress(TypeError, NotImplementedError):
            self._batch_count = max(len(loader), 1) if self.is_elastic else self.ceiling

    def _why_no_workers(self, loader: DataLoader[Any], last: Meter) -> str:
        if multiprocessing.current_process().daemon:
            return "a daemonic process may not have children"
        options, batches = Options.of(loader), sum(last.batches)
        has_no_use_for_workers = (
            not (loader.persistent_workers or loader.worker_init_fn or loader.timeout)
            and options._replace(device=None) == Options()
            and loader.batch_sampler is not None
            and runs_no_user_code(loader.dataset, loader.collate_fn)
        )
        if not (batches and has_no_use_for_workers):
            return ""
        work_s = sum(clocks.fetch_s + clocks.collate_s for clocks in last.times) / batches
        if not self.in_process_reason:
            self._cost_of_workers_s = _HANDOFF_S + (last.start_s + last.starved_s) / batches
        is_cheap = work_s < self._cost_of_workers_s * (2 if self.in_process_reason else 1)
        return "making a batch takes less time than getting it from a worker" if is_cheap else ""

    def start_measuring(self, workers: int) -> None:
        """Call it when the count has changed. Each worker's first batch is left unmeasured."""
        self._mark: Counters | None = None
        self._rounds, self._countdown = 1, workers

    def after_batch(self, pool: Pool, meter: Meter, prefetch_factor: int) -> None:
        """Measures the pace. Call it only while the pool has the chosen number of workers."""
        self._countdown -= 1
        if self._countdown > 0:
            return
        before, now = self._mark, _read(pool, meter)
        if before is not None:
            stretch = Counters(*map(operator.sub, now, before))
            if stretch.seconds < _LEAST_STRETCH_S:
                self._rounds *= 2
            self._add(stretch, meter, prefetch_factor)
        # Whole rounds, because batches come in bursts of one from each worker.
        self._mark, self._countdown = now, self._rounds * pool.size

    def _add(self, stretch: Counters, meter: Meter, prefetch_factor: int) -> None:
        total = self._sum = Counters(*map(sum, zip(self._sum, stretch, strict=True)))
        count = self.choice.workers
        is_few = min(total.batches, total.answers) < max(2 * count, 4)
        if total.seconds < _LEAST_READING_S or is_few:
            return
        period_s, starved_s, loop_cpu_s = (seconds / total.batches for seconds in total[:3])
        cpu_s, blocked_s = total.cpu_s / total.answers, total.blocked_s / total.answers
        seen = Reading(count, period_s, starved_s, loop_cpu_s, cpu_s, blocked_s)
        choice = choose(self.choice, seen, self._limits())
        if choice.workers > count:  # Measuring is slow, so only now.
            meter.read_memory_of(0)
            batch_bytes = meter.nbytes // max(sum(meter.batches), 1)
            self._worker_bytes = (meter.private_bytes[0] or 0) + (prefetch_factor + 2) * batch_bytes
            choice = choose(self.choice, seen, self._limits())
        self._adopt(choice)

    def _limits(self) -> Limits:
        count, spare = self.choice.workers, machine.spare_memory()
        # Half, because workers grow as they touch what they inherited.
        more = -1 if spare < 0 else spare // 2 // max(self._worker_bytes, 1)
        most, reason = min(
            self._limit,
            (self._batch_count, "an epoch has no more batches than that"),
            (max(count + more, 1), "memory is short"),
        )
        return Limits(self._cores, most, reason)

    def could_not_start(self, count: int, error: BaseException) -> None:
        self._limit = count, f"no more could start ({error})"
        self._adopt(Choice(*self._limit))

    def _adopt(self, choice: Choice) -> None:
        self.choice, self._sum = choice, Counters()
        if (loader := self._loader()) is not None and type(loader.num_workers) is AutomaticCount:
            loader.num_workers = AutomaticCount(choice.workers, is_final=not self.is_elastic)


def _read(pool: Pool, meter: Meter) -> Counters:
    clocks = [pool.usage(worker)[1] for worker in range(pool.size)]
    totals = map(sum, zip(*((c.cpu_s, c.blocked_s, c.answers) for c in clocks), strict=True))
    return Counters(perf_counter(), meter.starved_s, process_time(), sum(meter.batches), *totals)


def has_a_share_for_each_worker(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or dataset_state.is_stateful(dataset)

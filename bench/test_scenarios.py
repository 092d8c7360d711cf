"""The targets that are not a workload's throughput."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import psutil
import pytest
import torch
from torch.utils.data import TensorDataset, get_worker_info

import shmloader
from bench import loaders, measure
from bench.compare import OURS, STOCK, Compare, sides
from bench.workloads import WORKLOADS


def job_of(name: str, batches: int) -> loaders.Job:
    workload = next(workload for workload in WORKLOADS if workload.name == name)
    dataset = workload.dataset()
    return loaders.Job(dataset, workload.index_batches(dataset, batches), workload.collate_fn)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_epoch_of_four_small_batches(compare: Compare, persistent: bool) -> None:
    def epoch_ms(cls: type) -> float:
        dataset = TensorDataset(torch.zeros(32, 16), torch.zeros(32))
        loader, times = cls(dataset, 8, num_workers=2, persistent_workers=persistent), []
        for _ in range(21):
            began = time.perf_counter()
            assert len(list(loader)) == 4
            times.append(time.perf_counter() - began)
        return statistics.median(times) * 1000

    what = f"Epoch of four small batches{', persistent' * persistent}; stock"
    compare(what, "ms", 0.2 if persistent else 1, *sides(epoch_ms, OURS, STOCK))


def test_sixteen_workers(compare: Compare) -> None:
    job = job_of("tokens", 6000)

    def ms(workers: int) -> float:
        return measure.time_loader(lambda: loaders.like_torch(OURS, job, num_workers=workers)).ms

    compare("A batch of tokens with 16 workers; with 2", "ms", 1.25, *sides(ms, 16, 2))


def test_ten_times_the_tensors_kept(compare: Compare) -> None:
    job = job_of("tokens", 21_000)

    def ms(count: int) -> float:
        batches = iter(loaders.like_torch(OURS, job))
        next(batches)
        began = time.perf_counter()
        kept = list(itertools.islice(batches, count))
        return (time.perf_counter() - began) * 1000 / len(kept)

    compare("A batch with 60,000 tensors kept; with 6,000", "ms", 1.25, *sides(ms, 20_000, 2000))


def test_ten_times_the_batches(compare: Compare) -> None:
    job = job_of("varying-size", 5000)

    def pss(count: int) -> float:
        shorter, peaks = loaders.Job(job.dataset, job.index_batches[:count], None), measure.Peaks()
        measure.isolated(
            lambda: measure.time_loader(lambda: loaders.like_torch(OURS, shorter)), peaks
        )
        return peaks.pss_mib

    compare("Peak PSS over 5,000 batches; over 500", "MiB", 1.1, *sides(pss, 5000, 500), rounds=1)


def test_waiting_takes_no_cpu(compare: Compare) -> None:
    def cpu_ms(cls: type) -> float:
        batches = iter(cls(Sleepy([0, 0, 2]), None, num_workers=2))
        next(batches), next(batches)
        pids = [psutil.Process().pid, *(worker.pid for worker in batches._workers)]
        clocks = [~pid << 3 | 2 for pid in pids]  # Linux's CPU clock of each process.
        before = sum(map(time.clock_gettime, clocks))
        next(batches)
        return (sum(map(time.clock_gettime, clocks)) - before) * 1000

    compare(
        "CPU of all processes in a 2 s wait; the wait",
        "ms",
        0.005,
        lambda: cpu_ms(OURS),
        lambda: 2000,
        rounds=1,
    )


class Sleepy(list[float]):
    def __getitem__(self, index: Any) -> Any:
        time.sleep(super().__getitem__(index))
        return index


class OneSlowWorker:
    def __len__(self) -> int:
        return 200

    def __getitem__(self, index: int) -> int:
        time.sleep(0.05 if get_worker_info().id == 0 else 0.005)
        return index


def test_one_of_four_workers_is_ten_times_slower(compare: Compare) -> None:
    def ms(cls: Any) -> float:
        began = time.perf_counter()
        assert list(cls(OneSlowWorker(), None, num_workers=4)) == list(range(200))
        return (time.perf_counter() - began) * 1000 / 200

    seeded = functools.partial(OURS, batch_seed=0)
    compare(
        "A batch with one slow worker of four, batch_seed; stock",
        "ms",
        1 / 1.8,
        *sides(ms, seeded, STOCK),
    )


class Paths:
    """Reads a share of the paths, and gives the private memory that its worker has gained."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths

    def __getitem__(self, part: int) -> float:
        count = len(self.paths)
        for position in range(part, count, 4):
            self.paths[position * 2_654_435_761 % count]  # A shuffle that needs no memory.
        return psutil.Process().memory_full_info().uss / 2**20


def five_million_paths() -> list[str]:
    return [f"/data/train/n{number % 1000:08}/image_{number:08}.jpg" for number in range(5_000_000)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_shared_list_memory(compare: Compare, method: str) -> None:
    def private_mib(paths: Sequence[str]) -> float:
        options = {"sampler": range(4), "num_workers": 4, "multiprocessing_context": method}
        return sum(OURS(Paths(paths), None, **options))

    def added_mib(container: Any) -> float:
        baseline = private_mib(container(["a"] * 1000))
        return max(private_mib(container(five_million_paths())) - baseline, 0)

    what = f"Workers' memory added by a SharedList, {method}; by a list"
    compare(what, "MiB", 0.05, *sides(added_mib, shmloader.SharedList, list), rounds=1)


def test_shared_list_reads(compare: Compare) -> None:
    def microseconds() -> float:
        paths = shmloader.SharedList(five_million_paths())
        order = torch.randperm(len(paths))[:1_000_000].tolist()
        began = time.perf_counter()
        for index in order:
            paths[index]
        return time.perf_counter() - began

    compare("A random SharedList read; the target", "us", 1.25, microseconds, lambda: 1, rounds=1)

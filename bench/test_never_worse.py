"""Cases in which shmloader could be slower or larger than stock.

A test fails if every round misses its limit.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

from bench import measure
from bench.compare import OURS, STOCK, Compare, sides
from bench.workloads import WORKLOADS, Cycled

LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "two channels": lambda x: (x[..., 0], x[..., 1]),
    "every channel": lambda x: x.unbind(-1),
    "two of three channels": lambda x: x[..., :2],
    "every other pixel": lambda x: x[:, ::2, ::2],
    "channels first": lambda x: x.permute(0, 3, 1, 2),
    "overlapping crops": lambda x: (x[:, :200, :200], x[:, 24:, 24:]),
    "overlapping channels": lambda x: (x[..., :2], x[..., 1:]),
    "48 columns": lambda x: x.view(-1, 48).unbind(1),
    "an array, channels first": lambda x: x.numpy().transpose(0, 3, 1, 2),
    "an array, channels reversed": lambda x: x.numpy()[..., ::-1],
}


def ms_a_batch(loader: Any, skipped: int = 6) -> float:
    times = [time.perf_counter() for _ in loader]
    assert len(times) == len(loader)
    return (times[-1] - times[skipped]) * 1000 / (len(times) - 1 - skipped)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_collate_that_returns_views(compare: Compare, layout: str) -> None:
    images = Cycled(list(torch.randint(256, (256, 224, 224, 3), dtype=torch.uint8)))

    def ms(cls: Any) -> float:
        def collate(samples: list[torch.Tensor]) -> Any:
            return LAYOUTS[layout](default_collate(samples))

        return ms_a_batch(
            cls(images, 64, sampler=range(64 * 80), num_workers=2, collate_fn=collate)
        )

    assert compare(f"A batch of images as views, {layout}; stock", "ms", 1, *sides(ms, OURS, STOCK))


class Tasks:
    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make

    def __len__(self) -> int:
        return 200

    def __iter__(self) -> Any:
        return (self.make() for _ in range(len(self)))


class Ends:
    def __getitem__(self, indices: Any) -> Any:
        return indices[0], indices[-1]


_NUMBERS = list(range(100_000))
_PAIRS = [(number, number) for number in range(30_000)]
TASKS: dict[str, Callable[[], Any]] = {
    "a list of 100,000 indices": lambda: _NUMBERS,
    "a list of 30,000 pairs": lambda: _PAIRS,
    "a tensor of a million indices": lambda: torch.arange(1_000_000),
    "an array of a million indices": lambda: np.arange(1_000_000),
}


@pytest.mark.parametrize("task", TASKS)
def test_large_tasks(compare: Compare, task: str) -> None:
    def ms(cls: Any) -> float:
        return ms_a_batch(
            cls(Ends(), None, sampler=Tasks(TASKS[task]), num_workers=2, collate_fn=len)
        )

    assert compare(f"A task of {task}; stock", "ms", 1, *sides(ms, OURS, STOCK))


def first_batch_ms(cls: Any, workers: int, method: str) -> float:
    dataset = TensorDataset(torch.zeros(4096, 128), torch.zeros(4096))
    began = time.perf_counter()
    batches = iter(cls(dataset, 32, num_workers=workers, multiprocessing_context=method))
    assert len(next(batches)[0]) == 32
    return (time.perf_counter() - began) * 1000


@pytest.mark.parametrize(
    ("method", "workers", "most"), [("fork", 2, 1), ("forkserver", 4, 1.05), ("spawn", 4, 1.05)]
)
def test_the_first_batch(compare: Compare, method: str, workers: int, most: float) -> None:
    def ms(cls: Any) -> float:
        return first_batch_ms(cls, workers, method)

    what = f"First batch of {workers} workers, {method}; stock"
    assert compare(what, "ms", most, *sides(ms, OURS, STOCK))


def test_a_later_epoch_under_forkserver(compare: Compare) -> None:
    def ms(cls: Any) -> float:
        multiprocessing.set_forkserver_preload(["torch", "shmloader"])
        return [first_batch_ms(cls, 2, "forkserver") for _ in range(2)][1]

    what = "First batch of 2 workers, forkserver that has imported torch; stock"
    assert compare(what, "ms", 1.05, *sides(ms, OURS, STOCK))


def test_starting_workers_with_many_open_files(compare: Compare, tmp_path: Path) -> None:
    def ms(cls: Any) -> float:
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        with contextlib.ExitStack() as files:
            for path in paths:
                files.enter_context(open(path, "rb"))
            return first_batch_ms(cls, 2, "fork")

    for path in (paths := [tmp_path / str(number) for number in range(1000)]):
        path.touch()
    what = "First batch of 2 workers, fork, with 1,000 open files; stock"
    assert compare(what, "ms", 1.5, *sides(ms, OURS, STOCK))


@pytest.mark.parametrize("name", ["images-f32", "jpeg"])
def test_memory_while_the_loop_is_the_bottleneck(compare: Compare, name: str) -> None:
    """That is what training should be like, and every prefetched batch is then ready."""
    workload = next(each for each in WORKLOADS if each.name == name)
    dataset = workload.dataset()

    def added_mib(cls: Any) -> float:
        def loop() -> None:
            for batch in cls(dataset, 64, sampler=range(64 * 12), num_workers=2):
                measure.touch(batch)
                time.sleep(0.2)

        measure.isolated(loop, peaks := measure.Peaks())
        return peaks.added_mib

    what = f"Memory added by {name} with a 200 ms step; stock"
    assert compare(what, "MiB", 1.25, *sides(added_mib, OURS, STOCK))


def test_starting_workers_while_a_gibibyte_is_kept(compare: Compare) -> None:
    def ms(cls: Any) -> float:
        rows = Cycled([torch.ones(1 << 16)])
        kept = list(cls(rows, 32, sampler=range(4096), num_workers=2))
        assert sum(float(batch[:, ::1024].sum()) for batch in kept) == 4096 * 64
        began = time.perf_counter()
        batches = iter(cls(range(4), num_workers=2))
        elapsed = time.perf_counter() - began
        assert len(list(batches)) == 4
        return elapsed * 1000

    assert compare(
        "iter() of another loader with 1 GiB kept; stock", "ms", 2, *sides(ms, OURS, STOCK)
    )


@pytest.mark.parametrize("persistent", [False, True])
def test_idle_loaders(compare: Compare, persistent: bool) -> None:
    def shared_mib(count: int) -> float:
        before, options = psutil.virtual_memory().shared, {"persistent_workers": persistent}
        rows = Cycled([torch.ones(1 << 16)])
        loaders = [
            OURS(rows, 64, sampler=range(2560), num_workers=2, **options) for _ in range(count)
        ]
        readings = []
        for _ in range(10 // count):
            for loader in loaders:
                assert sum(map(len, loader)) == 2560
            readings.append(psutil.virtual_memory().shared - before)
        return statistics.median(readings) / 2**20

    what = f"Shared memory of ten idle loaders{', persistent' * persistent}; of one"
    assert compare(what, "MiB", 1.25, *sides(shared_mib, 10, 1))

"""Cases in which a ring could be slower or larger than stock's shared files."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

from bench.compare import OURS, STOCK, Compare, sides
from bench.workloads import Cycled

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

    compare(f"A batch of images as views, {layout}; stock", "ms", 1, *sides(ms, OURS, STOCK))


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

    compare(f"A task of {task}; stock", "ms", 1, *sides(ms, OURS, STOCK))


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

    compare("iter() of another loader with 1 GiB kept; stock", "ms", 2, *sides(ms, OURS, STOCK))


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
    compare(what, "MiB", 1.25, *sides(shared_mib, 10, 1))

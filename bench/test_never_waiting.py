"""`prefetch_next_epoch`, `num_workers="auto"`, and a whole job with every option."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn
from torch.utils.data import Subset

from bench import measure, real_workloads
from bench.compare import OURS, STOCK, Compare, InTurns
from bench.report import Report
from bench.workloads import WORKLOADS
from shmloader import CachedDataset

FIXED_COUNTS = (0, 1, 2, 3, 4, 8, 16)


@pytest.fixture(scope="module")
def photos(tmp_path_factory: pytest.TempPathFactory) -> real_workloads.Files:
    folder: Path = tmp_path_factory.mktemp("photos")
    return real_workloads.photos(folder)


def sleeping(seconds: float) -> Callable[[Any], None]:
    """Imitates a step on a GPU."""
    return lambda _: time.sleep(seconds) if seconds else None


def epoch(loader: Any, step: Callable[[Any], None]) -> tuple[float, float]:
    """The seconds outside the step, and in all."""
    began, stepping, count = time.perf_counter(), 0.0, 0
    for batch in loader:
        step_began = time.perf_counter()
        step(batch)
        stepping, count = stepping + time.perf_counter() - step_began, count + 1
    assert count == len(loader)
    seconds = time.perf_counter() - began
    return seconds - stepping, seconds


def test_short_epochs(photos: Any, compare: Compare) -> None:
    def wait_ms(cls: Any, **options: Any) -> float:
        loader = cls(Subset(photos, range(512)), 64, True, num_workers=2, **options)
        waits = [epoch(loader, sleeping(0.15))[0] for _ in range(4)]
        return 1000 * statistics.mean(waits[1:])

    ours = functools.partial(wait_ms, OURS, persistent_workers=True, prefetch_next_epoch=True)
    stock = functools.partial(wait_ms, STOCK, persistent_workers=True)
    what = "The wait in an epoch of short-epochs, with prefetch_next_epoch; stock, persistent"
    compare(what, "ms", 0.05, ours, stock)


@pytest.mark.parametrize("name", ["tokens", "photos", "remote", "model-bound"])
def test_auto(name: str, photos: Any, compare: Compare, report: Report) -> None:
    dataset, size, step_s = {
        "tokens": (next(each for each in WORKLOADS if each.name == "tokens").dataset(), 32, 0),
        "photos": (photos, 64, 0),
        "remote": (Subset(real_workloads.Sleeping(), range(2048)), 32, 0),
        "model-bound": (photos, 16, 0.04),
    }[name]
    order = range(4096) if name == "tokens" else range(len(dataset))

    def seconds(workers: Any, most_batches: int | None = None) -> float:
        """An epoch after the first."""
        indices = [*itertools.islice(order, most_batches and most_batches * size)]
        loader = OURS(dataset, size, sampler=indices, num_workers=workers)
        epoch(loader, sleeping(step_s))
        times: list[float] = []
        while sum(times) < measure.LEAST_WINDOW_S:
            times.append(epoch(loader, sleeping(step_s))[1])
        return statistics.mean(times)

    # A whole epoch of remote on one worker would take 20 s, and 16 batches tell as much.
    trial = functools.partial(seconds, most_batches=16 if name == "remote" else None)
    best = min(FIXED_COUNTS, key=lambda count: measure.isolated(functools.partial(trial, count)))
    what = f'An epoch of {name} with num_workers="auto"; the best fixed count'
    report.row(("Workload", "The best fixed count"), name, str(best))
    compare(what, "s", 1.1, *(functools.partial(seconds, count) for count in ("auto", best)))


def training() -> Callable[[Any], None]:
    torch.set_num_threads(1)
    layers = nn.Conv2d(3, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1] % 32).backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("name", ["a small CNN", "a 60 ms sleep"])
def test_a_whole_job(name: str, photos: Any, in_turns: InTurns, report: Report) -> None:
    def with_options() -> Any:
        decoded = real_workloads.Files(photos.paths, photos.read, None)
        cached = CachedDataset(decoded, 4 << 30, photos.transform)
        head_start = {"persistent_workers": True, "prefetch_next_epoch": True}
        return OURS(cached, 64, True, num_workers="auto", device="cpu", **head_start)

    loaders = {
        "stock": lambda: STOCK(photos, 64, True, num_workers=2),
        "the import alone": lambda: OURS(photos, 64, True, num_workers=2),
        "the options and the cache": with_options,
    }

    def job(make: Callable[[], Any]) -> tuple[float, float, float]:
        step, loader = training() if "CNN" in name else sleeping(0.06), make()
        waits, seconds = zip(*(epoch(loader, step) for _ in range(4)), strict=True)
        return sum(seconds), sum(waits) / sum(seconds), sum(waits[1:]) / sum(seconds[1:])

    sides = {loader: functools.partial(job, make) for loader, make in loaders.items()}
    for loader, results in in_turns(sides).items():
        seconds, share, later = map(statistics.median, zip(*results, strict=True))
        spread = f"{min(results)[0]:.2f} to {max(results)[0]:.2f}"
        cells = f"{seconds:.2f}", spread, f"{share:.0%}", f"{later:.0%}"
        header = (
            "Step and loader",
            "Four epochs, s",
            "Spread",
            "Waiting",
            "After the first",
        )
        report.row(header, f"{name}: {loader}", *cells)

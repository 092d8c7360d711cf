"""Takes the verdict's advice on a job for each cause, and measures what it was worth."""

from __future__ import annotations

import functools
import re
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate, get_worker_info

import shmloader
from bench import measure, real_workloads
from bench.compare import OURS, Compare, InTurns
from bench.report import Report
from bench.test_never_waiting import epoch, photos, sleeping  # noqa: F401
from bench.workloads import WORKLOADS
from shmloader._stats import Meter
from support import accelerator
from support.datasets import Computed

CACHE = "CachedDataset"


@dataclass
class Job:
    dataset: Any
    step_s: float
    cause: str  # What the verdict should say.
    options: dict[str, Any] = field(default_factory=dict)
    random_part: Any = None  # It is applied to each of the dataset's samples.


def spin(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def slow_collate(samples: Any) -> Any:
    spin(0.02)
    return default_collate(samples)


def decoded_clip(index: int) -> torch.Tensor:
    spin(0.004)
    return torch.full((16_000,), float(index))


def with_noise(clip: torch.Tensor) -> torch.Tensor:
    return clip + torch.rand_like(clip)


def on_a_slow_disk(index: int) -> int:
    info = get_worker_info()
    time.sleep(0.004 if info and info.id == 1 else 0.0005)
    return index


def tokens() -> Any:
    return next(each for each in WORKLOADS if each.name == "tokens").dataset()


def on_the_test_accelerator(_: Any) -> Job:
    """The device itself is imitated on a core, so the loop gets one thread, as under torchrun."""
    accelerator.load()
    torch.set_num_threads(1)
    image, options = torch.rand(3, 224, 224), {"batch_size": 32, "device": "slow"}
    return Job(Computed(32 * 150, lambda _: image), 0.015, "Pinning", options)


def two_workers(batch_size: int, **options: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "num_workers": 2, **options}


JOBS: dict[str, Callable[[Any], Job]] = {
    "a slow model": lambda files: Job(Subset(files, range(512)), 0.06, "The loop", two_workers(8)),
    "spawned workers": lambda files: Job(
        Subset(files, range(512)),
        0.04,
        "Workers start slowly",
        two_workers(16, multiprocessing_context="spawn"),
    ),
    "short epochs": lambda files: Job(
        Subset(files, range(256)), 0.15, "The loop pauses", two_workers(64, persistent_workers=True)
    ),
    "remote": lambda _: Job(
        Subset(real_workloads.Sleeping(), range(1024)), 0.01, "storage", two_workers(32)
    ),
    "photos, not augmented": lambda files: Job(
        real_workloads.Files(files.paths, lambda path: np.array(files.read(path)), None),
        0.01,
        "the cores are full",
        two_workers(32),
    ),
    "clips with random noise": lambda _: Job(
        Computed(512, decoded_clip), 0.005, "cache the fixed part", two_workers(16), with_noise
    ),
    "photos, no workers": lambda files: Job(files, 0.04, "cores are free", {"batch_size": 32}),
    "one slow worker": lambda _: Job(
        Computed(1600, on_a_slow_disk), 0.001, "straggler", {"batch_size": 8, "num_workers": 4}
    ),
    "a few slow samples": lambda _: Job(
        Computed(800, lambda index: time.sleep(0.3 * (index % 164 == 60)) or index),
        0.01,
        "A few samples",
        two_workers(4),
    ),
    "a slow collate": lambda _: Job(
        range(800), 0.02, "Collate", {"batch_size": 8, "collate_fn": slow_collate}
    ),
    "large batches to a device": on_the_test_accelerator,
    "tokens": lambda _: Job(tokens(), 0, "costs less", two_workers(32)),
}


def run(job: Job, setting: str = "") -> tuple[float, str]:
    """The seconds of an epoch after the first, and the verdict on it."""
    dataset, options = job.dataset, job.options
    if setting == CACHE:
        dataset = shmloader.CachedDataset(dataset, 1 << 31, job.random_part)
    else:
        options = options | eval(f"dict({setting})")
        if job.random_part:
            dataset = Computed(len(dataset), lambda index: job.random_part(job.dataset[index]))
    loader, times = OURS(dataset, **options), []
    epoch(loader, sleeping(job.step_s))
    while sum(times) < measure.LEAST_WINDOW_S:
        times.append(epoch(loader, sleeping(job.step_s))[1])
    return statistics.mean(times), loader.stats().verdict


@pytest.mark.parametrize("name", JOBS)
def test_advice(
    name: str, request: pytest.FixtureRequest, in_turns: InTurns, report: Report
) -> None:
    files = request.getfixturevalue("photos")

    def trial(setting: str = "") -> tuple[float, str]:
        seconds, verdict = run(job := JOBS[name](files), setting)
        assert setting or job.cause in verdict, verdict
        return seconds, verdict

    header = "Job", "Advice", "Bound", "Measured", "Spread", "A tenth faster, within the bound"
    _, verdict = measure.isolated(trial)
    if found := re.search(r"Use `(.*?)`\.(?: .*? at most ([\d.]+)x)?", verdict):
        setting, bound = found[1], float(found[2] or "inf")
    elif "cache the fixed part" in verdict:
        setting, bound = CACHE, float("inf")
    else:
        assert verdict.startswith("The loop is the bottleneck")
        return report.row(header, name, "The loop is the bottleneck", "", "", "", "")
    before, after = in_turns({"before": trial, "after": functools.partial(trial, setting)}).values()
    gains = [slow / fast for (slow, _), (fast, _) in zip(before, after, strict=True)]
    gain = statistics.median(gains)
    spread = f"{min(gains):.2f} to {max(gains):.2f}"
    outcome = "met" if 1.1 <= gain <= 1.05 * bound else "MISSED"
    shown = f"{bound:g}" if bound < float("inf") else "none given"
    report.row(header, name, f"`{setting}`", shown, f"{gain:.2f}", spread, outcome)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_cost_of_the_trace(workers: int, compare: Compare) -> None:
    """It is too small for whole runs to show, so the recording is timed alone."""

    def batch_us() -> float:
        dataset = tokens()
        indices = [index % len(dataset) for index in range(32 * 20_000)]
        make = functools.partial(OURS, dataset, 32, sampler=indices, num_workers=workers)
        return 1000 * measure.time_loader(make).ms

    def recording_us() -> float:
        recent: deque[Any] = Meter().recent
        began = time.perf_counter()
        for index in range(count := 5_000_000):
            recent.append((0, index, 0, began, began, began, (began, began, began)))
        return 1e6 * (time.perf_counter() - began) / count

    what = f"Recording a batch for the trace; a batch of tokens, {workers} workers"
    compare(what, "us", 0.02, recording_us, batch_us)

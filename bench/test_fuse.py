"""`fuse` against torchvision, v2 on tensors and albumentations: alone, and in a loader."""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image

from bench import measure, real_workloads
from bench.compare import OURS, STOCK
from bench.report import Report
from shmloader import CachedDataset, fuse

torchvision = pytest.importorskip("torchvision")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks the internet for news.

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
JITTER = 0.4, 0.4, 0.4, 0.1


@dataclass(frozen=True)
class Job:
    edits: Callable[[Any], list[Any]]  # From `transforms` or `transforms.v2`.
    albumentations: Callable[[Any], list[Any]]
    target_alone: float
    target_in_loader: float
    target_with_cache: float | None = None
    shape: tuple[int, ...] | None = None  # Of arrays in memory, in place of JPEG files.

    @property
    def statistics(self) -> tuple[tuple[float, ...], ...]:
        return (MEAN[:1], STD[:1]) if self.shape and len(self.shape) == 2 else (MEAN, STD)

    def original(self) -> Any:
        return v1.Compose([*self.edits(v1), v1.ToTensor(), v1.Normalize(*self.statistics)])

    def on_tensors(self) -> Any:
        to_floats = v2.ToDtype(torch.float32, scale=True)
        return v2.Compose([*self.edits(v2), to_floats, v2.Normalize(*self.statistics)])

    def on_arrays(self) -> Callable[[Any], Any]:
        api = pytest.importorskip("albumentations")
        pytest.importorskip("cv2").setNumThreads(1)
        steps = [*self.albumentations(api), api.Normalize(*self.statistics), api.ToTensorV2()]
        pipeline = api.Compose(steps)
        return lambda pixels: pipeline(image=pixels)["image"]

    def dataset(self, folder: Path, transform: Any) -> Any:
        if self.shape:
            return Arrays(self.shape, transform)
        return torchvision.datasets.ImageFolder(folder, transform)


JOBS = {
    "imagenet-train": Job(
        lambda api: [api.RandomResizedCrop(224), api.RandomHorizontalFlip()],
        lambda api: [api.RandomResizedCrop((224, 224)), api.HorizontalFlip()],
        target_alone=3,
        target_in_loader=1.8,
        target_with_cache=6,
    ),
    "imagenet-val": Job(
        lambda api: [api.Resize(256), api.CenterCrop(224)],
        lambda api: [api.SmallestMaxSize(256), api.CenterCrop(224, 224)],
        target_alone=3.5,
        target_in_loader=1.8,
    ),
    "imagenet-jitter": Job(
        lambda api: [*JOBS["imagenet-train"].edits(api), api.ColorJitter(*JITTER)],
        lambda api: [*JOBS["imagenet-train"].albumentations(api), api.ColorJitter(*JITTER, p=1)],
        target_alone=3,
        target_in_loader=2.2,
    ),
    "cifar": Job(
        lambda api: [api.RandomCrop(32, padding=4), api.RandomHorizontalFlip()],
        lambda api: [api.Pad(4), api.RandomCrop(32, 32), api.HorizontalFlip()],
        target_alone=3,
        target_in_loader=3,
        shape=(32, 32, 3),
    ),
    "mnist": Job(
        lambda api: [], lambda api: [], target_alone=6, target_in_loader=3.5, shape=(28, 28)
    ),
}


class Arrays(torch.utils.data.Dataset[Any]):
    """Makes a PIL image of each, as torchvision's CIFAR10 and MNIST do."""

    def __init__(self, shape: tuple[int, ...], transform: Any) -> None:
        self.pixels = np.random.default_rng(0).integers(256, size=(8192, *shape), dtype=np.uint8)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.pixels[index])), index % 10


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("photos")
    (root / "class").mkdir()
    real_workloads.photos(root / "class")
    return root


def microseconds(run: Callable[[], int]) -> float:
    """For each sample, of which `run` returns the count. The first run is not timed."""
    run()
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < measure.LEAST_WINDOW_S:
        count += run()
    return seconds * 1e6 / count


def transforming(transform: Any, images: list[Any]) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return microseconds(lambda: sum(transform(image) is not None for image in images))


def loading(make: Callable[[], Any]) -> float:
    loader = make()
    return microseconds(lambda: sum(len(batch[1]) for batch in loader if measure.touch(batch) >= 0))


@pytest.fixture
def in_turns(benchmark: Any, pytestconfig: pytest.Config) -> Callable[..., dict[str, list[float]]]:
    def run(sides: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in sides}

        def one_round() -> None:
            for name, side in sides.items():
                times[name].append(measure.isolated(side))

        benchmark.pedantic(one_round, rounds=pytestconfig.getoption("rounds"))
        return times

    return run


def report_gain(
    report: Report, what: str, ours: list[float], theirs: list[float], target: float
) -> None:
    gains = [their / our for our, their in zip(ours, theirs, strict=True)]
    our, their = statistics.median(ours), statistics.median(theirs)
    report.row(
        ("fuse, and what it is compared with", "Ours, us", "That", "Gain", "Spread", "Target"),
        *(what, f"{our:.1f}", f"{their:.1f}", f"{their / our:.2f}"),
        f"{min(gains):.2f} to {max(gains):.2f}",
        f"{target:g} {'met' if their / our >= target else 'MISSED'}",
    )


@pytest.mark.parametrize("name", JOBS)
def test_transforms_alone(name: str, folder: Path, in_turns: Any, report: Report) -> None:
    """Each gets decoded images in the form that it works on."""
    job = JOBS[name]
    source = job.dataset(folder, lambda image: image)
    images = [source[index][0] for index in range(32)]
    runs = {
        "ours": (fuse(job.original()), images),
        "torchvision": (job.original(), images),
        "v2 on tensors": (job.on_tensors(), list(map(v2.PILToTensor(), images))),
        "albumentations": (job.on_arrays(), list(map(np.array, images))),
    }
    checksums = []
    for side in ("ours", "torchvision"):
        torch.manual_seed(0)
        checksums.append(measure.checksum([runs[side][0](image)] for image in images))
    assert checksums[0] == checksums[1]

    times = in_turns({side: functools.partial(transforming, *run) for side, run in runs.items()})
    ours = times.pop("ours")
    for side, theirs in times.items():
        target = job.target_alone if side == "torchvision" else 1
        report_gain(report, f"{name}, transforms alone; {side}", ours, theirs, target)


@pytest.mark.parametrize("name", JOBS)
def test_in_a_loader(name: str, folder: Path, in_turns: Any, report: Report) -> None:
    job = JOBS[name]
    plain, fused = job.dataset(folder, job.original()), job.dataset(folder, fuse(job.original()))

    def loader(cls: Any, dataset: Any, workers: int) -> Any:
        torch.manual_seed(0)
        size = 128 if job.shape else 64
        return cls(dataset, size, True, num_workers=workers, persistent_workers=workers > 0)

    def checksum(cls: Any, dataset: Any) -> int:
        return measure.isolated(lambda: measure.checksum(loader(cls, dataset, cores)))

    def timer(cls: Any, dataset: Any, workers: int) -> Callable[[], float]:
        return functools.partial(loading, functools.partial(loader, cls, dataset, workers))

    cores = min(8, len(os.sched_getaffinity(0)))
    best = min((0, cores, cores + 1), key=lambda n: measure.isolated(timer(STOCK, plain, n)))
    ours = {"fused": (fused, job.target_in_loader)}
    if job.target_with_cache:
        ours["fused and cached"] = CachedDataset(fused, 4 << 30), job.target_with_cache
    assert {checksum(OURS, dataset) for dataset, _ in ours.values()} == {checksum(STOCK, plain)}

    sides = {side: timer(OURS, dataset, cores) for side, (dataset, _) in ours.items()}
    times = in_turns({**sides, "stock": timer(STOCK, plain, best)})
    for side, (_, target) in ours.items():
        what = f"{name}, {side}; stock with {best} workers"
        report_gain(report, what, times[side], times["stock"], target)

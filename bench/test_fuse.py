"""`fuse` against torchvision, v2 on tensors and albumentations: alone, and with no workers."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from bench import measure, real_workloads
from bench.compare import OURS, STOCK, InTurns
from bench.report import Report
from shmloader import fuse

torchvision = pytest.importorskip("torchvision")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks the internet for news.

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
JITTER = 0.4, 0.4, 0.4, 0.1
TITLE = "fuse, and what it is compared with, us a sample"


@dataclass(frozen=True)
class Job:
    edits: Callable[[Any], list[Any]]  # From `transforms` or `transforms.v2`.
    albumentations: Callable[[Any], list[Any]]
    target_alone: float
    target_in_loader: float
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
            return real_workloads.Arrays(self.shape, transform)
        return torchvision.datasets.ImageFolder(folder, transform)


JOBS = {
    "imagenet-train": Job(
        lambda api: [api.RandomResizedCrop(224), api.RandomHorizontalFlip()],
        lambda api: [api.RandomResizedCrop((224, 224)), api.HorizontalFlip()],
        target_alone=3,
        target_in_loader=1.8,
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


@pytest.mark.parametrize("name", JOBS)
def test_transforms_alone(name: str, folder: Path, in_turns: InTurns, report: Report) -> None:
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
        report.gain(TITLE, f"{name}, transforms alone; {side}", ours, theirs, target)


@pytest.mark.parametrize("name", JOBS)
def test_with_no_workers(name: str, folder: Path, in_turns: InTurns, report: Report) -> None:
    """Workers fuse unasked, so only a loader without them needs the call."""
    job = JOBS[name]
    plain, fused = job.dataset(folder, job.original()), job.dataset(folder, fuse(job.original()))

    def loader(cls: Any, dataset: Any) -> Any:
        torch.manual_seed(0)
        if job.shape:
            return cls(dataset, 128, shuffle=True)
        return cls(dataset, 64, sampler=range(256))

    ours, stock = functools.partial(loader, OURS, fused), functools.partial(loader, STOCK, plain)
    assert measure.isolated(lambda: measure.checksum(ours())) == measure.isolated(
        lambda: measure.checksum(stock())
    )

    times = in_turns({"ours": lambda: loading(ours), "stock": lambda: loading(stock)})
    what = f"{name}, no workers; stock with none"
    report.gain(TITLE, what, times["ours"], times["stock"], job.target_in_loader)

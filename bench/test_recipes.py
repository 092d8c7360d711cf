"""Image recipes with only the import changed, against stock's best setting."""

from __future__ import annotations

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler, Subset

pytest.importorskip("torchvision")
pytest.importorskip("timm")

from torchvision import transforms

from bench import loaders, measure
from bench.compare import OURS, STOCK, Compare, InTurns, sides
from bench.real_workloads import Arrays
from bench.recipes import MEAN, RECIPES, STD, DecodingAlone, Recipe, write_files
from bench.report import Report

CORES = min(8, len(os.sched_getaffinity(0)))
LEAST_SAMPLES = 48  # In a window, because the cost of a sample depends on its random draws.
STEP_S = 0.04
WARM_UP_S = 0.8

MakeLoader = Callable[[], Any]


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("recipes")
    write_files(root)
    return root


def endless(cls: Any, dataset: Any, batch_size: int, workers: int, **options: Any) -> MakeLoader:
    """A shuffled loader whose epoch outlasts any measurement."""
    sampler = RandomSampler(dataset, num_samples=1 << 30)
    options.update(sampler=sampler, num_workers=workers, persistent_workers=workers > 0)
    return functools.partial(cls, dataset, batch_size, **options)


def of_recipe(recipe: Recipe, cls: Any, dataset: Any, workers: int, **options: Any) -> MakeLoader:
    return endless(cls, dataset, recipe.batch_size, workers, collate_fn=recipe.collate, **options)


def microseconds(make: MakeLoader) -> float:
    """For each sample, once the workers have run for a while. The whole job counts their start."""
    torch.seed()  # Or every round, being a fork, would repeat the same draws.
    loader = make()
    batches = iter(loader)

    def take_one_from_each_worker() -> int:
        taken = itertools.islice(batches, max(1, loader.num_workers))
        return len([measure.touch(batch) for batch in taken]) * loader.batch_size

    warm_at = time.perf_counter() + WARM_UP_S
    while take_one_from_each_worker() and loader.num_workers and time.perf_counter() < warm_at:
        pass
    began, seconds, count = time.perf_counter(), 0.0, 0
    while seconds < measure.LEAST_WINDOW_S or count < LEAST_SAMPLES:
        count += take_one_from_each_worker()
        seconds = time.perf_counter() - began
    return seconds * 1e6 / count


def stocks_best_workers(recipe: Recipe, dataset: Any) -> int:
    def cost(workers: int) -> float:
        return measure.isolated(lambda: microseconds(of_recipe(recipe, STOCK, dataset, workers)))

    return min((0, CORES, CORES + 1), key=cost)


def checksum(make: MakeLoader) -> int:
    """Of each worker's first four batches."""

    def run() -> int:
        torch.manual_seed(0)
        loader = make()
        return measure.checksum(itertools.islice(loader, 4 * loader.num_workers))

    return measure.isolated(run)


def filled(cache: Any) -> Any:
    measure.isolated(lambda: sum(1 for _ in OURS(cache, 32, num_workers=CORES)))
    return cache


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name: str, folder: Path, in_turns: InTurns, report: Report) -> None:
    recipe = RECIPES[name]
    dataset = recipe.dataset(folder)
    ours = of_recipe(
        recipe, OURS, filled(recipe.cached(folder)) if recipe.cached else dataset, CORES
    )
    assert checksum(ours) == checksum(of_recipe(recipe, STOCK, dataset, CORES))

    best = stocks_best_workers(recipe, dataset)
    stock = functools.partial(of_recipe, recipe, STOCK, workers=best)
    makers = {
        "ours": ours,
        "stock": stock(dataset),
        "Stock with our malloc": stock(dataset, worker_init_fn=loaders.keep_freed_memory),
    }
    if recipe.albumentations:
        api = pytest.importorskip("albumentations")
        pytest.importorskip("cv2").setNumThreads(1)
        makers["albumentations"] = stock(recipe.albumentations(folder, api))
    if not recipe.cached:
        makers["Decoding alone"] = endless(
            OURS, DecodingAlone(dataset), 16, CORES, collate_fn=lambda indices: [np.array(indices)]
        )

    times = in_turns({side: functools.partial(microseconds, make) for side, make in makers.items()})
    beside = {"Stock's best workers": str(best)}
    for side in ("Stock with our malloc", "albumentations", "Decoding alone"):
        beside[side] = f"{statistics.median(times[side]):.0f}" if side in times else ""
    title = "Recipe, the loader alone, us a sample"
    report.gain(title, name, times["ours"], times["stock"], recipe.target, beside)


def test_a_whole_job(folder: Path, in_turns: InTurns, report: Report) -> None:
    """Both loaders get the arguments that are best for stock. Starting the workers is timed."""
    recipe = RECIPES["imagenet-train"]
    dataset = Subset(recipe.dataset(folder), range(512))
    workers = stocks_best_workers(recipe, dataset)

    def seconds(cls: Any) -> float:
        began, count = time.perf_counter(), 0
        loader = cls(dataset, 64, True, num_workers=workers, persistent_workers=workers > 0)
        for _ in range(2):
            for batch in loader:
                measure.touch(batch)
                time.sleep(STEP_S)
                count += len(batch[1])
        assert count == 2 * len(dataset)
        return time.perf_counter() - began

    times = in_turns({"ours": lambda: seconds(OURS), "stock": lambda: seconds(STOCK)})
    what = f"imagenet-train, 2 epochs of 8 batches; a sleep of {STEP_S * 1000:g} ms as the GPU step"
    beside = {"Workers": str(workers)}
    report.gain("Image job, seconds", what, times["ours"], times["stock"], 1, beside)


def cifar_transform() -> Any:
    edits = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
    return transforms.Compose([*edits, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


# These run on 32x32 images, beside which a cost for each call shows most.
UNHELPED = {
    "built-for-each-sample": lambda image: cifar_transform()(image),
    "nothing-to-fuse": transforms.Compose([np.array, torch.from_numpy, torch.Tensor.float]),
}


@pytest.mark.parametrize("name", UNHELPED)
def test_never_slower_with_a_compose(name: str, compare: Compare) -> None:
    dataset = Arrays((32, 32, 3), UNHELPED[name])
    ours, stock = (endless(cls, dataset, 128, CORES) for cls in (OURS, STOCK))
    assert checksum(ours) == checksum(stock)
    what = f"A sample through a Compose, {name}; stock"
    assert compare(what, "us", 1, *sides(microseconds, ours, stock))


def test_never_slower_in_a_short_epoch(compare: Compare) -> None:
    dataset = Subset(Arrays((32, 32, 3), cifar_transform()), range(32))
    ours, stock = (functools.partial(cls, dataset, 8, num_workers=2) for cls in (OURS, STOCK))
    assert checksum(ours) == checksum(stock)

    def ms(make: MakeLoader) -> float:
        began, epochs, loader = time.perf_counter(), 0, make()
        while (seconds := time.perf_counter() - began) < measure.LEAST_WINDOW_S:
            assert sum(1 for _ in loader) == 4
            epochs += 1
        return seconds * 1000 / epochs

    what = "An epoch of four small batches, with new workers; stock"
    assert compare(what, "ms", 1, *sides(ms, ours, stock))

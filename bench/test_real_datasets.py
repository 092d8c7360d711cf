"""`fetch_concurrency` against the peers' threads, and `CachedDataset` against loading again."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from bench import measure, real_workloads
from bench.compare import OURS, STOCK, Compare
from bench.race import Race
from bench.report import Report
from bench.workloads import Workload
from shmloader import CachedDataset


def grain(dataset: Any, count: int, size: int, threads: int) -> Iterable[Any]:
    import grain

    samples = grain.MapDataset.range(count).map(dataset.__getitem__)
    return samples.to_iter_dataset(grain.ReadOptions(threads, 4 * threads)).batch(size)


def torchdata(dataset: Any, count: int, size: int, threads: int) -> Iterable[Any]:
    from torchdata import nodes

    samples = nodes.ParallelMapper(
        nodes.IterableWrapper(range(count)), dataset.__getitem__, threads, max_concurrent=None
    )
    return nodes.Loader(nodes.Mapper(nodes.Batcher(samples, size), default_collate))


def spdl(dataset: Any, count: int, size: int, threads: int) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    samples = PipelineBuilder().add_source(range(count))
    samples = samples.pipe(dataset.__getitem__, concurrency=threads, output_order="input")
    pipeline = samples.aggregate(size).pipe(default_collate).add_sink(8).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


def with_workers(cls: Any, dataset: Any, count: int, size: int, threads: int) -> Iterable[Any]:
    options = {"fetch_concurrency": threads // 2} if threads else {}
    return cls(dataset, size, sampler=range(count), num_workers=2, **options)


PEERS = {"Grain": grain, "torchdata": torchdata, "SPDL": spdl}
THREADS = (32, 64, 128, 256)  # In all.


@pytest.fixture
def server() -> Iterator[int]:
    with real_workloads.http_server() as port:
        yield port


@pytest.mark.parametrize(
    ("name", "size", "target"),
    [("remote", 32, 25), ("remote, batches of 4", 4, 15), ("remote, HTTP", 32, 1)],
)
def test_remote(
    name: str, size: int, target: float, race: Race, report: Report, request: pytest.FixtureRequest
) -> None:
    is_http = "HTTP" in name
    dataset = (
        real_workloads.OverHttp(request.getfixturevalue("server"))
        if is_http
        else real_workloads.Sleeping()
    )

    def prepare(make: Any, threads: int, count: int) -> Callable[[], Iterable[Any]]:
        return functools.partial(make, dataset, count * size, size, threads)

    def at_its_best(make: Any) -> tuple[str, measure.Prepare]:
        def ms(threads: int) -> float:
            run = prepare(make, threads, 2048 // size + measure.SKIPPED)
            began = time.perf_counter()
            measure.isolated(lambda: sum(1 for _ in run()))
            return time.perf_counter() - began

        best = min(THREADS, key=ms)
        return f"{best} threads", functools.partial(prepare, make, best)

    threaded = {"shmloader": functools.partial(with_workers, OURS)}
    threaded |= PEERS if request.config.getoption("peers") else {}
    settings = {loader: at_its_best(make) for loader, make in threaded.items()}
    makers = {loader: make for loader, (_, make) in settings.items()}
    makers["stock"] = functools.partial(prepare, functools.partial(with_workers, STOCK), 0)
    workload = Workload(name, lambda _: dataset, [size], 12, target, over_peers=1)
    # What was read ahead before the window must be a small part of it.
    rows = race(workload, makers, {loader: 6144 // size for loader in threaded})
    for loader, (setting, _) in settings.items():
        rows[loader].setting = setting
    report.remote[workload] = rows


@pytest.mark.parametrize(("name", "size", "target"), [("photos", 64, 1.8), ("volumes", 4, 10)])
def test_later_epochs_with_a_cache(
    name: str, size: int, target: float, compare: Compare, report: Report, tmp_path: Path
) -> None:
    files = getattr(real_workloads, name)(tmp_path)
    cached = CachedDataset(
        real_workloads.Files(files.paths, files.read, None), 4 << 30, files.transform
    )

    def epoch(cls: Any, dataset: Any) -> Any:
        torch.manual_seed(0)
        return cls(dataset, size, shuffle=True, num_workers=2)

    def ms(cls: Any, dataset: Any) -> float:
        """Whole epochs, with the start of their workers."""
        began, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < measure.LEAST_WINDOW_S:
            count += len([measure.touch(batch) for batch in epoch(cls, dataset)])
        return seconds * 1000 / count

    want = measure.checksum(epoch(STOCK, files))
    for _ in range(2):  # The first fills the cache.
        loader = epoch(OURS, cached)
        assert measure.checksum(loader) == want
    sides = functools.partial(ms, OURS, cached), functools.partial(ms, STOCK, files)
    compare(f"A batch of {name} from the cache; stock without it", "ms", 1 / target, *sides)
    payload = np.asarray(files.read(files.paths[0])).nbytes * len(files)
    held = loader.stats().cache.bytes
    report.scenario(f"The cache of {name}; its payload", held / 2**20, payload / 2**20, "MiB", 1.1)

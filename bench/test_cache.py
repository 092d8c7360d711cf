"""What a `CachedDataset` costs to fill, read and open, in memory and in a directory.

The temporary folder should be on a local disk. MONAI's row needs the integrations environment.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from bench import measure, real_workloads
from bench.compare import OURS, STOCK, Compare
from bench.report import Report
from shmloader import CachedDataset

BATCH_SIZES = {"photos": 64, "volumes": 4}
ROOM = 8 << 30
FIGURES = "Cache", "Figure"


@pytest.fixture(scope="module", params=BATCH_SIZES)
def name(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="module")
def files(name: str, tmp_path_factory: pytest.TempPathFactory) -> real_workloads.Files:
    return getattr(real_workloads, name)(tmp_path_factory.mktemp(name))


def cache_of(files: real_workloads.Files, **options: Any) -> CachedDataset:
    loaded = real_workloads.Files(files.paths, files.read, None)
    return CachedDataset(loaded, ROOM, files.transform, **options)


def loader_for(cls: Any, dataset: Any, name: str) -> Any:
    torch.manual_seed(0)
    return cls(dataset, BATCH_SIZES[name], shuffle=True, num_workers=2)


def epoch_ms(cls: Any, make: Any, name: str) -> float:
    """One epoch, with the making of its dataset and the start of its workers."""
    began = time.perf_counter()
    for batch in loader_for(cls, dataset := make(), name):
        measure.touch(batch)
    seconds = time.perf_counter() - began
    del dataset  # Giving a cache's memory back is no part of an epoch.
    return seconds * 1000


@pytest.mark.parametrize("place", ["memory", "a file"])
def test_the_epoch_that_fills_it(
    place: str, name: str, files: Any, compare: Compare, tmp_path: Path
) -> None:
    make = functools.partial(cache_of, files, directory=tmp_path if place == "a file" else None)
    want = measure.checksum(loader_for(STOCK, files, name))
    assert measure.checksum(loader_for(OURS, make(), name)) == want
    sides = [functools.partial(epoch_ms, OURS, each, name) for each in (make, lambda: files)]
    compare(f"The epoch of {name} that fills {place}; an uncached one", "ms", 1.15, *sides)


@pytest.mark.parametrize("whose", ["new", "persistent"])
def test_a_hit_from_a_warm_file(
    whose: str, name: str, files: Any, compare: Compare, tmp_path: Path
) -> None:
    """A hit alone, with no transform: as a new worker has it, and as a persistent one does."""
    loaded = real_workloads.Files(files.paths, files.read, None)
    caches = [CachedDataset(loaded, ROOM, directory=each) for each in (tmp_path, None)]
    for cached in caches:
        list(OURS(cached, 4, num_workers=2, collate_fn=len))

    def us(cached: CachedDataset) -> float:
        is_first = whose == "new"
        order = np.random.default_rng(0).permutation(len(cached)).tolist()

        def one_pass() -> float:
            cached[order[0]]
            began = time.perf_counter()
            for index in order[1:]:
                cached[index]
            return time.perf_counter() - began

        seconds = []
        if not is_first:
            one_pass()
        while sum(seconds) < measure.LEAST_WINDOW_S:
            seconds.append(measure.isolated(one_pass) if is_first else one_pass())
        return sum(seconds) / len(seconds) / (len(order) - 1) * 1e6

    sides = [functools.partial(us, cached) for cached in caches]
    compare(f"A hit of {name} in a {whose} worker, from a file; from memory", "us", 1.25, *sides)


def kept_volumes(name: str, files: Any, folder: Path) -> Any:
    if name != "volumes":
        pytest.skip("its target is for volumes")
    make = functools.partial(cache_of, files, directory=folder, version="1")
    want = measure.checksum(loader_for(STOCK, files, name))
    for hits in (0, len(files)):
        assert measure.checksum(loader := loader_for(OURS, make(), name)) == want
        assert loader.stats().cache.hits == hits
    return functools.partial(epoch_ms, OURS, make, name)


def test_a_second_run(name: str, files: Any, compare: Compare, tmp_path: Path) -> None:
    ours = kept_volumes(name, files, tmp_path)
    stock = functools.partial(epoch_ms, STOCK, lambda: files, name)
    compare("The first epoch of a second run of volumes; stock's", "ms", 1 / 8, ours, stock)


def test_a_second_run_beside_monai(name: str, files: Any, compare: Compare, tmp_path: Path) -> None:
    monai = pytest.importorskip("monai")

    class Read(monai.transforms.Transform):
        def __call__(self, item: Any) -> Any:
            return files.read(files.paths[item]), item

    class Crop(monai.transforms.Transform, monai.transforms.RandomizableTrait):
        def __call__(self, item: Any) -> Any:
            return files.transform((np.asarray(item[0]), int(item[1])))

    def make() -> Any:
        steps = monai.transforms.Compose([Read(), Crop()], map_items=False)
        return monai.data.PersistentDataset(range(len(files)), steps, tmp_path / "monai")

    ours = kept_volumes(name, files, tmp_path / "ours")
    want = measure.checksum(loader_for(STOCK, files, name))
    assert [measure.checksum(loader_for(STOCK, make(), name)) for _ in range(2)] == [want] * 2
    assert len(list((tmp_path / "monai").iterdir())) == len(files)
    theirs = functools.partial(epoch_ms, STOCK, make, name)
    compare("That epoch; with MONAI's PersistentDataset", "ms", 1, ours, theirs)


class Numbers:
    """Its digest takes the same time at any length."""

    def __init__(self, length: int, sample_bytes: int) -> None:
        self.length, self.sample_bytes = length, sample_bytes

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return np.full(self.sample_bytes // 8, index)


def test_opening_ten_times_the_samples(compare: Compare, tmp_path: Path) -> None:
    def opened(length: int) -> CachedDataset:
        return CachedDataset(Numbers(length, 64), ROOM, directory=tmp_path, version="1")

    def ms(length: int) -> float:
        began, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < measure.LEAST_WINDOW_S:
            assert opened(length)[7][0] == 7
            count += 1
        return seconds * 1000 / count

    for length in (10_000, 100_000):
        list(loader := OURS(opened(length), 500, num_workers=2, collate_fn=len))
        assert loader.stats().cache.samples == length
    sides = functools.partial(ms, 100_000), functools.partial(ms, 10_000)
    # A twentieth is allowed for noise.
    compare("Opening a cache of 100,000 samples to its first hit; of 10,000", "ms", 1.05, *sides)


def run_script(source: str, folder: Path, *launcher: str, **options: Any) -> list[Any]:
    """Gives the lines of JSON that it prints."""
    (script := folder / "script.py").write_text(source)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, *launcher, script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def test_four_ranks(report: Report, tmp_path: Path) -> None:
    count, sample_bytes = 2048, 150_528
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        source = f"""
import json, os, torch, shmloader
from bench.test_cache import Numbers

torch.distributed.init_process_group("gloo")
cached = shmloader.CachedDataset(Numbers({count}, {sample_bytes}), 1e9, directory={directory!r})
sampler = torch.utils.data.DistributedSampler(cached)
loader = shmloader.DataLoader(cached, 32, sampler=sampler, num_workers=1)
for epoch in range(2):
    sampler.set_epoch(epoch)
    assert [index for batch in loader for index in batch[:, -1].tolist()] == list(sampler)
    torch.distributed.barrier()
taken = sum(file.stat().st_blocks * 512 for file in os.scandir({directory!r}))
os.write(1, (json.dumps([loader.stats().cache.hits, taken]) + "\\n").encode())
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
        torchrun = "-m torch.distributed.run --standalone --nproc-per-node=4 --local-addr=127.0.0.1"
        hits, taken = zip(*run_script(source, tmp_path, *torchrun.split()), strict=True)
    assert sum(hits) == count
    sizes = max(taken) / 2**20, count * sample_bytes / 2**20
    report.scenario(
        "A cache for four ranks, whose second epoch all hits; one copy", *sizes, "MiB", 1.1
    )


LIMIT = 512 << 20


@pytest.fixture
def cgroup() -> Iterator[Path]:
    """A new one below ours, with `LIMIT` bytes and no swap."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    ours = {line.split(":")[1]: line.split(":", 2)[2] for line in lines}
    if "memory" in ours:
        parent = f"memory{ours['memory']}"
        limits = {"limit_in_bytes": LIMIT, "memsw.limit_in_bytes": LIMIT}
    else:
        parent, limits = ours[""].lstrip("/"), {"max": LIMIT, "swap.max": 0}
    folder = Path("/sys/fs/cgroup", parent, f"shmloader-bench-{os.getpid()}")
    try:
        try:
            folder.mkdir()
            for limit, value in limits.items():
                (folder / f"memory.{limit}").write_text(str(value))
        except OSError:
            pytest.skip("needs the right to create a memory cgroup")
        yield folder
    finally:
        if folder.exists():
            folder.rmdir()


def test_four_times_the_memory(cgroup: Path, report: Report, tmp_path: Path) -> None:
    sample_bytes = 512 << 10
    count = 4 * LIMIT // sample_bytes
    source = f"""
import time, shmloader
from bench.test_cache import Numbers

dataset = Numbers({count}, {sample_bytes})
cached = shmloader.CachedDataset(dataset, 1e10, directory={str(tmp_path / "cache")!r})
loader = shmloader.DataLoader(cached, 8, shuffle=True, num_workers=2)
for epoch in range(2):
    began = time.perf_counter()
    assert sum(batch[:, -1].sum() for batch in loader) == sum(range({count}))
    print([time.perf_counter() - began, loader.stats().cache.hits])
"""
    procs = cgroup / "cgroup.procs"
    epochs = run_script(source, tmp_path, preexec_fn=lambda: procs.write_text(str(os.getpid())))
    assert [hits for _, hits in epochs] == [0, count]
    for doing, (seconds, _) in zip(("Filling", "Reading"), epochs, strict=True):
        what = f"{doing} a file of {4 * LIMIT >> 20} MiB, in a cgroup of {LIMIT >> 20} MiB"
        report.row(FIGURES, what, f"{4 * LIMIT / 2**20 / seconds:.0f} MiB/s")

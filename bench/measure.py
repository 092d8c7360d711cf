"""Times a loader and samples its resources, each run in a process of its own."""

from __future__ import annotations

import contextlib
import itertools
import math
import multiprocessing
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

_T = TypeVar("_T")

# Takes a number of batches, does what is no part of the time, and returns what makes the loader.
Prepare = Callable[[int], Callable[[], Iterable[Any]]]

SKIPPED = 8
LEAST_WINDOW_S = 0.5
_LEAST_TOUCHED_BYTES = 64 * 1024
_PAGE_BYTES = 4096
_TIMEOUT_S = 120

# A fork of a process that has used OpenMP's threads hangs when it uses them too.
_THREADS = torch.get_num_threads()
torch.set_num_threads(1)


@dataclass(frozen=True)
class Timing:
    ms: float
    cpu_ms: float
    first_batch_ms: float
    batches: int


@dataclass
class Peaks:
    pss_mib: float = 0.0
    descriptors: int = 0


def _leaves(batch: Any, found: list[Any]) -> list[Any]:
    for child in batch.values() if type(batch) is dict else batch:
        if type(child) in (dict, list, tuple):
            _leaves(child, found)
        else:
            found.append(child)
    return found


def _bytes_of(leaf: Any) -> np.ndarray:
    if isinstance(leaf, str):
        return np.frombuffer(leaf.encode(), np.uint8)
    return (leaf.numpy() if isinstance(leaf, torch.Tensor) else leaf).reshape(-1).view(np.uint8)


def touch(batch: Any) -> int:
    """Reads a byte of every page of each large leaf, which stock would otherwise never map."""
    large = [
        leaf for leaf in _leaves(batch, []) if getattr(leaf, "nbytes", 0) >= _LEAST_TOUCHED_BYTES
    ]
    return sum([int(_bytes_of(leaf)[2::_PAGE_BYTES].sum()) for leaf in large])


def checksum(batches: Iterable[Any]) -> int:
    """Of every byte. Some loaders sort a dict's keys, so the leaves may come in any order."""
    total = 0
    for batch in batches:
        leaves = sum(zlib.crc32(_bytes_of(leaf)) for leaf in _leaves(batch, []))
        total = zlib.crc32(leaves.to_bytes(8, "little"), total)
    return total


def time_loader(make: Callable[[], Iterable[Any]]) -> Timing:
    created = time.perf_counter()
    batches = iter(make())
    touch(next(batches))
    first_batch_s = time.perf_counter() - created
    for batch in itertools.islice(batches, SKIPPED - 1):
        touch(batch)
    began, began_cpu, count = time.perf_counter(), time.process_time(), 0
    for batch in batches:
        touch(batch)
        count += 1
        ended, ended_cpu = time.perf_counter(), time.process_time()  # Shutdown is not counted.
    return Timing(
        ms=(ended - began) * 1000 / count,
        cpu_ms=(ended_cpu - began_cpu) * 1000 / count,
        first_batch_ms=first_batch_s * 1000,
        batches=count + SKIPPED,
    )


class Timer:
    """Times one loader round after round, on enough batches to fill a window."""

    def __init__(self, make: Prepare, count: int) -> None:
        self._make, self._count = make, count
        self.timings: list[Timing] = []

    def run(self) -> None:
        while True:
            timing = isolated(lambda: time_loader(self._make(self._count)))
            assert timing.batches == self._count
            window_s = timing.ms * (timing.batches - SKIPPED) / 1000
            if window_s >= LEAST_WINDOW_S:
                return self.timings.append(timing)
            self._count = SKIPPED + math.ceil(1.6 * LEAST_WINDOW_S * 1000 / timing.ms)

    def checksum_and_peaks(self, count: int) -> tuple[int, Peaks]:
        peaks = Peaks()
        return isolated(lambda: checksum(self._make(count)()), peaks), peaks


def isolated(function: Callable[[], _T], peaks: Peaks | None = None) -> _T:
    """Runs `function` in a fork. Sampling `peaks` takes CPU time, so time nothing meanwhile."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run() -> None:
        torch.set_num_threads(_THREADS)
        theirs.send(function())

    process = context.Process(target=run)
    process.start()
    theirs.close()
    try:
        deadline = time.monotonic() + _TIMEOUT_S
        while not ours.poll(0.002 if peaks else _TIMEOUT_S):
            if time.monotonic() > deadline:
                raise TimeoutError("a benchmark run did not end")
            if peaks:
                _sample(peaks)
        return ours.recv()
    finally:
        process.join(30)
        process.kill()
        ours.close()


def _sample(peaks: Peaks) -> None:
    """This process counts too, because it has a share of the pages that the others inherited."""
    pss = descriptors = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            pss += process.memory_full_info().pss
            descriptors = max(descriptors, process.num_fds())
    peaks.pss_mib = max(peaks.pss_mib, pss / 2**20)
    peaks.descriptors = max(peaks.descriptors, descriptors)

"""Times a loader and samples its resources, each run in a process of its own."""

from __future__ import annotations

import contextlib
import itertools
import math
import multiprocessing
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

_T = TypeVar("_T")

# Takes a number of batches, does what is no part of the time, and returns what makes the loader.
Prepare = Callable[[int], Callable[[], Iterable[Any]]]

SKIPPED = 8
LEAST_WINDOW_S = 0.5
_MOST_BATCHES = 100_000  # More than any loader gives in a window.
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
    window_s: float


@dataclass
class Peaks:
    pss_mib: float = 0.0
    added_mib: float = 0.0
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
    # `.numpy()` would change the tensor's storage, which a training step does not.
    array = np.from_dlpack(leaf) if isinstance(leaf, torch.Tensor) else leaf
    return array.reshape(-1).view(np.uint8)


def size_of(batch: Any) -> int:
    return sum(_bytes_of(leaf).nbytes for leaf in _leaves(batch, []))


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


def time_loader(
    make: Callable[[], Iterable[Any]], window_s: float = math.inf, least_batches: int = 0
) -> Timing:
    """Times the loader to its end, or until it has filled the window and given enough batches."""
    created = time.perf_counter()
    batches = iter(loader := make())
    touch(next(batches))
    first_batch_s = time.perf_counter() - created
    # Workers finish their batches at about the same time, so each must give equally many.
    workers = getattr(loader, "num_workers", 0) or 1
    stride = workers * math.ceil(SKIPPED / workers)
    for batch in itertools.islice(batches, stride - 1):
        touch(batch)
    began, began_cpu, count = time.perf_counter(), time.process_time(), 0
    for batch in batches:
        touch(batch)
        count += 1
        ended, ended_cpu = time.perf_counter(), time.process_time()  # Shutdown is not counted.
        if ended - began >= window_s and count >= least_batches and count % stride == 0:
            break
    return Timing(
        ms=(ended - began) * 1000 / count,
        cpu_ms=(ended_cpu - began_cpu) * 1000 / count,
        first_batch_ms=first_batch_s * 1000,
        window_s=ended - began,
    )


def timing_of(prepare: Prepare, least_batches: int) -> Timing:
    timing = isolated(lambda: time_loader(prepare(_MOST_BATCHES), LEAST_WINDOW_S, least_batches))
    assert timing.window_s >= LEAST_WINDOW_S, "the loader ended early"
    return timing


def checksum_and_peaks(prepare: Prepare, count: int, sampled: bool) -> tuple[int, Peaks | None]:
    peaks = Peaks() if sampled else None
    return isolated(lambda: checksum(prepare(count)()), peaks), peaks


def copying_ms(size: int, threads: int) -> float:
    """The floor of a batch: the time in which so many threads copy its bytes out of main memory.

    Each writes into one small buffer that stays in its cache, which no loader can do.
    """
    source = np.ones((256, 1 << 20), np.uint8)

    def bytes_a_second(rows: np.ndarray) -> float:
        began, count, target = time.perf_counter(), 0, np.empty_like(rows[0])
        while (seconds := time.perf_counter() - began) < LEAST_WINDOW_S:
            np.copyto(target, rows[(count := count + 1) % len(rows)])
        return count * target.nbytes / seconds

    with ThreadPoolExecutor(threads) as pool:
        return 1000 * size / sum(pool.map(bytes_a_second, np.array_split(source, threads)))


def isolated(function: Callable[[], _T], peaks: Peaks | None = None) -> _T:
    """Runs `function` in a fork. Sampling `peaks` takes CPU time, so time nothing meanwhile."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run() -> None:
        torch.set_num_threads(_THREADS)
        theirs.send(function())

    idle_mib = _usage()[1] if peaks else 0.0
    process = context.Process(target=run)
    process.start()
    theirs.close()
    try:
        deadline = time.monotonic() + _TIMEOUT_S
        while not ours.poll(0.002 if peaks else _TIMEOUT_S):
            if time.monotonic() > deadline:
                raise TimeoutError("a benchmark run did not end")
            if peaks:
                _sample(peaks, idle_mib)
        return ours.recv()
    finally:
        process.join(30)
        process.kill()
        ours.close()


def _sample(peaks: Peaks, idle_mib: float) -> None:
    pss_mib, memory_mib, descriptors = _usage()
    peaks.pss_mib = max(peaks.pss_mib, pss_mib)
    peaks.added_mib = max(peaks.added_mib, memory_mib - idle_mib)
    peaks.descriptors = max(peaks.descriptors, descriptors)


def _usage() -> tuple[float, float, int]:
    """Of this process and its descendants: PSS, memory, and the most descriptors that one has.

    PSS misses shared files that nobody has mapped, as stock's batches are while they wait. So the
    second figure takes shared memory from the machine's own count.
    """
    pss_kib, memory_kib, descriptors = 0, psutil.virtual_memory().shared // 1024, 0
    for pid in _family(os.getpid()):
        with contextlib.suppress(OSError, KeyError):
            text = Path(f"/proc/{pid}/smaps_rollup").read_text()
            kib = {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", text)}
            pss_kib, memory_kib = pss_kib + kib["Pss"], memory_kib + kib["Pss_Anon"]
            descriptors = max(descriptors, len(os.listdir(f"/proc/{pid}/fd")))
    return pss_kib / 1024, memory_kib / 1024, descriptors


def _family(pid: int) -> list[int]:
    """The baseline's server is a child too, but has a session of its own."""
    family = [pid]
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(child.pid) == os.getsid(pid):
                family.append(child.pid)
    return family

"""`python -m shmloader doctor`: what this machine allows, and whether the pool works on it."""

from __future__ import annotations

import math
import multiprocessing
import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import TensorDataset

import shmloader
from shmloader._base import AVAILABLE, HANDOFF, cgroups, fields, native
from shmloader._loader import DataLoader

_MOST_WORKERS = 16


def doctor() -> int:
    """Prints the report and returns the exit code."""
    for name, read in _facts():
        try:
            value = read()
        except Exception as error:
            value = f"unknown ({error})"
        print(f"{name:<18} {value}", flush=True)
    try:
        _self_test()
    except Exception as error:
        print(f"{'self-test':<18} FAILED: {type(error).__name__}: {error}")
        return 1
    print(f"{'self-test':<18} passed")
    return 0


def _facts() -> Iterator[tuple[str, Callable[[], object]]]:
    yield "shmloader", lambda: shmloader.__version__
    yield "Python", lambda: f"{platform.python_version()} on {platform.platform()}"
    yield "torch", lambda: torch.__version__
    yield "NumPy", lambda: np.__version__
    yield "transport", native.transport if AVAILABLE else lambda: "torch's own workers"
    if AVAILABLE:
        yield "hand-off", lambda: HANDOFF
    yield "start method", multiprocessing.get_start_method
    if sys.platform != "win32":
        yield "descriptors", lambda: _limit("NOFILE", "ulimit -n", str)
        yield "address space", lambda: _limit("AS", "ulimit -v", fields.size)
        yield "file size", lambda: _limit("FSIZE", "ulimit -f", fields.size)
    if sys.platform == "linux":
        yield "/dev/shm", _shm
        yield "mappings", lambda: Path("/proc/sys/vm/max_map_count").read_text().strip()
        yield "cgroup memory", lambda: _shown(cgroups.memory_limit(), fields.size)
        yield "cgroup CPUs", lambda: _shown(cgroups.cpu_quota(), "{:g}".format)
    yield "free memory", lambda: fields.size(psutil.virtual_memory().available)
    yield "usable CPUs", _usable_cpus
    yield "suggested workers", _suggested_workers


def _shown(limit: Any, show: Callable[[Any], str]) -> str:
    return show(limit) if limit else "no limit"


def _suggested_workers() -> str:
    return f"num_workers={min(_usable_cpus(), _MOST_WORKERS)}, shared among this machine's ranks"


def _limit(name: str, setting: str, show: Callable[[int], str]) -> str:
    import resource

    soft, _ = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    return f"{'no limit' if soft == resource.RLIM_INFINITY else show(soft)} ({setting})"


def _shm() -> str:
    usage = shutil.disk_usage("/dev/shm")
    need = "not needed" if native.transport() == "memfd" else "holds the rings"
    return f"{fields.size(usage.free)} free of {fields.size(usage.total)} ({need})"


def _usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(count, math.ceil(cgroups.cpu_quota() or count))


def _self_test() -> None:
    """Keeps every other batch while the ring turns over, and then compares them."""
    rows = torch.arange(256 * 8192, dtype=torch.int32).view(256, -1)
    workers = min(_usable_cpus(), 2)
    with DataLoader(TensorDataset(rows), batch_size=4, num_workers=workers, timeout=60) as loader:
        kept = [batch for number, (batch,) in enumerate(loader) if number % 2]
    if not torch.equal(torch.stack(kept), rows.view(-1, 4, 8192)[1::2]):
        raise RuntimeError("the batches differ from the dataset")

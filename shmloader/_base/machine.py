"""This process's share of the machine, which other ranks of the job may use too."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import time

import torch

from . import cgroups

# As torchrun, Open MPI, MPICH and Slurm set them. Slurm's looks like "4(x2),3".
_RANKS_HERE = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def world_size() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_distributed else 1


def local_ranks() -> int:
    for name in _RANKS_HERE:
        if found := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(found.group())
    # Lightning and mp.spawn do not say. They start at most one rank for each device.
    ranks = world_size()
    return min(ranks, torch.accelerator.device_count() or ranks) if ranks > 1 else 1


def cores() -> float:
    """A launcher may have bound each rank to its share, so the ranks divide the launcher's."""
    own = shared = os.cpu_count() or 1
    if sys.platform == "linux":
        own = shared = len(allowed := os.sched_getaffinity(0))
        with contextlib.suppress(OSError):
            shared = len(allowed | os.sched_getaffinity(os.getppid()))
    return min(own, min(shared, cgroups.cpu_quota() or math.inf) / local_ranks())


def spare_memory() -> int:
    """The bytes that this rank may still take. Negative once less than a twentieth is free."""
    import psutil  # It takes as long to import as the rest of the package.

    host = psutil.virtual_memory()
    rooms = [(host.available, host.total), *cgroups.memory_room()]
    return int(min(free - total // 20 for free, total in rooms)) // local_ranks()


def cpu_times() -> tuple[float, float]:
    """This process's seconds on a core, and this thread's in the queue for one, if Linux tells."""
    queued_ns = 0
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", 0) as file:
        queued_ns = int(file.read(64).split()[1])
    return time.process_time(), queued_ns / 1e9

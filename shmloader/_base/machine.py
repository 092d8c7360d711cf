"""This process's share of the machine, which other ranks of the job may use too.

psutil is imported only where it is needed: that takes as long as the rest of the package.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Mapping

import torch

from . import cgroups, torch_private
from .extension import native

# As torchrun, Open MPI, MPICH and Slurm set them. Slurm's looks like "4(x2),3".
_RANKS_HERE = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
# Lightning, and scripts that start their ranks themselves, set only these.
_OWN_RANK = ("LOCAL_RANK", "RANK")


def world_size() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_distributed else 1


def local_ranks() -> int:
    """How many ranks of the job run on this machine."""
    stated, ranks = _ranks_stated_in(os.environ), world_size()
    if stated > 1:
        return stated
    # One task of Slurm's may start several ranks.
    if torch_private.is_spawned_rank() and (siblings := _count_siblings()):
        return min(siblings, ranks) if ranks > 1 else siblings
    if stated or ranks == 1:
        return 1
    # Lightning does not say. It starts at most one rank for each device.
    return min(ranks, torch.accelerator.device_count() or ranks)


def _ranks_stated_in(environment: Mapping[str, str]) -> int:
    for name in _RANKS_HERE:
        if found := re.match(r"[1-9]\d*", environment.get(name, "")):
            return int(found.group())
    return 0


def _count_siblings() -> int:
    """The parent's children that were started as we were. Zero if the system does not tell."""
    import psutil

    count = 0
    with contextlib.suppress(psutil.Error, OSError):
        # Under spawn, the earlier arguments hold each child's own descriptors.
        last_argument = psutil.Process().cmdline()[-1:]
        for child in psutil.Process(os.getppid()).children():
            with contextlib.suppress(psutil.Error):
                count += child.cmdline()[-1:] == last_argument
    return count


def _launcher_pid() -> int:
    """The nearest ancestor that was not itself started as a rank, as a wrapper script is."""
    import psutil

    pid = os.getppid() if torch_private.is_spawned_rank() else os.getpid()
    # Another user's environment is hidden, and then that is the launcher: Slurm's runs as root.
    with contextlib.suppress(psutil.Error, OSError):
        while _is_of_a_rank((process := psutil.Process(pid)).environ()) and process.ppid():
            pid = process.ppid()
    return pid


def _is_of_a_rank(environment: Mapping[str, str]) -> bool:
    return _ranks_stated_in(environment) > 1 or any(name in environment for name in _OWN_RANK)


def cores() -> float:
    """A launcher may have bound each rank to its share, so the ranks divide the launcher's."""
    own = shared = os.cpu_count() or 1
    ranks = local_ranks()
    if sys.platform == "linux":
        own = shared = len(allowed := os.sched_getaffinity(0))
        if ranks > 1:
            with contextlib.suppress(OSError):
                shared = len(allowed | os.sched_getaffinity(_launcher_pid()))
    return min(own, min(shared, cgroups.cpu_quota() or math.inf) / ranks)


def spare_memory() -> int:
    """The bytes that this rank may still take. Negative once less than a twentieth is free."""
    if sys.platform == "linux":
        native.watch_cgroups(*cgroups.memory_limits())
        # Without /proc, nothing says how much is in use.
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        rooms = native.memory_rooms() or [(installed, installed)]
    else:
        import psutil

        host = psutil.virtual_memory()
        rooms = [(host.available, host.total)]
    return min(free - total // 20 for free, total in rooms) // local_ranks()


def cpu_times() -> tuple[float, float]:
    """This process's seconds on a core, and this thread's in the queue for one, if Linux tells."""
    queued_ns = 0
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", 0) as file:
        queued_ns = int(file.read(64).split()[1])
    return time.process_time(), queued_ns / 1e9

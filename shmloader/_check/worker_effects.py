"""What a worker does to its copy of the dataset, and with its threads. It runs in the worker."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import socket
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shmloader._base import machine, object_graph

from .own_parts import all_parts, own_parts, settings_of

_WATCHED_BATCHES = 6
_MOST_ITEMS_READ = 10_000
_CACHED_FUNCTION = type(functools.cache(int))
# The classes whose objects must not be used on both sides of a fork, by their packages.
_HANDLES = {
    "h5py": ("File", "Group", "Dataset"),
    "tables": ("File",),
    "netCDF4": ("Dataset",),
    "lmdb": ("Environment", "Transaction"),
    "builtins": ("Environment", "Transaction"),  # LMDB's, in its C extension.
    "sqlite3": ("Connection", "Cursor"),
    "psycopg": ("Connection",),
    "psycopg2": ("connection",),
    "http": ("HTTPConnection",),
    "requests": ("Session",),
    "urllib3": ("PoolManager",),
    "httpx": ("Client", "AsyncClient"),
    "aiohttp": ("ClientSession",),
    "botocore": ("BaseClient",),
    "grpc": ("Channel",),
}


def open_handles(dataset: Any) -> dict[str, Any]:
    """A library that opens one for itself is trusted with it, unless it is a socket."""
    found = {
        path: part
        for path, part in all_parts(dataset).items()
        if issubclass(type(part), socket.socket) and part.fileno() >= 0
    }
    for path, part in own_parts(dataset).items():
        if (package := _handle_package(type(part))) and _is_unsafe(package, part):
            found[path] = part
    return found


def _handle_package(kind: type) -> str:
    # The __module__ of Cython's own types is no string.
    names = ((str(cls.__module__).partition(".")[0], cls.__name__) for cls in kind.__mro__)
    return next((package for package, name in names if name in _HANDLES.get(package, ())), "")


def _is_unsafe(package: str, handle: Any) -> bool:
    try:  # Each of these raises once the handle is closed.
        if package == "sqlite3":
            getattr(handle, "connection", handle).total_changes  # noqa: B018
        elif package in ("lmdb", "builtins"):
            if hasattr(handle, "flags"):  # With these, it is only a mapping of the file.
                return bool(handle.flags()["lock"] or not handle.flags()["readonly"])
            handle.id()
        return package != "h5py" or bool(handle)
    except Exception:
        return False


@dataclass
class Effects:
    """So far, in one worker."""

    filled: dict[str, str]  # From the path of what keeps growing to "cache" or "counter".
    handles: dict[str, int]  # The id of each.
    threads: int
    settings: dict[str, str]
    samples_wait: bool = False  # For storage, rather than for a core.


class EffectWatch:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._amounts = [_amounts(own_parts(dataset), dataset)]
        self._sample_count = 0
        self._effects = Effects({}, {}, 1, {})
        self._clocks = _clocks()

    def after_batch(self, sample_count: int) -> Effects:
        effects, dataset = self._effects, self._dataset
        self._sample_count += sample_count
        if len(self._amounts) == 1:  # Later, it also waits for tasks.
            seconds, cpu_s, queued_s = map(operator.sub, _clocks(), self._clocks)
            effects.samples_wait = seconds - cpu_s - queued_s > max(cpu_s, 0.002)
        if len(self._amounts) <= _WATCHED_BATCHES:
            self._amounts.append(_amounts(parts := own_parts(dataset), dataset))
            effects.filled = {
                path: "counter" if _is_number(parts[path]) else "cache"
                for path in self._amounts[-1]
                if self._keeps_growing(path, parts[path])
            }
            effects.handles = {path: id(handle) for path, handle in open_handles(dataset).items()}
            effects.settings = settings_of(dataset)
        effects.threads = _computing_threads()
        return effects

    def _keeps_growing(self, path: str, part: Any) -> bool:
        """What is set up on first use grows once. A number that outruns the samples is no count."""
        amounts = [each.get(path, 0) for each in self._amounts]
        if _is_number(part) and amounts[-1] - amounts[0] > self._sample_count:
            return False
        steps = [after - before for before, after in itertools.pairwise(amounts)]
        return min(steps) >= 0 and sum(step > 0 for step in steps) >= 2


def _clocks() -> tuple[float, ...]:
    return time.perf_counter(), *machine.cpu_times()


def _is_number(value: Any) -> bool:
    return type(value) is int


def _amounts(parts: dict[str, Any], dataset: Any) -> dict[str, float]:
    """How much each cache or counter holds."""
    amounts: dict[str, float] = {}
    for path, part in parts.items():
        with contextlib.suppress(Exception):  # A dataset with no length, or a sparse tensor.
            if type(part) is _CACHED_FUNCTION and object_graph.is_own(part.__wrapped__):
                held = part.cache_info().currsize
                amounts[path] = held if path.endswith("__getitem__") or held > 32 else 0
            elif _is_number(part):
                amounts[path] = part
            elif issubclass(type(part), (dict, list, set, deque)):
                amounts[path] = _count_data(part.values() if isinstance(part, dict) else part)
            elif type(part) in (np.ndarray, torch.Tensor) and len(part) == len(dataset):
                is_private = (
                    part.flags.owndata if type(part) is np.ndarray else not part.is_shared()
                )
                rows = part.reshape(len(part), -1)[:, :: max(part[0].reshape(-1).shape[0] // 8, 1)]
                amounts[path] = int((rows != 0).sum()) if is_private else 0
    return amounts


def _count_data(items: Any) -> int:
    """Files that a worker opens as it needs them are no cache."""
    if len(items) > _MOST_ITEMS_READ:
        return sum(map(operator.is_not, items, itertools.repeat(None)))
    kinds = Counter(type(item) for item in items if item is not None)
    return sum(count for kind, count in kinds.items() if not _is_file(kind))


def _is_file(kind: type) -> bool:
    is_image = hasattr(kind, "__array_interface__")  # PIL's can be closed too.
    return (
        kind is np.memmap
        or bool(_handle_package(kind))
        or (hasattr(kind, "close") and not is_image)
    )


def _computing_threads() -> int:
    import psutil  # It takes as long to import as the rest of the package.

    seconds = [each.user_time + each.system_time for each in psutil.Process().threads()]
    least_s = max(max(seconds) / 10, 0.03)
    return max(torch.get_num_threads(), sum(each >= least_s for each in seconds))

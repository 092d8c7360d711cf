"""The options that shmloader adds, and the checks that stock leaves to a later failure."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset


class BadOption(ValueError, AssertionError):
    """For a value that stock refuses with an AssertionError."""


class HasOptions:
    """Marks our loaders. Under `install()`, another's attributes are not our options."""


class Options(NamedTuple):
    initial_ring_bytes: int | None = None
    batch_seed: int | None = None
    batch_param_fn: Callable[[np.random.Generator], Any] | None = None
    max_worker_restarts: int = 0

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Options:
        if not isinstance(loader, HasOptions):
            return cls()
        options = cls(*(getattr(loader, name) for name in cls._fields))
        require_int("initial_ring_bytes", options.initial_ring_bytes, least=1, optional=True)
        require_int("batch_seed", options.batch_seed, least=None, optional=True)
        require_int("max_worker_restarts", options.max_worker_restarts, least=0)
        require_callable("batch_param_fn", options.batch_param_fn)
        if options.max_worker_restarts and isinstance(loader.dataset, IterableDataset):
            raise ValueError(
                "max_worker_restarts needs a map-style dataset: the batches that a dead worker "
                "had read from an IterableDataset cannot be read again"
            )
        return options


def require_int(name: str, value: Any, least: int | None, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int{' or None' * optional}, not {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def require_callable(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable or None, not {value!r}")


def check_stock_arguments(**given: Any) -> None:
    """Refuses only values with which stock fails too, later or without naming them."""
    workers, prefetch, timeout = given["num_workers"], given["prefetch_factor"], given["timeout"]
    if not isinstance(workers, bool) and workers != 0:
        require_int("num_workers", workers, least=0)
    if workers and prefetch is not True:
        require_int("prefetch_factor", prefetch, least=0, optional=True)
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    require_callable("collate_fn", given["collate_fn"])
    if workers:
        require_callable("worker_init_fn", given["worker_init_fn"])
    if not isinstance(given["generator"], (torch.Generator, type(None))):
        raise TypeError(f"generator must be a torch.Generator or None, not {given['generator']!r}")
    for name in ("sampler", "batch_sampler"):
        value = given[name]
        if value is not None and not (hasattr(value, "__iter__") or hasattr(value, "__getitem__")):
            raise TypeError(f"{name} must be iterable, not {value!r}")
    if not any(hasattr(given["dataset"], name) for name in ("__getitem__", "__getitems__")):
        raise TypeError(
            "dataset must have __getitem__ or be an IterableDataset, "
            f"and {type(given['dataset']).__name__!r} is neither"
        )

"""The options that shmloader adds, and the checks that stock leaves to a later failure."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from shmloader._base import require_callable, require_int

from .devices import require_device

NEEDS_PERSISTENCE = "prefetch_next_epoch needs persistent_workers=True"
_NEED_A_MAP = {
    "max_worker_restarts": "the batches that a dead worker had read from an IterableDataset cannot "
    "be read again",
    "fetch_concurrency": "an IterableDataset has one iterator, which gives one sample at a time",
    "max_bad_samples": "an IterableDataset's samples have no index, and its iterator usually ends "
    "when it raises",
    "prefetch_next_epoch": "starting an IterableDataset early would read samples that cannot be "
    "put back if that epoch never comes",
}


def warn_if_seeds_cannot_hold(options: Options) -> None:
    if options.fetch_concurrency and options.batch_seed is not None:
        warnings.warn(
            "With fetch_concurrency, samples that load at once share the global random generators, "
            "so batch_seed cannot make their draws repeatable. Batches stay exact only if "
            "__getitem__ draws from none: augment in collate_fn, or from a generator that you seed "
            "with the index and get_batch_info().epoch.",
            stacklevel=3,
        )


class BadOption(ValueError, AssertionError):
    """The error for a value that stock refuses with an AssertionError."""


class AutomaticCount(int):
    """What `num_workers="auto"` has chosen so far. A loader given this count is automatic too."""

    is_final: bool

    def __new__(cls, count: int, is_final: bool = False) -> AutomaticCount:
        self = super().__new__(cls, count)
        self.is_final = is_final
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain int. A pickled loader records separately that it is automatic."""
        return int, (int(self),)


def first_count(num_workers: Any) -> Any:
    is_automatic = isinstance(num_workers, str) and num_workers == "auto"
    return AutomaticCount(2) if is_automatic else num_workers


def lacks_persistence(loader: DataLoader[Any]) -> bool:
    """Whether the loader was given `prefetch_next_epoch`, but has no persistent workers."""
    is_given = isinstance(loader, HasOptions) and bool(loader.prefetch_next_epoch)
    return is_given and not loader.persistent_workers


class HasOptions:
    """Marks our loaders. Under `install()`, a stock loader's attributes are not our options."""

    fetch_concurrency: int | None
    max_bad_samples: int
    prefetch_next_epoch: bool
    device: Any = None
    # A subclass may have a `device` of its own, which is not the option.
    _has_device = False
    _may_use_side_stream = True  # Ray Train's `auto_transfer`.


class Options(NamedTuple):
    initial_ring_bytes: int | None = None
    batch_seed: int | None = None
    batch_param_fn: Callable[[np.random.Generator], Any] | None = None
    max_worker_restarts: int = 0
    fetch_concurrency: int | None = None
    max_bad_samples: int = 0
    prefetch_next_epoch: bool = False
    device: torch.device | None = None

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Options:
        """The options in effect: the loader's own, and those that `install` gives to all."""
        options = cls.own(loader)
        for supplement in supplements:
            options = supplement(loader, options)
        if lacks_persistence(loader):
            return options._replace(prefetch_next_epoch=False)
        return options

    @classmethod
    def own(cls, loader: DataLoader[Any]) -> Options:
        if not isinstance(loader, HasOptions):
            return cls()
        given = {name: getattr(loader, name) for name in cls._fields if name != "device"}
        options = cls(**given, device=loader.device if loader._has_device else None).checked()
        if reason := options.misfit(loader):
            raise ValueError(reason)
        return options

    def checked(self) -> Options:
        """Returns the options with `device` as a torch.device. Raises for a bad value."""
        device = None if self.device is None else require_device(self.device)
        require_int("initial_ring_bytes", self.initial_ring_bytes, least=1, optional=True)
        require_int("batch_seed", self.batch_seed, least=None, optional=True)
        require_int("max_worker_restarts", self.max_worker_restarts, least=0)
        require_callable("batch_param_fn", self.batch_param_fn)
        require_int("fetch_concurrency", self.fetch_concurrency, least=1, optional=True)
        require_int("max_bad_samples", self.max_bad_samples, least=0)
        if not isinstance(self.prefetch_next_epoch, (bool, np.bool_)):
            raise TypeError(f"prefetch_next_epoch must be a bool, not {self.prefetch_next_epoch!r}")
        return self._replace(device=device)

    def misfit(self, loader: DataLoader[Any]) -> str | None:
        """Returns why this loader cannot have these options, or None if it can."""
        if self.prefetch_next_epoch and not loader.num_workers:
            return (
                "prefetch_next_epoch needs num_workers > 0: without workers, nothing can load "
                "while the loop is away"
            )
        for name, reason in _NEED_A_MAP.items():
            if getattr(self, name) and isinstance(loader.dataset, IterableDataset):
                return f"{name} needs a map-style dataset: {reason}"
        return None


# Functions that take a loader and its options, and return more options. `install` adds one.
supplements: list[Callable[[DataLoader[Any], Options], Options]] = []


def check_stock_arguments(**given: Any) -> None:
    """Refuses only values with which stock fails too, later or without naming them."""
    workers, prefetch, timeout = given["num_workers"], given["prefetch_factor"], given["timeout"]
    if isinstance(workers, str):
        raise TypeError(f'num_workers must be an int or "auto", not {workers!r}')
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

"""Tells the statistics what they need to know of a loader."""

from __future__ import annotations

import contextlib
import multiprocessing
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shmloader._fetch import dataset_state
from shmloader._stats import Setup, Stats, take_snapshot

from .options import AutomaticCount, HasOptions, Options
from .resources import Resources, resources_of

__all__ = ["Stats", "setup_of", "snapshot", "stats_of"]


def setup_of(loader: DataLoader[Any], options: Options, workers: int) -> Setup:
    is_iterable = isinstance(loader.dataset, IterableDataset)
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    saves_dataset = all(map(dataset_state.is_stateful, (loader, loader.dataset)))
    context = loader.multiprocessing_context or multiprocessing
    return Setup(
        workers=workers,
        batch_size=size if isinstance(size, int) else 1,
        prefetch_factor=loader.prefetch_factor or 2,
        fetch_concurrency=options.fetch_concurrency or 0,
        is_ours=isinstance(loader, HasOptions),
        is_automatic=type(loader.num_workers) is AutomaticCount,
        is_iterable=is_iterable,
        may_load_ahead=not (is_iterable or saves_dataset),
        persists=bool(loader.persistent_workers),
        prefetches_next_epoch=bool(options.prefetch_next_epoch),
        in_order=bool(loader.in_order),
        start_method=context.get_start_method() if workers else "",
    )


def stats_of(loader: DataLoader[Any]) -> Stats:
    return snapshot(resources_of(loader))


def snapshot(owned: Resources) -> Stats:
    """It works after the loader is gone, too."""
    meter, tuner, loader, length = owned.meter, owned.tuner, owned.loader(), 0
    if loader is not None and meter.first and not meter.is_complete:
        with contextlib.suppress(TypeError, NotImplementedError):
            length = len(loader)
    if tuner and meter.setup.workers:
        meter.setup = replace(meter.setup, workers=tuner.choice.workers)
    return take_snapshot(
        meter,
        *owned.rings.usage(),
        length=length,
        dataset=None if loader is None else loader.dataset,
        auto_workers=tuner.summary() if tuner else None,
    )

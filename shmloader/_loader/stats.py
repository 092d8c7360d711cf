"""Tells the statistics what they need to know of a loader."""

from __future__ import annotations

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
    saves_dataset = all(map(dataset_state.is_stateful, (loader, loader.dataset)))
    context = loader.multiprocessing_context or multiprocessing
    return Setup(
        workers=workers,
        is_batched=loader.batch_sampler is not None,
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
    """Returns a loader's statistics. It reads only counters, so the loader may be gone."""
    meter, tuner = owned.meter, owned.tuner
    if tuner and meter.setup.workers:
        meter.setup = replace(meter.setup, workers=tuner.choice.workers)
    auto_workers = tuner.summary() if tuner else None
    return take_snapshot(meter, *owned.rings.usage(), auto_workers=auto_workers)

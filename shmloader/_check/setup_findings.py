"""The rules by which `check` finds what goes wrong between workers, and from epoch to epoch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shmloader._base import machine
from shmloader._fetch import dataset_state
from shmloader._loader import resources, sampler_chain

from .findings import Finding
from .own_parts import settings_of
from .worker_effects import Effects, open_handles

_FAR_ABOVE = 4


def in_workers(loader: DataLoader[Any], effects: list[Effects]) -> Iterator[Finding]:
    """`effects` has the last of each worker that gave a batch."""
    dataset, workers = loader.dataset, int(loader.num_workers)
    context = loader.multiprocessing_context or torch.multiprocessing
    is_forked = workers and context.get_start_method() == "fork"
    for path, handle in open_handles(dataset).items() if is_forked else ():
        if not effects or any(each.handles.get(path) == id(handle) for each in effects):
            yield Finding(
                "unsafe_handle",
                f"{path} is an open {type(handle).__name__} from before the workers were "
                "forked. They all share it, and can get each other's data, corrupt it or hang.",
                "Open it in each worker: in worker_init_fn, or when __getitem__ first needs it. "
                "If only __init__ uses it, close it there.",
            )
    if workers and loader.persistent_workers:
        yield from _unseen_changes(loader, effects)
    # There, a count is the place in the epoch.
    has_place = isinstance(dataset, IterableDataset) or dataset_state.is_stateful(dataset)
    for path, kind in (pair for each in effects for pair in each.filled.items()):
        if kind == "counter" and not has_place:
            yield Finding(
                "lost_in_workers",
                f"{path} is counted up in the workers' copies of the dataset. Your own copy never "
                "changes, and theirs are lost with them.",
                "Return the figure with each sample and add it up in the loop, or keep it in a "
                "multiprocessing.Value.",
            )
        elif kind == "cache" and not has_place and not loader.persistent_workers:
            yield Finding(
                "lost_in_workers",
                f"{path} fills up in each worker's copy of the dataset, and is lost with the "
                "workers after every epoch.",
                "For a cache, use shmloader.CachedDataset, which all workers and epochs share. "
                "Anything that the loop needs must be returned with the sample.",
            )
    threads, cores = max((each.threads for each in effects), default=1), machine.cores()
    samples_wait = threads == 1 and sum(each.samples_wait for each in effects) > len(effects) / 2
    if effects and workers * threads >= _FAR_ABOVE * max(cores, 1) and not samples_wait:
        each_has = f"with {threads} computing threads each " if threads > 1 else ""
        yield Finding(
            "too_many_threads",
            f"{workers} workers {each_has}compete for {cores:g} cores.",
            'Lower num_workers, or pass "auto".'
            if threads == 1
            else "Give each worker one thread: set OMP_NUM_THREADS=1, and call "
            "torch.set_num_threads(1) or cv2.setNumThreads(0) in worker_init_fn.",
        )


def between_epochs(loader: DataLoader[Any]) -> Iterator[Finding]:
    meter = resources.resources_of(loader).meter
    epochs_run = meter.complete_before + bool(meter.first)
    for sampler in sampler_chain(loader) if epochs_run > 1 else ():
        if isinstance(sampler, DistributedSampler) and sampler.shuffle and not sampler.epoch:
            yield Finding(
                "fixed_order",
                f"The DistributedSampler's epoch is still 0 in epoch number {epochs_run}, so every "
                "epoch has the same order.",
                "Call sampler.set_epoch(epoch) before each epoch.",
            )


def _unseen_changes(loader: DataLoader[Any], effects: list[Effects]) -> Iterator[Finding]:
    """It passes over what new workers change for themselves, as `effects` shows."""
    cure = "Turn persistent_workers off, or keep the value in a multiprocessing.Value."
    ours = settings_of(loader.dataset)
    ask = getattr(loader._iterator, "_ask_a_worker", None)
    theirs = ask(settings_of) if ask and effects else None
    if theirs is None:
        return
    for path, value in ours.items():
        is_left_alone = all(each.settings.get(path) == value for each in effects)
        if is_left_alone and theirs.get(path) != value:
            cause = f"{path} has changed since the persistent workers started. They never see that."
            yield Finding("stale_attribute", cause, cure)

"""What differs between loading a batch in a worker and loading it in the caller's process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shmloader._base import AVAILABLE, native, seeding, torch_private
from shmloader._transport import Job

from . import batch_info, collate
from .batch_info import Fields
from .numpy_collation import numpy_collate
from .spare_storages import SpareStorages


class WorkerHost:
    """Loads in a worker, whose global generators may stay as a batch leaves them."""

    is_concurrent = False

    def __init__(self, stop_flag: Sequence[int]) -> None:
        self.stop_flag = stop_flag
        self.lender = native.Lender(None)
        batch_info.in_context.set(None)
        collate.redirect_into_ring()

    def enter(self, info: Fields, seed_key: tuple[int, ...] | None) -> Any:
        """Sets a batch's info and seeds. Returns what `leave` needs after the batch."""
        if self.is_concurrent:  # A thread that the dataset starts may be another batch's.
            batch_info.in_context.set(info)
        else:
            batch_info.in_worker.info = info
        if seed_key:
            seeding.seed_batch(seed_key, devices=seed_key[-1] >= 0 and torch.cuda.is_initialized())

    def leave(self, before: Any) -> None:
        batch_info.in_worker.info = None
        if self.is_concurrent:
            batch_info.in_context.set(None)


class _NoLender:
    """Stands in for `native.Lender` on a platform without the extension."""

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        return function(argument)

    def rest(self) -> None:
        pass


class CallerHost:
    """Loads in the user's process, and restores whatever a batch's seeding changed there."""

    stop_flag: Sequence[int] = b"\0"
    has_warned_of_threads = False

    def __init__(self, job: Job, owner: int = 0) -> None:
        """`owner` is the id of the loader, whose epochs may reuse each other's memory."""
        spare = SpareStorages(owner, for_arrays=job.collate_fn is numpy_collate)
        self.lender: native.Lender = native.Lender(spare) if AVAILABLE else _NoLender()  # type: ignore[assignment]

    def warn_of_threads(self) -> None:
        if not self.has_warned_of_threads:
            self.has_warned_of_threads = seeding.warn_of_other_threads(
                "With num_workers=0, batch_seed seeds this process's global random generators "
                "for each batch",
                "use num_workers=1 or more",
            )

    def enter(self, info: Fields, seed_key: tuple[int, ...] | None) -> Any:
        states = None
        if seed_key:
            states = seeding.global_states()
            # Seeding the devices too would disturb the model's dropout.
            seeding.seed_batch(seed_key, devices=False)
        return batch_info.in_context.set(info), states

    def leave(self, before: Any) -> None:
        token, states = before
        batch_info.in_context.reset(token)
        if states:
            seeding.set_global_states(*states)


class NestedHost(CallerHost):
    """Loads inside another loader's worker, which our dataset sees as our loader's only worker."""

    def __init__(self, job: Job, seed: int) -> None:
        super().__init__(job)
        self._info = torch_private.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=job.dataset)
        outer = torch_private.swap_worker_info(self._info)
        try:
            if job.init_fn is not None:
                job.init_fn(0)
        finally:
            torch_private.swap_worker_info(outer)

    def enter(self, info: Fields, seed_key: tuple[int, ...] | None) -> Any:
        return super().enter(info, seed_key), torch_private.swap_worker_info(self._info)

    def leave(self, before: Any) -> None:
        torch_private.swap_worker_info(before[1])
        super().leave(before[0])


Host = WorkerHost | CallerHost

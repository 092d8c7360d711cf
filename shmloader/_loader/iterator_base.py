"""What both iterators share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from shmloader._base import torch_private
from shmloader._transport import Job

from .epoch_plan import EpochPlan
from .resources import resources_of
from .stats import setup_of


class LoaderIterator(torch_private.BaseIterator):
    def _job(self, init_fn: Callable[[int], None] | None) -> Job:
        loading = self._is_iterable, self._auto_collation, self._collate_fn, self._drop_last
        return Job(self._dataset, *loading, init_fn, self._num_workers, self._shared_seed)

    def _open_epoch(self, loader: DataLoader[Any], plan: EpochPlan, workers: int) -> None:
        """Comes once the seeds are drawn."""
        plan.open(loader, self._sampler_iter, int(self._base_seed), self._rank)
        owned, setup = resources_of(loader), setup_of(loader, plan.options, workers)
        self._plan = plan
        self._meter = owned.meter = owned.meter.following(plan.epoch, max(workers, 1), setup)
        self._meter.watch_caches(self._dataset)

    def _close_epoch(self) -> None:
        """The loop has had every batch."""
        self._plan.finish()
        self._meter.finish()
        self._meter.is_complete = True

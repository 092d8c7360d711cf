"""The iterator for `num_workers=0`."""

from __future__ import annotations

import contextlib
import copy
from collections import UserDict
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from . import _batch_info, _compat, _options, _passes, _seeding
from ._batch_info import BatchInfo
from ._errors import warn_of_stop_iteration
from ._fetch import Fetcher
from ._home import home_of
from ._meter import Meter
from ._protocol import Job


class InlineIterator(_compat.BaseIterator):
    _has_warned = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        if loader.timeout != 0 and not loader.num_workers:
            detail = "timeout needs num_workers > 0: without workers it must be 0"
            raise _options.BadOption(f"{_compat.stocks_refusal(loader)}. {detail}")
        super().__init__(_passes.seed_source(loader))
        self._shard_in_place()
        self._pass = _passes.open_pass(loader, self._sampler_iter, int(self._base_seed), self._rank)
        self._start = self._pass.start(0)
        self._meter = home_of(loader).meter = Meter(self._pass.epoch, lanes=1)
        job = Job(
            self._dataset, self._is_stream, self._auto_collation, self._collate_fn, self._drop_last
        )
        with self._loading(BatchInfo(self._start.epoch, 0, None, None), seed_index=-1):
            self._fetcher = Fetcher(job, self._start, job.collate_fn)
        for batch_index, indices in self._pass.replays(0):
            with contextlib.suppress(Exception):  # The loop had this error before the resume.
                self._load(batch_index, indices, self._pass.param(batch_index))

    @contextlib.contextmanager
    def _loading(self, info: BatchInfo, seed_index: int) -> Iterator[None]:
        token, key = _batch_info.in_context.set(info), self._start.seed_key
        try:
            if key is None:
                yield
                return
            if not self._has_warned:
                self._has_warned = _seeding.warn_of_other_threads()
            with _seeding.preserved_streams():
                # Seeding the devices too would disturb the model's dropout.
                _seeding.seed_batch((*key, seed_index), devices=False)
                yield
        finally:
            _batch_info.in_context.reset(token)

    def _load(self, batch_index: int, indices: Any, param: Any) -> Any:
        info = BatchInfo(
            self._start.epoch, batch_index, None if self._is_stream else indices, param
        )
        with self._loading(info, batch_index):
            return self._fetcher.fetch(indices)

    def _next_data(self) -> Any:
        asked_at = perf_counter()
        current = self._pass
        try:
            batch_index, indices = next(current.tasks)
        except StopIteration:
            current.finish()
            raise
        if self._is_stream:
            batch_index = current.next_in_stream(0)
        try:
            param = current.param(batch_index)
            loading_at = perf_counter()
            batch = self._load(batch_index, indices, param)
        except StopIteration as error:
            if self._is_stream:
                current.stream_ended(0, copy.deepcopy(self._fetcher.snapshot(finished=True)))
            else:
                warn_of_stop_iteration(self._fetcher.explain(error, indices))
            current.finish()
            raise
        except Exception:
            current.delivered(batch_index, 0, None)
            raise
        snapshot = self._fetcher.snapshot()
        self._record(asked_at, loading_at, batch_index, indices, batch)
        try:
            return self._pin(batch) if self._pin_memory else batch
        finally:
            current.delivered(batch_index, 0, snapshot and copy.deepcopy(snapshot))

    def _record(
        self, asked_at: float, loading_at: float, batch_index: int, indices: Any, batch: Any
    ) -> None:
        meter, collate_s = self._meter, self._fetcher.collate_s
        meter.count(asked_at, 0, _count_bytes(batch))
        seconds = meter.last_at - loading_at
        fetch_total, collate_total, *_ = meter.times[0]
        meter.times[0] = fetch_total + seconds - collate_s, collate_total + collate_s, 0.0, 0.0
        if seconds > meter.slow_s:
            meter.note_slow(seconds, batch_index, 0, None if self._is_stream else [indices])


class NestedIterator(InlineIterator):
    """For a persistent loader inside another loader's worker, which cannot start processes.

    To the dataset, this process is the loader's only worker.
    """

    def __init__(self, loader: DataLoader[Any], init_workers: bool = True) -> None:
        self._init_fn = loader.worker_init_fn if init_workers else None
        super().__init__(loader)
        self._pin_memory = False

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        NestedIterator.__init__(self, loader, init_workers=False)

    @contextlib.contextmanager
    def _loading(self, info: BatchInfo, seed_index: int) -> Iterator[None]:
        with _compat.as_only_worker(int(self._base_seed), self._dataset):
            init_fn, self._init_fn = self._init_fn, None
            if init_fn is not None:
                init_fn(0)
            with super()._loading(info, seed_index):
                yield


def _count_bytes(value: Any, depth: int = 4) -> int:
    """Looks only into built-in containers, so that it runs none of the user's code."""
    cls = type(value)
    if cls is torch.Tensor:
        return int(value.numel() * value.element_size()) if value.layout is torch.strided else 0
    if cls is np.ndarray:
        return int(value.nbytes)
    if isinstance(value, UserDict):
        value = vars(value).get("data")
    if not depth or not isinstance(value, (dict, list, tuple)):
        return 0
    children = dict.values(value) if isinstance(value, dict) else value
    if cls is list and value and type(value[0]) in (int, float, str):
        return 0
    return sum([_count_bytes(child, depth - 1) for child in children])

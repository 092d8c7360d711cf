"""The loaders that are compared. Each gets the same samples, index batches and collate."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from bench.workloads import Workload

WORKERS = 2


@dataclass(frozen=True)
class Job:
    dataset: Any
    index_batches: list[list[int]]
    collate_fn: Callable[[list[Any]], Any] | None

    def load(self, indices: list[int]) -> Any:
        return (self.collate_fn or default_collate)([self.dataset[index] for index in indices])


def like_torch(cls: Callable[..., Iterable[Any]], job: Job, **options: Any) -> Iterable[Any]:
    options = {"num_workers": WORKERS, **options}
    return cls(job.dataset, batch_sampler=job.index_batches, collate_fn=job.collate_fn, **options)


def torchdata(job: Job) -> Iterable[Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return like_torch(StatefulDataLoader, job, snapshot_every_n_steps=None)


def _load_as_arrays(job: Job, indices: list[int]) -> Any:
    torch.set_num_threads(1)
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, job.load(indices))


def grain(job: Job) -> Iterable[Any]:
    """It gets ndarrays, because tensors would take torch's transport."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(job.index_batches).map(
        functools.partial(_load_as_arrays, job)
    )
    options = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=2)
    return batches.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options)


def _share(job: Job, worker: int) -> Iterable[Any]:
    torch.set_num_threads(1)
    return _Share(job, worker)


@dataclass(frozen=True)
class _Share:
    job: Job
    worker: int

    def __iter__(self) -> Iterator[Any]:
        return map(self.job.load, self.job.index_batches[self.worker :: WORKERS])


def spdl(job: Job) -> Iterator[Any]:
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    sizes: list[int] = []
    largest = job.load(max(job.index_batches, key=len))
    tree_map_only(lambda leaf: hasattr(leaf, "nbytes"), lambda x: sizes.append(x.nbytes), largest)
    del largest
    sources = [
        iterate_in_subprocess(
            functools.partial(_share, job, worker),
            buffer_size=2,
            mp_context="fork",
            arena=SharedMemorySegmentPool(segment_size=sum(sizes) * 5 // 4 + (1 << 20), count=5),
        )
        for worker in range(WORKERS)
    ]
    turns = itertools.cycle([iter(source) for source in sources])
    for _ in job.index_batches:
        yield next(next(turns))


def keep_freed_memory(_: int) -> None:
    """The settings of glibc's malloc that our workers use."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def stock_with_our_malloc(job: Job) -> Iterable[Any]:
    return like_torch(torch.utils.data.DataLoader, job, worker_init_fn=keep_freed_memory)


def setting_name(loader: str, workers: int) -> str:
    return loader if workers == WORKERS else f"{loader}, num_workers={workers}"


def at_each_count(name: str, cls: Any, counts: Iterable[int]) -> dict[str, Callable[[Job], Any]]:
    return {
        setting_name(name, n): functools.partial(like_torch, cls, num_workers=n) for n in counts
    }


def counts_to_sweep(quick: bool) -> list[int]:
    """The worker counts to try, besides none and `WORKERS`."""
    cores = len(os.sched_getaffinity(0))
    if quick:
        return [min(cores, 8)]
    return [cores, *(2**power for power in range(cores.bit_length()))]


def prepare(workload: Workload, make: Callable[[Job], Any], count: int) -> Callable[[], Any]:
    dataset = workload.dataset()
    return functools.partial(
        make, Job(dataset, workload.index_batches(dataset, count), workload.collate_fn)
    )


PEERS = {"SPDL": spdl, "Grain": grain, "torchdata": torchdata}

"""Loads checksummed batches of random size while keeping some, breaking off and killing workers.

Usage: python tests/soak.py BATCHES [SEED]
"""

import random
import statistics
import sys
import warnings
import zlib

import numpy as np
import psutil
import torch

from shmloader import CachedDataset, DataLoader, WorkerDiedError
from support.datasets import Computed
from support.processes import descriptors, mappings, shared_file_bytes

NOISE = np.random.default_rng(0).integers(256, size=8 << 20, dtype=np.uint8)
EPOCH = 2000
MOST_KEPT = 64


def load(index):
    choose = random.Random(index)
    size = int(2 ** choose.uniform(0, 21 if choose.random() < 0.05 else 16))
    start = choose.randrange(len(NOISE) - size)
    data = NOISE[start : start + size]
    return index, zlib.crc32(data), data


def load_or_fail(index):
    if index % 97 == 0:
        raise OSError("a bad sample")
    return None if index % 89 == 0 else load(index)


def collate(samples):
    ((index, checksum, data),) = samples
    leaves = (data, np.stack([data]), torch.utils.data.default_collate([data]))
    return index, checksum, leaves[index % 3]


def verify(index, checksum, leaf):
    if zlib.crc32(np.asarray(leaf)) != checksum:
        sys.exit(f"Wrong bytes in batch {index}.")


def resources():
    processes = [psutil.Process(), *psutil.Process().children()]
    pss = sum(process.memory_full_info().pss for process in processes)
    return descriptors(), mappings(), pss >> 20, shared_file_bytes() >> 20


def soak(total, seed):
    choose, order, kept = random.Random(seed), [], []
    options = {"sampler": order, "num_workers": 3, "collate_fn": collate}
    loaders = [
        DataLoader(Computed(0, load), **options, persistent_workers=True, max_worker_restarts=1),
        DataLoader(Computed(0, load), **options, batch_seed=seed),
        DataLoader(Computed(0, load), **options | {"num_workers": "auto"}, device="cpu"),
        DataLoader(
            Computed(0, load),
            **options,
            persistent_workers=True,
            prefetch_next_epoch=True,
            max_worker_restarts=1,
        ),
        DataLoader(
            CachedDataset(Computed(2 * EPOCH, load_or_fail), 16 << 20),
            **options,
            fetch_concurrency=3,
            max_bad_samples=EPOCH,
            max_worker_restarts=1,
        ),
    ]
    # So that its cache is full, and it has its mappings, before anything is measured.
    order[:] = range(EPOCH)
    sum(1 for _ in loaders[-1])
    done, kills, readings = 0, 0, []
    while done < total:
        loader = choose.choice(loaders)
        # A guess at the next epoch is right if that has the same indices.
        first = done if choose.random() < 0.5 else 0
        order[:] = good = range(first, first + EPOCH)
        if loader.max_bad_samples:  # It is the one with a cache, too.
            order[:] = choose.choices(range(2 * EPOCH), k=EPOCH)
            good = [index for index in order if index % 97 and index % 89]
        try:
            batches = iter(loader)
            for wanted, batch in zip(good, batches, strict=True):
                if batch[0] != wanted:
                    sys.exit(f"Got batch {batch[0]} instead of {wanted}.")
                verify(*batch)
                done += 1
                if choose.random() < 0.05:
                    kept.append(batch)
                if len(kept) > MOST_KEPT:
                    verify(*kept.pop(choose.randrange(len(kept))))
                if choose.random() < 0.5 / EPOCH:
                    break
                if choose.random() < 0.5 / EPOCH:
                    choose.choice(batches._workers).kill()
                    kills += 1
        except WorkerDiedError:
            pass
        # Measured in one state: the persistent workers live, and the others do not.
        batches = None
        for batch in kept:
            verify(*batch)
        try:
            for each in loaders:
                if each.persistent_workers:
                    next(iter(each))
            readings.append(resources())
        except (WorkerDiedError, psutil.Error):
            pass

    quarter = len(readings) // 4
    print(f"{done} batches, {kills} kills, no wrong byte. Second quarter and last:")
    allowed = {"descriptors": 0, "mappings": 30, "PSS MiB": 60, "shared MiB": 30}
    for column, (name, slack) in enumerate(allowed.items()):
        early, late = (
            statistics.median_low(reading[column] for reading in part)
            for part in (readings[quarter : 2 * quarter], readings[-quarter:])
        )
        print(f"  {name}: {early}, {late}")
        if late > early + slack:
            sys.exit(f"{name} grew.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    soak(int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)

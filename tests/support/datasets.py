"""Datasets that spawned workers can import."""

import asyncio
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

# Enough float32s for one sample to travel in a span of its own.
LARGE = 16_384


class Computed(Dataset):
    def __init__(self, length, function):
        self.length = length
        self.function = function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class ComputedInBulk(Computed):
    def __getitems__(self, indices):
        return [self.function(index) for index in reversed(indices)][::-1]


class Later(Computed):
    async def __getitem__(self, index):
        await asyncio.sleep(0.001 * (index % 2))
        return self.function(index)


class Sharded(IterableDataset):
    """Its shards are of unequal length."""

    def __init__(self, length, function):
        self.length = length
        self.function = function

    def __iter__(self):
        info = get_worker_info()
        worker, count = (info.id, info.num_workers) if info else (0, 1)
        return (self.function(i) for i in range(self.length) if i * i // 3 % count == worker)


def identity(value):
    return value


def draws(index):
    return index, random.random(), float(np.random.rand()), torch.rand(2)


def filled(index):
    return torch.full((LARGE,), float(index))


def is_filled(batch, number, batch_size=2):
    """Whether `batch` is what a sequential loader over `filled` gives at this position."""
    want = torch.arange(number * batch_size, (number + 1) * batch_size, dtype=torch.float32)
    return bool((torch.as_tensor(batch).view(batch_size, -1) == want[:, None]).all())


class Counting(IterableDataset):
    """Knows its place, and rewinds at its end."""

    def __init__(self, length, function):
        self.length, self.function, self.place = length, function, 0

    def __iter__(self):
        info = get_worker_info()
        share = range(info.id, self.length, info.num_workers) if info else range(self.length)
        while self.place < len(share):
            self.place += 1
            yield self.function(share[self.place - 1])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]

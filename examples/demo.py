"""Keeps the batches of 12-array records under a limit of 1,024 descriptors, with both loaders."""

from __future__ import annotations

import multiprocessing
import os
import resource
import time
import warnings

import numpy as np
import torch

import shmloader

BATCHES, BATCH_SIZE = 400, 4
Record = dict[str, np.ndarray]


class Records(torch.utils.data.Dataset[Record]):
    def __len__(self) -> int:
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index: int) -> Record:
        shapes = [(128,)] * 8 + [(128, 16), (128, 64), (128, 32), (128, 32)]
        return {f"field{n}": np.full(shape, index + n) for n, shape in enumerate(shapes)}


def collate(records: list[Record]) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(np.stack([each[key] for each in records])) for key in records[0]}


def load_and_keep(name: str, loader_class: type) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    dataset, kept, times = Records(), [], []
    loader = loader_class(dataset, BATCH_SIZE, num_workers=4, collate_fn=collate, timeout=60)
    try:
        for batch in loader:
            kept.append(batch)
            times.append(time.perf_counter())
    except (RuntimeError, OSError) as error:
        outcome = f"failed after {len(kept)} of {BATCHES} batches\n    {error!r}"
    else:
        for number, batch in enumerate(kept):
            indices = range(number * BATCH_SIZE, (number + 1) * BATCH_SIZE)
            torch.testing.assert_close(batch, collate([dataset[index] for index in indices]))
        outcome = f"kept all {len(kept)} batches, and each equals its samples"
    speed = (times[-1] - times[0]) * 1000 / (len(times) - 1)
    print(f"{name}: {speed:.2f} ms a batch; {outcome}", flush=True)


def quietly(name: str, loader_class: type) -> None:
    """When stock fails, its workers print tracebacks of their own."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    load_and_keep(name, loader_class)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    stock = multiprocessing.Process(target=quietly, args=("stock", torch.utils.data.DataLoader))
    stock.start()
    stock.join()
    load_and_keep("shmloader", shmloader.DataLoader)

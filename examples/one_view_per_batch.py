"""Each sample has K views on disk. One k is drawn for each batch, and only that view is read."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

import shmloader

K = 4
SAMPLES = 24


class Views(Dataset[np.ndarray]):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> np.ndarray:
        k = shmloader.get_batch_info().param
        return np.load(self.folder / f"{index}-{k}.npy")


def collate(samples: list[np.ndarray], augment: bool) -> tuple[torch.Tensor, int]:
    views = default_collate(samples)
    if augment:
        views += 0.01 * torch.randn_like(views)
    return views, shmloader.get_batch_info().param


def main(folder: Path, augment: bool) -> None:
    for index in range(SAMPLES):
        for k in range(K):
            np.save(folder / f"{index}-{k}.npy", np.full((3, 8, 8), k, np.float32))

    loader = shmloader.DataLoader(
        Views(folder),
        batch_size=4,
        num_workers=2,
        batch_param_fn=lambda rng: int(rng.integers(K)),
        collate_fn=lambda samples: collate(samples, augment),
    )
    for views, k in loader:
        print(f"view {k}: mean {views.mean().abs():.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), augment=True)

"""Loads a folder of JPEG files with stock, then with shmloader, then with its cache too.

Give it a folder with a subfolder for each class. Without one, it writes some JPEG files itself.
It needs torchvision.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

import shmloader


def write_photos(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for number in range(count):
        blobs = Image.fromarray(rng.integers(256, size=(47, 63, 3), dtype=np.uint8))
        (label := folder / f"class-{number % 4}").mkdir(exist_ok=True)
        blobs.resize((500, 375)).save(label / f"{number}.jpg", quality=90)
    return folder


def measure(loader_class: Any, dataset: Any) -> tuple[float, int]:
    """Images a second in the second epoch, and a checksum of the third."""
    torch.manual_seed(0)
    loader = loader_class(dataset, 32, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(2):
        began = time.perf_counter()
        rate = sum(len(labels) for _, labels in loader) / (time.perf_counter() - began)
    checksum = 0
    for images, labels in loader:
        checksum = zlib.crc32(labels.numpy(), zlib.crc32(images.numpy(), checksum))
    return rate, checksum


def compare(folder: Path) -> None:
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    photos = datasets.ImageFolder(folder, transform)
    cached = shmloader.CachedDataset(photos, max_bytes=2 << 30)

    rate, stocks = measure(torch.utils.data.DataLoader, photos)
    print(f"stock: {rate:.0f} images a second")
    for name, dataset in (("shmloader", photos), ("with the cache", cached)):
        rate, checksum = measure(shmloader.DataLoader, dataset)
        verdict = "same batches" if checksum == stocks else "OTHER BATCHES"
        print(f"{name}: {rate:.0f} images a second, {verdict}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--photos", type=int, default=512, help="how many to write")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments.folder or write_photos(Path(scratch), arguments.photos))

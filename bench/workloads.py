"""The datasets and collate functions that are timed. Samples sit in memory and are cycled."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset, random_split


class Cycled(Dataset[Any]):
    def __init__(self, samples: Sequence[Any], load: Callable[[Any], Any] | None = None) -> None:
        self.samples = samples
        self.load = load

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        sample = self.samples[index % len(self.samples)]
        return sample if self.load is None else self.load(sample)


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    make: Callable[[np.random.Generator], Dataset[Any]]
    batch_sizes: Sequence[int]  # Cycled.
    batches: int  # For the checksum and the memory. A timed run goes on for as long as it needs.
    target: float  # Times stock's throughput.
    collate_fn: Callable[[list[Any]], Any] | None = None
    over_peers: float = 1.5  # The target, in times the fastest peer's throughput.

    def dataset(self) -> Dataset[Any]:
        return _dataset_of(self)

    def __reduce__(self) -> Any:
        return _with_dataset, ((*WORKLOADS, *IN_PROCESS).index(self),)

    def index_batches(self, dataset: Dataset[Any], count: int) -> list[list[int]]:
        size = len(dataset)
        batches, start = [], 0
        for number in range(min(count, 1024)):  # Further batches repeat these.
            end = start + self.batch_sizes[number % len(self.batch_sizes)]
            batches.append([index % size for index in range(start, end)])
            start = end
        return list(itertools.islice(itertools.cycle(batches), count))


@functools.lru_cache(maxsize=1)
def _dataset_of(workload: Workload) -> Dataset[Any]:
    return workload.make(np.random.default_rng(0))


def _with_dataset(position: int) -> Workload:
    """In the baseline's server, whose forks must not each make the dataset."""
    workload = (*WORKLOADS, *IN_PROCESS)[position]
    workload.dataset()
    return workload


def _images(count: int, dtype: type) -> Callable[[np.random.Generator], Cycled]:
    def make(rng: np.random.Generator) -> Cycled:
        pixels = (rng.integers(256, size=(3, 224, 224), dtype=np.uint8) for _ in range(count))
        return Cycled([(torch.tensor(image.astype(dtype)), n) for n, image in enumerate(pixels)])

    return make


def record(rng: np.random.Generator) -> dict[str, np.ndarray]:
    columns = {f"ids{number}": rng.integers(1000, size=128) for number in range(8)}
    return columns | {
        "chars": rng.integers(100, size=(128, 16)),
        "features": rng.random((128, 256)),
        "distance": rng.random((128, 128)),
        "overlap": rng.random((128, 128)),
    }


def _records(rng: np.random.Generator) -> Cycled:
    return Cycled([record(rng) for _ in range(128)])


def stack_arrays(samples: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def stack_tensors(samples: list[dict[str, np.ndarray]]) -> dict[str, torch.Tensor]:
    return {
        key: torch.tensor(
            np.stack([sample[key] for sample in samples]),
            dtype=torch.long if first.dtype.kind == "i" else torch.float32,
        )
        for key, first in samples[0].items()
    }


def _tokens(rng: np.random.Generator) -> TensorDataset:
    shapes_and_limits = (((4096, 128), 30_000), ((4096, 128), 2), ((4096,), 10))
    return TensorDataset(*(torch.tensor(rng.integers(n, size=s)) for s, n in shapes_and_limits))


def _detection(rng: np.random.Generator) -> Cycled:
    def sample(number: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        boxes = 1 + number % 5
        return torch.tensor(rng.random((3, 32, 32 + number % 8), np.float32)), {
            "boxes": torch.tensor(rng.random((boxes, 4), np.float32)),
            "labels": torch.tensor(rng.integers(80, size=boxes)),
            "image_id": torch.tensor([number]),
        }

    return Cycled([sample(number) for number in range(256)])


def _two_lists(samples: list[Any]) -> tuple[list[Any], list[Any]]:
    return [image for image, _ in samples], [target for _, target in samples]


def _jpegs(rng: np.random.Generator) -> Cycled:
    def encode() -> bytes:
        coarse = Image.fromarray(rng.integers(256, size=(47, 63, 3), dtype=np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    return Cycled([(encode(), number) for number in range(64)], _decode)


def _decode(sample: tuple[bytes, int]) -> tuple[torch.Tensor, int]:
    image = Image.open(io.BytesIO(sample[0])).resize((224, 224), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float() / 255, sample[1]


def _utterances(rng: np.random.Generator) -> Cycled:
    def sample(frames: int) -> tuple[torch.Tensor, torch.Tensor]:
        mel = torch.tensor(rng.random((frames, 80), np.float32))
        return mel, torch.tensor(rng.integers(500, size=frames // 8))

    return Cycled([sample(int(frames)) for frames in rng.integers(200, 1200, size=500)])


def _pad(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[torch.Tensor, ...]:
    columns = [list(column) for column in zip(*samples, strict=True)]
    padded = [pad_sequence(column, batch_first=True) for column in columns]
    return *padded, *(torch.tensor([len(row) for row in column]) for column in columns)


def _rows(rng: np.random.Generator) -> Cycled:
    def row() -> dict[str, Any]:
        return (
            {f"vector{number}": rng.random(8, np.float32) for number in range(16)}
            | {f"count{number}": int(rng.integers(1000)) for number in range(16)}
            | {f"price{number}": float(rng.random()) for number in range(16)}
        )

    return Cycled([row() for _ in range(1024)])


WORKLOADS = (
    Workload("images-f32", _images(256, np.float32), [64], 40, 10),
    Workload("images-u8", _images(1024, np.uint8), [64], 80, 10),
    Workload("records-torch", _records, [32], 60, 7, stack_tensors),
    Workload("records-numpy", _records, [32], 40, 15, stack_arrays),
    Workload("tokens", _tokens, [32], 500, 15),
    Workload("detection", _detection, [32], 40, 60, _two_lists),
    Workload("jpeg", _jpegs, [64], 24, 1.2, over_peers=1),
    Workload(
        "varying-size", _images(1024, np.uint8), [8 + n * 37 % 113 for n in range(113)], 120, 5
    ),
    Workload("padded", _utterances, [32], 80, 8, _pad),
    Workload("wide-rows", _rows, [64], 50, 5),
)


def _table(rng: np.random.Generator) -> TensorDataset:
    features, target = rng.random((200_000, 28), np.float32), rng.random(200_000, np.float32)
    return TensorDataset(torch.tensor(features), torch.tensor(target))


def _split_table(rng: np.random.Generator) -> Dataset[Any]:
    return random_split(_table(rng), [0.9, 0.1], torch.Generator().manual_seed(0))[0]


def digits(rng: np.random.Generator) -> TensorDataset:
    images = rng.random((60_000, 1, 28, 28), np.float32)
    return TensorDataset(torch.tensor(images), torch.tensor(rng.integers(10, size=60_000)))


def _plain_values(rng: np.random.Generator) -> Cycled:
    return Cycled([(number, float(rng.random()), f"name {number}") for number in range(4096)])


def _small_tensors(rng: np.random.Generator) -> Cycled:
    return Cycled([(torch.tensor(rng.random(16, np.float32)), n) for n in range(4096)])


# These are shuffled by the loader itself, and have no workers.
IN_PROCESS = (
    Workload("table", _table, [1024], 40, 25),
    Workload("table, split", _split_table, [1024], 40, 25),
    Workload("tokens", _tokens, [32], 200, 8),
    Workload("digits", digits, [128], 200, 5),
    Workload("images-f32", _images(1024, np.float32), [64], 20, 3),
    Workload("images-u8", _images(1024, np.uint8), [64], 40, 2.5),
    Workload("wide-rows", _rows, [64], 50, 3),
    Workload("plain-values", _plain_values, [8], 200, 0.95),
    Workload("small-tensors", _small_tensors, [64], 200, 0.95),
)

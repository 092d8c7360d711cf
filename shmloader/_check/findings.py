"""The rules by which `check` finds faults."""

from __future__ import annotations

import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shmloader._base import fields, object_graph
from shmloader._transport import reducers

from .probe import Evidence, Sample, copy_leaves, fingerprint

_LEAST_COPIED_BYTES = 8 << 20
_PAGE_BYTES = 4096
_CONTAINERS = (list, tuple, set, frozenset, dict)


@dataclass(frozen=True)
class Finding:
    kind: str
    cause: str
    cure: str

    def __str__(self) -> str:
        return f"{self.cause} {self.cure}"


def in_dataset(dataset: Any, num_workers: int) -> Iterator[Finding]:
    """What shows without loading a batch."""
    copied: dict[str, int] = {}
    for path, value in object_graph.reachable(dataset, "dataset"):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            yield on_accelerator(path, str(value.device))
        elif _holds_objects(value) and not any(path.startswith(f"{p}[") for p in copied):
            copied[path] = _object_bytes(value)
    if num_workers and (total := sum(copied.values())) >= _LEAST_COPIED_BYTES:
        yield Finding(
            "copied_list",
            f"Each worker will copy about {fields.size(total)} of Python objects as it reads "
            f"them, {fields.size(total * num_workers)} in all. "
            f"The largest part is {max(copied, key=copied.__getitem__)}.",
            "Keep the items in a shmloader.SharedList, or numbers in one NumPy array.",
        )


def _holds_objects(value: Any) -> bool:
    return issubclass(type(value), _CONTAINERS) or (
        type(value) is np.ndarray and value.dtype.hasobject
    )


def _object_bytes(value: Any, depth: int = 3) -> int:
    """An estimate of the memory whose reference counts a full read writes to."""
    if type(value) is np.ndarray and value.dtype.hasobject:
        value = value.ravel().tolist()
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return 128  # Its data lies elsewhere, and is only read.
    if type(value) is int and -5 <= value <= 256:
        return 0  # There is one of each.
    parts = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", None)
    own = min(sys.getsizeof(value), _PAGE_BYTES)
    if not parts or not depth or not isinstance(parts, _CONTAINERS):
        return own
    items = parts.values() if isinstance(parts, dict) else parts
    sampled = list(itertools.islice(items, 0, None, max(len(items) // 64, 1)))
    distinct = {id(item): item for item in sampled}.values()
    return own + sum(_object_bytes(item, depth - 1) for item in distinct) * len(items) // len(
        sampled
    )


def on_accelerator(path: str, device: str) -> Finding:
    return Finding(
        "accelerator",
        f"{path} is on the device '{device}', where workers cannot safely read or collate it.",
        reducers.ACCELERATOR_CURE,
    )


def wrong_count(count: int, promised: int, is_exact: bool = True) -> Finding:
    return Finding(
        "wrong_length",
        f"An epoch has {'' if is_exact else 'at least '}{count} batches, and len(loader) is "
        f"{promised}.",
        "Correct __len__ of the sampler or dataset. With an iterable dataset, each worker ends "
        "on a short batch of its own, so do not rely on len(loader).",
    )


def bad_samples(found: list[Any]) -> Finding:
    return Finding(
        "bad_samples",
        f"max_bad_samples left out samples. The first is at {found[0]}",
        "Repair or remove them. After an epoch, loader.stats().bad_samples lists them all.",
    )


def no_batches() -> Finding:
    return Finding(
        "empty_batch",
        "The loader gives no batch at all.",
        "Look for an empty dataset, or drop_last=True with fewer samples than batch_size.",
    )


class Review:
    """Takes batches one by one, and keeps only what it needs to compare them."""

    def __init__(self, collates_by_default: bool, num_workers: int, is_iterable: bool) -> None:
        self._collates_by_default = collates_by_default
        self._num_workers = num_workers
        self._is_iterable = is_iterable
        self._types: dict[str, tuple[str, int]] = {}
        self._streams: dict[tuple[str, bytes], set[int]] = defaultdict(set)
        self._seen: dict[int, list[dict[str, int]]] = defaultdict(list)
        self._may_shard = False

    def batch(self, number: int, batch: Any, evidence: Evidence) -> Iterator[Finding]:
        for path, device in evidence.devices.items():
            yield on_accelerator(path, device)
        for path in evidence.reused:
            yield Finding(
                "reused_buffer",
                f"sample{path} is the same in every row, because the dataset writes each sample "
                "into one buffer.",
                "Return a new object for each sample, or a .copy() or .clone() of the buffer.",
            )
        if _is_empty(batch):
            yield Finding(
                "empty_batch",
                f"Batch {number} is empty.",
                "Look for a batch sampler that yields no indices, or a collate_fn that drops "
                "every sample.",
            )
        else:
            yield from self._changed_types(number, batch)
        if self._collates_by_default:
            yield from _differences(number, copy_leaves(batch), evidence.samples)
        for stream in evidence.streams.items():
            self._streams[stream].add(evidence.worker)
        self._may_shard |= evidence.may_shard
        if self._is_iterable:
            self._seen[evidence.worker] += [
                {path: hash(fingerprint(leaf)) for path, leaf in sample.items()}
                for sample in evidence.samples
            ]

    def _changed_types(self, number: int, batch: Any) -> Iterator[Finding]:
        for path, leaf in fields.fields(batch, "batch"):
            if isinstance(leaf, torch.Tensor) or (
                isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "SU"
            ):
                now = f"{leaf.dtype} of rank {leaf.ndim}"
                then, first = self._types.setdefault(path, (now, number))
                if now != then:
                    yield Finding(
                        "changing_field",
                        f"{path} is {then} in batch {first} and {now} in batch {number}.",
                        "Give the field one dtype, and tell squeeze() its dimension.",
                    )

    def across_workers(self) -> Iterator[Finding]:
        for (path, _), workers in self._streams.items():
            if len(workers) > 1:
                yield Finding(
                    "shared_generator",
                    f"Each worker has a copy of {path}, so all draw the same random numbers.",
                    "Seed it from get_worker_info().seed in a worker_init_fn, or draw from the "
                    "global generators, which the loader seeds.",
                )
        if len(self._seen) > 1 and self._workers_repeat_each_other():
            yield Finding(
                "repeated_stream",
                f"Every worker yields the whole iterable dataset, so an epoch has each sample "
                f"{self._num_workers} times.",
                "In __iter__, yield only this worker's share, by get_worker_info().id and "
                ".num_workers.",
            )

    def _workers_repeat_each_other(self) -> bool:
        length = min(map(len, self._seen.values()))
        runs = [samples[:length] for samples in self._seen.values()]

        def alike(columns: list[list[Any]], in_any_order: bool) -> bool:
            first, *others = map(Counter, columns) if in_any_order else columns
            return len(set(first)) > 1 and all(other == first for other in others)

        wholes = [[tuple(sample.values()) for sample in run] for run in runs]
        are_distinct = all(len(set(run)) == length for run in wholes)
        if (are_distinct or not self._may_shard) and alike(wholes, in_any_order=True):
            return True
        # Each has its own shuffle. Draws from a small set would repeat within a worker too.
        if are_distinct and not self._may_shard and len(set(wholes[0]) & set(wholes[1])) >= 5:
            return True
        # Augmentation changes some fields, and the others tell. But shards may have equal labels.
        return (
            not self._may_shard
            and length >= 8
            and any(
                alike([[sample.get(path) for sample in run] for run in runs], in_any_order=False)
                for path in runs[0][0]
            )
        )


def _is_empty(batch: Any) -> bool:
    def has_no_rows(leaf: Any) -> bool:
        if isinstance(leaf, (torch.Tensor, np.ndarray)):
            return leaf.ndim > 0 and leaf.shape[0] == 0
        return leaf is None or (isinstance(leaf, (list, tuple, Mapping)) and len(leaf) == 0)

    return all(has_no_rows(leaf) for _, leaf in fields.fields(batch, ""))


def _differences(number: int, batch: Sample, samples: list[Sample]) -> Iterator[Finding]:
    for path, rows in batch.items():
        if not isinstance(rows, np.ndarray) or rows.shape[:1] != (len(samples),):
            continue
        for position, (row, sample) in enumerate(zip(rows, samples, strict=True)):
            own = sample.get(path)
            if not isinstance(own, np.ndarray) or own.shape != row.shape:
                continue
            inexact = row.dtype.kind in "fcmM"
            if not np.array_equal(row, own.astype(row.dtype) if inexact else own, inexact):
                yield Finding(
                    "wrong_batch",
                    f"batch{path} differs from its samples: row {position} of batch {number} is "
                    f"{fields.short(row.tolist())}, and the sample was "
                    f"{fields.short(own.tolist())}.",
                    "Return CPU tensors or arrays of one dtype from the dataset, and check what "
                    "was added to default_collate_fn_map.",
                )
                break

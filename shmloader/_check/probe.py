"""The part of `check` that runs beside the dataset, and sees samples before they are collated."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shmloader._base import fields, rng, torch_private

from .worker_effects import Effects, EffectWatch

Sample = dict[str, Any]  # From the path of each leaf to a private copy of its value.

_SEARCHED_BYTES = 4 << 20


@dataclass
class Evidence:
    """What the probe saw of one batch."""

    worker: int
    samples: list[Sample]
    devices: dict[str, str]  # Of the leaves that are not on the CPU.
    reused: list[str] = field(default_factory=list)
    # The dataset's generators that were drawn from, each with a name for the stream that it is on.
    streams: dict[str, bytes] = field(default_factory=dict)
    may_shard: bool = False
    effects: Effects | None = None


def copy_leaves(value: Any) -> Sample:
    """Numbers and tensors become ndarrays. Leaves that are neither these nor text are left out."""
    copies: Sample = {}
    for path, leaf in fields.fields(value, "", depth=5, objects=True):
        if isinstance(leaf, (str, bytes)):
            copies[path] = leaf
        elif isinstance(leaf, torch.Tensor):
            with contextlib.suppress(Exception):  # Sparse, meta and the like.
                wide = leaf.float() if leaf.is_floating_point() and leaf.itemsize < 4 else leaf
                copies[path] = wide.numpy(force=True).copy()
        elif isinstance(leaf, (np.ndarray, np.generic, int, float)):
            array = np.array(leaf)
            if not array.dtype.hasobject:
                copies[path] = array
    return copies


def fingerprint(leaf: Any) -> Any:
    return (leaf.shape, leaf.tobytes()) if isinstance(leaf, np.ndarray) else leaf


class _Watched:
    """Reports the name of each attribute that is read from an object."""

    def __init__(self, watched: Any, on_read: Callable[[str], None]) -> None:
        self._watched, self._on_read = watched, on_read

    def __getattr__(self, name: str) -> Any:
        self._on_read(name)
        return getattr(self._watched, name)


class Probe:
    """Stands in for a loader's `collate_fn` and `worker_init_fn`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._collate_fn: Callable[[Any], Any] = loader.collate_fn
        self._init_fn = loader.worker_init_fn
        self._batched = loader.batch_sampler is not None
        self._dataset = None if loader.num_workers else loader.dataset
        self._worker = 0
        self._watch: EffectWatch | None = None
        self._may_shard = False
        self._generators: dict[str, tuple[Any, bytes]] = {}
        self._last: tuple[Any, Sample] | None = None

    def start_worker(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        self._worker, self._dataset = worker, info.dataset
        torch_private.swap_worker_info(_Watched(info, self._note_read))
        if self._init_fn is not None:
            before = dict(getattr(self._dataset, "__dict__", {}))
            self._init_fn(worker)
            after = getattr(self._dataset, "__dict__", {})
            self._may_shard |= any(after[name] is not before.get(name) for name in after)
        self._note_generators()
        self._watch = EffectWatch(self._dataset)

    def _note_read(self, name: str) -> None:
        self._may_shard |= name in ("id", "dataset")

    def _find_generators(self) -> dict[str, Any]:
        found = rng.used_by(self._dataset, "dataset")
        return found | rng.used_by(self._collate_fn, "collate_fn")

    def _note_generators(self) -> None:
        self._generators = {
            path: (generator, rng.get_state(generator))
            for path, generator in self._find_generators().items()
        }

    def collate(self, samples: Any) -> dict[str, Any]:
        rows = list(samples) if self._batched and isinstance(samples, (list, tuple)) else [samples]
        devices = {
            path: str(leaf.device)
            for path, leaf in fields.fields(rows[:1] and rows[0], "sample")
            if isinstance(leaf, torch.Tensor) and not leaf.is_cpu
        }
        evidence = Evidence(self._worker, [copy_leaves(row) for row in rows], devices)
        evidence.streams, evidence.may_shard = self._streams(), self._may_shard
        evidence.effects = self._watch.after_batch(len(rows)) if self._watch else None
        changed = self._changed_since_last()
        batch = self._collate_fn(samples)
        if rows:
            is_first, self._last = self._last is None, (rows[-1], copy_leaves(rows[-1]))
            uniform = _uniform_fields(evidence.samples)
            if uniform and is_first:
                changed = self._changed_by_refetch()
            evidence.reused = [path for path in uniform if path in changed]
        return {"batch": batch, "evidence": pickle.dumps(evidence)}

    def _changed_since_last(self) -> set[str]:
        if self._last is None:
            return set()
        sample, then = self._last
        now = copy_leaves(sample)
        return {path for path in then if fingerprint(then[path]) != fingerprint(now.get(path))}

    def _changed_by_refetch(self) -> set[str]:
        """A worker may get only one batch, and so have no later one to show a change."""
        changed: set[str] = set()
        dataset: Any = self._dataset
        if not isinstance(dataset, IterableDataset):
            with contextlib.suppress(Exception):  # Its indices need not be these numbers.
                for index in (0, len(dataset) // 2, len(dataset) - 1):
                    dataset[index]
                    changed |= self._changed_since_last()
        return changed

    def _streams(self) -> dict[str, bytes]:
        # A stream may shuffle alike in all workers as it starts, so as to shard afterwards.
        if isinstance(self._dataset, IterableDataset) and self._last is None:
            self._note_generators()
        streams = {}
        if self._last is None and get_worker_info() is not None:
            for path, generator in self._find_generators().items():
                if path not in self._generators:  # The first sample made it.
                    streams[path] = rng.get_state(generator)
        for path, (generator, start) in self._generators.items():
            if (now := rng.get_state(generator)) != start:
                # It is still on its first stream, unless the dataset has seeded it since.
                ahead = rng.upcoming_bytes(generator, now, 32)[8:]
                same = ahead in rng.upcoming_bytes(generator, start, _SEARCHED_BYTES)
                streams[path] = start if same else now
        if streams:
            self._generators = {}
        return streams


def _uniform_fields(samples: list[Sample]) -> list[str]:
    first, *others = samples
    return [
        path
        for path, leaf in first.items()
        if others and all(fingerprint(other.get(path)) == fingerprint(leaf) for other in others)
    ]

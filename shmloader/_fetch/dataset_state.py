"""Saves and restores the state that a user's dataset or sampler keeps for itself."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

import numpy as np
import torch

from shmloader._base import object_graph, rng

_restored: set[int] = set()
# The part of a snapshot that says how far into its epoch a stream is.
AT_START: dict[str, Any] = {"count": 0, "digest": {}, "generators": {}, "previous": None}


def is_stateful(obj: object) -> bool:
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


def is_hugging_face(obj: object) -> bool:
    return type(obj).__module__ == "datasets.iterable_dataset" and is_stateful(obj)


def omits_buffer(dataset: object) -> bool:
    """Whether it is a shuffled Hugging Face stream, whose state lacks its buffer's samples."""

    def is_buffer(part: object) -> bool:
        return type(part).__name__ == "BufferShuffledExamplesIterable"

    return is_hugging_face(dataset) and bool(object_graph.find_all(dataset, is_buffer))


def load(obj: Any, state: Any) -> None:
    obj.load_state_dict(copy.deepcopy(state))


def load_finished(obj: Any, state: Any) -> None:
    """Loads a state that was taken after a whole epoch, so that the next `iter()` starts anew.

    Some objects rewind when they end. Others resume at their end, and give one empty epoch first.
    """
    load(obj, state)
    try:
        with rng.rewound([*rng.GLOBAL, *rng.held_by(obj=obj).values()]):
            next(iter(obj))
    except StopIteration:
        return
    except Exception:
        pass  # There was a sample. If it is really faulty, the epoch will say so.
    load(obj, state)


def copy_of_indices(indices: Any) -> Any:
    """Copies a batch's indices, because a sampler may refill the same container."""
    if isinstance(indices, torch.Tensor):
        return indices.clone()
    return copy.copy(indices) if isinstance(indices, (list, dict, deque, np.ndarray)) else indices


def capture(dataset: Any, stream: Any, ended: bool) -> dict[str, Any] | None:
    """Returns a snapshot, which shares memory with the dataset, or None if it has no state."""
    snapshot: dict[str, Any] = {}
    if is_stateful(dataset):
        snapshot["dataset"] = dataset.state_dict()
    if stream is not dataset and is_stateful(stream):
        snapshot["iterator"] = stream.state_dict()
    return {**snapshot, **AT_START, "ended": ended, "earlier_pass": False} if snapshot else None


def restore_dataset(dataset: Any, snapshot: dict[str, Any] | None) -> bool:
    """Loads a snapshot before `iter(dataset)`. Returns whether the saved epoch had read it all."""
    _forget_resume_point(dataset)
    if snapshot is None:
        return False
    if "dataset" in snapshot:
        (load_finished if snapshot["ended"] else load)(dataset, snapshot["dataset"])
        _restored.add(id(dataset))
    if snapshot["earlier_pass"]:
        _forget_resume_point(dataset)
        return False
    return bool(snapshot["ended"])


def restore_iterator(stream: Any, snapshot: dict[str, Any] | None) -> None:
    if stream is not None and snapshot and "iterator" in snapshot and not snapshot["earlier_pass"]:
        load(stream, snapshot["iterator"])


def _forget_resume_point(dataset: Any) -> None:
    """A Hugging Face dataset would start every later epoch from the state that we gave it."""
    if id(dataset) in _restored:
        _restored.remove(id(dataset))
        for part in object_graph.find_all(dataset, is_hugging_face).values():
            part.load_state_dict(None)

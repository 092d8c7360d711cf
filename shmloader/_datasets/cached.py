"""A dataset that loads each sample once, for all workers, epochs and loaders."""

from __future__ import annotations

import inspect
import numbers
import os
import warnings
import weakref
from collections.abc import Awaitable, Callable
from multiprocessing import context
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from shmloader._base import (
    AVAILABLE,
    cgroups,
    native,
    object_graph,
    require_callable,
    require_int,
    torch_private,
)
from shmloader._transport import Descriptor, codec

_NO_SLOT = 2**64 - 1
_MOST_BYTES = 2**62

_live: weakref.WeakSet[CachedDataset] = weakref.WeakSet()


class CachedDataset(Dataset[Any]):
    """Keeps what `dataset[i]` returned in anonymous shared memory, and transforms it at each read.

    Args:
        dataset: A map dataset with a length, whose samples do not change.
        max_bytes: The most memory to use. Once that is full, other samples are loaded each time.
        transform: The part that should differ between epochs. It gets a copy of the whole sample.
    """

    def __init__(
        self, dataset: Any, max_bytes: int | float, transform: Callable[[Any], Any] | None = None
    ) -> None:
        if isinstance(max_bytes, float) and max_bytes.is_integer():  # Such as 8e9.
            max_bytes = int(max_bytes)
        require_int("max_bytes", max_bytes, least=0)
        require_callable("transform", transform)
        is_map = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
        if not (is_map and hasattr(dataset, "__len__")):
            raise TypeError(
                "CachedDataset finds samples by their index, so dataset must have __getitem__ and "
                f"__len__ and be no IterableDataset. {type(dataset).__name__!r} does not qualify."
            )
        if not AVAILABLE:
            raise RuntimeError("CachedDataset needs shared memory of a kind that Windows lacks.")
        self._dataset, self._max_bytes, self.transform = dataset, int(max_bytes), transform
        self._is_async = inspect.iscoroutinefunction(dataset.__getitem__)
        self._open(None)

    def _open(self, shared: Descriptor | None) -> None:
        self._has_warned = False
        native.watch_cgroups(*cgroups.memory_limits())
        if shared is None:
            self._store = native.SampleStore(
                -1, len(self._dataset), min(self._max_bytes, _MOST_BYTES)
            )
        else:
            os.set_inheritable(shared.fd, False)
            self._store = native.SampleStore(shared.fd, 0, 0)
        _live.add(self)

    @property
    def dataset(self) -> Any:
        return self._dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        slot = index if type(index) is int and index >= 0 else self._slot_of(index)
        try:
            found = torch_private.outside_modes(self._store.get, min(slot, _NO_SLOT))
        except (AttributeError, ImportError, KeyError):  # Its class is unknown in this process.
            found = None
        if found is not None:
            return (
                self._transformed_later(found[0]) if self._is_async else self._transformed(found[0])
            )
        sample = self._dataset[index]
        if inspect.isawaitable(sample):
            return self._keep_later(slot, sample)
        return self._transformed(self._keep(slot, sample))

    def _slot_of(self, index: Any) -> int:
        if isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype is not torch.uint8:
            index = index.item()
        if isinstance(index, bool) or not isinstance(index, numbers.Integral):
            return _NO_SLOT
        slot = int(index) + (len(self) if int(index) < 0 else 0)
        return slot if slot >= 0 else _NO_SLOT

    async def _keep_later(self, slot: int, sample: Awaitable[Any]) -> Any:
        return self._transformed(self._keep(slot, await sample))

    async def _transformed_later(self, sample: Any) -> Any:
        return self._transformed(sample)

    def _keep(self, slot: int, sample: Any) -> Any:
        """Returns a copy, so that a transform cannot change the dataset's own object."""
        if sample is None:
            return None
        if slot >= _NO_SLOT:
            self._warn_once("its index is no integer")
        is_wanted = slot < _NO_SLOT and not self._store.is_full()
        if not is_wanted and self.transform is None:
            return sample
        try:
            packed = codec.dumps(sample)
            copy = codec.loads(packed)
        except Exception as error:
            self._warn_once(f"it cannot be pickled ({error})")
            return sample
        if is_wanted:
            self._store.add(slot, packed)
        return copy

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"CachedDataset loads a sample each time, because {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _transformed(self, sample: Any) -> Any:
        """None stays None, which is how a dataset reports a bad sample."""
        return sample if sample is None or self.transform is None else self.transform(sample)

    def __getstate__(self) -> dict[str, Any]:
        """A process that is being spawned shares the cache. Any other copy starts empty."""
        is_spawning = context.get_spawning_popen() is not None
        return {**vars(self), "_store": Descriptor(self._store.fileno()) if is_spawning else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(state["_store"])


def stores_behind(dataset: Any) -> list[native.SampleStore]:
    """Those of the caches that a dataset is or holds."""
    parts = object_graph.reachable(dataset, "", most_items=1024) if _live else ()
    return [part._store for _, part in parts if issubclass(type(part), CachedDataset)]

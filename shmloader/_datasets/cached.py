"""A dataset that loads each sample once, for all workers, epochs and loaders."""

from __future__ import annotations

import os
import weakref
from collections.abc import Awaitable, Callable
from multiprocessing import context
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Subset

from shmloader._base import AVAILABLE, object_graph, require_callable, require_int
from shmloader._migration import upgrade_cached_dataset

from . import deferral, identity, schedule, wrappers
from .file_store import FileStore
from .reader import Reader, Unfinished
from .stores import Store

# A loader would take these for the cache's own, and a hit does not advance the dataset's state.
_NOT_PASSED_ON = ("state_dict", "load_state_dict")

_live: weakref.WeakSet[CachedDataset] = weakref.WeakSet()


class CachedDataset(Dataset[Any]):
    """Keeps what `dataset[i]` returned in shared memory or a file, and transforms it at each read.

    `dataset[i]` must give the same sample each time. A few samples are loaded again in each epoch,
    and a dataset that is random or has changed gets a ValueError. The transforms of torchvision's
    and timm's datasets stay random.

    Args:
        dataset: A map dataset with a length. The cache reads and writes its public attributes.
        max_bytes: The most room to use. Once that is full, other samples are loaded each time.
        transform: The part that should differ between epochs. It gets a copy of the whole sample.
        freeze: Keep the first value of each sample, even if the dataset is random.
        directory: Share the cache, through a file there, with every process on this machine that
            gives the same directory and an equal dataset.
        version: Keep that file for later runs that give the same version.
    """

    def __init__(
        self,
        dataset: Any,
        max_bytes: int | float,
        transform: Callable[[Any], Any] | None = None,
        *,
        freeze: bool = False,
        directory: str | os.PathLike[str] | None = None,
        version: str | None = None,
    ) -> None:
        if isinstance(max_bytes, float) and max_bytes.is_integer():  # Such as 8e9.
            max_bytes = int(max_bytes)
        require_int("max_bytes", max_bytes, least=0)
        require_callable("transform", transform)
        _check_options(freeze, directory, version)
        is_map = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
        if not (is_map and hasattr(dataset, "__len__")):
            raise TypeError(
                "CachedDataset finds samples by their index, so dataset must have __getitem__ and "
                f"__len__ and be no IterableDataset. {type(dataset).__name__!r} does not qualify."
            )
        if not AVAILABLE:
            raise RuntimeError("CachedDataset needs shared memory of a kind that Windows lacks.")
        if transform is not None:
            vars(self)["transform"] = transform
        self._dataset, self._max_bytes = dataset, int(max_bytes)
        self._freeze, self._version = freeze, version
        self._directory = None
        if directory is not None:
            self._directory = os.path.realpath(os.path.expanduser(os.fsdecode(directory)))
        self._open(self._new_store())

    def _new_store(self) -> Store:
        if self._directory is None:
            return Store(len(self), self._max_bytes)
        name = identity.name_of(self._dataset, self._version, self._freeze)
        is_kept = self._version is not None
        attributes = None if self._freeze else identity.of_attributes(self._dataset)
        return FileStore(len(self), self._max_bytes, self._directory, name, is_kept, attributes)

    def _open(self, store: Store) -> None:
        self._reader = Reader(self._dataset, self._freeze, store)
        _live.add(self)
        schedule.follow_torchs_epochs()

    @property
    def dataset(self) -> Any:
        return self._dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return _finished(self._begin(index, in_bulk=False, on_thread=False))

    def _read_batch(self, indices: Any) -> Any:
        return _finished(self._begin(indices, in_bulk=True, on_thread=False))

    def _begin(self, indices: Any, in_bulk: bool, on_thread: bool) -> Any:
        return self._reader.begin(indices, in_bulk, self._own_transform(), on_thread)

    def _own_transform(self) -> Callable[[Any], Any] | None:
        """Without one, the attribute `transform` is the dataset's, which applies it itself."""
        return vars(self).get("transform")

    def __getattr__(self, name: str) -> Any:
        if "_dataset" in vars(self):
            # A subclass's own __getitem__ would be passed over by a bulk read.
            is_plain = type(self).__getitem__ is CachedDataset.__getitem__
            if name == "__getitems__" and is_plain and wrappers.reads_batches(self._dataset):
                return self._read_batch
            if name == "transform":
                return getattr(self._dataset, name, None)
            if _is_passed_on(name):
                return getattr(self._dataset, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """An attribute that is read from the dataset is written to the dataset."""
        may_pass_on = "_dataset" in vars(self) and _is_passed_on(name)
        is_own = name in vars(self) or hasattr(type(self), name)
        if may_pass_on and not is_own and hasattr(self._dataset, name):
            setattr(self._dataset, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A process that is being spawned shares the cache. Any other copy opens its own."""
        state = {name: value for name, value in vars(self).items() if name != "_reader"}
        is_spawning = context.get_spawning_popen() is not None
        state["_store"] = self._reader.for_spawned_process() if is_spawning else None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_cached_dataset(state))
        if (shared := vars(self).pop("_store")) is None:
            self._open(self._new_store())
        else:
            self._open(shared[0])
            self._reader.inherit(shared[1])


def _is_passed_on(name: str) -> bool:
    return not name.startswith("_") and name not in _NOT_PASSED_ON


def _check_options(freeze: Any, directory: Any, version: Any) -> None:
    if not isinstance(freeze, bool):
        raise TypeError(f"freeze must be True or False, not {freeze!r}.")
    if directory is not None and not (
        isinstance(directory, (str, bytes, os.PathLike)) and directory
    ):
        raise TypeError(f"directory must be a path, not {directory!r}.")
    if version is not None and not isinstance(version, str):
        raise TypeError(f'version must be a string, such as "1", not {version!r}.')
    if version is not None and directory is None:
        raise ValueError("version keeps a cache's file for later runs, so it needs a directory.")


def _finished(begun: Any) -> Any:
    return begun.finish() if type(begun) is Unfinished else _finish_later(begun)


async def _finish_later(begun: Awaitable[Unfinished]) -> Any:
    return (await begun).finish()


def _is_cache(dataset: Any) -> bool:
    """A subclass that reads in its own way is a dataset like any other."""
    cls = type(dataset)
    return issubclass(cls, CachedDataset) and cls.__getitem__ is CachedDataset.__getitem__


def begin_read(dataset: Any, index: Any) -> Any:
    """`dataset[index]`, but of a cache only the part that is safe on a thread: an Unfinished.

    For a cache of an async dataset, that is a coroutine which gives one.
    """
    part, index = wrappers.locate(dataset, index)
    if _is_cache(part):
        return part._begin(index, in_bulk=False, on_thread=True)
    return part[index]


def begin_reads(dataset: Any, indices: Any) -> Any:
    """The same for `dataset.__getitems__(indices)`."""
    part = wrappers.behind_subsets(dataset)
    if not (_is_cache(part) and getattr(part, "__getitems__", None) == part._read_batch):
        return dataset.__getitems__(indices)
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return part._begin(indices, in_bulk=True, on_thread=True)


def threaded_parts(dataset: Any) -> list[Any]:
    """The objects whose code `begin_read` runs."""
    found = []
    for part in wrappers.parts_of(dataset):
        if not _is_cache(part):
            found.append(part)
            continue
        for inner in wrappers.parts_of(part._dataset):
            defers = not part._freeze and deferral.transforms_of(inner)
            found.append(deferral.without_transforms(inner) if defers else inner)
    return found


def stores_behind(dataset: Any) -> list[Store]:
    """Those of the caches that a dataset is or holds."""
    parts = object_graph.reachable(dataset, "", most_items=1024) if _live else ()
    return [part._reader.store for _, part in parts if issubclass(type(part), CachedDataset)]

"""Reuses the memory of large batches in the caller's process: fresh pages cost more than the copy.

The storages are torch's own. We keep a reference to a few, and reuse a storage once ours is the
only reference left.
"""

from __future__ import annotations

import itertools
import weakref

import torch

from shmloader._base import torch_private

# A loop holds one batch while the next is made, and more if it looks ahead or zips two loaders.
# A loop that has dropped no batch yet may be keeping them all.
_BATCHES_AT_FIRST, _BATCHES_AT_MOST = 2, 4
_FORGOTTEN_AFTER_BATCHES = 8


class _Kept:
    storage: torch.UntypedStorage

    def __init__(self, size: int) -> None:
        self.storage, self.size = _new_storage(size), size
        self.owner = self.last_used = -1
        self._address = self.storage.data_ptr()
        self._when_free = torch_private.holders(self.storage)
        self._find = torch_private.weak_storage(self.storage)

    def let_go(self) -> None:
        del self.storage

    def take_hold(self) -> bool:
        """Undoes `let_go`. Returns False if the storage has been freed since."""
        if (storage := self._find()) is not None:
            self.storage = storage
        return storage is not None

    def is_free(self) -> bool:
        # Twice, in case another thread passed its hold from one count to the other meanwhile.
        return all(torch_private.holders(self.storage) == self._when_free for _ in range(2))

    def is_as_made(self) -> bool:
        """Whether the storage is untouched by `resize_`, `share_memory_`, notes and weakrefs."""
        storage = self.storage
        is_in_place = (storage.data_ptr(), storage.nbytes()) == (self._address, self.size)
        is_known = vars(storage) or weakref.getweakrefcount(storage)
        return is_in_place and not storage.is_shared() and not is_known


class _Shelf:
    """One for the process, so that iterators which are left in mid-epoch do not add up."""

    def __init__(self) -> None:
        self.kept: list[_Kept] = []
        # Weak references to the storages of the last epoch. The loop may still hold its last batch.
        self.let_go: list[_Kept] = []


# Whoever uses the shelf takes it out of here, and puts it back. Unlike a lock, a shelf that is lost
# to Ctrl-C or a fork frees its storages, and another thread or a signal handler starts a new one.
_slot: list[_Shelf] = []
_batch_numbers = itertools.count()


class SpareStorages:
    """One iterator's use of the kept storages. `owner` is the id of its loader.

    `.numpy()` fixes a storage's size for good, and a tensor over that storage could not be resized.
    So it is reused only `for_arrays`: by an iterator whose batches hold no tensors.
    """

    def __init__(self, owner: int = 0, for_arrays: bool = False) -> None:
        self._owner, self._for_arrays = owner, for_arrays
        self._most_batches = _BATCHES_AT_FIRST
        weakref.finalize(self, _forget, self._owner).atexit = False

    def take(self, sizes: tuple[int, ...]) -> list[torch.UntypedStorage]:
        """Returns storages of exactly these sizes, for one batch."""
        shelf, now = _take_shelf() or _Shelf(), next(_batch_numbers)
        while shelf.let_go:
            if (last := shelf.let_go.pop()).owner == self._owner and last.take_hold():
                shelf.kept.append(last)
        free = self._sweep(shelf, sizes, now)
        storages = []
        for size in sizes:
            kept = next((each for each in free if each.size == size), None)
            if kept is None:
                kept = _Kept(size)
                alike = sum(each.size == size for each in shelf.kept)
                if alike < self._most_batches * sizes.count(size):
                    shelf.kept.append(kept)
            else:
                free.remove(kept)
                if kept.owner == self._owner:
                    self._most_batches = _BATCHES_AT_MOST
            kept.owner, kept.last_used = self._owner, now
            storages.append(kept.storage)
        _slot[:] = [shelf]
        return storages

    def _sweep(self, shelf: _Shelf, sizes: tuple[int, ...], now: int) -> list[_Kept]:
        """Drops the storages that will not be reused, and returns the storages that are free."""
        free, staying = [], []
        for kept in shelf.kept:
            is_own = kept.owner == self._owner
            if now - kept.last_used > _FORGOTTEN_AFTER_BATCHES:
                continue
            if kept.size not in sizes:
                if not is_own:  # If the sizes vary, malloc makes better use of it.
                    staying.append(kept)
            elif not kept.is_free():
                staying.append(kept)
            elif kept.is_as_made() and (self._for_arrays or kept.storage.resizable()):
                staying.append(kept)
                free.append(kept)
        shelf.kept = staying
        return sorted(free, key=lambda kept: -kept.last_used)  # The latest may be in the cache.

    def rest(self) -> None:
        """Drops this loader's storages, so that an idle loader keeps no memory."""
        _forget(self._owner)


def _take_shelf() -> _Shelf | None:
    try:
        return _slot.pop()
    except IndexError:
        return None


def _forget(owner: int) -> None:
    if (shelf := _take_shelf()) is None:  # If it is in use, `_sweep` soon drops them.
        return
    if own := [kept for kept in shelf.kept if kept.owner == owner]:
        shelf.kept, shelf.let_go = [kept for kept in shelf.kept if kept.owner != owner], own
    for kept in own:
        kept.let_go()
    _slot[:] = [shelf]


def _new_storage(size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="cpu")

"""One read of a cache, in two steps: what is safe on any thread, and then the transforms.

The first step is a coroutine, so that async datasets need no code of their own. For any other
dataset it never waits, and `_run` takes it to its end.
"""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from . import entries, identity, wrappers
from .deferral import Deferred
from .source import FIRST_TRIALS, Changes, IsAsync, Source, Whole, is_list_for
from .stores import Store

Transform = Callable[[Any], Any] | None

_NEIGHBOURS = 128


class Unfinished:
    """Loaded, but not transformed. `finish()` gives the sample, or for a bulk read the list."""

    __slots__ = ("finish",)

    def __init__(self, finish: Callable[[], Any]) -> None:
        self.finish = finish


class _Read:
    __slots__ = ("index", "is_hit", "may_store", "replaces", "sample", "slot", "source", "tag")

    def __init__(self, slot: int | None, source: Source, index: Any) -> None:
        self.slot, self.source, self.index = slot, source, index
        self.is_hit = self.may_store = self.replaces = False
        self.sample: Any = None
        self.tag: Any = None  # An entry with another is of another sample.


def _run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("Only an async dataset waits.")


class Reader:
    # With no __dict__, searches of a dataset for generators and handles do not come in here.
    __slots__ = ("_dataset", "_files", "_freeze", "_has_warned", "_sources", "store")

    def __init__(self, dataset: Any, freeze: bool, store: Store) -> None:
        self._dataset, self._freeze, self.store = dataset, freeze, store
        self._has_warned = False
        self._sources: dict[int, Source] = {}
        self._files: dict[int, identity.Files] = {}
        seen: Counter[type] = Counter()
        for number, part in enumerate(wrappers.parts_of(dataset)):
            if id(part) not in self._sources:
                # Of a thousand shards of one class, most samples would be first ones.
                trials = FIRST_TRIALS if seen[type(part)] < 2 else 1
                self._sources[id(part)] = Source(part, number, freeze, trials)
                seen[type(part)] += 1

    def changes(self) -> list[Changes]:
        parts = wrappers.parts_of(self._dataset)
        return [self._source_of(part).changes() for part in parts]

    def inherit(self, changes: list[Changes]) -> None:
        for part, changed in zip(wrappers.parts_of(self._dataset), changes, strict=True):
            self._source_of(part).inherit(changed)

    def _source_of(self, part: Any) -> Source:
        if id(part) not in self._sources:  # The user has put it in since.
            parts = enumerate(wrappers.parts_of(self._dataset))
            number = next((at for at, each in parts if each is part), -1)
            source = Source(part, number, self._freeze, FIRST_TRIALS)
            source.inherit(Changes(in_dataset=True, in_transforms=True))
            self._sources.setdefault(id(part), source)
        return self._sources[id(part)]

    def _locate(self, index: Any) -> _Read:
        part, inner = wrappers.locate(self._dataset, index)
        slot, count = wrappers.as_integer(index), self.store.slot_count
        if slot is not None and slot < 0:
            slot += len(self._dataset)
        is_slot = slot is not None and 0 <= slot < count
        return _Read(slot if is_slot else None, self._source_of(part), inner)

    def begin(self, indices: Any, in_bulk: bool, transform: Transform, on_thread: bool) -> Any:
        """An Unfinished, or for an async dataset a coroutine that gives one."""
        reads = [self._locate(each) for each in indices] if in_bulk else [self._locate(indices)]
        if not reads:
            return Unfinished(list)
        if not reads[0].source.is_async[in_bulk]:
            try:
                return _run(self._begin(reads, in_bulk, transform, on_thread))
            except IsAsync:
                pass
        return self._begin(reads, in_bulk, transform, on_thread)

    async def _begin(
        self, reads: list[_Read], in_bulk: bool, transform: Transform, on_thread: bool
    ) -> Unfinished:
        source = reads[0].source
        source.begin()
        if self.store.needs_evidence():
            await self._open_store(in_bulk, source.is_async[in_bulk])
        missing = []
        for read in reads:
            self._find(read)
            if not read.is_hit:
                missing.append(read)
            elif source.wants_audit():
                self._find(twin := _Read(read.slot, source, read.index))
                if twin.is_hit:
                    await source.audit(read.index, twin.sample, in_bulk)
        if missing and source.is_unchecked and self.store.directory and self._is_wanted(missing[0]):
            await self._audit_neighbours(missing[0], in_bulk)
        if missing and in_bulk:
            if unsplit := await self._load_batch(reads, missing, transform):
                return unsplit
        elif missing and on_thread and source.runs_transforms:
            reads[0].sample = Whole()
        elif missing:
            loaded = await source.load(reads[0].index, False, self._is_wanted(reads[0]))
            self._take(reads[0], *loaded)
        for read in reads:
            self.store.count_read(read.is_hit)
        if in_bulk:
            return Unfinished(lambda: [self._finish(read, transform) for read in reads])
        return Unfinished(functools.partial(self._finish, reads[0], transform))

    async def _audit_neighbours(self, miss: _Read, in_bulk: bool) -> None:
        """Others read the file, so a changed dataset is audited before it adds to it."""
        source, centre = miss.source, miss.slot or 0
        source.is_unchecked = False
        end = min(centre + _NEIGHBOURS, self.store.slot_count, len(self._dataset))
        for slot in range(max(centre - _NEIGHBOURS, 0), end):
            if source.owes_audits() and (read := self._locate(slot)).source is source:
                self._find(read)
                if read.is_hit and source.wants_audit():
                    await source.audit(read.index, read.sample, in_bulk)

    async def _load_batch(
        self, reads: list[_Read], missing: list[_Read], transform: Transform
    ) -> Unfinished | None:
        """Returns the batch if the dataset gives it whole, and not as a list of its samples."""
        source, indices = reads[0].source, [read.index for read in missing]
        found, is_same = await source.load(indices, True, any(map(self._is_wanted, missing)))
        if is_list_for(found, indices):
            for read, sample in zip(missing, found, strict=True):
                self._take(read, sample, is_same)
            return None
        if transform is not None:  # It takes samples, which only __getitem__ gives.
            for read in missing:
                self._take(read, *await source.load(read.index, False, self._is_wanted(read)))
            return None
        self._warn_once("its __getitems__ gives no list with an item for each index")
        if len(missing) < len(reads):
            found, _ = await source.load([read.index for read in reads], True, False)
        for _ in reads:
            self.store.count_read(False)
        return Unfinished(lambda: found)

    async def _open_store(self, in_bulk: bool, is_async: bool) -> None:
        """Its evidence is the dataset's code, and the first, last and middle samples."""
        count = self.store.slot_count
        slots = [0, count - 1, count // 2][:count]
        if self.store.is_kept and all(self._stamp(each, 0) for each in self._sources.values()):
            slots = slots[:2]  # Each sample's own file is looked at too.
        for position in self.store.missing_evidence(1 + len(slots), may_sleep=not is_async):
            if position == 0:
                found: bytes | None = identity.of_code(self._dataset)
            else:
                found = await self._fingerprint(slots[position - 1], in_bulk, is_async)
            self.store.give_evidence(position, found)
        self.store.open()

    async def _fingerprint(self, slot: int, in_bulk: bool, is_async: bool) -> bytes | None:
        read = self._locate(slot)
        read.source.begin()
        if read.source.is_async[in_bulk] and not is_async:
            return None
        try:
            return await read.source.evidence(read.index, in_bulk)
        except Exception:  # A bad sample, which the read that asks for it will report.
            return None

    def _find(self, read: _Read) -> None:
        if read.slot is None:
            return
        source, index = read.source, wrappers.as_integer(read.index)
        if index is not None and index < 0:
            index += len(source.dataset)
        own_tag = (source.number, index), source.transform_names, self._stamp(source, index)
        # The file is named after the dataset as it was. Others must not read what it gives now.
        variant = self.store.variant(self._name_now) if source.was_changed else ()
        read.tag = own_tag + variant
        entry = self.store.find(read.slot)
        if entry is None:
            return
        try:
            tag, sample = entries.unpack(entry)
        except Exception:  # Such as for a class that this process lacks, and others may have.
            read.replaces = self.store.is_kept
            return
        compared = 2 if own_tag[2] is None else 3  # If its file is gone, the user vouches.
        is_ours = tag[:compared] == own_tag[:compared] and tag[3:] in ((), variant)
        if is_ours and source.may_keep(sample):
            read.is_hit, read.sample = True, sample
        else:
            read.replaces = True

    def _name_now(self) -> str:
        try:
            return identity.name_of(self._dataset, "" if self.store.is_kept else None, False)
        except ValueError:  # It has got a handle, as from a worker_init_fn.
            return identity.name_of(self._dataset, "", False)

    def _stamp(self, source: Source, index: int | None) -> Any:
        if not self.store.is_kept or index is None:
            return None
        if id(source) not in self._files:
            self._files[id(source)] = identity.Files(source.dataset)
        return self._files[id(source)].stamp(index)

    def _is_wanted(self, read: _Read) -> bool:
        return read.slot is not None and self.store.takes_more()

    def _take(self, read: _Read, sample: Any, is_same: bool) -> None:
        read.sample, read.may_store = sample, is_same and read.slot is not None
        if sample is None or type(sample) is Whole or read.may_store:
            return
        if read.slot is None:
            self._warn_once("its index is no integer in the range that the cache was made for")
        elif self.store.takes_more():
            self._warn_once(
                "loading it drew random numbers. If they are augmentation, move it to "
                "transform=. If they do not change the sample, pass freeze=True"
            )

    def _finish(self, read: _Read, transform: Transform) -> Any:
        """None stays None, which is how a dataset reports a bad sample."""
        if type(read.sample) is Whole:
            loaded = _run(read.source.load_whole(read.index, self._is_wanted(read)))
            if not read.source.runs_transforms:
                self._warn_once("the dataset uses the result of its transform")
            self._take(read, *loaded)
        if type(read.sample) is Deferred and read.is_hit:
            read.sample = read.sample.complete(read.source.dataset)
        elif type(read.sample) is Deferred:
            read.sample, read.may_store = self._keep_deferred(read), False
        sample = read.sample
        if not read.is_hit and sample is not None:
            sample = self._keep(read, needs_copy=transform is not None)
        return sample if sample is None or transform is None else transform(sample)

    def _keep(self, read: _Read, needs_copy: bool) -> Any:
        """The copy is so that a transform cannot change the dataset's own object."""
        may_store = read.may_store and read.source.may_keep(read.sample)
        packed = self._pack(read, read.sample) if may_store or needs_copy else None
        if packed is None:
            return read.sample
        if may_store:
            self._add(read, packed)
        if needs_copy:
            try:
                return packed.copy()[1]
            except Exception as error:
                self._warn_once(f"it cannot be unpickled ({error})")
        return read.sample

    def _keep_deferred(self, read: _Read) -> Any:
        deferred = read.sample
        packed = self._pack(read, deferred.for_store()) if read.may_store else None
        if packed is None:
            return read.source.complete(deferred, read.index, None)[0]
        packed.detach()  # A transform may work in place.
        sample, kept = read.source.complete(deferred, read.index, lambda: packed.copy()[1])
        if kept is deferred:
            self._add(read, packed)
        elif kept is not None:
            self._add(read, self._pack(read, sample) or packed)
        return sample

    def _pack(self, read: _Read, sample: Any) -> entries.Packed | None:
        try:
            return entries.Packed((read.tag, sample), self.store.directory is None)
        except Exception as error:
            self._warn_once(f"it cannot be stored whole ({error})")
            return None

    def _add(self, read: _Read, packed: entries.Packed) -> None:
        if read.slot is not None:
            self.store.add(read.slot, packed.pieces(), read.replaces)

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"CachedDataset loads a sample each time, because {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

"""One read of a cache, in two steps: what is safe on any thread, and then the transforms.

The first step is a coroutine, so that async datasets need no code of their own. For any other
dataset it never waits, and `_run` takes it to its end.
"""

from __future__ import annotations

import functools
import os
import time
import warnings
from collections.abc import Callable, Coroutine
from typing import Any

from . import entries, identity, wrappers
from .checks import Checker, is_list_for
from .deferral import Deferred
from .sample_files import SampleFiles
from .schedule import Schedule
from .source import IsAsync, Source, Whole
from .stores import Store

Transform = Callable[[Any], Any] | None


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
        self.tag: Any = None  # An entry with another tag is of another sample.


def _run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("Only an async dataset waits.")


class Reader:
    # With no __dict__, searches of a dataset for generators and handles do not come in here.
    __slots__ = (
        *("_checkers", "_dataset", "_files", "_freeze", "_has_warned", "_schedule", "_sources"),
        "store",
    )

    def __init__(self, dataset: Any, freeze: bool, store: Store) -> None:
        self._dataset, self._freeze, self.store = dataset, freeze, store
        self._has_warned = False
        self._sources: dict[int, Source] = {}
        self._files: dict[Source, SampleFiles] = {}
        for number, part in enumerate(wrappers.parts_of(dataset)):
            if id(part) not in self._sources:
                self._sources[id(part)] = Source(part, number, freeze)
        self._begin_process()

    def _begin_process(self) -> None:
        self._checkers: dict[Source, Checker] = {}
        self._schedule = Schedule(self.store.slot_count)

    def for_spawned_process(self) -> tuple[Store, list[list[str]]]:
        """The store, and the settings that each part's transforms had when the cache was made."""
        self.store.note_variant(self._dataset)  # Unpickling can change a dataset's name.
        parts = wrappers.parts_of(self._dataset)
        return self.store, [self._source_of(part).first_settings for part in parts]

    def inherit(self, first_settings: list[list[str]]) -> None:
        for part, settings in zip(wrappers.parts_of(self._dataset), first_settings, strict=True):
            self._source_of(part).first_settings = settings

    def _source_of(self, part: Any) -> Source:
        if id(part) not in self._sources:  # The user has put it in since.
            parts = enumerate(wrappers.parts_of(self._dataset))
            number = next((at for at, each in parts if each is part), -1)
            self._sources.setdefault(id(part), Source(part, number, self._freeze))
        return self._sources[id(part)]

    def _checker_of(self, source: Source) -> Checker:
        return self._checkers.get(source) or self._checkers.setdefault(source, Checker(source))

    def _locate(self, index: Any) -> _Read:
        part, inner = wrappers.locate(self._dataset, index)
        slot, count = wrappers.as_integer(index), self.store.slot_count
        if slot is not None and slot < 0:
            slot += len(self._dataset)
        is_slot = slot is not None and 0 <= slot < count
        return _Read(slot if is_slot else None, self._source_of(part), inner)

    def begin(self, indices: Any, in_bulk: bool, transform: Transform, on_thread: bool) -> Any:
        """An Unfinished, or for an async dataset a coroutine that gives one."""
        if self._schedule.pid != os.getpid():
            self._begin_process()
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
        source, schedule = reads[0].source, self._schedule
        self._checker_of(source).raise_if_refused()
        if self.store.needs_evidence():
            await self._open_store(in_bulk, source.is_async[in_bulk])
        for read in reads:
            if read.slot is not None:
                schedule.note_read(read.slot)
                self._find(read, read.slot)
            if read.is_hit and not self._freeze and schedule.wants_hit_checked(source.number):
                await self._check_hit(read, in_bulk)
        if missing := [read for read in reads if not read.is_hit]:
            if self.store.directory and self._is_wanted(missing[0]):
                await self._check_file(source, in_bulk)
            if in_bulk:
                if unsplit := await self._load_batch(reads, missing, transform):
                    return unsplit
            elif on_thread and source.runs_transforms:
                reads[0].sample = Whole()
            else:
                await self._load_one(reads[0])
        for read in reads:
            self.store.count_read(read.is_hit)
        if in_bulk:
            return Unfinished(lambda: [self._finish(read, transform) for read in reads])
        return Unfinished(functools.partial(self._finish, reads[0], transform))

    async def _check_hit(self, read: _Read, in_bulk: bool) -> None:
        """The comparison gets a copy of its own, because it may decode an image in it."""
        began_at, source = time.perf_counter(), read.source
        assert read.slot is not None
        self._find(twin := _Read(read.slot, source, read.index), read.slot)
        if twin.is_hit and await self._checker_of(source).confirms(
            read.index, twin.sample, in_bulk
        ):
            self._schedule.count_checked_hit(source.number, time.perf_counter() - began_at)
        else:
            read.is_hit = False

    async def _load(self, reads: list[_Read], in_bulk: bool) -> tuple[Any, list[bool]]:
        """What the dataset gives, and whether each sample may be stored."""
        source, is_wanted = reads[0].source, any(map(self._is_wanted, reads))
        indices = [read.index for read in reads] if in_bulk else reads[0].index
        if self._freeze or not is_wanted:
            return await source.fetch(indices, in_bulk), [is_wanted] * len(reads)
        is_due = self._schedule.wants_miss_checked(source.number)
        return await self._checker_of(source).load(indices, in_bulk, is_due)

    async def _load_one(self, read: _Read) -> None:
        sample, (is_fixed,) = await self._load([read], False)
        self._take(read, sample, is_fixed)

    async def _load_batch(
        self, reads: list[_Read], missing: list[_Read], transform: Transform
    ) -> Unfinished | None:
        """Returns the batch if the dataset gives it whole, and not as a list of its samples."""
        found, are_fixed = await self._load(missing, True)
        if is_list_for(found, missing):
            for read, sample, is_fixed in zip(missing, found, are_fixed, strict=True):
                self._take(read, sample, is_fixed)
            return None
        if transform is not None:  # It takes samples, which only __getitem__ gives.
            for read in missing:
                await self._load_one(read)
            return None
        self._warn_once("its __getitems__ gives no list with an item for each index")
        if len(missing) < len(reads):
            found = await reads[0].source.fetch([read.index for read in reads], True)
        for _ in reads:
            self.store.count_read(False)
        return Unfinished(lambda: found)

    def _evidence_slots(self) -> list[int]:
        """The first, last and middle samples. The middle one is left out if files are compared."""
        count = self.store.slot_count
        has_files = all(self._stamp(source, 0) for source in self._sources.values())
        return [0, count - 1, count // 2][: min(count, 2 if has_files else 3)]

    async def _open_store(self, in_bulk: bool, is_async: bool) -> None:
        """Its evidence is the dataset's code, and then a few samples."""
        slots = self._evidence_slots()
        for position in self.store.missing_evidence(1 + len(slots), may_sleep=not is_async):
            if position == 0:
                self.store.note_variant(self._dataset)
                self.store.give_code_evidence(*identity.of_code(self._dataset))
            else:
                found = await self._evidence(self._locate(slots[position - 1]), in_bulk, is_async)
                self.store.give_evidence(position, found)
        self.store.open()

    async def _check_file(self, source: Source, in_bulk: bool) -> None:
        """Others read the file, so an epoch adds to it only after a stored sample is checked."""
        slot = self.store.known_slot()
        if not (self._freeze or self._schedule.has_checked_file or slot is None):
            read = self._locate(slot) if slot < len(self._dataset) else None
            if read is not None and read.source.is_async == source.is_async:
                await self._check_hit(read, in_bulk)
        self._schedule.has_checked_file = True

    async def _evidence(self, read: _Read, in_bulk: bool, is_async: bool) -> bytes | None:
        if read.source.is_async[in_bulk] and not is_async:
            return None
        try:
            return await self._checker_of(read.source).evidence(read.index, in_bulk, self._freeze)
        except Exception:  # A bad sample, which the read that asks for it will report.
            return None

    def _find(self, read: _Read, slot: int) -> None:
        source, index = read.source, wrappers.as_integer(read.index)
        if index is not None and index < 0:
            index += len(source.dataset)
        origin = (source.number, index), tuple(source.transforms())
        stamp, variant = self._stamp(source, index), self.store.variant
        read.tag = (*origin, stamp, *variant)
        entry = self.store.find(slot)
        if entry is None:
            return
        try:
            tag, sample = entries.unpack(entry)
        except Exception:  # Such as for a class that this process lacks, and others may have.
            read.replaces = self.store.is_kept
            return
        is_gone = len(stamp or ()) < len(tag[2] or ())  # Then the user vouches for its file.
        is_ours = tag[:2] == origin and (tag[2] == stamp or is_gone) and tag[3:] in ((), variant)
        if is_ours and source.is_usable(sample):
            read.is_hit, read.sample = True, sample
        else:
            read.replaces = True

    def _stamp(self, source: Source, index: int | None) -> Any:
        if not self.store.directory or index is None or (self._freeze and not self.store.is_kept):
            return None
        if source not in self._files:
            self._files[source] = SampleFiles(source.dataset)
        return self._files[source].stamp(index)

    def _is_wanted(self, read: _Read) -> bool:
        return read.slot is not None and self.store.takes_more()

    def _take(self, read: _Read, sample: Any, is_fixed: bool) -> None:
        read.sample, read.may_store = sample, is_fixed and read.slot is not None
        if sample is None or type(sample) is Whole or read.may_store:
            return
        if read.slot is None:
            self._warn_once("its index is no integer in the range that the cache was made for")
        elif self.store.takes_more():
            self._warn_once(
                "it varies, or loading it drew random numbers. If they are augmentation, move it "
                "to transform=. If they do not change the sample, pass freeze=True"
            )

    def _finish(self, read: _Read, transform: Transform) -> Any:
        """None stays None, which is how a dataset reports a bad sample."""
        if type(read.sample) is Whole:
            self._load_whole(read)
        if type(read.sample) is Deferred and read.is_hit:
            read.sample = read.sample.complete(read.source.dataset)
        elif type(read.sample) is Deferred:
            read.sample, read.may_store = self._keep_deferred(read), False
        sample = read.sample
        if not read.is_hit and sample is not None:
            sample = self._keep(read, needs_copy=transform is not None)
        return sample if sample is None or transform is None else transform(sample)

    def _load_whole(self, read: _Read) -> None:
        source = read.source
        if not source.runs_transforms:
            read.sample = source.fetch_whole(read.index)
            if not source.runs_transforms:
                self._warn_once("the dataset uses the result of its transform")
                return
            # From now on it is judged as any other dataset, with its transforms' generators.
            self._checkers.pop(source, None)
            if not self._is_wanted(read):
                return
        _run(self._load_one(read))

    def _keep(self, read: _Read, needs_copy: bool) -> Any:
        """The copy is so that a transform cannot change the dataset's own object."""
        may_store = read.may_store and read.source.is_usable(read.sample)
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
        if packed is not None:
            packed.detach()  # A transform may work in place.
        sample, kept = read.source.complete(deferred, read.index, read.may_store)
        if packed is not None and kept is not None:
            self._add(read, packed if kept is deferred else self._pack(read, sample) or packed)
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

"""Loads from one part of a cached dataset, and judges which of its samples may be stored."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from . import deferral, entries
from .deferral import CannotDefer, Deferred
from .watching import Attributes, Generators

# In each process, so many first misses are loaded twice, and after them one in `_TRIAL_EVERY`.
FIRST_TRIALS = 3
_TRIAL_EVERY = 128
# A reason for doubt allows so many more second loads.
_MOST_DOUBTS = 32
_AUDITS_FOR_A_CHANGE = 4
_FIRST_CHANGES = 8  # Each later one gets one audit, since there may be one at every step.

_CURE = (
    "Leave in the dataset what is the same in every epoch, and give the rest to the cache, which "
    "applies it at each read:\n\n"
    "    CachedDataset(dataset_without_augmentation, max_bytes, transform=augment)\n\n"
    "`augment` gets the whole sample, such as an (image, label) pair. To keep the first values on "
    "purpose, pass freeze=True."
)


class NotRepeatable(ValueError):
    """The dataset gave two values for one index. That is no fault of one sample."""


class IsAsync(BaseException):
    """A read that began without an event loop must begin again as a coroutine."""


class Whole:
    """A sample that is yet to be loaded with its transforms in place, so not on a fetch thread."""


class Changes(NamedTuple):
    """Whether the dataset, and whether its transforms, differ from what the cache was given."""

    in_dataset: bool
    in_transforms: bool
    written: Any = None  # See `Attributes.written`.


class Source:
    """`begin` comes before each read. Only `complete` and `load_whole` run transforms."""

    def __init__(self, dataset: Any, number: int, freeze: bool, first_trials: int) -> None:
        self.number = number  # Its place among the parts.
        self.dataset, self._freeze, self._first_trials = dataset, freeze, first_trials
        names = "__getitem__", "__getitems__"
        # For a read of one sample, and for a bulk read.
        self.is_async = [inspect.iscoroutinefunction(getattr(dataset, n, None)) for n in names]
        self._can_defer = True
        transforms = self._find_transforms()
        self._attributes = Attributes(dataset, 64, leaving_out=transforms)
        self._transforms = Attributes(transforms, 1024)
        self._refusal: str | None = None
        self.was_changed = False
        self._transforms_vary = False  # Then their results are not stored.
        self._transforms_changed = False  # Then those that were stored are not used either.
        self._pid, self._starting = 0, {os.getpid(): threading.Lock()}

    def _find_transforms(self) -> dict[str, Any]:
        return {} if self._freeze or self.is_async[0] else deferral.transforms_of(self.dataset)

    def _start_process(self) -> None:
        with self._starting.setdefault(pid := os.getpid(), threading.Lock()):
            if self._pid == pid:
                return
            self._loading: set[int] = set()
            self._reseeded: set[int] = set()
            self._misses = self._deferred_misses = self._hits = self._audits = 0
            self._doubts_left, self._change_count = _MOST_DOUBTS, 0
            self.is_unchecked = self.was_changed  # Since a change, against what is stored.
            self._look_again()
            if self.was_changed or self._generators.may_use_context:
                self._audits = _AUDITS_FOR_A_CHANGE
            self._pid = pid

    def _look_again(self) -> None:
        transforms = self._find_transforms()
        self.transform_names = tuple(transforms)
        is_split = bool(transforms) and self._can_defer
        self._twin = deferral.without_transforms(self.dataset) if is_split else None
        self._generators = Generators(self._twin if is_split else self.dataset)
        self._transform_generators = generators = Generators(transforms)
        self._transforms_vary |= generators.may_use_context or generators.may_use_entropy
        self._transforms_vary |= self._generators.may_use_context  # An audit needs their input.

    def changes(self) -> Changes:
        return Changes(
            self.was_changed or self._attributes.have_changed(),
            self._transforms_changed or self._transforms.have_changed(),
            self._attributes.written,
        )

    def inherit(self, changes: Changes) -> None:
        self.was_changed = changes.in_dataset
        self._transforms_changed = changes.in_dataset or changes.in_transforms
        self._attributes.share_written(changes.written)

    def begin(self) -> None:
        if self._pid != os.getpid():
            self._start_process()
        if self._refusal is not None:
            raise NotRepeatable(self._refusal)
        if self._freeze or self._loading:
            return
        if self._attributes.have_changed():
            self._attributes.accept()
            self.was_changed = self._transforms_changed = self.is_unchecked = True
            self._change_count += 1
            self._audits = _AUDITS_FOR_A_CHANGE if self._change_count <= _FIRST_CHANGES else 1
            self._look_again()

    async def _fetch(self, indices: Any, in_bulk: bool) -> Any:
        """Takes one index, or for a bulk read a list."""
        self._loading.add(id(token := object()))
        try:
            found = self.dataset.__getitems__(indices) if in_bulk else self._fetch_one(indices)
            if not inspect.isawaitable(found):
                return found
            if not self.is_async[in_bulk]:
                self.is_async[in_bulk] = True
                if inspect.iscoroutine(found):
                    found.close()
                raise IsAsync
            return await found
        finally:
            self._attributes.accept(as_its_own=True)
            self._loading.discard(id(token))

    def _fetch_one(self, index: Any) -> Any:
        if (twin := self._twin) is None:
            return self.dataset[index]
        try:
            return deferral.load(twin, index)
        except CannotDefer:
            return Whole()

    async def _fetch_sample(self, index: Any, in_bulk: bool) -> Any:
        return (await self._fetch([index], True))[0] if in_bulk else await self._fetch(index, False)

    async def evidence(self, index: Any, in_bulk: bool) -> bytes | None:
        """A fingerprint that any process gets for this sample. None if it is frozen and random."""
        generators, prints = self._generators, set()
        with generators.put_back(self._is_alone(in_bulk)):
            marks = generators.marks()
            for _ in range(2 if self._freeze else 1):
                sample = await self._fetch_sample(index, in_bulk)
                if sample is None or (self._freeze and generators.moved_since(marks)):
                    return None
                prints.add(entries.portable_fingerprint(sample))
        return prints.pop() if len(prints) == 1 else None

    def _is_alone(self, in_bulk: bool) -> bool:
        """Whether every draw during a load is that load's."""
        return threading.current_thread() is threading.main_thread() and not self.is_async[in_bulk]

    async def load(self, indices: Any, in_bulk: bool, is_wanted: bool) -> tuple[Any, bool]:
        """What the dataset gives, and whether it is seen to be the same each time."""
        if self._freeze or not is_wanted:
            return await self._fetch(indices, in_bulk), is_wanted
        generators, number = self._generators, self._misses
        self._misses += 1
        marks = generators.marks()
        found = await self._fetch(indices, in_bulk)
        moved = generators.moved_since(marks) - self._reseeded
        if type(found) is Whole or (in_bulk and not is_list_for(found, indices)):
            return found, False
        # `complete` gives a deferred sample its trial.
        is_trial = type(found) is not Deferred and self._is_trial(number)
        if not is_trial and (moved or generators.may_use_entropy) and self._doubts_left > 0:
            is_trial, self._doubts_left = True, self._doubts_left - 1
        if is_trial:
            first = entries.fingerprint(found[0]) if in_bulk else None
            moved -= await self._try_again(indices, found, in_bulk, moved)
            if in_bulk and entries.fingerprint(found[0]) != first:  # It reuses one buffer.
                with generators.put_back(self._is_alone(in_bulk)):
                    found = await self._fetch(indices, in_bulk)
        if number == 0:  # The first load may have made a generator.
            self._generators = Generators(self.dataset if self._twin is None else self._twin)
        if not self._is_alone(in_bulk):
            moved -= generators.globals
        return found, not moved

    def _is_trial(self, number: int) -> bool:
        return number < self._first_trials or number % _TRIAL_EVERY == _TRIAL_EVERY - 1

    async def _try_again(
        self, indices: Any, found: Any, in_bulk: bool, moved: set[int]
    ) -> set[int]:
        """Raises if a second load differs. Gives those of `moved` that the dataset seeds itself."""
        # Of a batch only one sample, which also shows whether it depends on the others.
        index, sample = (indices[-1], found[-1]) if in_bulk else (indices, found)
        first = entries.fingerprint(sample)
        if first is None or sample is None:
            return set()
        generators, is_alone = self._generators, self._is_alone(in_bulk)
        marks = generators.marks()
        with generators.put_back(is_alone):
            if is_alone:  # Only seeding brings them back. A load that draws nothing does not.
                generators.advance(moved)
            try:
                again = await self._fetch_sample(index, in_bulk)
            except Exception:  # The first load stands. A failure is no second value.
                return set()
            reseeded = moved - generators.moved_since(marks) if is_alone else set()
        if again is not None and entries.fingerprint(again) != first:
            self._refuse(f"gave two different samples for index {index!r}")
        self._reseeded |= reseeded
        return reseeded

    def _refuse(self, what: str) -> None:
        name = type(self.dataset).__name__
        self._refusal = f"{name} {what}, so CachedDataset would freeze what should vary. {_CURE}"
        raise NotRepeatable(self._refusal)

    def may_keep(self, sample: Any) -> bool:
        """False for what may be the result of transforms that have changed."""
        if type(sample) is Deferred or not self.transform_names:
            return True
        self._transforms_changed = self._transforms_changed or self._transforms.have_changed()
        return not self._transforms_changed

    def owes_audits(self) -> bool:
        return self._audits > 0 and not self._freeze

    def wants_audit(self) -> bool:
        """Whether to compare this hit with a new load, because what it depends on may differ."""
        self._hits += 1
        if self._freeze:
            return False
        if self._audits > 0:
            self._audits -= 1
            return True
        return self._generators.may_use_context and self._hits % _TRIAL_EVERY == 0

    async def audit(self, index: Any, stored: Any, in_bulk: bool) -> None:
        """Takes a copy of the entry that nobody else has."""
        try:
            with self._generators.put_back(self._is_alone(in_bulk)):
                fresh = await self._fetch_sample(index, in_bulk)
        except Exception:
            return
        if fresh is None or type(fresh) is Whole:
            return
        if type(fresh) is Deferred and type(stored) is not Deferred:
            return  # `may_keep` looks after these.
        before = entries.fingerprint(deferral.with_images(stored))
        if entries.fingerprint(fresh) not in (None, before):
            self._refuse(f"now gives another sample for index {index!r} than when it was stored")

    @property
    def runs_transforms(self) -> bool:
        """Whether transforms that were to be deferred have to run as it loads."""
        return bool(self.transform_names) and not self._can_defer

    def _stop_deferring(self) -> None:
        """From now on it is judged as any other dataset is."""
        if self._can_defer:
            self._can_defer, self._misses = False, 0
            self._look_again()

    async def load_whole(self, index: Any, is_wanted: bool) -> tuple[Any, bool]:
        """As `load`, for an index that gave a `Whole`."""
        if self._can_defer:
            sample = self.dataset[index]  # A bad sample raises here, and says nothing of the rest.
            if self._deferred_misses:
                return sample, False
            self._stop_deferring()
            if not is_wanted:
                return sample, False
        return await self.load(index, False, is_wanted)

    def complete(
        self, deferred: Deferred, index: Any, copy: Callable[[], Deferred] | None
    ) -> tuple[Any, Any]:
        """Transforms a miss. Gives the sample, and what may be stored: it, `deferred`, or None.

        `copy` makes copies of `deferred`, if it is to be stored.
        """
        if (twin := self._twin) is None:  # It was loaded ahead of a trial that failed.
            return self.dataset[index], None
        is_trial = self._is_trial(self._deferred_misses)
        generators = self._transform_generators
        is_in_doubt = copy is not None and not self._transforms_vary and self.may_keep(None)
        marks = generators.marks() if is_in_doubt else []
        if is_trial:
            sample, is_same = deferral.verify(deferred, twin, self.dataset, index)
            if not is_same:
                self._stop_deferring()
                return sample, None
        else:
            sample = deferred.complete(self.dataset)
        self._deferred_misses += 1
        if copy is None or not is_in_doubt:
            return sample, deferred
        if generators.moved_since(marks):
            self._transforms_vary = True
        elif is_trial:
            first = entries.fingerprint(sample)
            again = entries.fingerprint(copy().complete(self.dataset))
            self._transforms_vary = first is None or first != again
        if self._transforms.accept(as_its_own=True):
            # The first call may only set them up. Later writes are state, such as for a warm-up.
            self._transforms_vary |= self._deferred_misses > 1
            return sample, deferred
        return sample, deferred if self._transforms_vary else sample


def is_list_for(found: Any, indices: list[Any]) -> bool:
    return type(found) is list and len(found) == len(indices)

"""The cache's rule is that `dataset[i]` gives the same sample each time. The check loads it again.

A load that draws a random number is checked too, since its sample may only happen to be the usual
one. A few random samples are served and not stored. A dataset with mostly random ones is refused.
"""

from __future__ import annotations

import contextlib
import random
import threading
from collections import Counter
from typing import Any, NamedTuple, NoReturn

import torch

from shmloader._base import object_graph, rng

from . import comparison, deferral, entries
from .deferral import Deferred
from .source import Source, Whole

_MOST_DOUBTS = 32  # For each generator: the loads that drew from it, and came out equal.
_SURVEYED = 8

_CURE = (
    "Leave in the dataset what is the same in every epoch, and give the rest to the cache, which "
    "applies it at each read:\n\n"
    "    CachedDataset(dataset_without_augmentation, max_bytes, transform=augment)\n\n"
    "`augment` gets the whole sample, such as an (image, label) pair. To keep the first values on "
    "purpose, pass freeze=True."
)


class NotRepeatable(ValueError):
    """The dataset gave two values for one index. That is no fault of one sample."""


class _SecondLoad(NamedTuple):
    is_equal: bool
    has_drawn: bool

    @property
    def is_fixed(self) -> bool:
        return self.is_equal and not self.has_drawn


class Checker:
    """Checks the loads of one source in one process. Generators are known by their position."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._generators: list[Any] = list(rng.GLOBAL)
        self._has_loaded = False
        self._threads: set[int | None] = set()  # Those of the user's that have loaded.
        self._reseeded: set[int] = set()  # Generators that the dataset seeds before it draws.
        self._doubts: Counter[int] = Counter()
        self._differences = 0
        self._checks_every_miss = False
        self._refusal: str | None = None
        self._find_generators()

    def _find_generators(self) -> None:
        for _, part in object_graph.reachable(self._source.loading_part(), "", most_items=64):
            is_own = rng.is_generator(part) and not rng.is_global(part)
            if is_own and not any(part is each for each in self._generators):
                self._generators.append(part)

    def _states(self) -> list[Any]:
        return list(map(rng.capture, self._generators))

    def _moved_since(self, states: list[Any]) -> set[int]:
        generators = enumerate(zip(self._generators, states, strict=False))
        return {at for at, pair in generators if at not in self._reseeded and not rng.is_at(*pair)}

    def _is_alone(self, in_bulk: bool) -> bool:
        """Whether every draw during a load is that load's."""
        thread = threading.current_thread()
        if self._source.is_async[in_bulk] or thread.name.startswith("shmloader-"):
            return False
        self._threads.add(thread.ident)
        return thread is threading.main_thread() or len(self._threads) == 1

    def _leaving_no_draws(self, in_bulk: bool) -> contextlib.AbstractContextManager[None]:
        """Beside other threads, putting a generator back would make their draws repeat."""
        is_main = threading.current_thread() is threading.main_thread()
        return rng.rewound(self._generators if is_main and self._is_alone(in_bulk) else ())

    async def _watched(self, indices: Any, in_bulk: bool) -> tuple[Any, set[int]]:
        """What the source gives, and the generators that have moved meanwhile."""
        states = self._states()
        found = await self._source.fetch(indices, in_bulk)
        moved = self._moved_since(states)
        if not self._has_loaded:  # The first load may have made a generator.
            self._has_loaded = True
            self._find_generators()
        return found, moved

    async def _watched_sample(self, index: Any, in_bulk: bool) -> tuple[Any, set[int]]:
        found, moved = await self._watched([index] if in_bulk else index, in_bulk)
        return found[0] if in_bulk else found, moved

    async def load(self, indices: Any, in_bulk: bool, is_due: bool) -> tuple[Any, list[bool]]:
        """Loads a miss, or in bulk a list. Gives that, and whether each sample may be stored."""
        found, moved = await self._watched(indices, in_bulk)
        if type(found) is Whole or (in_bulk and not is_list_for(found, indices)):
            return found, [False]
        pairs = list(zip(indices, found, strict=True)) if in_bulk else [(indices, found)]
        is_in_doubt = any(self._doubts[at] < _MOST_DOUBTS for at in moved)
        # Other threads draw too, so beside them only a second load can tell.
        may_store = [not (moved and self._is_alone(in_bulk))] * len(pairs)
        if not (is_due or is_in_doubt or self._checks_every_miss):
            return found, may_store
        prints = [entries.fingerprint(sample) for _, sample in pairs]
        differences = self._differences
        # The last sample has left the generators as they are, which tells whether it seeds them.
        for at in reversed(range(len(pairs))):
            if pairs[at][1] is not None:
                may_store[at] = await self._is_fixed(pairs[at][0], prints[at], in_bulk, moved)
            moved -= self._reseeded
            if not (moved or self._checks_every_miss):
                may_store[:at] = [True] * at
                break
        if differences == self._differences:
            self._doubts.update(moved)
        if entries.fingerprint(pairs[0][1]) != prints[0]:  # The dataset reuses one buffer.
            with self._leaving_no_draws(in_bulk):
                found = await self._source.fetch(indices, in_bulk)
        return found, may_store

    async def confirms(self, index: Any, stored: Any, in_bulk: bool) -> bool:
        """Checks a hit. Raises if the sample has changed, and gives False if it is now random.

        `stored` is a copy of the entry that nobody else has.
        """
        with self._leaving_no_draws(in_bulk):
            try:
                fresh, moved = await self._watched_sample(index, in_bulk)
                if type(fresh) is Whole:
                    if type(stored) is Deferred:
                        return False
                    fresh = self._source.dataset[index]
            except NotRepeatable:  # The dataset holds another cache.
                raise
            except Exception:  # A failure is no second value: the sample's file may be gone.
                return True
            if fresh is None:
                return False
            first = entries.fingerprint(fresh)
            if type(fresh) is Deferred and type(stored) is not Deferred:
                is_equal = comparison.are_equal(fresh.complete(self._source.dataset), stored)
            else:
                is_equal = comparison.are_equal(fresh, deferral.with_images(stored))
            if is_equal and not (moved and self._is_alone(in_bulk)):
                return True
            if not await self._is_fixed(index, first, in_bulk, moved):
                return False
        if not is_equal:
            self._refuse(f"now gives another sample for index {index!r} than when it was stored")
        return True

    async def evidence(self, index: Any, in_bulk: bool, is_frozen: bool) -> bytes | None:
        """A fingerprint that any process gets for this sample. None if the sample is random."""
        with self._leaving_no_draws(in_bulk):
            sample, moved = await self._watched_sample(index, in_bulk)
            if sample is None or (is_frozen and moved):
                return None
            found = entries.portable_fingerprint(sample)
            if is_frozen or moved:
                again = await self._source.fetch_sample(index, in_bulk)
                if entries.portable_fingerprint(again) != found:
                    return None
        return found

    async def _is_fixed(
        self, index: Any, first: int | None, in_bulk: bool, moved: set[int]
    ) -> bool:
        """`first` is the fingerprint of a load that has just moved those generators."""
        second = await self._load_again(index, first, in_bulk, moved)
        if second.is_equal:
            return second.is_fixed
        self._differences += 1
        if in_bulk and not await self._is_random(index, in_bulk):
            self._refuse(f"gave another sample for index {index!r} in a batch than alone")
        # With no draw to show which samples are random, only second loads keep them out.
        self._checks_every_miss |= not second.has_drawn
        is_power_of_two = self._differences & (self._differences - 1) == 0
        if is_power_of_two and await self._is_mostly_random(in_bulk):
            self._refuse(f"gave two different samples for index {index!r}")
        return False

    async def _load_again(
        self, index: Any, first: int | None, in_bulk: bool, moved: set[int]
    ) -> _SecondLoad:
        is_alone, after_first = self._is_alone(in_bulk), self._states()
        with self._leaving_no_draws(in_bulk):
            if is_alone:  # Only seeding brings them back to where the first load left them.
                for at in moved:
                    _advance(self._generators[at])
            try:
                again, drawn = await self._watched_sample(index, in_bulk)
            except Exception:  # A failure is no second value.
                return _SecondLoad(is_equal=True, has_drawn=is_alone and bool(moved))
            if is_alone:
                self._reseeded |= (moved & drawn) - self._moved_since(after_first)
        is_equal = again is None or entries.fingerprint(again) == first
        return _SecondLoad(is_equal, has_drawn=is_alone and bool(drawn - self._reseeded))

    async def _is_random(self, index: Any, in_bulk: bool) -> bool:
        with self._leaving_no_draws(in_bulk):
            sample, moved = await self._watched_sample(index, in_bulk)
            second = await self._load_again(index, entries.fingerprint(sample), in_bulk, moved)
        return not second.is_fixed

    async def _is_mostly_random(self, in_bulk: bool) -> bool:
        """Tries samples from all over the dataset, because unreadable files may lie together."""
        dataset = self._source.dataset
        count = len(dataset) if hasattr(dataset, "__len__") else 0
        indices = random.Random(self._differences).sample(range(count), min(count, _SURVEYED))
        fixed = 0
        for index in indices:
            with contextlib.suppress(Exception):  # A bad sample.
                fixed += not await self._is_random(index, in_bulk)
            if 2 * fixed >= len(indices):
                return False
        return True

    def _refuse(self, what: str) -> NoReturn:
        name = type(self._source.dataset).__name__
        self._refusal = f"{name} {what}, so CachedDataset would freeze what should vary. {_CURE}"
        raise NotRepeatable(self._refusal)

    def raise_if_refused(self) -> None:
        if self._refusal is not None:
            raise NotRepeatable(self._refusal)


def _advance(generator: Any) -> None:
    if isinstance(generator, torch.Generator):
        rng.draw_bytes(generator, 1)
    else:
        generator.random()


def is_list_for(found: Any, indices: list[Any]) -> bool:
    return type(found) is list and len(found) == len(indices)

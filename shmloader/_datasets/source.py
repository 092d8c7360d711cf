"""Loads from one part of a cached dataset, with its transforms deferred where that is possible."""

from __future__ import annotations

import inspect
import operator
from typing import Any

from . import deferral, fixed_transforms
from .deferral import CannotDefer, Deferred

# So many first misses, and then one in `_VERIFY_EVERY`, are also loaded with their transforms.
_FIRST_VERIFIED = 3
_VERIFY_EVERY = 251


class IsAsync(BaseException):
    """A read that began without an event loop must begin again as a coroutine."""


class Whole:
    """A sample that is yet to be loaded with its transforms in place, so not on a fetch thread."""


class Source:
    """`fetch` is safe on any thread. `complete` and `fetch_whole` run the transforms."""

    def __init__(self, dataset: Any, number: int, freeze: bool) -> None:
        self.dataset, self._freeze = dataset, freeze
        self.number = number  # Its place among the parts.
        names = "__getitem__", "__getitems__"
        # For a read of one sample, and for a bulk read.
        self.is_async = [inspect.iscoroutinefunction(getattr(dataset, n, None)) for n in names]
        self._can_defer = True
        self._completed = 0
        self._twin: Any = None
        self._twins_values: list[Any] = []
        self.first_settings = fixed_transforms.settings_of(self.transforms())

    def transforms(self) -> dict[str, Any]:
        return {} if self._freeze or self.is_async[0] else deferral.transforms_of(self.dataset)

    @property
    def runs_transforms(self) -> bool:
        """Whether transforms that were to be deferred have to run as it loads."""
        return not self._can_defer and bool(self.transforms())

    def loading_part(self) -> Any:
        """The dataset, or a shallow copy of it whose transforms are deferred."""
        if not (self._can_defer and self.transforms()):
            return self.dataset
        values, old = list(vars(self.dataset).values()), self._twins_values
        if len(values) != len(old) or not all(map(operator.is_, values, old)):
            self._twin, self._twins_values = deferral.without_transforms(self.dataset), values
        return self._twin

    async def fetch(self, indices: Any, in_bulk: bool) -> Any:
        """Takes one index, or for a bulk read a list."""
        found = self.dataset.__getitems__(indices) if in_bulk else self._fetch_one(indices)
        if not inspect.isawaitable(found):
            return found
        if not self.is_async[in_bulk]:
            self.is_async[in_bulk] = True
            if inspect.iscoroutine(found):
                found.close()
            raise IsAsync
        return await found

    async def fetch_sample(self, index: Any, in_bulk: bool) -> Any:
        return (await self.fetch([index], True))[0] if in_bulk else await self.fetch(index, False)

    def _fetch_one(self, index: Any) -> Any:
        if (part := self.loading_part()) is self.dataset:
            return self.dataset[index]
        try:
            return deferral.load(part, index)
        except CannotDefer:
            return Whole()

    def fetch_whole(self, index: Any) -> Any:
        """For an index that gave a `Whole`. If no sample could be deferred yet, none will be."""
        sample = self.dataset[index]  # A bad sample raises here, and says nothing of the rest.
        if not self._completed:
            self._can_defer = False
        return sample

    def is_usable(self, stored: Any) -> bool:
        """False for the result of transforms that have changed, or a split that proved wrong."""
        if type(stored) is Deferred:
            return self._can_defer
        transforms = self.transforms()
        return not transforms or fixed_transforms.settings_of(transforms) == self.first_settings

    def complete(self, deferred: Deferred, index: Any, is_fixed: bool) -> tuple[Any, Any]:
        """Transforms a miss. Gives the sample, and what may be stored: it, `deferred`, or None."""
        if (twin := self.loading_part()) is self.dataset:  # It was loaded before the split failed.
            return self.dataset[index], None
        number = self._completed
        if is_fixed and (number < _FIRST_VERIFIED or number % _VERIFY_EVERY == 0):
            sample, is_same = deferral.verify(deferred, twin, self.dataset, index)
            if not is_same:
                self._can_defer = False
                return sample, None
        else:
            sample = deferred.complete(self.dataset)
        self._completed += is_fixed
        keeps_result = fixed_transforms.are_fixed(self.transforms()) and self.is_usable(sample)
        return sample, sample if keeps_result else deferred

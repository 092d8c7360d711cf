"""Holds an epoch to `max_bad_samples`. An index counts once, however often the sampler gives it."""

from __future__ import annotations

import io
import pickle
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from shmloader._stats import BadSample, Meter
from shmloader._transport import EMPTY, ERROR, Answer

from .epoch_plan import EpochPlan

# An endless sampler that gives only bad indices would otherwise keep the loop waiting for ever.
_MOST_FRUITLESS_BATCHES = 1000
_ARRAYS = (torch.Tensor, np.ndarray, np.generic)


class BadSampleBudget:
    """Counts one epoch's bad indices."""

    def __init__(self, plan: EpochPlan, meter: Meter) -> None:
        self._plan, self._meter = plan, meter
        self._listed: set[Hashable] = set()  # The keys of the indices in the meter's list.
        self._counted: set[Hashable] = set()  # The listed keys, less those whose batch raised.
        # How many batches in a row had only counted indices, and how many the loop had by then.
        self._fruitless = self._delivered = 0

    def charge(self, answer: Answer) -> int:
        """Returns how much the answer adds to the epoch's count.

        The answer becomes an error if the loop cannot go on without its bad samples.
        """
        plan, meter = self._plan, self._meter
        found = {_key_of(index): BadSample(index, why.rebuild()) for index, why in answer.bad}
        is_first, allowed = not meter.bad_samples, plan.options.max_bad_samples
        meter.bad_samples += [sample for key, sample in found.items() if key not in self._listed]
        self._listed.update(found)
        new = found.keys() - self._counted
        before, after = len(self._counted), len(self._counted) + len(new)
        added = max(after, plan.bad_that_may_recur) - max(before, plan.bad_that_may_recur)
        if plan.bad_count + added > allowed:
            problem = f"More than max_bad_samples={allowed} samples were bad in this epoch"
            if (earlier := plan.bad_count + added - len(meter.bad_samples)) > 0:
                problem += f", {earlier} of them before it was resumed"
            _fail(answer, problem, meter.bad_samples)
        elif answer.kind == EMPTY and plan.world_size > 1:
            problem = (
                "Every sample of a batch was bad. Dropping it would leave this rank a batch short, "
                "and the other ranks would hang waiting for it. Repair or remove these, or use "
                "larger batches"
            )
            _fail(answer, problem, list(found.values()))
        elif answer.kind == EMPTY and not new and self._count_fruitless_batch():
            problem = f"The sampler gave only bad samples for {self._fruitless} batches in a row"
            _fail(answer, problem, meter.bad_samples)
        else:
            if is_first:
                warnings.warn(
                    f"A bad sample was left out of its batch: {meter.bad_samples[0]}\nUp to "
                    f"{allowed} may be in this epoch, with no further warning. "
                    "loader.stats().bad_samples lists them.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self._counted |= new
        return added

    def _count_fruitless_batch(self) -> bool:
        """Counts a batch of only known bad indices. Returns whether too many came in a row."""
        if (delivered := sum(self._meter.batches)) != self._delivered:
            self._fruitless, self._delivered = 0, delivered
        self._fruitless += 1
        return self._fruitless >= _MOST_FRUITLESS_BATCHES


def _fail(answer: Answer, problem: str, samples: list[BadSample]) -> None:
    answer.kind = ERROR
    answer.value = RuntimeError("\n  ".join([f"{problem}:", *map(str, samples)]))
    answer.value.__cause__ = samples[-1].error


def _key_of(index: Any) -> Hashable:
    """Returns a key that is equal for indices of equal value, because workers send back copies."""
    if isinstance(index, _ARRAYS):
        index = index.tolist()
    if index is None or isinstance(index, (int, float, str, bytes)):
        return index
    if isinstance(index, (list, tuple)):
        return tuple(map(_key_of, index))
    if isinstance(index, (set, frozenset)):
        return frozenset(map(_key_of, index))
    if isinstance(index, dict):
        return frozenset(map(_key_of, index.items()))
    try:
        _ValuePickler(pickled := io.BytesIO()).dump(index)
    except Exception:  # Only without workers. The meter's list keeps the index, and so its id.
        return object, id(index)
    return object, pickled.getvalue()


class _ValuePickler(pickle.Pickler):
    def persistent_id(self, part: Any) -> Any:
        """A tensor's own pickle holds an address, and a local class has no pickle."""
        if isinstance(part, torch.Tensor):
            return [part.tolist()]
        return id(part) if isinstance(part, type) else None

"""Iterates a StatefulDataLoader's samplers so that a pass can be continued from any batch."""

from __future__ import annotations

import array
import copy
import itertools
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler

from shmloader._fetch import dataset_state

from .sampler_state import Samplers, Shuffler

Snapshot = dict[str, Any]


class SamplerRun:
    """One pass over the samplers. A mark says how to get back to just before a given batch.

    It has the samplers as they were at the `start`, perhaps a `later` snapshot, and a checksum of
    the indices so far, by which a sampler that does not repeat itself is noticed.
    """

    def __init__(
        self,
        samplers: Samplers,
        seed: int,
        every: int,
        mark: dict[str, Any] | None,
        verify: bool,
        rest: tuple[int, list[int]] | None = None,
    ) -> None:
        """`rest` is a position and the indices from there on, which replace the sampler's."""
        self._origin = rest[0] if rest else 0
        self._rest = rest[1] if rest else None
        self._samplers = samplers
        self._seed = seed
        self._every = every
        self._verify = verify
        self._resumes = mark is not None
        if mark is None:
            start = {"states": samplers.states(), "generators": samplers.generators()}
            mark = {"position": 0, "crc": 0, "start": start, "later": None}
        self._first = mark
        self.marks: dict[int, dict[str, Any]] = {mark["position"]: mark}
        self.exhausted = False

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        first = self._first
        goal, later = first["position"], first["later"]
        pulled = self._open(later) if later else []
        # A sampler's state need not say how far it is. Then it goes on with another batch.
        if not pulled or (self._verify and extend_crc(0, pulled[0]) != later["next_crc"]):
            later = None
            pulled = self._open(first["start"] if self._resumes else None)
        position, crc = (later["position"], later["crc"]) if later else (self._origin, 0)
        while pulled:
            position, crc = position + 1, extend_crc(crc, pulled[0])
            if self._verify and position == goal and crc != first["crc"]:
                _warn_of_other_order()
            if position > goal:
                self.marks[position] = {**first, "position": position, "crc": crc, "later": later}
                yield position - 1, pulled[0]
            is_due = self._every and position >= goal and position % self._every == 0
            snapshot = self._snapshot() if is_due else None
            pulled = self._pull()
            # A snapshot counts only if a batch follows: at its end, a sampler may have rewound.
            if snapshot and pulled:
                later = {**snapshot, "position": position, "crc": crc}
                later["next_crc"] = extend_crc(0, pulled[0])
                if position in self.marks:
                    self.marks[position] = {**self.marks[position], "later": later}
        self.exhausted = True

    def _open(self, snapshot: Snapshot | None) -> list[Any]:
        """Starts the samplers, and pulls the first task."""
        samplers = self._samplers
        self._shuffler = Shuffler(torch.get_default_device())
        self._shuffler.manual_seed(self._seed)
        if snapshot is not None:
            samplers.set_generators(snapshot["generators"])
            samplers.set_states(snapshot["states"], finished="position" not in snapshot)
        outer = samplers.chain[0]
        self._inner = outer.sampler if type(outer) is BatchSampler else outer
        with samplers.shuffling_from(self._shuffler):
            self._source = self._tasks = iter(self._inner if self._rest is None else self._rest)
        if snapshot is not None and "iterator" in snapshot:
            dataset_state.load(self._source, snapshot["iterator"])
        if self._inner is not outer:
            self._tasks = iter(BatchSampler(self._source, outer.batch_size, outer.drop_last))
        return self._pull()

    def _pull(self) -> list[Any]:
        """The next task, or nothing."""
        with self._samplers.shuffling_from(self._shuffler):
            return list(itertools.islice(self._tasks, 1))

    def _snapshot(self) -> Snapshot | None:
        """None unless the sampler that is being read, or its iterator, has a state."""
        source: Any = self._source
        samplers = self._samplers
        if not (dataset_state.is_stateful(source) or dataset_state.is_stateful(self._inner)):
            return None
        snapshot: Snapshot = {"states": samplers.states(), "generators": samplers.generators()}
        if dataset_state.is_stateful(source) and source is not self._inner:
            snapshot["iterator"] = copy.deepcopy(source.state_dict())
        return snapshot


def extend_crc(crc: int, indices: Any) -> int:
    try:
        return zlib.crc32(array.array("q", indices if type(indices) is list else [indices]), crc)
    except (TypeError, OverflowError):
        return crc


def _warn_of_other_order() -> None:
    warnings.warn(
        "The sampler gives another order than before the state was saved, so this epoch may "
        "repeat or miss samples. Give it state_dict() and load_state_dict(), or a random "
        "generator of its own as an attribute.",
        stacklevel=2,
    )

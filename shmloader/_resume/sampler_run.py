"""Iterates a StatefulDataLoader's samplers so that an epoch can be continued from any batch."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler

from shmloader._base import seeding
from shmloader._fetch import dataset_state, digests

from .record import Record
from .sampler_state import Samplers, Shuffler

Snapshot = dict[str, Any]


def checksum_of(attributes: digests.Digest) -> int | None:
    """None if one of them cannot be read."""
    if digests.UNKNOWN in attributes.values():
        return None
    return digests.extend_by_indices(0, list(attributes.values()))


class SamplerRun:
    """One epoch of the samplers. A mark says how to get back to just before a given batch.

    It has the samplers as they were at the `start`, perhaps a `later` snapshot, and a checksum of
    the indices so far, by which a sampler that does not repeat itself is noticed.
    """

    def __init__(
        self, samplers: Samplers, record: Record, every: int, verify: bool, rest: list[int] | None
    ) -> None:
        """`rest` replaces the sampler's indices in an epoch that was resized."""
        self._samplers, self._record, self._every, self._rest = samplers, record, every, rest
        self._verify = verify
        mark = record["mark"]
        if mark is None:
            start = {"states": samplers.states(), "generators": samplers.generators()}
            mark = {"position": 0, "crc": 0, "start": start, "later": None, "only_ints": False}
        self._first = mark
        self._ownerless: dict[str, str] = {}
        self._private: seeding.PrivateGenerators | None = None
        self.marks: dict[int, dict[str, Any]] = {mark["position"]: mark}
        self.exhausted = False
        self.generators_at_start = mark["start"]["generators"]
        self.progress = 0, 0  # How many tasks the samplers have given, and their checksum.
        self.attributes_at_start: int | None = None  # Their checksum, once the run has begun.
        # An attribute that they have changed as they ran, and the checksum of all since.
        self.change: tuple[str, int | None] | None = None

    def expect_owners(self, generators: dict[str, str]) -> None:
        """Takes those of a state. A sampler may make one of them only when it starts."""
        resumes = self._record["mark"] is not None
        saved = self._first["start"]["generators"] if resumes else generators
        self._ownerless = self._samplers.without_owner(saved)
        if not resumes:
            self._first["start"]["generators"] |= self._ownerless

    def has_drawn(self) -> bool:
        """Whether the samplers have used the global generators."""
        return self._private is not None and self._private.were_used()

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        first = self._first
        goal, later = first["position"], first["later"]
        before = self._samplers.attributes()
        self.attributes_at_start = checksum_of(before)
        pulled = self._open(later) if later else []
        # A sampler's state need not say how far it is. Then it goes on with another batch.
        if not pulled or (self._verify and self._extend(0, pulled[0]) != later["next_crc"]):
            later, pulled = None, self._open_at_start()
        if later:
            position, crc = later["position"], later["crc"]
        else:
            position, crc = 0 if self._rest is None else self._record["resized"]["first_batch"], 0
        self._note_changes(before)
        while pulled:
            self.progress = position, crc = position + 1, self._extend(crc, pulled[0])
            if self._verify and position == goal and crc != first["crc"]:
                raise self._other_order()
            if position >= goal:
                self.marks[position] = {**first, "position": position, "crc": crc, "later": later}
            if position > goal:
                yield position - 1, pulled[0]
            is_due = self._every and position >= goal and position % self._every == 0
            snapshot = self._snapshot() if is_due else None
            pulled = self._pull()
            # A snapshot counts only if a batch follows: at its end, a sampler may have rewound.
            if snapshot and pulled:
                later = {**snapshot, "position": position, "crc": crc}
                later["next_crc"] = self._extend(0, pulled[0])
                if position in self.marks:
                    self.marks[position] = {**self.marks[position], "later": later}
        if self._verify and position < goal:
            raise self._other_order()
        self._note_changes(before)
        self.exhausted = True

    def _note_changes(self, before: digests.Digest) -> None:
        now = self._samplers.attributes()
        changed = (
            path for path, crc in now.items() if crc == digests.UNKNOWN or before.get(path) != crc
        )
        path = next(itertools.chain(changed, sorted(before.keys() - now.keys())), None)
        self.change = None if path is None else (path, checksum_of(now))

    def _extend(self, crc: int, indices: Any) -> int:
        return digests.extend_by_indices(crc, indices, self._first["only_ints"])

    def _open_at_start(self) -> list[Any]:
        start = self._first["start"]
        epochs = self._samplers.epochs() if self._ownerless else []
        pulled = self._open(start if self._record["mark"] else None)
        if not self._ownerless:
            return pulled
        self._samplers = self._samplers.found_again()
        if lost := self._samplers.without_owner(self._ownerless):
            epoch = self._record["epoch"] + (self._record["mark"] is not None)
            raise ValueError(
                f"The state has the random generator sampler{next(iter(lost))}, which this "
                "loader's sampler lacks, so its order cannot be repeated. Use the sampler that "
                f"saved it. To go on from the next epoch, call loader.set_epoch({epoch}) on a new "
                "loader, in place of loading the state."
            )
        self._samplers.set_epochs(epochs)
        return self._open(start)

    def _open(self, snapshot: Snapshot | None) -> list[Any]:
        """Starts the samplers, and pulls the first task."""
        samplers = self._samplers
        self._shuffler = Shuffler(torch.get_default_device())
        self._shuffler.manual_seed(self._record["seed"] + 1)
        if samplers.may_draw and self._record["global_seeds"]:
            self._private = seeding.PrivateGenerators(self._record["global_seeds"])
        if snapshot is not None:
            samplers.set_generators(snapshot["generators"])
            samplers.set_states(snapshot["states"], finished="position" not in snapshot)
        outer = samplers.chain[0]
        self._inner = outer.sampler if type(outer) is BatchSampler else outer
        with samplers.shuffling_from(self._shuffler), self._private or contextlib.nullcontext():
            self._source = self._tasks = iter(self._inner if self._rest is None else self._rest)
        if snapshot is not None and "iterator" in snapshot:
            dataset_state.load(self._source, snapshot["iterator"])
        if self._inner is not outer:
            self._tasks = iter(BatchSampler(self._source, outer.batch_size, outer.drop_last))
        return self._pull()

    def _pull(self) -> list[Any]:
        """The next task, or nothing."""
        private = self._private or contextlib.nullcontext()
        with self._samplers.shuffling_from(self._shuffler), private:
            return list(itertools.islice(self._tasks, 1))

    def _snapshot(self) -> Snapshot | None:
        """None unless the sampler that is being read, or its iterator, has all of its state."""
        source: Any = self._source
        samplers = self._samplers
        has_state = dataset_state.is_stateful(source) or dataset_state.is_stateful(self._inner)
        if not has_state or self.has_drawn():
            return None
        snapshot: Snapshot = {"states": samplers.states(), "generators": samplers.generators()}
        if dataset_state.is_stateful(source) and source is not self._inner:
            snapshot["iterator"] = copy.deepcopy(source.state_dict())
        return snapshot

    def _other_order(self) -> ValueError:
        epoch = self._record["epoch"]
        return ValueError(
            "The sampler gives another order than before the state was saved, so the rest of "
            f"epoch {epoch} would repeat some samples and lose others. Have it shuffle in "
            "__iter__, from a global generator or from one that is its attribute, or give it "
            "state_dict() and load_state_dict(). To go on from the next epoch, call "
            f"loader.set_epoch({epoch + 1})."
        )

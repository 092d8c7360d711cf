"""Follows one worker's copy of an iterable dataset, and brings it back to a saved place.

A stream's random generators run freely, because it may shuffle alike in all workers and then take
its share. So a resume has to restore their states, and it proves that by repeating a saved batch.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from shmloader._base import rng, seeding
from shmloader._transport import END, Job, Start

from . import dataset_state, digests
from .seeded_draws import BY_BATCHES, BY_ITER, SeededDraws

Snapshot = dict[str, Any]


class Runner(Protocol):
    """The methods of `BatchRunner` through which a stream reads its dataset."""

    def open(self, snapshot: Snapshot | None, around_iter: AbstractContextManager[Any]) -> None: ...
    def load(self, indices: Any) -> Any: ...
    def produce(
        self, batch_index: int, indices: Any, param: Any, load: Callable[[Any], Any]
    ) -> tuple[int, Any]: ...
    def snapshot(self, at_end: bool) -> Snapshot | None: ...


class StreamStart(NamedTuple):
    """What a StatefulDataLoader adds to `Start` for an iterable dataset."""

    seeds: list[int] | None  # For the global generators, if the stream runs without workers.
    lasts: bool  # Whether the worker lives on into the next epoch.
    generators: dict[str, str]  # The generator states in which such a worker ended the last epoch.
    # The rest is for a resume.
    origin: Snapshot | None  # The dataset as the epoch found it.
    delivered: int  # How many batches the loop has had.
    digest: digests.Digest | None  # The checksums of the delivered batches.
    num_workers: int
    placeholders: Any  # What the sampler gives for each batch.
    params: dict[int, Any]  # The results of `batch_param_fn`, by batch index.


class Stream:
    """Call `begin` first. Then `next` makes each batch, with a report for the loader's state."""

    def __init__(self, job: Job, start: Start, is_in_worker: bool) -> None:
        self._job, self._start = job, start
        self._plan: StreamStart = start.stream
        self._context: AbstractContextManager[Any] = nullcontext()
        if self._plan.seeds and not is_in_worker:
            self._context = seeding.PrivateGenerators(self._plan.seeds)
        # `batch_seed` seeds the global generators for each batch, so they have no state to save.
        self._owns_global = not start.seed_key and (is_in_worker or bool(self._plan.seeds))
        self._may_trust_state = not dataset_state.omits_buffer(job.dataset)
        self._takes_snapshots = self._may_trust_state and bool(start.snapshot_every)
        self._draws = SeededDraws({})
        self._count = 0
        self._digest: digests.Digest = {}
        self._refusal: str | None = None
        # Checksums of a dataset that outlives the epoch: before its first batch, and after it.
        self._attributes: list[digests.Digest] = []
        if (self._plan.lasts or not is_in_worker) and not dataset_state.is_stateful(job.dataset):
            self._attributes.append(digests.of_attributes(job.dataset))

    def begin(self, runner: Runner) -> None:
        with self._context:
            self._find_generators()
            self._set_generators(self._plan.generators)
            self._at_start = {path: rng.capture(each) for path, each in self._generators.items()}
            self._drawn = set(self._plan.generators)
            self._resume(runner, self._start.snapshot)

    def next(
        self, runner: Runner, batch_index: int, placeholders: Any, param: Any
    ) -> tuple[int, Any, Snapshot]:
        if self._refusal:
            raise ValueError(self._refusal)
        with self._context:
            kind, batch = self._step(runner, batch_index, placeholders, param)
            if kind == END:  # The next epoch may start from this state.
                is_due = self._may_trust_state
            else:
                is_due = self._takes_snapshots and self._count % self._start.snapshot_every == 0
            snapshot = runner.snapshot(at_end=kind == END) if is_due else None
            generators = self._drawn_states() if snapshot or self._plan.lasts else {}
        report: Snapshot = {"digest": self._digest, "generators": generators, "snapshot": snapshot}
        if kind == END and len(self._attributes) == 2:
            report["change"] = self._lasting_change()
        return kind, batch, report

    def _lasting_change(self) -> str | None:
        """Names an attribute that changed as the stream started and then stayed: no position."""
        before, started = self._attributes
        now = digests.of_attributes(self._job.dataset)
        return next(
            (at for at in now if before.get(at, now[at]) != now[at] == started.get(at)), None
        )

    def _step(
        self, runner: Runner, batch_index: int, placeholders: Any, param: Any
    ) -> tuple[int, Any]:
        def load(indices: Any) -> Any:
            with self._counting_draws(BY_BATCHES):
                return runner.load(indices)

        self._count += 1
        kind, batch = runner.produce(batch_index, placeholders, param, load)
        if len(self._attributes) == 1:
            self._attributes.append(digests.of_attributes(self._job.dataset))
        if kind != END:
            self._digest = digests.extend(self._digest, batch)
        return kind, batch

    def _counting_draws(self, name: str) -> AbstractContextManager[Any]:
        is_needed = self._start.seed_key and self._takes_snapshots
        return self._draws.counting(name) if is_needed else nullcontext()

    def _find_generators(self) -> None:
        self._generators = rng.held_by(dataset=self._job.dataset, collate_fn=self._job.collate_fn)
        if self._owns_global:
            self._generators |= rng.BY_NAME

    def _set_generators(self, states: dict[str, str]) -> None:
        for path in states.keys() & self._generators.keys():
            rng.load(self._generators[path], states[path])

    def _drawn_states(self) -> dict[str, str]:
        """The states of the generators that the stream has used."""
        for path in self._generators.keys() - self._drawn:
            if not rng.is_at(self._generators[path], self._at_start.get(path)):
                self._drawn.add(path)
        used = self._drawn & self._generators.keys()
        states = {path: rng.dump(self._generators[path]) for path in sorted(used)}
        return states | self._draws.checksums

    def _resume(self, runner: Runner, saved: Snapshot | None) -> None:
        if saved is None or not saved["generators"]:
            self._open(runner, saved, {})
        elif saved["ended"]:
            self._open(runner, saved, saved["generators"])
        else:
            for snapshot, generators in self._ways_back(saved):
                self._open(runner, snapshot, generators)
                self._replay(runner, saved["count"])
                if self._digest == saved["digest"] and self._drawn_states() == saved["generators"]:
                    break
            self._verify(saved["digest"])
            self._set_generators(saved["generators"])
        self._replay(runner, self._plan.delivered)
        self._verify(self._plan.digest)

    def _ways_back(self, saved: Snapshot) -> Iterator[tuple[Snapshot | None, dict[str, str]]]:
        """Places to start from, and generator states to start with, the nearest first."""
        origin, previous = self._plan.origin, saved["previous"]
        if previous is not None:
            if origin is None:
                with contextlib.suppress(Exception):  # It may have no state until it has started.
                    origin = copy.deepcopy(dataset_state.capture(self._job.dataset, None, False))
            yield previous, previous["generators"]  # For a dataset that draws as it goes.
            yield previous, {}  # For a dataset that shuffles as it starts.
        yield origin, {}

    def _open(self, runner: Runner, snapshot: Snapshot | None, generators: dict[str, str]) -> None:
        @contextlib.contextmanager
        def around_iter() -> Iterator[None]:
            if snapshot is not None:
                self._find_generators()  # `load_state_dict` may have made new ones.
            self._set_generators(generators)
            with self._counting_draws(BY_ITER):
                yield

        for path in self._at_start.keys() & self._generators.keys():
            rng.restore(self._generators[path], self._at_start[path])
        self._drawn = {*self._plan.generators, *generators}
        self._count, self._digest = (snapshot["count"], snapshot["digest"]) if snapshot else (0, {})
        self._draws = SeededDraws(snapshot["generators"] if snapshot else {})
        runner.open(snapshot, around_iter())

    def _replay(self, runner: Runner, goal: int) -> None:
        plan = self._plan
        while self._count < goal and not self._refusal:
            batch_index = self._count * plan.num_workers + self._start.worker
            task = batch_index, plan.placeholders, plan.params.get(batch_index)
            with contextlib.suppress(Exception):  # The loop had this error before the save.
                if self._step(runner, *task)[0] == END:
                    return

    def _verify(self, saved: digests.Digest | None) -> None:
        if saved is None or saved == self._digest or self._refusal:
            return
        epoch, replayed = self._start.epoch, self._digest
        differ = [path for path in saved | replayed if saved.get(path) != replayed.get(path)]
        self._refusal = (
            f"The dataset did not repeat itself: worker {self._start.worker}'s batches differ from "
            f"the {self._plan.delivered} that were delivered before the state was saved, in "
            f"{', '.join(differ[:4])}. The rest of epoch {epoch} would repeat some samples and "
            "lose others. Give the dataset a state_dict() and load_state_dict() that cover all of "
            "its randomness, or seed it by the epoch. To go on from the next epoch, call "
            f"loader.set_epoch({epoch + 1})."
        )

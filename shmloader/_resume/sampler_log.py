"""Draws a StatefulDataLoader's indices, and keeps what a state must say about its samplers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from shmloader._base import seeding

from . import set_epoch_hook
from .content import (
    Arguments,
    Content,
    EpochRecord,
    Generators,
    InFlight,
    Run,
    SamplerRecord,
    SamplerSnapshot,
    SetEpochCall,
    first_undelivered,
    is_delivered,
    new_run,
    run_of,
    without_checksums,
)
from .loaded_samplers import LoadedSamplers
from .sampler_replay import OtherOrder
from .sampler_run import SamplerRun, private_generators
from .samplers import Samplers, are_equal, length_of

_READ_AHEAD = 2  # Delivered batches that a library may not have given to the loop yet.

NO_RUN: SamplerRecord = {
    "journal": [],
    "run": None,
    "calls": [],
    "now": None,
    "in_flight": [],
    "uses_globals": False,
    "outlasts_length": False,
}


class SamplerLog:
    """For each epoch: `prepare`, then `tasks`, and `delivered` for each batch.

    After `load`, the samplers catch up when they are next needed, which may be a `set_epoch`.
    """

    def __init__(
        self, samplers: Samplers, record: SamplerRecord, first_seeds: Callable[[], list[int] | None]
    ) -> None:
        """The samplers are already where `record` says.

        `first_seeds` gives the seeds of the global generators for a `set_epoch` before any run.
        """
        self._record, self._first_seeds = record, first_seeds
        self._live: SamplerRun | None = None  # That of the record's run.
        self.loaded: LoadedSamplers | None = None
        self.failure: str | None = None  # How the samplers differ from the loaded ones.
        self._calls_made: list[SetEpochCall] = []  # Before the save, so not to be made twice.
        # What a replay would find without being told: now, and as the latest run began.
        self._known: SamplerSnapshot | None = None
        self._known_at_start: SamplerSnapshot | None = None
        self._latest_delivered: list[int] = []  # Their indices are still in `undelivered`.
        self._left_seed: int | None = None
        self._is_busy = False
        self._before_change: SamplerRecord | None = None
        self.follow(samplers)

    def follow(self, samplers: Samplers) -> None:
        self.samplers = samplers
        for sampler in samplers.with_own_set_epoch().values():
            set_epoch_hook.listen(self, sampler)

    def record(self) -> SamplerRecord:
        """A signal handler may ask for it at any moment."""
        if before := self._before_change:
            if (now := before["now"]) and self.samplers.has_state and not now["states"]:
                return {**before, "now": {**now, "states": self.samplers.states()}}
            return before
        if self.loaded:
            return self.loaded.saved
        if self._live is None or self._live.has_ended:
            self.samplers.search()
        return self._record_with((self._live or self.samplers).snapshot())

    def record_for_a_copy(self, with_checksums: bool = True) -> SamplerRecord | None:
        """For another loader with these samplers. None while they have yet to catch up."""
        if self.loaded:
            return None
        record: SamplerRecord = {**self._record_with(None), "in_flight": []}
        return record if with_checksums else without_checksums(record)

    def _record_with(self, now: SamplerSnapshot | None) -> SamplerRecord:
        record, live = self._record, self._live
        if live is None:
            return {**record, "now": now, "in_flight": []}
        waiting = live.undelivered.items() if live.may_have_place else ()
        in_flight: list[InFlight] = [{"position": at, "indices": each} for at, each in waiting]
        uses_globals = record["uses_globals"] or live.uses_globals
        return {**record, "now": now, "in_flight": in_flight, "uses_globals": uses_globals}

    @contextlib.contextmanager
    def _changing(self, before: SamplerRecord) -> Iterator[None]:
        """While the user's sampler runs, and after it has raised, a state is from before that."""
        self._before_change, self._is_busy = before, True
        try:
            yield
        finally:
            self._is_busy = False
        self._before_change = None

    def load(self, state: Content) -> None:
        own = self.loaded.already_run if self.loaded else self._runs()
        self._live, self.failure, self._left_seed = None, None, None
        with self._changing(state["samplers"]):
            self.loaded = LoadedSamplers(self.samplers, state, own, self.loaded)

    def expect_later_epoch(self) -> None:
        if self.loaded:
            self.loaded.repeats_epoch = False

    def has_left(self, epoch: EpochRecord) -> bool:
        """Whether a `set_epoch` has taken the samplers past a saved epoch."""
        return self._left_seed == epoch["seed"]

    def _runs(self) -> list[Run]:
        run = self._record["run"]
        return [*self._record["journal"], run] if run else self._record["journal"]

    def prepare(self, epoch: EpochRecord | None) -> None:
        """Comes before workers start. `epoch` is a saved one that goes on, or else None."""
        if self.loaded and run_of(epoch, self.loaded.saved):
            self._catch_up(self.loaded.earlier_epochs)
        elif not run_of(epoch, self._record):
            self._leave_run()

    def _catch_up(self, step: Callable[[], SamplerRun | None]) -> SamplerRun | None:
        assert self.loaded is not None
        with self._changing(self.loaded.saved):
            try:
                return None if self.failure else step()
            except OtherOrder as error:
                self.failure = str(error)
                return None

    def _take_over(self, live: SamplerRun | None) -> None:
        assert self.loaded is not None
        saved = self.loaded.saved
        if (run := saved["run"]) and live:  # On another rank, it has a checksum of its own now.
            progress = {"drawn": live.drawn, "has_ended": live.has_ended, "crc": live.crc}
            saved = {**saved, "run": {**run, **progress, "rank": self.samplers.rank()}}  # type: ignore[typeddict-item]
        self._record, self._live, self._latest_delivered = saved, live, []
        self._known = self._known_at_start = None
        self._calls_made, self.loaded = saved["calls"], None

    def forget_failure(self) -> None:
        """The samplers go on as they are, and the journal no longer leads there."""
        self._record, self._live, self.loaded, self.failure = NO_RUN, None, None, None

    def _leave_run(self) -> None:
        changes = None
        if self.loaded:
            changes = self.loaded.changes()
            live = self._catch_up(self.loaded.run_as_left)
            if self.failure:
                return
            self._take_over(live)
        self.finish_run()
        if changes is not None:
            with self._changing(self.record()):
                self.samplers.restore(changes, are_finished=True)

    def finish_run(self) -> None:
        """For a run from which the loop will take no more batches."""
        live, record = self._live, self._record
        if live is None or live.has_ended or not (self.samplers.may_draw or self.samplers.held):
            return
        # A loop may or may not ask for more after the last batch, which a state from that step
        # cannot know. So the sampler's code after its last index runs in either case.
        if not record["outlasts_length"] and live.drawn == length_of(self.samplers.chain[0]):
            has_more = self._draw(live, every=0)
            self._record = {**self._record, "outlasts_length": has_more}
        if live.goes_on_once:
            with self._changing(self.record()):
                live.use_up_loaded_place()

    def on_set_epoch(
        self, sampler: Any, epoch: int, call: Callable[[], Any], arguments: Arguments
    ) -> Any:
        samplers = self.samplers
        which = next(
            (at for at, each in samplers.with_own_set_epoch().items() if each is sampler), None
        )
        if which is None or self._is_busy:
            return call()
        if self.loaded and self.loaded.absorbs(which, epoch, arguments):
            return None
        run = (self.loaded.saved if self.loaded else self._record)["run"]
        if run and epoch > max(
            (c["epoch"] for c in run["calls"] if c["which"] == which), default=-1
        ):
            self._left_seed = run["seed"]
        self._leave_run()
        if any((made["which"], made["epoch"]) == (which, epoch) for made in self._calls_made):
            samplers.set_epochs([epoch if each is sampler else None for each in samplers.all], True)
            return None
        with self._changing(self.record()):
            run = self._record["run"]
            seeds = run["global_seeds"] if run else self._first_seeds()
            seeds = seeds and [seeding.derive(seed, which, epoch) for seed in seeds]
            before = samplers.generators()
            with private_generators(seeds):
                result = call()
            draws = run["drawn"] + run["has_ended"] if run else 0
            made: SetEpochCall = {
                "which": which,
                "epoch": epoch,
                "arguments": arguments,
                "after": draws,
                "global_seeds": seeds,
                "generators": self._unknown_among_moved(before, samplers.generators()),
            }
            self._record = {**self._record, "calls": [*self._record["calls"], made]}
        return result

    def _unknown_among_moved(self, before: Generators, after: Generators) -> Generators:
        known = self._known["generators"] if self._known else {}
        moved = [path for path in before if before[path] != after[path]]
        unknown = {path: before[path] for path in moved if known.get(path) != before[path]}
        known.update({path: after[path] for path in moved})
        return unknown

    def tasks(
        self, epoch: EpochRecord, every: int, indices: list[int] | None
    ) -> Iterator[tuple[int, Any]]:
        """The position and the indices of each batch that the epoch has yet to deliver.

        `indices` replaces the sampler's in an epoch that was resized. It sets `failure` at once.
        """
        first = epoch["resized"]["first_batch"] if epoch["resized"] else 0
        wanted = first_undelivered(epoch) - first
        if loaded := self.loaded:
            live = self._catch_up(lambda: loaded.run_that_goes_on(wanted, indices))
            if live is not None:
                live.offset = first
                self._take_over(live)
        return self._tasks(epoch, every, indices, first, wanted)

    def _tasks(
        self, epoch: EpochRecord, every: int, indices: list[int] | None, first: int, wanted: int
    ) -> Iterator[tuple[int, Any]]:
        live = self._live if run_of(epoch, self._record) else None
        live = live or self._begin_run(epoch, indices, first)
        for number in itertools.count(wanted):
            while live.drawn <= number:
                if not self._draw(live, every):
                    return
            if is_delivered(epoch, first + number):
                live.undelivered.pop(number, None)
            else:
                yield first + number, live.undelivered[number]

    def delivered(self, epoch: EpochRecord, position: int) -> None:
        if (live := self._live) and run_of(epoch, self._record):
            self._latest_delivered.append(position - live.offset)
            if len(self._latest_delivered) > _READ_AHEAD:
                live.undelivered.pop(self._latest_delivered.pop(0), None)

    def _begin_run(self, epoch: EpochRecord, indices: list[int] | None, first: int) -> SamplerRun:
        """Draws the first batch too, so that a state has no run that could not be checked."""
        samplers, before = self.samplers, self.record()
        calls: list[SetEpochCall] = [{**call, "after": 0} for call in before["calls"]]
        if not (calls or samplers.needs_journal) and before["run"]:
            calls = [call for call in before["run"]["calls"] if not call["after"]]
        with self._changing(before):
            self._live, self._calls_made, self._latest_delivered = None, [], []
            samplers.search()
            journal = self._journal_with_latest_run() if samplers.needs_journal else []
            run = new_run(epoch["seed"], epoch["global_seeds"], samplers.snapshot())
            run = {**run, "rank": samplers.rank(), "calls": calls}
            live = SamplerRun(samplers, run, indices=indices)
            live.offset = first
            live.draw()
            samplers.search()
            self._known_at_start, self._known = self._known, None
            self._record = {**before, "journal": journal, "run": run, "calls": []}
            self._live = live
            self._note_draw(live, run)
        return live

    def _journal_with_latest_run(self) -> list[Run]:
        """Of its start, the run keeps only what the runs and calls before it do not explain."""
        journal, run, known = self._record["journal"], self._record["run"], self._known_at_start
        if run is None:
            return journal
        start, crc = run["start"], run["crc"]
        if self.samplers.held.keys() - start["generators"].keys():
            # It made a generator, perhaps with no seed. The next run starts with that one's state.
            crc, self._known = None, None
        if known is not None:
            generators = dict(start["generators"].items() - known["generators"].items())
            states = [] if are_equal(start["states"], known["states"]) else start["states"]
            start = {**start, "generators": generators, "states": states}
        return [*journal, {**run, "start": start, "crc": crc, "probe": None}]

    def _draw(self, live: SamplerRun, every: int) -> bool:
        """Returns whether there was another batch."""
        run = self._record["run"]
        if live is not self._live or run is None:  # A later epoch has begun beside this one.
            return bool(live.draw())
        if live.has_ended:
            return False
        number = live.drawn
        is_due = live.drawn == 1 or (every and live.drawn % every == 0)
        has_state = self.samplers.has_state or live.has_own_iterator
        # If drawing does not change the states, `record` can read them at any moment.
        is_moving = run["state_moves"] is not False or live.has_own_iterator
        before = live.snapshot(is_moving) if is_due and has_state else None
        with self._changing(self._record_with(before)):
            if before and is_moving:
                probe, moves = live.draw_with_probe(before, run["state_moves"])
                run = {**run, "probe": probe or run["probe"], "state_moves": moves}
            else:
                live.draw()
            if calls := self._record["calls"]:
                run = {**run, "calls": [*run["calls"], *calls]}
            self._note_draw(live, run)
        return live.drawn > number

    def _note_draw(self, live: SamplerRun, run: Run) -> None:
        run = {**run, "drawn": live.drawn, "has_ended": live.has_ended, "crc": live.crc}
        self._record, self._calls_made = {**self._record, "run": run, "calls": []}, []
        if live.has_ended and self.samplers.needs_journal:
            self._known = self.samplers.snapshot()

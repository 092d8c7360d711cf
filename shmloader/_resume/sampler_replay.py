"""Brings new samplers to where a state says that the saved ones were.

A sampler whose state has its place is loaded. Any other runs again: through the saved epoch, and if
it has no state, first through every epoch of its journal. Checksums prove each step.
"""

from __future__ import annotations

import contextlib
import math
import time
import warnings

from .content import VERSION, Run, SamplerSnapshot, SetEpochCall, new_run
from .sampler_run import SamplerRun, private_generators
from .samplers import Samplers, are_equal, length_of
from .set_epoch_hook import call_again

_SLOW_S = 3.0
_DIFFERS = "gives another order than before the state was saved"


class OtherOrder(Exception):
    """The samplers do not repeat the saved run. The text says how they differ."""


class Replay:
    """`earlier_epochs` comes first. `calls` and `now` are those since the saved run last drew."""

    def __init__(self, samplers: Samplers, calls: list[SetEpochCall]) -> None:
        self._samplers, self._later_calls = samplers, calls
        self._has_replayed = False
        self._wanted: float = math.inf  # The first batch that is needed again.

    def earlier_epochs(self, journal: list[Run]) -> None:
        slow_at = time.monotonic() + _SLOW_S
        for run in journal:
            self._make_calls(run["calls"], after=0)
            self._samplers.restore(run["start"])
            live = self._run_again(run)
            if run["version"] < VERSION and not self._is_as_saved(live, run):
                # Such a state lacks the calls of set_epoch. A sampler that repeats itself passes.
                self._samplers.restore(run["start"])
                run = {**run, "crc": self._run_again(run).crc}
            self._require_same(live, run)
            self._has_replayed = True
            del live  # An iterator that was left early is closed before the next one is made.
            if time.monotonic() > slow_at:
                slow_at = math.inf
                warnings.warn(
                    f"Resuming is slow because {type(self._samplers.innermost).__name__} runs "
                    f"through the {len(journal)} epochs before the saved one again. Give it "
                    "state_dict() and load_state_dict(), and it is loaded instead.",
                    stacklevel=2,
                )

    def run_that_goes_on(
        self, run: Run, now: SamplerSnapshot | None, wanted: int, indices: list[int] | None
    ) -> SamplerRun:
        self._wanted = wanted
        self._make_calls(run["calls"], after=0)
        if now and now["own_iterator"] and self._is_checked(run) and not run["has_ended"]:
            return self._from_own_iterator(run, now)
        return self._to_saved_place(run, now, indices)

    def run_as_left(
        self, run: Run | None, now: SamplerSnapshot | None, has_run: bool
    ) -> SamplerRun | None:
        """For an epoch that has ended, or whose rest is skipped."""
        samplers = self._samplers
        if run is not None:
            self._make_calls(run["calls"], after=0)
            if samplers.needs_journal:
                return self._to_saved_place(run, now)
            # Where the run was left can matter to the next one, but the state is all that counts.
            is_midway = not run["has_ended"] and (samplers.has_state or samplers.held)
            if is_midway or run["state_moves"]:
                with contextlib.suppress(OtherOrder):
                    return self._to_saved_place(run, now)
        self._make_calls(self._later_calls)
        if now is not None:
            self._restore(now, run, are_finished=has_run)
        return None

    def _to_saved_place(
        self, run: Run, now: SamplerSnapshot | None, indices: list[int] | None = None
    ) -> SamplerRun:
        if run["state_moves"] and self._starts_anew(run):
            run = {**run, "state_moves": False}
        live = self._from_probe(run) if run["state_moves"] else None
        if live and live.uses_globals:
            # Its state may only say what it has used up, and not how many batches it has given.
            with contextlib.suppress(OtherOrder):
                live = self._from_start(run, indices)
                return self._with_later_changes(live, run, now)
            live = self._from_probe(run)
        if not live:
            try:
                live = self._from_start(run, indices)
            except OtherOrder:
                if run["state_moves"] or now is None or not self._from_probe(run):
                    raise
                return self._from_state_alone(run, now)
        return self._with_later_changes(live, run, now)

    def _with_later_changes(
        self, live: SamplerRun, run: Run, now: SamplerSnapshot | None
    ) -> SamplerRun:
        """`live` is at the saved place. The loop may have changed a sampler since it last drew."""
        samplers = self._samplers
        self._make_calls(self._later_calls)
        if now is None or (self._has_states(now) and self._is_as_saved(live, run)):
            self._require_same(live, run)
            return self._with_generators(live, now)
        may_have_place = live.may_have_place and not samplers.needs_journal
        if may_have_place and run["state_moves"] is not False:
            if run["has_ended"]:
                return self._from_latest(run, now)
            keeps_place = self._keeps_place(live, run)
            live = self._from_probe(run) or self._from_start(run, None)
            live.crc = run["crc"] or 0
            self._make_calls(self._later_calls)
            if keeps_place:
                return self._from_latest(run, now)
        # Lightning's wrapper has read the sampler inside it to its end.
        samplers.restore(now, are_finished=live.has_ended or not any(samplers.layout()))
        return live

    def _has_states(self, snapshot: SamplerSnapshot) -> bool:
        return not snapshot["states"] or are_equal(self._samplers.states(), snapshot["states"])

    def _with_generators(self, live: SamplerRun, now: SamplerSnapshot | None) -> SamplerRun:
        if now is not None:
            self._samplers.restore({**now, "states": []})
        return live

    def _make_calls(self, calls: list[SetEpochCall], after: int | None = None) -> None:
        setters = self._samplers.with_own_set_epoch()
        for call in calls:
            if after in (None, call["after"]) and call["which"] in setters:
                self._samplers.set_generators(call["generators"])
                with private_generators(call["global_seeds"]):
                    call_again(setters[call["which"]], call["arguments"])

    def _restore(
        self, snapshot: SamplerSnapshot, run: Run | None, are_finished: bool = False
    ) -> None:
        """A sampler may make one of the generators only as it starts."""
        samplers = self._samplers
        samplers.restore(snapshot, are_finished)
        if (run and samplers.needs_journal) or not samplers.without_owner(snapshot["generators"]):
            return
        SamplerRun(samplers, run or new_run(0, [0, 0, 0], snapshot)).draw()
        samplers.restore(snapshot, are_finished)
        if lost := samplers.without_owner(snapshot["generators"]):
            raise OtherOrder(f"lacks the saved random generator sampler{lost[0]}")

    def _from_start(self, run: Run, indices: list[int] | None) -> SamplerRun:
        start, samplers = run["start"], self._samplers
        if self._has_replayed and self._has_states(start):
            start = {**start, "states": []}
        self._restore(start, None if run["version"] < VERSION else run)
        live = self._run_again(run, indices)
        if start["states"] and not self._is_as_saved(live, run):
            # After a load, some samplers first give the rest of the epoch before.
            samplers.restore(start)
            SamplerRun(samplers, run).use_up_loaded_place()
            live = self._run_again(run, indices)
        self._require_same(live, run)
        return live

    def _run_again(self, run: Run, indices: list[int] | None = None) -> SamplerRun:
        samplers = self._samplers
        self._advance(live := SamplerRun(samplers, run, indices=indices), run)
        if samplers.held or len(samplers.all) > len(samplers.chain):
            samplers.search()
        return live

    def _advance(self, live: SamplerRun, run: Run) -> None:
        """As far as the saved run had come, with the calls of `set_epoch` that it met."""
        goal: float = run["drawn"] + run["has_ended"]
        if run["has_ended"] and not self._is_checked(run):
            goal = math.inf
        stops = {call["after"] for call in run["calls"] if call["after"] >= max(live.drawn, 1)}
        for stop in [*sorted(stops), goal]:
            live.skip_to(min(stop, self._wanted))
            while live.drawn < stop and live.draw():
                pass
            if stop in stops:
                self._make_calls(run["calls"], after=int(stop))

    def _from_probe(self, run: Run) -> SamplerRun | None:
        """None unless the sampler goes on from its state with the batch that had followed."""
        probe, samplers = run["probe"], self._samplers
        if probe is None or not self._is_checked(run) or samplers.needs_journal:
            return None
        self._restore(probe["snapshot"], run)
        live = SamplerRun(samplers, run, probe["snapshot"])
        live.drawn, live.crc = probe["drawn"], probe["crc"]
        drawn = live.draw()
        samplers.search()
        if not drawn or live.extend(0, drawn[0]) != probe["next_crc"]:
            return None
        if probe["next_generators"] not in (None, live.generators_crc()):
            return None
        self._advance(live, run)
        return live

    def _starts_anew(self, run: Run) -> bool:
        """Whether a load is followed by a whole epoch, as when the state is only a generator's."""
        samplers, probe = self._samplers, run["probe"]
        length = length_of(samplers.chain[0])
        if probe is None or length is None or samplers.needs_journal:
            return False
        self._restore(probe["snapshot"], run)
        (trial := SamplerRun(samplers, run, probe["snapshot"])).skip_to(length + 1)
        return trial.has_ended and trial.drawn == length

    def _keeps_place(self, live: SamplerRun, run: Run) -> bool:
        """Whether a load at this place gives the next batch. At an epoch's end, it may not."""
        samplers, here = self._samplers, live.snapshot()
        expected = self._next_step(live)
        if not live.has_ended and self._has_states(here):
            return False
        samplers.restore(here)
        return are_equal(self._next_step(SamplerRun(samplers, run, here)), expected)

    def _next_step(self, live: SamplerRun) -> object:
        """All that one more draw can be seen to do."""
        crcs = [live.extend(0, indices) for indices in live.draw()]
        self._samplers.search()
        return crcs, live.generators_crc(), self._samplers.states()

    def _from_own_iterator(self, run: Run, now: SamplerSnapshot) -> SamplerRun:
        """An iterator's state is its place, so it needs no trial."""
        self._restore({**run["start"], "states": now["states"]}, run)
        live = SamplerRun(self._samplers, run, {**now, "generators": {}})
        live.drawn, live.crc = run["drawn"], run["crc"] or 0
        live.open()
        if live.private:
            live.private.load(now["generators"])
        self._make_calls(self._later_calls)
        return self._with_generators(live, now)

    def _from_latest(self, run: Run, now: SamplerSnapshot) -> SamplerRun:
        """The sampler is at the saved place, but the loop had changed it since it last drew."""
        goes_on_once = self._load_changes_start(run)
        self._restore(now, run)
        live = SamplerRun(self._samplers, run, now)
        live.goes_on_once = goes_on_once
        if live.goes_on_once and run["has_ended"]:
            live.use_up_loaded_place()
        live.drawn, live.crc, live.has_ended = run["drawn"], run["crc"] or 0, run["has_ended"]
        return live

    def _load_changes_start(self, run: Run) -> bool:
        """Some samplers go on from a loaded place just once, and otherwise rewind."""
        samplers, here = self._samplers, self._samplers.snapshot()
        unloaded = self._next_step(SamplerRun(samplers, run))
        samplers.restore(here)
        return not are_equal(self._next_step(SamplerRun(samplers, run)), unloaded)

    def _from_state_alone(self, run: Run, now: SamplerSnapshot) -> SamplerRun:
        """The sampler draws each batch from a state that the loop changes, and keeps no place."""
        length, size = length_of(self._samplers.source), self._samplers.batch_size or 1
        (trial := SamplerRun(self._samplers, run)).skip_to(
            0 if length is None else length // size + 2
        )
        live = self._from_latest(run, now)
        if length is not None and trial.has_ended:
            live.most_indices = max(length - live.drawn * size, 0)
        else:
            live.must_not_end = True
        return live

    def _is_checked(self, run: Run) -> bool:
        return run["crc"] is not None and run["rank"] in (None, self._samplers.rank())

    def _is_as_saved(self, live: SamplerRun, run: Run) -> bool:
        if not self._is_checked(run):
            return live.drawn > 0 or run["drawn"] == 0
        # Before version 4, a probe could be of the batch after the saved place.
        is_proven = run["probe"] and run["probe"]["drawn"] == run["drawn"] == live.drawn - 1
        return bool(is_proven) or live.crc == run["crc"]

    def _require_same(self, live: SamplerRun, run: Run) -> None:
        if self._is_checked(run) and not self._is_as_saved(live, run):
            raise OtherOrder(_DIFFERS)

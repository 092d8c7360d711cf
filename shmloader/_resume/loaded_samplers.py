"""The samplers between the loading of a state and their replay.

The replay waits until they are needed, since a library may first wrap them, or load another state.
Meanwhile they show the saved epochs and states, and the program may change those.
"""

from __future__ import annotations

from .content import Arguments, Content, Run, SamplerSnapshot, SetEpochCall, run_of
from .sampler_replay import Replay
from .sampler_run import SamplerRun
from .samplers import Samplers, are_equal


class LoadedSamplers:
    def __init__(
        self,
        samplers: Samplers,
        state: Content,
        already_run: list[Run],
        earlier: LoadedSamplers | None,
    ) -> None:
        """`already_run` is what these samplers have done themselves. `earlier` is replaced."""
        saved, unfinished = state["samplers"], state["unfinished"]
        self._samplers, self.saved, self.unfinished = samplers, saved, unfinished
        self.already_run = already_run
        self._has_run = state["epochs_started"] > (unfinished is not None) or bool(saved["run"])
        self.repeats_epoch = unfinished is not None  # Whether the loop may set it once more.
        self._first_epochs: list[int | None] = (
            earlier._first_epochs if earlier else samplers.epochs()
        )
        self._replay: Replay | None = None
        run, now = run_of(unfinished, saved), saved["now"]
        if shown := now or (run and run["start"]):
            epochs = run["start"]["epochs"] if run else shown["epochs"]
            samplers.set_epochs(epochs, by_attribute=samplers.needs_journal)
            samplers.restore({**shown, "epochs": []})
            samplers.set_epochs(epochs, by_attribute=True)
        self._shown = samplers.snapshot()

    def absorbs(self, which: int, epoch: int, arguments: Arguments) -> bool:
        """Whether this call of `set_epoch` repeats one that the saved epoch has had."""
        if not self.repeats_epoch:
            return False
        record, run = self.unfinished, self.saved["run"]
        goes_on = record is None or run_of(record, self.saved) is not None
        calls = run["calls"] if run and goes_on else self.saved["calls"]
        if numbers := [call["epoch"] for call in calls if call["which"] == which]:
            return epoch <= numbers[-1]
        # The saved program made no such call, or the state is too old to say.
        if record is None or run is None or not goes_on:
            return False
        has_number = self._shown["epochs"][which + len(self._samplers.chain)] is not None
        if has_number:
            return epoch <= record["epoch"]
        call: SetEpochCall = {
            "which": which,
            "epoch": epoch,
            "arguments": arguments,
            "after": 0,
            "global_seeds": None,
            "generators": {},
        }
        self.saved = {**self.saved, "run": {**run, "calls": [*run["calls"], call]}}
        return True

    def earlier_epochs(self) -> None:
        if self._replay is not None:
            return
        samplers, journal = self._samplers, self.saved["journal"]
        self._replay = Replay(samplers, self.saved["calls"])
        if samplers.needs_journal:
            samplers.set_epochs(self._first_epochs, by_attribute=True)
            is_begun = _are_same(self.already_run, journal[: len(self.already_run)])
            self._replay.earlier_epochs(journal[len(self.already_run) :] if is_begun else journal)

    def run_that_goes_on(self, wanted: int, indices: list[int] | None) -> SamplerRun:
        self.earlier_epochs()
        run = self.saved["run"]
        assert self._replay is not None and run is not None
        live = self._replay.run_that_goes_on(run, self.saved["now"], wanted, indices)
        live.undelivered |= {each["position"]: each["indices"] for each in self.saved["in_flight"]}
        return live

    def run_as_left(self) -> SamplerRun | None:
        saved, now = self.saved, self.saved["now"]
        runs = [*saved["journal"], saved["run"]] if saved["run"] else []
        if self._samplers.needs_journal and runs and _are_same(self.already_run, runs):
            if now is not None:
                self._samplers.restore(now, are_finished=True)
            return None
        self.earlier_epochs()
        assert self._replay is not None
        return self._replay.run_as_left(saved["run"], now, self._has_run)

    def changes(self) -> SamplerSnapshot | None:
        """What the program has set since the load, which is meant for the next epoch."""
        if self._replay is not None:
            return None
        shown, now = self._shown, self._samplers.snapshot()
        epochs = zip(shown["epochs"], now["epochs"], strict=False)
        return {
            "epochs": [None if old == new else new for old, new in epochs],
            "generators": dict(now["generators"].items() - shown["generators"].items()),
            "states": [] if are_equal(now["states"], shown["states"]) else now["states"],
            "own_iterator": None,
        }


def _are_same(runs: list[Run], others: list[Run]) -> bool:
    def outline(run: Run) -> tuple[object, ...]:
        return run["seed"], run["drawn"], run["has_ended"]

    return list(map(outline, runs)) == list(map(outline, others))

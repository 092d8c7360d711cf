"""Brings back a sampler that changes itself from epoch to epoch.

It may shuffle its own list in place, or count its epochs. Saving its attributes would make the
state grow with the dataset, so a resume runs it through those epochs again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from shmloader._base import rng

from .record import Record, new_record
from .sampler_run import SamplerRun, checksum_of
from .sampler_state import Samplers

History = dict[str, Any] | None

_SEEDS = ("seed", "global_seeds", "sampler_epochs")
_COMPARED_TASKS = 64


def extended(history: History, record: Record, run: SamplerRun) -> History:
    """With the epoch of `record`, if the samplers changed themselves in it."""
    if run.change is None:
        return history
    history = history or {"epochs": [], "generators": run.generators_at_start}
    tasks, crc = run.progress
    epoch = {**{key: record[key] for key in _SEEDS}, "tasks": None if run.exhausted else tasks}
    changed, attributes = run.change
    latest = {"changed": changed, "attributes": attributes, "crc": crc}
    return {**history, "epochs": [*history["epochs"], epoch], **latest}


def progress_of(run: SamplerRun, samplers: Samplers) -> dict[str, Any]:
    """How far they are in an unfinished epoch. That may be ahead of the loop."""
    tasks, crc = run.progress
    return {"pulls": tasks + run.exhausted, "crc": crc, "epochs": samplers.epochs()}


def catch_up(samplers: Samplers, history: History) -> str | None:
    """Returns an attribute that it could not bring back. Epochs and generators stay as they are."""
    if history is None:
        return None
    if (saved := history["attributes"]) is not None and saved == checksum_of(samplers.attributes()):
        return None
    epochs, generators = samplers.epochs(), samplers.generators()
    try:
        samplers.set_generators(history["generators"])
        *earlier, last = history["epochs"]
        for epoch in earlier:
            _run(samplers, epoch)
        before_last = samplers.found_again().generators()
        crc = _run(samplers, last)
        # If it repeats itself now, then what it leaves behind has no part in its order.
        is_back = history["crc"] in (None, crc) or _order(samplers, last, before_last) == crc
        return None if is_back else str(history["changed"])
    finally:
        samplers.set_epochs(epochs)
        samplers.found_again().set_generators(generators)


def pass_saved_epoch(
    samplers: Samplers, state: dict[str, Any], is_read_to_end: bool
) -> tuple[History, str | None]:
    """Leaves them as the state's unfinished epoch would have. Epochs that were set since stay.

    Returns the history with that epoch, and an attribute that it could not bring back.
    """
    record, progress, history = state["pass"], state["sampler_progress"], state["sampler_history"]
    numbers = zip(record["sampler_epochs"], samplers.epochs(), progress["epochs"], strict=False)
    epochs = [next((each for each in later if each != first), None) for first, *later in numbers]
    lost = catch_up(samplers, history)
    samplers = samplers.found_again()
    is_saved = any(samplers.layout()) and state["sampler_states"]
    generators = samplers.generators()
    samplers.set_epochs(record["sampler_epochs"])
    samplers.set_generators(generators)
    may_change = samplers.may_draw or generators
    if may_change and record["mark"] and "resized" not in record and not is_saved:
        mark = {**record["mark"], "position": 0, "crc": 0, "later": None}
        run = SamplerRun(samplers, {**record, "mark": mark}, every=0, verify=False, rest=None)
        crc = _pull(run, tasks := iter(run), progress["pulls"])
        samplers.found_again().set_generators(generators)
        _pull(run, tasks, int(is_read_to_end))
        history = extended(history, record, run)
        if history and run.change and progress["crc"] not in (None, crc):
            again = _order(samplers, history["epochs"][-1], run.generators_at_start)
            lost = lost if again == history["crc"] else history["changed"]
    samplers = samplers.found_again()
    samplers.set_states(state["sampler_states"], finished=True)
    samplers.set_epochs(epochs)
    return history, lost


def varies_by_call(samplers: Samplers, state: dict[str, Any], epoch: int) -> bool:
    """Whether their `set_epoch` gives another order when it gets the same numbers again.

    The loop's earlier calls are then part of the order, and no state has them. This is tried only
    if the samplers differ from the saved ones.
    """
    setters = [each for each in samplers.chain if callable(getattr(each, "set_epoch", None))]
    if not setters or state["sampler_attributes"] in (None, checksum_of(samplers.attributes())):
        return False

    def set_epoch() -> object:
        for number, sampler in itertools.product((max(epoch - 1, 0), epoch), setters):
            sampler.set_epoch(number)
        return samplers.attributes(), samplers.found_again().generators()

    def order() -> int:
        sample = {"global_seeds": [0, 0, 0], "sampler_epochs": [], "tasks": _COMPARED_TASKS}
        return _order(samplers, sample, generators={})

    with rng.rewound(rng.GLOBAL), samplers.put_back():
        if set_epoch() == set_epoch():
            return False
        first, again = order(), order()  # What has changed may be only a log of the calls.
        set_epoch()
        return first == again != order()


def _order(samplers: Samplers, epoch: dict[str, Any], generators: dict[str, str]) -> int:
    """As `_run`, but from these generators, and it leaves the samplers' own as they are."""
    samplers = samplers.found_again()
    before = samplers.generators()
    samplers.set_generators(generators)
    crc = _run(samplers, epoch)
    samplers.found_again().set_generators(before)
    return crc


def _run(samplers: Samplers, epoch: dict[str, Any]) -> int:
    samplers = samplers.found_again()
    samplers.set_epochs(epoch["sampler_epochs"])
    run = SamplerRun(samplers, new_record(0, 0, [], 1) | epoch, every=0, verify=False, rest=None)
    return _pull(run, iter(run), epoch["tasks"])


def _pull(run: SamplerRun, tasks: Iterator[tuple[int, Any]], most: int | None) -> int:
    """Returns the checksum of the order so far."""
    for position, _ in itertools.islice(tasks, most):
        del run.marks[position]
    return run.progress[1]

"""Brings back a sampler that has no state_dict(), and changes itself from epoch to epoch.

It may shuffle its own list in place, or count its epochs. Saving its attributes would make the
state grow with the dataset, so a resume runs it through those epochs again.
"""

from __future__ import annotations

from typing import Any

from .record import Record, new_record
from .sampler_run import SamplerRun, checksum_of
from .sampler_state import Samplers

History = dict[str, Any] | None

_SEEDS = ("seed", "global_seeds", "sampler_epochs")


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


def catch_up(samplers: Samplers, history: History) -> bool:
    """Returns False if that failed. The samplers' epochs and generators stay as they are."""
    if history is None:
        return True
    if (saved := history["attributes"]) is not None and saved == checksum_of(samplers.attributes()):
        return True
    epochs, generators = samplers.epochs(), samplers.generators()
    try:
        samplers.set_generators(history["generators"])
        *earlier, last = history["epochs"]
        for epoch in earlier:
            _run(samplers, epoch)
        before_last = samplers.found_again().generators()
        crc = _run(samplers, last)
        if history["crc"] in (None, crc):
            return True
        # If it repeats itself now, then what it leaves behind has no part in its order.
        samplers.found_again().set_generators(before_last)
        return _run(samplers, last) == crc
    finally:
        samplers.set_epochs(epochs)
        samplers.found_again().set_generators(generators)


def _run(samplers: Samplers, epoch: dict[str, Any]) -> int:
    """Returns the checksum of the order."""
    samplers = samplers.found_again()
    samplers.set_epochs(epoch["sampler_epochs"])
    run = SamplerRun(samplers, new_record(0, 0, [], 1) | epoch, every=0, verify=False, rest=None)
    for position, _ in run:
        del run.marks[position]
        if position + 1 == epoch["tasks"]:
            break
    return run.progress[1]

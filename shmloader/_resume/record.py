"""The record of an epoch under way: its seeds, and what it has delivered."""

from __future__ import annotations

from typing import Any

Record = dict[str, Any]
Snapshots = list[dict[str, Any] | None]  # Of each worker's copy of the dataset.


def new_record(seed: int, epoch: int, sampler_epochs: list[int | None], lanes: int) -> Record:
    return {
        "seed": seed,
        "global_seeds": None,
        "epoch": epoch,
        "sampler_epochs": sampler_epochs,
        "bad_samples": 0,
        # Whose share it is. These are known once the epoch has been opened.
        "rank": None,
        "sampler_rank": None,
        "processes": None,
        # Of a map dataset: all batches before `next` were delivered, but for those in `missing`.
        "next": 0,
        "missing": [],
        "mark": None,
        "order": None,
        **no_progress(lanes),
    }


def no_progress(lanes: int) -> Record:
    """The part for an iterable dataset, with an entry for each worker."""
    return {
        "counts": [0] * lanes,  # Of the batches delivered.
        "digests": [None] * lanes,  # Of those batches.
        "generators": [{}] * lanes,  # In a persistent worker, after those batches.
        "origins": [None] * lanes,  # The snapshots from the end of the epoch before.
        "next_worker": 0,
    }


def count_delivered(record: Record) -> int:
    return int(record["next"] - len(record["missing"]) + sum(record["counts"]))


def is_under_way(state: dict[str, Any]) -> bool:
    return state["pass"] is not None and count_delivered(state["pass"]) > 0


def next_epoch_of(state: dict[str, Any]) -> int:
    last = state["pass"]["epoch"] if state["pass"] else state["last_epoch"]
    return int(state["pass_count"] if last is None else last + 1)


def way_on(state: dict[str, Any]) -> str:
    """For the error about a state that cannot be continued."""
    return f"To go on from the next epoch, call loader.set_epoch({next_epoch_of(state)})"

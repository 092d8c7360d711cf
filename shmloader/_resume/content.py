"""The content of a state, as typed records. They are plain dicts, and are never changed in place.

Values under the keys `dataset`, `iterator`, `sampler` and `indices` are the user's own objects.
"""

from __future__ import annotations

from typing import Any, TypedDict

VERSION = 4

Generators = dict[str, str]  # Their states in base64, by path.
Arguments = dict[str, Any]  # Of a call, by name or by position.
Snapshots = list[dict[str, Any] | None]  # Of each worker's copy of the dataset.


class SamplerSnapshot(TypedDict):
    """The samplers at one moment. The lists have an entry for each sampler."""

    epochs: list[int | None]
    generators: Generators
    states: list[dict[str, Any] | None]
    own_iterator: dict[str, Any] | None  # The state of the sampler's iterator, if it has one.


class SetEpochCall(TypedDict):
    which: int  # The sampler's position, counted from the end of the loader's chain.
    epoch: int
    arguments: Arguments
    after: int  # How many draws of the run came before it.
    global_seeds: list[int] | None
    generators: Generators  # Those that the call drew from, as it found them.


class Probe(TypedDict):
    """The samplers just before a batch was drawn. Drawing it again shows if they keep a place."""

    drawn: int
    crc: int
    snapshot: SamplerSnapshot
    next_crc: int  # Of that batch alone.
    next_generators: int | None  # A checksum of the generators after it.


class Run(TypedDict):
    """One epoch of the samplers, as far as it has come."""

    seed: int
    global_seeds: list[int] | None
    rank: int | None  # The sampler's. On another rank the checksum does not hold.
    calls: list[SetEpochCall]
    start: SamplerSnapshot
    drawn: int  # Batches.
    has_ended: bool
    crc: int | None
    version: int  # Of the state that began it, which decides how the checksum is computed.
    probe: Probe | None
    state_moves: bool | None  # Whether drawing its second batch changed its `state_dict()`.


class InFlight(TypedDict):
    position: int
    indices: Any


class SamplerRecord(TypedDict):
    journal: list[Run]  # The runs before the latest, of a sampler with no state.
    run: Run | None
    calls: list[SetEpochCall]  # Since that run last drew.
    now: SamplerSnapshot | None  # None if it is unknown.
    in_flight: list[InFlight]  # Drawn from a sampler with a state, and not yet delivered.
    uses_globals: bool  # Whether a run has drawn from the global generators.
    outlasts_length: bool  # Whether a run has given more batches than its length.


class Resized(TypedDict):
    samples: int  # How much of the epoch's order all ranks had had.
    crc: int
    first_batch: int


class EpochRecord(TypedDict):
    """An epoch under way: its seeds, and what it has delivered."""

    seed: int
    global_seeds: list[int] | None
    epoch: int
    bad_samples: int
    # Whose share it is, and in which order. These are known once the epoch has been opened.
    rank: int | None
    processes: int | None
    order: Any
    resized: Resized | None
    # Of a map dataset: all batches before `next` were delivered, but for those in `missing`.
    next: int
    missing: list[int]
    # Of an iterable dataset, with an entry for each worker.
    counts: list[int]  # Of the batches delivered.
    digests: list[dict[str, int] | None]  # Of those batches.
    generators: list[Generators]  # After those batches, in a copy that outlives the epoch.
    origins: Snapshots  # The snapshots from the end of the epoch before.
    next_worker: int


class Workers(TypedDict):
    """What persistent workers keep from one epoch to the next."""

    seed: int | None
    generators: list[Generators]


class Content(TypedDict):
    shape: dict[str, Any]  # What a loader that loads it is compared with.
    num_workers: int
    rank: int | None
    world_size: int | None
    epochs_started: int
    last_epoch: int | None
    given_epoch: int | None
    generator: str | None  # Each epoch draws its seed from it.
    global_seeds: list[int] | None
    dataset_generators: Generators
    workers: Workers | None
    snapshots: Snapshots
    stream_change: str | None  # An attribute that an iterable dataset changed as it started.
    samplers: SamplerRecord
    unfinished: EpochRecord | None


def new_record(seed: int, epoch: int, workers: int) -> EpochRecord:
    return {
        "seed": seed,
        "global_seeds": None,
        "epoch": epoch,
        "bad_samples": 0,
        "rank": None,
        "processes": None,
        "order": None,
        "resized": None,
        "next": 0,
        "missing": [],
        "counts": [0] * workers,
        "digests": [None] * workers,
        "generators": [{}] * workers,
        "origins": [None] * workers,
        "next_worker": 0,
    }


def new_run(seed: int, global_seeds: list[int] | None, start: SamplerSnapshot) -> Run:
    return {
        "seed": seed,
        "global_seeds": global_seeds,
        "rank": None,
        "calls": [],
        "start": start,
        "drawn": 0,
        "has_ended": False,
        "crc": 0,
        "version": VERSION,
        "probe": None,
        "state_moves": None,
    }


def for_workers(record: EpochRecord, workers: int) -> EpochRecord:
    """A map dataset's record, for another number of workers."""
    if len(record["counts"]) == workers:
        return record
    record = {**record, "counts": [0] * workers, "digests": [None] * workers, "next_worker": 0}
    return {**record, "generators": [{}] * workers, "origins": [None] * workers}


def first_undelivered(record: EpochRecord) -> int:
    return min(record["missing"], default=record["next"])


def is_delivered(record: EpochRecord, position: int) -> bool:
    return position < record["next"] and position not in record["missing"]


def count_delivered(record: EpochRecord | None) -> int:
    return record["next"] - len(record["missing"]) + sum(record["counts"]) if record else 0


def is_under_way(state: Content) -> bool:
    return count_delivered(state["unfinished"]) > 0


def run_of(record: EpochRecord | None, samplers: SamplerRecord) -> Run | None:
    """The samplers' run for this epoch, if they have begun one."""
    run = samplers["run"]
    return run if run and record and run["seed"] == record["seed"] else None


def for_place(samplers: SamplerRecord, record: EpochRecord | None) -> SamplerRecord:
    """With only those indices in flight that the epoch has yet to deliver."""
    waiting = [
        e for e in samplers["in_flight"] if record and not is_delivered(record, e["position"])
    ]
    return {**samplers, "in_flight": waiting}


def without_checksums(samplers: SamplerRecord) -> SamplerRecord:
    """For samplers that give other indices, because they are another rank's."""

    def unchecked(run: Run) -> Run:
        return {**run, "crc": None, "probe": None}

    run, journal = samplers["run"], list(map(unchecked, samplers["journal"]))
    return {**samplers, "journal": journal, "run": run and unchecked(run), "in_flight": []}


def next_epoch_of(state: Content) -> int:
    last = state["unfinished"]["epoch"] if state["unfinished"] else state["last_epoch"]
    return state["epochs_started"] if last is None else last + 1


def way_on(state: Content) -> str:
    """For the error about a state that cannot be continued."""
    return f"To go on from the next epoch, call loader.set_epoch({next_epoch_of(state)})"

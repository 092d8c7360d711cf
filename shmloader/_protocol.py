"""What the consumer and its workers say to each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

# To a worker.
BEGIN: Final = 0  # The fields of a Start. No answer.
FETCH: Final = 1  # (batch_index, indices, param). One answer, with the same id.
REPLAY: Final = 2  # Like FETCH, but the batch was delivered before a resume. No answer.

# From a worker.
BATCH: Final = 3  # (batch, dataset snapshot or None)
END: Final = 4  # (None, dataset snapshot or None): its copy of an iterable dataset has ended.
ERROR: Final = 5  # A Failure.


@dataclass(frozen=True)
class Job:
    """What a worker gets once."""

    dataset: Any
    is_stream: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    init_fn: Callable[[int], None] | None = None
    num_workers: int = 0
    shared_seed: int | None = None


class Start(NamedTuple):
    """What a worker gets for each pass over the data."""

    epoch: int
    seed_key: tuple[int, ...] | None = None  # With the batch index, it seeds each batch.
    snapshot_every: int = 0  # How many of its batches lie between two dataset snapshots.
    snapshot: dict[str, Any] | None = None  # Of the dataset, to resume from.
    shared_seed: int | None = None  # For DataPipes, from the second pass on.


class Result(NamedTuple):
    """An answer. The value of an ERROR is the exception to raise.

    While `parcel` is set, it has not been decoded, and has no value or snapshot.
    """

    kind: int
    id: int
    value: Any
    snapshot: dict[str, Any] | None = None
    seconds: float = 0.0
    nbytes: int = 0
    parcel: Any = None

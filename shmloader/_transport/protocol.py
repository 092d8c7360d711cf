"""What the consumer and its workers say to each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from . import codec

# To a worker.
BEGIN: Final = 0  # The fields of a Start. No answer.
FETCH: Final = 1  # A Task's body. One answer, with the task's id.
REPLAY: Final = 2  # Like FETCH, but the batch was delivered before a resume. No answer.

# From a worker.
BATCH: Final = 3  # (batch, dataset snapshot or None)
END: Final = 4  # (None, dataset snapshot or None): its copy of an iterable dataset has ended.
ERROR: Final = 5  # A Failure.


@dataclass(frozen=True)
class Job:
    """What a worker gets once."""

    dataset: Any
    is_iterable: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    init_fn: Callable[[int], None] | None = None
    num_workers: int = 0
    shared_seed: int | None = None


class Start(NamedTuple):
    """What a worker gets for each epoch."""

    epoch: int
    lane: int = 0  # Whose share of an iterable dataset, seed and saved state it takes on.
    seed_key: tuple[int, ...] | None = None  # With the batch index, it seeds each batch.
    snapshot_every: int = 0  # How many of its batches lie between two dataset snapshots.
    snapshot: dict[str, Any] | None = None  # Of the dataset, to resume from.
    shared_seed: int | None = None  # For DataPipes, from the second epoch on.


@dataclass(slots=True)
class Answer:
    """What came back for a task. The stages turn its `parcel` into `value` and `snapshot`."""

    kind: int
    id: int
    parcel: Any = None
    seconds: float = 0.0
    nbytes: int = 0
    worker: int = -1
    value: Any = None  # The batch, or the exception to raise.
    snapshot: dict[str, Any] | None = None


@dataclass(slots=True)
class Task:
    """One batch, from the sampler to the loop."""

    id: int
    batch_index: int
    worker: int
    body: bytes = b""  # The pickle of (batch_index, indices, param).
    ticket: int = -1  # Its place among its worker's tasks, if it can be cancelled.
    answer: Any = None

    def indices(self) -> Any:
        return codec.loads(self.body)[1]

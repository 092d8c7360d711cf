"""What the consumer and its workers say to each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from . import codec

# To a worker.
BEGIN: Final = 0  # The fields of a Start. No answer.
FETCH: Final = 1  # A Task's body. One answer, with the task's id.
PROBE: Final = 3  # A Task's (body, crashes). Like FETCH, but one sample at a time.
# To a worker that loads ahead.
CANCEL: Final = 4  # The tasks before this are no longer wanted. Each still gets an answer.
PAUSE: Final = 5  # Start no sample until the next message, which may be RESUME.
RESUME: Final = 6
# To any worker: a function to call on its dataset. The result comes as a batch does.
INSPECT: Final = 11

# From a worker. The first three carry (batch, dataset snapshot or None, bad samples).
BATCH: Final = 7
END: Final = 8  # Its copy of an iterable dataset has ended.
EMPTY: Final = 9  # Every sample of the batch was bad.
ERROR: Final = 10  # A Failure.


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
    worker: int = 0  # Its id, which picks its seed and its share of an iterable dataset.
    seed_key: tuple[int, ...] | None = None  # With the batch index, it seeds each batch.
    snapshot_every: int = 0  # How many of its batches lie between two dataset snapshots.
    snapshot: dict[str, Any] | None = None  # Of the dataset, to resume from.
    shared_seed: int | None = None  # For DataPipes, from the second epoch on.
    concurrency: int = 0  # How many samples it loads at once; 0 for no threads at all.
    skips_bad_samples: bool = False
    is_guess: bool = False  # The worker remembers its random streams as they are now,
    rewinds: bool = False  # and goes back to them, because that guess was wrong.
    warns_of_threads: bool = False  # Which share the generators that `seed_key` seeds.
    seeds_held: bool = False  # Whether `seed_key` also seeds the dataset's own generators.
    stream: Any = None  # The StreamStart of an iterable dataset whose place is saved.


class Clocks(NamedTuple):
    """Where a worker's time has gone."""

    fetch_s: float = 0.0
    collate_s: float = 0.0
    handoff_s: float = 0.0
    idle_s: float = 0.0
    cpu_s: float = 0.0  # Of the first three, and on any of its threads.
    blocked_s: float = 0.0  # Of the first three: waiting for storage or a lock, but not for a core.
    answers: float = 0.0


@dataclass(slots=True)
class Answer:
    """What came back for a task. The stages turn its `parcel` into `value` and `snapshot`."""

    kind: int
    id: int
    parcel: Any = None
    seconds: float = 0.0
    nbytes: int = 0
    timing: Any = b""  # When it was begun, its fetch_s and its collate_s; from a worker, packed.
    worker: int = -1
    value: Any = None  # The batch, or the exception to raise.
    snapshot: dict[str, Any] | None = None
    bad: Sequence[tuple[Any, Any]] = ()  # The index and the Failure of each sample left out.
    transforms: Any = None  # The times of the steps of each Compose.
    pin_s: float = 0.0
    transfer: Any = None  # While `value` is on its way to a device.


@dataclass(slots=True)
class Task:
    """One batch, from the sampler to the loop."""

    id: int
    batch_index: int
    worker: int
    body: Any = b""  # (batch_index, indices, param); for a worker, the pickle of that.
    ticket: int = -1  # Its place among its worker's tasks, if it can be cancelled.
    answer: Any = None
    # After its worker has died: by position, the samples that were found to crash one, and how.
    crashes: dict[int, str] | None = None

    def indices(self) -> Any:
        return (codec.loads(self.body) if type(self.body) is bytes else self.body)[1]

"""What dataset and collate code may know about the batch in hand."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NamedTuple


class BatchInfo(NamedTuple):
    """The batch that is being loaded."""

    epoch: int
    batch_index: int
    indices: Any
    """What the sampler gave for this batch; None for an iterable dataset."""
    param: Any
    """The value from `batch_param_fn`, or None."""


# The fields of a BatchInfo. Few datasets ask for them, so the named tuple is made only then.
Fields = tuple[int, int, Any, Any]


class _Slot:
    info: Fields | None = None


# A worker loads one batch at a time, so the dataset's own threads can see it too. The caller's
# process may run several loaders at once.
in_worker = _Slot()
in_context: ContextVar[Fields | None] = ContextVar("shmloader_batch", default=None)


def get_batch_info() -> BatchInfo | None:
    """Describes the batch that this dataset or collate code is loading; None outside loading."""
    fields = in_context.get() or in_worker.info
    return BatchInfo(*fields) if fields else None


def current() -> Fields:
    fields = in_context.get() or in_worker.info
    assert fields is not None
    return fields

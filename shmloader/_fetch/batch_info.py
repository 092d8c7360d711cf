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


class _Slot:
    info: BatchInfo | None = None


# A worker loads one batch at a time, so the dataset's own threads can see it too. The caller's
# process may run several loaders at once.
in_worker = _Slot()
in_context: ContextVar[BatchInfo | None] = ContextVar("shmloader_batch", default=None)


def get_batch_info() -> BatchInfo | None:
    """Describes the batch that this dataset or collate code is loading; None outside loading."""
    return in_context.get() or in_worker.info

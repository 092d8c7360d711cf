"""What both iterators share."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable

from shmloader._base import torch_private
from shmloader._transport import Answer, Job


class LoaderIterator(torch_private.BaseIterator):
    def _job(self, init_fn: Callable[[int], None] | None) -> Job:
        loading = self._is_iterable, self._auto_collation, self._collate_fn, self._drop_last
        return Job(self._dataset, *loading, init_fn, self._num_workers, self._shared_seed)


def warn_of_stop_iteration(detail: str) -> None:
    warnings.warn(
        "The dataset or collate_fn raised StopIteration, which ends a loop over the loader early. "
        f"Raise another exception for a sample that cannot be loaded.\n{detail}",
        RuntimeWarning,
        stacklevel=4,
    )


def raise_error(answer: Answer) -> None:
    if isinstance(answer.value, StopIteration):
        warn_of_stop_iteration(str(answer.value))
    if isinstance(answer.value, MemoryError) and sys.version_info < (3, 11):
        # There, Python crashes if it collects garbage while it frees one, as stopping the workers
        # of the traceback's iterator may make it. In a cycle, the collector itself frees it.
        vars(answer.value)["_itself"] = answer.value
    try:
        raise answer.value
    finally:
        answer.value = None  # Or a cycle through these frames would keep the workers alive.

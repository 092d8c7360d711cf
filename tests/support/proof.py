"""Shows that our pool carried the batches."""

import contextlib
import multiprocessing
from unittest.mock import patch

import torch

from shmloader._loader.pool_iterator import PoolIterator


def in_our_worker(_=None):
    return "shmloader" in torch.UntypedStorage._new_shared.__module__


@contextlib.contextmanager
def carried_by_our_pool():
    """Fails unless batches came through the pool, and no forked worker made torch shared memory."""
    batches, segments = [], multiprocessing.Value("i", 0)
    storage = torch.UntypedStorage

    def counting_segments(original):
        def method(*args, **kwargs):
            segments.value += torch.utils.data.get_worker_info() is not None
            return original(*args, **kwargs)

        return method

    def next_data(iterator, original=PoolIterator._next_data):
        batch = original(iterator)
        batches.append(None)
        return batch

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(PoolIterator, "_next_data", next_data))
        for name in (
            "_new_using_fd_cpu",
            "_share_fd_cpu_",
            "_new_using_filename_cpu",
            "_share_filename_cpu_",
        ):
            stack.enter_context(
                patch.object(storage, name, counting_segments(getattr(storage, name)))
            )
        yield
    assert batches
    assert segments.value == 0

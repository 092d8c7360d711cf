"""Brings each rank's value to the first rank, with a time limit.

A collective would wait for ever for a rank that is busy in another one, as when a signal handler
saves a checkpoint during `backward`. The process group's store needs no rank to wait but the first.
"""

from __future__ import annotations

import contextlib
import pickle
import time
import warnings
from typing import Any

import torch

from shmloader._base import torch_private

_LIMIT_S = 10.0
_POLL_S = 0.002


def gather_on_first_rank(occasion: str, value: Any) -> list[Any]:
    """The values that other ranks give in time for the same occasion. Those ranks get none."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    store, rank = torch_private.default_store(), torch.distributed.get_rank()
    keys = {at: f"shmloader {occasion} {at}" for at in range(1, torch.distributed.get_world_size())}
    values, deadline = [], time.monotonic() + _LIMIT_S
    with contextlib.suppress(RuntimeError):  # The store has gone with the process that served it.
        if rank:
            store.set(keys[rank], pickle.dumps(value))
        while keys and not rank and time.monotonic() < deadline:
            for at in [at for at, key in keys.items() if store.check([key])]:
                values.append(pickle.loads(store.get(keys[at])))
                store.delete_key(keys.pop(at))
            if keys:
                time.sleep(_POLL_S)
    if keys and not rank:
        warnings.warn(
            f"Ranks {list(keys)} did not come to save within {_LIMIT_S:.0f} s, so the checkpoint "
            "lacks their loaders' places. They refuse it, unless this rank's tells theirs.",
            stacklevel=2,
        )
    return values

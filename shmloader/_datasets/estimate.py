"""Tries a cache on a few samples, to see whether it would work and how much room it would need."""

from __future__ import annotations

import contextlib
import math
import os
import random
import select
import signal
import statistics
import time
import warnings
from typing import Any

import torch

from shmloader._base import AVAILABLE

from . import wrappers
from .cached import CachedDataset, stores_behind

_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
_ENOUGH_S, _LIMIT_S = 0.3, 10.0


def estimate_cache_bytes(dataset: Any) -> int | None:
    """The `max_bytes` that would hold every sample. None if `CachedDataset(dataset, ...)` fails.

    The samples are loaded in a forked child. So no generator moves here, and the dataset opens no
    handle that later workers would share.
    """
    if not AVAILABLE:
        return None
    receiver, sender = os.pipe()
    with open(receiver, "rb", 0) as answers, open(sender, "wb", 0) as output:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
                pid = os.fork()
        except OSError:
            return None
        if pid == 0:
            try:
                output.write(b"%d" % _measure(dataset))
            finally:
                os._exit(0)
        try:
            output.close()
            (waiting := select.poll()).register(answers)
            answer = answers.read(32) if waiting.poll(_LIMIT_S * 1000) else b""
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    return int(answer or 0) or None


def _measure(dataset: Any) -> int:
    """Zero, or an error, if a sample is not stored."""
    torch.set_num_threads(1)  # OpenMP's threads are not in this process.
    warnings.simplefilter("ignore")
    cached = CachedDataset(dataset, 1 << 40)
    store, sizes, began = stores_behind(cached)[0], [], time.monotonic()
    for index in random.Random(0).sample(range(len(dataset)), min(len(dataset), _MOST_SAMPLES)):
        before = store.counts().bytes
        sample = (
            cached.__getitems__([index])[0] if wrappers.reads_batches(dataset) else cached[index]
        )
        if sample is not None:
            sizes.append(store.counts().bytes - before)
        if len(sizes) >= _FEWEST_SAMPLES and time.monotonic() - began > _ENOUGH_S:
            break
    if not all(sizes):
        return 0
    # Two standard errors, since too little room costs more than too much.
    margin = 2 * statistics.pstdev(sizes) / math.sqrt(len(sizes))
    return math.ceil(1.02 * (statistics.fmean(sizes) + margin) * len(dataset))

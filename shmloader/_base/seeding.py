"""The random streams of a worker, of a batch and of a batch's parameter."""

from __future__ import annotations

import hashlib
import random
import threading
import warnings
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, graph_settings

from . import torch_private

# Libraries whose own threads run none of the program's code: progress bars and notebooks.
_DRAW_NOTHING = ("tqdm", "rich", "ipykernel", "IPython")


def seed_worker(base_seed: int, worker_id: int) -> None:
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(torch_private.numpy_seed(base_seed, worker_id))


def seed_datapipe(dataset: Any, shared_seed: int | None) -> None:
    if shared_seed is not None and isinstance(dataset, IterDataPipe):
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


def _entropy(purpose: str, key: tuple[int, ...]) -> bytes:
    """Saved runs resume through this mapping, so it must never change."""
    return hashlib.blake2b(" ".join([purpose, *map(str, key)]).encode(), digest_size=40).digest()


def seed_batch(key: tuple[int, ...], devices: bool) -> None:
    """`key` ends with the batch index, or with -1 - lane for an iterable dataset's `__iter__`."""
    entropy = _entropy("batch", key)
    random.seed(int.from_bytes(entropy[:16], "little"))
    np.random.seed(np.frombuffer(entropy[16:32], "<u4"))
    seed = int.from_bytes(entropy[32:], "little") >> 1
    (torch.manual_seed if devices else torch.default_generator.manual_seed)(seed)


def param_generator(key: tuple[int, ...]) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(int.from_bytes(_entropy("param", key), "little")))


def global_states() -> tuple[Any, Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def set_global_states(python: Any, numpy: Any, cpu: torch.Tensor) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)


def warn_of_other_threads(cause: str, cure: str) -> bool:
    """For rewinding the global generators. Returns whether there was a thread to warn of."""
    for thread in threading.enumerate():
        is_housekeeping = type(thread).__module__.partition(".")[0] in _DRAW_NOTHING
        is_housekeeping |= thread.name.startswith("shmloader-")
        if thread is not threading.current_thread() and not is_housekeeping:
            warnings.warn(
                f"{cause} and then rewinds them, and the thread {thread.name!r} shares them. If it "
                "draws from them, its numbers repeat and the batches change. Give it a generator "
                f"of its own, or {cure}.",
                RuntimeWarning,
                stacklevel=2,
            )
            return True
    return False

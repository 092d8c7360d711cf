"""The random streams of a worker, of a batch and of a batch's parameter."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import random
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, graph_settings

from . import rng, torch_private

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
    """`key` ends with the batch index, or for a dataset's `__iter__` with -1 - the worker's id."""
    entropy = _entropy("batch", key)
    random.seed(int.from_bytes(entropy[:16], "little"))
    np.random.seed(np.frombuffer(entropy[16:32], "<u4"))
    seed = int.from_bytes(entropy[32:], "little") >> 1
    if devices:
        torch.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def derive(*key: int) -> int:
    return int.from_bytes(_entropy("derived", key)[:8], "little") >> 2


def draw_global_seeds() -> list[int]:
    """One from each global generator, so that ranks agree on it if they agree on that generator."""
    from_torch = torch.randint(2**62, (), generator=torch.default_generator, device="cpu")
    return [random.getrandbits(62), int(np.random.randint(2**62, dtype=np.int64)), int(from_torch)]


class PrivateGenerators:
    """Inside it, the global generators give streams of their own, which go on at the next entry."""

    def __init__(self, seeds: list[int]) -> None:
        python, numpy, cpu = seeds
        bit_generator = getattr(np.random, rng.capture(np.random)["bit_generator"])
        self._first = self._states = (
            random.Random(python).getstate(),
            rng.capture(np.random.RandomState(bit_generator(numpy))),
            torch.Generator().manual_seed(cpu).get_state(),
        )

    def used(self) -> dict[str, Any]:
        """The states of those that have been drawn from, by name."""
        states = zip(rng.BY_NAME, self._first, self._states, strict=True)
        return {name: now for name, first, now in states if not rng.are_equal(first, now)}

    def dump(self) -> dict[str, str]:
        return {at: base64.b64encode(rng.encode(each)).decode() for at, each in self.used().items()}

    def load(self, dumped: dict[str, str]) -> None:
        if names := dumped.keys() & rng.BY_NAME.keys():
            with self:
                for name in names:
                    rng.load(rng.BY_NAME[name], dumped[name])

    def __enter__(self) -> None:
        self._outer = global_states()
        set_global_states(*self._states)

    def __exit__(self, *exception: object) -> None:
        self._states = global_states()
        set_global_states(*self._outer)


class HeldGenerators:
    """Those that a dataset or a collate holds, as the transforms of MONAI and albumentations do."""

    def __init__(self, by_path: dict[str, Any]) -> None:
        # Generators that were seeded alike, as for an image and its mask, must stay alike.
        first_with: dict[bytes, str] = {}
        self._named = [
            (first_with.setdefault(rng.get_state(generator), path), generator)
            for path, generator in by_path.items()
        ]

    @contextlib.contextmanager
    def seeded(self, key: tuple[int, ...]) -> Iterator[None]:
        with rng.rewound(generator for _, generator in self._named):
            for path, generator in self._named:
                rng.seed(generator, _entropy(f"held {path!a}", key))
            yield


def param_generator(key: tuple[int, ...]) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(int.from_bytes(_entropy("param", key), "little")))


def global_states() -> tuple[Any, Any, Any]:
    return random.getstate(), rng.capture(np.random), torch.get_rng_state()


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

"""The replay of a sampler's journal, over what the sampler itself takes for those epochs."""

from __future__ import annotations

import collections
import functools
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pytest

from bench.compare import Compare
from shmloader import StatefulDataLoader
from shmloader._resume import state_format

EPOCHS = 50
LENGTH = 32_000


class InPlace:
    def __init__(self) -> None:
        self.order = list(range(LENGTH))

    def __iter__(self) -> Iterator[int]:
        random.shuffle(self.order)
        return iter(self.order)


class Permutation:
    def __iter__(self) -> Iterator[int]:
        return iter(np.random.permutation(LENGTH).tolist())


class Batches:
    def __init__(self, sampler: Iterable[int]) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[list[int]]:
        order = list(self.sampler)
        return (order[at : at + 64] for at in range(0, LENGTH, 64))


SAMPLERS = {"a list shuffled in place": InPlace, "a NumPy permutation": Permutation}
BATCHING: dict[str, Callable[[Iterable[int]], dict[str, Any]]] = {
    "batches of 64": lambda sampler: {"sampler": sampler, "batch_size": 64},
    "batches of 1": lambda sampler: {"sampler": sampler, "batch_size": 1},
    "a batch sampler": lambda sampler: {"batch_sampler": Batches(sampler)},
}


def make(sampler: str, batching: str) -> StatefulDataLoader[int]:
    options = BATCHING[batching](SAMPLERS[sampler]())
    return StatefulDataLoader(range(LENGTH), collate_fn=list, **options)


@functools.cache
def saved_after_all_epochs(sampler: str, batching: str) -> tuple[dict[str, Any], list[int]]:
    """A state, and the batch that follows it."""
    loader = make(sampler, batching)
    for _ in range(EPOCHS):
        collections.deque(loader, maxlen=0)
    return loader.state_dict(), next(iter(loader))


def in_batches_of_one(state: dict[str, Any]) -> dict[str, Any]:
    """Loading that many batches takes minutes. The checksums do not depend on the batch size."""
    content: Any = state_format.unseal(state, 0)
    content["shape"]["batch size"] = 1
    for run in [*content["samplers"]["journal"], content["samplers"]["run"]]:
        run["drawn"] = LENGTH
    return state_format.seal(content, 0)


@pytest.mark.parametrize("batching", BATCHING)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_replay(compare: Compare, sampler: str, batching: str) -> None:
    state, following = saved_after_all_epochs(sampler, batching.replace("of 1", "of 64"))
    if batching == "batches of 1":
        state, following = in_batches_of_one(state), following[:1]

    def replay_ms() -> float:
        resumed, began = make(sampler, batching), time.perf_counter()
        resumed.load_state_dict(state)
        assert next(iter(resumed)) == following
        return (time.perf_counter() - began) * 1000

    def own_ms() -> float:
        source = next(iter(BATCHING[batching](SAMPLERS[sampler]()).values()))
        began = time.perf_counter()
        for _ in range(EPOCHS):
            collections.deque(source, maxlen=0)
        return (time.perf_counter() - began) * 1000

    what = f"Replay of {EPOCHS} epochs, {sampler}, {batching}; the sampler alone"
    compare(what, "ms", 2, replay_ms, own_ms)

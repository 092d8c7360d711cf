"""Samplers that hold many others, and streams that do not repeat themselves."""

import itertools
import random
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from shmloader import StatefulDataLoader
from support.compare import assert_same, seed_everything

pytestmark = pytest.mark.filterwarnings("error:The sampler gives")


class Shuffled(data.Sampler):
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(random.random())

    def __iter__(self):
        return iter(self.rng.sample(range(5), 5))


class ByEpoch(data.Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(5), 5))


class WithState(data.Sampler):
    def __init__(self):
        self.seed = random.getrandbits(30)

    def __iter__(self):
        self.seed += 1
        return iter(random.Random(self.seed).sample(range(5), 5))

    def state_dict(self):
        return {"seed": self.seed}

    def load_state_dict(self, state):
        vars(self).update(state)


class Mixture(data.Sampler):
    def __init__(self, held, sources_of):
        self.held, self.sources_of = held, sources_of
        self.indices = [(n, str(n)) for n in range(100_000)]

    def __iter__(self):
        return itertools.chain.from_iterable(self.sources_of(self.held))


SOURCES = {
    "torch's": lambda: data.RandomSampler(range(5)),
    "own generator": Shuffled,
    "epoch": ByEpoch,
    "state": WithState,
}
HOLDERS = {
    "list": (list, list),
    "deque": (deque, list),
    "dict": (lambda sources: dict(enumerate(sources)), dict.values),
    "by objects": (lambda sources: {object(): source for source in sources}, dict.values),
    "array": (lambda sources: np.fromiter(sources, object), list),
    "after numbers": (lambda sources: [0] * 5000 + sources, lambda held: held[5000:]),
    "in objects": (
        lambda sources: [SimpleNamespace(pair=(1.0, source)) for source in sources],
        lambda held: [each.pair[1] for each in held],
    ),
}


@pytest.mark.parametrize(
    ("source", "holder"),
    [*((source, "list") for source in SOURCES), *(("own generator", holder) for holder in HOLDERS)],
)
def test_a_mixture_of_many_samplers_is_saved_whole(source, holder):
    def make(seed):
        seed_everything(seed)
        hold, sources_of = HOLDERS[holder]
        sampler = Mixture(hold([SOURCES[source]() for _ in range(300)]), sources_of)
        return StatefulDataLoader(range(5), 100, sampler=sampler)

    list(loader := make(0))
    list(itertools.islice(batches := iter(loader), 3))
    state = loader.state_dict()
    want = [*batches, *loader]
    (resumed := make(1)).load_state_dict(state)
    assert_same([*resumed, *resumed], want)


class MakesItsOwn(data.Sampler):
    def __iter__(self):
        self.inner = data.RandomSampler(range(9))
        return iter(range(9))


def test_a_sampler_may_come_to_hold_another():
    saved, resumed = (StatefulDataLoader(range(9), None, sampler=MakesItsOwn()) for _ in range(2))
    list(itertools.islice(saved, 3))
    resumed.load_state_dict(saved.state_dict())
    assert list(resumed) == [*range(3, 9)]


class Stream(data.IterableDataset):
    def __init__(self, seed, sample, length=40):
        self.seed, self.sample, self.length = seed, sample, length

    def __iter__(self):
        info = data.get_worker_info()
        order = random.Random(self.seed).sample(range(self.length), self.length)
        return map(self.sample, order[info.id :: info.num_workers] if info else order)


SAMPLES = {
    "tensor": lambda n: {"mask": torch.ones(300), "ids": torch.full((300,), n)},
    "text": lambda n: {"mask": 1, "ids": f"text {n}"},
    "not a number": lambda n: {"mask": float("nan"), "ids": np.float32(n)},
}


def resumed_with(first, second, workers):
    """The warnings of a resume, and of a second one."""
    loader, messages = StatefulDataLoader(first, 2, num_workers=workers), []
    list(itertools.islice(loader, 5))
    for count in (3, None):
        state, loader = loader.state_dict(), StatefulDataLoader(second, 2, num_workers=workers)
        loader.load_state_dict(state)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(itertools.islice(loader, count))
        messages.append([str(w.message) for w in caught if "did not repeat" in str(w.message)])
    return messages


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_a_replay_that_differs_is_named(sample, workers):
    assert resumed_with(Stream(0, sample), Stream(0, sample), workers) == [[], []]
    (message,), later = resumed_with(Stream(0, sample), Stream(1, sample), workers)
    assert "in batch['ids']" in message
    assert "mask" not in message
    assert later == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_replay_that_ends_early_is_named(workers):
    (message,), _ = resumed_with(Stream(0, int), Stream(0, int, length=4), workers)
    assert "repeats some samples and loses others" in message


def test_the_checksum_leaves_batches_resizable():
    batch = next(iter(StatefulDataLoader(Stream(0, torch.tensor), 2)))
    assert batch.resize_(1000).numel() == 1000

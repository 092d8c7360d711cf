"""Samplers as users write them."""

import itertools

import numpy as np

from shmloader import StatefulDataLoader
from support.compare import seed_everything


class CountsWhenClosed:
    count = 0

    def __iter__(self):
        try:
            yield from np.random.RandomState(self.count).permutation(24).tolist()
        finally:
            self.count += 1


class Pool:
    """Its state says which indices are left, and not how many batches the epoch has had."""

    def __init__(self):
        self.left = list(range(100))

    def __iter__(self):
        for _ in range(6):
            yield self.left.pop(np.random.randint(len(self.left)))

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


def pair(kind):
    seed_everything(0)
    return [StatefulDataLoader(range(100), None, sampler=kind()) for _ in range(2)]


def test_a_replay_closes_each_epoch_that_was_left_early():
    first, second = pair(CountsWhenClosed)
    for _ in range(2):
        list(itertools.islice(first, 3))
    next(rest := iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second) == list(rest)


def test_a_pool_that_is_drawn_from_a_global_generator_keeps_its_epochs_length():
    first, second = pair(Pool)
    list(itertools.islice(rest := iter(first), 3))
    second.load_state_dict(first.state_dict())
    assert [*second, *second] == [*rest, *first]

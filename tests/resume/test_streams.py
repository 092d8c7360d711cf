"""Iterable datasets whose later samples depend on more than their place."""

import itertools
import random

import pytest
from torch.utils import data

from shmloader import StatefulDataLoader


class ByEpoch(data.IterableDataset):
    """Counts its own epochs, and shuffles by that count."""

    place = epoch = 0

    def __iter__(self):
        for index in random.Random(self.epoch).sample(range(9), 9)[self.place :]:
            self.place += 1
            yield index
        self.place, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


def steps(loader):
    """Each batch, with None where an epoch ends."""
    while True:
        yield from loader
        yield None


def assert_resumes_from_each_step(kind, **options):
    loader = StatefulDataLoader(kind(), None, **options)
    saved = [(sample, loader.state_dict()) for sample in itertools.islice(steps(loader), 30)]
    for done, (_, state) in enumerate(saved[:20], 1):
        (twin := StatefulDataLoader(kind(), None, **options)).load_state_dict(state)
        want = [sample for sample, _ in saved[done:]]
        assert list(itertools.islice(steps(twin), len(want))) == want


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_without_snapshots_the_state_between_epochs_is_kept(options):
    assert_resumes_from_each_step(ByEpoch, snapshot_every_n_steps=None, **options)


class Cursor:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self

    def __next__(self):
        if not self.items:
            raise StopIteration
        return self.items.pop()

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


class CountsBesideItsIterator(data.IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return Cursor([self.epoch] * 3)


@pytest.mark.parametrize("every", [1, None])
def test_an_iterators_state_does_not_excuse_a_dataset_that_changes(every):
    loader, twin = (
        StatefulDataLoader(CountsBesideItsIterator(), snapshot_every_n_steps=every)
        for _ in range(2)
    )
    list(loader)
    twin.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=r"changed dataset\.epoch"):
        list(twin)


class HoldsItsGenerator(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(1)

    def __iter__(self):
        return iter(self.rng.sample(range(9), 9))


class HoldsItsGeneratorAndPlace(ByEpoch):
    def __init__(self):
        self.rng = random.Random(1)

    def __iter__(self):
        return ((index, self.rng.random()) for index in super().__iter__())


@pytest.mark.filterwarnings("ignore:The state was saved after 4 batches")
@pytest.mark.parametrize("kind", [HoldsItsGenerator, HoldsItsGeneratorAndPlace])
def test_a_held_generator_runs_on_after_an_epoch_that_the_loop_left(kind):
    loader, twin = (StatefulDataLoader(kind(), None) for _ in range(2))
    list(itertools.islice(loader, 4))
    twin.load_state_dict(loader.state_dict())
    loader.set_epoch(1), twin.set_epoch(1)
    assert list(twin) == list(loader)

"""Samplers that rewind, that the loop changes, or that keep their order somewhere else."""

import copy
import itertools
import pickle
import random
import time
import warnings

import cloudpickle
import numpy as np
import pytest
import torch

from shmloader import DataLoader, StatefulDataLoader
from support.compare import assert_same, seed_everything
from support.datasets import Computed
from support.samplers import FoldsItsEpoch, InPlace, IsTold, ShufflesOnWhenTold, order_for

with_and_without_workers = pytest.mark.parametrize("workers", [0, 1])


class Rewinding:
    """It is its own iterator, and starts again whenever it is asked for one."""

    starts = 0

    def __iter__(self):
        self.starts += 1
        self.left = [[0, 1], [2, 3], [4, 5]]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


def at_most_nine(batches):
    return [batch.tolist() for batch in itertools.islice(batches, 9)]


@with_and_without_workers
def test_a_sampler_that_is_its_own_iterator_ends_and_resumes(workers):
    def make():
        return StatefulDataLoader(range(6), batch_sampler=Rewinding(), num_workers=workers)

    whole = [[0, 1], [2, 3], [4, 5]]
    assert at_most_nine(make()) == whole
    for done in range(4):
        list(itertools.islice(loader := make(), done))
        (resumed := make()).load_state_dict(loader.state_dict())
        assert [at_most_nine(resumed), at_most_nine(resumed)] == [whole[done:], whole]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_a_plain_loader_starts_a_batch_sampler_as_often_as_stock(options):
    def epochs(cls):
        loader = cls(range(6), batch_sampler=Rewinding(), **options)
        return [(at_most_nine(loader), loader.batch_sampler.starts) for _ in range(3)]

    assert epochs(DataLoader) == epochs(torch.utils.data.DataLoader)


class Curriculum:
    level = drawn = 0

    def __iter__(self):
        while self.drawn < 6:
            self.drawn += 1
            yield 10 * self.level + self.drawn
        self.drawn = 0

    def learn(self, index):
        self.level += 1

    def state_dict(self):
        return {"level": self.level, "drawn": self.drawn}

    def load_state_dict(self, state):
        vars(self).update(state)


class ByScore:
    def __init__(self):
        self.tries = [0] * 12

    def __iter__(self):
        weights = 1 / (1 + np.array(self.tries))
        return iter(np.random.choice(12, 12, p=weights / weights.sum()).tolist())

    def learn(self, index):
        self.tries[index] += 1

    def state_dict(self):
        return {"tries": list(self.tries)}

    def load_state_dict(self, state):
        self.tries = list(state["tries"])


@pytest.mark.parametrize(("kind", "workers"), [(Curriculum, 0), (ByScore, 0), (ByScore, 1)])
def test_what_the_loop_did_to_a_sampler_just_before_a_save_is_kept(kind, workers):
    def train(first=0, state=None):
        seed_everything(state is not None)
        loader = StatefulDataLoader(range(200), None, sampler=kind(), num_workers=workers)
        if state:
            loader.load_state_dict(state)
        seen, saved = [], []
        for epoch in range(first, 2):
            for index in loader:
                loader.sampler.learn(index)
                seen.append(index)
                saved.append((epoch, loader.state_dict()))
        return seen, loader.sampler.state_dict(), saved

    whole, last, saved = train()
    for done, checkpoint in enumerate(saved, 1):
        assert train(*checkpoint)[:2] == (whole[done:], last), done


class WithAnOrder(Computed):
    def __init__(self):
        super().__init__(40, int)
        self.order, self.rng = list(range(40)), np.random.default_rng(0)


class ShufflesTheDatasetsList:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        random.shuffle(self.dataset.order)
        return iter(self.dataset.order)


class UsesTheDatasetsGenerator(ShufflesTheDatasetsList):
    def __iter__(self):
        return iter(self.dataset.rng.permutation(40).tolist())


class StartsWithEmptyBuckets:
    def __init__(self, dataset):
        self.buckets = [[index for index in range(40) if 16 + index % 4 == n] for n in range(20)]

    def __iter__(self):
        for bucket in self.buckets:
            random.shuffle(bucket)
            yield from bucket


@with_and_without_workers
@pytest.mark.parametrize("done", [None, 2])
@pytest.mark.parametrize(
    "kind", [ShufflesTheDatasetsList, UsesTheDatasetsGenerator, StartsWithEmptyBuckets]
)
def test_an_order_that_is_kept_out_of_sight_goes_on(kind, done, workers):
    def make(seed):
        seed_everything(seed)
        dataset = WithAnOrder()
        return StatefulDataLoader(dataset, 8, sampler=kind(dataset), num_workers=workers)

    list(loader := make(0))
    list(itertools.islice(batches := iter(loader), done))
    state, want = loader.state_dict(), [*batches, *loader]
    (resumed := make(1)).load_state_dict(state)
    assert_same([*resumed, *resumed] if done else list(resumed), want)


@with_and_without_workers
@pytest.mark.parametrize("kind", [IsTold, FoldsItsEpoch])
def test_a_sampler_that_keeps_its_epoch_under_another_name(kind, workers):
    loader, resumed = (
        StatefulDataLoader(range(16), 2, sampler=kind(), num_workers=workers) for _ in range(2)
    )
    loader.set_epoch(3)
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))


COPIERS = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "cloudpickle": lambda value: pickle.loads(cloudpickle.dumps(value)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


def of_a_local_class():
    class Local:
        seed = 7

        def set_epoch(self, epoch):
            self.seed = 1000 * epoch + 7

        def __iter__(self):
            return iter(order_for(self.seed))

    return Local()


@pytest.mark.parametrize(
    ("make", "copier"),
    [*((FoldsItsEpoch, name) for name in COPIERS), (of_a_local_class, "cloudpickle")],
)
def test_a_copy_of_a_sampler_whose_set_epoch_is_recorded_is_independent(make, copier):
    loader = StatefulDataLoader(range(16), None, sampler=(sampler := make()))
    sampler.set_epoch(1)
    next(indices := iter(loader))
    before = loader.state_dict()
    twin = COPIERS[copier](sampler)
    assert vars(twin) == vars(sampler) == {"seed": 1007}
    twin.set_epoch(5)
    assert loader.state_dict() == before
    assert list(indices) == order_for(1007)[1:]
    sampler.set_epoch(2)
    assert (list(twin), list(loader)) == (order_for(5007), order_for(2007))


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("kind", [InPlace, ShufflesOnWhenTold])
def test_a_copy_of_a_loader_keeps_its_journal(kind, copier):
    def make(seed):
        seed_everything(seed)
        return StatefulDataLoader(range(16), None, sampler=kind())

    def epoch(loader, number):
        loader.set_epoch(number)
        return list(loader)

    unbroken = make(0)
    whole = [epoch(unbroken, number) for number in range(5)]
    original = make(0)
    epoch(original, 0), epoch(original, 1)
    twin = COPIERS[copier](original)
    assert epoch(twin, 2) == whole[2]
    twin.set_epoch(3)
    next(iter(twin))
    (resumed := make(1)).load_state_dict(twin.state_dict())
    assert [epoch(resumed, 3), epoch(resumed, 4)] == [whole[3][1:], whole[4]]


class Slow(InPlace):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def __iter__(self):
        time.sleep(self.seconds)
        return super().__iter__()


@pytest.mark.parametrize(("seconds", "count"), [(0, 0), (0.8, 1)])
@pytest.mark.long
def test_only_a_slow_replay_warns_and_it_names_the_cure(seconds, count):
    loader = StatefulDataLoader(range(16), None, sampler=Slow(0))
    for _ in range(5):
        list(loader)
    next(indices := iter(loader))
    resumed = StatefulDataLoader(range(16), None, sampler=Slow(seconds))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed.load_state_dict(loader.state_dict())
        assert list(resumed) == list(indices)
    assert len(caught) == count
    for warning in caught:
        assert "Slow runs through the 5 epochs" in str(warning.message)
        assert "state_dict()" in str(warning.message)


class SavesOnlyItsGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(5)

    def __len__(self):
        return 8

    def __iter__(self):
        return (int(self.rng.integers(100)) for _ in range(8))

    def set_epoch(self, epoch, stage):
        pass

    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


class Staged:
    offset = 0

    def __iter__(self):
        return iter(range(self.offset, self.offset + 8))

    def set_epoch(self, epoch, stage):
        self.offset += epoch + stage


@pytest.mark.parametrize("kind", [SavesOnlyItsGenerator, Staged])
def test_a_state_without_a_place_and_a_set_epoch_with_two_arguments(kind):
    def train(first=0, state=None):
        loader = StatefulDataLoader(range(100), None, sampler=kind())
        if state:
            loader.load_state_dict(state)
        seen, saved = [], []
        for epoch in range(first, 3):
            loader.sampler.set_epoch(epoch, stage=10)
            for index in loader:
                seen.append(index)
                saved.append((epoch, loader.state_dict()))
        return seen, saved

    whole, saved = train()
    for done, checkpoint in enumerate(saved, 1):
        assert train(*checkpoint)[0] == whole[done:], done

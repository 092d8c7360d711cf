"""Samplers, datasets and collates that carry something from one epoch or batch to the next."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

from shmloader import StatefulDataLoader
from support.compare import seed_everything
from support.samplers import (
    REPEATABLE,
    VARYING_BY_CALL,
    BackAndForth,
    Counter,
    Cycling,
    InPlace,
    LongList,
    Pool,
    ShufflesOnAndSaves,
    Unseen,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*has no state_dict")


class Drawing:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return iter(torch.randperm(16, generator=self.generator).tolist())


class Sixteen(data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index


class Lazy(Sixteen):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng()
        return self.rng.random()


class WorkerSeed(Sixteen):
    def __getitem__(self, index):
        return data.get_worker_info().seed


class WithState(Sixteen):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Mixup:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, samples):
        return torch.tensor(samples) + self.rng.random()


def shared_generator():
    generator = torch.Generator().manual_seed(1)
    return {"sampler": Drawing(generator), "generator": generator}


CASES = {
    "in place": lambda: {"sampler": InPlace()},
    "in place, with a worker": lambda: {"sampler": InPlace(), "num_workers": 1},
    "counter": lambda: {"sampler": Counter()},
    "pool": lambda: {"sampler": Pool()},
    "long list": lambda: {"sampler": LongList()},
    "iterator": lambda: {"sampler": Cycling()},
    "set": lambda: {"sampler": Unseen()},
    "flag": lambda: {"sampler": BackAndForth()},
    "shared generator": shared_generator,
    "lazy generator": lambda: {"dataset": Lazy()},
    "lazy generator in a worker": lambda: {"dataset": Lazy(), "num_workers": 1},
    "collate": lambda: {"dataset": WithState(), "collate_fn": Mixup()},
    "worker's seed": lambda: {
        "dataset": WorkerSeed(),
        "num_workers": 1,
        "persistent_workers": True,
    },
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_is_resumed_again_and_again_is_exact(case):
    def make(seed):
        seed_everything(seed)
        return StatefulDataLoader(**{"dataset": Sixteen(), "batch_size": 4} | CASES[case]())

    def resumed(loader):
        new = make(1)
        new.load_state_dict(loader.state_dict())
        return new

    loader = make(0)
    expected = [batch.tolist() for _ in range(3) for batch in loader]
    loader, got = make(0), []
    for _ in range(3):
        got.append(next(iter(loader)).tolist())
        loader = resumed(loader)
        got += [batch.tolist() for batch in loader]
        loader = resumed(loader)
    assert got == expected


@pytest.mark.parametrize("epochs", [1, 2, 3])
@pytest.mark.parametrize("kind", [Pool, LongList, Cycling, Unseen, BackAndForth])
def test_a_state_from_between_any_two_epochs_is_exact(kind, epochs):
    loader, resumed = (StatefulDataLoader(Sixteen(), None, sampler=kind()) for _ in range(2))
    list(itertools.chain(*[loader] * epochs))
    resumed.load_state_dict(loader.state_dict())
    assert [*resumed, *resumed] == [*loader, *loader]


def run_and_resume(kind, moment, **options):
    """A third epoch's order, and a loader with a state from the end of the second."""

    def make():
        seed_everything(0)
        return StatefulDataLoader(Sixteen(), 4, sampler=kind(), **options)

    loader, states = make(), {}
    for epoch in range(2):
        loader.set_epoch(epoch)
        for _ in loader:
            states["in the last step"] = loader.state_dict()
    states["after the loop"] = loader.state_dict()
    order = epoch_of(loader, 2)
    resumed = make()
    resumed.load_state_dict(states[moment])
    return order, resumed


def epoch_of(loader, epoch):
    loader.set_epoch(epoch)
    return torch.cat(list(loader)).tolist()


at_an_epochs_end = pytest.mark.parametrize("moment", ["in the last step", "after the loop"])


@pytest.mark.pairwise
@at_an_epochs_end
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [*REPEATABLE, *VARYING_BY_CALL, ShufflesOnAndSaves])
def test_a_loop_that_goes_on_with_the_next_epoch_is_exact(kind, workers, moment):
    order, resumed = run_and_resume(kind, moment, num_workers=workers)
    assert epoch_of(resumed, 2) == order


@pytest.mark.filterwarnings("ignore:The state was saved after 2 batches")
@pytest.mark.parametrize("kind", REPEATABLE)
def test_a_loop_that_cuts_its_epochs_short_is_exact(kind):
    loader, resumed = (StatefulDataLoader(Sixteen(), 4, sampler=kind()) for _ in range(2))
    for epoch in range(2):
        loader.set_epoch(epoch)
        list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert epoch_of(resumed, 2) == epoch_of(loader, 2)


def after_an_epoch(make):
    loader, resumed = make(), make()
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    return loader, resumed


@pytest.mark.parametrize("is_told_first", [False, True])
def test_a_sampler_whose_earlier_epochs_differ_is_refused_and_the_way_on_works(is_told_first):
    loader, resumed = after_an_epoch(lambda: StatefulDataLoader(Sixteen(), 4, sampler=InPlace()))
    resumed.sampler.indices.reverse()
    resumed.set_epoch(1)
    with pytest.raises(ValueError, match=r"another order.*state_dict\(\).*set_epoch\(1\)"):
        iter(resumed)
    if is_told_first:
        resumed = StatefulDataLoader(Sixteen(), 4, sampler=resumed.sampler)
    resumed.set_epoch(1)
    if is_told_first:
        resumed.load_state_dict(loader.state_dict())
    assert sorted(torch.cat(list(resumed)).tolist()) == list(range(16))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("kind", [InPlace, Counter])
def test_a_stream_that_changes_itself_is_refused_between_epochs(kind, options):
    class Stream(kind, data.IterableDataset):
        pass

    _, resumed = after_an_epoch(lambda: StatefulDataLoader(Stream(), 4, **options))
    with pytest.raises(ValueError, match=r"changed dataset\..*state_dict.*set_epoch\(1\)"):
        iter(resumed)

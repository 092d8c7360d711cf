"""Samplers that hold many others, and streams that do not repeat themselves."""

import itertools
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from shmloader import StatefulDataLoader
from support.compare import assert_same, random_streams, seed_everything
from support.datasets import Computed, Counting, draws

pytestmark = pytest.mark.filterwarnings("ignore:.*has no state_dict", "ignore:.*epoch is skipped")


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


@pytest.mark.long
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


def resumed_with(first, second, **options):
    loader, resumed = (StatefulDataLoader(each, 2, **options) for each in (first, second))
    list(itertools.islice(batches := iter(loader), 5))
    resumed.load_state_dict(loader.state_dict())
    return resumed, batches


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_a_replay_that_differs_is_refused_until_the_next_epoch_is_set(sample, workers):
    resumed, rest = resumed_with(Stream(0, sample), Stream(0, sample), num_workers=workers)
    assert repr(list(resumed)) == repr(list(rest))
    resumed, _ = resumed_with(Stream(0, sample), Stream(1, sample), num_workers=workers)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"(?s)save., in batch\['ids'\].*set_epoch\(1\)"):
            next(iter(resumed))
    resumed.set_epoch(1)
    assert len(list(resumed)) == 20


@pytest.mark.parametrize("workers", [0, 2])
def test_a_replay_that_ends_early_is_refused(workers):
    resumed, _ = resumed_with(Stream(0, int), Stream(0, int, length=4), num_workers=workers)
    with pytest.raises(ValueError, match="repeat some samples and lose others"):
        list(resumed)


class ShardedAfterShuffling(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        for position in range(40):
            if position % 8 == 0:
                order = position + np.random.permutation(8)
            if position % info.num_workers == info.id:
                yield order[position % 8]


def seed_alike(_):
    np.random.seed(7)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_are_seeded_alike_still_shuffle_alike(persistent):
    options = {"num_workers": 2, "worker_init_fn": seed_alike, "persistent_workers": persistent}
    loader, resumed = (StatefulDataLoader(ShardedAfterShuffling(), 2, **options) for _ in range(2))
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(40))
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(torch.cat([first, *resumed]).tolist()) == list(range(40))


def test_a_persistent_worker_goes_on_from_the_last_batch_that_the_loop_took():
    def make():
        return StatefulDataLoader(Counting(99, draws), 2, num_workers=2, persistent_workers=True)

    list(itertools.islice(loader := make(), 3))
    next(batches := iter(loader))
    (resumed := make()).load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))


class Unrepeatable(data.Sampler):
    def __init__(self, form, length=40):
        self.form, self.length = form, length

    def __iter__(self):
        return map(self.form, random.SystemRandom().sample(range(40), self.length))


FORMS = [int, str, lambda n: (0, n), lambda n: np.array([0, n]), lambda n: {"at": n}]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_a_sampler_that_cannot_repeat_itself_is_refused_until_the_next_epoch_is_set(form, workers):
    dataset = Computed(40, lambda _: 0)
    resumed, _ = resumed_with(dataset, dataset, sampler=Unrepeatable(form), num_workers=workers)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"another order.*set_epoch\(1\)"):
            iter(resumed)
    resumed.set_epoch(1)
    assert len(list(resumed)) == 20


def test_a_sampler_that_ends_before_the_saved_place_is_refused():
    resumed, _ = resumed_with(range(40), range(40), sampler=Unrepeatable(int))
    resumed.sampler.length = 4
    with pytest.raises(ValueError, match="another order"):
        iter(resumed)


class Named(data.Sampler):
    def __init__(self, name):
        setattr(self, name, random.Random(0))

    def __iter__(self):
        (rng,) = vars(self).values()
        return iter(rng.sample(range(9), 9))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("count", [2, None])
def test_a_saved_generator_without_an_owner_is_refused(count):
    saved, resumed = (StatefulDataLoader(range(9), sampler=Named(name)) for name in ("old", "new"))
    list(itertools.islice(saved, count))
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match=r"generator \S+\.old.*set_epoch\(1\)"):
        iter(resumed)


def test_a_run_that_begins_at_a_later_epoch_does_not_repeat_the_first():
    def order(epoch):
        seed_everything(0)
        loader = StatefulDataLoader(range(40), None, shuffle=True)
        loader.set_epoch(epoch)
        return list(loader)

    assert order(0) != order(3) == order(3)


class Shuffler(data.Sampler):
    def __iter__(self):
        return iter(np.random.permutation(40).tolist())


def test_processes_that_agree_on_one_global_generator_agree_on_its_order():
    def orders(torch_seed):
        np.random.seed(0), torch.manual_seed(torch_seed)
        loader = StatefulDataLoader(range(40), None, sampler=Shuffler())
        return list(loader), list(loader)

    first, second = orders(1)
    assert first != second
    assert (first, second) == orders(2)


class Paired(data.Dataset):
    def __init__(self):
        self.for_image, self.for_mask, self.other = (random.Random(seed) for seed in (1, 1, 2))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.for_image.random(), self.for_mask.random(), self.other.random()


@pytest.mark.parametrize("workers", [0, 2])
def test_generators_that_a_dataset_seeded_alike_stay_alike(workers):
    loader = StatefulDataLoader(Paired(), None, num_workers=workers)
    images, masks, others = zip(*loader, *loader, strict=True)
    assert images == masks
    assert len({*images, *others}) == 24


@pytest.mark.parametrize("dataset", [Computed(6, draws), Counting(6, draws)])
def test_loading_in_this_process_leaves_the_loops_random_numbers_alone(dataset):
    list(loader := StatefulDataLoader(dataset, 2))
    before = random_streams()
    list(loader)
    assert random_streams() == before


def test_the_checksum_leaves_batches_resizable():
    batch = next(iter(StatefulDataLoader(Stream(0, torch.tensor), 2)))
    assert batch.resize_(1000).numel() == 1000

"""A cache never freezes what should vary."""

import argparse
import asyncio
import collections
import itertools
import multiprocessing
import os
import pickle
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import ConcatDataset, Subset

from shmloader import CachedDataset, DataLoader, get_batch_info
from support.compare import random_streams, seed_everything
from support.datasets import Computed, ComputedInBulk, Later

HELD = np.random.default_rng(0)
COUNTER = itertools.count()
RANDOM = {
    "torch": lambda _: torch.rand(()),
    "numpy": lambda _: np.random.randn(),
    "python": lambda _: random.random(),
    "a held generator": lambda _: HELD.random(),
    "fresh entropy": lambda _: np.random.default_rng().random(),
    "the system's entropy": lambda _: os.urandom(8),
    "a clock": lambda _: time.perf_counter_ns(),
    "a counter": lambda _: next(COUNTER),
    "a flip": lambda _: random.random() < 0.5,
    "a rare flip": lambda _: random.random() < 0.2,
}


@pytest.mark.parametrize("kind", [Computed, ComputedInBulk])
@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.filterwarnings("ignore:CachedDataset loads a sample each time")
def test_a_random_dataset_is_refused_unless_it_is_frozen(name, kind):
    seed_everything(0)
    dataset = Subset(kind(40, RANDOM[name]), range(40))
    with pytest.raises(ValueError, match=r"(?s)transform=augment.*freeze=True"):
        list(DataLoader(CachedDataset(dataset, 1 << 20), 2, collate_fn=list))
    frozen = DataLoader(CachedDataset(dataset, 1 << 20, freeze=True), 2, collate_fn=list)
    assert list(frozen) == list(frozen)


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 2}, {"max_bad_samples": 1000}, {"num_workers": 1, "max_bad_samples": 1000}],
    ids=str,
)
def test_the_refusal_reaches_the_loop(options):
    dataset = ConcatDataset([range(8), Computed(8, RANDOM["torch"])])
    with pytest.raises(ValueError, match="freeze=True"):
        list(DataLoader(CachedDataset(dataset, 1 << 20), 4, **options))


def test_an_async_dataset_is_judged_too():
    with pytest.raises(ValueError, match="freeze=True"):
        asyncio.run(CachedDataset(Later(2, RANDOM["python"]), 1 << 20)[0])


def test_a_sample_that_drew_and_came_out_equal_is_served_but_not_stored():
    dataset = Computed(50, lambda index: index + (random.random() < 1e-9))
    results = []
    with pytest.warns(RuntimeWarning, match="drew random numbers"):
        for each in (dataset, CachedDataset(dataset, 1 << 20)):
            seed_everything(0)
            loader = DataLoader(each, 10, collate_fn=list)
            results.append((list(loader), list(loader), random_streams()))
    assert results[0] == results[1]
    assert loader.stats().cache.samples == 0


@pytest.mark.parametrize("seed", [random.seed, np.random.seed, torch.manual_seed])
def test_a_dataset_that_seeds_by_its_index_is_cached(seed):
    draw = {random.seed: random.random, np.random.seed: np.random.rand}.get(
        seed, lambda: torch.rand(1)
    )
    dataset = Computed(50, lambda index: (seed(index), float(draw()))[1])
    loader = DataLoader(CachedDataset(dataset, 1 << 20), 50, collate_fn=list)
    assert list(loader) == list(loader) == [[dataset[index] for index in range(50)]]
    assert loader.stats().cache.hit_rate == 1


class ByEpoch(Computed):
    epoch = 0

    def __getitem__(self, index):
        return hash((self.epoch, index))


def test_a_dataset_that_follows_an_attribute_is_refused_when_that_changes(any_workers):
    loader = DataLoader(CachedDataset(dataset := ByEpoch(8, None), 1 << 20), 2, **any_workers)
    list(loader)
    dataset.epoch = 1
    with pytest.raises(ValueError, match="now gives another sample"):
        next(iter(loader))


LEVEL = 0


@pytest.mark.parametrize("place", ["class", "module", "closure"])
def test_so_is_one_that_follows_a_variable(place, monkeypatch):
    class Levelled(Computed):
        level = 0

        def __getitem__(self, index):
            return self.level + LEVEL + level

    level = 0
    loader = DataLoader(CachedDataset(Levelled(2, None), 1e6), None)
    assert list(loader) == [0, 0]
    if place == "class":
        Levelled.level = 1
    elif place == "module":
        monkeypatch.setitem(globals(), "LEVEL", 1)
    else:
        level = 1
    with pytest.raises(ValueError, match="now gives another sample"):
        next(iter(loader))


class Counts(Computed):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return np.random.default_rng(index).random()


@pytest.mark.parametrize("loader", [DataLoader, data.DataLoader])
@pytest.mark.parametrize("replacement", [False, True])
def test_only_a_small_share_is_loaded_again(loader, replacement):
    cached = CachedDataset(dataset := Counts(2000, None), 1e7)
    list(loader(cached, 10))
    assert 2000 < dataset.loads < 2020
    dataset.loads = 0
    list(loader(cached, 10, sampler=data.RandomSampler(cached, replacement)))
    assert 8 <= dataset.loads < (140 if replacement else 13)


class Settings(dict):
    pass


class Slotted:
    __slots__ = ("level",)


def holders():
    """Each gives a function that reads a setting, and one that changes it."""
    module, slotted, mapping = types.ModuleType("config"), Slotted(), Settings(level=0)
    members, array = set(), np.zeros(1000)
    module.level = slotted.level = 0
    return {
        "module": (lambda: module.level, lambda: setattr(module, "level", 1)),
        "slots": (lambda: slotted.level, lambda: setattr(slotted, "level", 1)),
        "dict subclass": (lambda: mapping["level"], lambda: mapping.update(level=1)),
        "set": (lambda: len(members), lambda: members.add(1)),
        "large array": (lambda: array[-1], lambda: array.fill(1)),
    }


def part_of_an_epoch(loader, cached):
    split = Subset(cached, range(100, 400))
    return itertools.islice(loader(split, None, shuffle=True), 3)


EPOCHS = {
    "ours": lambda cached: DataLoader(cached, None, shuffle=True),
    "ours, in part": lambda cached: part_of_an_epoch(DataLoader, cached),
    "ours, on threads": lambda cached: DataLoader(cached, None, True, fetch_concurrency=8),
    "torch's": lambda cached: data.DataLoader(cached, None, shuffle=True),
    "torch's, in part": lambda cached: part_of_an_epoch(data.DataLoader, cached),
    "a plain loop": lambda cached: map(cached.__getitem__, random.sample(range(400), 400)),
}


@pytest.mark.parametrize("holder", holders())
@pytest.mark.parametrize(
    "way",
    [pytest.param(n, marks=[pytest.mark.patches] * (n == "torch's, in part")) for n in EPOCHS],
)
def test_a_change_between_epochs_raises_before_an_old_sample_is_served(holder, way):
    read, change = holders()[holder]
    cached = CachedDataset(Computed(400, lambda index: index + read()), 1e7)
    for _ in range(2):
        list(map(cached.__getitem__, range(400)))
    for _ in range(3):
        list(EPOCHS[way](cached))
    change()
    with pytest.raises(ValueError, match="now gives another sample"):
        next(iter(EPOCHS[way](cached)))


@pytest.mark.parametrize(
    "loader", [DataLoader, pytest.param(data.DataLoader, marks=pytest.mark.patches)]
)
def test_persistent_workers_check_each_epoch(loader):
    level = torch.zeros(1000).share_memory_()
    cached = CachedDataset(Computed(400, lambda index: index + level[-1].item()), 1e7)
    batches = loader(cached, 4, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(2):
        list(batches)
    level += 1
    with pytest.raises(ValueError, match="now gives another sample"):
        next(iter(batches))
    batches._iterator._shutdown_workers()


def test_augmentation_that_is_turned_on_later_is_refused():
    chance = 0
    cached = CachedDataset(Computed(40, lambda _: chance and random.random() < chance), 1e6)
    list(loader := DataLoader(cached, 40, collate_fn=list))
    chance = 0.5
    with pytest.raises(ValueError, match="transform=augment"):
        list(loader)


class Substitutes(Computed):
    """Its function picks a sample in place of an unreadable one."""

    unreadable = (0, 1, 2, 30)

    def __getitem__(self, index):
        while index in self.unreadable:
            index = int(self.function.random() * self.length)
        return index


class SubstitutesInBulk(Substitutes):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("kind", [Substitutes, SubstitutesInBulk])
@pytest.mark.parametrize("generator", [lambda: random, lambda: np.random, lambda: random.Random(1)])
@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.filterwarnings("ignore:CachedDataset loads a sample each time")
def test_a_few_random_samples_are_served_and_not_stored(kind, generator, in_file, tmp_path):
    def epochs(wrap):
        seed_everything(0)
        loader = DataLoader(wrap(kind(64, generator())), 8, collate_fn=list)
        return [list(loader) for _ in range(4)], random_streams(), loader

    options = {"directory": tmp_path, "version": "1"} if in_file else {}
    *got, loader = epochs(lambda dataset: CachedDataset(dataset, 1e6, **options))
    assert got == list(epochs(lambda dataset: dataset)[:2])
    assert loader.stats().cache.hits == 60


@pytest.mark.parametrize(
    ("generator", "options"),
    [
        (np.random, {"num_workers": 2}),
        (random, {"fetch_concurrency": 4}),
        (random.SystemRandom(), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:CachedDataset loads a sample each time")
def test_substitutes_stay_random_in_workers_on_threads_and_with_entropy(generator, options):
    loader = DataLoader(
        CachedDataset(Substitutes(100_000, generator), 1e6), 8, sampler=range(64), **options
    )
    epochs = torch.stack([torch.cat(list(loader)) for _ in range(4)])
    assert [n for n in range(64) if len(epochs[:, n].unique()) > 1] == [0, 1, 2, 30]


def test_a_sample_that_has_become_unreadable_is_no_change():
    cached = CachedDataset(dataset := Substitutes(100_000, random), 1e6)
    dataset.unreadable = ()
    list(loader := DataLoader(cached, 8, sampler=range(64)))
    dataset.unreadable = (0,)
    with pytest.warns(RuntimeWarning, match="drew random numbers"):
        assert torch.cat(list(loader))[1:].tolist() == list(range(1, 64))


def with_palette(level):
    (image := Image.new("P", (2, 2))).putpalette([level, 0, 0])
    return image


def with_attribute(level):
    (tensor := torch.zeros(2)).size_of_canvas = level, 8
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        with_palette,
        with_attribute,
        lambda level: collections.OrderedDict(sorted({"a": 1, "b": 2}.items(), reverse=level)),
        lambda level: torch.ones(4) + level / 1000,
        lambda level: types.SimpleNamespace(boxes=[{"area": np.float32(level)}]),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_change_to_any_part_of_a_sample_is_seen(make, is_nested):
    level, cached = 0, CachedDataset(Computed(4, lambda _: make(level)), 1e6)
    loader = DataLoader(CachedDataset(cached, 1e6) if is_nested else cached, collate_fn=len)
    list(loader), list(loader)
    level = 1
    with pytest.raises(ValueError, match="now gives another sample"):
        next(iter(loader))


@pytest.mark.parametrize("in_file", [False, True])
def test_rounding_and_an_unpickled_dtype_are_no_change(in_file, tmp_path):
    def load(index):
        rows = pickle.loads(pickle.dumps(table)) if data.get_worker_info() else table
        return rows[index], torch.tensor(
            np.nextafter(rows[index], 9 * bool(data.get_worker_info()))
        )

    table = np.ones((8, 4), np.float32)
    cached = CachedDataset(Computed(8, load), 1e6, directory=tmp_path if in_file else None)
    cached[0], cached[1]
    list(DataLoader(cached, num_workers=1))
    list(loader := DataLoader(cached))
    assert loader.stats().cache.hit_rate == 1


@pytest.mark.filterwarnings("ignore:CachedDataset loads a sample each time")
def test_a_lone_thread_stores_no_sample_that_drew():
    loader = DataLoader(CachedDataset(Computed(99, lambda _: random.random() < 1e-9), 1e6))
    (thread := threading.Thread(target=list, args=[loader])).start()
    thread.join()
    assert (loader.stats().cache.misses, loader.stats().cache.samples) == (99, 0)


def test_the_order_of_a_set_is_no_change():
    orders = itertools.cycle([[0, 8, 16], [16, 8, 0]])
    loader = DataLoader(CachedDataset(Computed(9, lambda _: set(next(orders))), 1e6), None)
    assert list(loader) == list(loader) == [{0, 8, 16}] * 9
    assert loader.stats().cache.hit_rate == 1


def test_an_attribute_that_does_not_matter_may_change():
    loader = DataLoader(CachedDataset(dataset := ByEpoch(8, None), 1 << 20), 8, collate_fn=list)
    first, dataset.name = list(loader), "renamed"
    assert list(loader) == first
    assert loader.stats().cache.hit_rate == 1


def test_a_dataset_that_follows_the_workers_seed_is_refused():
    cached = CachedDataset(Computed(8, lambda index: torch.initial_seed() % 9999 + index), 1 << 20)
    seed_everything(0)
    list(loader := DataLoader(cached, 2, num_workers=1))
    with pytest.raises(ValueError, match="now gives another sample"):
        next(iter(loader))


def test_a_dataset_that_follows_its_batch_is_refused():
    cached = CachedDataset(Computed(8, lambda _: get_batch_info().epoch), 1 << 20)
    list(loader := DataLoader(cached, 2))
    with pytest.raises(ValueError, match="now gives another sample"):
        next(iter(loader))


def test_the_draws_of_other_threads_do_not_keep_samples_out():
    def load(index):
        time.sleep(0.001)
        return index

    cached = CachedDataset(Computed(200, load), 1 << 20, lambda index: (index, random.random()))
    loader = DataLoader(cached, 8, fetch_concurrency=8)
    for _ in range(2):
        assert torch.cat([indices for indices, _ in loader]).tolist() == list(range(200))
    assert loader.stats().cache.hit_rate == 1


def test_a_transform_draws_as_it_would_inside_the_dataset():
    def augment(index):
        return index + random.random() + np.random.randn() + torch.rand(()).item()

    results = []
    for each in (Computed(9, augment), CachedDataset(range(9), 1 << 20, augment)):
        seed_everything(0)
        loader = DataLoader(each, 3, shuffle=True, collate_fn=list)
        results.append((list(loader), list(loader), random_streams()))
    assert results[0] == results[1]


@pytest.mark.filterwarnings("ignore:CachedDataset loads a sample each time")
def test_a_draw_for_another_sample_of_the_batch_is_not_taken_for_seeding():
    dataset = ComputedInBulk(8, lambda index: random.random() if index % 4 == 1 else 0.0)
    loader = DataLoader(CachedDataset(dataset, 1e6), 4, collate_fn=list)
    assert list(loader) != list(loader)


def test_a_change_is_seen_after_many_that_did_not_matter():
    class Late(ByEpoch):
        def __getitem__(self, index):
            return index + (self.epoch >= 20)

    loader = DataLoader(CachedDataset(dataset := Late(8, None), 1e6), 4)
    for epoch in range(20):
        dataset.epoch = epoch
        list(loader)
    dataset.epoch = 20
    with pytest.raises(ValueError, match="now gives another sample"):
        next(iter(loader))


SETTINGS, ARGUMENTS = {"level": 0}, argparse.Namespace(level=0)


class ByHolders:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.value = context.Value("i", 0)
        self.tensor, self.array = torch.zeros(()).share_memory_(), np.zeros(1)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        held = self.value.value + self.tensor.item() + self.array[0]
        return index + held + SETTINGS["level"] + ARGUMENTS.level


@pytest.mark.parametrize("place", ["value", "tensor", "array", "dict", "namespace"])
def test_a_change_inside_a_small_holder_is_seen(place, monkeypatch):
    options = {"num_workers": 1, "persistent_workers": True} if place in ("value", "tensor") else {}
    list(loader := DataLoader(CachedDataset(dataset := ByHolders(), 1e6), 4, **options))
    {
        "value": lambda: setattr(dataset.value, "value", 1),
        "tensor": lambda: dataset.tensor.fill_(1),
        "array": lambda: dataset.array.fill(1),
        "dict": lambda: monkeypatch.setitem(SETTINGS, "level", 1),
        "namespace": lambda: monkeypatch.setattr(ARGUMENTS, "level", 1),
    }[place]()
    with pytest.raises(ValueError, match="now gives another sample"):
        next(iter(loader))


def test_new_indices_of_a_subset_never_give_the_sample_of_another_part():
    subset = Subset(ConcatDataset([range(4), range(10, 14)]), [0, 1, 2, 3])
    loader = DataLoader(CachedDataset(subset, 1e6), None)
    assert list(loader) == [0, 1, 2, 3]
    subset.indices = [4, 5, 6, 7]
    assert list(loader) == [10, 11, 12, 13]

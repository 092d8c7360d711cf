"""Samplers built from parts resume exactly from every point, or are refused for the one reason."""

import copy
import io
import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from shmloader import StatefulDataLoader
from support.compare import seed_everything
from support.depth import examples

pytestmark = pytest.mark.filterwarnings("ignore:The state was saved after")

LENGTH, EPOCHS = 6, 4
PARTS = {
    "order": ["a copy", "in place", "the dataset's", "each index anew"],
    "generator": ["random", "numpy", "torch", "its own", "the dataset's", "by its count"],
    "iterator": ["a generator", "a list's", "itself"],
    "is_endless": [False, False, True],
    "set_epoch": [None, "an attribute", "folded into a seed", "shuffles"],
    "has_length": [False, True],
    "state": [None, None, "scores", "goes on", "goes on once"],
    "is_updated": [False, True],
    "batches": ["of one", "of two", "of four", "its own"],
    "loop": ["to the end", "breaks at the last", "cuts it short"],
    "tells": ["the loader", "the sampler"],
    "ahead": [{}, {}, {"fetch_concurrency": 1}, {"fetch_concurrency": 1}, {"num_workers": 1}],
    "every": [1, 1, 1, 2, None],
}
Parts = dataclass(type("Parts", (), {"__annotations__": dict.fromkeys(PARTS)}))


def any_parts(rng):
    parts = Parts(**{name: rng.choice(choices) for name, choices in PARTS.items()})
    if parts.state:  # A state has all that decides the order, and a list's iterator has no place.
        parts.order = parts.order.replace("the dataset's", "in place")
        parts.generator = parts.generator.replace("the dataset's", "its own")
    if parts.is_endless or parts.state in ("goes on", "goes on once"):
        parts.iterator = parts.iterator.replace("a list's", "a generator")
    if parts.is_endless and parts.loop == "to the end":
        parts.loop = "breaks at the last"
    if parts.loop == "breaks at the last" and not parts.is_endless:
        parts.has_length = True
    if parts.state == "scores":  # With no place, it draws a whole epoch or each index anew.
        parts.has_length |= not parts.is_endless and parts.order == "each index anew"
        parts.order = "each index anew" if parts.is_endless else parts.order
        parts.generator = parts.generator.replace("by its count", "its own")
    return parts


class Rows:
    def __init__(self):
        self.order, self.rng = list(range(LENGTH)), random.Random(1)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return index


class Built:
    def __init__(self, parts, dataset):
        self.parts, self.dataset = parts, dataset
        self.rng = random.Random(random.random())  # Another in each run.
        self.kept, self.order, self.place = list(range(LENGTH)), [], 0
        self.seed = self.count = self.score = 0
        self.is_loaded = False

    def _number(self, place):
        by_count = random.Random(f"{self.seed} {self.count} {place}")
        return {
            "random": random.random,
            "numpy": np.random.rand,
            "torch": lambda: torch.rand(()).item(),
            "its own": self.rng.random,
            "the dataset's": self.dataset.rng.random,
            "by its count": by_count.random,
        }[self.parts.generator]()

    def _new_order(self):
        self.count, self.place, kind = self.count + 1, 0, self.parts.order
        if kind != "each index anew":
            order = {"in place": self.kept, "the dataset's": self.dataset.order}.get(kind)
            order = order or list(self.kept)
            random.Random(self._number(self.place) + self.seed + self.score).shuffle(order)
            self.order = list(order)

    def _start(self):
        goes_on = self.is_loaded or (self.parts.state == "goes on" and 0 < self.place < LENGTH)
        if not goes_on or not self.count:
            self._new_order()
        self.is_loaded = False

    def _index(self):
        if self.place == LENGTH and self.parts.is_endless:
            self._new_order()
        if self.place == LENGTH:
            self.seed += self.parts.iterator == "a generator" and not self.parts.state
            return None
        self.place += 1
        if self.parts.order == "each index anew":
            return int(self._number(self.place) * 90 + self.seed + self.score) % 90
        return self.order[self.place - 1] + (self.score % 9 if self.parts.state != "scores" else 0)

    def __next__(self):
        if (index := self._index()) is None:
            raise StopIteration
        return [index, 99] if self.parts.batches == "its own" else index

    def _generate(self):
        self._start()
        yield from iter(self.__next__, None)

    def __iter__(self):
        if self.parts.iterator == "itself":
            self._start()
            return self
        return (
            self._generate() if self.parts.iterator == "a generator" else iter([*self._generate()])
        )


class WithLength:
    def __len__(self):
        return LENGTH


class WithSetEpoch:
    def set_epoch(self, epoch):
        if self.parts.set_epoch == "shuffles":
            random.Random(self._number(epoch)).shuffle(self.kept)
        else:
            self.seed = 100 * epoch
        if self.parts.set_epoch == "an attribute":
            self.epoch = epoch


class WithState:
    def state_dict(self):
        names = ["kept", "seed", "score"]
        if self.parts.state != "scores":
            names += ["order", "place", "count"]
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state):
        vars(self).update(state)
        self.is_loaded = self.parts.state == "goes on once"


def loader_of(parts, seed):
    seed_everything(seed)
    extras = {WithLength: parts.has_length, WithSetEpoch: parts.set_epoch, WithState: parts.state}
    bases = [base for base, is_wanted in extras.items() if is_wanted]
    sampler = type("Sampler", (*bases, Built), {})(parts, dataset := Rows())
    if parts.set_epoch == "an attribute":
        sampler.epoch = 0
    size = {"of one": None, "of two": 2, "of four": 4}.get(parts.batches)
    how = {"sampler": sampler, "batch_size": size}
    if parts.batches == "its own":
        how = {"batch_sampler": sampler}
    options = {"snapshot_every_n_steps": parts.every, "collate_fn": copy.copy, **parts.ahead}
    return StatefulDataLoader(dataset, **how, **options), sampler


def train(parts, loader, sampler, epoch=0, done=0, save=lambda *place: None):
    whole = -(-LENGTH // (loader.batch_size or 1))
    steps = {"to the end": None, "breaks at the last": whole, "cuts it short": whole // 2}[
        parts.loop
    ]
    seen = []
    for number in range(epoch, EPOCHS):
        if parts.tells == "the loader":
            loader.set_epoch(number)
        elif parts.set_epoch:
            sampler.set_epoch(number)
        if not done:
            save(len(seen), number, 0)
        for batch in itertools.islice(loader, steps and steps - done):
            seen.append(batch)
            done += 1
            sampler.score += parts.is_updated
            save(len(seen), number, done)
        done = 0
        save(len(seen), number + 1, 0)
    return seen


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check(parts):
    saves = []
    loader, sampler = loader_of(parts, 0)

    def save(count, epoch, done):
        saves.append((count, epoch, done, stored(loader.state_dict())))

    want = train(parts, loader, sampler, save=save)
    is_told = parts.tells == "the loader" or parts.set_epoch
    for count, epoch, done, state in saves:
        is_last = done and count == max(each[0] for each in saves if each[1] == epoch)
        # Only a later epoch's number can tell a loader that the loop has left an epoch.
        is_left = parts.loop != "to the end" and (is_last or (epoch and not done))
        if epoch > 1 or (is_left and not is_told):
            continue
        starts = [(epoch, done)]
        if is_last and is_told and (parts.has_length or is_left):
            starts.append((epoch + 1, 0))
        for start in starts:
            resumed, its_sampler = loader_of(parts, 1)
            resumed.load_state_dict(state)
            # The loop itself saves its changes to a sampler with no state.
            its_sampler.score += count * (parts.is_updated and not parts.state)
            try:
                got = train(parts, resumed, its_sampler, *start)
            except ValueError as error:
                assert parts.is_updated and not parts.state, (error, epoch, done, start)
                assert "state_dict()" in str(error)
            else:
                assert got == want[count:], (epoch, done, start)


@pytest.mark.hypothesis
@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("share", range(2))
def test_every_resume_is_exact_or_needs_a_state(share):
    for number in range(share, examples(500), 2):
        parts = any_parts(random.Random(number))
        try:
            check(parts)
        except AssertionError as error:
            raise AssertionError(f"case {number}: {parts}") from error

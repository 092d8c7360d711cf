"""A StatefulDataLoader continues with exactly the batches that were not yet delivered."""

import copy
import io
import itertools
import json
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from shmloader import StatefulDataLoader, get_batch_info
from support.compare import assert_same, random_streams, seed_everything
from support.datasets import Computed, Counting, Sharded, draws, identity
from support.depth import examples
from support.processes import run, script
from support.samplers import InPlace

FIXTURES = Path(__file__).parents[1] / "fixtures"
_TRACED = ("shmloader._resume", "shmloader._loader")
pytestmark = pytest.mark.filterwarnings("ignore:.*has no state_dict")


class Cursor:
    """An iterator with a state, as torchdata's samplers have."""

    def __init__(self, items):
        self.items, self.place = items, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(self.items):
            raise StopIteration
        self.place += 1
        return self.items[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class WithCursor(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return Cursor(range(self.length)[::-1])


class Shuffling(data.Sampler):
    """Keeps its own place and seed."""

    def __init__(self, length):
        self.length, self.state = length, {"seed": random.random(), "place": 0}

    def __iter__(self):
        order = random.Random(self.state["seed"]).sample(range(self.length), self.length)
        for index in order[self.state["place"] :]:
            self.state["place"] += 1
            yield index
        self.state = {"seed": self.state["seed"] + 1, "place": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Twice(data.Sampler):
    def __init__(self, rng):
        self.halves, self.rng = [data.RandomSampler(range(5)) for _ in range(2)], rng

    def __iter__(self):
        for half in self.halves:
            yield from (index + int(self.rng.random() * 6) for index in half)


class KnowsOnlyItsRound(data.Sampler):
    def __iter__(self):
        return iter(range(11))

    def state_dict(self):
        return {"round": 0}

    def load_state_dict(self, state):
        assert state == {"round": 0}


class FromGlobals(data.Sampler):
    def __iter__(self):
        for index in random.sample(range(9), 9):
            yield index + np.random.randint(2) + int(torch.randint(2, ()))


class Jittered(Shuffling):
    def __iter__(self):
        return (index + random.randrange(3) for index in super().__iter__())


class MakesItsGenerator(data.Sampler):
    rng = None

    def __iter__(self):
        self.rng = self.rng or random.Random(4)
        return iter(self.rng.sample(range(11), 11))


class ShuffledInBlocks(Counting):
    """Its state has its place, but not its order."""

    def __init__(self, length, function, block):
        super().__init__(length, function)
        self.block = block

    def __iter__(self):
        while self.place < self.length:
            first = self.place - self.place % self.block
            order = first + np.random.permutation(self.block)
            for index in order[self.place - first :].tolist():
                self.place += 1
                yield self.function(index)
        self.place = 0


class ShuffledInIter(Counting):
    """Draws its order in `iter()` itself, and with `only_the_rest` by how many samples are left."""

    def __init__(self, length, function, only_the_rest):
        super().__init__(length, function)
        self.only_the_rest = only_the_rest

    def __iter__(self):
        first = self.place if self.only_the_rest else 0
        order = first + torch.randperm(self.length - first)
        return self.read(order[self.place - first :].tolist())

    def read(self, indices):
        for index in indices:
            self.place += 1
            yield self.function(index)
        self.place = 0


class Buffered(Counting):
    """Its state lacks the samples that wait in its shuffle buffer."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 3:
                yield buffer.pop(random.randrange(3))
        yield from buffer


def described(index):
    info = get_batch_info()
    return draws(index), info.epoch, info.batch_index, info.param


class Augmenter:
    """Holds its generators, as the transforms of MONAI and albumentations do."""

    def __init__(self, rng):
        self.steps = [rng, np.random.RandomState(random.getrandbits(9)), fresh_generator()]

    def __call__(self, index):
        first, second, third = self.steps
        return index, first.random(), second.normal(), torch.rand((), generator=third)


SAMPLES = {
    "plain": lambda: identity,
    "global generators": lambda: described,
    "own generators": lambda: Augmenter(np.random.default_rng(random.getrandbits(9))),
}


def fresh_generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


KINDS = {
    "sequential": lambda f: (Computed(11, f), {}),
    "shuffle": lambda f: (Computed(11, f), {"shuffle": True}),
    "generator": lambda f: (Computed(11, f), {"shuffle": True, "generator": fresh_generator()}),
    "weighted": lambda f: (Computed(11, f), {"sampler": data.WeightedRandomSampler([1] * 11, 9)}),
    "own generator": lambda f: (
        Computed(11, f),
        {"sampler": data.RandomSampler(range(11), generator=fresh_generator())},
    ),
    "stateful sampler": lambda f: (Computed(11, f), {"sampler": Shuffling(11)}),
    "stateful sampler iterator": lambda f: (Computed(11, f), {"sampler": WithCursor(11)}),
    "NumPy generator": lambda f: (
        Computed(11, f),
        {"sampler": Twice(np.random.default_rng(random.getrandbits(9)))},
    ),
    "Python generator": lambda f: (
        Computed(11, f),
        {"sampler": Twice(random.Random(random.random()))},
    ),
    "state without a place": lambda f: (Computed(11, f), {"sampler": KnowsOnlyItsRound()}),
    "global generators": lambda f: (Computed(11, f), {"sampler": FromGlobals()}),
    "a state and global generators": lambda f: (Computed(11, f), {"sampler": Jittered(9)}),
    "generator made late": lambda f: (Computed(11, f), {"sampler": MakesItsGenerator()}),
    "journal": lambda f: (Computed(16, f), {"sampler": InPlace()}),
    "stream that shuffles": lambda f: (ShuffledInBlocks(12, f, 12), {}),
    "stream that shuffles blocks": lambda f: (ShuffledInBlocks(12, f, 3), {}),
    "stream that shuffles in iter": lambda f: (ShuffledInIter(12, f, False), {}),
    "stream that shuffles the rest": lambda f: (ShuffledInIter(12, f, True), {}),
    "stream that shuffles in a buffer": lambda f: (Buffered(12, f), {}),
    "stream": lambda f: (Sharded(11, f), {}),
    "stateful stream": lambda f: (Counting(11, f), {}),
    "stateful stream iterator": lambda f: (WithCursor(5), {}),
}


def stored(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def steps(loader, epochs):
    """Each batch, with None where an epoch ends."""
    for _ in range(epochs):
        yield from loader
        yield None


@pytest.mark.timeout(400)
@settings(max_examples=examples(300))
@given(
    kind=st.sampled_from(list(KINDS)),
    sample=st.sampled_from(list(SAMPLES)),
    workers=st.sampled_from([0, 0, 1, 3]),
    persistent=st.booleans(),
    seeded=st.booleans(),
    batch_size=st.sampled_from([2, 3, None]),
    every=st.sampled_from([1, 2, None]),
    cuts=st.lists(st.integers(0, 8), min_size=1, max_size=3),
)
def test_the_rest_and_later_epochs_match(
    kind, sample, workers, persistent, seeded, batch_size, every, cuts
):
    def make(seed):
        seed_everything(seed)
        dataset, options = KINDS[kind](SAMPLES[sample]())
        if seeded:
            options.update(batch_seed=3)
        options.update(batch_param_fn=lambda rng: rng.random())
        options.update(num_workers=workers, persistent_workers=persistent and workers > 0)
        return StatefulDataLoader(dataset, batch_size, snapshot_every_n_steps=every, **options)

    want = list(itertools.islice(steps(make(0), 99), sum(cuts) + 14))
    loader, got = make(0), []
    for seed, cut in enumerate(cuts, 1):
        running = steps(loader, 99)
        got += itertools.islice(running, cut)
        state = stored(loader.state_dict())
        assert state == loader.state_dict()
        loader = make(seed)
        loader.load_state_dict(state)
    got += itertools.islice(steps(loader, 99), 14)
    assert_same(got, want)


def test_a_new_process_continues_under_any_start_method(tmp_path, any_workers):
    source = f"""
        if __name__ == "__main__":
            loader = shmloader.StatefulDataLoader(
                Computed(20, draws), 2, shuffle=True, batch_seed=1, **{any_workers})
            loader.load_state_dict(torch.load("state.pt", weights_only=True))
            torch.save([*loader, *loader], "rest.pt")
    """
    loader = StatefulDataLoader(Computed(20, draws), 2, shuffle=True, batch_seed=1, num_workers=3)
    batches = iter(loader)
    next(batches), next(batches), next(batches)
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    run(script(tmp_path, source), cwd=tmp_path)
    assert_same(torch.load(tmp_path / "rest.pt"), [*batches, *loader])


def resumed(make, after):
    loader = make()
    batches = iter(loader)
    before = list(itertools.islice(batches, after))
    twin = make()
    twin.load_state_dict(loader.state_dict())
    return before, twin


@pytest.mark.parametrize("kind", ["shuffle", "stateful stream"])
def test_skipped_samples_are_not_loaded(kind):
    loaded = []

    def make():
        dataset, options = KINDS[kind](lambda index: loaded.append(index) or index)
        return StatefulDataLoader(dataset, 2, **options)

    list(resumed(make, 3)[1])
    assert sorted(loaded) == list(range(11))


@pytest.mark.parametrize("batch_seed", [None, 3])
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.startswith("stream that shuf")])
def test_a_stream_whose_state_lacks_its_order_resumes_from_each_batch(kind, every, batch_seed):
    """With single samples, a batch that is repeated in a wrong order often agrees by chance."""

    def make(seed):
        seed_everything(seed)
        dataset, _ = KINDS[kind](identity)
        return StatefulDataLoader(
            dataset, None, batch_seed=batch_seed, snapshot_every_n_steps=every
        )

    loader = make(0)
    saved = [(sample, loader.state_dict()) for sample in steps(loader, 2)]
    for done, (_, state) in enumerate(saved[:13], 1):
        (twin := make(1)).load_state_dict(state)
        want = [sample for sample, _ in saved[done:]]
        assert list(itertools.islice(steps(twin, 2), len(want))) == want


@pytest.mark.parametrize("kind", ["stateful stream", "stream that shuffles in iter"])
def test_under_batch_seed_a_random_stream_repeats_one_batch_and_not_the_epoch(kind):
    loaded = []

    def make():
        dataset, _ = KINDS[kind](lambda index: loaded.append(index) or random.random())
        return StatefulDataLoader(dataset, 2, batch_seed=3)

    _, twin = resumed(make, 4)
    loaded.clear()
    rest = torch.cat(list(twin))
    assert len(loaded) == len(rest) + 2


def test_a_stream_without_a_state_is_fast_forwarded_with_a_warning():
    _, twin = resumed(lambda: StatefulDataLoader(Sharded(9, identity), None), 4)
    with pytest.warns(UserWarning, match="discards the 4 batches"):
        assert list(twin) == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("workers", [0, 2])
def test_out_of_order_leaves_no_gap_and_no_repeat(workers):
    slow = Computed(30, lambda index: time.sleep(0.5 * (index == 0)) or index)
    loader = StatefulDataLoader(slow, None, num_workers=2, in_order=False)
    seen = list(itertools.islice(loader, 9))
    assert 0 not in seen
    for count in (1, 1, None):
        state = loader.state_dict()
        loader = StatefulDataLoader(range(30), None, num_workers=workers, in_order=False)
        loader.load_state_dict(state)
        seen += itertools.islice(loader, count)
    assert sorted(seen) == list(range(30))


def test_an_iterator_that_is_never_used_does_not_use_up_the_state():
    _, twin = resumed(lambda: StatefulDataLoader(range(6), None, num_workers=1), 2)
    iter(twin)
    assert list(twin) == [2, 3, 4, 5]


def test_a_distributed_samplers_epoch_is_restored():
    def make():
        return StatefulDataLoader(range(20), 2, sampler=data.DistributedSampler(range(20), 2, 1))

    loader = make()
    loader.sampler.set_epoch(4)
    next(batches := iter(loader))
    twin = make()
    twin.load_state_dict(loader.state_dict())
    assert_same(list(twin), list(batches))


def test_setting_a_later_epoch_skips_the_rest_with_a_warning():
    _, twin = resumed(lambda: StatefulDataLoader(range(6)), 2)
    twin.set_epoch(1)
    with pytest.warns(UserWarning, match="rest of the saved epoch is skipped"):
        assert len(list(twin)) == 6


def test_resuming_leaves_the_global_streams_alone():
    loader = StatefulDataLoader(range(9), shuffle=True, num_workers=1)
    next(iter(loader))
    torch.rand(1)
    before = random_streams()
    loader.load_state_dict(loader.state_dict())
    assert len([*loader, *loader]) == 17
    assert random_streams() == before


def test_the_state_does_not_grow_with_the_dataset():
    def size(length):
        loader = StatefulDataLoader(range(length), 100, shuffle=True)
        list(itertools.islice(loader, length // 200))
        return len(json.dumps(loader.state_dict()))

    assert size(300_000) < size(1000) + 100


def damaged(state):
    text, *rest = state["rank 0"]
    return {**state, "rank 0": (text.replace('"next": 1', '"next": 2'), *rest)}


@pytest.mark.parametrize(
    ("change", "other", "message"),
    [
        (damaged, {}, "damaged"),
        (lambda state: {k: v for k, v in state.items() if k != "rank 0"}, {}, "damaged"),
        (lambda state: {}, {}, "damaged"),
        (lambda state: None, {}, "must be a dict"),
        (lambda state: {**state, "version": 5}, {}, "newer"),
        (lambda state: {"_num_yielded": 1, "_index_sampler_state": None}, {}, "torchdata"),
        (identity, {"dataset": range(13)}, "dataset length was 13"),
        (identity, {"batch_size": 3, "shuffle": False}, "batch size was 3"),
        (identity, {"shuffle": False}, "shuffle"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, other, message):
    options = {"dataset": range(12), "batch_size": 2, "shuffle": True}
    next(iter(source := StatefulDataLoader(**{**options, **other})))
    loader = StatefulDataLoader(**options, num_workers=1)
    next(batches := iter(loader))
    before = copy.deepcopy(loader.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        loader.load_state_dict(change(source.state_dict()))
    assert loader.state_dict() == before
    assert len(list(batches)) == 5


def test_a_stream_cannot_resume_on_another_number_of_workers():
    loader = StatefulDataLoader(Counting(9, identity), num_workers=2)
    next(iter(loader))
    with pytest.raises(ValueError, match="num_workers=3"):
        StatefulDataLoader(Counting(9, identity), num_workers=3).load_state_dict(
            loader.state_dict()
        )


def fixture_loader(name):
    dataset, options = KINDS[name](described)
    options.update(batch_seed=3, batch_param_fn=lambda rng: rng.random(), num_workers=2)
    return StatefulDataLoader(dataset, 2, **options)


def fixture_rest(loader):
    return [[leaf.tolist() for leaf in (*drawn, *rest)] for drawn, *rest in [*loader, *loader]]


IN_EACH_FORMAT = ["shuffle", "stateful sampler", "stateful stream", "stream"]


@pytest.mark.parametrize(
    ("name", "version"), [*itertools.product(IN_EACH_FORMAT, [1, 2, 3, 4]), ("journal", 4)]
)
def test_a_state_of_each_format_resumes(name, version):
    saved = json.loads((FIXTURES / f"state-{version}.json").read_text())[name]
    assert saved["state"]["version"] == version
    loader = fixture_loader(name)
    loader.load_state_dict(saved["state"])
    assert fixture_rest(loader) == saved["rest"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["shuffle", "generator", "stateful sampler", "stateful stream"])
@pytest.mark.long
def test_a_state_from_any_instruction_resumes_at_one_end_of_that_call(kind, workers):
    """A trace function interrupts the loader wherever a signal handler could."""

    def make(seed, workers=workers):
        seed_everything(seed)
        dataset, options = KINDS[kind](identity)
        return StatefulDataLoader(dataset, 4, num_workers=workers, **options)

    def trace(frame, event, _):
        name = frame.f_globals.get("__name__", "")
        if os.getpid() != pid or not name.startswith(_TRACED):
            return None
        frame.f_trace_opcodes = name.endswith(("resumable_plan", "stateful_loader"))
        state = loader.state_dict()
        states.setdefault(json.dumps(state), len(got))
        return trace

    want = list(steps(make(0), 5))
    loader, got, states, pid = make(0), [], {}, os.getpid()
    running = steps(loader, 2)
    sys.settrace(trace)
    try:
        for step in running:
            got.append(step)
    finally:
        sys.settrace(None)
    assert len(states) > len(got) / 2
    for text, done in states.items():
        twin = make(1)
        twin.load_state_dict(json.loads(text))
        rest = str(list(itertools.islice(steps(twin, 9), 6)))
        assert rest in (str(want[done : done + 6]), str(want[done + 1 : done + 7]))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Computed, Counting])
def test_an_exception_that_leads_to_a_save_loses_no_batch(kind, workers):
    """A handler for SIGTERM may raise, wherever the loader is."""
    loader = StatefulDataLoader(kind(6, lambda i: 1 // (i - 2) and i), None, num_workers=workers)
    got = []
    with pytest.raises(ZeroDivisionError):
        got.extend(loader)
    twin = StatefulDataLoader(kind(6, identity), None, num_workers=workers)
    twin.load_state_dict(loader.state_dict())
    assert got + list(twin) == list(range(6))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_that_the_loop_went_past_is_not_met_again(workers):
    def make():
        return StatefulDataLoader(
            Computed(6, lambda i: 1 // (i - 1) and i), None, num_workers=workers
        )

    batches = iter(loader := make())
    with pytest.raises(ZeroDivisionError):
        list(batches)
    assert next(batches) == 2
    (twin := make()).load_state_dict(loader.state_dict())
    assert len(list(twin)) == 3


@pytest.mark.parametrize("name", ["global generators", "stream that shuffles", "stream"])
@pytest.mark.parametrize("version", [3, 4])
def test_a_state_from_format_3_on_continues_its_random_numbers(name, version):
    saved = json.loads((FIXTURES / f"state-{version}.json").read_text())[f"{name}, no batch_seed"]
    loader = fixture_loader(name)
    loader.batch_seed = None
    loader.load_state_dict(saved["state"])
    assert fixture_rest(loader) == saved["rest"]

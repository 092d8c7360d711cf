"""A state goes on with another number of replicas, or another batch size."""

import itertools
import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from shmloader import StatefulDataLoader, get_batch_info
from support.datasets import Computed
from support.depth import examples

FIXTURES = Path(__file__).parents[1] / "fixtures"


def job(replicas, size, length=23, shuffle=True, drop_last=False, drops_tail=False, **options):
    """A loader for each rank. With no replicas, one with no DistributedSampler."""
    dataset = options.pop("dataset", range(length))
    options |= {"drop_last": drop_last and size is not None}
    if not replicas:
        return [StatefulDataLoader(dataset, size, shuffle, **options)]
    samplers = (
        data.DistributedSampler(dataset, replicas, rank, shuffle, 7, drops_tail)
        for rank in range(replicas)
    )
    return [StatefulDataLoader(dataset, size, sampler=each, **options) for each in samplers]


def take(loaders, count=None):
    """The indices that each rank gets, batch by batch."""
    taken = [
        [torch.as_tensor(batch).reshape(-1).tolist() for batch in itertools.islice(loader, count)]
        for loader in loaders
    ]
    assert len({tuple(map(len, batches)) for batches in taken}) == 1
    return taken


def flat(taken):
    return [index for batches in taken for batch in batches for index in batch]


def loaded(loaders, state):
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def in_epoch(epoch, loaders):
    for loader in loaders:
        loader.set_epoch(epoch)
    return loaders


SIZES = st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 3, None]))


@settings(max_examples=examples(150))
@given(
    length=st.integers(1, 60),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    drops_tail=st.booleans(),
    stages=st.lists(st.tuples(SIZES, st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=3),
    last=SIZES,
)
def test_each_remaining_sample_comes_once(length, shuffle, drop_last, drops_tail, stages, last):
    sizes = [size for size, _, _ in stages] + [last]
    if not all(batch_size for _, batch_size in sizes):
        drop_last = drops_tail = False
    options = {"length": length, "shuffle": shuffle, "drop_last": drop_last}
    options["drops_tail"] = drops_tail
    loaders, had = in_epoch(2, job(*sizes[0], **options)), []
    for (size, count, saver), following in zip(stages, sizes[1:], strict=True):
        iterators = [iter(loader) for loader in loaders]
        had += flat(take(iterators, count))
        state = loaders[saver % size[0]].state_dict()
        loaders = loaded(job(*following, **options), state)
        if json.loads(state["rank 0"][0])["unfinished"] is None:
            break
    else:
        had += flat(take(loaders))
    most_replicas = max(replicas for replicas, _ in sizes)
    assert len(had) - len(set(had)) <= (most_replicas - 1) * (not drops_tail)
    most_dropped = most_replicas * 2 * drop_last + (most_replicas - 1) * drops_tail
    assert length - len(set(had)) <= most_dropped
    fresh = job(*following, **options)
    assert take(in_epoch(3, loaders)) == take(in_epoch(3, fresh))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 3), (2, 3), (0, 0)])
def test_to_and_from_a_single_process(before, after, shuffle, workers):
    saved = job(before, 2, 24, shuffle, num_workers=workers)
    had = flat(take(saved, 3))
    resumed = loaded(job(after, 4, 24, shuffle, num_workers=workers), saved[-1].state_dict())
    assert Counter(had + flat(take(resumed))) == Counter(range(24))
    assert sorted(flat(take(resumed))) == list(range(24))


def test_the_epoch_ends_on_its_usual_last_batch_index():
    dataset = Computed(24, lambda _: 100 * get_batch_info().epoch + get_batch_info().batch_index)
    take(saved := in_epoch(5, job(2, 1, dataset=dataset)), 6)
    loader, *_ = loaded(job(3, 1, dataset=dataset), saved[0].state_dict())
    assert flat(take([loader])) == [504, 505, 506, 507]
    assert len(loader) == 8


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_state_of_each_format_is_resized(version):
    saved = json.loads((FIXTURES / f"state-{version}-distributed.json").read_text())
    assert saved["state"]["version"] == version
    rest = flat(take(loaded(job(3, 1, 24), saved["state"])))
    assert sorted(saved["had"] + rest) == list(range(24))


class Reversed(data.DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Counts(Computed):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def custom(replicas):
    return [StatefulDataLoader(range(23), 2, sampler=Reversed(range(23), replicas, 0))]


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (custom, custom, "Reversed has an order of its own"),
        (custom, lambda n: job(n, 2), "not torch's own"),
        (lambda n: job(n, 2, in_order=False), lambda n: job(n, 2), "in_order=False"),
        (*[lambda n: job(n, 2, dataset=Counts(23, int))] * 2, "a state of its own"),
    ],
)
def test_what_cannot_be_exact_is_refused_until_the_epoch_is_over(before, after, reason):
    (saved, *_), (loader, *_) = before(2), after(3)
    next(batches := iter(saved))
    untouched = loader.state_dict()
    with pytest.raises(ValueError, match=f"on 2 replicas.* on 3 replicas.*{reason}"):
        loader.load_state_dict(saved.state_dict())
    assert loader.state_dict() == untouched
    list(batches)
    loader.load_state_dict(saved.state_dict())
    assert len(list(loader)) == math.ceil(23 / 3 / 2)

import asyncio
import contextlib
import copy
import io
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from shmloader import CachedDataset, DataLoader, WorkerDiedError
from support.compare import assert_same
from support.datasets import LARGE, Computed, Later, Sharded, filled, identity, is_filled
from support.processes import baseline, descriptors, shared_file_bytes

SAMPLE_BYTES = LARGE * 4


class Counted(Computed):
    """Counts its loads in memory that every worker shares."""

    def __init__(self, length, function):
        super().__init__(length, function)
        self.loads = torch.zeros(length, dtype=torch.int32).share_memory_()

    def __getitem__(self, index):
        self.loads[index] += 1
        return self.function(index)


def is_right(batches):
    return all(is_filled(batch, n) for n, batch in enumerate(batches))


def test_one_copy_serves_every_worker_epoch_and_loader(any_workers, transport):
    cached = CachedDataset(source := Counted(12, filled), 1 << 30)
    ours = DataLoader(cached, 2, **any_workers)
    assert is_right(ours)
    first = ours.stats().cache
    assert is_right(torch.utils.data.DataLoader(cached, 2, **any_workers))
    assert is_right(again := DataLoader(ConcatDataset([Subset(cached, range(12))]), 2))
    assert source.loads.tolist() == [1] * 12
    assert (first.hit_rate, first.misses, first.samples, ours.stats().cache) == (0, 12, 12, first)
    assert 12 * SAMPLE_BYTES < first.bytes < 1.01 * 12 * SAMPLE_BYTES
    assert "100% of 12 reads were hits" in str(again.stats())
    assert DataLoader(source).stats().cache is None


def test_when_full_it_keeps_what_it_has_and_commits_no_more(transport):
    before = baseline(shared_file_bytes)
    cached = CachedDataset(source := Counted(40, filled), 11 * SAMPLE_BYTES)
    assert shared_file_bytes() - before <= 8192
    for _ in range(3):
        assert is_right(loader := DataLoader(cached, 2))
    assert source.loads.tolist() == [1] * 10 + [3] * 30
    assert loader.stats().cache.hit_rate == 0.25
    assert shared_file_bytes() - before <= 11 * SAMPLE_BYTES + 8192


def test_a_transform_runs_at_every_read_and_may_work_in_place():
    table, array = torch.zeros(4, LARGE), np.zeros((4, 3))

    def transform(sample):
        sample[0].add_(1), sample[2].append(0)
        sample[1][:] += 1
        return sample[0].max().item(), sample[1].max(), len(sample[2]), torch.rand(1).item()

    cached = CachedDataset(Computed(4, lambda i: (table[i], array[i], [])), 1e9, transform)
    reads = [cached[index] for index in (1, 1, -3, np.int64(1), torch.tensor(1))]
    assert {read[:3] for read in reads} == {(1, 1, 1)}
    assert len(set(reads)) == 5
    assert not table.any() and not array.any()


def jpeg():
    Image.linear_gradient("L").convert("RGB").save(file := io.BytesIO(), "JPEG")
    return Image.open(file)


@pytest.mark.parametrize("make", [jpeg, lambda: jpeg().convert("P"), lambda: jpeg().convert("F")])
def test_pil_images(make):
    def look(image):
        return image.mode, np.array(image.convert("RGB").crop((5, 5, 99, 99)).resize((20, 20)))

    cached = CachedDataset(source := Counted(1, lambda _: make()), 1 << 20, look)
    assert_same([cached[0], cached[0]], [look(make())] * 2)
    assert source.loads == 1


def test_whatever_a_batch_can_hold():
    def make(_):
        grid = torch.arange(16.0).view(4, 4)
        return {
            "a": [grid.t(), grid.to_sparse(), grid.bfloat16()],
            1: (np.array(["x"]), b"y" * 99_999, None),
        }

    cached = CachedDataset(source := Counted(1, make), 1 << 20)
    assert_same([cached[0], cached[0]], [make(0)] * 2)
    assert source.loads == 1


def test_classes_that_spawned_workers_got_by_value():
    class Row:
        pass

    cached = CachedDataset(source := Counted(2, lambda _: Row()), 1 << 20)
    options = {"num_workers": 2, "multiprocessing_context": "forkserver"}
    for order in ([0, 1], [1, 0]):
        assert [type(row) for row in DataLoader(cached, None, sampler=order, **options)] == [
            Row
        ] * 2
    assert type(cached[0]) is Row
    assert source.loads.tolist() == [1, 1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Computed, Later])
def test_with_concurrency(kind, workers):
    cached = CachedDataset(kind(60, filled), 1 << 30)
    loader = DataLoader(cached, 2, num_workers=workers, fetch_concurrency=8)
    assert is_right(loader) and is_right(loader)
    assert loader.stats().cache.hit_rate == 1


def test_what_cannot_be_kept_is_loaded_each_time_with_a_warning():
    for dataset, index in (([threading.Lock()], 0), ({"key": 1}, "key")):
        cached = CachedDataset(dataset, 1 << 20)
        with pytest.warns(RuntimeWarning, match="loads a sample each time") as caught:
            assert [cached[index], cached[index]] == [dataset[index]] * 2
        assert len(caught) == 1
    for index in (1, -2, 2**70):
        with pytest.raises(IndexError):
            CachedDataset([0], 1 << 20)[index]


def test_workers_that_are_killed_while_they_write_leave_no_torn_entry():
    cached = CachedDataset(
        Computed(300, lambda index: torch.full((1 << 18,), index + 1.0)), 1 << 30
    )
    for attempt in range(12):
        batches = iter(
            DataLoader(cached, 8, sampler=range(attempt * 24, 300), num_workers=2, collate_fn=len)
        )
        next(batches), time.sleep(attempt / 4000)
        for worker in batches._workers:
            worker.kill()
        with contextlib.suppress(WorkerDiedError):
            list(batches)
    assert all(cached[index].eq(index + 1).all() for index in range(300))


def test_copies_start_empty_and_nothing_is_left():
    before = baseline(descriptors)
    cached = CachedDataset([[1], [2]], 1 << 20, tuple)
    assert list(DataLoader(cached, None)) == [[1], [2]]
    for twin in (copy.deepcopy(cached), pickle.loads(pickle.dumps(cached))):
        twin.dataset[0] = [5]
        assert (twin[0], cached[0]) == ((5,), (1,))
    assert descriptors() == before + 2
    del cached, twin
    assert descriptors() == before


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((range(2), -1), "max_bytes"),
        ((range(2), "1G"), "max_bytes"),
        ((range(2), 0.5), "max_bytes"),
        ((range(2), 9, 3), "transform"),
        ((Sharded(2, identity), 9), "IterableDataset"),
        ((iter(()), 9), "__getitem__"),
    ],
)
def test_bad_arguments_are_refused(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        CachedDataset(*arguments)


def test_a_cache_of_an_async_dataset_is_async_on_a_hit_too():
    cached = CachedDataset(Later(2, identity), 1 << 20, str)
    assert [asyncio.run(cached[1]) for _ in range(2)] == ["1", "1"]


@pytest.mark.parametrize("max_bytes", [0, 13_000])
def test_a_transform_in_place_leaves_the_source_alone_when_the_cache_is_full(max_bytes):
    cached = CachedDataset(source := torch.zeros(8, 1000), max_bytes, lambda row: row.add_(1))
    assert [cached[index][0].item() for index in [*range(8)] * 3] == [1] * 24
    assert not source.any()

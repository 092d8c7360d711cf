"""max_bad_samples."""

import asyncio
import contextlib
import dataclasses
import gc
import itertools
import mmap
import os
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from shmloader import CachedDataset, DataLoader, StatefulDataLoader, WorkerDiedError
from support.compare import assert_same
from support.datasets import Computed, ComputedInBulk, Later
from support.processes import run, script

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
WAYS = {
    "plain": (Computed, {}),
    "bulk": (ComputedInBulk, {}),
    "subset": (lambda n, f: Subset(Computed(n, f), range(n)), {}),
    "cached": (lambda n, f: CachedDataset(Computed(n, f), 1 << 20, transform=int), {}),
    "threads": (Computed, {"fetch_concurrency": 4}),
    "async": (Later, {"fetch_concurrency": 4}),
    "bulk on threads": (ComputedInBulk, {"fetch_concurrency": 4}),
}
every_way = pytest.mark.parametrize(("kind", "options"), WAYS.values(), ids=WAYS)
both_ways = pytest.mark.parametrize("workers", [0, 2])


def flawed(index):
    if index in (1, 4, 5):
        raise OSError(f"file {index} is corrupt")
    return None if index in (3, 10) else index


def lists(batches):
    return [batch.tolist() for batch in batches]


@every_way
@both_ways
def test_they_are_left_out_listed_and_warned_of_once_in_each_epoch(kind, options, workers):
    loader = DataLoader(kind(12, flawed), 3, num_workers=workers, max_bad_samples=5, **options)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="index 1: OSError: file 1 is corrupt") as caught:
            assert lists(loader) == [[0, 2], [6, 7, 8], [9, 11]]
        assert sum("bad sample" in str(each.message) for each in caught) == 1
        bad = loader.stats().bad_samples
        assert [each.index for each in bad] == [1, 3, 4, 5, 10]
        assert [type(each.error) for each in bad] == [
            OSError,
            ValueError,
            OSError,
            OSError,
            ValueError,
        ]
        assert (loader.stats().batches, "5 bad samples" in str(loader.stats())) == (3, True)


def test_every_start_method_and_no_batching(any_workers):
    loader = DataLoader(Computed(6, flawed), None, max_bad_samples=4, **any_workers)
    assert list(loader) == [0, 2]


@both_ways
def test_one_more_raises_at_its_batch_with_the_list(workers):
    batches = iter(DataLoader(Computed(12, flawed), 3, num_workers=workers, max_bad_samples=4))
    assert lists(itertools.islice(batches, 2)) == [[0, 2], [6, 7, 8]]
    pattern = (
        r"(?s)max_bad_samples=4.*index 1: .*corrupt.*index 3.*index 4.*index 5.*index 10: .*None"
    )
    with pytest.raises(RuntimeError, match=pattern):
        next(batches)


@every_way
@both_ways
def test_an_index_counts_once_under_an_endless_sampler(kind, options, workers):
    options = {**options, "sampler": itertools.cycle(range(12)), "num_workers": workers}
    with DataLoader(kind(12, flawed), 3, max_bad_samples=5, **options) as loader:
        assert lists(itertools.islice(loader, 18)) == [[0, 2], [6, 7, 8], [9, 11]] * 6
        assert [each.index for each in loader.stats().bad_samples] == [1, 3, 4, 5, 10]


class Place:
    """It is equal only to itself."""

    def __init__(self, row):
        self.row = row


@dataclasses.dataclass
class Unhashable:
    row: object


# How to make an index from a row, and how to get the row back.
INDICES = {
    "int or NumPy's": (lambda row, turn: np.int64(row) if turn % 2 else row, int),
    "str": (lambda row, _: f"{row}", int),
    "list": (lambda row, _: [row, "a"], lambda index: index[0]),
    "dict": (lambda row, _: {"row": row, "tags": {"a", "b"}}, lambda index: index["row"]),
    "slice": (lambda row, _: slice(row, row + 1), lambda index: index.start),
    "array": (lambda row, _: np.array([row, 7]), lambda index: int(index[0])),
    "view of a tensor": (lambda row, turn: torch.arange(4 + turn)[row], int),
    "tensor in a tuple": (lambda row, _: (torch.tensor([row, 7]),), lambda index: int(index[0][0])),
    "object": (lambda row, _: Place(row), lambda index: index.row),
    "dataclass": (lambda row, _: Unhashable(torch.tensor(row)), lambda index: int(index.row)),
}


@both_ways
@pytest.mark.parametrize(("make", "row_of"), INDICES.values(), ids=INDICES)
def test_indices_of_any_kind_are_told_apart_by_value(make, row_of, workers):
    dataset = Computed(4, lambda index: flawed(row_of(index)))
    sampler = [make(row, turn) for turn in range(3) for row in range(4)]
    options = {"sampler": sampler, "num_workers": workers}
    assert lists(DataLoader(dataset, 4, max_bad_samples=2, **options)) == [[0, 2]] * 3
    with pytest.raises(RuntimeError, match="max_bad_samples=1"):
        list(DataLoader(dataset, 4, max_bad_samples=1, **options))


def test_without_workers_an_index_needs_no_pickle():
    sampler = [lambda: 0, lambda: 1] * 3
    dataset = Computed(2, lambda index: flawed(index()))
    assert lists(DataLoader(dataset, 2, sampler=sampler, max_bad_samples=1)) == [[0]] * 3


def test_an_index_counts_once_in_one_batch_and_one_too_many_raises_each_time():
    order = [[1, 1, 0], [3, 2], [3, 2], [1, 6]]
    batches = iter(DataLoader(Computed(8, flawed), batch_sampler=order, max_bad_samples=1))
    assert next(batches).tolist() == [0]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"max_bad_samples=1.*epoch:\n.*\n.*index 3.*$"):
            next(batches)
    assert lists(batches) == [[6]]


@both_ways
def test_an_endless_sampler_of_bad_indices_is_an_error_and_no_hang(workers):
    def make(indices):
        options = {"sampler": itertools.cycle(indices), "num_workers": workers}
        return DataLoader(Computed(8, flawed), None, max_bad_samples=5, **options)

    with pytest.raises(RuntimeError, match="only bad samples for 1000 batches"):
        next(iter(make([1, 3])))
    assert list(itertools.islice(make([0, *[3] * 400]), 4)) == [0] * 4


@both_ways
@pytest.mark.parametrize("allowed", [4, 5])
def test_a_resume_under_an_endless_sampler_counts_no_index_twice(workers, allowed):
    class Endless:
        def __iter__(self):
            return itertools.cycle(range(12))

    def make():
        options = {"sampler": Endless(), "num_workers": workers, "max_bad_samples": allowed}
        return StatefulDataLoader(Computed(12, flawed), 3, **options)

    state, got = None, []
    with contextlib.suppress(RuntimeError):
        for count in (1, 8, 2, 4):
            with make() as loader:
                if state:
                    loader.load_state_dict(state)
                got += lists(itertools.islice(loader, count))
                state = loader.state_dict()
    assert got == ([[0, 2], [6, 7, 8], [9, 11]] * 5 if allowed == 5 else [[0, 2]])


def raising(error):
    def fail(_):
        raise error

    return fail


@both_ways
@pytest.mark.parametrize("concurrency", [None, 2])
def test_a_lack_of_memory_and_the_collates_errors_are_never_skipped(workers, concurrency):
    options = {"num_workers": workers, "max_bad_samples": 9, "fetch_concurrency": concurrency}
    with pytest.raises(MemoryError):
        list(DataLoader(Computed(2, raising(MemoryError())), **options))
    with pytest.raises(RuntimeError, match="allocate memory"):
        list(DataLoader(Computed(2, lambda _: torch.empty(1 << 60, dtype=torch.uint8)), **options))
    with pytest.raises(KeyError):
        list(DataLoader(range(2), collate_fn=raising(KeyError()), **options))
    with pytest.raises(WorkerDiedError if workers else KeyboardInterrupt):
        list(DataLoader(Computed(2, raising(KeyboardInterrupt())), **options))


def crashing(index):
    return os.kill(os.getpid(), signal.SIGKILL) if index in (4, 5, 40) else index


@every_way
def test_a_sample_that_crashes_its_worker_is_left_out_and_its_neighbours_are_not(kind, options):
    budgets = {"max_worker_restarts": 2, "max_bad_samples": 3}
    loader = DataLoader(kind(48, crashing), 4, num_workers=2, **budgets, **options)
    assert torch.cat(list(loader)).tolist() == [n for n in range(48) if n not in (4, 5, 40)]
    bad = loader.stats().bad_samples
    assert [(each.index, type(each.error)) for each in bad] == [
        (n, WorkerDiedError) for n in (4, 5, 40)
    ]


def test_a_sample_that_crashes_each_time_counts_once_and_costs_a_restart_each_time():
    options = {"max_worker_restarts": 4, "max_bad_samples": 1, "num_workers": 1}
    loader = DataLoader(Computed(8, crashing), 2, sampler=[3, 4] * 4, **options)
    assert lists(loader) == [[3]] * 4
    assert [each.index for each in loader.stats().bad_samples] == [4]


def test_a_death_by_chance_costs_no_sample(tmp_path):
    def load(index):
        if index == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return index

    options = {"max_worker_restarts": 1, "max_bad_samples": 3, "batch_seed": 0}
    loader = DataLoader(Computed(40, load), 4, num_workers=2, **options)
    assert torch.cat(list(loader)).tolist() == list(range(40))
    assert loader.stats().bad_samples == ()


@pytest.mark.parametrize(
    ("restarts", "message"), [(0, "killed by signal"), (1, "max_bad_samples=1")]
)
def test_crashes_need_a_restart_and_count_as_bad_samples(restarts, message):
    options = {"max_worker_restarts": restarts, "max_bad_samples": 1}
    with pytest.raises(RuntimeError, match=message):
        list(DataLoader(Computed(8, crashing), 4, num_workers=1, **options))


@both_ways
@pytest.mark.parametrize("allowed", [4, 5])
@pytest.mark.parametrize("after", [1, 2])
def test_a_resume_is_exact_down_to_the_budget(workers, allowed, after):
    def make():
        return StatefulDataLoader(
            Computed(12, flawed), 3, num_workers=workers, max_bad_samples=allowed
        )

    def rest(batches):
        seen = []
        try:
            seen.extend(batches)
        except RuntimeError:
            seen.append("too many")
        return seen

    batches = iter(loader := make())
    list(itertools.islice(batches, after))
    (twin := make()).load_state_dict(loader.state_dict())
    assert_same(rest(twin), rest(batches))


@pytest.mark.long
def test_under_ddp_a_batch_with_nothing_left_raises(tmp_path):
    source = """
        import warnings
        from torch import distributed
        def train(rank):
            warnings.simplefilter("ignore")
            store = f"file://{os.getcwd()}/store"
            distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            dataset, got = Computed(8, lambda i: None if i in (1, 4, 5) else i), []
            try:
                got.extend(DataLoader(dataset, 2, num_workers=rank, max_bad_samples=9))
            except RuntimeError as error:
                os.write(1, f"{len(got)} {'other ranks would hang' in str(error)}\\n".encode())
            distributed.barrier()
        ranks = [multiprocessing.Process(target=train, args=(rank,)) for rank in range(2)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    """
    out = run(script(tmp_path, source), cwd=tmp_path, GLOO_SOCKET_IFNAME="lo").stdout
    assert out.count("2 True\n") == 2  # Some versions of Gloo print too.


@pytest.mark.long
def test_closing_from_another_thread_makes_no_sample_bad():
    def load(index):
        if index == 2:
            closer.start()
            closer.join()
        return index

    loader = DataLoader(Computed(16, load), 16, fetch_concurrency=1, max_bad_samples=99)
    closer = threading.Timer(0.1, loader.close)
    with pytest.raises(RuntimeError, match="closed"):
        next(iter(loader))
    assert not loader.stats().bad_samples


@every_way
def test_one_keeps_neither_the_iterator_nor_its_batch_alive(kind, options):
    def load(index):
        try:
            return flawed(index)
        except OSError as error:
            raise ValueError("unreadable") from error

    gc.disable()
    try:
        next(batches := iter(DataLoader(kind(12, load), 3, max_bad_samples=5, **options)))
        watched = weakref.ref(batches)
        del batches
        assert watched() is None
    finally:
        gc.enable()


@both_ways
def test_a_sample_whose_task_was_cancelled_is_bad(workers):
    class Dataset(Computed):
        async def __getitem__(self, index):
            task = asyncio.ensure_future(asyncio.sleep(0, index))
            if index == 1:
                task.cancel()
            return await task

    options = {"num_workers": workers, "fetch_concurrency": 2, "max_bad_samples": 1}
    assert lists(DataLoader(Dataset(3, None), 3, **options)) == [[0, 2]]


def test_a_bulk_read_that_fails_only_with_several_indices_loses_nothing():
    class Dataset(Computed):
        def __getitems__(self, indices):
            (index,) = indices
            return [flawed(index)]

    assert lists(DataLoader(Dataset(3, None), 3, max_bad_samples=1)) == [[0, 2]]


def test_the_systems_lack_of_memory_is_not_skipped():
    with pytest.raises(OSError, match="allocate memory"):
        list(DataLoader(Computed(1, lambda _: mmap.mmap(-1, 1 << 60)), max_bad_samples=1))
